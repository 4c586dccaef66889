//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::check::{equal, shared_dtype};
use crate::base::{Result, ensure};
use crate::graph::ReduceOp;
use crate::tensor::{Ambient, Axis, Tensor, op};

/// Activations. Halves are worked in `f32` and rounded once.
impl Tensor {
    /// `max(x, 0)`.
    #[must_use]
    #[track_caller]
    pub fn relu(&self) -> Tensor {
        op("relu", || Ok(self.numbers_only()?.maximum(0).differentiated_as(|| self.le(0).where_cond(0, self))))
    }

    /// `min(max(x, 0), 6)`.
    #[must_use]
    #[track_caller]
    pub fn relu6(&self) -> Tensor {
        op("relu6", || Ok(self.hardtanh(0.0, 6.0)))
    }

    /// Each element limited to `min..=max`, in its own dtype.
    #[must_use]
    #[track_caller]
    pub fn hardtanh(&self, min: f64, max: f64) -> Tensor {
        op("hardtanh", || {
            ensure!(min <= max, Argument, "the least value {min} is above the greatest, {max}");
            let [min, max] = [min, max].map(|bound| Tensor::scalar(bound).cast(self.dtype()));
            Ok(self
                .numbers_only()?
                .clamp_min(&min)
                .clamp_max(&max)
                .differentiated_as(|| (self.gt(&min) & self.lt(&max)).where_cond(self, 0)))
        })
    }

    /// `x` where it is positive, else `x * slope`.
    #[must_use]
    #[track_caller]
    pub fn leaky_relu(&self, slope: f64) -> Tensor {
        op("leaky_relu", || self.activation(|x| x.gt(0).where_cond(&x, &x * slope)))
    }

    /// [`leaky_relu`](Tensor::leaky_relu) with one slope, or one for each position of axis 1.
    #[must_use]
    #[track_caller]
    pub fn prelu(&self, slopes: &Tensor) -> Tensor {
        op("prelu", || {
            shared_dtype([self.floats_only()?, slopes.of_rank("the weight", 0..=1)?])?;
            let slopes = match Ambient::looks_like_one(&slopes.ty()?.count()) {
                true => slopes.reshape(()),
                false => self.along_axis(1, slopes.per_channel("the weight", self.size(1))?),
            };
            let positive = self.gt(0);
            let sloped = (self * &slopes).differentiated_as(|| positive.where_cond(0, self) * &slopes);
            Ok(positive.where_cond(self, sloped))
        })
    }

    /// `x` where it is positive, else `alpha * (exp(x) - 1)`.
    #[must_use]
    #[track_caller]
    pub fn elu(&self, alpha: f64) -> Tensor {
        op("elu", || self.activation(|x| x.gt(0).where_cond(&x, x.gt(0).where_cond(0, &x).expm1() * alpha)))
    }

    /// `x` where it is positive, else `alpha * (exp(x / alpha) - 1)`.
    #[must_use]
    #[track_caller]
    pub fn celu(&self, alpha: f64) -> Tensor {
        op("celu", || {
            ensure!(alpha != 0.0, Argument, "alpha is 0");
            self.activation(|x| x.gt(0).where_cond(&x, (x.gt(0).where_cond(0, &x) / alpha).expm1() * alpha))
        })
    }

    /// [`elu`](Tensor::elu), with the two constants that keep a mean of 0 and a variance of 1.
    #[must_use]
    #[track_caller]
    pub fn selu(&self) -> Tensor {
        op("selu", || self.activation(|x| x.elu(1.673_263_242_354_377_2) * 1.050_700_987_355_480_5))
    }

    /// `log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above 20. PyTorch's default `beta` is 1.
    #[must_use]
    #[track_caller]
    pub fn softplus(&self, beta: f64) -> Tensor {
        op("softplus", || {
            self.activation(|x| {
                let scaled = &x * beta;
                scaled.gt(20).where_cond(x, scaled.gt(20).where_cond(0, &scaled).exp().log1p() / beta)
            })
        })
    }

