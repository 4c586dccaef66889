//! Reverse-mode derivatives. Each primitive's is written once, in public ops, so eager mode and the tracer share it.

mod custom;
mod elementwise;
mod engine;
mod gradients;
mod structural;

pub use custom::Backward;
pub(crate) use engine::{Flow, propagate, sources};
pub use gradients::Gradients;
pub use gradients::is_absent;
