//! The CPU's part of a program: its kernels, and the machine code that they run.

mod code;
mod kernel;
mod matrix;
mod print;
mod target;
mod tuning;

pub(crate) use code::{Frame, Import, ImportId, MachineCode, Routine, RoutineId};
pub(crate) use kernel::{Check, Fault, Kernel, Location, Loop, Matmul, Program, Stage};
pub(crate) use matrix::{Axis, LeftLayout, LeftMatrix, RightElement, RightLayout, RightMatrix};
pub use target::Target;
pub(crate) use tuning::{Choice, MOST_PANELS, Sharing, Tuning};
