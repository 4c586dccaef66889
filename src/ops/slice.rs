//! Parts of a tensor, at positions that are known without reading one.

use super::check::{at_most, equal};
use crate::base::{Condition, DType, Expr, MAX_ELEMENTS, Result, ensure};
use crate::graph::{Facts, MAX_NODES, Op};
use crate::tensor::tape::record_as;
use crate::tensor::trace::keep_small;
use crate::tensor::{Ambient, Axes, Axis, Dim, IntoShape, Tensor, apply, attempt, op, resolve_axes};

/// Slices. A negative position counts from the end.
impl Tensor {
    /// `len` positions of `axis`, from `start`.
    #[must_use]
    #[track_caller]
    pub fn narrow(&self, axis: impl Axis, start: impl Into<Dim>, len: impl Into<Dim>) -> Tensor {
        op("narrow", || {
            let (axis, size) = self.axis_and_size(axis)?;
            let (start, len) = (start.into().expr()?, len.into().expr()?);
            // A start such as `size - 1` is negative only where it would not fit from the end either.
            let fits_from_end =
                || [&start * -1 - 1, &start + &size, &start * -1 - &len, len.clone()].map(Condition::NonNegative);
            let is_from_start = start.range().0 >= 0 || Ambient::never(fits_from_end().into());
            let position = if is_from_start { start.clone() } else { from_either_end(&start, &size) };
            let inside = Ambient.at_most(&Expr::ZERO, &position);
            ensure!(
                inside,
                Index,
                "position {} is outside an axis of size {}",
                Ambient.show(&start),
                Ambient.show(&size)
            );
            self.slice_to(axis, position, len, 1)
        })
    }

    /// Python's `start:end:step` along `axis`. As there, an end past the axis stops at its edge.
    #[must_use]
    #[track_caller]
    pub fn slice(&self, axis: impl Axis, start: impl Into<Dim>, end: impl Into<Dim>, step: usize) -> Tensor {
        op("slice", || {
            ensure!(step > 0, Argument, "the step is 0");
            let ((axis, size), step) = (self.axis_and_size(axis)?, step.min(MAX_ELEMENTS as usize) as i64);
            let edge = |position: Dim| -> Result<Expr> {
                Ok(match position.known() {
                    Some(MAX_ELEMENTS..) => size.clone(),
                    Some(far) if far <= -MAX_ELEMENTS => Expr::ZERO,
                    _ => keep_small(from_either_end(&position.expr()?, &size)),
                })
            };
            // Each edge is clamped only on the side that can change the length, which keeps that length simple.
            let (start, end) = (edge(start.into())?.at_least_zero(), edge(end.into())?.lesser(&size));
            let len = (end - &start + (step - 1)).div_floor(&Expr::Const(step)).at_least_zero();
            self.slice_to(axis, start.lesser(&size), len, step)
        })
    }

    /// The position `index` of `axis`, with that axis removed.
    #[must_use]
    #[track_caller]
    pub fn select(&self, axis: impl Axis, index: impl Into<Dim>) -> Tensor {
        op("select", || Ok(self.narrow(axis, index, 1).squeeze(axis)))
    }

    /// Reverses the order along each of `axes`.
    #[must_use]
    #[track_caller]
    pub fn flip(&self, axes: impl Axes) -> Tensor {
        op("flip", || {
            let shape = self.ty()?.shape;
            let reverse = |x: Tensor, axis: usize| x.slice_to(axis, &shape[axis] - 1, shape[axis].clone(), -1);
            resolve_axes(axes, shape.len())?.into_iter().try_fold(self.clone(), reverse)
        })
    }

    /// Cuts `axis` into `N` parts, of which the last may be shorter. Where PyTorch would give fewer, it is an error.
    #[must_use]
    #[track_caller]
    pub fn chunk<const N: usize>(&self, axis: impl Axis) -> [Tensor; N] {
        let lens = attempt("chunk", || {
            let size = self.size(axis);
            let len = (size + N - 1) / N;
            let last = size - len * N.saturating_sub(1);
            ensure!(at_most(size.min(1), last)?, Shape, "a size of {size} has no {N} parts of {len}");
            Ok(std::array::from_fn(|part| if part + 1 < N { len } else { last }))
        });
        self.parts("chunk", lens.unwrap_or_else(|error| [Dim::failed(error); N]), axis)
    }

    /// Cuts `axis` into parts of these sizes.
    #[track_caller]
    pub fn split_with_sizes<const N: usize>(&self, sizes: [impl Into<Dim>; N], axis: impl Axis) -> [Tensor; N] {
        self.parts("split_with_sizes", sizes.map(Into::into), axis)
    }

    /// Cuts `axis` into parts of `size`, of which the last may be shorter. In a trace this fixes their number.
    #[track_caller]
    pub fn split(&self, size: impl Into<Dim>, axis: impl Axis) -> Result<Vec<Tensor>> {
        attempt("split", || {
            let (size, whole) = (size.into(), self.size(axis));
            ensure!(at_most(whole.min(1), size)?, Argument, "a size of {whole} has no parts of {size}");
            let count = limited(((whole + size - 1) / size.max(1)).max(1))?;
            let len = |part: usize| if part + 1 < count { size } else { whole - size * part };
            Ok((0..count).map(|part| self.narrow(axis, size * part, len(part))).collect())
        })
    }

