//! Arithmetic, comparisons, activations and casts.

use super::{Call, Operator, any, one, refuse_dropout};
use crate::base::{DType, Result, bail};
use crate::ops::{Input, Operand};
use crate::tensor::Tensor;

/// Operators that have the name and the meaning of a method.
macro_rules! with_methods {
    (unary: $($unary:ident)*; binary: $($binary:ident)*; $($other:expr,)*) => {&[
        $(one(stringify!($unary), "self", |call| Ok(call.x()?.$unary())),)*
        $(one(stringify!($binary), "other", |call| Ok(call.x()?.$binary(call.operand("other")?))),)*
        $($other,)*
    ]};
}

pub(super) const OPERATORS: &[Operator] = with_methods! {
    unary: abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 floor
        frac hardsigmoid hardswish isfinite isinf isnan lgamma log log10 log1p log2 logical_not mish reciprocal relu
        relu6 rsqrt selu sigmoid sign signbit silu sin sinh sqrt square tan tanh trunc;
    binary: atan2 copysign eq floor_divide fmax fmin fmod ge gt hypot le logaddexp logical_and logical_or logical_xor lt
        maximum minimum ne remainder xlogy;
    one("neg", "self", |call| Ok(-call.x()?)),
    one("log_sigmoid", "self", |call| Ok(call.x()?.logsigmoid())),
    one("add", "other alpha", |call| plus(call, |x, other| x + other)),
    one("sub subtract", "other alpha", |call| plus(call, |x, other| x - other)),
    one("rsub", "other alpha", |call| {
        let x = call.x()?.cast((call.x()? + call.operand("other")?).dtype());
        Ok(-if call.has("alpha") { x * call.operand("alpha")? } else { x } + call.operand("other")?)
    }),
    one("mul multiply", "other", |call| Ok(call.x()? * call.operand("other")?)),
    one("div divide true_divide", "other rounding_mode", divide),
    one("pow", "exponent", |call| Ok(call.x()?.pow(call.operand("exponent")?))),
    one("bitwise_and __and__", "other", |call| Ok(call.x()? & call.operand("other")?)),
    one("bitwise_or __or__", "other", |call| Ok(call.x()? | call.operand("other")?)),
    one("bitwise_xor __xor__", "other", |call| Ok(call.x()? ^ call.operand("other")?)),
    one("bitwise_left_shift __lshift__", "other", |call| Ok(call.x()? << call.operand("other")?)),
    one("bitwise_right_shift __rshift__", "other", |call| Ok(call.x()? >> call.operand("other")?)),
    one("addcmul", "tensor1 tensor2 value", |call| add_term(call, |a, b| a * b)),
    one("addcdiv", "tensor1 tensor2 value", |call| add_term(call, |a, b| a / b)),
    one("lerp", "end weight", |call| Ok(call.x()?.lerp(&call.tensor("end")?, call.operand("weight")?))),
    one("clamp clip clamp_min clamp_max", "min max", clamp),
    one("round", "decimals", |call| match 10f64.powf(call.get_or("decimals", 0.0)?) {
        1.0 => Ok(call.x()?.round()),
        scale => call.x().map(|x| ((x.cast(x.dtype().widened()) * scale).round() / scale).cast(x.dtype())),
    }),
    one("logit", "eps", |call| match call.optional::<f64>("eps")? {
        Some(eps) => Ok(call.x()?.lt(eps).where_cond(eps, call.x()?.clamp_max(1.0 - eps)).logit()),
        None => Ok(call.x()?.logit()),
    }),
    one("nan_to_num", "nan posinf neginf", finite),
    one("isclose", "other rtol atol equal_nan", |call| {
        let (x, other) = (call.x()?, call.tensor("other")?);
        let is_close = x.isclose(&other, call.get_or("rtol", 1e-5)?, call.get_or("atol", 1e-8)?);
        Ok(if call.flag("equal_nan")? { is_close | x.isnan() & other.isnan() } else { is_close })
    }),
    one("where", "condition other", |call| Ok(call.tensor("condition")?.where_cond(call.operand("self")?, call.operand("other")?))),
    one("masked_fill", "mask value", |call| Ok(call.x()?.masked_fill(&call.tensor("mask")?, call.operand("value")?))),
    one("gelu", "approximate", |call| {
        let is_exact = call.choice("approximate", &[("none", true), ("tanh", false)])?;
        Ok(if is_exact { call.x()?.gelu() } else { call.x()?.gelu_tanh() })
    }),
    one("hardtanh", "min_val max_val", |call| Ok(call.x()?.hardtanh(call.get_or("min_val", -1.0)?, call.get_or("max_val", 1.0)?))),
    one("leaky_relu", "negative_slope", |call| Ok(call.x()?.leaky_relu(call.get_or("negative_slope", 0.01)?))),
    one("prelu", "weight", |call| Ok(call.x()?.prelu(&call.tensor("weight")?))),
    one("celu", "alpha", |call| Ok(call.x()?.celu(call.get_or("alpha", 1.0)?))),
    one("elu", "alpha scale input_scale", |call| {
        let (x, input_scale) = (call.x()?, call.get_or("input_scale", 1.0)?);
        let y = x.gt(0).where_cond(&x, (&x * input_scale).expm1() * call.get_or("alpha", 1.0)?);
        Ok(y * call.get_or("scale", 1.0)?)
    }),
    one("softplus", "beta threshold", |call| {
        let (x, beta) = (call.x()?, call.get_or("beta", 1.0)?);
        Ok((&x * beta).gt(call.get_or("threshold", 20.0)?).where_cond(&x, (&x * beta).logaddexp(0.0) / beta))
    }),
    one("threshold", "threshold value", |call| Ok(call.x()?.masked_fill(&call.x()?.le(call.operand("threshold")?), call.operand("value")?))),
    one("glu", "dim", |call| Ok(call.x()?.glu(call.axis(-1)?))),
    one("to", "dtype other copy", converted),
    one("type_as", "other", converted),
    one("_to_copy clone", "dtype", converted),
    one("alias lift_fresh positive resolve_conj resolve_neg", "self", |call| call.x()),
    one("contiguous", "self", |call| call.x()),
    one("detach", "self", |call| Ok(call.x()?.detach())),
    one("dropout alpha_dropout feature_dropout feature_alpha_dropout", "p train", kept_whole),
    any("native_dropout", "p train", |call| kept_whole(call).map(|x| (x.clone(), Tensor::ones(x.shape(), DType::Bool)).into())),
};

