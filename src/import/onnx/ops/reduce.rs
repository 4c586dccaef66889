//! Reductions, running totals, orderings and losses.

use super::{Call, Operator, Value, in_working_precision, one, several, values};
use crate::base::{DType, Result};
use crate::ops::options::{CrossEntropyOptions, LossReduction};
use crate::tensor::{Tensor, resolve_axes, resolve_axis};

const REDUCTION: &str = "axes keepdims noop_with_empty_axes";

pub(super) const OPERATORS: &[Operator] = &[
    one("ReduceSum", 2, REDUCTION, |call| reduce(call, |x, axes| x.sum_keepdim(axes))),
    one("ReduceProd", 2, REDUCTION, |call| reduce(call, |x, axes| x.prod_keepdim(axes))),
    one("ReduceMean", 2, REDUCTION, |call| reduce(call, mean)),
    one("ReduceL1", 2, REDUCTION, |call| reduce(call, |x, axes| x.abs().sum_keepdim(axes))),
    one("ReduceL2", 2, REDUCTION, |call| reduce(call, |x, axes| floats(x).norm_keepdim(axes, 2.0))),
    one("ReduceSumSquare", 2, REDUCTION, |call| reduce(call, |x, axes| x.square().sum_keepdim(axes))),
    one("ReduceLogSum", 2, REDUCTION, |call| reduce(call, |x, axes| floats(x).sum_keepdim(axes).log())),
    one("ReduceLogSumExp", 2, REDUCTION, |call| reduce(call, |x, axes| log_sum_exp(&floats(x), axes))),
    one("ReduceMax", 2, REDUCTION, |call| reduce(call, |x, axes| filled(x, axes, false).amax_keepdim(axes))),
    one("ReduceMin", 2, REDUCTION, |call| reduce(call, |x, axes| filled(x, axes, true).amin_keepdim(axes))),
    one("ArgMax", 1, "axis keepdims select_last_index", |call| position(call, |x, axis| x.argmax_keepdim(axis))),
    one("ArgMin", 1, "axis keepdims select_last_index", |call| position(call, |x, axis| x.argmin_keepdim(axis))),
    one("Softmax", 1, "axis", |call| along_axis(call, |x, axis| x.softmax(axis))),
    one("LogSoftmax", 1, "axis", |call| along_axis(call, log_softmax)),
    one("Hardmax", 1, "axis", |call| {
        along_axis(call, |x, axis| x.argmax(axis).one_hot(x.size(axis)).movedim(-1, axis).cast(x.dtype()))
    }),
    one("CumSum", 2, "exclusive reverse", |call| running(call, 0, |x, axis| x.cumsum(axis))),
    one("CumProd", 2, "exclusive reverse", |call| running(call, 1, |x, axis| x.cumprod(axis))),
    one("LogCumSumExp", 1, "axis", |call| Ok(call.tensor(0)?.logcumsumexp(call.get_or("axis", 0i64)?))),
    several("TopK", 2, "axis k largest sorted", top_k),
    several("Unique", 1, "axis sorted", unique),
    one("NegativeLogLikelihoodLoss", 3, "ignore_index reduction", |call| loss(call, &call.tensor(0)?)),
    several("SoftmaxCrossEntropyLoss", 3, "ignore_index reduction", |call| {
        let log_probabilities = log_softmax(&call.tensor(0)?, 1);
        values([loss(call, &log_probabilities)?, log_probabilities])
    }),
];

/// `f` keeps the axes, and may give a wider dtype.
fn reduce(call: &Call<'_>, f: fn(&Tensor, &[usize]) -> Tensor) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let axes = match call.attribute_or_input("axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => resolve_axes(axes, x.rank())?,
        None if call.flag("noop_with_empty_axes")? => Vec::new(),
        None => (0..x.rank()).collect(),
    };
    let kept = in_working_precision(&x, |x| Ok(f(&x, &axes)))?;
    Ok(if call.get_or("keepdims", true)? { kept } else { kept.squeeze(axes) })
}

fn floats(x: &Tensor) -> Tensor {
    if x.dtype().is_float() { x.clone() } else { x.cast(DType::F64) }
}

fn mean(x: &Tensor, axes: &[usize]) -> Tensor {
    if x.dtype().is_float() {
        return x.mean_keepdim(axes);
    }
    axes.iter().fold(x.sum_keepdim(axes), |sum, &axis| sum.trunc_divide(x.size(axis)))
}

/// The logarithm of the sum of `exp(shifted)`, where the greatest of `shifted` is 0. That element's 1 is kept out of the
/// sum, since ONNX wants the digits of a logarithm that is close to 0.
fn log_of_total(shifted: &Tensor, axes: &[usize]) -> Tensor {
    let is_peak = shifted.eq(0);
    let others = is_peak.where_cond(shifted, shifted.exp()).sum_keepdim(axes);
    (others + (is_peak.sum_keepdim(axes) - 1)).log1p()
}

fn log_sum_exp(x: &Tensor, axes: &[usize]) -> Tensor {
    let peak = filled(x, axes, false).detach().amax_keepdim(axes);
    peak.isfinite().where_cond(log_of_total(&(x - &peak), axes) + &peak, &peak)
}

