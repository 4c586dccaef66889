//! The Llama architecture, which SmolLM2 has: rotary positions, RMS norm and grouped attention.

use anyhow::{Result, ensure};
use serde::Deserialize;
use tracekiln::{DType, Dim, Tensor};

use crate::checkpoint::Checkpoint;
use crate::decoder::{Cache, Decoder, Geometry, split_heads};

#[derive(Deserialize)]
struct Config {
    hidden_act: String,
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    max_position_embeddings: usize,
    rms_norm_eps: f64,
    rope_theta: f32,
    rope_scaling: Option<serde_json::Value>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    tie_word_embeddings: bool,
}

/// The model with its weights, which stay in the dtype that they came in.
pub struct Llama {
    config: Config,
    words: Tensor,
    /// The angle by which each pair of a head's features turns from one position to the next.
    frequencies: Tensor,
    layers: Vec<Layer>,
    final_norm: Tensor,
    head: Tensor,
}

struct Layer {
    attention_norm: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_output: Tensor,
    mlp_norm: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
}

/// Compiled code widens the weight as it reads it.
#[track_caller]
fn linear(x: &Tensor, weight: &Tensor) -> Tensor {
    x.linear(&weight.cast(DType::F32), None)
}

impl Llama {
    /// Takes the weights by their names in `transformers`.
    pub fn new(checkpoint: &Checkpoint) -> Result<Llama> {
        let config: Config = checkpoint.config()?;
        ensure!(config.hidden_act == "silu", "the activation is {:?}, not \"silu\"", config.hidden_act);
        ensure!(
            config.rope_scaling.is_none() && !config.attention_bias,
            "rope_scaling and attention_bias are not supported"
        );
        let layer = |number: usize| {
            let weight = |name: &str| checkpoint.weight(&format!("layers.{number}.{name}.weight"));
            Ok(Layer {
                attention_norm: weight("input_layernorm")?,
                query: weight("self_attn.q_proj")?,
                key: weight("self_attn.k_proj")?,
                value: weight("self_attn.v_proj")?,
                attention_output: weight("self_attn.o_proj")?,
                mlp_norm: weight("post_attention_layernorm")?,
                gate: weight("mlp.gate_proj")?,
                up: weight("mlp.up_proj")?,
                down: weight("mlp.down_proj")?,
            })
        };
        let pairs = config.hidden_size / config.num_attention_heads / 2;
        let frequencies = (0..pairs).map(|pair| config.rope_theta.powf(pair as f32 / pairs as f32).recip()).collect();
        Ok(Llama {
            words: checkpoint.weight("embed_tokens.weight")?,
            frequencies: Tensor::from_vec(frequencies, [pairs]),
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            final_norm: checkpoint.weight("norm.weight")?,
            head: checkpoint.weight(if config.tie_word_embeddings {
                "embed_tokens.weight"
            } else {
                "lm_head.weight"
            })?,
            config,
        })
    }
}

impl Decoder for Llama {
    fn geometry(&self) -> Geometry {
        let config = &self.config;
        Geometry {
            layers: config.num_hidden_layers,
            heads: config.num_key_value_heads,
            head_width: config.hidden_size / config.num_attention_heads,
            max_length: config.max_position_embeddings,
        }
    }

    fn logits(&self, tokens: &Tensor, position: Dim, caches: &mut [Cache]) -> Tensor {
        let Config { num_attention_heads: heads, num_key_value_heads: shared, rms_norm_eps: eps, .. } = self.config;
        let angles = Tensor::arange(position, position + tokens.size(0), DType::F32).unsqueeze(1) * &self.frequencies;
        let (cos, sin) = (angles.cos(), angles.sin());
        let rotate = |x: Tensor| {
            let [first, second] = x.chunk(-1);
            Tensor::cat(&[&first * &cos - &second * &sin, second * &cos + first * &sin], -1)
        };

        let mut x = tokens.embedding(&self.words).cast(DType::F32);
        for (layer, cache) in self.layers.iter().zip(caches) {
            let normed = x.rms_norm(&layer.attention_norm, eps);
            let project = |weight: &Tensor, heads: usize| split_heads(&linear(&normed, weight), heads);
            let (query, key) = (rotate(project(&layer.query, heads)), rotate(project(&layer.key, shared)));
            x += linear(&cache.attend(&query, &key, &project(&layer.value, shared), position), &layer.attention_output);

            let normed = x.rms_norm(&layer.mlp_norm, eps);
            x += linear(&(linear(&normed, &layer.gate).silu() * linear(&normed, &layer.up)), &layer.down);
        }
        linear(&x.select(0, -1).rms_norm(&self.final_norm, eps), &self.head)
    }
}
