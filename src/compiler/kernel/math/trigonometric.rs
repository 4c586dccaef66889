//! Circular functions and their inverses.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use super::arithmetic::unit_exponent;
use super::fitted::{ASIN, ATAN, HALF_PI, HALF_PI_REST, TWO_OVER_PI_BITS};
use super::float::{FRACTION_BITS, FRACTION_MASK, two_to};
use super::pair::Pair;
use super::polynomial::{Fit, horner, inverse_factorial};
use super::term::Term;
use crate::compiler::kernel::Ty;
use crate::program::MathFn;

/// An angle as so many right angles, of which only the last two bits count, and a rest of at most about `pi / 4`.
#[derive(Clone, Copy)]
pub(super) struct Angle<'t> {
    quadrant: Term<'t>,
    rest: Pair<'t>,
}

impl<'t> Angle<'t> {
    /// `pi * x`.
    pub fn of_half_turns(x: Term<'t>) -> Self {
        let x = (0.5 * x).round_ties_even().mul_add(-2.0, x);
        let quadrant = (2.0 * x).round_ties_even();
        Angle { quadrant: quadrant.convert(Ty::I64), rest: HALF_PI.beside(x) * x.mul_add(2.0, -quadrant) }
    }

    /// `|x|`. No float but 0 is nearer than `2^-61` to a multiple of `pi / 2`, so the rest must be right to `2^-120`.
    fn of_radians(x: Term<'t>) -> Self {
        let size = x.abs();
        let parts = |angle: Self| [angle.quadrant.bitcast(Ty::F64), angle.rest.high, angle.rest.low];
        let is_huge = size.ge(two_to(36)) & !size.is_infinite();
        let [quadrant, high, low] = is_huge.rarely(|| parts(Self::payne_hanek(size)), || parts(Self::cody_waite(size)));
        Angle { quadrant: quadrant.bitcast(Ty::I64), rest: Pair { high, low } }
    }

    /// Subtracts a multiple of `pi / 2`, which is held in three floats.
    fn cody_waite(size: Term<'t>) -> Self {
        let quadrant = (size * FRAC_2_PI).round_ties_even();
        // The first step cancels enough bits to be exact.
        let first = quadrant.mul_add(-HALF_PI.0, size);
        let Pair { high, low } = Pair::product(quadrant, -HALF_PI.1);
        let rest = Pair { high, low: quadrant.mul_add(-HALF_PI_REST, low) } + first;
        Angle { quadrant: quadrant.convert(Ty::I64), rest }
    }

    /// Multiplies by `2 / pi` in fixed point, modulo 4. That takes a window of 192 of its bits: those before it add
    /// whole turns, and those after it less than `2^-137`.
    fn payne_hanek(size: Term<'t>) -> Self {
        let mantissa = (size.bitcast(Ty::I64) & FRACTION_MASK) | (1 << FRACTION_BITS);
        // Bit `i` of the table weighs `2^(63 - i)`. The window starts at the one that makes 2 of the mantissa's last.
        let start = size.exponent() - FRACTION_BITS + 62;
        let word = |number: i64| ((start >> 6) + number).look_up("two_over_pi", &TWO_OVER_PI_BITS);
        let shift = (start & 63).convert(Ty::I32);
        let window = [0, 1, 2].map(|number| (word(number) << shift) | (word(number + 1) >> (-shift + 64)));

        // The leading 128 bits of the product, of which two are before the point.
        let carried = mantissa.mul_high(window[2]);
        let low = mantissa * window[1] + carried;
        let high = mantissa * window[0] + mantissa.mul_high(window[1]);
        let high = high.except(low.below(carried), high + 1);

        let quadrant = (high + (1 << 61)) >> 62;
        let high = high - (quadrant << 62);
        // Pieces of 32 bits convert exactly.
        let piece = |bits: Term<'t>, weight: i64| bits.convert(Ty::F64) * two_to(weight);
        let fraction = Pair::sum(piece(high.shift_right_signed(32), -30), piece(high & 0xffff_ffff, -62))
            + piece(low >> 32, -94)
            + piece(low & 0xffff_ffff, -126);
        Angle { quadrant, rest: fraction * HALF_PI.beside(size) }
    }

    pub fn sin(self) -> Pair<'t> {
        let Pair { high: r, low: correction } = self.rest;
        let square = Pair::product(r, r);
        let z = square.high;
        let parabola = Pair::ordered_sum(1.0, z * -0.5);

        let odd_terms = horner(-z, (1..=8).map(|n| -inverse_factorial(2 * n + 1)));
        let sin = Pair::ordered_sum(r, (r * z).mul_add(odd_terms, correction * parabola.high));

        let even_terms = horner(-z, (2..=8).map(|n| inverse_factorial(2 * n)));
        let corrections = (-r).mul_add(correction, square.low.mul_add(-0.5, parabola.low));
        let cos = Pair::ordered_sum(parabola.high, (z * z).mul_add(even_terms, corrections));

