//! Losses.

use std::convert::identity;

use super::check::{equal, shared_dtype};
use super::operand::{broadcast_to, promoted};
use super::options::{BinaryCrossEntropyOptions, CrossEntropyOptions, LossReduction};
use crate::base::{Error, Result, bail, ensure};
use crate::tensor::{Dim, Tensor, op};

/// The least logarithm in a binary cross entropy, and the least divisor in its slope. Both are PyTorch's.
const LEAST_LOG: f64 = -100.0;
const LEAST_VARIANCE: f64 = 1e-12;

/// Losses. Halves are worked in `f32` and rounded once.
impl Tensor {
    /// The negative log-likelihood of `target` under the softmax of these logits. The classes are axis 1, or the only
    /// axis. `target` holds class numbers, in the shape of the other axes, or probabilities, in the same shape.
    ///
    /// `options` is a [`LossReduction`], or [`CrossEntropyOptions`].
    #[must_use]
    #[track_caller]
    pub fn cross_entropy(&self, target: &Tensor, options: impl Into<CrossEntropyOptions>) -> Tensor {
        op("cross_entropy", || {
            let classes = self.class_axis("the logits", target)?;
            self.in_working_precision(|logits| {
                expected_surprise(&logits.log_softmax(classes), classes, target, options.into())
            })
        })
    }

    /// [`cross_entropy`](Tensor::cross_entropy) of what are already the logarithms of probabilities. `target` holds
    /// class numbers, and there is no label smoothing.
    #[must_use]
    #[track_caller]
    pub fn nll_loss(&self, target: &Tensor, options: impl Into<CrossEntropyOptions>) -> Tensor {
        op("nll_loss", || {
            let options = options.into();
            let smoothing = options.label_smoothing;
            ensure!(smoothing == 0.0, Argument, "only cross_entropy has label smoothing, such as this {smoothing}");
            let classes = self.class_axis("the input", &target.as_indices()?)?;
            self.in_working_precision(|logs| expected_surprise(&logs, classes, target, options))
        })
    }

    /// `-(target * log(x) + (1 - target) * log(1 - x))`, for probabilities of one shape. No logarithm counts as less
    /// than -100. A number outside 0 to 1 is an `Index` error.
    ///
    /// `options` is a [`LossReduction`], or [`BinaryCrossEntropyOptions`].
    #[must_use]
    #[track_caller]
    pub fn binary_cross_entropy(&self, target: &Tensor, options: impl Into<BinaryCrossEntropyOptions>) -> Tensor {
        op("binary_cross_entropy", || {
            let BinaryCrossEntropyOptions { reduction, weight, pos_weight } = options.into();
            ensure!(pos_weight.is_none(), Argument, "only binary_cross_entropy_with_logits has a pos_weight");
            shared_dtype([self.floats_only()?, target])?;
            check_target(target, &self.shape(), "the input", self)?;
            self.in_working_precision(|x| {
                let (x, target) = (x.probabilities("the input")?, target.cast(x.dtype()).probabilities("the target")?);
                let losses = binary_surprise(&x, &target).differentiated_as(|| with_bounded_slope(&x, &target));
                reduced(weighted(losses, weight.as_ref())?, reduction)
            })
        })
    }

    /// [`binary_cross_entropy`](Tensor::binary_cross_entropy) of the sigmoid of these logits, without its underflow.
    #[must_use]
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(
        &self,
        target: &Tensor,
        options: impl Into<BinaryCrossEntropyOptions>,
    ) -> Tensor {
        op("binary_cross_entropy_with_logits", || {
            let BinaryCrossEntropyOptions { reduction, weight, pos_weight } = options.into();
            check_target(target.floats_only()?, &self.floats_only()?.shape(), "the logits", self)?;
            let losses = self.in_working_precision_with(target, |x, target| {
                let positive = weighted(target.clone(), pos_weight.as_ref())?;
                // Each term is small where the answer is right, so nothing cancels.
                let losses = -(positive * x.logsigmoid() + (1.0 - target) * (-&x).logsigmoid());
                reduced(weighted(losses, weight.as_ref())?, reduction)
            })?;
            Ok(losses.cast(target.dtype()))
        })
    }

