//! The types in which format version 2 differs from version 1. It shares the rest.
//!
//! Version 1's are [upgraded](upgrade) to these, and only these are [converted](convert) to and from the working types.

mod convert;
pub(super) mod gpu;
pub(super) mod graph;
pub(super) mod program;
mod upgrade;

pub(super) use gpu::GpuProgram;
pub(super) use graph::{Graph, StoredValue};
pub(super) use program::Program;
