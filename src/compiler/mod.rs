//! Graph in, program out.
//!
//! [`passes`] simplify the graph, [`fuse`] decides which values are stored, and [`kernel`] lowers a loop to IR. None of
//! them knows a device. [`cpu`] drives the last two, and does all that is particular to a CPU.

// In order. Each imports only from those above it.
mod typical;

mod passes;

mod fuse;

mod kernel;

pub(crate) mod cpu;

pub(crate) use passes::{multiply_in_bf16, optimize, partition};
