//! Python's own numbers: sizes, what is computed from them, and assertions about them.

use super::{Call, Operator, POSITIONAL, Value, any};
use crate::base::{Condition, DType, Expr, MAX_ELEMENTS, Result, bail, ensure};
use crate::graph::Facts;
use crate::import::indices::{indicator, integer_in, size_in, truncated};
use crate::tensor::{Ambient, Dim, Tensor};

pub(super) const OPERATORS: &[Operator] = &[
    any("sym_size", "dim", |call| Ok(Value::Int(call.x()?.size(call.get::<i64>("dim")?)))),
    any("sym_numel", "dim", |call| Ok(Value::Int(call.x()?.numel()))),
    any("item _local_scalar_dense", "least", item),
    any("is_nonzero", "least", |call| truth_in(&call.x()?)),
    any("_assert_scalar", "assert_msg", |call| require(&truth(call.at(0)?)?, call.get("assert_msg")?)),
    any("sym_constrain_range sym_constrain_range_for_size", "size min max", |call| {
        let size = call.at::<Dim>(0)?;
        call.optional::<Dim>("min")?.map_or(Ok(()), |min| min.require_at_most(size))?;
        call.optional::<Dim>("max")?.map_or(Ok(()), |max| size.require_at_most(max)).map(|()| Value::None)
    }),
    // These check the exporter's own bookkeeping, or data that the ops check again.
    any("_assert_tensor_metadata _assert_async", POSITIONAL, |_| Ok(Value::None)),
];

pub(super) const PYTHON: &[Operator] = &[
    any("add", POSITIONAL, |call| {
        arithmetic(call, |a, b| a + b, |a, b| a + b, |[a, b], [c, d]| [a * d + c * b, b * d])
    }),
    any("sub", POSITIONAL, |call| {
        arithmetic(call, |a, b| a - b, |a, b| a - b, |[a, b], [c, d]| [a * d - c * b, b * d])
    }),
    any("mul", POSITIONAL, |call| arithmetic(call, |a, b| a * b, |a, b| a * b, |[a, b], [c, d]| [a * c, b * d])),
    any("sym_max max", POSITIONAL, |call| whole_or_real(call, Dim::max, |a, b| a.maximum(b))),
    any("sym_min min", POSITIONAL, |call| whole_or_real(call, Dim::min, |a, b| a.minimum(b))),
    any("floordiv", POSITIONAL, |call| whole_or_real(call, floor_quotient, |a, b| a.floor_divide(b))),
    any("mod", POSITIONAL, |call| whole_or_real(call, |a, b| a - floor_quotient(a, b) * b, |a, b| a % b)),
    any("truediv", POSITIONAL, quotient),
    any("pow", POSITIONAL, power),
    any("sym_sum", POSITIONAL, |call| {
        let terms = (0..call.values.len()).map(|position| call.at::<Vec<Dim>>(position)).collect::<Result<Vec<_>>>()?;
        Ok(Value::Int(terms.concat().into_iter().fold(Dim::from(0), |sum, term| sum + term)))
    }),
    any("pos", POSITIONAL, |call| call.at::<&Value>(0).cloned()),
    any("neg", POSITIONAL, |call| signed(call, |size| 0 - size, |real| -real)),
    any("abs", POSITIONAL, |call| signed(call, |size| size.max(0 - size), |real| real.abs())),
    any("sym_float float", POSITIONAL, |call| match call.at::<&Value>(0)? {
        Value::Int(size) => Ok(Value::Ratio(*size, 1.into())),
        other => real(other).map(Value::Real),
    }),
    any("sym_sqrt _sym_sqrt sqrt", POSITIONAL, |call| Ok(Value::Real(real(call.at(0)?)?.sqrt()))),
    any("floor", POSITIONAL, |call| rounded(call, |over, under| Ok(over / under), Tensor::floor)),
    any("ceil", POSITIONAL, |call| rounded(call, |over, under| Ok((over + under - 1) / under), Tensor::ceil)),
    any("trunc sym_int int", POSITIONAL, |call| rounded(call, truncated, Tensor::trunc)),
    any("round", POSITIONAL, |call| {
        ensure!(call.values.len() == 1, Unsupported, "rounding to digits is not supported");
        integer_in(&real(call.at(0)?)?.round(), -MAX_ELEMENTS).map(Value::Int)
    }),
    any("eq", POSITIONAL, |call| compare(call, Condition::equal, |a, b| a.eq(b))),
    any("ne", POSITIONAL, |call| compare(call, |a, b| Condition::equal(a, b).negated(), |a, b| a.ne(b))),
    any("le", POSITIONAL, |call| compare(call, Condition::at_most, |a, b| a.le(b))),
    any("ge", POSITIONAL, |call| compare(call, |a, b| Condition::at_most(b, a), |a, b| a.ge(b))),
    any("gt", POSITIONAL, |call| compare(call, |a, b| Condition::at_most(a, b).negated(), |a, b| a.gt(b))),
    any("lt", POSITIONAL, |call| compare(call, |a, b| Condition::at_most(b, a).negated(), |a, b| a.lt(b))),
    any("and_", POSITIONAL, |call| logical(call, Dim::min)),
    any("or_", POSITIONAL, |call| logical(call, Dim::max)),
    any("sym_not not_", POSITIONAL, |call| Ok(Value::Bool(truth(call.at(0)?)?.negated()))),
    any("sym_ite", POSITIONAL, |call| {
        let (holds, first, second) = (indicator(&truth(call.at(0)?)?), call.at::<Dim>(1)?, call.at::<Dim>(2)?);
        Ok(Value::Int(second + holds * (first - second)))
    }),
];

