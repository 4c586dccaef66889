//! Elementwise primitives. Floats are worked in f64 and integers in i64, then narrowed: for `+ - * /`
//! and sqrt that gives the correctly rounded result of every narrower type.

use std::hint::select_unpredictable;

use super::convert;
use super::working::{map, widened, zip};
use crate::base::{Array, DType, Element, Result, ensure, special, with_element};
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

pub(super) fn unary(op: UnaryOp, x: &Array) -> Result<Array> {
    fn of_floats<T: Element>(op: UnaryOp, x: &Array) -> Result<Array> {
        specialized!(op: UnaryOp [Neg Abs Sqrt], |op| map(x, |x: T| convert::<f64, T>(float_unary(op(), convert(x)))))
    }
    match x.dtype() {
        // The system's function is twice as fast, and the last bit of an f64 is lost here anyway.
        DType::F32 if op == UnaryOp::Exp => map(x, |x: f32| f64::from(x).exp() as f32),
        DType::F32 => of_floats::<f32>(op, x),
        DType::F64 => of_floats::<f64>(op, x),
        DType::I64 => map(x, |x| integer_unary(op, x)),
        DType::Bool => map(x, |x: bool| !x),
        dtype => widened(&[x], dtype, &|wide| unary(op, &wide[0])),
    }
}

pub(super) fn binary(op: BinaryOp, a: &Array, b: &Array) -> Result<Array> {
    fn of_floats<T: Element>(op: BinaryOp, a: &Array, b: &Array) -> Result<Array> {
        specialized!(op: BinaryOp [Add Sub Mul Div Minimum Maximum], |op| zip(a, b, |a: T, b: T| combined(op(), a, b)))
    }
    match a.dtype() {
        DType::F32 => of_floats::<f32>(op, a, b),
        DType::F64 => of_floats::<f64>(op, a, b),
        DType::I64 => {
            let by_zero = op.divides_integers(DType::I64) && b.values::<i64>()?.contains(&0);
            ensure!(!by_zero, DivisionByZero, "integer division by zero");
            specialized!(op: BinaryOp [Add Sub Mul And Or Xor ShiftRight], |op| zip(a, b, |a, b| integer_binary(op(), a, b)))
        }
        dtype => widened(&[a, b], dtype, &|wide| binary(op, &wide[0], &wide[1])),
    }
}

/// Combines two elements at a time, for loops that have no vectors to gain from a copy for each op.
pub(super) fn combiner<T: Element>(op: BinaryOp) -> impl Fn(T, T) -> T {
    #[inline(never)]
    fn any_op<T: Element>(op: BinaryOp, a: T, b: T) -> T {
        combined(op, a, b)
    }
    move |a, b| match T::DTYPE.is_float() {
        _ if op == BinaryOp::Add => combined(BinaryOp::Add, a, b),
        true => convert(any_op::<f64>(op, convert(a), convert(b))),
        false => convert(any_op::<i64>(op, convert(a), convert(b))),
    }
}

#[inline]
fn combined<T: Element>(op: BinaryOp, a: T, b: T) -> T {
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
    match a.dtype() {
        DType::F32 => specialized!(op: CompareOp [Eq Ne Lt Le Gt Ge], |op| zip(a, b, |a: f32, b| holds(op(), a, b))),
        DType::F64 => zip(a, b, |a: f64, b| holds(op, a, b)),
        DType::I64 => zip(a, b, |a: i64, b| holds(op, a, b)),
        _ => widened(&[a, b], DType::Bool, &|wide| compare(op, &wide[0], &wide[1])),
    }
}

pub(super) fn select(condition: &Array, a: &Array, b: &Array) -> Result<Array> {
    let flags = condition.values::<bool>()?;
    with_element!(a.dtype(), T => {
        let (a, b) = (a.values::<T>()?, b.values::<T>()?);
        Array::collect(condition.shape(), flags.iter().zip(a.iter().zip(&*b)).map(|(&flag, (&a, &b))| select_unpredictable(flag, a, b)))
    })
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
fn integer_binary(op: BinaryOp, a: i64, b: i64) -> i64 {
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
