//! Ops that change a shape, or the order of its axes. In eager mode most share their tensor's memory, and in compiled
//! code they become index arithmetic.

use super::operand::broadcast_to;
use crate::base::{Condition, Expr, MAX_RANK, Result, bail, ensure};
use crate::graph::{Facts, Op, Shape};
use crate::tensor::tape::record_as;
use crate::tensor::{Ambient, Axes, Axis, Dim, IntoShape, Tensor, apply, op};
use crate::tensor::{resolve_axes, resolve_axis, resolve_shape};

/// Shapes and views.
impl Tensor {
    /// The same elements in another shape. One size may be `-1`, which stands for the rest.
    #[must_use]
    #[track_caller]
    #[doc(alias = "view")]
    pub fn reshape(&self, shape: impl IntoShape) -> Tensor {
        op("reshape", || {
            let shape = completed(resolve_shape(shape)?, &self.ty()?.shape)?;
            self.with_a_step(Op::Reshape(shape.clone()), self.reshape_to(shape)?)
        })
    }

    /// Joins the axes from `first` to `last`, both included.
    #[must_use]
    #[track_caller]
    pub fn flatten(&self, first: impl Axis, last: impl Axis) -> Tensor {
        op("flatten", || {
            let shape = self.ty()?.shape;
            let (first, last) = (resolve_axis(first, shape.len())?, resolve_axis(last, shape.len())?);
            ensure!(first <= last, Shape, "axis {first} comes after axis {last}");
            let end = shape.len().min(last + 1);
            self.reshape_to([&shape[..first], &[Expr::product(&shape[first..end])], &shape[end..]].concat().into())
        })
    }

