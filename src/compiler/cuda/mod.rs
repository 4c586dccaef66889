//! Compiles a graph for an NVIDIA GPU.
//!
//! [`spell`] writes a block in the terms that the kernels have, [`group`] gathers its stored values into [`kernels`],
//! [`join`] saves launches among those, [`key_parts`] adds some, and [`emit`] writes each as [`thread`] IR, which prints
//! as PTX. [`assemble`] joins it all as a program.

mod assemble;
mod attention;
mod chunks;
mod emit;
mod gradient;
mod group;
mod join;
mod kernels;
mod key_parts;
mod math;
mod matrix;
mod spell;
mod thread;

pub(crate) use assemble::{compile, compile_tuned};
pub(crate) use emit::{MOST_WAYS, Pick};
