//! `compile`: traces a closure when it is called, and keeps a variant for each kind of call.

mod ahead;
mod autotune;
mod compiled;
mod compiler;
mod function;
mod joint;
mod log;
mod record;
mod threads;
mod untraced;
mod variants;

pub use autotune::{Autotune, TuningProgress};
pub use compiled::Compiled;
pub use compiler::{Compiler, compile};
pub use function::{Function, Returned, Signature};
pub use log::Stats;
pub use untraced::{Untraced, untraced};
