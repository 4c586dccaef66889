//! Reductions, running totals and sorting.

use super::{Call, Operator, Value, any, one};
use crate::base::{DType, Result, ensure};
use crate::tensor::{Dim, Tensor};

const REDUCTION: &str = "dim keepdim dtype";
const SPREAD: &str = "dim keepdim unbiased correction";

pub(super) const OPERATORS: &[Operator] = &[
    one("sum", REDUCTION, |call| reduced(call, |x, axes| x.sum_keepdim(axes))),
    one("nansum", REDUCTION, |call| reduced(call, |x, axes| x.nansum_keepdim(axes))),
    one("mean", REDUCTION, |call| reduced(call, |x, axes| x.mean_keepdim(axes))),
    one("prod", REDUCTION, |call| reduced(call, |x, axes| x.prod_keepdim(axes))),
    one("amax", REDUCTION, |call| reduced(call, |x, axes| x.amax_keepdim(axes))),
    one("amin", REDUCTION, |call| reduced(call, |x, axes| x.amin_keepdim(axes))),
    one("argmax", REDUCTION, |call| reduced(call, |x, axes| x.argmax_keepdim(axes))),
    one("argmin", REDUCTION, |call| reduced(call, |x, axes| x.argmin_keepdim(axes))),
    one("any _is_any_true", REDUCTION, |call| reduced(call, |x, axes| as_truth_of(x, x.any_keepdim(axes)))),
    one("all _is_all_true", REDUCTION, |call| reduced(call, |x, axes| as_truth_of(x, x.all_keepdim(axes)))),
    one("logsumexp", REDUCTION, |call| reduced(call, |x, axes| x.logsumexp_keepdim(axes))),
    one("count_nonzero", "dim", |call| reduced(call, |x, axes| x.count_nonzero_keepdim(axes))),
    one("linalg_vector_norm norm", "ord p dim keepdim dtype", |call| {
        let order = call.get_or("ord", call.get_or("p", 2.0)?)?;
        reduced(call, |x, axes| x.norm_keepdim(axes, order))
    }),
    one("linalg_norm", "ord dim keepdim dtype", |call| {
        let axes = call.optional::<Vec<i64>>("dim")?.map_or(call.x()?.rank(), |axes| axes.len());
        ensure!(!call.has("ord") || axes == 1, Unsupported, "norms of matrices are not supported");
        let order = call.get_or("ord", 2.0)?;
        reduced(call, |x, axes| x.norm_keepdim(axes, order))
    }),
    one("nanmean", REDUCTION, |call| reduced(call, |x, axes| x.nansum_keepdim(axes) / x.eq(x).sum_keepdim(axes))),
    any("aminmax", "dim keepdim", |call| {
        Ok((reduced(call, |x, axes| x.amin_keepdim(axes))?, reduced(call, |x, axes| x.amax_keepdim(axes))?).into())
    }),
    one("var", SPREAD, |call| spread(call, variance)),
    one("std", SPREAD, |call| spread(call, deviation)),
    any(
        "var_mean",
        SPREAD,
        |call| Ok((spread(call, variance)?, reduced(call, |x, axes| x.mean_keepdim(axes))?).into()),
    ),
    any("std_mean", SPREAD, |call| {
        Ok((spread(call, deviation)?, reduced(call, |x, axes| x.mean_keepdim(axes))?).into())
    }),
    any("max", "dim keepdim other", |call| match call.has("other") {
        true => Ok(call.x()?.maximum(call.tensor("other")?).into()),
        false => picked(call, |x, axis| x.max_keepdim(axis)),
    }),
    any("min", "dim keepdim other", |call| match call.has("other") {
        true => Ok(call.x()?.minimum(call.tensor("other")?).into()),
        false => picked(call, |x, axis| x.min_keepdim(axis)),
    }),
    any("median", "dim keepdim", |call| picked(call, |x, axis| x.median_keepdim(axis))),
    one("cumsum", "dim dtype", |call| along(call, |x, axis| x.cumsum(axis))),
    one("cumprod", "dim dtype", |call| along(call, |x, axis| x.cumprod(axis))),
    one("logcumsumexp", "dim", |call| along(call, |x, axis| x.logcumsumexp(axis))),
    one("softmax _softmax", "dim dtype half_to_float", |call| along(call, |x, axis| x.softmax(axis))),
    one("log_softmax _log_softmax", "dim dtype half_to_float", |call| along(call, |x, axis| x.log_softmax(axis))),
    one("_safe_softmax", "dim dtype", |call| {
        along(call, |x, axis| x.softmax(axis).masked_fill(&x.eq(f64::NEG_INFINITY).all_keepdim(axis), 0))
    }),
    any("cummax", "dim", |call| Ok(call.x()?.cummax(call.axis(-1)?).into())),
    any("cummin", "dim", |call| Ok(call.x()?.cummin(call.axis(-1)?).into())),
    one("diff", "n dim prepend append", difference),
    any("sort", "dim descending stable", |call| Ok(call.x()?.sort(call.axis(-1)?, call.flag("descending")?).into())),
    one("argsort", "dim descending stable", |call| Ok(call.x()?.argsort(call.axis(-1)?, call.flag("descending")?))),
    any("topk", "k dim largest sorted", |call| {
        Ok(call.x()?.topk(call.get::<Dim>("k")?, call.axis(-1)?, call.get_or("largest", true)?).into())
    }),
    one("bucketize", "boundaries out_int32 right", |call| {
        let buckets = call.x()?.bucketize(&call.tensor("boundaries")?, call.flag("right")?);
        Ok(if call.flag("out_int32")? { buckets.cast(DType::I32) } else { buckets })
    }),
];

