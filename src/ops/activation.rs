//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use crate::tensor::{Axis, Tensor, op};

/// Activations. Halves are worked in `f32` and rounded once.
impl Tensor {
    /// `max(x, 0)`.
    #[track_caller]
    pub fn relu(&self) -> Tensor {
        op("relu", || Ok(self.maximum(0)))
    }

    /// The exact GELU, `x * (1 + erf(x / sqrt(2))) / 2`.
    #[track_caller]
    pub fn gelu(&self) -> Tensor {
        op("gelu", || self.floats_only()?.in_working_precision(|x| Ok(&x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0))))
    }

    /// GELU approximated with tanh, as `gelu(approximate="tanh")`.
    #[track_caller]
    pub fn gelu_tanh(&self) -> Tensor {
        // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
        let gate = |x: &Tensor| ((x.square() * 0.044715 + 1.0) * x * (2.0 * FRAC_2_PI.sqrt())).sigmoid();
        op("gelu_tanh", || self.floats_only()?.in_working_precision(|x| Ok(gate(&x) * x)))
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    pub fn silu(&self) -> Tensor {
        op("silu", || self.floats_only()?.in_working_precision(|x| Ok(&x / ((-&x).exp() + 1.0))))
    }

    /// `exp(x)`, scaled so that it sums to 1 along `axis`.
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
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Axis) -> Tensor {
        op("log_softmax", || {
            self.floats_only()?.in_working_precision(|x| {
                let shifted = x.below_peak(axis)?;
                Ok(&shifted - shifted.exp().sum_keepdim(axis).log())
            })
        })
    }

    /// Each element less the greatest along `axis`, so that `exp` cannot overflow.
    fn below_peak(&self, axis: impl Axis) -> crate::base::Result<Tensor> {
        Ok(self - self.fold(crate::graph::ReduceOp::Max, axis)?)
    }
}
