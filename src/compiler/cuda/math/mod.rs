//! The math library of the GPU: each [`MathFn`] in the thread IR, with the special cases of the CPU's.
//!
//! A function reduces its argument exactly or in double-double arithmetic, sums a polynomial, and rounds as late as it
//! can. The error is below 2 ULP, subnormals included. Only where terms cancel is it small next to those terms and not
//! next to the result: near the zeros of `logaddexp` and `digamma`, and those of `lgamma` below 0.

mod arithmetic;
mod erf;
mod exponential;
mod fitted;
mod float;
mod gamma;
mod hyperbolic;
mod logarithm;
mod pair;
mod polynomial;
mod term;
mod trigonometric;

use term::{Term, function};

use super::thread::{Function, Ty};
use crate::base::LibraryFn;
use crate::program::MathFn;

pub(super) fn define(name: MathFn) -> Function {
    match name {
        MathFn::Exp => unary(exponential::exp),
        MathFn::Expm1 => unary(exponential::expm1),
        MathFn::Log => unary(logarithm::log),
        MathFn::Log1p => unary(logarithm::log1p),
        MathFn::Tanh => unary(hyperbolic::tanh),
        MathFn::Erf => unary(erf::erf),
        MathFn::Pow => binary(Ty::F64, exponential::pow),
        MathFn::Fmod => binary(Ty::F64, arithmetic::fmod),
        MathFn::Atan2 => binary(Ty::F64, trigonometric::atan2),
        MathFn::Hypot => binary(Ty::F64, arithmetic::hypot),
        MathFn::LogAddExp => binary(Ty::F64, logarithm::logaddexp),
        MathFn::Powi => binary(Ty::I64, arithmetic::powi),
        MathFn::Library(name) => unary(match name {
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

fn unary(body: fn(Term) -> Term) -> Function {
    function(Ty::F64, |[x]| body(x))
}

fn binary(ty: Ty, body: for<'t> fn(Term<'t>, Term<'t>) -> Term<'t>) -> Function {
    function(ty, |[x, y]| body(x, y))
}
