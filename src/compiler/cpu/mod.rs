//! Compiles a graph for a CPU.
//!
//! [`pack`] lays out the weights, once for all targets. [`schedule`] gathers the stored values into kernels, and
//! [`scratch`] has room for those that stay in one. [`codegen`] turns each loop into machine code, and [`assemble`]
//! joins the parts as a program.

mod assemble;
mod by_keys;
mod codegen;
mod column_fold;
mod depthwise;
mod filled;
mod group;
mod kernels;
mod listing;
mod masked;
mod matrix;
mod narrow_fold;
mod obstacle;
mod overlap;
mod pack;
mod quantized;
mod rearranged;
mod schedule;
mod scratch;
mod shared_panels;
mod stages;
mod winograd;
mod write_back;

pub(crate) use assemble::{compile, list};
pub(crate) use codegen::place;
pub(crate) use listing::{KernelListing, Listing};

use crate::base::Result;
use crate::compiler::passes::optimize;
use crate::graph::Graph;

/// `graph` in the form that is compiled, and stored beside the code of any target: optimized, with its weights packed.
pub(crate) fn prepare(graph: &Graph) -> Result<Graph> {
    pack::pack_weights(optimize(graph)?)
}
