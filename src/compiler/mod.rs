//! Graph in, program out.
//!
//! [`passes`] simplify the graph. [`schedule`] decides what is stored and what shares a kernel, and
//! [`memory`] where it lies. [`kernel`] lowers each loop to IR, [`codegen`] turns that into machine code, and
//! [`assemble`] joins the parts.

mod assemble;
mod codegen;
mod kernel;
mod listing;
mod memory;
mod notes;
mod partition;
mod passes;
mod schedule;
mod sizes;

pub(crate) use assemble::{compile, list};
pub(crate) use codegen::place;
pub(crate) use listing::{KernelListing, Listing};
pub(crate) use partition::partition;
pub(crate) use passes::{multiply_in_bf16, optimize};
