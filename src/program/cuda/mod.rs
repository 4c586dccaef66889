//! A GPU's part of a program: its kernels, and the PTX that they run.

mod gpu;
mod kernel;
mod print;

pub use gpu::Gpu;
pub(crate) use kernel::{
    BOX_LENGTH, Code, ENTRY, Kernel, MATRIX_ALIGNMENT, Module, ModuleId, Parameter, Program, SORTED_RUN, TensorMap,
    Variant, status,
};