fn log_softmax(x: &Tensor, axis: i64) -> Tensor {
    let result = in_working_precision(x, |x| {
        let axes = [resolve_axis(axis, x.rank())?];
        let shifted = &x - filled(&x, &axes, false).detach().amax_keepdim(axes);
        Ok(&shifted - log_of_total(&shifted, &axes))
    });
    result.unwrap_or_else(Tensor::failed)
}

/// The extreme of no elements is the end of the dtype's range, so an axis that is empty gets that one element.
fn filled(x: &Tensor, axes: &[usize], with_greatest: bool) -> Tensor {
    let dtype = x.dtype();
    let end = if with_greatest { f64::INFINITY } else { f64::NEG_INFINITY };
    let end = Tensor::scalar(if dtype == DType::Bool { end.max(0.0) } else { end }).cast(dtype);
    let mut shape = x.shape();
    if axes.iter().all(|&axis| shape[axis].known() != Some(0)) {
        return x.clone();
    }
    axes.iter().for_each(|&axis| shape[axis] = 1.into());
    end.expand(shape)
}

fn position(call: &Call<'_>, first: fn(&Tensor, i64) -> Tensor) -> Result<Tensor> {
    let (x, axis) = (call.tensor(0)?, call.get_or("axis", 0i64)?);
    let found = match call.flag("select_last_index")? {
        true => -first(&x.flip(axis), axis) + (x.size(axis) - 1),
        false => first(&x, axis),
    };
    Ok(if call.get_or("keepdims", true)? { found } else { found.squeeze(axis) })
}

/// Before opset 13, `f` works on all the axes from `axis` on as one.
fn along_axis(call: &Call<'_>, f: fn(&Tensor, i64) -> Tensor) -> Result<Tensor> {
    let x = call.tensor(0)?;
    if call.opset() >= 13 {
        return Ok(f(&x, call.get_or("axis", -1)?));
    }
    Ok(f(&x.flatten(call.get_or("axis", 1i64)?, -1), -1).reshape(x.shape()))
}

fn running(call: &Call<'_>, identity: i64, f: fn(&Tensor, i64) -> Tensor) -> Result<Tensor> {
    let (x, axis, is_reversed) = (call.tensor(0)?, call.integer(1)?, call.flag("reverse")?);
    let turned = |x: Tensor| if is_reversed { x.flip(axis) } else { x };
    let mut terms = turned(x.clone());
    if call.flag("exclusive")? {
        terms = terms.movedim(axis, -1).pad([1, 0], identity).narrow(-1, 0, x.size(axis)).movedim(-1, axis);
    }
    Ok(turned(f(&terms, axis)).cast(x.dtype()))
}

fn top_k(call: &Call<'_>) -> Result<Vec<Value>> {
    let count = if call.opset() < 10 { call.get::<usize>("k")?.into() } else { call.length(1)? };
    let (top, positions) = call.tensor(0)?.topk(count, call.get_or("axis", -1i64)?, call.get_or("largest", true)?);
    values([top, positions])
}

fn unique(call: &Call<'_>) -> Result<Vec<Value>> {
    let (x, axis) = match (call.tensor(0)?, call.attribute::<i64>("axis")?) {
        (x, Some(axis)) => (x.clone(), resolve_axis(axis, x.rank())?),
        (x, None) => (x.flatten(0, -1), 0),
    };
    // Stable sorts, from the last column to the first, put the slices in lexical order.
    let rows = x.movedim(axis, 0).unsqueeze(-1).flatten(1, -1);
    let mut order = Tensor::positions(x.size(axis));
    for column in rows.unbind(1)?.iter().rev() {
        order = order.index_select(0, &column.index_select(0, &order).argsort(0, false));
    }
    let sorted = rows.index_select(0, &order);
    let starts_a_run = sorted.ne(sorted.roll(1, 0)).any(1) | Tensor::positions(x.size(axis)).eq(0);
    let run = starts_a_run.cumsum(0) - 1;
    let mut firsts = order.masked_select(&starts_a_run);
    let mut inverse = run.zeros_like().scatter(0, &order, &run);
    if !call.get_or("sorted", true)? {
        let by_occurrence;
        (firsts, by_occurrence) = firsts.sort(0, false);
        inverse = by_occurrence.argsort(0, false).index_select(0, &inverse);
    }
    let counts = firsts.zeros_like().index_add(0, &inverse, &inverse.ones_like());
    values([x.index_select(axis, &firsts), firsts, inverse, counts])
}

fn loss(call: &Call<'_>, log_probabilities: &Tensor) -> Result<Tensor> {
    let reductions = [("mean", LossReduction::Mean), ("sum", LossReduction::Sum), ("none", LossReduction::None)];
    let mut options = CrossEntropyOptions::new(call.choice("reduction", &reductions)?);
    options = options.ignore_index(call.get_or("ignore_index", i64::MIN)?);
    if let Some(weight) = call.optional(2)? {
        options = options.weight(&weight);
    }
    Ok(log_probabilities.nll_loss(&call.tensor(1)?.cast(DType::I64), options))
}
