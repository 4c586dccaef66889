//! Lengths of vectors, and distances between them.

use super::check::{equal, shared_dtype};
use crate::base::ensure;
use crate::tensor::{Axis, Tensor, op};

/// Distances. `p` is as for [`norm`](Tensor::norm).
impl Tensor {
    /// Each vector along `axis`, divided by its norm or by `eps` if that is more.
    #[must_use]
    #[track_caller]
    pub fn normalize(&self, axis: impl Axis, p: f64, eps: f64) -> Tensor {
        op("normalize", || Ok(self / self.norm_keepdim(axis, p).clamp_min(eps)))
    }

    /// The cosine of the angle between each pair of vectors along `axis`. No length counts as less than `eps`.
    #[must_use]
    #[track_caller]
    pub fn cosine_similarity(&self, other: &Tensor, axis: impl Axis, eps: f64) -> Tensor {
        op("cosine_similarity", || {
            let both = self + other;
            both.floats_only()?;
            let unit = |x: &Tensor| x.expand(both.shape()).cast(both.dtype().widened()).normalize(axis, 2.0, eps);
            Ok((unit(self) * unit(other)).sum(axis).cast(both.dtype()))
        })
    }

    /// The distance from each row of `[.., m, d]` to each row of `[.., n, d]`, as `[.., m, n]`.
    #[must_use]
    #[track_caller]
    pub fn cdist(&self, other: &Tensor, p: f64) -> Tensor {
        op("cdist", || {
            shared_dtype([self.of_rank("the rows", 2..=usize::MAX)?, other.of_rank("the rows", 2..=usize::MAX)?])?;
            ensure!(p >= 0.0, Argument, "p is {p}, and may not be negative");
            ensure!(
                equal(self.size(-1), other.size(-1))?,
                Shape,
                "the rows of {} and {} differ",
                self.shown(),
                other.shown()
            );
            self.floats_only()?.in_working_precision(|x| Ok((x.unsqueeze(-2) - other.unsqueeze(-3)).norm(-1, p)))
        })
    }

    /// The distance from each row of a matrix to each later one, as a list.
    #[must_use]
    #[track_caller]
    pub fn pdist(&self, p: f64) -> Tensor {
        op("pdist", || {
            let count = self.of_rank("the matrix", 2..=2)?.size(0);
            let later = self.positions_on(0).lt(Tensor::positions(count)).flatten(0, 1);
            Ok(self.cdist(self, p).take(&later.nonzero_static(count * (count - 1) / 2).squeeze(1)))
        })
    }
}
