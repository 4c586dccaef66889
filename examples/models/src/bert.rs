//! The BERT encoder, which all-MiniLM-L6-v2 is one of.

use anyhow::{Result, ensure};
use serde::Deserialize;
use tracekiln::{AotFunction, Compiler, DType, Dim, Tensor};

use crate::checkpoint::{Affine, Checkpoint};
use crate::pooling::Pooling;

#[derive(Deserialize)]
struct Config {
    model_type: String,
    hidden_act: String,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    layer_norm_eps: f64,
    position_embedding_type: Option<String>,
    #[serde(default)]
    is_decoder: bool,
}

/// An encoder with its weights.
pub struct Bert {
    config: Config,
    dtype: DType,
    words: Tensor,
    positions: Tensor,
    segments: Tensor,
    embedding_norm: Affine,
    layers: Vec<Layer>,
    pooling: Pooling,
}

struct Layer {
    query: Affine,
    key: Affine,
    value: Affine,
    attention_output: Affine,
    attention_norm: Affine,
    up: Affine,
    down: Affine,
    output_norm: Affine,
}

impl Bert {
    /// Takes the weights by their names in `transformers`.
    pub fn new(checkpoint: &Checkpoint) -> Result<Bert> {
        let config: Config = checkpoint.config()?;
        ensure!(config.model_type == "bert", "the model is a {:?}, not a \"bert\"", config.model_type);
        ensure!(config.hidden_act == "gelu", "the activation is {:?}, not \"gelu\"", config.hidden_act);
        let positions = config.position_embedding_type.as_deref().unwrap_or("absolute");
        ensure!(positions == "absolute", "the position_embedding_type is {positions:?}, not \"absolute\"");
        ensure!(!config.is_decoder, "the model is a decoder");
        let layer = |number: usize| {
            let part = |name: &str| checkpoint.linear(&format!("encoder.layer.{number}.{name}"));
            Ok(Layer {
                query: part("attention.self.query")?,
                key: part("attention.self.key")?,
                value: part("attention.self.value")?,
                attention_output: part("attention.output.dense")?,
                attention_norm: part("attention.output.LayerNorm")?,
                up: part("intermediate.dense")?,
                down: part("output.dense")?,
                output_norm: part("output.LayerNorm")?,
            })
        };
        Ok(Bert {
            words: checkpoint.table("embeddings.word_embeddings.weight")?,
            positions: checkpoint.weight("embeddings.position_embeddings.weight")?,
            segments: checkpoint.weight("embeddings.token_type_embeddings.weight")?,
            embedding_norm: checkpoint.affine("embeddings.LayerNorm")?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            pooling: Pooling::default(),
            dtype: checkpoint.dtype(),
            config,
        })
    }

    /// The same encoder, with this way to make a sentence's embedding.
    pub fn with_pooling(self, pooling: Pooling) -> Bert {
        Bert { pooling, ..self }
    }

    /// The last hidden states, `[batch, length, width]`, for token ids and a mask that is 0 on padding.
    pub fn hidden_states(&self, ids: &Tensor, mask: &Tensor) -> Tensor {
        let (batch, length) = (ids.size(0), ids.size(1));
        let (heads, eps) = (self.config.num_attention_heads, self.config.layer_norm_eps);
        let attends = mask.ne(0).reshape((batch, 1, 1, length));

        let embedded = ids.embedding(&self.words).cast(self.dtype)
            + self.segments.select(0, 0)
            + self.positions.narrow(0, 0, length);
        self.layers.iter().fold(self.embedding_norm.layer_norm(&embedded, eps), |x, layer| {
            let split = |projection: &Affine| projection.linear(&x).reshape((batch, length, heads, -1)).transpose(1, 2);
            let context =
                split(&layer.query).scaled_dot_product_attention(&split(&layer.key), &split(&layer.value), &attends);
            let attended = layer.attention_output.linear(&context.transpose(1, 2).flatten(2, 3));
            let x = layer.attention_norm.layer_norm(&(attended + &x), eps);
            layer.output_norm.layer_norm(&(layer.down.linear(&layer.up.linear(&x).gelu()) + &x), eps)
        })
    }

    /// The hidden states, and each sentence's embedding in `f32`.
    pub fn embed(&self, ids: &Tensor, mask: &Tensor) -> (Tensor, Tensor) {
        let hidden = self.hidden_states(ids, mask);
        let embedding = self.pooling.apply(&hidden.cast(DType::F32), mask);
        (hidden, embedding)
    }

    /// The most tokens that a sentence may have.
    pub fn max_length(&self) -> usize {
        self.config.max_position_embeddings
    }

    /// Ids, or a mask, of any batch and length.
    pub fn example(&self) -> Tensor {
        Tensor::fake((Dim::dynamic("batch", 1..), Dim::dynamic("length", 1..=self.max_length())), DType::I64)
    }

    /// [`Bert::embed`], compiled for any batch and length.
    pub fn compile(&self, compiler: &Compiler) -> tracekiln::Result<AotFunction> {
        compiler
            .compile(|ids: &Tensor, mask: &Tensor| self.embed(ids, mask))
            .aot_compile((&self.example(), &self.example()))
    }
}
