//! Compiles a graph for a CPU.
//!
//! [`pack`] lays out the weights, once for all targets. [`schedule`] gathers the stored values into kernels, and
//! [`memory`] decides where they lie. [`codegen`] turns each loop into machine code, and [`assemble`] joins the parts
//! as a program.

mod assemble;
mod codegen;
mod group;
mod kernels;
mod listing;
mod matrix;
mod memory;
mod notes;
mod obstacle;
mod pack;
mod schedule;
mod shared_panels;
mod sizes;
mod slots;
mod stages;
mod vectors;

pub(crate) use assemble::{compile, list};
pub(crate) use codegen::place;
pub(crate) use listing::{KernelListing, Listing};
pub(crate) use pack::pack_weights;
