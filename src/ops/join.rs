//! Tensors made of several, or of one several times.

use std::borrow::Borrow;

use super::check::at_most;
use super::operand::{Input, Kind, Operand};
use crate::base::{DType, Expr, MAX_ELEMENTS, Result, Seal, bail, ensure};
use crate::graph::{Facts, Op};
use crate::tensor::{Ambient, Axis, Dim, IntoShape, Tensor, apply, op};

/// How often [`Tensor::repeat_interleave`] repeats: an integer or a [`Dim`], or a `&Tensor` with a count for each
/// position.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an integer, a Dim or a &Tensor")]
pub trait Repeats {
    #[doc(hidden)]
    const SEAL: Seal;

    #[doc(hidden)]
    fn into_counts(self) -> Input;
}

impl<T: Into<Dim>> Repeats for T {
    const SEAL: Seal = Seal;

    fn into_counts(self) -> Input {
        self.into().into_input()
    }
}

impl Repeats for &Tensor {
    const SEAL: Seal = Seal;

    fn into_counts(self) -> Input {
        self.into_input()
    }
}

/// Joining and repeating.
impl Tensor {
    /// Joins tensors along an existing axis. As in PyTorch, one of shape `[0]` fits beside any other.
    #[must_use]
    #[track_caller]
    pub fn cat(tensors: &[impl Borrow<Tensor>], axis: impl Axis) -> Tensor {
        op("cat", || {
            let types = tensors.iter().map(|tensor| tensor.borrow().ty()).collect::<Result<Vec<_>>>()?;
            let Some(dtype) = types.iter().map(|ty| ty.dtype).reduce(DType::promote) else {
                bail!(Argument, "there are no tensors")
            };
            let mixed = types.iter().any(|ty| ty.rank() != 1);
            let counted = tensors
                .iter()
                .zip(&types)
                .filter(|(_, ty)| !(mixed && ty.rank() == 1 && Ambient.equal(&ty.shape[0], &Expr::ZERO)));
            let parts: Vec<Tensor> = counted.map(|(tensor, _)| tensor.borrow().cast(dtype)).collect();
            apply(Op::Concat { axis: parts[0].axis_and_size(axis)?.0 }, &parts.iter().collect::<Vec<_>>())
        })
    }

    /// Joins tensors of one shape along a new axis.
    #[must_use]
    #[track_caller]
    pub fn stack(tensors: &[impl Borrow<Tensor>], axis: impl Axis) -> Tensor {
        op("stack", || {
            Ok(Tensor::cat(&tensors.iter().map(|part| part.borrow().unsqueeze(axis)).collect::<Vec<_>>(), axis))
        })
    }

    /// The whole tensor, so many times along each axis. Counts beyond the rank add leading axes.
    #[must_use]
    #[track_caller]
    pub fn repeat(&self, counts: impl IntoShape) -> Tensor {
        op("repeat", || {
            let counts = counts.into_dims();
            let x = (self.of_rank("the tensor", 0..=counts.len())?.rank()..counts.len())
                .fold(self.clone(), |x, _| x.unsqueeze(0));
            counts.into_iter().enumerate().try_fold(x, |x, (axis, count)| x.repeated_into(axis, axis, count))
        })
    }

    /// [`repeat`](Tensor::repeat), once along the leading axes that have no count.
    #[must_use]
    #[track_caller]
    pub fn tile(&self, counts: impl IntoShape) -> Tensor {
        op("tile", || {
            let counts = counts.into_dims();
            Ok(self.repeat([vec![Dim::from(1); self.rank().saturating_sub(counts.len())], counts].concat()))
        })
    }

    /// Each position of `axis`, `count` times in a row. With a tensor of counts, one for each position or one for all,
    /// the length depends on the data, as that of [`nonzero`](Tensor::nonzero) does.
    #[must_use]
    #[track_caller]
    pub fn repeat_interleave(&self, count: impl Repeats, axis: impl Axis) -> Tensor {
        op("repeat_interleave", || {
            let (axis, _) = self.axis_and_size(axis)?;
            match count.into_counts().0 {
                Kind::Size(count) => self.repeated_into(axis, axis + 1, count),
                Kind::Tensor(counts) => Ok(self.index_select(axis, &repeated_positions(&counts, self.size(axis))?)),
                Kind::Number(_) | Kind::Huge(_) => unreachable!("an integer comes as a Dim"),
            }
        })
    }

    /// Moves each element `shift` further along `axis`. What leaves at one end comes in at the other.
    #[must_use]
    #[track_caller]
    pub fn roll(&self, shift: impl Into<Dim>, axis: impl Axis) -> Tensor {
        op("roll", || {
            let size = self.size(axis);
            let wrapped = shift.into() % size.max(1);
            Ok(Tensor::cat(&[self.narrow(axis, size - wrapped, wrapped), self.narrow(axis, 0, size - wrapped)], axis))
        })
    }

    /// Repeats along a new axis `at`, which is just before or after `axis`, and joins the two.
    fn repeated_into(&self, axis: usize, at: usize, count: Dim) -> Result<Tensor> {
        ensure!(at_most(0, count)?, Argument, "cannot repeat {count} times");
        if count.known() == Some(1) {
            return Ok(self.expand(self.shape()));
        }
        Ok(self.repeated_along(at, count).flatten(axis, axis + 1))
    }
}

/// Each of `0..size`, as often as its count says.
fn repeated_positions(counts: &Tensor, size: Dim) -> Result<Tensor> {
    let counts = counts.of_rank("the counts", 0..=1)?.as_indices()?.expand([size]);
    // A count that is negative takes the place of the total, and is refused as that. So does one that might wrap it.
    let extremes = counts.pad([1, 0], 0);
    let (least, most) = (extremes.amin(0), extremes.amax(0));
    let is_huge = counts.cast(DType::F64).sum(0).gt(MAX_ELEMENTS);
    let total =
        least.lt(0).where_cond(least, is_huge.where_cond(most.clamp_min(MAX_ELEMENTS + 1), counts.sum(0))).to_dim(..);
    // A position moves on by one at the end of each run, and so by several after runs that are empty.
    let steps = Tensor::zeros([total + 1], DType::I64).index_add(0, &counts.cumsum(0), &counts.ones_like());
    Ok(steps.narrow(0, 0, total).cumsum(0))
}