    /// Adds an axis of size 1, which becomes `axis` of the result.
    #[must_use]
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Axis) -> Tensor {
        op("unsqueeze", || {
            let mut shape = self.ty()?.shape;
            shape.insert(resolve_axis(axis, shape.len() + 1)?, Expr::ONE);
            self.reshape_to(shape)
        })
    }

    /// Removes those of `axes` that have size 1.
    #[must_use]
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Tensor {
        op("squeeze", || {
            let shape = self.ty()?.shape;
            let axes = resolve_axes(axes, shape.len())?;
            let mut kept = Shape::new();
            for (axis, size) in shape.into_iter().enumerate() {
                if !axes.contains(&axis) || !Ambient::decide(Condition::equal(&size, &Expr::ONE))? {
                    kept.push(size);
                }
            }
            self.reshape_to(kept)
        })
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this tensor.
    #[must_use]
    #[track_caller]
    pub fn permute(&self, order: impl Axes) -> Tensor {
        op("permute", || self.permute_to(resolve_axes(order, self.ty()?.rank())?))
    }

    /// Swaps two axes.
    #[must_use]
    #[track_caller]
    pub fn transpose(&self, a: impl Axis, b: impl Axis) -> Tensor {
        op("transpose", || {
            let rank = self.ty()?.rank();
            let (a, b) = (resolve_axis(a, rank)?, resolve_axis(b, rank)?);
            let mut order: Vec<usize> = (0..rank).collect();
            if a != b {
                order.swap(a, b);
            }
            self.permute_to(order)
        })
    }

    /// A matrix's transpose. A tensor with fewer axes stays as it is.
    #[must_use]
    #[track_caller]
    pub fn t(&self) -> Tensor {
        op("t", || Ok(self.of_rank("the matrix", 0..=2)?.transpose(0, -1)))
    }

    /// Repeats axes of size 1, and adds leading axes, to reach `shape`. A size of `-1` keeps the axis as it is.
    #[must_use]
    #[track_caller]
    pub fn expand(&self, shape: impl IntoShape) -> Tensor {
        op("expand", || {
            let (own, mut shape) = (self.ty()?.shape, resolve_shape(shape)?);
            for (size, own) in shape.iter_mut().rev().zip(own.into_iter().rev()) {
                if *size == Expr::Const(-1) {
                    *size = own;
                }
            }
            self.with_a_step(Op::Broadcast(self.ty()?.shape), broadcast_to(self, &shape)?)
        })
    }

    /// Splits `axis` into several. One size may be `-1`, which stands for the rest.
    #[must_use]
    #[track_caller]
    pub fn unflatten(&self, axis: impl Axis, sizes: impl IntoShape) -> Tensor {
        op("unflatten", || {
            let ((axis, size), shape) = (self.axis_and_size(axis)?, self.ty()?.shape);
            let sizes = completed(resolve_shape(sizes)?, std::slice::from_ref(&size))?;
            let fits = !sizes.is_empty() && Ambient.equal(&Expr::product(&sizes), &size);
            ensure!(fits, Shape, "cannot view a size of {} as {}", Ambient.show(&size), Ambient.show_shape(&sizes));
            self.reshape_to([&shape[..axis], &sizes, &shape[axis + 1..]].concat().into())
        })
    }

    /// Moves the axis `from` to the position `to`, and keeps the others in order.
    #[must_use]
    #[track_caller]
    pub fn movedim(&self, from: impl Axis, to: impl Axis) -> Tensor {
        op("movedim", || {
            let rank = self.ty()?.rank();
            let (from, to) = (resolve_axis(from, rank)?, resolve_axis(to, rank)?);
            let mut order: Vec<usize> = (0..rank).filter(|&axis| axis != from).collect();
            order.splice(to..to, (rank > 0).then_some(from));
            self.permute_to(order)
        })
    }

    /// Turns each `factor * factor` channels of `[.., channels, height, width]` into a square of pixels.
    #[must_use]
    #[track_caller]
    pub fn pixel_shuffle(&self, factor: usize) -> Tensor {
        op("pixel_shuffle", || {
            let x = self.of_rank("the image", 3..=MAX_RANK)?.unflatten(-3, (-1, factor, factor));
            Ok(x.movedim(-3, -1).movedim(-4, -3).flatten(-2, -1).flatten(-3, -2))
        })
    }

    /// Undoes [`pixel_shuffle`](Tensor::pixel_shuffle).
    #[must_use]
    #[track_caller]
    pub fn pixel_unshuffle(&self, factor: usize) -> Tensor {
        op("pixel_unshuffle", || {
            let x = self.of_rank("the image", 3..=MAX_RANK)?.unflatten(-2, (-1, factor)).unflatten(-1, (-1, factor));
            Ok(x.movedim(-3, -4).movedim(-1, -3).flatten(-5, -3))
        })
    }

    /// Adds an axis along which the tensor repeats `count` times.
    pub(super) fn repeated_along(&self, axis: usize, count: Dim) -> Tensor {
        let mut shape = self.shape();
        shape.insert(axis.min(shape.len()), count);
        self.unsqueeze(axis).expand(shape)
    }

    /// A list, shaped so that it broadcasts along `axis` of this tensor.
    pub(crate) fn along_axis(&self, axis: usize, list: &Tensor) -> Tensor {
        (axis + 1..self.rank()).fold(list.clone(), |list, _| list.unsqueeze(-1))
    }

    /// Each element's position on `axis`, shaped so that it broadcasts.
    pub(crate) fn positions_on(&self, axis: usize) -> Tensor {
        self.along_axis(axis, &Tensor::positions(self.size(axis)))
    }

    /// `view`, with `op` on the tape if it is this very tensor. Another variant may not know that the op changes
    /// nothing, and both must add up gradients in the same order.
    fn with_a_step(&self, op: Op, view: Tensor) -> Result<Tensor> {
        if view.is_same_handle(self) { record_as(op, &[self], view) } else { Ok(view) }
    }

    pub(crate) fn reshape_to(&self, shape: Shape) -> Result<Tensor> {
        if self.ty()?.shape == shape { Ok(self.clone()) } else { apply(Op::Reshape(shape), &[self]) }
    }

    fn permute_to(&self, order: Vec<usize>) -> Result<Tensor> {
        if order.iter().copied().eq(0..self.ty()?.rank()) {
            Ok(self.clone())
        } else {
            apply(Op::Permute(order), &[self])
        }
    }
}

/// `shape`, with a -1 replaced by the size that gives it as many elements as `source`.
fn completed(mut shape: Shape, source: &[Expr]) -> Result<Shape> {
    let open: Vec<usize> = (0..shape.len()).filter(|&axis| shape[axis] == Expr::Const(-1)).collect();
    ensure!(open.len() <= 1, Shape, "shape {} has more than one -1", Ambient.show_shape(&shape));
    if let [axis] = open[..] {
        let (count, known) =
            (Expr::product(source), Expr::product(shape.iter().filter(|size| **size != Expr::Const(-1))));
        let rest = count.div_floor(&known);
        if !Ambient.at_most(&Expr::ONE, &known) || !Ambient.equal(&(&rest * &known), &count) {
            bail!(Shape, "cannot view {} as {}", Ambient.show_shape(source), Ambient.show_shape(&shape));
        }
        shape[axis] = rest;
    }
    Ok(shape)
}