    /// The squared difference from `target`, which broadcasts.
    #[must_use]
    #[track_caller]
    pub fn mse_loss(&self, target: &Tensor, reduction: LossReduction) -> Tensor {
        op("mse_loss", || {
            (self - target).floats_only()?.in_working_precision(|difference| reduced(difference.square(), reduction))
        })
    }

    /// The distance from `target`, which broadcasts.
    #[must_use]
    #[track_caller]
    pub fn l1_loss(&self, target: &Tensor, reduction: LossReduction) -> Tensor {
        op("l1_loss", || self.in_working_precision_with(target, |x, target| reduced((x - target).abs(), reduction)))
    }

    /// [`huber_loss`](Tensor::huber_loss) over `beta`, whose default in PyTorch is 1. With a `beta` of 0 it is
    /// [`l1_loss`](Tensor::l1_loss).
    #[must_use]
    #[track_caller]
    pub fn smooth_l1_loss(&self, target: &Tensor, reduction: LossReduction, beta: f64) -> Tensor {
        op("smooth_l1_loss", || {
            ensure!(beta >= 0.0, Argument, "beta is {beta}, and may not be negative");
            if beta == 0.0 {
                return Ok(self.l1_loss(target, reduction));
            }
            self.in_working_precision_with(target, |x, target| {
                reduced(rounded_distance(&(x - target), beta), reduction)
            })
        })
    }

    /// Half the squared difference from `target` up to a distance of `delta`, and the straight line that goes on from
    /// there. `target` broadcasts, and PyTorch's default `delta` is 1.
    #[must_use]
    #[track_caller]
    pub fn huber_loss(&self, target: &Tensor, reduction: LossReduction, delta: f64) -> Tensor {
        op("huber_loss", || {
            ensure!(delta > 0.0, Argument, "delta is {delta}, and must be positive");
            let losses = self.in_working_precision_with(target, |x, target| {
                let difference = x - target;
                let (near, within) = within_distance(&difference, delta);
                let losses = near.where_cond(within.square() * 0.5, (difference.abs() - 0.5 * delta) * delta);
                reduced(losses, reduction)
            })?;
            Ok(losses.cast(self.floats_only()?.dtype()))
        })
    }

    /// `target * (log(target) - x)`, where this tensor holds the logarithms of probabilities. With `log_target`, so
    /// does `target`. It broadcasts. [`LossReduction::BatchMean`] gives the Kullback-Leibler divergence.
    #[must_use]
    #[track_caller]
    pub fn kl_div(&self, target: &Tensor, reduction: LossReduction, log_target: bool) -> Tensor {
        op("kl_div", || {
            self.floats_only()?.in_working_precision_with(target.floats_only()?, |x, target| {
                let losses =
                    if log_target { target.exp() * (&target - x) } else { target.xlogy(&target) - &target * x };
                match reduction {
                    LossReduction::BatchMean => Ok(losses.sum(..) / self.at_least_1d().size(0)),
                    _ => reduced(losses, reduction),
                }
            })
        })
    }

    /// The axis of the classes, if `target` has class numbers or probabilities for this tensor.
    fn class_axis(&self, role: &str, target: &Tensor) -> Result<usize> {
        let classes = usize::from(self.floats_only()?.of_rank(role, 1..=usize::MAX)?.rank() > 1);
        let mut shape = self.shape();
        if !target.ty()?.dtype.is_float() {
            shape.remove(classes);
        }
        check_target(target, &shape, role, self).map(|()| classes)
    }

