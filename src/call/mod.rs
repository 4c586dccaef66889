//! The calling convention: a call's guards, its state and globals, and its step on the tape. It picks what runs the
//! graph, and knows no kernel.

mod backward;
mod compiled_graph;
mod executable;
mod gpu;
mod guards;
mod inline;
mod nan;
mod programs;
mod settings;

pub(crate) use backward::{InputFlags, InputGradients};
pub use compiled_graph::{CompiledGraph, Inputs};
pub(crate) use executable::{Accepted, Executable};
pub(crate) use gpu::{GpuCode, GpuCompiler};
pub(crate) use inline::inline;
pub(crate) use programs::{Decoder, Programs};
pub(crate) use settings::Settings;
