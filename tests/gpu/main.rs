//! What is particular to a GPU. It needs one, or the stand-in for its driver in `tests/driver`.
//!
//! The tests that are ignored are too large or too slow for the stand-in. Those of `stand_in` need it, and not a GPU.

#![cfg(target_os = "linux")]

mod accuracy;
mod agreement;
#[path = "../common/mod.rs"]
mod common;
mod gradients;
mod hopper;
mod joined;
mod kernels;
mod layouts;
mod load;
mod math;
mod parts;
mod quantized;
mod semantics;
#[path = "../common/server.rs"]
mod server;
mod serving;
mod stand_in;
mod tools;

const GPU: tracekiln::Device = tracekiln::Device::Cuda(0);
