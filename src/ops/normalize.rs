//! Normalization layers.

use super::check::{at_most, equal};
use crate::base::{Condition, Expr, Result, ensure};
use crate::graph::Facts;
use crate::tensor::{Ambient, Dim, Tensor, op};

/// Norms. The first two work over as many trailing axes as their weight has, or over the last axis if there is none.
impl Tensor {
    /// `(x - mean) / sqrt(variance + eps) * weight + bias`.
    #[must_use]
    #[track_caller]
    pub fn layer_norm<'a>(
        &self,
        weight: impl Into<Option<&'a Tensor>>,
        bias: impl Into<Option<&'a Tensor>>,
        eps: f64,
    ) -> Tensor {
        op("layer_norm", || self.over_last_axes(weight.into(), bias.into(), |x, axes| standardized(&x, axes, eps)))
    }

    /// `x / sqrt(mean(x * x) + eps) * weight`.
    #[must_use]
    #[track_caller]
    pub fn rms_norm<'a>(&self, weight: impl Into<Option<&'a Tensor>>, eps: f64) -> Tensor {
        op("rms_norm", || self.over_last_axes(weight.into(), None, |x, axes| unit_rms(x, axes, eps)))
    }

    /// Standardizes each channel of `[batch, channels, ..]`, then scales and shifts it. With `running`, a mean and a
    /// variance for each channel, it uses those. With `None` it uses the batch's own, as in training.
    #[must_use]
    #[track_caller]
    pub fn batch_norm<'a>(
        &self,
        running: Option<(&Tensor, &Tensor)>,
        weight: impl Into<Option<&'a Tensor>>,
        bias: impl Into<Option<&'a Tensor>>,
        eps: f64,
    ) -> Tensor {
        op("batch_norm", || {
            self.over_channels(weight.into(), bias.into(), |x| {
                let Some((mean, variance)) = running else {
                    let axes: Vec<usize> = (0..x.rank()).filter(|&axis| axis != 1).collect();
                    return Ok(standardized(x.with_a_variance(&axes)?, &axes, eps));
                };
                Ok((&x - x.channel_parameter("the mean", &mean.detach())?)
                    * (x.channel_parameter("the variance", &variance.detach())? + eps).rsqrt())
            })
        })
    }

    /// Standardizes each of `groups` runs of channels in each sample of `[batch, channels, ..]`, then scales and
    /// shifts each channel.
    #[must_use]
    #[track_caller]
    pub fn group_norm<'a>(
        &self,
        groups: impl Into<Dim>,
        weight: impl Into<Option<&'a Tensor>>,
        bias: impl Into<Option<&'a Tensor>>,
        eps: f64,
    ) -> Tensor {
        op("group_norm", || {
            let (weight, bias) = (weight.into(), bias.into());
            self.floats_only()?.of_rank("the input", 2..=usize::MAX)?.in_working_precision(|x| {
                let [weight, bias] = x.channel_parameters(weight, bias)?;
                let (groups, channels) = (groups.into(), x.size(1));
                let fits = at_most(1, groups)? && equal(channels / groups * groups, channels)?;
                ensure!(fits, Shape, "{channels} channels are not {groups} equal groups");
                // It is scaled by groups too, while each is in cache.
                let by_groups = [groups, channels / groups, Dim::product(x.shape()[2..].to_vec())];
                let grouped = x.reshape([&[x.size(0)], &by_groups[..]].concat());
                let [weight, bias] =
                    [weight, bias].map(|own| own.map(|own| own.reshape((groups, channels / groups, 1))));
                let standard = standardized(&grouped.flatten(2, 3), &[2], eps).reshape(grouped.shape());
                Ok(affine(standard, weight.as_ref(), bias.as_ref()).reshape(x.shape()))
            })
        })
    }

    /// [`group_norm`](Tensor::group_norm) with each channel a group.
    #[must_use]
    #[track_caller]
    pub fn instance_norm<'a>(
        &self,
        weight: impl Into<Option<&'a Tensor>>,
        bias: impl Into<Option<&'a Tensor>>,
        eps: f64,
    ) -> Tensor {
        op("instance_norm", || {
            let spatial: Vec<usize> = (2..self.of_rank("the input", 3..=usize::MAX)?.rank()).collect();
            Ok(self.with_a_variance(&spatial)?.group_norm(self.size(1), weight, bias, eps))
        })
    }

    fn over_channels(
        &self,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        standardize: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.floats_only()?.of_rank("the input", 2..=usize::MAX)?.in_working_precision(|x| {
            let [weight, bias] = x.channel_parameters(weight, bias)?;
            Ok(affine(standardize(x)?, weight.as_ref(), bias.as_ref()))
        })
    }

    fn with_a_variance(&self, axes: &[usize]) -> Result<&Tensor> {
        let shape = self.ty()?.shape;
        let lone = Condition::equal(&Expr::product(axes.iter().map(|&axis| &shape[axis])), &Expr::ONE);
        ensure!(Ambient.require(lone.negated()), Shape, "{} has only one value along {axes:?}", self.shown());
        Ok(self)
    }

    fn channel_parameters(&self, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Result<[Option<Tensor>; 2]> {
        let aligned = |role: &str, own: Option<&Tensor>| own.map(|own| self.channel_parameter(role, own)).transpose();
        Ok([aligned("the weight", weight)?, aligned("the bias", bias)?])
    }

    fn channel_parameter(&self, role: &str, parameter: &Tensor) -> Result<Tensor> {
        Ok(self.along_axis(1, &parameter.floats_only()?.per_channel(role, self.size(1))?.cast(self.dtype())))
    }

    fn over_last_axes(
        &self,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        standardize: impl FnOnce(Tensor, &[usize]) -> Tensor,
    ) -> Result<Tensor> {
        let shape = self.floats_only()?.ty()?.shape;
        let count = weight.or(bias).map_or(Ok(1), |parameter| parameter.ty().map(|ty| ty.rank()))?;
        let first = shape.len().saturating_sub(count);
        for parameter in weight.iter().chain(&bias) {
            let own = parameter.floats_only()?.ty()?.shape;
            let same = |(a, b): (&Expr, &Expr)| Ambient.equal(a, b);
            let fits = count > 0 && own.len() == shape.len() - first && own.iter().zip(&shape[first..]).all(same);
            ensure!(
                fits,
                Shape,
                "a weight or bias of shape {} is not the last axes of {}",
                parameter.shown(),
                self.shown()
            );
        }
        self.in_working_precision(|x| {
            Ok(affine(standardize(x, &(first..shape.len()).collect::<Vec<_>>()), weight, bias))
        })
    }
}

fn affine(x: Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Tensor {
    let scaled = weight.into_iter().fold(x, |x, weight| &x * weight.cast(x.dtype()));
    bias.into_iter().fold(scaled, |x, bias| &x + bias.cast(x.dtype()))
}

fn standardized(x: &Tensor, axes: &[usize], eps: f64) -> Tensor {
    unit_rms(x - x.mean_keepdim(axes), axes, eps)
}

fn unit_rms(x: Tensor, axes: &[usize], eps: f64) -> Tensor {
    (x.square().mean_keepdim(axes) + eps).rsqrt() * x
}
