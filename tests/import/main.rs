//! Models from ONNX and .pt2 files.

mod cases;
mod command;
#[path = "../common/mod.rs"]
mod common;
#[path = "../common/desk.rs"]
mod desk;
mod onnx;
mod pt2;
mod tour;
mod writer;

use std::collections::BTreeMap;

use tracekiln::Tensor;

type Tensors = BTreeMap<String, Tensor>;

fn named<const N: usize>(tensors: [(&str, Tensor); N]) -> Tensors {
    tensors.into_iter().map(|(name, tensor)| (name.to_string(), tensor)).collect()
}