        let Pair { high, low } = sin.except((self.quadrant & 1).ne(0), cos);
        let sign = (self.quadrant << 62).bitcast(Ty::F64);
        Pair { high: high.times_sign_of(sign), low: low.times_sign_of(sign) }
    }

    /// It shares its polynomials with [`sin`](Angle::sin), as equal instructions do.
    pub fn cos(self) -> Pair<'t> {
        Angle { quadrant: self.quadrant + 1, ..self }.sin()
    }
}

pub(super) fn sin(x: Term) -> Term {
    Angle::of_radians(x).sin().high.times_sign_of(x)
}

pub(super) fn cos(x: Term) -> Term {
    Angle::of_radians(x).cos().high
}

pub(super) fn tan(x: Term) -> Term {
    let angle = Angle::of_radians(x);
    (angle.sin() / angle.cos()).rounded().times_sign_of(x)
}

/// The angle of the slope `rise / run`, for `0 <= rise <= run`. Two zeros have the slope 0, and two infinities 1.
fn first_octant<'t>(rise: Term<'t>, run: Term<'t>) -> Pair<'t> {
    let unit = (-unit_exponent(run)).power_of_two();
    let rise = (rise * unit).except(run.is_infinite(), 0.0).except(rise.is_infinite(), 1.0);
    let run = (run * unit).except(run.is_infinite() | run.eq(0.0), 1.0);

    // A slope above `tan(pi / 8)` is measured from the diagonal.
    let is_steep = rise.gt(run * (SQRT_2 - 1.0));
    let slope = Pair::from(rise).except(is_steep, Pair::ordered_sum(-run, rise))
        / Pair::from(run).except(is_steep, Pair::ordered_sum(run, rise));
    let square = slope.high * slope.high;
    let tail = (slope.high * square).mul_add(ATAN.at(square), slope.low.mul_add(-square, slope.low));
    HALF_PI.beside(run).scaled_by(run.constant(0.0).except(is_steep, 0.5)) + Pair { high: slope.high, low: tail }
}

pub(super) fn atan2<'t>(y: Term<'t>, x: Term<'t>) -> Term<'t> {
    let (height, width) = (y.abs(), x.abs());
    let from_axis = first_octant(height.min(width), height.max(width));
    let (is_upright, is_left) = (height.gt(width), x.is_sign_negative());
    let nearest_axis = HALF_PI.beside(x).scaled_by(x.constant(0.0).except(is_left, 2.0).except(is_upright, 1.0));
    let angle = nearest_axis + from_axis.except(is_upright ^ is_left, -from_axis);
    angle.high.times_sign_of(y).except(x.is_nan() | y.is_nan(), f64::NAN)
}

pub(super) fn atan(x: Term) -> Term {
    x.call(MathFn::Atan2, &[x.constant(1.0)])
}

/// Whether `|x|` is above 1/2. There the angle is half of `acos(|x|)`, and elsewhere it is `asin(|x|)`. It is given as a
/// sine and a lesser tail, for which `series` is `(asin(s) - s) / s^3` as a function of `s^2`.
fn small_angle<'t>(x: Term<'t>, series: &Fit) -> (Term<'t>, Term<'t>, Term<'t>) {
    let is_large = x.abs().gt(0.5);
    let square = (x * x).except(is_large, x.abs().mul_add(-0.5, 0.5));
    let sine = x.abs().except(is_large, square.sqrt());
    (is_large, sine, sine * square * series.at(square))
}

pub(super) fn asin_by<'t>(x: Term<'t>, series: &Fit) -> Term<'t> {
    let (is_large, sine, tail) = small_angle(x, series);
    (sine + tail)
        .except(is_large, sine.mul_add(-2.0, HALF_PI.0) + tail.mul_add(-2.0, rest_of_half_pi(x)))
        .times_sign_of(x)
}

pub(super) fn acos_by<'t>(x: Term<'t>, series: &Fit) -> Term<'t> {
    let (is_large, sine, tail) = small_angle(x, series);
    let angle = sine + tail;
    let from_pole = (angle + angle).except(x.lt(0.0), angle.mul_add(-2.0, 2.0 * HALF_PI.0));
    (HALF_PI.0 - angle.times_sign_of(x)).except(is_large, from_pole)
}

/// What `pi / 2` loses in the type of `x`.
fn rest_of_half_pi(x: Term) -> f64 {
    if x.slot.ty == Ty::F32 { HALF_PI.0 - f64::from(HALF_PI.0 as f32) } else { HALF_PI.1 }
}

pub(super) fn asin(x: Term) -> Term {
    asin_by(x, &ASIN)
}

pub(super) fn acos(x: Term) -> Term {
    acos_by(x, &ASIN)
}
