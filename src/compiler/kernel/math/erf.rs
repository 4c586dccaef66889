//! The error function, its complement and its inverse.

use super::exponential::Exponential;
use super::fitted::{ERF, ERFC, ERFINV_0, ERFINV_1, ERFINV_2, SQRT_PI};
use super::pair::Pair;
use super::term::Term;
use crate::base::LibraryFn;
use crate::program::MathFn;

/// `erf(x) - offset`, for `|x|` up to 1. Where the two are close, the leading terms cancel exactly.
fn erf_less<'t>(x: Term<'t>, offset: Term<'t>) -> Term<'t> {
    x.mul_add(ERF.at(x * x), x - offset)
}

fn call_erfc(x: Term) -> Term {
    x.call(MathFn::Library(LibraryFn::Erfc), &[])
}

pub(super) fn erf(x: Term) -> Term {
    let size = x.abs();
    let [erf] = size.lt(1.0).branch(|| [erf_less(size, x.constant(0.0))], || [1.0 - call_erfc(size)]);
    erf.times_sign_of(x)
}

pub(super) fn erfc(x: Term) -> Term {
    let [erfc] = x.abs().lt(0.5).branch(
        || [-erf_less(x, x.constant(1.0))],
        || {
            // From 28 on the tail rounds to 0.
            let tail = upper_tail(x.abs().at_most(28.0));
            [tail.except(x.lt(0.0), 2.0 - tail)]
        },
    );
    erfc
}

/// `erfc(x)` from 1/2 on, as `e^(-x^2) / (sqrt(pi) * x + h)`. Only `h` is fitted, and it is the lesser term.
fn upper_tail(x: Term) -> Term {
    let u = 1.0 / (x + 3.0);
    let divisor = SQRT_PI.beside(x) * x + Pair::product(u, ERFC.at(u));
    let gaussian = Exponential::of(Pair::product(x, -x));
    (gaussian.mantissa() / divisor).rounded().scale(gaussian.exponent)
}

/// Fits in `w = -ln(1 - y^2)`, and further out in its root.
pub(super) fn erfinv(y: Term) -> Term {
    let w = -(-y).mul_add(y, 1.0).call(MathFn::Log, &[]);
    let far = || {
        let root = w.sqrt();
        root.lt(4.0).branch(|| [ERFINV_1.at(root)], || [ERFINV_2.at(root)])
    };
    let [ratio] = w.lt(6.25).branch(|| [ERFINV_0.at(w)], far);
    y * ratio.except(y.abs().eq(1.0), f64::INFINITY)
}
