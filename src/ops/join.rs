//! Tensors made of several, or of one several times.

use std::borrow::Borrow;

use super::check::at_most;
use crate::base::{DType, Expr, Result, bail, ensure};
use crate::graph::{Facts, Op};
use crate::tensor::{Ambient, Axis, Dim, IntoShape, Tensor, apply, op};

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

    /// Each position of `axis`, `count` times in a row.
    #[must_use]
    #[track_caller]
    pub fn repeat_interleave(&self, count: impl Into<Dim>, axis: impl Axis) -> Tensor {
        op("repeat_interleave", || {
            let (axis, _) = self.axis_and_size(axis)?;
            self.repeated_into(axis, axis + 1, count.into())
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
        Ok(if count.known() == Some(1) { self.clone() } else { self.repeated_along(at, count).flatten(axis, axis + 1) })
    }
}
