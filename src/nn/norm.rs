//! Normalization layers.

use super::{Init, Weights};
use crate::base::{DType, Result};
use crate::tensor::tree::{Flat, Parts, Tree};
use crate::tensor::{IntoShape, Tensor, attempt, op};

const ONES: Init = Init::Constant(1.0);
const ZEROS: Init = Init::Constant(0.0);

/// `torch.nn.LayerNorm`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// The scale, shaped as the last axes.
    pub weight: Tensor,
    /// The shift, of the same shape.
    pub bias: Option<Tensor>,
    /// What is added to the variance.
    pub eps: f64,
}
crate::impl_tree!(LayerNorm { weight, bias, eps });

impl LayerNorm {
    /// Takes `weight` and `bias`. PyTorch's default `eps` is 1e-5.
    #[track_caller]
    pub fn new(weights: &Weights, shape: impl IntoShape, eps: f64) -> Result<LayerNorm> {
        attempt("LayerNorm", || LayerNorm::with(weights, shape, eps, true))
    }

    /// [`Tensor::layer_norm`].
    #[must_use]
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.layer_norm(&self.weight, &self.bias, self.eps)
    }

    /// Takes `weight` alone.
    #[track_caller]
    pub fn without_bias(weights: &Weights, shape: impl IntoShape, eps: f64) -> Result<LayerNorm> {
        attempt("LayerNorm", || LayerNorm::with(weights, shape, eps, false))
    }

    fn with(weights: &Weights, shape: impl IntoShape, eps: f64, biased: bool) -> Result<LayerNorm> {
        let shape = shape.into_dims();
        Ok(LayerNorm { weight: weights.get("weight", &shape, ONES)?, bias: weights.bias(biased, shape, ZEROS)?, eps })
    }
}

/// `torch.nn.RMSNorm`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The scale, shaped as the last axes.
    pub weight: Tensor,
    /// What is added to the mean square.
    pub eps: f64,
}

impl Tree for RmsNorm {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        flat.fields_lacking(2, &["bias"]);
        flat.field("weight", &self.weight);
        flat.field("eps", &self.eps);
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<RmsNorm> {
        parts.fields("RmsNorm", 2)?;
        Ok(RmsNorm { weight: parts.field("weight")?, eps: parts.field("eps")? })
    }
}

impl RmsNorm {
    /// Takes `weight`.
    #[track_caller]
    pub fn new(weights: &Weights, shape: impl IntoShape, eps: f64) -> Result<RmsNorm> {
        attempt("RmsNorm", || Ok(RmsNorm { weight: weights.get("weight", shape, ONES)?, eps }))
    }

    /// [`Tensor::rms_norm`].
    #[must_use]
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.rms_norm(&self.weight, self.eps)
    }
}

/// `torch.nn.GroupNorm`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupNorm {
    /// The scale of each channel.
    pub weight: Tensor,
    /// The shift of each channel.
    pub bias: Tensor,
    /// How many runs of channels are standardized apart.
    pub groups: usize,
    /// What is added to the variance.
    pub eps: f64,
}
crate::impl_tree!(GroupNorm { weight, bias, groups, eps });

impl GroupNorm {
    /// Takes `weight` and `bias`. PyTorch's default `eps` is 1e-5.
    #[track_caller]
    pub fn new(weights: &Weights, groups: usize, channels: usize, eps: f64) -> Result<GroupNorm> {
        attempt("GroupNorm", || {
            let get = |name, init| weights.get(name, [channels], init);
            Ok(GroupNorm { weight: get("weight", ONES)?, bias: get("bias", ZEROS)?, groups, eps })
        })
    }

    /// [`Tensor::group_norm`].
    #[must_use]
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.group_norm(self.groups, &self.weight, &self.bias, self.eps)
    }
}

/// `torch.nn.BatchNorm1d`, `BatchNorm2d` or `BatchNorm3d`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchNorm {
    /// The scale of each channel.
    pub weight: Tensor,
    /// The shift of each channel.
    pub bias: Tensor,
    /// The mean of each channel in training.
    pub running_mean: Tensor,
    /// The variance of each channel in training.
    pub running_var: Tensor,
    /// What is added to the variance.
    pub eps: f64,
}
crate::impl_tree!(BatchNorm { weight, bias, running_mean, running_var, eps });

impl BatchNorm {
    /// Takes `weight`, `bias`, `running_mean` and `running_var`. PyTorch's default `eps` is 1e-5.
    #[track_caller]
    pub fn new(weights: &Weights, channels: usize, eps: f64) -> Result<BatchNorm> {
        attempt("BatchNorm", || {
            let get = |name, init| weights.get(name, [channels], init);
            let (weight, bias) = (get("weight", ONES)?, get("bias", ZEROS)?);
            Ok(BatchNorm {
                weight,
                bias,
                running_mean: get("running_mean", ZEROS)?,
                running_var: get("running_var", ONES)?,
                eps,
            })
        })
    }

    /// [`Tensor::batch_norm`] with the running statistics, as after `eval()`.
    #[must_use]
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.batch_norm(Some((&self.running_mean, &self.running_var)), &self.weight, &self.bias, self.eps)
    }

    /// [`Tensor::batch_norm`] with the batch's own statistics. The running ones move towards them by `momentum`,
    /// whose default in PyTorch is 0.1.
    #[track_caller]
    pub fn forward_training(&mut self, x: &Tensor, momentum: f64) -> Tensor {
        op("forward_training", || {
            let y = x.batch_norm(None, &self.weight, &self.bias, self.eps);
            y.check()?;
            let (x, axes) =
                (x.detach().cast(x.dtype().widened()), (0..x.rank()).filter(|&axis| axis != 1).collect::<Vec<_>>());
            let blend = |running: &Tensor, own: Tensor| {
                let running = &running.detach();
                let blended = (running * (1.0 - momentum) + own * momentum).cast(running.dtype());
                // An empty batch has no statistics.
                Tensor::full((), x.numel(), DType::I64).gt(0).where_cond(blended, running)
            };
            self.running_mean = blend(&self.running_mean, x.mean(&axes));
            self.running_var = blend(&self.running_var, x.var(&axes, 1));
            Ok(y)
        })
    }
}
