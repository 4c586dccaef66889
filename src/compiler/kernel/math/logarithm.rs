//! Logarithms.
//!
//! With `x = m * 2^k` for `m` between `sqrt(1/2)` and `sqrt(2)`, and `u = 2 * (m - 1) / (m + 1)`, the logarithm is
//! `k * ln(2) + 2 * atanh(u / 2)`, and the second term is `u + u^3 / 12 + u^5 / 80 + ...`.

use std::f64::consts::FRAC_1_SQRT_2;

use super::fitted::{LN_2, LOG2_E, LOG10_E};
use super::float::two_to;
use super::pair::{Constant, Pair};
use super::polynomial::horner;
use super::term::Term;
use crate::compiler::kernel::Ty;
use crate::program::MathFn;

/// `k * ln(2)` and `u`.
fn reduce(x: Term) -> (Pair, Pair) {
    let (mantissa, exponent) = x.mantissa_and_exponent(FRAC_1_SQRT_2);
    let excess = mantissa - 1.0;
    (LN_2.beside(x) * exponent.convert(Ty::F64), Pair::from(excess) / Pair::ordered_sum(1.0, excess * 0.5))
}

/// The coefficient of `u^(2n + 1)`.
fn coefficient(n: i64) -> f64 {
    two_to(-2 * n) / (2 * n + 1) as f64
}

/// The logarithm of a positive finite number, to 56 bits.
fn wide_log(x: Term) -> Pair {
    /// The leading bits of ln 2, whose product with any exponent is exact.
    const LEADING: f64 = f64::from_bits(LN_2.0.to_bits() & !0xfff);
    let (mantissa, exponent) = x.mantissa_and_exponent(FRAC_1_SQRT_2);
    let (f, k) = (mantissa - 1.0, exponent.convert(Ty::F64));
    // `u` is `f - f^2 / 2 + u * f^2 / 4`, in which its own rounding touches only the last and least term.
    let (u, half_square) = (f / f.mul_add(0.5, 1.0), Pair::product(f, 0.5 * f));
    let head = Pair::ordered_sum(f, -half_square.high);
    let curve = (u * u).mul_add(horner(u * u, (1..=10).map(coefficient)), 0.5 * half_square.high);
    let tail = k.mul_add(LN_2.0 - LEADING + LN_2.1, u.mul_add(curve, head.low - half_square.low));
    let Pair { high, low } = Pair::ordered_sum(k * LEADING, head.high);
    Pair::ordered_sum(high, low + tail)
}

/// The logarithm of a positive finite number, to 64 bits. `pow` multiplies its error by as much as 745.
pub(super) fn precise_log(x: Term) -> Pair {
    let (whole, u) = reduce(x);
    let square = u * u;
    let z = square.rounded();
    let series = Constant::ratio(1.0, 12.0).beside(x) + z * horner(z, (2..=12).map(coefficient));
    whole + (u + u * square * series)
}

/// [`precise_log`], of a pair.
pub(super) fn log_of_pair(x: Pair) -> Pair {
    precise_log(x.high) + x.low / x.high
}

/// `log` where `x` is positive and finite, and elsewhere what every logarithm is there.
fn within_domain<'t>(x: Term<'t>, log: Term<'t>) -> Term<'t> {
    log.except(!x.lt(f64::INFINITY), x).except(x.eq(0.0), f64::NEG_INFINITY).except(x.lt(0.0), f64::NAN)
}

pub(super) fn log(x: Term) -> Term {
    within_domain(x, wide_log(x).high)
}

pub(super) fn log2(x: Term) -> Term {
    within_domain(x, (wide_log(x) * LOG2_E.beside(x)).rounded())
}

pub(super) fn log10(x: Term) -> Term {
    within_domain(x, (wide_log(x) * LOG10_E.beside(x)).rounded())
}

pub(super) fn log1p(x: Term) -> Term {
    let Pair { high, low } = Pair::sum(x, 1.0);
    let log = wide_log(high);
    within_domain(high, log.high + (log.low + low / high)).except(high.eq(1.0), x)
}

pub(super) fn logaddexp<'t>(a: Term<'t>, b: Term<'t>) -> Term<'t> {
    let excess = (-(a - b).abs()).call(MathFn::Exp, &[]).call(MathFn::Log1p, &[]);
    // Equal infinities have no difference.
    a.max(b) + excess.except(a.eq(b), LN_2.0)
}
