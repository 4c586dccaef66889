//! The op table, and all that it drives: the comparison with PyTorch, the manual's page, and random graphs.

#![cfg(unix)]

mod answers;
#[path = "../common/mod.rs"]
mod common;
mod detection;
mod edges;
mod extremes;
mod fourier;
mod gradients;
mod manual;
#[cfg(feature = "cuda")]
mod on_gpu;
mod other_cpus;
mod padding;
mod protected;
mod pytorch;
mod random_graphs;
mod samples;
mod table;
