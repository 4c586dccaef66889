//! Ops in which the order along an axis matters: running totals, and sorting.

use super::check::at_most;
use crate::base::{DType, Result, ensure};
use crate::graph::{BinaryOp, Op};
use crate::tensor::{Axis, Dim, Tensor, apply, op, op_with_pair, resolve_axis};

/// Running totals and sorting. Positions are `i64`.
impl Tensor {
    /// The running sum. Integers and bools sum as `i64`.
    #[must_use]
    #[track_caller]
    pub fn cumsum(&self, axis: impl Axis) -> Tensor {
        op("cumsum", || self.accumulated(BinaryOp::Add, axis))
    }

    /// The running product. Integers and bools multiply as `i64`.
    #[must_use]
    #[track_caller]
    pub fn cumprod(&self, axis: impl Axis) -> Tensor {
        op("cumprod", || self.accumulated(BinaryOp::Mul, axis))
    }

    /// The running [`logsumexp`](Tensor::logsumexp).
    #[must_use]
    #[track_caller]
    pub fn logcumsumexp(&self, axis: impl Axis) -> Tensor {
        op("logcumsumexp", || self.floats_only()?.accumulated(BinaryOp::LogAddExp, axis))
    }

    /// The greatest element so far, and the last position that held it. NaN wins.
    #[must_use]
    #[track_caller]
    pub fn cummax(&self, axis: impl Axis) -> (Tensor, Tensor) {
        op_with_pair("cummax", || self.running_extreme(BinaryOp::Maximum, axis))
    }

    /// The least element so far, and the last position that held it. NaN wins.
    #[must_use]
    #[track_caller]
    pub fn cummin(&self, axis: impl Axis) -> (Tensor, Tensor) {
        op_with_pair("cummin", || self.running_extreme(BinaryOp::Minimum, axis))
    }

    /// The elements in order along `axis`, and where each came from. The sort is stable, and NaN is the greatest.
    #[must_use]
    #[track_caller]
    pub fn sort(&self, axis: impl Axis, descending: bool) -> (Tensor, Tensor) {
        op_with_pair("sort", || Ok(self.topk(self.at_least_1d().size(axis), axis, descending)))
    }

    /// The positions that [`sort`](Tensor::sort) gives.
    #[must_use]
    #[track_caller]
    pub fn argsort(&self, axis: impl Axis, descending: bool) -> Tensor {
        op("argsort", || Ok(self.sort(axis, descending).1))
    }

    /// The `count` largest or smallest elements in order, and their positions. Of equal ones, the first come first.
    #[must_use]
    #[track_caller]
    pub fn topk(&self, count: impl Into<Dim>, axis: impl Axis, largest: bool) -> (Tensor, Tensor) {
        op_with_pair("topk", || {
            let x = self.at_least_1d();
            let sort = Op::Sort { count: count.into().expr()?, descending: largest };
            let positions = apply(sort, &[&x.transpose(axis, -1)])?.transpose(axis, -1);
            Ok((self.keep_rank_0(x.gather(axis, &positions)), self.keep_rank_0(positions)))
        })
    }

    /// The middle element in order along `axis`, and its position. Of two middle ones it is the lower. Where there is a
    /// NaN, it is the first NaN. An empty axis is an error.
    #[must_use]
    #[track_caller]
    pub fn median(&self, axis: impl Axis) -> (Tensor, Tensor) {
        op_with_pair("median", || {
            let (values, positions) = self.median_keepdim(axis);
            Ok((values.squeeze(axis), positions.squeeze(axis)))
        })
    }

    /// [`median`](Tensor::median), with the axis kept at size 1.
    #[must_use]
    #[track_caller]
    pub fn median_keepdim(&self, axis: impl Axis) -> (Tensor, Tensor) {
        op_with_pair("median_keepdim", || {
            let x = self.numbers_only()?.at_least_1d();
            let (axis, size) = (x.axis_and_size(axis)?.0, x.size(axis));
            ensure!(at_most(1, size)?, Shape, "shape {} is empty along axis {axis}", self.shown());
            let below = (size - 1) / 2;
            let mut positions = x.topk(below + 1, axis, false).1.narrow(axis, below, 1);
            if x.dtype().is_float() {
                let first_nan = x.isnan().where_cond(x.positions_on(axis), size).amin_keepdim(axis);
                positions = first_nan.lt(size).where_cond(first_nan, positions);
            }
            Ok((self.keep_rank_0(x.gather(axis, &positions)), self.keep_rank_0(positions)))
        })
    }

    /// Each element less the one before it along `axis`. For bools, whether they differ.
    #[must_use]
    #[track_caller]
    pub fn diff(&self, axis: impl Axis) -> Tensor {
        op("diff", || {
            let (later, earlier) = (self.slice(axis, 1, i64::MAX, 1), self.slice(axis, 0, -1, 1));
            Ok(if self.dtype() == DType::Bool { later ^ earlier } else { later - earlier })
        })
    }

    /// How many of the ascending `boundaries` lie below each element. With `right`, equal ones count too.
    #[must_use]
    #[track_caller]
    pub fn bucketize(&self, boundaries: &Tensor, right: bool) -> Tensor {
        op("bucketize", || boundaries.of_rank("the boundaries", 1..=1)?.searched(self.numbers_only()?, right))
    }

    /// Where each of `values` belongs in this tensor's ascending last axis: before the equal elements, or with `right`
    /// after them. Unless this tensor is a list, each of its rows serves the same row of `values`.
    #[must_use]
    #[track_caller]
    pub fn searchsorted(&self, values: &Tensor, right: bool) -> Tensor {
        op("searchsorted", || {
            self.of_rank("the sorted tensor", 1..=usize::MAX)?.searched(values.numbers_only()?, right)
        })
    }

    fn searched(&self, values: &Tensor, right: bool) -> Result<Tensor> {
        let dtype = self.ty()?.dtype.promote(values.dtype());
        let rows = if self.rank() == 1 { values.flatten(0, -1) } else { values.clone() };
        apply(Op::Search { right }, &[&self.cast(dtype), &rows.cast(dtype)])?.reshape_to(values.ty()?.shape)
    }

    /// Like PyTorch, this keeps the running total in a wider type.
    fn accumulated(&self, kind: BinaryOp, axis: impl Axis) -> Result<Tensor> {
        let (working, result) = match self.dtype() {
            own @ (DType::F16 | DType::BF16) => (DType::F32, own),
            own @ (DType::F32 | DType::F64) => (DType::F64, own),
            _ => (DType::I64, DType::I64),
        };
        Ok(self.cast(working).scanned(kind, axis)?.cast(result))
    }

    fn running_extreme(&self, kind: BinaryOp, axis: impl Axis) -> Result<(Tensor, Tensor)> {
        let x = self.at_least_1d();
        let best = x.cast(x.dtype().promote(DType::U8)).scanned(kind, axis)?.cast(x.dtype());
        let records = (x.eq(&best) | x.isnan()).where_cond(x.positions_on(x.axis_and_size(axis)?.0), 0);
        Ok((self.keep_rank_0(best), self.keep_rank_0(records.scanned(BinaryOp::Maximum, axis)?)))
    }

    fn scanned(&self, op: BinaryOp, axis: impl Axis) -> Result<Tensor> {
        let axis = resolve_axis(axis, self.ty()?.rank())?;
        if self.rank() == 0 { Ok(self.clone()) } else { apply(Op::Scan { op, axis }, &[self]) }
    }
}
