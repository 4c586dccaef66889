//! Layers that are one matrix.

use super::{Init, Weights};
use crate::base::Result;
use crate::tensor::tree::impl_tree_with_added;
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
    /// The row that gets no gradient. A negative one counts from the end.
    pub padding_idx: Option<i64>,
}
impl_tree_with_added!(Embedding { weight } + padding_idx = None);

impl Embedding {
    /// Takes `weight`.
    #[track_caller]
    pub fn new(weights: &Weights, ids: usize, width: usize) -> Result<Embedding> {
        attempt("Embedding", || {
            Ok(Embedding { weight: weights.get("weight", [ids, width], Init::Normal(1.0))?, padding_idx: None })
        })
    }

    /// Takes `weight`, whose row `padding_idx` is not trained. In fresh weights that row is zeros.
    #[track_caller]
    pub fn with_padding_idx(weights: &Weights, ids: usize, width: usize, padding_idx: i64) -> Result<Embedding> {
        attempt("Embedding", || {
            let mut weight = Embedding::new(weights, ids, width)?.weight;
            let row = weight.padding_row(padding_idx)?;
            if !weights.contains("weight") {
                weight = weight.subscript_put(row, 0);
            }
            weight.check().map(|()| Embedding { weight, padding_idx: Some(padding_idx) })
        })
    }

    /// [`Tensor::embedding`], or [`Tensor::embedding_with_padding_idx`].
    #[must_use]
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        match self.padding_idx {
            Some(row) => ids.embedding_with_padding_idx(&self.weight, row),
            None => ids.embedding(&self.weight),
        }
    }
}
