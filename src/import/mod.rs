//! Models from ONNX files and from `torch.export`'s .pt2 files. It needs the feature `import`.
//!
//! A [`Model`] interprets its file through the public ops. So it is a function like any other: it runs eagerly, is
//! traced by [`compile`](crate::compile), has gradients, and runs where its inputs are.

mod constants;
mod gaps;
mod indices;
mod interface;
mod layers;
mod model;
mod onnx;
mod pt2;

pub use model::Model;
