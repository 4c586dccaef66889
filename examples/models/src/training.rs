//! A small causal transformer over bytes, and the step that trains it.

use tracekiln::nn::{Embedding, LayerNorm, Linear, Weights};
use tracekiln::optim::{AdamWOptions, AdamWState, adamw, clip_grad_norm};
use tracekiln::prelude::*;

const BYTES: usize = 256;

/// The sizes of a model.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The most bytes that it sees at once.
    pub context: usize,
    /// The numbers that stand for each byte.
    pub width: usize,
    /// How many heads share the width.
    pub heads: usize,
    /// How many blocks follow each other.
    pub layers: usize,
}

/// Its parameters have the names that they have in `tests/reference/transformer.py`.
pub struct Transformer {
    bytes: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}
tracekiln::impl_tree!(Transformer { bytes, positions, blocks, norm, head });

struct Block {
    attention_norm: LayerNorm,
    qkv: Linear,
    projection: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
    heads: usize,
}
tracekiln::impl_tree!(Block { attention_norm, qkv, projection, mlp_norm, up, down, heads });

/// What dropout needs: its probability, and an integer that differs from step to step.
pub type Noise<'a> = (f64, &'a Tensor);

impl Transformer {
    /// From a checkpoint's weights, or fresh ones.
    pub fn new(weights: &Weights, Shape { context, width, heads, layers }: Shape) -> Result<Transformer> {
        let block = |number| {
            let weights = weights.at("blocks").at(number);
            Ok(Block {
                attention_norm: LayerNorm::new(&weights.at("attention_norm"), [width], 1e-5)?,
                qkv: Linear::new(&weights.at("qkv"), width, 3 * width)?,
                projection: Linear::new(&weights.at("projection"), width, width)?,
                mlp_norm: LayerNorm::new(&weights.at("mlp_norm"), [width], 1e-5)?,
                up: Linear::new(&weights.at("up"), width, 4 * width)?,
                down: Linear::new(&weights.at("down"), 4 * width, width)?,
                heads,
            })
        };
        Ok(Transformer {
            bytes: Embedding::new(&weights.at("bytes"), BYTES, width)?,
            positions: Embedding::new(&weights.at("positions"), context, width)?,
            blocks: (0..layers).map(block).collect::<Result<_>>()?,
            norm: LayerNorm::new(&weights.at("norm"), [width], 1e-5)?,
            head: Linear::new(&weights.at("head"), width, BYTES)?,
        })
    }

    /// The score of each byte that could follow each position of `[batch, length]`.
    pub fn logits(&self, text: &Tensor, (share, seed): Noise<'_>) -> Tensor {
        let mut x = self.bytes.forward(text) + self.positions.weight.narrow(0, 0, text.size(1));
        for (number, block) in self.blocks.iter().enumerate() {
            let dropped = |y: Tensor, part: usize| {
                if share > 0.0 { y.dropout(share, seed * (2 * self.blocks.len()) + 2 * number + part) } else { y }
            };
            x = dropped(block.attend(&x), 0) + x;
            x = dropped(block.down.forward(&block.up.forward(&block.mlp_norm.forward(&x)).gelu()), 1) + x;
        }
        self.head.forward(&self.norm.forward(&x))
    }
}

impl Block {
    fn attend(&self, x: &Tensor) -> Tensor {
        let parts = self.qkv.forward(&self.attention_norm.forward(x)).chunk(-1);
        let [q, k, v] = parts.map(|part| part.unflatten(-1, (self.heads, -1)).transpose(1, 2));
        let context = q.scaled_dot_product_attention(&k, &v, AttentionOptions::new().causal(true));
        self.projection.forward(&context.transpose(1, 2).flatten(2, 3))
    }
}

/// All that changes in training.
pub struct Trainer {
    /// The parameters.
    pub model: Transformer,
    /// Their moments, and the number of steps so far.
    pub optimizer: AdamWState,
}
tracekiln::impl_tree!(Trainer { model, optimizer });

impl Trainer {
    /// Before the first step.
    pub fn new(model: Transformer) -> Trainer {
        Trainer { optimizer: AdamWState::new(&model), model }
    }

    /// Learns to predict each byte of `[batch, length + 1]` from those before it, and returns the loss.
    pub fn step(&mut self, text: &Tensor, learning_rate: &Tensor, noise: Noise<'_>) -> Result<Tensor> {
        self.step_in(DType::F32, text, learning_rate, noise)
    }

    /// Like [`Trainer::step`], with the model computed in `dtype`. The parameters, the loss and the optimizer stay in
    /// `f32`.
    pub fn step_in(&mut self, dtype: DType, text: &Tensor, learning_rate: &Tensor, noise: Noise<'_>) -> Result<Tensor> {
        let (model, length) = (self.model.requires_grad(), text.size(1) - 1);
        let rounded = model.map_tensors(|parameter| parameter.cast(dtype));
        let logits = rounded.logits(&text.narrow(1, 0, length), noise).flatten(0, 1).cast(DType::F32);
        let loss = logits.cross_entropy(&text.narrow(1, 1, length).flatten(0, 1), LossReduction::Mean);
        let mut gradients = loss.backward()?.wrt(&model);
        clip_grad_norm(&mut gradients, 1.0).check()?;
        adamw(&mut self.model, &gradients, &mut self.optimizer, learning_rate, AdamWOptions::new())?;
        Ok(loss.detach())
    }
}
