//! The artifact file: a manifest, and sections with graphs, programs and weights. Nothing here links or runs them.

mod container;
mod contents;
mod encoder;
pub(crate) mod format;
mod manifest;
mod source;

pub(crate) use container::File;
#[cfg(feature = "serve")]
pub(crate) use container::fingerprint;
pub(crate) use contents::Contents;
pub(crate) use encoder::Encoder;
pub use manifest::Manifest;
pub use source::Source;
