//! Hyperbolic functions and their inverses.

use super::exponential::Exponential;
use super::fitted::LN_2;
use super::float::two_to;
use super::polynomial::{horner, inverse_factorial};
use super::term::Term;
use crate::program::MathFn;

/// From here on, `sqrt(x^2 + 1)` and `sqrt(x^2 - 1)` round to `x`.
const LARGE: f64 = two_to(28);

/// `e^size / 2`, which is finite a little further than `e^size` is.
fn half_exp(size: Term) -> Term {
    let power = Exponential::of(size.at_most(711.0).into());
    power.mantissa().high.scale(power.exponent - 1)
}

pub(super) fn sinh(x: Term) -> Term {
    let (size, square) = (x.abs(), x * x);
    let [sinh] = size.lt(1.0).branch(
        || [(x * square).mul_add(horner(square, (1..=9).map(|n| inverse_factorial(2 * n + 1))), x)],
        || {
            let half = half_exp(size);
            [(half - 0.25 / half).times_sign_of(x)]
        },
    );
    sinh
}

pub(super) fn cosh(x: Term) -> Term {
    let half = half_exp(x.abs());
    half + 0.25 / half
}

pub(super) fn tanh(x: Term) -> Term {
    // From 20 on the result rounds to 1.
    let power = Exponential::of((2.0 * x.abs().at_most(20.0)).into());
    let expm1 = power.mantissa_less_one().scaled_by(power.exponent.power_of_two());
    (expm1 / (expm1 + 2.0)).rounded().times_sign_of(x)
}

/// `ln(x + sqrt(x^2 ± 1))`, given the `excess` of that sum over 1, which may overflow for a large `x`.
fn area<'t>(x: Term<'t>, excess: Term<'t>) -> Term<'t> {
    let is_large = x.ge(LARGE);
    let log = excess.except(is_large, x - 1.0).call(MathFn::Log1p, &[]);
    log.except(is_large, log + LN_2.0)
}

pub(super) fn asinh(x: Term) -> Term {
    let size = x.abs();
    let excess = size.mul_add(size / (1.0 + size.mul_add(size, 1.0).sqrt()), size);
    area(size, excess).times_sign_of(x)
}

pub(super) fn acosh(x: Term) -> Term {
    area(x, (x - 1.0) + x.mul_add(x, -1.0).sqrt()).except(x.lt(1.0), f64::NAN)
}

/// Half the logarithm of `(1 + x) / (1 - x)`, which is `1 + 2 * (x + x^2 / (1 - x))`.
pub(super) fn atanh(x: Term) -> Term {
    let size = x.abs();
    let excess = 2.0 * size.mul_add(size / (1.0 - size), size);
    (0.5 * excess.call(MathFn::Log1p, &[])).times_sign_of(x).except(size.gt(1.0), f64::NAN)
}
