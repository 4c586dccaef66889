//! Finding a fault in compiled code, and shrinking it.

mod case;
mod compare;
mod edit;
mod isolate;
mod minify;
mod source;
mod verify;

#[cfg(feature = "cli")]
pub(crate) use case::Case;
pub use minify::Reproduction;
#[cfg(feature = "cli")]
pub(crate) use minify::{Subject, minify};
pub use verify::Verified;
#[cfg(feature = "cli")]
pub(crate) use verify::verify_stored;
