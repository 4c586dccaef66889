//! Layers that are one matrix.

use super::{Init, Weights};
use crate::base::Result;
use crate::tensor::{Tensor, attempt};

/// `torch.nn.Linear`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
}
crate::impl_tree!(Linear { weight, bias });

impl Linear {
    /// Takes `weight` and `bias`.
    #[track_caller]
    pub fn new(weights: &Weights, inputs: usize, outputs: usize) -> Result<Linear> {
        Linear::with(weights, inputs, outputs, true)
    }

    /// Takes `weight` alone.
    #[track_caller]
    pub fn without_bias(weights: &Weights, inputs: usize, outputs: usize) -> Result<Linear> {
        Linear::with(weights, inputs, outputs, false)
    }

    /// [`Tensor::linear`].
    #[must_use]
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.linear(&self.weight, &self.bias)
    }

    #[track_caller]
    fn with(weights: &Weights, inputs: usize, outputs: usize, biased: bool) -> Result<Linear> {
        attempt("Linear", || {
            let init = Init::for_fan_in(inputs);
            Ok(Linear {
                weight: weights.get("weight", [outputs, inputs], init)?,
                bias: weights.bias(biased, [outputs], init)?,
            })
        })
    }
}

/// `torch.nn.Embedding`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[ids, width]`.
    pub weight: Tensor,
}
crate::impl_tree!(Embedding { weight });

impl Embedding {
    /// Takes `weight`.
    #[track_caller]
    pub fn new(weights: &Weights, ids: usize, width: usize) -> Result<Embedding> {
        attempt("Embedding", || Ok(Embedding { weight: weights.get("weight", [ids, width], Init::Normal(1.0))? }))
    }

    /// [`Tensor::embedding`].
    #[must_use]
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        ids.embedding(&self.weight)
    }
}
