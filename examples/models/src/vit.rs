//! The vision transformer, as `transformers` has it.

use anyhow::{Result, ensure};
use serde::Deserialize;
use tracekiln::nn::{Conv, LayerNorm, Linear};
use tracekiln::prelude::*;

use crate::checkpoint::Checkpoint;

#[derive(Deserialize)]
struct Config {
    model_type: String,
    hidden_act: String,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_channels: usize,
    patch_size: usize,
    layer_norm_eps: f64,
}

/// An image classifier with its weights.
pub struct Vit {
    patches: Conv,
    class_token: Tensor,
    positions: Tensor,
    layers: Vec<Layer>,
    norm: LayerNorm,
    classifier: Linear,
    heads: usize,
}

struct Layer {
    attention_norm: LayerNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    attention_output: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Vit {
    /// Takes the weights by their names in `ViTForImageClassification`.
    pub fn new(checkpoint: &Checkpoint) -> Result<Vit> {
        let (config, weights): (Config, _) = (checkpoint.config()?, checkpoint.weights().cast(DType::F32));
        ensure!(config.model_type == "vit", "the model is a {:?}, not a \"vit\"", config.model_type);
        ensure!(config.hidden_act == "gelu", "the activation is {:?}, not \"gelu\"", config.hidden_act);
        let Config { hidden_size: width, intermediate_size: inner, layer_norm_eps: eps, patch_size: patch, .. } =
            config;
        let layer = |number: usize| {
            let own = weights.at("vit.encoder.layer").at(number);
            let square = |name: &str| Linear::new(&own.at("attention").at(name), width, width);
            Ok(Layer {
                attention_norm: LayerNorm::new(&own.at("layernorm_before"), [width], eps)?,
                query: square("attention.query")?,
                key: square("attention.key")?,
                value: square("attention.value")?,
                attention_output: square("output.dense")?,
                mlp_norm: LayerNorm::new(&own.at("layernorm_after"), [width], eps)?,
                up: Linear::new(&own.at("intermediate.dense"), width, inner)?,
                down: Linear::new(&own.at("output.dense"), inner, width)?,
            })
        };
        let (projection, classes) = (
            weights.at("vit.embeddings.patch_embeddings.projection"),
            checkpoint.weight("classifier.bias")?.numel().get()?,
        );
        Ok(Vit {
            patches: Conv::new(&projection, config.num_channels, width, [patch; 2], ConvOptions::new().stride(patch))?,
            class_token: checkpoint.weight("embeddings.cls_token")?.cast(DType::F32),
            positions: checkpoint.weight("embeddings.position_embeddings")?.cast(DType::F32),
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: LayerNorm::new(&weights.at("vit.layernorm"), [width], eps)?,
            classifier: Linear::new(&weights.at("classifier"), width, classes)?,
            heads: config.num_attention_heads,
        })
    }

    /// The score of each class, for normalized images of `[batch, channels, height, width]`.
    pub fn logits(&self, images: &Tensor) -> Tensor {
        let patches = self.patches.forward(images).flatten(2, 3).transpose(1, 2);
        let embedded = Tensor::cat(&[self.class_token.expand((images.size(0), -1, -1)), patches], 1) + &self.positions;
        let hidden = self.layers.iter().fold(embedded, |x, layer| {
            let normed = layer.attention_norm.forward(&x);
            let split =
                |projection: &Linear| projection.forward(&normed).unflatten(-1, (self.heads, -1)).transpose(1, 2);
            let context =
                split(&layer.query).scaled_dot_product_attention(&split(&layer.key), &split(&layer.value), None);
            let x = layer.attention_output.forward(&context.transpose(1, 2).flatten(2, 3)) + x;
            layer.down.forward(&layer.up.forward(&layer.mlp_norm.forward(&x)).gelu()) + x
        });
        self.classifier.forward(&self.norm.forward(&hidden.select(1, 0)))
    }
}
