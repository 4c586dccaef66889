//! Artifacts: compiled functions with their guards, weights, globals and builtins in one self-describing file.

mod collection;
mod container;
mod function;
mod link;
mod load;
mod manifest;
mod save;
mod source;

pub use collection::Artifact;
pub use function::AotFunction;
pub use load::{Loader, load};
pub use manifest::Manifest;
pub use source::Source;
