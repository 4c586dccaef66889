//! Real models, written in tracekiln's public ops as a user would write them.

pub mod bert;
pub mod checkpoint;
#[cfg(feature = "cli")]
pub mod source;
