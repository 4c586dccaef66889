//! Reductions.

use crate::base::{DType, Expr, Result, ensure};
use crate::graph::{Facts, Op, ReduceOp, Shape};
use crate::tensor::{Ambient, Axes, Axis, Dim, Tensor, apply, op, op_with_pair, resolve_axes, resolve_axis};

/// Defines each reduction and its `_keepdim` twin from one function that keeps the axes.
macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident $keepdim:ident($axes:ident: $kind:ident $(, $extra:ident: $type:ty)*) = $function:expr;)*) => {$(
        $(#[$doc])*
        #[must_use]
        #[track_caller]
        pub fn $name(&self, $axes: impl $kind $(, $extra: $type)*) -> Tensor {
            op(stringify!($name), || {
                let axes = resolve_axes($axes, self.ty()?.rank())?;
                let kept: Tensor = $function(self, &axes $(, $extra)*)?;
                let shape = kept.ty()?.shape.into_iter().enumerate();
                kept.reshape_to(shape.filter(|(axis, _)| !axes.contains(axis)).map(|(_, size)| size).collect())
            })
        }

        #[doc = concat!("[`", stringify!($name), "`](Tensor::", stringify!($name), "), keeping each reduced axis with size 1.")]
        #[must_use]
        #[track_caller]
        pub fn $keepdim(&self, $axes: impl $kind $(, $extra: $type)*) -> Tensor {
            op(stringify!($keepdim), || $function(self, &resolve_axes($axes, self.ty()?.rank())? $(, $extra)*))
        }
    )*};
}

/// Reductions. Axes may be negative, and `..` means all of them.
impl Tensor {
    reductions! {
        /// The sum. Integers and bools sum as `i64`.
        sum sum_keepdim(axes: Axes) = |x, axes| accumulate(ReduceOp::Sum, x, axes);
        /// The product. Integers and bools multiply as `i64`.
        prod prod_keepdim(axes: Axes) = |x, axes| accumulate(ReduceOp::Prod, x, axes);
        /// The mean, which is NaN for no elements.
        mean mean_keepdim(axes: Axes) = mean;
        /// The variance: squared deviations over `n - correction`. PyTorch's default correction is 1.
        var var_keepdim(axes: Axes, correction: usize) = variance;
        /// The square root of [`var`](Tensor::var).
        std std_keepdim(axes: Axes, correction: usize) = deviation;
        /// The sum of what is not NaN.
        nansum nansum_keepdim(axes: Axes) = |x: &Tensor, axes| Ok(x.isnan().where_cond(false, x).sum_keepdim(axes));
        /// `sum(|x|^p)^(1/p)`, as `linalg.vector_norm`. `p` may be 0, which counts what is not zero, or infinite.
        norm norm_keepdim(axes: Axes, p: f64) = norm;
        /// `log(sum(exp(x)))`, without overflow on the way.
        logsumexp logsumexp_keepdim(axes: Axes) = logsumexp;
        /// How many elements are not zero.
        count_nonzero count_nonzero_keepdim(axes: Axes) = |x: &Tensor, axes| accumulate(ReduceOp::Sum, &x.ne(0), axes);
        /// The greatest element. NaN wins, and an empty axis is an error.
        amax amax_keepdim(axes: Axes) = |x, axes| extreme(ReduceOp::Max, x, axes);
        /// The least element. NaN wins, and an empty axis is an error.
        amin amin_keepdim(axes: Axes) = |x, axes| extreme(ReduceOp::Min, x, axes);
        /// The position of the first greatest element, or of the first NaN, counted through `axes` in row-major order.
        argmax argmax_keepdim(axes: Axes) = |x: &Tensor, axes| position_of(ReduceOp::Max, x.numbers_only()?, axes);
        /// The position of the first least element, or of the first NaN, counted through `axes` in row-major order.
        argmin argmin_keepdim(axes: Axes) = |x: &Tensor, axes| position_of(ReduceOp::Min, x.numbers_only()?, axes);
        /// Whether any element is not zero.
        any any_keepdim(axes: Axes) = any;
        /// Whether every element is not zero.
        all all_keepdim(axes: Axes) = |x: &Tensor, axes| Ok(!any(&!x.cast(DType::Bool), axes)?);
    }

    /// [`amax`](Tensor::amax) and [`argmax`](Tensor::argmax) along one axis.
    #[must_use]
    #[track_caller]
    pub fn max(&self, axis: impl Axis) -> (Tensor, Tensor) {
        op_with_pair("max", || Ok((self.first_max(axis), self.orderable().argmax(axis))))
    }