/// With denominators up to this that are powers of two, an `f64` rounds no sum or product of sizes that models have.
const FINEST: i64 = 1 << 10;

fn item(call: &Call<'_>) -> Result<Value> {
    let x = call.x()?.reshape(());
    match x.dtype() {
        DType::Bool => truth_in(&x),
        dtype if dtype.is_float() => Ok(Value::Real(x.cast(DType::F64))),
        _ => integer_in(&x, call.get_or("least", i64::MIN)?.clamp(-MAX_ELEMENTS, MAX_ELEMENTS)).map(Value::Int),
    }
}

fn truth_in(x: &Tensor) -> Result<Value> {
    Ok(Value::Bool(Condition::at_most(&Expr::ONE, &size_in(&x.cast(DType::Bool), 0)?.expr()?)))
}

fn truth(value: &Value) -> Result<Condition> {
    match value {
        Value::Bool(condition) => Ok(condition.clone()),
        Value::Int(size) => Ok(Condition::NonZero(size.expr()?)),
        _ => bail!(Format, "it needs a bool"),
    }
}

fn require(condition: &Condition, message: &str) -> Result<Value> {
    ensure!(Ambient.require(condition.clone()), Shape, "{}", message.escape_debug().to_string().replace("\\'", "'"));
    Ok(Value::None)
}

fn real(value: &Value) -> Result<Tensor> {
    Ok(value.tensor()?.cast(DType::F64))
}

/// The number as a fraction, if an `f64` holds that exactly.
fn exact(value: &Value) -> Option<[Dim; 2]> {
    match *value {
        Value::Int(size) => Some([size, 1.into()]),
        Value::Ratio(over, under) => under.known().filter(|under| FINEST % under == 0).map(|_| [over, under]),
        Value::Float(number) if number.abs() <= i32::MAX.into() => {
            let under =
                (0..=FINEST.ilog2()).map(|power| 1 << power).find(|&own| (number * f64::from(own)).fract() == 0.0)?;
            Some([Dim::from((number * f64::from(under)) as i64), under.into()])
        }
        _ => None,
    }
}

fn whole_or_real(
    call: &Call<'_>,
    of_sizes: fn(Dim, Dim) -> Dim,
    of_reals: fn(Tensor, Tensor) -> Tensor,
) -> Result<Value> {
    let missing = || crate::base::error!(Format, "it has no operands");
    if let Ok(sizes) = (0..call.values.len()).map(|position| call.at(position)).collect::<Result<Vec<Dim>>>() {
        return sizes.into_iter().reduce(of_sizes).map(Value::Int).ok_or_else(missing);
    }
    call.values
        .iter()
        .map(real)
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .reduce(of_reals)
        .map(Value::Real)
        .ok_or_else(missing)
}

