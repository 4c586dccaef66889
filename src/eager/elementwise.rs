//! Elementwise primitives. Floats are worked in f64 and integers in i64, then narrowed: for `+ - * /`
//! and sqrt that gives the correctly rounded result of every narrower type.

use super::convert;
use crate::base::{Array, DType, Element, Result, ensure, special, with_element};
use crate::graph::{BinaryOp, CompareOp, UnaryOp};

pub(super) fn unary(op: UnaryOp, x: &Array) -> Result<Array> {
    with_element!(x.dtype(), T => match x.dtype() {
        DType::Bool => map(x, |x: bool| !x),
        dtype if dtype.is_float() => map(x, |x: T| convert::<f64, T>(float_unary(op, convert(x)))),
        _ => map(x, |x: T| convert::<i64, T>(integer_unary(op, convert(x)))),
    })
}

pub(super) fn binary(op: BinaryOp, a: &Array, b: &Array) -> Result<Array> {
    with_element!(a.dtype(), T => {
        let by_zero = op.divides_integers(T::DTYPE) && b.values::<T>()?.iter().any(|&b| !convert::<T, bool>(b));
        ensure!(!by_zero, DivisionByZero, "integer division by zero");
        zip(a, b, |a: T, b: T| combined(op, a, b))
    })
}

#[inline]
pub(super) fn combined<T: Element>(op: BinaryOp, a: T, b: T) -> T {
    match T::DTYPE.is_float() {
        true => convert(float_binary(op, convert(a), convert(b))),
        false => convert(integer_binary(op, convert(a), convert(b))),
    }
}

pub(super) fn compare(op: CompareOp, a: &Array, b: &Array) -> Result<Array> {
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
    with_element!(a.dtype(), T => zip(a, b, |a: T, b: T| holds(op, a, b)))
}

pub(super) fn select(condition: &Array, a: &Array, b: &Array) -> Result<Array> {
    let flags = condition.values::<bool>()?;
    with_element!(a.dtype(), T => {
        let (a, b) = (a.values::<T>()?, b.values::<T>()?);
        Array::collect(condition.shape(), flags.iter().enumerate().map(|(i, &flag)| if flag { a[i] } else { b[i] }))
    })
}

pub(super) fn cast(x: &Array, dtype: DType) -> Result<Array> {
    with_element!(x.dtype(), From => with_element!(dtype, To => map(x, convert::<From, To>)))
}

fn map<T: Element, U: Element>(x: &Array, f: impl Fn(T) -> U) -> Result<Array> {
    Array::collect(x.shape(), x.values::<T>()?.iter().map(|&x| f(x)))
}

fn zip<T: Element, U: Element>(a: &Array, b: &Array, f: impl Fn(T, T) -> U) -> Result<Array> {
    Array::collect(a.shape(), a.values::<T>()?.iter().zip(&*b.values::<T>()?).map(|(&a, &b)| f(a, b)))
}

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

#[inline]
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