    /// `x * tanh(softplus(x))`.
    #[must_use]
    #[track_caller]
    pub fn mish(&self) -> Tensor {
        op("mish", || self.activation(|x| x.softplus(1.0).tanh() * x))
    }

    /// `relu6(x + 3) / 6`.
    #[must_use]
    #[track_caller]
    pub fn hardsigmoid(&self) -> Tensor {
        op("hardsigmoid", || self.activation(|x| (x + 3.0).relu6() / 6.0))
    }

    /// `x * hardsigmoid(x)`.
    #[must_use]
    #[track_caller]
    pub fn hardswish(&self) -> Tensor {
        op("hardswish", || self.activation(|x| (&x + 3.0).relu6() * x / 6.0))
    }

    /// The logarithm of [`sigmoid`](Tensor::sigmoid), without its underflow.
    #[must_use]
    #[track_caller]
    pub fn logsigmoid(&self) -> Tensor {
        op("logsigmoid", || {
            self.activation(|x| (x.minimum(0) - (-x.abs()).exp().log1p()).differentiated_as(|| -(-&x).logaddexp(0.0)))
        })
    }

    /// `x / (1 + |x|)`.
    #[must_use]
    #[track_caller]
    pub fn softsign(&self) -> Tensor {
        op("softsign", || Ok(self / (self.abs() + 1)))
    }

    /// The first half of `axis`, times the sigmoid of the second.
    #[must_use]
    #[track_caller]
    pub fn glu(&self, axis: impl Axis) -> Tensor {
        op("glu", || {
            let size = self.floats_only()?.size(axis);
            ensure!(equal(size / 2 * 2, size)?, Shape, "a size of {size} has no two halves");
            self.activation(|x| x.narrow(axis, 0, size / 2) * x.narrow(axis, size / 2, size / 2).sigmoid())
        })
    }

    /// The exact GELU, `x * (1 + erf(x / sqrt(2))) / 2`.
    #[must_use]
    #[track_caller]
    pub fn gelu(&self) -> Tensor {
        op("gelu", || self.activation(|x| &x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0)))
    }

    /// GELU approximated with tanh, as `gelu(approximate="tanh")`.
    #[must_use]
    #[track_caller]
    pub fn gelu_tanh(&self) -> Tensor {
        // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
        let gate = |x: &Tensor| ((x.square() * 0.044715 + 1.0) * x * (2.0 * FRAC_2_PI.sqrt())).sigmoid();
        op("gelu_tanh", || self.activation(|x| gate(&x) * x))
    }

    /// `x * sigmoid(x)`.
    #[must_use]
    #[track_caller]
    pub fn silu(&self) -> Tensor {
        op("silu", || self.activation(|x| (&x / ((-&x).exp() + 1.0)).differentiated_as(|| x.sigmoid() * &x)))
    }

    /// `exp(x)`, scaled so that it sums to 1 along `axis`.
    #[must_use]
    #[track_caller]
    pub fn softmax(&self, axis: impl Axis) -> Tensor {
        op("softmax", || {
            self.floats_only()?.in_working_precision(|x| {
                let weights = x.below_peak(axis)?.exp();
                Ok(&weights * weights.sum_keepdim(axis).reciprocal())
            })
        })
    }

    /// The logarithm of [`softmax`](Tensor::softmax), without its underflow.
    #[must_use]
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Axis) -> Tensor {
        op("log_softmax", || {
            self.floats_only()?.in_working_precision(|x| {
                let shifted = x.below_peak(axis)?;
                Ok(&shifted - shifted.exp().sum_keepdim(axis).log())
            })
        })
    }

    fn activation(&self, f: impl FnOnce(Tensor) -> Tensor) -> Result<Tensor> {
        self.floats_only()?.in_working_precision(|x| Ok(f(x)))
    }

    /// Each element less the greatest along `axis`, so that `exp` cannot overflow. The shift cancels, and so needs no
    /// gradient.
    fn below_peak(&self, axis: impl Axis) -> Result<Tensor> {
        Ok(self - self.detach().fold(ReduceOp::Max, axis)?)
    }
}
