//! `compile`: traces a closure when it is called, and keeps a variant for each kind of call.

mod autotune;
mod compiled;
mod function;
mod joint;
mod options;
mod record;
mod untraced;
mod variants;

pub use autotune::{Autotune, TuningProgress};
pub use compiled::{Compiled, Stats};
pub use function::{Function, Returned, Signature};
pub use options::{Compiler, compile};
pub use untraced::{Untraced, untraced};
