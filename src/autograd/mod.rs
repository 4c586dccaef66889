//! Reverse-mode derivatives. Each primitive's is written once, in public ops, so eager mode and the tracer share it.

mod custom;
mod elementwise;
mod engine;
mod gradients;
mod presence;
mod structural;
mod sum;

pub use custom::Backward;
pub(crate) use engine::{Flow, propagate, propagate_onto, sources};
pub use gradients::{Gradients, is_absent};
pub(crate) use presence::zeros;