fn arithmetic(
    call: &Call<'_>,
    of_sizes: fn(Dim, Dim) -> Dim,
    of_reals: fn(Tensor, Tensor) -> Tensor,
    of_fractions: fn([Dim; 2], [Dim; 2]) -> [Dim; 2],
) -> Result<Value> {
    match (call.values, exact(call.at(0)?).zip(exact(call.at(1)?))) {
        ([Value::Int(_), Value::Int(_)], _) | (_, None) => whole_or_real(call, of_sizes, of_reals),
        (_, Some((a, b))) => Ok(of_fractions(a, b)).map(|[over, under]| Value::Ratio(over, under)),
    }
}

fn floor_quotient(dividend: Dim, divisor: Dim) -> Dim {
    if divisor.known().is_some_and(i64::is_negative) { (0 - dividend) / (0 - divisor) } else { dividend / divisor }
}

fn quotient(call: &Call<'_>) -> Result<Value> {
    if let Some(([a, b], [c, d])) = exact(call.at(0)?).zip(exact(call.at(1)?))
        && Ambient::always(Condition::at_most(&Expr::ONE, &c.expr()?))
    {
        return Ok(Value::Ratio(a * d, b * c));
    }
    Ok(Value::Real(real(call.at(0)?)? / real(call.at(1)?)?))
}

fn power(call: &Call<'_>) -> Result<Value> {
    let [Value::Int(base), Value::Int(exponent)] = *call.values else {
        return Ok(Value::Real(real(call.at(0)?)?.pow(real(call.at(1)?)?)));
    };
    match exponent.known() {
        Some(count @ 0..64) => Ok(Value::Int(Dim::product((0..count).map(|_| base)))),
        Some(..0) => Ok(Value::Real(real(call.at(0)?)?.pow(exponent))),
        _ => integer_in(&real(call.at(0)?)?.pow(exponent).round(), -MAX_ELEMENTS).map(Value::Int),
    }
}

fn signed(call: &Call<'_>, of_size: fn(Dim) -> Dim, of_real: fn(Tensor) -> Tensor) -> Result<Value> {
    Ok(match call.at::<&Value>(0)? {
        Value::Int(size) => Value::Int(of_size(*size)),
        Value::Ratio(over, under) => Value::Ratio(of_size(*over), *under),
        other => Value::Real(of_real(real(other)?)),
    })
}

fn rounded(call: &Call<'_>, of_ratio: fn(Dim, Dim) -> Result<Dim>, of_real: fn(&Tensor) -> Tensor) -> Result<Value> {
    Ok(Value::Int(match call.at::<&Value>(0)? {
        Value::Int(size) => *size,
        Value::Ratio(over, under) => of_ratio(*over, *under)?,
        other => integer_in(&of_real(&real(other)?), -MAX_ELEMENTS)?,
    }))
}

fn compare(
    call: &Call<'_>,
    of_sizes: fn(&Expr, &Expr) -> Condition,
    of_reals: fn(Tensor, Tensor) -> Tensor,
) -> Result<Value> {
    match exact(call.at(0)?).zip(exact(call.at(1)?)) {
        Some(([a, b], [c, d])) => Ok(Value::Bool(of_sizes(&(a * d).expr()?, &(c * b).expr()?))),
        None => truth_in(&of_reals(real(call.at(0)?)?, real(call.at(1)?)?)),
    }
}

fn logical(call: &Call<'_>, combine: fn(Dim, Dim) -> Dim) -> Result<Value> {
    let [Value::Bool(a), Value::Bool(b)] = call.values else {
        bail!(Unsupported, "bits of integers are not supported")
    };
    Ok(Value::Bool(Condition::at_most(&Expr::ONE, &combine(indicator(a), indicator(b)).expr()?)))
}