/// `combine` of the first argument and `alpha * other`.
fn plus(call: &Call<'_>, combine: fn(Tensor, Input) -> Tensor) -> Result<Tensor> {
    let plain = combine(call.x()?, call.operand("other")?);
    if !call.has("alpha") {
        return Ok(plain);
    }
    let scaled = call.tensor("other")?.cast(plain.dtype().widened()) * call.operand("alpha")?;
    Ok(combine(call.x()?.cast(scaled.dtype()), scaled.into_input()).cast(plain.dtype()))
}

fn divide(call: &Call<'_>) -> Result<Tensor> {
    let (a, b) = (call.x()?, call.operand("other")?);
    Ok(match call.optional("rounding_mode")? {
        None => a / b,
        Some("trunc") => a.trunc_divide(b),
        Some("floor") => a.floor_divide(b),
        Some(other) => bail!(Unsupported, "rounding_mode = {other:?} is not supported"),
    })
}

fn add_term(call: &Call<'_>, term_of: fn(Tensor, Tensor) -> Tensor) -> Result<Tensor> {
    let (x, a, b) = (call.x()?, call.tensor("tensor1")?, call.tensor("tensor2")?);
    let dtype = (&x + term_of(a.clone(), b.clone())).dtype();
    let term = term_of(a.cast(dtype.widened()), b.cast(dtype.widened()));
    let term = if call.has("value") { term * call.operand("value")? } else { term };
    Ok((x.cast(dtype.widened()) + term).cast(dtype))
}

fn clamp(call: &Call<'_>) -> Result<Tensor> {
    let x = if call.has("min") { call.x()?.clamp_min(call.operand("min")?) } else { call.x()? };
    Ok(if call.has("max") { x.clamp_max(call.operand("max")?) } else { x })
}

fn finite(call: &Call<'_>) -> Result<Tensor> {
    let mut x = call.x()?;
    for (name, infinity) in [("posinf", f64::INFINITY), ("neginf", f64::NEG_INFINITY)] {
        if call.has(name) {
            x = x.masked_fill(&x.eq(infinity), call.operand(name)?);
        }
    }
    Ok(x.nan_to_num(call.get_or("nan", 0.0)?))
}

fn converted(call: &Call<'_>) -> Result<Tensor> {
    let like = call.tensor_if_any("other")?.map_or_else(|| call.x(), Ok)?;
    Ok(call.x()?.cast(call.get_or("dtype", like.dtype())?))
}

fn kept_whole(call: &Call<'_>) -> Result<Tensor> {
    refuse_dropout(call.flag("train")? && call.get::<f64>("p")? > 0.0)?;
    call.x()
}
