//! Normalization layers.

use crate::base::{Expr, Result, ensure};
use crate::graph::Facts;
use crate::tensor::{Ambient, Tensor, op};

/// Norms. Each works over as many trailing axes as its weight has, or over the last axis if it has none.
impl Tensor {
    /// `(x - mean) / sqrt(variance + eps) * weight + bias`.
    #[track_caller]
    pub fn layer_norm<'a>(
        &self,
        weight: impl Into<Option<&'a Tensor>>,
        bias: impl Into<Option<&'a Tensor>>,
        eps: f64,
    ) -> Tensor {
        op("layer_norm", || {
            self.normalize(weight.into(), bias.into(), |x, axes| unit_rms(&x - x.mean_keepdim(axes), axes, eps))
        })
    }

    /// `x / sqrt(mean(x * x) + eps) * weight`.
    #[track_caller]
    pub fn rms_norm<'a>(&self, weight: impl Into<Option<&'a Tensor>>, eps: f64) -> Tensor {
        op("rms_norm", || self.normalize(weight.into(), None, |x, axes| unit_rms(x, axes, eps)))
    }

    fn normalize(
        &self,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        standardize: impl FnOnce(Tensor, &[usize]) -> Tensor,
    ) -> Result<Tensor> {
        let shape = self.floats_only()?.ty()?.shape;
        let count = weight.or(bias).map_or(Ok(1), |parameter| parameter.ty().map(|ty| ty.rank()))?;
        let first = shape.len().saturating_sub(count);
        for parameter in weight.iter().chain(&bias) {
            let own = parameter.ty()?.shape;
            let same = |(a, b): (&Expr, &Expr)| Ambient.equal(a, b);
            let fits = count > 0 && own.len() == shape.len() - first && own.iter().zip(&shape[first..]).all(same);
            let (own, shape) = (Ambient.show_shape(&own), Ambient.show_shape(&shape));
            ensure!(fits, Shape, "a weight or bias of shape {own} is not the last axes of {shape}");
        }
        self.in_working_precision(|x| {
            let working = x.dtype();
            let y = standardize(x, &(first..shape.len()).collect::<Vec<_>>());
            let y = weight.map_or(y.clone(), |weight| y * weight.cast(working));
            Ok(bias.map_or(y.clone(), |bias| y + bias.cast(working)))
        })
    }
}

fn unit_rms(x: Tensor, axes: &[usize], eps: f64) -> Tensor {
    (x.square().mean_keepdim(axes) + eps).rsqrt() * x
}
