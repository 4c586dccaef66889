//! The math library: each [`MathFn`] as a formula, with the special cases of eager mode's. A formula is written once,
//! for any [`Machine`].
//!
//! A function of `f64` reduces its argument exactly or in double-double arithmetic, sums a polynomial, and rounds as
//! late as it can. It needs fused multiply-add. The error is about 2 ULP at most, subnormals included. Only where terms cancel
//! is it small next to those terms and not next to the result: near the zeros of `logaddexp` and `digamma`, and those
//! of `lgamma` below 0.

mod arithmetic;
mod erf;
mod exponential;
mod fitted;
mod float;
mod gamma;
mod hyperbolic;
mod lane;
mod logarithm;
mod machine;
mod pair;
mod polynomial;
mod single;
mod term;
mod trigonometric;

#[cfg(feature = "cuda")]
pub(in crate::compiler) use machine::{Formula, Operation};
pub(in crate::compiler) use machine::{Machine, Slot};
use term::Term;

use crate::base::LibraryFn;
use crate::program::MathFn;

#[derive(Clone, Copy)]
enum Definition {
    Unary(fn(Term) -> Term),
    Binary(for<'t> fn(Term<'t>, Term<'t>) -> Term<'t>),
}

impl Definition {
    fn apply(self, machine: &dyn Machine, arguments: &[Slot]) -> Slot {
        let argument = |number: usize| Term { machine, slot: arguments[number] };
        match self {
            Definition::Unary(body) => body(argument(0)).slot,
            Definition::Binary(body) => body(argument(0), argument(1)).slot,
        }
    }
}

/// Writes `function` of 64-bit `arguments` into `machine`.
pub(in crate::compiler) fn write(machine: &dyn Machine, function: MathFn, arguments: &[Slot]) -> Slot {
    for_64_bits(function).apply(machine, arguments)
}

fn for_64_bits(function: MathFn) -> Definition {
    use Definition::{Binary, Unary};
    match function {
        MathFn::Exp => Unary(exponential::exp),
        MathFn::Expm1 => Unary(exponential::expm1),
        MathFn::Log => Unary(logarithm::log),
        MathFn::Log1p => Unary(logarithm::log1p),
        MathFn::Tanh => Unary(hyperbolic::tanh),
        MathFn::Erf => Unary(erf::erf),
        MathFn::Pow => Binary(exponential::pow),
        MathFn::Fmod => Binary(arithmetic::fmod),
        MathFn::Atan2 => Binary(trigonometric::atan2),
        MathFn::Hypot => Binary(arithmetic::hypot),
        MathFn::LogAddExp => Binary(logarithm::logaddexp),
        MathFn::Powi => Binary(arithmetic::powi),
        MathFn::Library(name) => Unary(match name {
            LibraryFn::Sin => trigonometric::sin,
            LibraryFn::Cos => trigonometric::cos,
            LibraryFn::Tan => trigonometric::tan,
            LibraryFn::Asin => trigonometric::asin,
            LibraryFn::Acos => trigonometric::acos,
            LibraryFn::Atan => trigonometric::atan,
            LibraryFn::Sinh => hyperbolic::sinh,
            LibraryFn::Cosh => hyperbolic::cosh,
            LibraryFn::Asinh => hyperbolic::asinh,
            LibraryFn::Acosh => hyperbolic::acosh,
            LibraryFn::Atanh => hyperbolic::atanh,
            LibraryFn::Exp2 => exponential::exp2,
            LibraryFn::Log2 => logarithm::log2,
            LibraryFn::Log10 => logarithm::log10,
            LibraryFn::Erfc => erf::erfc,
            LibraryFn::Erfinv => erf::erfinv,
            LibraryFn::Lgamma => gamma::lgamma,
            LibraryFn::Digamma => gamma::digamma,
            LibraryFn::Trigamma => gamma::trigamma,
        }),
    }
}

/// Those with no formula of their own are worked in `f64`, or are the builder's.
fn for_f32(function: MathFn) -> Option<Definition> {
    use Definition::{Binary, Unary};
    Some(match function {
        MathFn::Pow => Binary(single::pow),
        MathFn::Atan2 => Binary(single::atan2),
        MathFn::Hypot => Binary(single::hypot),
        MathFn::LogAddExp => Binary(single::logaddexp),
        MathFn::Library(LibraryFn::Sin) => Unary(single::sin),
        MathFn::Library(LibraryFn::Cos) => Unary(single::cos),
        MathFn::Library(LibraryFn::Tan) => Unary(single::tan),
        MathFn::Library(LibraryFn::Asin) => Unary(single::asin),
        MathFn::Library(LibraryFn::Acos) => Unary(single::acos),
        MathFn::Library(LibraryFn::Atan) => Unary(single::atan),
        MathFn::Library(LibraryFn::Sinh) => Unary(single::sinh),
        MathFn::Library(LibraryFn::Cosh) => Unary(single::cosh),
        MathFn::Library(LibraryFn::Asinh) => Unary(single::asinh),
        MathFn::Library(LibraryFn::Acosh) => Unary(single::acosh),
        MathFn::Library(LibraryFn::Atanh) => Unary(hyperbolic::atanh),
        MathFn::Library(LibraryFn::Erfc) => Unary(single::erfc),
        MathFn::Library(LibraryFn::Erfinv) => Unary(single::erfinv),
        MathFn::Library(LibraryFn::Lgamma) => Unary(single::lgamma),
        _ => return None,
    })
}
