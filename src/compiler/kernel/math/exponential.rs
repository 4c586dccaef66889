//! Exponentials and powers.

use std::f64::consts::LOG2_E;

use super::fitted::{EXP, LN_2};
use super::logarithm::precise_log;
use super::pair::Pair;
use super::polynomial::{horner, inverse_factorial};
use super::term::Term;
use crate::compiler::kernel::Ty;

/// Beyond this, both `e^x` and `2^x` are 0 or infinite, and the exponent is still one that [`Term::scale`] takes.
const SATURATED: f64 = 1100.0;

/// An exponential as `2^exponent * (1 + head + tail)`, which is well within half an ULP of it. Rounding it therefore
/// gives the exact result wherever that is a float.
#[derive(Clone, Copy)]
pub(super) struct Exponential<'t> {
    pub exponent: Term<'t>,
    /// The exponent, as a float.
    doublings: Term<'t>,
    head: Term<'t>,
    tail: Term<'t>,
}

impl<'t> Exponential<'t> {
    /// `e^x`, for `|x|` up to [`SATURATED`].
    pub fn of(x: Pair<'t>) -> Self {
        let doublings = (x.high * LOG2_E).round_ties_even();
        // The first step cancels enough bits to be exact.
        Self::reduced(doublings, doublings.mul_add(-LN_2.0, x.high), doublings.mul_add(-LN_2.1, x.low))
    }

    /// `2^doublings * e^(r + correction)`, for `|r|` up to `ln(2) / 2` and a correction whose square is negligible.
    fn reduced(doublings: Term<'t>, r: Term<'t>, correction: Term<'t>) -> Self {
        let curve = r * r * horner(r, (2..=13).map(inverse_factorial));
        let tail = correction.mul_add(r + curve, correction) + curve;
        Exponential { exponent: doublings.convert(Ty::I64), doublings, head: r, tail }
    }

    pub fn mantissa(self) -> Pair<'t> {
        let leading = Pair::ordered_sum(1.0, self.head);
        Pair::ordered_sum(leading.high, leading.low + self.tail)
    }

    pub fn rounded(self) -> Term<'t> {
        let mantissa = self.mantissa().high;
        mantissa.scaled_as(self.doublings, mantissa.scale(self.exponent))
    }

    /// The mantissa of the exponential less 1, with the same exponent, which is at least -1023.
    pub fn mantissa_less_one(self) -> Pair<'t> {
        let one = (-self.exponent).max(-1022).power_of_two();
        Pair::sum(1.0 - one, self.head) + self.tail
    }
}

fn saturate(x: Term) -> Term {
    x.at_least(-SATURATED).at_most(SATURATED)
}

/// It is within 1 ULP. No exact result but 1 is a float, so it does without the pairs of [`Exponential`].
pub(super) fn exp(x: Term) -> Term {
    let x = saturate(x);
    let doublings = (x * LOG2_E).round_ties_even();
    let r = doublings.mul_add(-LN_2.1, doublings.mul_add(-LN_2.0, x));
    let mantissa = EXP.at(r).mul_add(r, 1.0).mul_add(r, 1.0);
    mantissa.scaled_as(doublings, mantissa.scale(doublings.convert(Ty::I64)))
}

pub(super) fn exp2(x: Term) -> Term {
    let x = saturate(x);
    let doublings = x.round_ties_even();
    let r = LN_2.beside(x) * (x - doublings);
    Exponential::reduced(doublings, r.high, r.low).rounded()
}

pub(super) fn expm1(x: Term) -> Term {
    // Below -40 the result rounds to -1.
    let power = Exponential::of(x.at_least(-40.0).at_most(SATURATED).into());
    power.mantissa_less_one().high.scale(power.exponent).except(x.eq(0.0), x)
}

/// `e^(y * ln |x|)`, with the signs and special cases of C99's annex F.
pub(super) fn pow<'t>(x: Term<'t>, y: Term<'t>) -> Term<'t> {
    let size = x.abs();
    let Pair { high, low } = precise_log(size);
    let high = high.except(!size.lt(f64::INFINITY), size).except(size.eq(0.0), f64::NEG_INFINITY);
    let Pair { high, low } = Pair { high, low } * y;
    let log = Pair { high: saturate(high), low: low.except(high.abs().gt(SATURATED), 0.0) };
    with_cases_of_pow(x, y, Exponential::of(log).rounded())
}

/// `x^y`, from the `magnitude` that is `e^(y * ln |x|)`.
pub(super) fn with_cases_of_pow<'t>(x: Term<'t>, y: Term<'t>, magnitude: Term<'t>) -> Term<'t> {
    let is_odd = y.is_whole() & !(y * 0.5).is_whole();
    let is_complex = x.lt(0.0) & !x.is_infinite() & !y.is_whole();
    let is_one = y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & y.is_infinite());
    magnitude.except(is_odd, magnitude.times_sign_of(x)).except(is_complex, f64::NAN).except(is_one, 1.0)
}
