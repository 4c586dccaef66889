//! The Llama architecture, which SmolLM2 has: rotary positions, RMS norm and grouped attention. Qwen 2 adds
//! biases to the queries, keys and values, and Qwen 3 a norm for each head of the queries and keys.

use anyhow::{Result, ensure};
use serde::Deserialize;
use tracekiln::{DType, Dim, Tensor};

use crate::checkpoint::Checkpoint;
use crate::decoder::{Cache, Decoder, Geometry, split_heads};
use crate::rope::Rope;

#[derive(Deserialize)]
struct Config {
    model_type: String,
    hidden_act: String,
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f64,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    use_sliding_window: bool,
}

impl Config {
    fn shared_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }
}

/// The model with its weights.
pub struct Llama {
    config: Config,
    dtype: DType,
    words: Tensor,
    rope: Rope,
    layers: Vec<Layer>,
    final_norm: Tensor,
    head: Tensor,
}

struct Layer {
    attention_norm: Tensor,
    query: Projection,
    key: Projection,
    value: Projection,
    /// For the queries and the keys.
    head_norms: [Option<Tensor>; 2],
    attention_output: Projection,
    mlp_norm: Tensor,
    gate: Projection,
    up: Projection,
    down: Projection,
}

struct Projection {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Projection {
    fn new(checkpoint: &Checkpoint, name: &str, has_bias: bool) -> Result<Projection> {
        let bias = has_bias.then(|| checkpoint.weight(&format!("{name}.bias"))).transpose()?;
        Ok(Projection { weight: checkpoint.as_stored(&checkpoint.weight(&format!("{name}.weight"))?)?, bias })
    }

    /// Compiled code widens the weight as it reads it.
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        x.linear(&self.weight.cast(x.dtype()), &self.bias.as_ref().map(|bias| bias.cast(x.dtype())))
    }
}

impl Llama {
    /// Takes the weights by their names in `transformers`.
    pub fn new(checkpoint: &Checkpoint) -> Result<Llama> {
        let config: Config = checkpoint.config()?;
        ensure!(config.hidden_act == "silu", "the activation is {:?}, not \"silu\"", config.hidden_act);
        ensure!(config.num_attention_heads > 0, "num_attention_heads is 0");
        ensure!(!config.use_sliding_window, "a sliding window is not supported");
        let has_biases = config.attention_bias || config.model_type == "qwen2";
        let layer = |number: usize| {
            let norm = |name: &str| checkpoint.weight(&format!("layers.{number}.{name}.weight"));
            let projection = |name, has_bias| Projection::new(checkpoint, &format!("layers.{number}.{name}"), has_bias);
            let head_norm = |name| (config.model_type == "qwen3").then(|| norm(name)).transpose();
            Ok(Layer {
                attention_norm: norm("input_layernorm")?,
                query: projection("self_attn.q_proj", has_biases)?,
                key: projection("self_attn.k_proj", has_biases)?,
                value: projection("self_attn.v_proj", has_biases)?,
                head_norms: [head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?],
                attention_output: projection("self_attn.o_proj", config.attention_bias)?,
                mlp_norm: norm("post_attention_layernorm")?,
                gate: projection("mlp.gate_proj", config.mlp_bias)?,
                up: projection("mlp.up_proj", config.mlp_bias)?,
                down: projection("mlp.down_proj", config.mlp_bias)?,
            })
        };
        let words = checkpoint.table("embed_tokens.weight")?;
        let head = if config.tie_word_embeddings { words.clone() } else { checkpoint.table("lm_head.weight")? };
        Ok(Llama {
            words,
            rope: Rope::new(checkpoint.config()?, config.head_width(), config.max_position_embeddings)?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            final_norm: checkpoint.weight("norm.weight")?,
            head,
            dtype: checkpoint.dtype(),
            config,
        })
    }
}

impl Decoder for Llama {
    fn geometry(&self) -> Geometry {
        let config = &self.config;
        Geometry {
            layers: config.num_hidden_layers,
            heads: config.shared_heads(),
            head_width: config.head_width(),
            max_length: config.max_position_embeddings,
        }
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn logits(&self, tokens: &Tensor, position: Dim, caches: &mut [Cache]) -> Tensor {
        let (heads, shared, eps) =
            (self.config.num_attention_heads, self.config.shared_heads(), self.config.rms_norm_eps);
        let rotate = self.rope.at(position, tokens.size(0));
        let mut x = tokens.embedding(&self.words).cast(self.dtype);
        for (layer, cache) in self.layers.iter().zip(caches) {
            let normed = x.rms_norm(&layer.attention_norm, eps);
            let project = |projection: &Projection, heads: usize| split_heads(&projection.forward(&normed), heads);
            let (query, key, value) =
                (project(&layer.query, heads), project(&layer.key, shared), project(&layer.value, shared));
            let [query, key] = [(query, &layer.head_norms[0]), (key, &layer.head_norms[1])]
                .map(|(heads, norm)| rotate(norm.as_ref().map_or(heads.clone(), |norm| heads.rms_norm(norm, eps))));
            x += layer.attention_output.forward(&cache.attend(&query, &key, &value, position));

            let normed = x.rms_norm(&layer.mlp_norm, eps);
            x += layer.down.forward(&(layer.gate.forward(&normed).silu() * layer.up.forward(&normed)));
        }
        x.select(0, -1).rms_norm(&self.final_norm, eps).linear(&self.head.cast(self.dtype), None)
    }
}
