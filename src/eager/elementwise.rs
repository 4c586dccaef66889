//! Elementwise primitives. Floats are worked in f64 and integers in i64, then narrowed: for `+ - * /`
//! and sqrt that gives the correctly rounded result of every narrower type.

use std::hint::select_unpredictable;

use super::convert;
use crate::base::{Array, DType, Element, Result, Run, ensure, reserve, special, with_element};
use crate::graph::{BinaryOp, CompareOp, UnaryOp};

/// Evaluates `$body` with `$own` as a function that gives `$op`. For the variants listed it gives a constant, so each
/// of them gets a loop with no test in it.
macro_rules! specialized {
    ($op:ident: $type:ident [$($variant:ident)*], |$own:ident| $body:expr) => {
        match $op {
            $($type::$variant => { let $own = || $type::$variant; $body })*
            #[allow(unreachable_patterns)]
            _ => { let $own = || $op; $body }
        }
    };
}
pub(super) use specialized;

/// Evaluates `$fast` if `$dtype` is one of those that models and indices have, with `$T` as its type, and else `$plain`.
/// A loop for each op of all nine would double the time that the crate takes to build.
macro_rules! if_common {
    ($dtype:expr, [$($variant:ident $type:ty),*], $T:ident => $fast:expr, $plain:expr) => {
        match $dtype {
            $(DType::$variant => { type $T = $type; $fast })*
            dtype => with_element!(dtype, $T => $plain),
        }
    };
}

pub(super) fn unary(op: UnaryOp, x: &Array) -> Result<Array> {
    if (op, x.dtype()) == (UnaryOp::Exp, DType::F32) {
        // The system's function is twice as fast, and the last bit of an f64 is lost here anyway.
        return map(x, |x: f32| f64::from(x).exp() as f32);
    }
    if_common!(x.dtype(), [F32 f32, F64 f64], T => {
        specialized!(op: UnaryOp [Neg Abs Sqrt], |op| map(x, |x: T| convert::<f64, T>(float_unary(op(), convert(x)))))
    }, match x.dtype() {
        DType::Bool => map(x, |x: bool| !x),
        dtype if dtype.is_float() => map(x, |x: T| convert::<f64, T>(float_unary(op, convert(x)))),
        _ => map(x, |x: T| convert::<i64, T>(integer_unary(op, convert(x)))),
    })
}

pub(super) fn binary(op: BinaryOp, a: &Array, b: &Array) -> Result<Array> {
    if op.divides_integers(b.dtype()) {
        let by_zero = with_element!(b.dtype(), T => b.values::<T>()?.iter().any(|&b| !convert::<T, bool>(b)));
        ensure!(!by_zero, DivisionByZero, "integer division by zero");
    }
    if a.dtype() == DType::I64 {
        return specialized!(op: BinaryOp [Add Sub Mul And Xor ShiftRight], |op| zip(a, b, |a, b| integer_binary(op(), a, b)));
    }
    if_common!(a.dtype(), [F32 f32, F64 f64], T => {
        specialized!(op: BinaryOp [Add Sub Mul Div Minimum Maximum], |op| zip(a, b, |a: T, b: T| combined(op(), a, b)))
    }, zip(a, b, |a: T, b: T| combined(op, a, b)))
}

#[inline]
pub(super) fn combined<T: Element>(op: BinaryOp, a: T, b: T) -> T {
    match T::DTYPE.is_float() {
        true => convert(float_binary(op, convert(a), convert(b))),
        false => convert(integer_binary(op, convert(a), convert(b))),
    }
}

pub(super) fn compare(op: CompareOp, a: &Array, b: &Array) -> Result<Array> {
    #[inline]
    fn holds<T: PartialOrd>(op: CompareOp, a: T, b: T) -> bool {
        match op {
            CompareOp::Eq => a == b,
            CompareOp::Ne => a != b,
            CompareOp::Lt => a < b,
            CompareOp::Le => a <= b,
            CompareOp::Gt => a > b,
            CompareOp::Ge => a >= b,
        }
    }
    if_common!(a.dtype(), [F32 f32], T => {
        specialized!(op: CompareOp [Eq Ne Lt Le Gt Ge], |op| zip(a, b, |a: T, b: T| holds(op(), a, b)))
    }, zip(a, b, |a: T, b: T| holds(op, a, b)))
}

pub(super) fn select(condition: &Array, a: &Array, b: &Array) -> Result<Array> {
    let flags = condition.values::<bool>()?;
    with_element!(a.dtype(), T => {
        let (a, b) = (a.values::<T>()?, b.values::<T>()?);
        Array::collect(condition.shape(), flags.iter().zip(a.iter().zip(&*b)).map(|(&flag, (&a, &b))| select_unpredictable(flag, a, b)))
    })
}