    /// Each position of `axis`, with that axis removed. In a trace this fixes its size.
    #[track_caller]
    pub fn unbind(&self, axis: impl Axis) -> Result<Vec<Tensor>> {
        attempt("unbind", || Ok((0..limited(self.size(axis))?).map(|position| self.select(axis, position)).collect()))
    }

    /// Every window of `size` along `axis`, `step` apart. The positions in a window are a new last axis.
    #[must_use]
    #[track_caller]
    pub fn unfold(&self, axis: impl Axis, size: impl Into<Dim>, step: usize) -> Tensor {
        op("unfold", || {
            let (x, size) = (self.at_least_1d(), size.into());
            let (axis, whole) = (x.axis_and_size(axis)?.0, x.size(axis));
            ensure!(step > 0, Argument, "the step is 0");
            ensure!(at_most(size, whole)?, Shape, "a window of {size} does not fit in axis {axis} of {}", self.shown());
            let step = step.min(MAX_ELEMENTS as usize) as i64;
            let count = ((whole - size) / step + 1).expr()?;
            let windows = apply(Op::Window { axis, count, size: size.expr()?, step, dilation: 1 }, &[&x])?;
            Ok(if self.rank() == 0 { windows.select(0, 0) } else { windows.movedim(axis + 1, -1) })
        })
    }

    /// The elements whose position on axis `b` is `offset` more than that on axis `a`, as a new last axis.
    #[must_use]
    #[track_caller]
    pub fn diagonal(&self, offset: impl Into<Dim>, a: impl Axis, b: impl Axis) -> Tensor {
        op("diagonal", || {
            let (offset, rank) = (offset.into(), self.of_rank("the tensor", 2..=usize::MAX)?.rank());
            let pair = resolve_axes([a.position(), b.position()], rank)?;
            let x = self.permute((0..rank).filter(|axis| !pair.contains(axis)).chain(pair.clone()).collect::<Vec<_>>());
            let (rows, columns) = (x.size(-2), x.size(-1));
            let (first_row, first_column) = ((0 - offset).max(0), offset.max(0));
            let len = (rows - first_row).min(columns - first_column).max(0);
            let positions = Tensor::positions(len) * (columns + 1) + (first_row * columns + first_column);
            Ok(x.flatten(-2, -1).index_select(-1, &positions))
        })
    }

    /// The tensor of `shape` that finds its elements by `strides` and `offset` among this one's, in row-major order.
    #[must_use]
    #[track_caller]
    pub fn as_strided(&self, shape: impl IntoShape, strides: impl IntoShape, offset: impl Into<Dim>) -> Tensor {
        op("as_strided", || {
            let (shape, strides) = (shape.into_dims(), strides.into_dims());
            ensure!(shape.len() == strides.len(), Argument, "{} sizes have {} strides", shape.len(), strides.len());
            let mut positions = Tensor::full((), offset.into(), DType::I64);
            for (&size, &stride) in shape.iter().zip(&strides) {
                ensure!(at_most(0, stride)?, Argument, "the stride {stride} is negative");
                positions = positions.unsqueeze(-1) + Tensor::positions(size) * stride;
            }
            Ok(self.take(&positions))
        })
    }

    #[track_caller]
    fn parts<const N: usize>(&self, name: &'static str, lens: [Dim; N], axis: impl Axis) -> [Tensor; N] {
        let parts = attempt(name, || {
            let (total, size) = (lens.iter().fold(Dim::from(0), |total, &len| total + len), self.size(axis));
            ensure!(equal(size, total)?, Shape, "the sizes {lens:?} do not add up to {size}");
            let mut end = Dim::from(0);
            let parts = lens.map(|len| {
                end = end + len;
                self.narrow(axis, end - len, len)
            });
            parts.iter().try_for_each(Tensor::check).map(|()| parts)
        });
        parts.unwrap_or_else(|error| std::array::from_fn(|_| Tensor::failed(error.clone())))
    }

    fn slice_to(&self, axis: usize, start: Expr, len: Expr, step: i64) -> Result<Tensor> {
        let whole = step == 1 && start == Expr::ZERO && len == self.ty()?.shape[axis];
        let slice = Op::Slice { axis, start, len, step };
        // Another variant may not know that it is whole, and both must add up gradients in the same order.
        if whole { record_as(slice, &[self], self.clone()) } else { apply(slice, &[self]) }
    }
}

/// `position`, counted from the end if it is negative. One that may have either sign needs no guard.
fn from_either_end(position: &Expr, size: &Expr) -> Expr {
    let is_from_start = Condition::NonNegative(position.clone());
    if position.range().1 < 0 {
        position + size
    } else if Ambient::always(is_from_start.clone()) {
        position.clone()
    } else if Ambient::always(is_from_start.negated()) {
        position + size
    } else {
        position + size * (position * -1).greater(&Expr::ZERO).lesser(&Expr::ONE)
    }
}

/// The length of a list of tensors.
fn limited(count: Dim) -> Result<usize> {
    let count = count.get()?;
    ensure!(count <= MAX_NODES, Limit, "a tensor is cut into at most {MAX_NODES} parts, not {count}");
    Ok(count)
}
