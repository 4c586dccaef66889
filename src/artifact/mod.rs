//! Artifacts: compiled functions with their guards, weights and builtins in one self-describing file.

mod codec;
mod container;
mod function;
mod load;
mod manifest;
mod save;

pub use function::AotFunction;
#[cfg(feature = "compiler")]
pub(crate) use function::Variant;
pub use load::load;
pub use manifest::Manifest;