pub(super) fn cast(x: &Array, dtype: DType) -> Result<Array> {
    with_element!(x.dtype(), From => with_element!(dtype, To => map(x, convert::<From, To>)))
}

fn map<T: Element, U: Element>(x: &Array, f: impl Fn(T) -> U) -> Result<Array> {
    Array::collect(x.shape(), x.values::<T>()?.iter().map(|&x| f(x)))
}

/// An operand that repeats, or lies in runs, is read where it is. Any other is copied first.
fn zip<T: Element, U: Element>(a: &Array, b: &Array, f: impl Fn(T, T) -> U) -> Result<Array> {
    let mut values = reserve(a.len())?;
    if let Some((operands, axes)) = in_long_runs([a, b])? {
        let len: usize = a.shape()[a.shape().len() - axes..].iter().product();
        for pair in operands[0].runs(axes).zip(operands[1].runs(axes)) {
            match pair {
                (Run::Dense(a), Run::Dense(b)) => values.extend(a.iter().zip(b).map(|(&a, &b)| f(a, b))),
                (Run::Dense(a), Run::Repeated(b)) => values.extend(a.iter().map(|&a| f(a, b))),
                (Run::Repeated(a), Run::Dense(b)) => values.extend(b.iter().map(|&b| f(a, b))),
                (Run::Repeated(a), Run::Repeated(b)) => values.resize(values.len() + len, f(a, b)),
            }
        }
    }
    Array::from_vec(values, a.shape())
}

/// The operands, and so many last axes as make a run of each. Gives nothing if they are empty.
fn in_long_runs(operands: [&Array; 2]) -> Result<Option<([Array; 2], usize)>> {
    /// Shorter runs cost more to find than to copy.
    const SHORTEST: usize = 8;
    let with_long_runs = |x: &Array| {
        let len: usize = x.shape()[x.shape().len() - x.axes_in_a_run()..].iter().product();
        if len >= SHORTEST.min(x.len()) { Ok(x.clone()) } else { x.to_dense() }
    };
    let [a, b] = [with_long_runs(operands[0])?, with_long_runs(operands[1])?];
    let axes = a.axes_in_a_run().min(b.axes_in_a_run());
    Ok((a.len() > 0).then_some(([a, b], axes)))
}

#[inline(always)]
fn float_unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Trunc => x.trunc(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::Exp => libm::exp(x),
        UnaryOp::Expm1 => libm::expm1(x),
        UnaryOp::Log => libm::log(x),
        UnaryOp::Log1p => libm::log1p(x),
        UnaryOp::Tanh => libm::tanh(x),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
        UnaryOp::Library(function) => function.pointer()(x),
        UnaryOp::Not => unreachable!("the typing rule refuses it"),
    }
}

fn integer_unary(op: UnaryOp, x: i64) -> i64 {
    match op {
        UnaryOp::Neg => x.wrapping_neg(),
        UnaryOp::Abs => x.wrapping_abs(),
        UnaryOp::Not => !x,
        _ => unreachable!("the typing rule refuses it"),
    }
}

#[inline(always)]
pub(super) fn float_binary(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Remainder => match a % b {
            rest if rest != 0.0 && (rest < 0.0) != (b < 0.0) => rest + b,
            rest => rest,
        },
        BinaryOp::Pow => libm::pow(a, b),
        BinaryOp::Fmod => a % b,
        BinaryOp::Atan2 => libm::atan2(a, b),
        BinaryOp::Hypot => libm::hypot(a, b),
        BinaryOp::LogAddExp => special::logaddexp(a, b),
        BinaryOp::Minimum if a.is_nan() || a < b => a,
        BinaryOp::Maximum if a.is_nan() || a > b => a,
        BinaryOp::Minimum | BinaryOp::Maximum => b,
        _ => unreachable!("the typing rule refuses it"),
    }
}

#[inline(always)]
pub(super) fn integer_binary(op: BinaryOp, a: i64, b: i64) -> i64 {
    let rounded_up = || a.wrapping_rem(b) != 0 && (a < 0) != (b < 0);
    match op {
        BinaryOp::Add => a.wrapping_add(b),
        BinaryOp::Sub => a.wrapping_sub(b),
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::FloorDiv => a.wrapping_div(b) - i64::from(rounded_up()),
        BinaryOp::Remainder => a.wrapping_rem(b) + if rounded_up() { b } else { 0 },
        BinaryOp::Minimum => a.min(b),
        BinaryOp::Maximum => a.max(b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::ShiftLeft if (0..64).contains(&b) => a << b,
        BinaryOp::ShiftLeft => 0,
        BinaryOp::ShiftRight => a >> if (0..64).contains(&b) { b } else { 63 },
        BinaryOp::Pow => special::powi(a, b),
        _ => unreachable!("the typing rule refuses it"),
    }
}
