//! `transformers`' `Dinov2Model`, with the sizes of facebook/dinov2-small.

use tracekiln::nn::{Conv, LayerNorm, Linear, Weights};
use tracekiln::prelude::*;

const PATCH: usize = 14;
const WIDTH: usize = 384;
const HEADS: usize = 6;
const LAYERS: usize = 12;
/// Patches along each side of the stored position table.
const GRID: usize = 37;
const EPS: f64 = 1e-6;

/// An image encoder with its weights.
pub struct Dinov2 {
    embeddings: Embeddings,
    layers: Vec<Layer>,
    norm: LayerNorm,
}

impl Dinov2 {
    /// Takes the weights by their names in the checkpoint.
    pub fn new(weights: &Weights) -> Result<Dinov2> {
        Ok(Dinov2 {
            embeddings: Embeddings::new(&weights.at("embeddings"))?,
            layers: (0..LAYERS).map(|i| Layer::new(&weights.at("encoder.layer").at(i))).collect::<Result<_>>()?,
            norm: LayerNorm::new(&weights.at("layernorm"), [WIDTH], EPS)?,
        })
    }

    /// From `[batch, 3, height, width]` to `last_hidden_state`, `[batch, 1 + patches, WIDTH]`.
    pub fn forward(&self, pixels: &Tensor) -> Tensor {
        let x = self.layers.iter().fold(self.embeddings.forward(pixels), |x, layer| layer.forward(&x));
        self.norm.forward(&x)
    }
}

struct Embeddings {
    projection: Conv,
    class_token: Tensor,
    positions: Tensor,
}

impl Embeddings {
    fn new(weights: &Weights) -> Result<Embeddings> {
        let options = ConvOptions::new().stride(PATCH);
        Ok(Embeddings {
            projection: Conv::new(&weights.at("patch_embeddings.projection"), 3, WIDTH, [PATCH, PATCH], options)?,
            class_token: weights.stored("cls_token", [1, 1, WIDTH])?,
            positions: weights.stored("position_embeddings", [1, 1 + GRID * GRID, WIDTH])?,
        })
    }

    /// The position table, resized to `rows` by `columns` patches.
    fn positions(&self, rows: Dim, columns: Dim) -> Tensor {
        let class = self.positions.narrow(1, 0, 1);
        let grid = self.positions.narrow(1, 1, GRID * GRID).reshape((1, GRID, GRID, WIDTH)).permute([0, 3, 1, 2]);
        let grid = grid.interpolate(Resize::size([rows, columns]).mode(Interpolation::Cubic));
        Tensor::cat(&[class, grid.permute([0, 2, 3, 1]).reshape((1, -1, WIDTH))], 1)
    }

    fn forward(&self, pixels: &Tensor) -> Tensor {
        let patches = self.projection.forward(pixels).flatten(2, -1).transpose(1, 2);
        let class = self.class_token.expand((pixels.size(0), -1, -1));
        Tensor::cat(&[class, patches], 1) + self.positions(pixels.size(2) / PATCH, pixels.size(3) / PATCH)
    }
}

struct Layer {
    norm1: LayerNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    scale1: Tensor,
    norm2: LayerNorm,
    fc1: Linear,
    fc2: Linear,
    scale2: Tensor,
}

impl Layer {
    fn new(weights: &Weights) -> Result<Layer> {
        let norm = |name| LayerNorm::new(&weights.at(name), [WIDTH], EPS);
        let linear = |name, inputs, outputs| Linear::new(&weights.at(name), inputs, outputs);
        let scale = |name| weights.at(name).stored("lambda1", [WIDTH]);
        Ok(Layer {
            norm1: norm("norm1")?,
            query: linear("attention.attention.query", WIDTH, WIDTH)?,
            key: linear("attention.attention.key", WIDTH, WIDTH)?,
            value: linear("attention.attention.value", WIDTH, WIDTH)?,
            output: linear("attention.output.dense", WIDTH, WIDTH)?,
            scale1: scale("layer_scale1")?,
            norm2: norm("norm2")?,
            fc1: linear("mlp.fc1", WIDTH, 4 * WIDTH)?,
            fc2: linear("mlp.fc2", 4 * WIDTH, WIDTH)?,
            scale2: scale("layer_scale2")?,
        })
    }

    fn attend(&self, x: &Tensor) -> Tensor {
        let heads = |linear: &Linear| linear.forward(x).reshape((x.size(0), -1, HEADS, WIDTH / HEADS)).transpose(1, 2);
        let context = heads(&self.query).scaled_dot_product_attention(&heads(&self.key), &heads(&self.value), None);
        self.output.forward(&context.transpose(1, 2).flatten(2, 3))
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let x = self.attend(&self.norm1.forward(x)) * &self.scale1 + x;
        self.fc2.forward(&self.fc1.forward(&self.norm2.forward(&x)).gelu()) * &self.scale2 + x
    }
}
