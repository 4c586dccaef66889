//! Runs a program over plain buffers. Nothing here needs the compiler, or knows what a tensor's caller is.
//!
//! [`walk`] takes the steps of a plan, for any device, and [`cpu`] carries out the launches among them.

// In order. Each imports only from those above it.
mod memory;

mod spares;

mod workspace;

mod walk;

pub(crate) mod cpu;

pub(crate) use memory::Held;
