//! Parameters by name.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::base::{DType, Error, Result, bail, ensure, error};
use crate::checkpoint::{Checkpoint, Metadata};
use crate::graph::Facts;
use crate::ops::{Distribution, drawn, seed_tensor};
use crate::tensor::{Ambient, Dim, IntoShape, Tensor, attempt, resolve_shape};

/// Where layers get their parameters: a checkpoint, or a seed. It stands at a prefix such as `encoder.layer.0`, and
/// is cheap to clone.
#[derive(Clone)]
pub struct Weights {
    source: Source,
    metadata: Arc<BTreeMap<String, Metadata>>,
    prefix: String,
    dtype: Option<DType>,
}

#[derive(Clone)]
enum Source {
    Checkpoint(Arc<BTreeMap<String, Entry>>),
    Random { seed: u64 },
}

struct Entry {
    tensor: Tensor,
    is_taken: AtomicBool,
}

/// How [`Weights::random`] fills a parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// With this value.
    Constant(f64),
    /// Uniformly, within this distance of 0.
    Uniform(f64),
    /// Normally around 0, with this standard deviation.
    Normal(f64),
}

impl Init {
    /// PyTorch's default for a layer in which each output sums this many inputs.
    pub(super) fn for_fan_in(inputs: usize) -> Init {
        Init::Uniform((inputs.max(1) as f64).sqrt().recip())
    }
}

impl Weights {
    /// The tensors of a GGUF file, or else of a safetensors file, of an index of shards, or of a model's folder, as
    /// [`load_safetensors`](crate::load_safetensors) reads them.
    ///
    /// A GGUF file's tensors keep their names and their exact values, and have their axes in PyTorch's order. Those in blocks
    /// are [quantized](Tensor::quantize) tensors of `f32`. One of a type that is no [`Quantization`](crate::Quantization) is
    /// an error only when it is asked for. For a model that is split, give the first of its files.
    #[track_caller]
    pub fn load(path: impl AsRef<Path>) -> Result<Weights> {
        let Checkpoint { tensors, metadata } = Checkpoint::load(path.as_ref())?;
        Ok(Weights { metadata: Arc::new(metadata), ..Weights::from(tensors) })
    }

    /// What a GGUF file says besides its tensors, by key, such as its model's sizes and its tokenizer. It is empty for any
    /// other source.
    pub fn metadata(&self) -> &BTreeMap<String, Metadata> {
        &self.metadata
    }

