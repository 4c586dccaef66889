//! A stand-in for `libcuda.so.1` that runs PTX on the CPU, so that GPU code can be tested with no GPU.
//!
//! It is stricter than a GPU: where hardware would compute something from a stray address, an unset byte or a race,
//! it prints one line to stderr and fails the context. [`api`] holds the exported functions.

pub mod api;
mod config;
mod driver;
mod machine;
mod memory;
mod ptx;
mod random;
mod status;
