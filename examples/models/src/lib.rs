//! Real models, written in tracekiln's public ops as a user would write them.

pub mod bert;
pub mod checkpoint;
pub mod decoder;
pub mod dinov2;
pub mod efficientnet;
pub mod generator;
pub mod gguf;
pub mod gpt2;
#[cfg(feature = "cli")]
pub mod language_model;
pub mod llama;
#[cfg(feature = "cli")]
pub mod options;
pub mod pooling;
#[cfg(feature = "cli")]
pub mod prompt;
pub mod resnet;
mod rope;
pub mod sampling;
#[cfg(feature = "cli")]
pub mod sentences;
#[cfg(feature = "cli")]
pub mod source;
#[cfg(feature = "cli")]
mod stored_tokenizer;
pub mod swin;
pub mod training;
pub mod vit;
#[cfg(feature = "cli")]
pub mod vocabulary;
