//! What GPT-2 and Llama share: attention over a cache, and greedy decoding.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use tracekiln::{Compiled, Compiler, DType, Device, Dim, Tensor, Tree};

use crate::checkpoint::Checkpoint;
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
        let empty = || Tensor::zeros([geometry.heads, capacity, geometry.head_width], DType::F32);
        (0..geometry.layers).map(|_| Cache { keys: empty(), values: empty() }).collect()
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
        "llama" => Box::new(Llama::new(checkpoint)?),
        other => bail!("the model is a {other:?}, not a \"gpt2\" or a \"llama\""),
    })
}

type Step<'m> = Compiled<'m, fn(&Tensor, &Dim, &mut Vec<Cache>) -> Tensor>;

/// Greedy decoding. One compiled step reads the prompt and then each new token.
pub struct Generator<'m> {
    step: Step<'m>,
    caches: Vec<Cache>,
    capacity: usize,
    position: usize,
}

impl<'m> Generator<'m> {
    /// A generator with room for `capacity` tokens in all.
    pub fn new(model: &'m dyn Decoder, capacity: usize) -> Result<Generator<'m>> {
        let geometry @ Geometry { max_length, .. } = model.geometry();
        ensure!(capacity <= max_length, "{capacity} tokens are more than the model's limit of {max_length}");
        let step = move |tokens: &Tensor, position: &Dim, caches: &mut Vec<Cache>| {
            model.logits(tokens, *position, caches).argmax(-1)
        };
        let caches = Cache::for_each_layer(&geometry, capacity).map_tensors(|zeros| zeros.cast(model.dtype()));
        Ok(Generator { step: Compiler::new().fullgraph(true).compile(step), caches, capacity, position: 0 })
    }

    /// The same generator, with its cache on `device`. The step runs where the cache is.
    pub fn on(self, device: Device) -> Generator<'m> {
        Generator { caches: self.caches.to(device), ..self }
    }

    /// Reads `tokens`, and returns the likeliest one to follow.
    pub fn next(&mut self, tokens: &[u32]) -> Result<u32> {
        ensure!(!tokens.is_empty(), "the prompt is empty");
        ensure!(self.position + tokens.len() <= self.capacity, "the cache has room for only {} tokens", self.capacity);
        let ids = Tensor::from_vec(tokens.iter().map(|&token| i64::from(token)).collect(), [tokens.len()]);
        let next = self.step.call((&ids.mark_dynamic(0), &self.position.into(), &mut self.caches))?;
        self.position += tokens.len();
        Ok(next.item::<i64>()?.try_into()?)
    }

    /// Forgets what it has read.
    pub fn restart(&mut self) {
        self.position = 0;
    }

    /// How many times the step has been compiled.
    pub fn compiles(&self) -> usize {
        self.step.stats().compiles
    }
}
