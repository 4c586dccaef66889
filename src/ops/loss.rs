//! Losses.

use super::check::equal;
use super::options::{CrossEntropyOptions, LossReduction};
use crate::base::{Error, Result, ensure};
use crate::tensor::{Tensor, op};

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
            let CrossEntropyOptions { reduction, label_smoothing: smoothing, ignore_index } = options.into();
            ensure!((0.0..=1.0).contains(&smoothing), Argument, "the label smoothing {smoothing} is outside 0..=1");
            let classes = usize::from(self.floats_only()?.of_rank("the logits", 1..=usize::MAX)?.rank() > 1);
            let (is_soft, mut shape) = (target.ty()?.dtype.is_float(), self.shape());
            if !is_soft {
                shape.remove(classes);
            }
            let fits = shape.len() == target.rank()
                && shape
                    .iter()
                    .zip(target.shape())
                    .try_fold(true, |fits, (&a, b)| Ok::<_, Error>(fits && equal(a, b)?))?;
            ensure!(fits, Shape, "the target {} does not fit the logits {}", target.shown(), self.shown());
            self.in_working_precision(|logits| {
                let surprise = -logits.log_softmax(classes);
                let smoothed = |loss: Tensor| {
                    if smoothing > 0.0 { loss * (1.0 - smoothing) + surprise.mean(classes) * smoothing } else { loss }
                };
                if is_soft {
                    return reduced(smoothed((&surprise * target.cast(logits.dtype())).sum(classes)), reduction);
                }
                let counted = target.as_indices()?.ne(ignore_index);
                let picked =
                    surprise.gather(classes, &counted.where_cond(target, 0).unsqueeze(classes)).squeeze(classes);
                let losses = counted.where_cond(smoothed(picked), 0);
                if reduction == LossReduction::Mean {
                    Ok(losses.sum(..) / counted.sum(..))
                } else {
                    reduced(losses, reduction)
                }
            })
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
}

fn reduced(losses: Tensor, reduction: LossReduction) -> Result<Tensor> {
    Ok(match reduction {
        LossReduction::Mean => losses.mean(..),
        LossReduction::Sum => losses.sum(..),
        LossReduction::None => losses,
    })
}
