//! Graph in, program out.
//!
//! [`passes`] simplify the graph, [`fuse`] decides which values are stored, [`kernel`] lowers a loop to IR, and
//! [`plan`] gives values their memory and puts the steps in order. None of them knows a device. [`cpu`] and `cuda` each
//! drive the last three, and do all that is particular to theirs.

// In order. Each imports only from those above it.
mod typical;
mod windows;

mod fuse;

mod passes;

mod kernel;

mod plan;

pub(crate) mod cpu;

#[cfg(feature = "cuda")]
pub(crate) mod cuda;

pub(crate) use passes::{lower_precision, optimize, partition, quantize_weights};
