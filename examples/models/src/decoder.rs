//! What GPT-2 and Llama share: attention over a cache.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tracekiln::{DType, Dim, Tensor};

use crate::checkpoint::Checkpoint;
pub use crate::generator::Generator;
use crate::gpt2::Gpt2;
use crate::llama::Llama;

/// One layer's keys and values, each `[heads, capacity, head width]`.
pub struct Cache {
    keys: Tensor,
    values: Tensor,
}
tracekiln::impl_tree!(Cache { keys, values });

impl Cache {
    /// A cache for each layer, with room for `capacity` tokens.
    pub fn for_each_layer(geometry: &Geometry, capacity: usize) -> Vec<Cache> {
        Cache::of_each_layer(geometry, || Tensor::zeros([geometry.heads, capacity, geometry.head_width], DType::F32))
    }

    /// A cache for each layer, whose keys and values are what `tensor` makes.
    pub fn of_each_layer(geometry: &Geometry, tensor: impl Fn() -> Tensor) -> Vec<Cache> {
        (0..geometry.layers).map(|_| Cache { keys: tensor(), values: tensor() }).collect()
    }

    /// Stores the keys and values of the tokens from `position` on, and lets each attend to itself and the past.
    /// Operands are `[heads, tokens, head width]`, and several query heads may share one head of keys.
    pub fn attend(&mut self, query: &Tensor, key: &Tensor, value: &Tensor, position: Dim) -> Tensor {
        let (heads, shared, tokens) = (query.size(0), key.size(0), query.size(1));
        let (group, length) = (heads / shared, position + tokens);
        let positions = Tensor::arange(position, length, DType::I64);
        self.keys.index_copy_(1, &positions, key);
        self.values.index_copy_(1, &positions, value);

        // The heads of a group are rows of one product, so that their keys are read once.
        let visible = positions.unsqueeze(1).ge(Tensor::arange(0, length, DType::I64));
        let visible = visible.expand((group, tokens, length)).flatten(0, 1);
        let (keys, values) = (self.keys.narrow(1, 0, length), self.values.narrow(1, 0, length));
        let context =
            query.reshape((shared, group * tokens, -1)).scaled_dot_product_attention(&keys, &values, &visible);
        context.reshape(query.shape()).transpose(0, 1).flatten(1, 2)
    }
}

/// `[tokens, heads * width]` as `[heads, tokens, width]`.
pub fn split_heads(x: &Tensor, heads: usize) -> Tensor {
    x.reshape((x.size(0), heads, -1)).transpose(0, 1)
}

/// The sizes of a model's cache.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Geometry {
    /// Layers.
    pub layers: usize,
    /// Heads of keys and values.
    pub heads: usize,
    /// The width of one head.
    pub head_width: usize,
    /// The most tokens that the model was trained on.
    pub max_length: usize,
}

/// A language model that predicts each token from those before it.
pub trait Decoder: Send + Sync {
    /// The sizes of its cache.
    fn geometry(&self) -> Geometry;

    /// The type that it computes in, which its cache must have.
    fn dtype(&self) -> DType {
        DType::F32
    }

    /// The logits of the token after `tokens`, which stand from `position` on.
    fn logits(&self, tokens: &Tensor, position: Dim, caches: &mut [Cache]) -> Tensor;
}

/// The model that the checkpoint's configuration names.
pub fn from_checkpoint(checkpoint: &Checkpoint) -> Result<Box<dyn Decoder>> {
    #[derive(Deserialize)]
    struct Kind {
        model_type: String,
    }
    Ok(match &*checkpoint.config::<Kind>()?.model_type {
        "gpt2" => Box::new(Gpt2::new(checkpoint)?),
        "llama" | "qwen2" | "qwen3" => Box::new(Llama::new(checkpoint)?),
        other => bail!("the model is a {other:?}, not a gpt2, a llama, a qwen2 or a qwen3"),
    })
}
