//! A model's configuration and weights, as `transformers` and `timm` save them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tracekiln::nn::Weights;
use tracekiln::{DType, Quantization, Tensor, Tree};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";

/// `config.json`, and `model.safetensors` or its shards.
pub struct Checkpoint {
    config: serde_json::Value,
    weights: BTreeMap<String, Tensor>,
    dtype: DType,
    quantization: Option<Quantization>,
}

impl Checkpoint {
    /// The files that [`Checkpoint::read`] needs.
    pub const FILES: [&str; 2] = [CONFIG, WEIGHTS];

    /// Reads the model in `folder`.
    pub fn read(folder: &Path) -> Result<Checkpoint> {
        Ok(Checkpoint::new(read_json(&folder.join(CONFIG))?, tracekiln::load_safetensors(folder)?))
    }

    /// A model with this configuration, and these weights by their names in `transformers`.
    pub fn new(config: serde_json::Value, weights: BTreeMap<String, Tensor>) -> Checkpoint {
        Checkpoint { config, weights, dtype: DType::F32, quantization: None }
    }

    /// The same checkpoint, whose model is to store its matrices in blocks. Those that already are stay as they are.
    pub fn quantized(self, quantization: impl Into<Option<Quantization>>) -> Checkpoint {
        Checkpoint { quantization: quantization.into(), ..self }
    }

    /// The same checkpoint, whose model is to compute in `dtype` and not in `f32`.
    pub fn computing_in(self, dtype: DType) -> Checkpoint {
        Checkpoint { dtype, ..self }
    }

    /// The type that its model computes in.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The configuration, as the fields that a model wants of it.
    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.config).context("config.json is not that of a supported model")
    }

    /// The weight called `name`, with or without one prefix such as `bert.`. For a model in `f32` it stays as it came,
    /// since compiled code widens a half as it reads it.
    pub fn weight(&self, name: &str) -> Result<Tensor> {
        let prefixed =
            || self.weights.iter().find(|(full, _)| full.split_once('.').is_some_and(|(_, rest)| rest == name));
        let found = self.weights.get(name).or_else(|| Some(prefixed()?.1));
        let found = found.with_context(|| format!("the checkpoint has no weight {name:?}"))?;
        found.check()?;
        Ok(if self.dtype == DType::F32 { found.clone() } else { found.cast(self.dtype) })
    }

    /// The weight of a linear layer, `[out, in]`, as the model is to store it.
    pub fn as_stored(&self, matrix: &Tensor) -> Result<Tensor> {
        in_blocks(matrix, self.quantization)
    }

    /// The weight called `name` that has a row for each token. It has no fewer than 8 bits, since errors there cost most.
    pub fn table(&self, name: &str) -> Result<Tensor> {
        in_blocks(&self.weight(name)?, self.quantization.map(|_| Quantization::Q8_0))
    }

    /// The linear layer called `name`.
    pub fn linear(&self, name: &str) -> Result<Affine> {
        let Affine { weight, bias } = self.affine(name)?;
        Ok(Affine { weight: self.as_stored(&weight)?, bias })
    }

    /// Every weight, for the layers of [`tracekiln::nn`].
    pub fn weights(&self) -> Weights {
        Weights::from(self.weights.clone())
    }

    /// The weight and the bias of the layer called `name`.
    pub fn affine(&self, name: &str) -> Result<Affine> {
        // Old checkpoints call a norm's parameters gamma and beta.
        let either = |new, old| {
            self.weight(&format!("{name}.{new}"))
                .or_else(|missing| self.weight(&format!("{name}.{old}")).or(Err(missing)))
        };
        Ok(Affine { weight: either("weight", "gamma")?, bias: either("bias", "beta")? })
    }
}

fn in_blocks(matrix: &Tensor, quantization: Option<Quantization>) -> Result<Tensor> {
    let Some(quantization) = quantization else { return Ok(matrix.clone()) };
    // Blocks that stood for halves would have each widened value rounded to one.
    let stored = Tree::quantize_weights(&matrix.cast(DType::F32), quantization);
    stored.check()?;
    Ok(stored)
}

/// The parameters of a linear layer or of a layer norm. They are used in the type of its input.
pub struct Affine {
    /// `[out, in]` for a linear layer.
    pub weight: Tensor,
    /// `[out]`.
    pub bias: Tensor,
}

impl Affine {
    /// `x @ weight.T + bias`.
    #[track_caller]
    pub fn linear(&self, x: &Tensor) -> Tensor {
        x.linear(&self.weight.cast(x.dtype()), &self.bias.cast(x.dtype()))
    }

    /// Layer norm over the last axis.
    #[track_caller]
    pub fn layer_norm(&self, x: &Tensor, eps: f64) -> Tensor {
        x.layer_norm(&self.weight, &self.bias, eps)
    }
}

/// A field that holds a value, or a list of them.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a field holds neither a known value nor a list of them")]
pub(crate) enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn into_vec(self) -> Vec<T> {
        match self {
            OneOrMany::One(value) => vec![value],
            OneOrMany::Many(values) => values,
        }
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let unreadable = || format!("cannot read {}", path.display());
    serde_json::from_slice(&std::fs::read(path).with_context(unreadable)?).with_context(unreadable)
}

/// Like [`read_json`], for a file that a model may lack.
pub(crate) fn read_optional_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    path.exists().then(|| read_json(path)).transpose()
}
