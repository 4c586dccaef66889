//! The CPU's part of a program: its kernels, and the machine code that they run.

mod code;
mod kernel;
mod matrix;
mod print;
mod target;
mod tuning;

pub(crate) use code::{
    BlockResults, Columns, FOLD_BLOCK, FOLD_DEPTH, Frame, Import, ImportId, MOST_FOLDS, MachineCode, PARTIAL_BYTES,
    Routine, RoutineId, TILE_ROWS, WinogradTile,
};
pub(crate) use kernel::{KEY_GROUP, Kernel, Limit, Location, Loop, Matmul, Program, Skip, Stage};
pub(crate) use matrix::{
    Axis, LeftLayout, LeftMatrix, QuantizedMatrix, RightElement, RightLayout, RightMatrix, Signs, Slide,
};
pub use target::Target;
pub(crate) use tuning::{Choice, MOST_PANELS, Sharing, Tuning};
