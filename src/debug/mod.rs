//! Ways to see what compiled code does.

mod profile;

pub use profile::{KernelProfile, Profile, profile};
