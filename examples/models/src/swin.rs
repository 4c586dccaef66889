//! The Swin transformer of `transformers`, for images of any size.
//!
//! Where a side of a stage's map is shorter than the window, `transformers` shrinks the window and then fails, since
//! the position biases no longer fit. Here the map is padded to a whole window, as any other is.

use anyhow::{Result, ensure};
use serde::Deserialize;
use tracekiln::nn::{Conv, LayerNorm, Linear, Weights};
use tracekiln::prelude::*;

use crate::checkpoint::Checkpoint;

/// That of the norms which take none from the configuration.
const DEFAULT_EPS: f64 = 1e-5;
/// What is added to the score of two positions that only the shift has brought together.
const APART: f64 = -100.0;

#[derive(Deserialize)]
struct Config {
    model_type: String,
    hidden_act: String,
    num_channels: usize,
    patch_size: usize,
    embed_dim: usize,
    depths: Vec<usize>,
    num_heads: Vec<usize>,
    window_size: usize,
    mlp_ratio: f64,
    layer_norm_eps: f64,
    qkv_bias: bool,
    use_absolute_embeddings: bool,
    id2label: serde_json::Map<String, serde_json::Value>,
}

/// `SwinForImageClassification` with its weights. Its maps are `[batch, height, width, channels]`.
pub struct Swin {
    patch: usize,
    projection: Conv,
    embedding_norm: LayerNorm,
    stages: Vec<Stage>,
    final_norm: LayerNorm,
    classifier: Linear,
}

struct Stage {
    blocks: Vec<Block>,
    merging: Option<Merging>,
}

struct Block {
    window: usize,
    heads: usize,
    is_shifted: bool,
    attention_norm: LayerNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    /// `[heads, window², window²]`.
    position_bias: Tensor,
    attention_output: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

/// Makes one position of each two by two.
struct Merging {
    norm: LayerNorm,
    reduction: Linear,
}

impl Swin {
    /// Takes the weights by their names in the checkpoints of `transformers`.
    pub fn new(checkpoint: &Checkpoint) -> Result<Swin> {
        let (config, all): (Config, Weights) = (checkpoint.config()?, checkpoint.weights().cast(DType::F32));
        ensure!(config.model_type == "swin", "the model is a {:?}, not a \"swin\"", config.model_type);
        ensure!(config.hidden_act == "gelu", "the activation is {:?}, not \"gelu\"", config.hidden_act);
        ensure!(!config.use_absolute_embeddings, "use_absolute_embeddings is not supported");
        ensure!(config.depths.len() == config.num_heads.len(), "depths and num_heads differ in length");
        ensure!((1..=64).contains(&config.window_size), "the window_size {} is outside 1 to 64", config.window_size);

        let (weights, mut width, mut stages) = (all.at("swin"), config.embed_dim, Vec::new());
        for (number, (&depth, &heads)) in config.depths.iter().zip(&config.num_heads).enumerate() {
            let own = weights.at("encoder.layers").at(number);
            let block = |at: usize| Block::new(&own.at("blocks").at(at), &config, width, heads, at % 2 == 1);
            let mut stage = Stage { blocks: (0..depth).map(block).collect::<Result<_>>()?, merging: None };
            if number + 1 < config.depths.len() {
                stage.merging = Some(Merging {
                    norm: LayerNorm::new(&own.at("downsample.norm"), [4 * width], DEFAULT_EPS)?,
                    reduction: Linear::without_bias(&own.at("downsample.reduction"), 4 * width, 2 * width)?,
                });
                width *= 2;
            }
            stages.push(stage);
        }
        let (patch, patches) = (config.patch_size, weights.at("embeddings.patch_embeddings.projection"));
        let steps = ConvOptions::new().stride(patch);
        Ok(Swin {
            patch,
            projection: Conv::new(&patches, config.num_channels, config.embed_dim, [patch; 2], steps)?,
            embedding_norm: LayerNorm::new(&weights.at("embeddings.norm"), [config.embed_dim], DEFAULT_EPS)?,
            stages,
            final_norm: LayerNorm::new(&weights.at("layernorm"), [width], config.layer_norm_eps)?,
            classifier: Linear::new(&all.at("classifier"), width, config.id2label.len())?,
        })
    }

