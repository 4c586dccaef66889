//! A GPU's part of a program: its kernels, and the PTX that they run.

mod gpu;
mod kernel;
mod print;

pub use gpu::Gpu;
pub(crate) use kernel::{
    Check, Code, ENTRY, Fault, Kernel, Module, ModuleId, Parameter, Program, SORTED_RUN, Variant, status,
};
