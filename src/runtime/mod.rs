//! Runs a [`Program`] over plain buffers. Nothing here needs the compiler.

mod backward;
mod block;
mod caches;
mod code;
mod engine;
mod executable;
mod gemm;
mod guards;
mod imports;
mod launch;
mod linked;
pub(crate) mod nan;
mod perf_map;
mod print;
pub(crate) mod probe;
pub(crate) mod program;
mod spares;
mod split;
mod target;
mod team;
mod workspace;

pub(crate) use backward::InputGradients;
pub(crate) use code::Code;
pub(crate) use engine::Engine;
pub use engine::{CompiledGraph, Inputs};
pub(crate) use executable::{Accepted, Executable};
#[cfg(feature = "compiler")]
pub(crate) use gemm::{MOST_PANELS, PANEL};
pub(crate) use imports::Import;
pub(crate) use linked::Linked;
pub(crate) use program::Program;
pub use target::Target;
pub(crate) use team::Team;
