//! Writing at positions that come from a tensor. Each op gives a new tensor, which compiled code writes in place
//! where nothing else needs the old one.

use super::check::{equal, shared_dtype};
use super::index::Selection;
use super::operand::{Input, Kind, Operand};
use super::options::Reduction;
use crate::base::{DType, Result, ensure};
use crate::graph::{BinaryOp, Op, ReduceOp, infer};
use crate::tensor::tape::any_linked;
use crate::tensor::trace::is_compiling;
use crate::tensor::{Ambient, Axis, Dim, Tensor, apply, op};

/// Scatters. Indices are `i64` or `i32`, and one outside `0..n` is an error. Where they repeat, the last write stays.
impl Tensor {
    /// This tensor with `source` written at `index` along `axis`: `out[i][index[i][j]] = source[i][j]` for axis 1.
    /// `source` may be one number.
    #[must_use]
    #[track_caller]
    pub fn scatter(&self, axis: impl Axis, index: &Tensor, source: impl Operand) -> Tensor {
        op("scatter", || {
            let source = match source.into_input() {
                Input(Kind::Tensor(source)) => source,
                number => number.to_element(self.ty()?.dtype)?.expand(index.shape()),
            };
            self.in_corner(axis, index, &source, |x, axis, index, source| x.written(axis, index, source, None))
        })
    }

    /// [`scatter`](Tensor::scatter), adding to what is there.
    #[must_use]
    #[track_caller]
    pub fn scatter_add(&self, axis: impl Axis, index: &Tensor, source: &Tensor) -> Tensor {
        op("scatter_add", || Ok(self.scatter_reduce(axis, index, source, Reduction::Sum, true)))
    }

    /// [`scatter`](Tensor::scatter), reducing all that meets at a position. If `include_self` is false, what was
    /// there stays only where nothing is written.
    #[must_use]
    #[track_caller]
    pub fn scatter_reduce(
        &self,
        axis: impl Axis,
        index: &Tensor,
        source: &Tensor,
        reduction: Reduction,
        include_self: bool,
    ) -> Tensor {
        op("scatter_reduce", || {
            self.in_corner(axis, index, source, |x, axis, index, source| {
                let kind = match reduction {
                    Reduction::Sum | Reduction::Mean => ReduceOp::Sum,
                    Reduction::Prod => ReduceOp::Prod,
                    Reduction::Amax => ReduceOp::Max,
                    Reduction::Amin => ReduceOp::Min,
                };
                let identity = apply(Op::Literal(x.dtype(), kind.identity(x.dtype())), &[])?.expand(index.shape());
                let start = if include_self { x.clone() } else { x.written(axis, index, &identity, None)? };
                let total = start.written(axis, index, source, Some(kind))?;
                if reduction != Reduction::Mean {
                    return Ok(total);
                }
                let own = Tensor::full(x.numbers_only()?.shape(), include_self, DType::I64);
                let count = own.written(axis, index, &index.ones_like(), Some(ReduceOp::Sum))?.clamp_min(1);
                Ok(if x.dtype().is_float() { total / count } else { total.floor_divide(count).cast(x.dtype()) })
            })
        })
    }

    /// This tensor, with the slices of `axis` that the 1-d tensor `index` names replaced by those of `source`.
    ///
    /// In compiled code, `*state = state.index_copy(..)` on a `&mut` argument writes in place, unless
    /// something else holds the tensor's memory.
    #[must_use]
    #[track_caller]
    pub fn index_copy(&self, axis: impl Axis, index: &Tensor, source: &Tensor) -> Tensor {
        op("index_copy", || self.slices_written(axis, index, source, None))
    }

    /// [`index_copy`](Tensor::index_copy), assigned to this tensor. It writes in place in eager mode too.
    #[track_caller]
    pub fn index_copy_(&mut self, axis: impl Axis, index: &Tensor, source: &Tensor) {
        let base = std::mem::replace(self, source.clone());
        *self = op("index_copy_", || {
            if is_compiling() || base.rank() == 0 || source.rank() == 0 || any_linked([&base, source]) {
                return Ok(base.index_copy(axis, index, source));
            }
            let (axis, index) = base.slice_positions(axis, index, source)?;
            infer(&Op::Scatter { axis, combine: None }, &[&base.ty()?, &index.ty()?, &source.ty()?], &mut Ambient)?;
            crate::eager::scatter(base.into_array()?, &*index.array()?, &*source.array()?, axis, None).map(Tensor::real)
        });
    }

    /// [`index_copy`](Tensor::index_copy), adding to what is there.
    #[must_use]
    #[track_caller]
    pub fn index_add(&self, axis: impl Axis, index: &Tensor, source: &Tensor) -> Tensor {
        op("index_add", || self.slices_written(axis, index, source, Some(ReduceOp::Sum)))
    }

    /// This tensor, with `value` in the slices of `axis` that the 1-d tensor `index` names.
    #[must_use]
    #[track_caller]
    pub fn index_fill(&self, axis: impl Axis, index: &Tensor, value: impl Operand) -> Tensor {
        op("index_fill", || {
            let x = self.at_least_1d();
            let (axis, _) = x.axis_and_size(axis)?;
            let (positions, value) = (index.spread_along(axis, &x)?, value.into_input().to_element(x.dtype())?);
            let filled = x.scatter(axis, &positions, value.expand(positions.shape()));
            // A slice that is named twice holds the value once. If the slices are empty, any index has passed above.
            let (size, list) = (x.size(axis), index.flatten(0, -1).cast(DType::I64));
            let named =
                || Tensor::zeros([size + 1], DType::Bool).scatter(0, &list.clamp(0, size), true).narrow(0, 0, size);
            Ok(self.keep_rank_0(filled.differentiated_as(|| x.along_axis(axis, &named()).where_cond(value, &x))))
        })
    }

