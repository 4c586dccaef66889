//! `compile`: traces a closure when it is called, and keeps a variant for each kind of call.

mod build;
mod compiled;
mod function;
mod options;

pub use compiled::{Compiled, Stats};
pub use function::{Function, Returned, Signature};
pub use options::{Compiler, compile};
