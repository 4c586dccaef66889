//! Ops that rearrange elements. In eager mode most share their tensor's memory, and in compiled code
//! they become index arithmetic.

use std::borrow::Borrow;

use super::operand::broadcast_to;
use crate::base::{Condition, DType, Expr, Result, bail, ensure};
use crate::graph::{Facts, Op, Shape};
use crate::tensor::{Ambient, Axes, Axis, Dim, IntoShape, Tensor, apply, attempt, op};
use crate::tensor::{resolve_axes, resolve_axis, resolve_shape};

/// Shapes and views.
impl Tensor {
    /// The same elements in another shape. One size may be `-1`, which stands for the rest.
    #[track_caller]
    pub fn reshape(&self, shape: impl IntoShape) -> Tensor {
        op("reshape", || {
            let (ty, mut shape) = (self.ty()?, resolve_shape(shape)?);
            let open: Vec<usize> = (0..shape.len()).filter(|&axis| shape[axis] == Expr::Const(-1)).collect();
            ensure!(open.len() <= 1, Shape, "shape {} has more than one -1", Ambient.show_shape(&shape));
            if let [axis] = open[..] {
                let known = Expr::product(shape.iter().filter(|size| **size != Expr::Const(-1)));
                let rest = ty.count().div_floor(&known);
                if !Ambient.at_most(&Expr::ONE, &known) || !Ambient.equal(&(&rest * &known), &ty.count()) {
                    bail!(Shape, "cannot view {} as {}", Ambient.show_shape(&ty.shape), Ambient.show_shape(&shape));
                }
                shape[axis] = rest;
            }
            self.reshape_to(shape)
        })
    }