/// `f` of the input in the dtype that the node asks for, which the result then has too.
fn in_dtype(call: &Call<'_>, f: impl FnOnce(&Tensor) -> Tensor) -> Result<Tensor> {
    let dtype = call.optional("dtype")?.or(call.flag("half_to_float")?.then_some(DType::F32));
    Ok(match dtype {
        Some(dtype) => f(&call.x()?.cast(dtype)).cast(dtype),
        None => f(&call.x()?),
    })
}

/// `f` keeps the axes that it reduces. With none named, they are all reduced.
fn reduced(call: &Call<'_>, f: impl FnOnce(&Tensor, &[i64]) -> Tensor) -> Result<Tensor> {
    let (rank, named) = (call.x()?.rank(), call.get_or("dim", Vec::<i64>::new())?);
    let axes = if named.is_empty() || rank == 0 { (0..rank as i64).collect() } else { named };
    let result = in_dtype(call, |x| f(x, &axes))?;
    Ok(if call.flag("keepdim")? { result } else { result.squeeze(&axes) })
}

fn along(call: &Call<'_>, f: impl FnOnce(&Tensor, i64) -> Tensor) -> Result<Tensor> {
    let axis = call.get("dim")?;
    in_dtype(call, |x| f(x, axis))
}

/// PyTorch keeps `u8` for the truths of a `u8` tensor.
fn as_truth_of(x: &Tensor, truths: Tensor) -> Tensor {
    if x.dtype() == DType::U8 { truths.cast(DType::U8) } else { truths }
}

fn variance(x: &Tensor, axes: &[i64], correction: usize) -> Tensor {
    x.var_keepdim(axes, correction)
}

fn deviation(x: &Tensor, axes: &[i64], correction: usize) -> Tensor {
    x.std_keepdim(axes, correction)
}

fn spread(call: &Call<'_>, measure: fn(&Tensor, &[i64], usize) -> Tensor) -> Result<Tensor> {
    let correction = call.get_or("correction", f64::from(call.get_or("unbiased", true)?))?;
    ensure!(correction >= 0.0 && correction.fract() == 0.0, Unsupported, "a correction of {correction} is no count");
    reduced(call, |x, axes| measure(x, axes, correction as usize))
}

/// One element of each line and its position, or with no axis, one element of all.
fn picked(call: &Call<'_>, f: fn(&Tensor, i64) -> (Tensor, Tensor)) -> Result<Value> {
    let Some(axis) = call.optional("dim")? else { return Ok(f(&call.x()?.flatten(0, -1), 0).0.reshape(()).into()) };
    let (values, positions) = f(&call.x()?, axis);
    Ok(if call.flag("keepdim")? { (values, positions) } else { (values.squeeze(axis), positions.squeeze(axis)) }.into())
}

fn difference(call: &Call<'_>) -> Result<Tensor> {
    let (parts, axis) =
        ([call.tensor_if_any("prepend")?, Some(call.x()?), call.tensor_if_any("append")?], call.axis(-1)?);
    let (joined, order) =
        (Tensor::cat(&parts.into_iter().flatten().collect::<Vec<_>>(), axis), call.get_or("n", 1usize)?);
    ensure!(order <= 64, Limit, "a difference has an order of at most 64, not {order}");
    Ok((0..order).fold(joined, |x, _| x.diff(axis)))
}
