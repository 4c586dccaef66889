//! Arithmetic, comparisons, activations and casts.

use super::{ANY, Call, Operator, Value, in_working_precision, one, several};
use crate::base::{DType, Result, bail, ensure};
use crate::import::onnx::element::Element;
use crate::tensor::Tensor;

macro_rules! unary {
    ($name:literal, $method:ident) => {
        one($name, 1, "", |call| Ok(call.tensor(0)?.$method()))
    };
}

macro_rules! binary {
    ($name:literal, |$a:ident, $b:ident| $result:expr) => {
        one($name, 2, "", |call| call.tensors().map(|[$a, $b]| $result))
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    unary!("Abs", abs),
    unary!("Acos", acos),
    unary!("Acosh", acosh),
    unary!("Asin", asin),
    unary!("Asinh", asinh),
    unary!("Atan", atan),
    unary!("Atanh", atanh),
    unary!("BitwiseNot", bitwise_not),
    unary!("Ceil", ceil),
    unary!("Cos", cos),
    unary!("Cosh", cosh),
    unary!("Exp", exp),
    unary!("Expm1", expm1),
    unary!("Floor", floor),
    unary!("IsNaN", isnan),
    unary!("Log", log),
    unary!("Log1p", log1p),
    unary!("Mish", mish),
    unary!("Not", logical_not),
    unary!("Reciprocal", reciprocal),
    unary!("Relu", relu),
    unary!("Round", round),
    unary!("Sigmoid", sigmoid),
    unary!("Sin", sin),
    unary!("Sinh", sinh),
    unary!("Softsign", softsign),
    unary!("Sqrt", sqrt),
    unary!("Tan", tan),
    unary!("Tanh", tanh),
    one("Erf", 1, "", |call| call.tensor(0).map(|x| x.erf().cast(x.dtype()))),
    one("Neg", 1, "", |call| Ok(-call.tensor(0)?)),
    one("Sign", 1, "", |call| call.tensor(0).map(|x| x.isnan().where_cond(&x, x.sign()))),
    one("IsInf", 1, "detect_negative detect_positive", is_infinite),
    binary!("Add", |a, b| a + b),
    binary!("Sub", |a, b| a - b),
    binary!("Mul", |a, b| a * b),
    binary!("Div", |a, b| if a.dtype().is_float() { a / b } else { a.trunc_divide(b) }),
    binary!("And", |a, b| a & b),
    binary!("Or", |a, b| a | b),
    binary!("Xor", |a, b| a ^ b),
    binary!("BitwiseAnd", |a, b| a & b),
    binary!("BitwiseOr", |a, b| a | b),
    binary!("BitwiseXor", |a, b| a ^ b),
    binary!("Equal", |a, b| a.eq(b)),
    binary!("Greater", |a, b| a.gt(b)),
    binary!("GreaterOrEqual", |a, b| a.ge(b)),
    binary!("Less", |a, b| a.lt(b)),
    binary!("LessOrEqual", |a, b| a.le(b)),
    binary!("PRelu", |x, slope| x.lt(0).where_cond(&x * slope, &x)),
    one("Pow", 2, "", power),
    one("Mod", 2, "fmod", modulo),
    one("BitShift", 2, "direction", shift),
    one("Max", ANY, "", |call| combined(call, |a, b| a.maximum(b))),
    one("Min", ANY, "", |call| combined(call, |a, b| a.minimum(b))),
    one("Sum", ANY, "", |call| combined(call, |a, b| a + b)),
    one("Mean", ANY, "", |call| Ok(combined(call, |a, b| a + b)? / call.inputs.len())),
    one("Where", 3, "", |call| call.tensors().map(|[holds, a, b]| holds.where_cond(a, b))),
    one("Clip", 3, "max min", clip),
    one("Celu", 1, "alpha", |call| Ok(call.tensor(0)?.celu(call.get_or("alpha", 1.0)?))),
    one("Elu", 1, "alpha", |call| Ok(call.tensor(0)?.elu(call.get_or("alpha", 1.0)?))),
    one("LeakyRelu", 1, "alpha", |call| Ok(call.tensor(0)?.leaky_relu(call.get_or("alpha", 0.01)?))),
    one("Softplus", 1, "", |call| Ok(call.tensor(0)?.logaddexp(0.0))),
    one("Selu", 1, "alpha gamma", selu),
    one("HardSigmoid", 1, "alpha beta", hard_sigmoid),
    one("HardSwish", 1, "", hard_swish),
    one("Shrink", 1, "bias lambd", shrink),
    one("ThresholdedRelu", 1, "alpha", |call| {
        let x = call.tensor(0)?;
        Ok(x.gt(call.get_or("alpha", 1.0)?).where_cond(&x, 0))
    }),
    one("Gelu", 1, "approximate", |call| gelu(call, call.tensor(0)?)),
    one("GeGLU", 2, "approximate", |call| {
        in_working_precision(&call.tensor(0)?, |x| Ok(gelu(call, x)? * call.tensor(1)?))
    }),
    one("Swish", 1, "alpha", |call| swish(call, 1.0)),
    one("SwiGLU", 2, "alpha", |call| Ok(swish(call, 1.0)? * call.tensor(1)?)),
    one("Gelu", 1, "", |call| Ok(call.tensor(0)?.gelu())).contrib(),
    one("BiasGelu", 2, "", |call| Ok(biased(call)?.gelu())).contrib(),
    one("FastGelu", 2, "", |call| Ok(biased(call)?.gelu_tanh())).contrib(),
    one("QuickGelu", 1, "alpha", |call| swish(call, 1.702)).contrib(),
    several("Identity", 1, "", |call| Ok(call.inputs.to_vec())),
    several("Dropout", 3, "ratio seed", dropout),
    several("Cast", 1, "round_mode saturate to", |call| cast(call, Element::of(call.get("to")?)?)),
    several("CastLike", 2, "round_mode saturate", |call| cast(call, call.value(1)?.element()?)),
    several("BitCast", 1, "to", bit_cast),
];

fn combined(call: &Call<'_>, f: fn(Tensor, Tensor) -> Tensor) -> Result<Tensor> {
    Ok(call.all_tensors()?.into_iter().reduce(f).expect("there is a tensor"))
}

fn is_infinite(call: &Call<'_>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let (negative, positive) = (call.get_or("detect_negative", true)?, call.get_or("detect_positive", true)?);
    Ok(x.eq(f64::NEG_INFINITY) & negative | x.eq(f64::INFINITY) & positive)
}

fn power(call: &Call<'_>) -> Result<Tensor> {
    let [base, exponent] = call.tensors()?;
    let power = match (call.constant_number(1), base.dtype().is_float()) {
        // A bare number lets a square be a product, as it is in a layer norm that has been taken apart.
        (Some(number), true) if exponent.rank() <= base.rank() => base.pow(number),
        (_, false) if exponent.dtype().is_float() => base.cast(DType::F64).pow(exponent.cast(DType::F64)),
        _ => base.pow(exponent),
    };
    Ok(power.cast(base.dtype()))
}

fn modulo(call: &Call<'_>) -> Result<Tensor> {
    let [a, b] = call.tensors()?;
    if call.flag("fmod")? {
        return Ok(a.fmod(b));
    }
    let rest = a % &b;
    Ok(if rest.dtype().is_float() { rest.copysign(b) } else { rest })
}

fn shift(call: &Call<'_>) -> Result<Tensor> {
    let ([x, by], bits) = (call.tensors()?, i64::from(call.value(0)?.element()?.bits()));
    let is_inside = by.ge(0) & by.lt(bits);
    match call.get("direction")? {
        "LEFT" => Ok(is_inside.where_cond(x << by.clamp(0, bits - 1), 0)),
        "RIGHT" => Ok(is_inside.where_cond(&x >> by.clamp(0, bits - 1), -x.lt(0).cast(x.dtype()))),
        other => bail!(Format, "the direction {other:?} is neither LEFT nor RIGHT"),
    }
}

fn clip(call: &Call<'_>) -> Result<Tensor> {
    let mut x = call.tensor(0)?;
    if call.opset() < 11 {
        let (min, max) = (call.get_or("min", f64::from(f32::MIN))?, call.get_or("max", f64::from(f32::MAX))?);
        return Ok(x.clamp(min, max));
    }
    if let Some(min) = call.optional(1)? {
        x = x.clamp_min(min.reshape(()));
    }
    Ok(call.optional(2)?.map_or(x.clone(), |max| x.clamp_max(max.reshape(()))))
}

fn selu(call: &Call<'_>) -> Result<Tensor> {
    let (alpha, gamma) =
        (call.get_or("alpha", 1.673_263_192_176_818_8)?, call.get_or("gamma", 1.050_701_022_148_132_3)?);
    in_working_precision(&call.tensor(0)?, |x| Ok(x.elu(alpha) * gamma))
}

fn hard_sigmoid(call: &Call<'_>) -> Result<Tensor> {
    let (alpha, beta) = (call.get_or("alpha", 0.2)?, call.get_or("beta", 0.5)?);
    in_working_precision(&call.tensor(0)?, |x| Ok((x * alpha + beta).clamp(0.0, 1.0)))
}

/// ONNX defines it by a product with a sixth, which costs less than PyTorch's division.
fn hard_swish(call: &Call<'_>) -> Result<Tensor> {
    in_working_precision(&call.tensor(0)?, |x| Ok((&x * (1.0 / 6.0) + 0.5).clamp(0.0, 1.0) * x))
}

fn shrink(call: &Call<'_>) -> Result<Tensor> {
    let (x, bias, threshold) = (call.tensor(0)?, call.get_or("bias", 0.0)?, call.get_or("lambd", 0.5)?);
    Ok(x.lt(-threshold).where_cond(&x + bias, x.gt(threshold).where_cond(&x - bias, 0)).cast(x.dtype()))
}

fn gelu(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    Ok(if call.choice("approximate", &[("none", false), ("tanh", true)])? { x.gelu_tanh() } else { x.gelu() })
}

fn swish(call: &Call<'_>, default_alpha: f64) -> Result<Tensor> {
    let alpha = call.get_or("alpha", default_alpha)?;
    in_working_precision(&call.tensor(0)?, |x| Ok(if alpha == 1.0 { x.silu() } else { (&x * alpha).sigmoid() * x }))
}

/// `x` after the activation that ONNX Runtime has fused into the node.
pub(super) fn activated(call: &Call<'_>, x: Tensor, parameters: &[f64]) -> Result<Tensor> {
    Ok(match (call.get_or("activation", "")?, parameters) {
        ("", _) => x,
        ("Relu", _) => x.relu(),
        ("Sigmoid", _) => x.sigmoid(),
        ("Tanh", _) => x.tanh(),
        ("LeakyRelu", &[alpha]) => x.leaky_relu(alpha),
        ("Clip", &[min, max]) => x.clamp(min, max),
        ("HardSigmoid", &[alpha, beta]) => (x * alpha + beta).clamp(0.0, 1.0),
        (other, _) => {
            bail!(Unsupported, "the activation {other:?} with the parameters {parameters:?} is not supported")
        }
    })
}

fn biased(call: &Call<'_>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    Ok(call.optional(1)?.map_or(x.clone(), |bias| x + bias))
}

/// A model runs as in inference, where nothing is dropped.
fn dropout(call: &Call<'_>) -> Result<Vec<Value>> {
    let mut x = call.tensor(0)?;
    if call.has(2) && call.constant_number(2) != Some(0.0) {
        let ratio = call.optional(1)?.unwrap_or_else(|| Tensor::scalar(0.5f32)).reshape(());
        let drops_nothing = ratio.eq(0) | call.tensor(2)?.reshape(()).logical_not();
        x = x.only_where(&drops_nothing.expand(x.shape()), "dropout in training mode is not supported")?;
    }
    let mask_type = if call.opset() < 10 { x.dtype() } else { DType::Bool };
    let mask = Tensor::ones((), mask_type).expand(x.shape());
    super::values([x, mask])
}

fn cast(call: &Call<'_>, to: Element) -> Result<Vec<Value>> {
    if call.value(0)?.element()? == to {
        return Ok(vec![call.value(0)?.clone()]);
    }
    ensure!(!matches!(to, Element::Float8(_)), Unsupported, "rounding to 8-bit floats is not supported");
    let (x, mut cast) = (call.tensor(0)?, call.tensor(0)?.cast(to.dtype()));
    if let (true, Element::Integer { bits: ..8, signed: true }, Some((least, most))) =
        (x.dtype().is_float(), to, to.integer_range())
    {
        cast =
            cast.only_where(&(x.gt(least - 1) & x.lt(most + 1)), format!("ONNX does not define the {to} of {{}}"))?;
    }
    Ok(vec![Value::of(to.wrapped(&cast)?, to)])
}

/// Between integers, a cast keeps the bits. No primitive gives those of a float.
fn bit_cast(call: &Call<'_>) -> Result<Vec<Value>> {
    let (from, to) = (call.value(0)?.element()?, Element::of(call.get("to")?)?);
    ensure!(from.bits() == to.bits(), DType, "{from} and {to} differ in width");
    let is_cast = from == to || !from.dtype().is_float() && to.integer_range().is_some() && to.dtype() != DType::Bool;
    ensure!(is_cast, Unsupported, "taking the bits of {from} as {to} is not supported");
    cast(call, to)
}
