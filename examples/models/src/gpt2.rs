//! GPT-2.

use anyhow::{Result, ensure};
use serde::Deserialize;
use tracekiln::{DType, Dim, Tensor};

use crate::checkpoint::{Affine, Checkpoint};
use crate::decoder::{Cache, Decoder, Geometry, split_heads};

#[derive(Deserialize)]
struct Config {
    activation_function: String,
    n_layer: usize,
    n_head: usize,
    n_embd: usize,
    n_positions: usize,
    layer_norm_epsilon: f64,
    scale_attn_weights: Option<bool>,
    #[serde(default)]
    scale_attn_by_inverse_layer_idx: bool,
    tie_word_embeddings: Option<bool>,
}

/// The model with its weights.
pub struct Gpt2 {
    config: Config,
    dtype: DType,
    words: Tensor,
    positions: Tensor,
    layers: Vec<Layer>,
    final_norm: Affine,
    head: Tensor,
}

struct Layer {
    attention_norm: Affine,
    qkv: Affine,
    /// What the scores are multiplied by, besides the usual scale of attention.
    score_scale: f64,
    attention_output: Affine,
    mlp_norm: Affine,
    up: Affine,
    down: Affine,
}

impl Gpt2 {
    /// Takes the weights by their names in `transformers`.
    pub fn new(checkpoint: &Checkpoint) -> Result<Gpt2> {
        let config: Config = checkpoint.config()?;
        ensure!(
            config.activation_function == "gelu_new",
            "the activation is {:?}, not \"gelu_new\"",
            config.activation_function
        );
        ensure!(config.n_head > 0, "n_head is 0");
        let unscaled = config.scale_attn_weights == Some(false);
        let scale = if unscaled { ((config.n_embd / config.n_head) as f64).sqrt() } else { 1.0 };
        let layer = |number: usize| {
            let norm = |name: &str| checkpoint.affine(&format!("h.{number}.{name}"));
            // These weights are stored as [in, out].
            let linear = |name: &str| -> Result<Affine> {
                let Affine { weight, bias } = norm(name)?;
                Ok(Affine { weight: checkpoint.as_stored(&weight.transpose(0, 1))?, bias })
            };
            Ok(Layer {
                attention_norm: norm("ln_1")?,
                qkv: linear("attn.c_attn")?,
                score_scale: if config.scale_attn_by_inverse_layer_idx { scale / (number + 1) as f64 } else { scale },
                attention_output: linear("attn.c_proj")?,
                mlp_norm: norm("ln_2")?,
                up: linear("mlp.c_fc")?,
                down: linear("mlp.c_proj")?,
            })
        };
        let words = checkpoint.table("wte.weight")?;
        let head =
            if config.tie_word_embeddings == Some(false) { checkpoint.table("lm_head.weight")? } else { words.clone() };
        Ok(Gpt2 {
            words,
            positions: checkpoint.weight("wpe.weight")?,
            layers: (0..config.n_layer).map(layer).collect::<Result<_>>()?,
            final_norm: checkpoint.affine("ln_f")?,
            head,
            dtype: checkpoint.dtype(),
            config,
        })
    }
}

impl Decoder for Gpt2 {
    fn geometry(&self) -> Geometry {
        let Config { n_layer, n_head, n_embd, n_positions, .. } = self.config;
        Geometry { layers: n_layer, heads: n_head, head_width: n_embd / n_head, max_length: n_positions }
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn logits(&self, tokens: &Tensor, position: Dim, caches: &mut [Cache]) -> Tensor {
        let eps = self.config.layer_norm_epsilon;
        let mut x = tokens.embedding(&self.words).cast(self.dtype) + self.positions.narrow(0, position, tokens.size(0));
        for (layer, cache) in self.layers.iter().zip(caches) {
            let qkv = layer.qkv.linear(&layer.attention_norm.layer_norm(&x, eps));
            let [query, key, value] = qkv.chunk(1).map(|part| split_heads(&part, self.config.n_head));
            let query = if layer.score_scale == 1.0 { query } else { query * layer.score_scale };
            x += layer.attention_output.linear(&cache.attend(&query, &key, &value, position));
            x += layer.down.linear(&layer.up.linear(&layer.mlp_norm.layer_norm(&x, eps)).gelu_tanh());
        }
        self.final_norm.layer_norm(&x.select(0, -1), eps).linear(&self.head.cast(self.dtype), None)
    }
}