    /// Joins the axes from `first` to `last`, both included.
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
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Axis) -> Tensor {
        op("unsqueeze", || {
            let mut shape = self.ty()?.shape;
            shape.insert(resolve_axis(axis, shape.len() + 1)?, Expr::ONE);
            self.reshape_to(shape)
        })
    }

    /// Removes those of `axes` that have size 1.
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
    #[track_caller]
    pub fn permute(&self, order: impl Axes) -> Tensor {
        op("permute", || self.permute_to(resolve_axes(order, self.ty()?.rank())?))
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, a: impl Axis, b: impl Axis) -> Tensor {
        op("transpose", || {
            let rank = self.ty()?.rank();
            let (a, b) = (resolve_axis(a, rank)?, resolve_axis(b, rank)?);
            self.permute_to(
                (0..rank)
                    .map(|axis| {
                        if axis == a {
                            b
                        } else if axis == b {
                            a
                        } else {
                            axis
                        }
                    })
                    .collect(),
            )
        })
    }

    /// Repeats axes of size 1, and adds leading axes, to reach `shape`. A size of `-1` keeps the axis as it is.
    #[track_caller]
    pub fn expand(&self, shape: impl IntoShape) -> Tensor {
        op("expand", || {
            let (own, mut shape) = (self.ty()?.shape, resolve_shape(shape)?);
            for (size, own) in shape.iter_mut().rev().zip(own.into_iter().rev()) {
                if *size == Expr::Const(-1) {
                    *size = own;
                }
            }
            broadcast_to(self, &shape)
        })
    }

    /// `len` positions of `axis`, from `start`. A negative start counts from the end.
    #[track_caller]
    pub fn narrow(&self, axis: impl Axis, start: impl Into<Dim>, len: impl Into<Dim>) -> Tensor {
        op("narrow", || {
            let (axis, size) = self.axis_and_size(axis)?;
            let start = from_either_end(start.into().expr()?, &size)?;
            self.slice_to(axis, start, len.into().expr()?, 1)
        })
    }

    /// The position `index` of `axis`, with that axis removed. A negative index counts from the end.
    #[track_caller]
    pub fn select(&self, axis: impl Axis, index: impl Into<Dim>) -> Tensor {
        op("select", || Ok(self.narrow(axis, index, 1).squeeze(axis)))
    }

    /// Reverses the order along each of `axes`.
    #[track_caller]
    pub fn flip(&self, axes: impl Axes) -> Tensor {
        op("flip", || {
            let shape = self.ty()?.shape;
            let reverse = |x: Tensor, axis: usize| x.slice_to(axis, &shape[axis] - 1, shape[axis].clone(), -1);
            resolve_axes(axes, shape.len())?.into_iter().try_fold(self.clone(), reverse)
        })
    }

    /// Cuts `axis` into `N` equal parts. Unlike PyTorch's, it refuses a size that does not divide.
    #[track_caller]
    pub fn chunk<const N: usize>(&self, axis: impl Axis) -> [Tensor; N] {
        let len = attempt("chunk", || {
            let (_, size) = self.axis_and_size(axis)?;
            let len = size.div_floor(&N.into());
            let divides = Ambient.equal(&(&len * Expr::from(N)), &size);
            ensure!(divides, Shape, "a size of {} has no {N} equal parts", Ambient.show(&size));
            Ok(Dim::of(len))
        });
        let mut parts = Vec::new();
        for part in 0..N {
            parts.push(op("chunk", || len.clone().map(|len| self.narrow(axis, len * part, len))));
        }
        parts.try_into().expect("there are N parts")
    }

    /// Joins tensors along an existing axis.
    #[track_caller]
    pub fn cat(tensors: &[impl Borrow<Tensor>], axis: impl Axis) -> Tensor {
        op("cat", || {
            let dtypes = tensors.iter().map(|tensor| Ok(tensor.borrow().ty()?.dtype)).collect::<Result<Vec<_>>>()?;
            let Some(dtype) = dtypes.into_iter().reduce(DType::promote) else {
                bail!(Argument, "there are no tensors")
            };
            let (axis, _) = tensors[0].borrow().axis_and_size(axis)?;
            let parts: Vec<Tensor> = tensors.iter().map(|tensor| tensor.borrow().cast(dtype)).collect();
            apply(Op::Concat { axis }, &parts.iter().collect::<Vec<_>>())
        })
    }

    /// Joins tensors of one shape along a new axis.
    #[track_caller]
    pub fn stack(tensors: &[impl Borrow<Tensor>], axis: impl Axis) -> Tensor {
        op("stack", || {
            Ok(Tensor::cat(&tensors.iter().map(|part| part.borrow().unsqueeze(axis)).collect::<Vec<_>>(), axis))
        })
    }

    /// Adds `before` and `after` positions that hold `value` at the two ends of `axis`.
    #[track_caller]
    pub fn pad(
        &self,
        axis: impl Axis,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        value: impl super::Operand,
    ) -> Tensor {
        op("pad", || {
            let ((axis, _), ty) = (self.axis_and_size(axis)?, self.ty()?);
            let value = value.into_input().to_tensor(ty.dtype)?;
            let margin = |len: Dim| {
                let mut shape = ty.shape.clone();
                shape[axis] = len.expr()?;
                broadcast_to(&value, &shape)
            };
            apply(Op::Concat { axis }, &[&margin(before.into())?, self, &margin(after.into())?])
        })
    }

    /// Resolves an axis that must exist.
    pub(super) fn axis_and_size(&self, axis: impl Axis) -> Result<(usize, Expr)> {
        let shape = self.ty()?.shape;
        ensure!(!shape.is_empty(), Shape, "there is no axis {} in a tensor of rank 0", axis.position());
        let axis = resolve_axis(axis, shape.len())?;
        Ok((axis, shape[axis].clone()))
    }

    pub(super) fn reshape_to(&self, shape: Shape) -> Result<Tensor> {
        if self.ty()?.shape == shape { Ok(self.clone()) } else { apply(Op::Reshape(shape), &[self]) }
    }

    fn permute_to(&self, order: Vec<usize>) -> Result<Tensor> {
        if order.iter().copied().eq(0..self.ty()?.rank()) {
            Ok(self.clone())
        } else {
            apply(Op::Permute(order), &[self])
        }
    }

    fn slice_to(&self, axis: usize, start: Expr, len: Expr, step: i64) -> Result<Tensor> {
        let whole = step == 1 && start == Expr::ZERO && len == self.ty()?.shape[axis];
        if whole { Ok(self.clone()) } else { apply(Op::Slice { axis, start, len, step }, &[self]) }
    }
}

/// With no example to go by, a position that may be negative is taken to count from the start.
fn from_either_end(position: Expr, size: &Expr) -> Result<Expr> {
    if Ambient.at_most(&Expr::ZERO, &position) {
        return Ok(position);
    }
    let inside = Ambient.at_most(&Expr::ZERO, &(&position + size));
    ensure!(inside, Index, "position {} is outside an axis of size {}", Ambient.show(&position), Ambient.show(size));
    Ok(position + size)
}
