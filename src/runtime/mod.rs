//! Runs a program over plain buffers. Nothing here needs the compiler, or knows what a tensor's caller is.
//!
//! [`walk`] takes the steps of a plan, for any device, and [`cpu`] carries out the launches among them.

pub(crate) mod cpu;
mod memory;
mod spares;
mod walk;
mod workspace;

pub(crate) use memory::Held;
