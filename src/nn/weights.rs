//! Parameters by name.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use crate::base::{DType, Error, Result, ensure, error};
use crate::graph::{Facts, Token, token_paths};
use crate::tensor::tree::{AddedState, Snapshot, Tree};
use crate::tensor::{Ambient, Dim, IntoShape, Tensor, attempt, load_safetensors, resolve_shape};

/// Where layers get their parameters: a checkpoint, or a seed. It stands at a prefix such as `encoder.layer.0`, and
/// is cheap to clone.
#[derive(Clone)]
pub struct Weights {
    source: Source,
    prefix: String,
    dtype: Option<DType>,
}

#[derive(Clone)]
enum Source {
    Checkpoint(Arc<BTreeMap<String, Tensor>>),
    Random { seed: u64 },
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
    /// The tensors of a safetensors file.
    #[track_caller]
    pub fn load(path: impl AsRef<Path>) -> Result<Weights> {
        load_safetensors(path).map(Weights::from)
    }

    /// Fresh `f32` parameters, distributed as PyTorch's are. Each depends only on `seed` and on its name.
    pub fn random(seed: u64) -> Weights {
        Weights { source: Source::Random { seed }, prefix: String::new(), dtype: None }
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

    /// The parameter `name`, which must have `shape`. An error gives its whole name.
    #[track_caller]
    pub fn get(&self, name: &str, shape: impl IntoShape, init: Init) -> Result<Tensor> {
        attempt("get", || {
            let (name, shape) = (self.full(name), shape.into_dims());
            let tensor = match &self.source {
                Source::Checkpoint(tensors) => tensors.get(&name).cloned().ok_or_else(|| missing(&name, tensors))?,
                Source::Random { seed } => {
                    let seed = xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), *seed);
                    match init {
                        Init::Constant(value) => Tensor::full(&shape, value, DType::F32),
                        Init::Uniform(bound) => (Tensor::rand(&shape, DType::F32, seed) * 2.0 - 1.0) * bound,
                        Init::Normal(deviation) => Tensor::randn(&shape, DType::F32, seed) * deviation,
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
            let is_checkpoint = matches!(self.source, Source::Checkpoint(_));
            ensure!(is_checkpoint, Argument, "random weights need an Init for {:?}; use get", self.full(name));
            self.get(name, shape, Init::Constant(0.0))
        })
    }

    /// The bias, if the layer is to have one. One that would be ignored is an error, not a wrong result.
    pub(super) fn bias(&self, wanted: bool, shape: impl IntoShape, init: Init) -> Result<Option<Tensor>> {
        ensure!(
            wanted || !self.contains("bias"),
            Argument,
            "there is a weight {:?}, but the layer has no bias",
            self.full("bias")
        );
        wanted.then(|| self.get("bias", shape, init)).transpose()
    }

    fn full(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

/// Refuses a tensor of any other shape, even one that would broadcast.
pub(crate) fn shaped<'a>(role: impl Display, tensor: &'a Tensor, shape: &[Dim]) -> Result<&'a Tensor> {
    let (found, wanted) = (tensor.ty()?.shape, resolve_shape(shape)?);
    let fits = found.len() == wanted.len() && found.iter().zip(&wanted).all(|(a, b)| Ambient.equal(a, b));
    ensure!(fits, Shape, "{role} has shape {}, not {}", Ambient.show_shape(&found), Ambient.show_shape(&wanted));
    Ok(tensor)
}

/// Suggests the name that has most in common with `name` at its two ends.
fn missing(name: &str, tensors: &BTreeMap<String, Tensor>) -> Error {
    let shared = |other: &&String| {
        let same = |(a, b): &(u8, u8)| a == b;
        name.bytes().zip(other.bytes()).take_while(same).count()
            + name.bytes().rev().zip(other.bytes().rev()).take_while(same).count()
    };
    let hint = tensors.keys().rev().max_by_key(shared).map(|nearest| format!("; the nearest is {nearest:?}"));
    error!(Argument, "there is no weight {name:?}{}", hint.unwrap_or_default())
}

impl From<BTreeMap<String, Tensor>> for Weights {
    fn from(tensors: BTreeMap<String, Tensor>) -> Weights {
        Weights { source: Source::Checkpoint(Arc::new(tensors)), prefix: String::new(), dtype: None }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

/// Each tensor of a tree, named by its fields and positions as PyTorch would: `layers.0.weight`.
/// [`save_safetensors`](crate::save_safetensors) takes the result.
pub fn state_dict(model: &impl Tree) -> BTreeMap<String, Tensor> {
    let tree = Snapshot::of(model);
    names(&tree).zip(tree.leaves.tensors.iter().map(Tensor::detach)).collect()
}

/// Replaces each tensor of a tree by the one that has its name in [`state_dict`], and its shape. If one is missing,
/// nothing changes.
#[track_caller]
pub fn load_state_dict<T: Tree>(model: &mut T, weights: &Weights) -> Result<()> {
    attempt("load_state_dict", || {
        ensure!(matches!(weights.source, Source::Checkpoint(_)), Argument, "random weights have no values to load");
        let tree = tree_to_load(model, weights);
        let load = |(name, old): (String, &Tensor)| {
            weights.get(&name, old.shape(), Init::Constant(0.0)).map(|new| new.cast(old.dtype()))
        };
        *model = tree.restore_with(names(&tree).zip(&tree.leaves.tensors).map(load).collect::<Result<Vec<_>>>()?);
        Ok(())
    })
}

/// The model with just the added state that `weights` has. Any other was never used, and so starts again from zeros.
fn tree_to_load(model: &impl Tree, weights: &Weights) -> Snapshot {
    let needed: BTreeSet<String> = names(&Snapshot::showing(model, AddedState::Never)).collect();
    let whole = Snapshot::showing(model, AddedState::Always);
    let added = names(&whole).filter(|name| !needed.contains(name));
    Snapshot::showing(model, AddedState::Listed(&added.map(|name| weights.contains(&name)).collect::<Vec<_>>()))
}

fn names(tree: &Snapshot) -> impl Iterator<Item = String> {
    let paths =
        token_paths("", &tree.tokens).into_iter().zip(&tree.tokens).filter(|(_, token)| **token == Token::Tensor);
    paths.map(|(path, _)| path.replace('[', ".").replace(']', "").trim_start_matches('.').to_string())
}
