//! Runs kernels on the CPU.
//!
//! [`linked`] is the way in. For each kernel, [`split`] cuts the rows into blocks, [`scratch`] gives each thread its
//! memory, [`launch`] shares the blocks among the [`team`], and [`block`] runs a stage on one: a routine of the
//! generated [`code`], or the [`gemm`].

mod arenas;
mod block;
mod caches;
mod code;
mod gemm;
mod imports;
mod launch;
mod linked;
mod live_keys;
mod long_rows;
mod perf_map;
mod probe;
mod ranges;
mod repeated;
mod routines;
mod scratch;
mod sort;
mod spares;
mod split;
mod team;
mod transformed;
mod workspace;

pub(crate) use code::Code;
pub(crate) use linked::Linked;
pub(crate) use probe::{Probes, Timer, Timing};
pub(crate) use team::Team;
