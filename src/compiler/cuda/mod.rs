//! Compiles a graph for an NVIDIA GPU.
//!
//! [`spell`] writes a block in the terms that the kernels have, [`group`] gathers its stored values into [`kernels`],
//! and [`emit`] writes each as [`thread`] IR, which prints as PTX. [`assemble`] joins the parts as a program.

mod assemble;
mod attention;
mod emit;
mod group;
mod kernels;
mod math;
mod matrix;
mod spell;
mod thread;

pub(crate) use assemble::compile;