    /// [`amin`](Tensor::amin) and [`argmin`](Tensor::argmin) along one axis.
    #[must_use]
    #[track_caller]
    pub fn min(&self, axis: impl Axis) -> (Tensor, Tensor) {
        op_with_pair("min", || {
            let positions = self.orderable().argmin(axis);
            Ok((self.amin(axis).differentiated_as(|| self.at(axis, &positions)), positions))
        })
    }

    /// [`max`](Tensor::max), with the axis kept at size 1.
    #[must_use]
    #[track_caller]
    pub fn max_keepdim(&self, axis: impl Axis) -> (Tensor, Tensor) {
        op_with_pair("max_keepdim", || Ok(self.with_axis_back(axis, self.max(axis))))
    }

    /// [`min`](Tensor::min), with the axis kept at size 1.
    #[must_use]
    #[track_caller]
    pub fn min_keepdim(&self, axis: impl Axis) -> (Tensor, Tensor) {
        op_with_pair("min_keepdim", || Ok(self.with_axis_back(axis, self.min(axis))))
    }

    fn with_axis_back(&self, axis: impl Axis, (values, positions): (Tensor, Tensor)) -> (Tensor, Tensor) {
        if self.rank() == 0 { (values, positions) } else { (values.unsqueeze(axis), positions.unsqueeze(axis)) }
    }

    /// [`amax`](Tensor::amax), with all of the gradient for the first of equal elements.
    pub(super) fn first_max(&self, axis: impl Axis) -> Tensor {
        self.amax(axis).differentiated_as(|| self.at(axis, &self.argmax(axis)))
    }

    /// One element of `axis` for each of the other positions.
    fn at(&self, axis: impl Axis, positions: &Tensor) -> Tensor {
        self.gather(axis, &positions.unsqueeze(axis)).squeeze(axis)
    }

    fn orderable(&self) -> Tensor {
        self.cast(self.dtype().promote(DType::U8))
    }

    /// Folds one axis with no regard to whether it is empty.
    pub(super) fn fold(&self, kind: ReduceOp, axis: impl Axis) -> Result<Tensor> {
        let rank = self.ty()?.rank();
        let axis = resolve_axis(axis, rank)?;
        fold_axes(kind, self, if rank == 0 { &[] } else { std::slice::from_ref(&axis) })
    }
}

/// The primitive folds one axis, so neighbouring axes are joined and folded together.
fn fold_axes(op: ReduceOp, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let mut axes = axes.to_vec();
    axes.sort_unstable();
    axes.chunk_by(|a, b| a + 1 == *b).rev().try_fold(x.clone(), |x, run| {
        let (first, end) = (run[0], run[run.len() - 1] + 1);
        let mut shape = x.ty()?.shape;
        let joined: Shape = [&shape[..first], &[Expr::product(&shape[first..end])], &shape[end..]].concat().into();
        shape[first..end].fill(Expr::ONE);
        apply(Op::Reduce { op, axis: first }, &[&x.reshape_to(joined)?])?.reshape_to(shape)
    })
}

fn count(x: &Tensor, axes: &[usize]) -> Result<Expr> {
    let shape = x.ty()?.shape;
    Ok(Expr::product(axes.iter().map(|&axis| &shape[axis])))
}

fn accumulate(op: ReduceOp, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let dtype = if x.dtype().is_float() { x.dtype() } else { DType::I64 };
    Ok(fold_axes(op, &x.cast(dtype.widened()), axes)?.cast(dtype))
}

fn mean(x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    x.floats_only()?.in_working_precision(|x| Ok(fold_axes(ReduceOp::Sum, &x, axes)? / Dim::of(count(&x, axes)?)))
}

fn variance(x: &Tensor, axes: &[usize], correction: usize) -> Result<Tensor> {
    x.floats_only()?.in_working_precision(|x| {
        let squares = fold_axes(ReduceOp::Sum, &(&x - mean(&x, axes)?).square(), axes)?;
        Ok(squares / (Dim::of(count(&x, axes)?) - correction).max(0))
    })
}

fn deviation(x: &Tensor, axes: &[usize], correction: usize) -> Result<Tensor> {
    x.floats_only()?.in_working_precision(|x| Ok(root(variance(&x, axes, correction)?, 2.0)))
}