    /// The score of each class, for normalized images of `[batch, 3, height, width]`.
    pub fn logits(&self, images: &Tensor) -> Tensor {
        let whole_patches = padded(&images.movedim(1, -1), self.patch).movedim(-1, 1);
        let mut x = self.embedding_norm.forward(&self.projection.forward(&whole_patches).movedim(1, -1));
        for stage in &self.stages {
            x = stage.blocks.iter().fold(x, |x, block| block.forward(&x));
            if let Some(merging) = &stage.merging {
                x = merging.forward(&x);
            }
        }
        self.classifier.forward(&self.final_norm.forward(&x).mean([1, 2]))
    }
}

impl Block {
    fn new(weights: &Weights, config: &Config, width: usize, heads: usize, is_shifted: bool) -> Result<Block> {
        let (window, hidden) = (config.window_size, (config.mlp_ratio * width as f64) as usize);
        let norm = |name| LayerNorm::new(&weights.at(name), [width], config.layer_norm_eps);
        let attention = weights.at("attention.self");
        let projection = if config.qkv_bias { Linear::new } else { Linear::without_bias };
        let table = attention.stored("relative_position_bias_table", [(2 * window - 1).pow(2), heads])?;
        Ok(Block {
            window,
            heads,
            is_shifted,
            attention_norm: norm("layernorm_before")?,
            query: projection(&attention.at("query"), width, width)?,
            key: projection(&attention.at("key"), width, width)?,
            value: projection(&attention.at("value"), width, width)?,
            position_bias: relative_positions(window).embedding(&table).movedim(-1, 0).contiguous(),
            attention_output: Linear::new(&weights.at("attention.output.dense"), width, width)?,
            mlp_norm: norm("layernorm_after")?,
            up: Linear::new(&weights.at("intermediate.dense"), width, hidden)?,
            down: Linear::new(&weights.at("output.dense"), hidden, width)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let (height, width) = (x.size(1), x.size(2));
        let map = padded(&self.attention_norm.forward(x), self.window);
        let attended = if self.is_shifted {
            // Half a window, or 0 if a side fits in one. A comparison here would tie the function to some sizes.
            let shift = (height.min(width) - self.window).max(0).min(1) * (self.window / 2);
            let bias = &self.position_bias + self.shift_mask(map.size(1), map.size(2), shift);
            self.attend(&map.roll(0 - shift, 1).roll(0 - shift, 2), &bias).roll(shift, 1).roll(shift, 2)
        } else {
            self.attend(&map, &self.position_bias)
        };
        let x = x + attended.narrow(1, 0, height).narrow(2, 0, width);
        self.down.forward(&self.up.forward(&self.mlp_norm.forward(&x)).gelu()) + x
    }

    /// Attention within each window of a map whose sides are whole windows.
    fn attend(&self, map: &Tensor, bias: &Tensor) -> Tensor {
        let windows = to_windows(map, self.window);
        let split = |layer: &Linear| layer.forward(&windows).unflatten(-1, (self.heads, -1)).transpose(-3, -2);
        let context = split(&self.query).scaled_dot_product_attention(&split(&self.key), &split(&self.value), bias);
        let output = self.attention_output.forward(&context.transpose(-3, -2).flatten(-2, -1));
        output.unflatten(3, [self.window; 2]).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    }

    /// Keeps what the shift wrapped around apart from its new neighbours: `[1, rows, columns, 1, window², window²]`.
    fn shift_mask(&self, height: Dim, width: Dim, shift: Dim) -> Tensor {
        let is_wrapped = |side: Dim| Tensor::arange(shift - side, shift, DType::I64).ge(0).cast(DType::I64);
        let regions = is_wrapped(height).unsqueeze(1) * 2 + is_wrapped(width);
        let regions = to_windows(&regions.unsqueeze(0).unsqueeze(-1), self.window);
        regions.ne(regions.transpose(-2, -1)).where_cond(APART, 0.0).unsqueeze(3)
    }
}

impl Merging {
    fn forward(&self, x: &Tensor) -> Tensor {
        let even = padded(x, 2);
        let corner = |(row, column)| even.slice(1, row, even.size(1), 2).slice(2, column, even.size(2), 2);
        self.reduction.forward(&self.norm.forward(&Tensor::cat(&[(0, 0), (1, 0), (0, 1), (1, 1)].map(corner), -1)))
    }
}

/// Adds zeros below and to the right of a map, until each side is a multiple of `unit`.
fn padded(map: &Tensor, unit: usize) -> Tensor {
    let (none, margin) = (Dim::from(0), |side: Dim| (unit - side % unit) % unit);
    map.pad([none, none, none, margin(map.size(2)), none, margin(map.size(1))], 0)
}

/// A map as `[batch, rows of windows, columns of windows, window², channels]`.
fn to_windows(map: &Tensor, window: usize) -> Tensor {
    let cut = |x: &Tensor, axis: usize| x.unflatten(axis, (x.size(axis) / window, window));
    cut(&cut(map, 2), 1).transpose(2, 3).flatten(3, 4)
}

/// For each two positions of a window, the row of the table of biases that stands for the offset between them.
fn relative_positions(window: usize) -> Tensor {
    let (side, offsets) = (Tensor::arange(0, window, DType::I64), 2 * window - 1);
    let positions = (side.unsqueeze(1) * offsets + &side).flatten(0, 1);
    positions.unsqueeze(1) - &positions + offsets * offsets / 2
}
