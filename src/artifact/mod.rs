//! Artifacts: compiled functions with their guards, weights, globals and builtins in one self-describing file.

mod collection;
mod container;
pub(crate) mod contents;
#[cfg(test)]
mod format_tests;
mod function;
mod link;
mod load;
pub(crate) mod manifest;
#[cfg(feature = "cli")]
pub(crate) mod retarget;
mod save;
mod source;

pub use collection::Artifact;
pub use function::AotFunction;
pub use load::{Loader, load};
pub use manifest::Manifest;
pub use source::Source;