fn norm(x: &Tensor, axes: &[usize], p: f64) -> Result<Tensor> {
    if p < 0.0 {
        check_filled(x, axes)?;
    }
    x.floats_only()?.in_working_precision(|x| match p {
        f64::INFINITY => extreme(ReduceOp::Max, &x.abs(), axes),
        f64::NEG_INFINITY => extreme(ReduceOp::Min, &x.abs(), axes),
        0.0 => Ok(x.count_nonzero_keepdim(axes).cast(x.dtype()).with_zero_slope_in(&x)),
        2.0 => Ok(root(x.square().sum_keepdim(axes), p)),
        // As in PyTorch, the infinite slope of such a power at 0 counts as none.
        ..1.0 => {
            let powers = x.abs().pow(p).differentiated_as(|| x.eq(0).where_cond(1, &x).abs().pow(p));
            Ok(root(powers.sum_keepdim(axes), p))
        }
        _ => Ok(root(x.abs().pow(p).sum_keepdim(axes), p)),
    })
}

/// As in PyTorch, its infinite slope at 0 counts as none.
pub(super) fn root(total: Tensor, p: f64) -> Tensor {
    total.pow(1.0 / p).differentiated_as(|| total.eq(0).where_cond(1, &total).pow(1.0 / p))
}

fn logsumexp(x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    x.in_working_precision(|x| {
        let peak = fold_axes(ReduceOp::Max, &x.detach(), axes)?;
        let peak = peak.isinf().where_cond(0, &peak);
        Ok((x - &peak).exp().sum_keepdim(axes).log() + peak)
    })
}

fn check_filled(x: &Tensor, axes: &[usize]) -> Result<()> {
    let shape = x.ty()?.shape;
    let filled = axes.iter().all(|&axis| Ambient.at_most(&Expr::ONE, &shape[axis]));
    ensure!(filled, Shape, "shape {} is empty along {axes:?}", x.shown());
    Ok(())
}

fn extreme(op: ReduceOp, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    check_filled(x, axes)?;
    let ty = x.ty()?;
    let working = if ty.dtype.is_float() { ty.dtype.widened() } else { ty.dtype.promote(DType::I32) };
    Ok(fold_axes(op, &x.cast(working), axes)?.cast(ty.dtype))
}

fn any(x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    Ok(fold_axes(ReduceOp::Max, &x.cast(DType::Bool).cast(DType::I32), axes)?.gt(0))
}

/// A list that would not stay in L1 is read once, for the extreme of each block. Only the block that wins is searched.
fn position_of(op: ReduceOp, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    const BLOCK: i64 = 1024;
    let (rank, len) = (x.rank(), count(x, axes)?.as_const().unwrap_or(0));
    let first_axis = rank - axes.len();
    if len < 16 * BLOCK || axes.iter().any(|&axis| axis < first_axis) {
        return searched_for(op, x, axes);
    }
    let (lists, outer) = (x.detach().flatten(first_axis, -1), &x.shape()[..first_axis]);
    // The last block overlaps the one before it, which wins a tie.
    let blocks = lists.narrow(-1, 0, len / BLOCK * BLOCK).unflatten(-1, (len / BLOCK, BLOCK));
    let extremes = [blocks, lists.narrow(-1, len - BLOCK, BLOCK).unsqueeze(-2)]
        .map(|blocks| Ok(extreme(op, &blocks, &[first_axis + 1])?.squeeze(-1)));
    let extremes = Tensor::cat(&extremes.into_iter().collect::<Result<Vec<_>>>()?, -1);
    let start = (searched_for(op, &extremes, &[first_axis])? * BLOCK).minimum(len - BLOCK);
    let winner = lists.gather(-1, &(&start + Tensor::positions(BLOCK)));
    let position = start + searched_for(op, &winner, &[first_axis])?;
    Ok(position.reshape([outer, &vec![Dim::from(1); axes.len()]].concat()))
}

fn searched_for(op: ReduceOp, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let (best, total) = (extreme(op, x, axes)?, Dim::of(count(x, axes)?));
    let shape = x.ty()?.shape.into_iter().enumerate();
    let shape = shape.map(|(axis, size)| if axes.contains(&axis) { size } else { Expr::ONE }).collect();
    let positions = Tensor::positions(total).reshape_to(shape)?;
    fold_axes(ReduceOp::Min, &(x.eq(best) | x.isnan()).where_cond(positions, total), axes)
}
