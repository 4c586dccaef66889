//! Real models, written in tracekiln's public ops as a user would write them.

pub mod bert;
pub mod checkpoint;
pub mod decoder;
pub mod dinov2;
pub mod gpt2;
pub mod llama;
pub mod resnet;
#[cfg(feature = "cli")]
pub mod source;
pub mod training;
pub mod vit;
