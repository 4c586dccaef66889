//! Runs a program over plain buffers. Nothing here needs the compiler, or knows what a tensor's caller is.
//!
//! [`walk`] takes the steps of a plan, for any device, and [`cpu`] or `cuda` carries out the launches among them.

// In order. Each imports only from those above it.
mod failure;

mod formulas;

mod memory;

mod probe;

mod walk;

pub(crate) mod cpu;

#[cfg(feature = "cuda")]
pub(crate) mod cuda;

pub(crate) use memory::Held;
pub(crate) use probe::{LaunchLog, NanScan, TimedLaunch};
