//! Lengths of vectors, and distances between them.

use super::check::{equal, shared_dtype};
use super::reduce::root;
use crate::base::{DType, ensure};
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
            self.floats_only()?.in_working_precision(|x| match p {
                2.0 => Ok(root(squared_distances(&x, &other.cast(x.dtype())), p)),
                _ => Ok(differences(&x, other).norm(-2, p)),
            })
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

/// `[.., m, d, n]`, so that the rows of `y` are the lanes of a sum over `d`, however short that is.
fn differences(x: &Tensor, y: &Tensor) -> Tensor {
    x.unsqueeze(-1) - y.transpose(-1, -2).unsqueeze(-3)
}

/// `|x|^2 + |y|^2 - 2 x y`, in which the terms cancel where two rows are close. So those of `f32` are worked in `f64`, and
/// those of `f64` are subtracted first. The gradient loses less that way, and is two products of the rows' own dtype.
fn squared_distances(x: &Tensor, y: &Tensor) -> Tensor {
    let squares = |x: &Tensor, y: &Tensor| x.square().sum_keepdim(-1) + y.square().sum(-1).unsqueeze(-2);
    let expanded = |squares: &Tensor, x: &Tensor, y: &Tensor| squares - 2 * x.matmul(&y.transpose(-1, -2));
    let values = if x.dtype() == DType::F64 {
        differences(x, y).square().sum(-2)
    } else {
        let [x, y] = [x, y].map(|rows| rows.cast(DType::F64));
        // An infinity makes the squares infinite. In the product it stands as a number that overflows only with its like.
        let huge = 2f64.powi(520);
        let (squares, [x, y]) = (squares(&x, &y), [&x, &y].map(|rows| rows.clamp(-huge, huge)));
        // What is left of equal rows is only the error of the sums.
        let (total, noise) = (expanded(&squares, &x, &y), squares * 2f64.powi(-48));
        total.lt(noise).where_cond(0, &total).cast(DType::F32)
    };
    values.differentiated_as(|| expanded(&squares(x, y), x, y))
}
