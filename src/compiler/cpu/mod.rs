//! Compiles a graph for a CPU.
//!
//! [`schedule`] gathers the stored values into kernels, and [`memory`] decides where they lie. [`codegen`] turns each
//! loop into machine code, and [`assemble`] joins the parts as a program.

mod assemble;
mod codegen;
mod group;
mod kernels;
mod listing;
mod matrix;
mod memory;
mod notes;
mod obstacle;
mod schedule;
mod sizes;
mod slots;
mod stages;
mod vectors;

pub(crate) use assemble::{compile, list};
pub(crate) use codegen::place;
pub(crate) use listing::{KernelListing, Listing};
