//! What is particular to a GPU. It needs one, or the stand-in for its driver in `tests/driver`.

#![cfg(target_os = "linux")]

mod math;