    /// Each tensor that a checkpoint has under this prefix, with its whole name, as it is stored. This takes none of them.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.entries().map(|(name, entry)| (&**name, &entry.tensor))
    }

    /// Fresh `f32` parameters, distributed as PyTorch's are. Each depends only on `seed` and on its name.
    pub fn random(seed: u64) -> Weights {
        Weights { source: Source::Random { seed }, metadata: Arc::default(), prefix: String::new(), dtype: None }
    }

    /// The weights under `name`, which may be a number, or have dots of its own.
    #[must_use]
    pub fn at(&self, name: impl Display) -> Weights {
        Weights { prefix: format!("{}{name}.", self.prefix), ..self.clone() }
    }

    /// The same weights, each float among them cast to `dtype` as it is taken.
    #[must_use]
    pub fn cast(&self, dtype: DType) -> Weights {
        Weights { dtype: Some(dtype), ..self.clone() }
    }

    /// Whether a checkpoint has `name` under this prefix. Random weights have nothing until they are asked.
    pub fn contains(&self, name: &str) -> bool {
        matches!(&self.source, Source::Checkpoint(tensors) if tensors.contains_key(&self.full(name)))
    }

    /// The whole names under this prefix that nothing has taken yet, through these weights or any others of the same
    /// checkpoint. Ask after making a model, or after [`load_state_dict`](super::load_state_dict).
    ///
    /// ```
    /// use tracekiln::nn::{self, Linear, Weights};
    ///
    /// let layer = Linear::new(&Weights::random(0), 4, 2)?;
    /// let weights = Weights::from(nn::state_dict(&vec![layer.clone(), layer]));
    /// Linear::new(&weights.at(0), 4, 2)?;
    /// assert_eq!(weights.unused(), ["1.bias", "1.weight"]);
    /// # Ok::<(), tracekiln::Error>(())
    /// ```
    pub fn unused(&self) -> Vec<String> {
        let left = self.entries().filter(|(_, entry)| !entry.is_taken.load(Ordering::Relaxed));
        left.map(|(name, _)| name.clone()).collect()
    }

    /// The parameter `name`, which must have `shape`. An error gives its whole name.
    ///
    /// Where a checkpoint has a `gamma` and no `weight`, as old ones do for a norm, `gamma` and `beta` stand for
    /// `weight` and `bias`.
    #[track_caller]
    pub fn get(&self, name: &str, shape: impl IntoShape, init: Init) -> Result<Tensor> {
        attempt("get", || {
            let (name, shape) = (self.stored_name(name).unwrap_or_else(|| self.full(name)), shape.into_dims());
            let tensor = match &self.source {
                Source::Checkpoint(entries) => {
                    let entry = entries.get(&name).ok_or_else(|| missing(&name, entries))?;
                    entry.is_taken.store(true, Ordering::Relaxed);
                    entry.tensor.clone()
                }
                Source::Random { seed } => {
                    let seed = xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), *seed);
                    match init {
                        Init::Constant(value) => Tensor::full(&shape, value, DType::F32),
                        Init::Uniform(bound) => drawn(
                            Distribution::Uniform,
                            resolve_shape(&shape)?,
                            DType::F32,
                            seed_tensor(seed)?,
                            &|x| (x * 2.0 - 1.0) * bound,
                        )?,
                        Init::Normal(deviation) => {
                            drawn(Distribution::Normal, resolve_shape(&shape)?, DType::F32, seed_tensor(seed)?, &|x| {
                                x * deviation
                            })?
                        }
                    }
                }
            };
            shaped(format_args!("the weight {name:?}"), &tensor, &shape)?;
            Ok(self.dtype.filter(|_| tensor.dtype().is_float()).map_or(tensor.clone(), |dtype| tensor.cast(dtype)))
        })
    }

    /// Like [`get`](Weights::get), for a parameter that only a checkpoint can have.
    #[track_caller]
    pub fn stored(&self, name: &str, shape: impl IntoShape) -> Result<Tensor> {
        attempt("stored", || {
            ensure!(self.is_checkpoint(), Argument, "random weights need an Init for {:?}; use get", self.full(name));
            self.get(name, shape, Init::Constant(0.0))
        })
    }

    /// The bias, if the layer is to have one. One that would be ignored is an error, not a wrong result.
    pub(super) fn bias(&self, wanted: bool, shape: impl IntoShape, init: Init) -> Result<Option<Tensor>> {
        if !wanted && let Some(name) = self.stored_name("bias") {
            bail!(Argument, "there is a weight {name:?}, but the layer has no bias");
        }
        wanted.then(|| self.get("bias", shape, init)).transpose()
    }

    pub(super) fn is_checkpoint(&self) -> bool {
        matches!(self.source, Source::Checkpoint(_))
    }

    /// The whole name under which a checkpoint has the parameter `name`.
    pub(super) fn stored_name(&self, name: &str) -> Option<String> {
        if self.contains(name) {
            return Some(self.full(name));
        }
        let (layer, parameter) = split(name);
        let old_name = match parameter {
            "weight" => format!("{layer}gamma"),
            "bias" => format!("{layer}beta"),
            _ => return None,
        };
        let has_old_names = self.contains(&format!("{layer}gamma")) && !self.contains(&format!("{layer}weight"));
        (has_old_names && self.contains(&old_name)).then(|| self.full(&old_name))
    }

    /// The whole names of a checkpoint that are under this prefix.
    pub(super) fn stored_names(&self) -> impl Iterator<Item = &String> {
        self.entries().map(|(name, _)| name)
    }

    fn entries(&self) -> impl Iterator<Item = (&String, &Entry)> {
        let all = match &self.source {
            Source::Checkpoint(entries) => Some(entries.iter()),
            Source::Random { .. } => None,
        };
        all.into_iter().flatten().filter(|(name, _)| name.starts_with(&self.prefix))
    }

    pub(super) fn full(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

/// The layer's part of a name, with its last dot, and the parameter's.
pub(super) fn split(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('.').map_or(0, |dot| dot + 1))
}

/// Refuses a tensor of any other shape, even one that would broadcast.
pub(crate) fn shaped<'a>(role: impl Display, tensor: &'a Tensor, shape: &[Dim]) -> Result<&'a Tensor> {
    let (found, wanted) = (tensor.ty()?.shape, resolve_shape(shape)?);
    let fits = found.len() == wanted.len() && found.iter().zip(&wanted).all(|(a, b)| Ambient.equal(a, b));
    ensure!(fits, Shape, "{role} has shape {}, not {}", Ambient.show_shape(&found), Ambient.show_shape(&wanted));
    Ok(tensor)
}

/// Suggests the name that has most in common with `name` at its two ends.
fn missing(name: &str, entries: &BTreeMap<String, Entry>) -> Error {
    let shared = |other: &&String| {
        let same = |(a, b): &(u8, u8)| a == b;
        name.bytes().zip(other.bytes()).take_while(same).count()
            + name.bytes().rev().zip(other.bytes().rev()).take_while(same).count()
    };
    let hint = entries.keys().rev().max_by_key(shared).map(|nearest| format!("; the nearest is {nearest:?}"));
    error!(Argument, "there is no weight {name:?}{}", hint.unwrap_or_default())
}

impl From<BTreeMap<String, Tensor>> for Weights {
    fn from(tensors: BTreeMap<String, Tensor>) -> Weights {
        let entries = tensors.into_iter().map(|(name, tensor)| (name, Entry { tensor, is_taken: false.into() }));
        Weights {
            source: Source::Checkpoint(Arc::new(entries.collect())),
            metadata: Arc::default(),
            prefix: String::new(),
            dtype: None,
        }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