    /// [`in_working_precision`](Tensor::in_working_precision), for two tensors that promote to a float.
    fn in_working_precision_with(
        &self,
        other: &Tensor,
        f: impl FnOnce(Tensor, Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (a, b) = promoted(self, other, identity)?;
        a.floats_only()?.in_working_precision(|a| {
            let b = b.cast(a.dtype());
            f(a, b)
        })
    }

    /// This tensor, or an error if an element is outside 0 to 1.
    fn probabilities(&self, role: &str) -> Result<Tensor> {
        self.only_where(&(self.ge(0) & self.le(1)), format!("{role} holds {{}}, which is not a probability in 0..=1"))
    }
}

/// Refuses a `target` for `input` of any other shape than `shape`.
fn check_target(target: &Tensor, shape: &[Dim], role: &str, input: &Tensor) -> Result<()> {
    let same = |fits: bool, (&a, b): (&Dim, Dim)| Ok::<_, Error>(fits && equal(a, b)?);
    let fits = shape.len() == target.ty()?.rank() && shape.iter().zip(target.shape()).try_fold(true, same)?;
    ensure!(fits, Shape, "the target {} does not fit {role} {}", target.shown(), input.shown());
    Ok(())
}

/// The cross entropy, from the logarithm of each class's probability.
fn expected_surprise(logs: &Tensor, classes: usize, target: &Tensor, options: CrossEntropyOptions) -> Result<Tensor> {
    let CrossEntropyOptions { reduction, label_smoothing: smoothing, ignore_index, weight } = options;
    ensure!((0.0..=1.0).contains(&smoothing), Argument, "the label smoothing {smoothing} is outside 0..=1");
    let weight = match weight {
        Some(weight) => Some(weight.floats_only()?.per_channel("the weight", logs.size(classes))?.cast(logs.dtype())),
        None => None,
    };
    let of_each_class =
        || weight.iter().fold(-logs, |surprise, weight| &surprise * surprise.along_axis(classes, weight));
    let smoothed = |loss: Tensor| {
        if smoothing > 0.0 { loss * (1.0 - smoothing) + of_each_class().mean(classes) * smoothing } else { loss }
    };
    if target.dtype().is_float() {
        return reduced(smoothed((of_each_class() * target.cast(logs.dtype())).sum(classes)), reduction);
    }
    let counted = target.as_indices()?.ne(ignore_index);
    let class = counted.where_cond(target, 0);
    let share = weight.as_ref().map(|weight| counted.where_cond(weight.take(&class), 0));
    let picked = -logs.gather(classes, &class.unsqueeze(classes)).squeeze(classes);
    let losses = counted.where_cond(smoothed(weighted(picked, share.as_ref())?), 0);
    if reduction != LossReduction::Mean {
        return reduced(losses, reduction);
    }
    Ok(losses.sum(..) / share.unwrap_or(counted).sum(..))
}

fn binary_surprise(x: &Tensor, target: &Tensor) -> Tensor {
    (target - 1.0) * (-x).log1p().clamp_min(LEAST_LOG) - target * x.log().clamp_min(LEAST_LOG)
}

/// A function with the slopes of [`binary_surprise`], but whose slope in `x` stays finite at 0 and 1.
fn with_bounded_slope(x: &Tensor, target: &Tensor) -> Tensor {
    let inside = (x * (1.0 - x)).ge(LEAST_VARIANCE);
    let at_the_edge = x * ((x - target) / LEAST_VARIANCE).detach() - target * x.logit().detach();
    inside.where_cond(binary_surprise(&inside.where_cond(x, 0.5), target), at_the_edge)
}

/// `|difference|`, with a parabola for its corner.
fn rounded_distance(difference: &Tensor, beta: f64) -> Tensor {
    let (near, within) = within_distance(difference, beta);
    near.where_cond(within.square() * 0.5 / beta, difference.abs() - 0.5 * beta)
}

/// Where `difference` is NaN or nearer to 0 than `distance`, and its values there. The others are 0, so that the
/// square of one that is not wanted has no infinite slope.
fn within_distance(difference: &Tensor, distance: f64) -> (Tensor, Tensor) {
    let near = !difference.abs().ge(distance);
    let within = near.where_cond(difference, 0);
    (near, within)
}

/// `losses` times a weight that broadcasts to them.
fn weighted(losses: Tensor, weight: Option<&Tensor>) -> Result<Tensor> {
    let Some(weight) = weight else { return Ok(losses) };
    Ok(&losses * broadcast_to(&weight.cast(losses.dtype()), &losses.ty()?.shape)?)
}

fn reduced(losses: Tensor, reduction: LossReduction) -> Result<Tensor> {
    Ok(match reduction {
        LossReduction::Mean => losses.mean(..),
        LossReduction::Sum => losses.sum(..),
        LossReduction::None => losses,
        LossReduction::BatchMean => bail!(Argument, "only kl_div has the reduction BatchMean"),
    })
}