    /// This tensor, with `values` at `indices`. With `accumulate` they are added, once for each repeat. The indices are
    /// as for [`index`](Tensor::index), and `values` broadcasts to what that gives.
    #[must_use]
    #[track_caller]
    pub fn index_put<'a>(
        &self,
        indices: impl IntoIterator<Item = impl Into<Option<&'a Tensor>>>,
        values: &Tensor,
        accumulate: bool,
    ) -> Tensor {
        op("index_put", || {
            let selection = Selection::of(self, indices)?;
            let (joined, place, positions) = (selection.joined(self), selection.place, &selection.positions);
            let around = |middle: &[Dim]| [&joined.shape()[..place], middle, &joined.shape()[place + 1..]].concat();
            joined.check()?;
            let values = values.expand(around(&positions.shape())).reshape(around(&[positions.numel()]));
            let (positions, combine) = (positions.flatten(0, -1), accumulate.then_some(ReduceOp::Sum));
            if selection.order.is_sorted() {
                return Ok(joined.slices_written(place, &positions, &values, combine)?.reshape(self.shape()));
            }
            // Bringing the indexed axes together, and taking them apart again, would move every element twice.
            let numbers = selection.joined(&Tensor::positions(self.numel()).reshape(self.shape()));
            let targets = numbers.index_select(place, &positions).flatten(0, -1);
            Ok(self.flatten(0, -1).slices_written(0, &targets, &values.flatten(0, -1), combine)?.reshape(self.shape()))
        })
    }

    /// This tensor, with `source` in place of its [`slice`](Tensor::slice).
    #[must_use]
    #[track_caller]
    pub fn slice_scatter(
        &self,
        source: &Tensor,
        axis: impl Axis,
        start: impl Into<Dim>,
        end: impl Into<Dim>,
        step: usize,
    ) -> Tensor {
        op("slice_scatter", || {
            Ok(self.index_copy(
                axis,
                &Tensor::positions(self.size(axis)).slice(0, start, end, step),
                &source.cast(self.dtype()),
            ))
        })
    }

    /// This tensor, with `source` in place of what [`select`](Tensor::select) gives.
    #[must_use]
    #[track_caller]
    pub fn select_scatter(&self, source: &Tensor, axis: impl Axis, index: impl Into<Dim>) -> Tensor {
        op("select_scatter", || {
            let position = Tensor::positions(self.size(axis)).narrow(0, index, 1);
            Ok(self.index_copy(axis, &position, &source.cast(self.dtype()).unsqueeze(axis)))
        })
    }

    /// The primitive wants operands that agree off its axis. This cuts them to the size of `index` for `write`, and
    /// puts the rest of this tensor back around the result.
    fn in_corner(
        &self,
        axis: impl Axis,
        index: &Tensor,
        source: &Tensor,
        write: impl FnOnce(&Tensor, usize, &Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (x, index) = (self.at_least_1d(), index.as_indices()?.at_least_1d());
        let (axis, _) = x.axis_and_size(axis)?;
        let mut result =
            write(&x.corner(&index, Some(axis))?, axis, &index, &source.at_least_1d().corner(&index, None)?)?;
        for other in 0..x.rank() {
            let (done, rest) = (result.size(other), x.size(other) - result.size(other));
            if rest.known() != Some(0) {
                let beside = (other + 1..x.rank()).fold(x.clone(), |x, later| x.narrow(later, 0, result.size(later)));
                result = Tensor::cat(&[&result, &beside.narrow(other, done, rest)], other);
            }
        }
        Ok(self.keep_rank_0(result))
    }

    fn slices_written(
        &self,
        axis: impl Axis,
        index: &Tensor,
        source: &Tensor,
        combine: Option<ReduceOp>,
    ) -> Result<Tensor> {
        let (x, source) = (self.at_least_1d(), source.at_least_1d());
        let (axis, index) = x.slice_positions(axis, index, &source)?;
        Ok(self.keep_rank_0(x.written(axis, &index, &source, combine)?))
    }

    fn slice_positions(&self, axis: impl Axis, index: &Tensor, source: &Tensor) -> Result<(usize, Tensor)> {
        let ((axis, _), count, rank) = (self.axis_and_size(axis)?, index.numel(), self.rank());
        let fits = source.ty()?.rank() == rank && equal(count, source.size(axis))?;
        ensure!(
            fits,
            Shape,
            "{count} indices along axis {axis} of rank {rank} do not fit a source of shape {}",
            source.shown()
        );
        Ok((axis, index.spread_along(axis, source)?))
    }

    /// The primitive. What it combines, it combines in a dtype that rounds only once.
    fn written(&self, axis: usize, index: &Tensor, source: &Tensor, combine: Option<ReduceOp>) -> Result<Tensor> {
        let dtype = shared_dtype([self, source])?;
        let combine = combine.map(|kind| match (kind, dtype) {
            (ReduceOp::Sum | ReduceOp::Max, DType::Bool) => BinaryOp::Or,
            (ReduceOp::Prod | ReduceOp::Min, DType::Bool) => BinaryOp::And,
            _ => kind.combiner(),
        });
        let working = if combine.is_some() { dtype.widened() } else { dtype };
        Ok(apply(Op::Scatter { axis, combine }, &[&self.cast(working), index, &source.cast(working)])?.cast(dtype))
    }
}
