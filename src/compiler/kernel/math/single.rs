//! The library's functions of `f32`, for a CPU. Each is within 4 ULP, with or without fused multiply-add.
//!
//! Those whose terms cancel, or whose exact results users count on, are worked in plain `f64` with short series.
//! Polynomials in `f32` are weighted minimax fits, as in `approximate.rs`, and start with their constant.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E, PI, TAU};

use super::exponential::with_cases_of_pow;
use super::fitted::{SINGLE_ERFINV_0, SINGLE_ERFINV_1};
use super::float::{FRACTION_BITS, FRACTION_MASK, WHOLE_ROUNDER, two_to};
use super::polynomial::{Fit, horner, inverse_factorial};
use super::term::Term;
use super::trigonometric::{acos_by, asin_by};
use crate::compiler::kernel::Ty;
use crate::program::MathFn;

/// `(sin(r) / r - 1) / r^2` in `r^2`, for `|r| <= pi / 4`.
const SIN: [f64; 3] = [-0.16666655, 0.008332188, -0.000195181];
/// `cos(r)` in `r^2`, for `|r| <= pi / 4`.
const COS: [f64; 5] = [1.0, -0.5, 0.041666646, -0.0013887311, 2.4432553e-5];
/// `(tan(r) / r - 1) / r^2` in `r^2`, for `|r| <= pi / 4`.
const TAN: [f64; 6] = [0.33333156, 0.13338834, 0.053408384, 0.024440618, 0.0031028492, 0.009395664];
/// `(atan(t) / t - 1) / t^2` in `t^2`, for `|t| <= 1`.
const ATAN: [f64; 8] =
    [-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598];
/// `(asin(s) / s - 1) / s^2` in `s^2`, for `|s| <= 1/2`.
const ASIN: Fit = Fit { center: 0.0, coefficients: &[0.16666754, 0.07495252, 0.04547604, 0.024152093, 0.042211797] };
/// `erfc(x) * e^(x^2) / u` in `u = 1 / (x + 3)`, for `0 <= x <= 10.2`. It interpolates at Chebyshev's points, in `f64`.
const ERFC: [f64; 10] = [
    0.5640930310485911,
    1.6989847310375084,
    4.608675995928387,
    15.83714192870852,
    -2.8182597173625243,
    307.21880024126017,
    -1011.7650006764109,
    3620.179780488213,
    -5884.521174494885,
    3364.1820854418766,
];

/// The leading 29 bits of `pi / 2`, and the rest.
const HALF_PI: [f64; 2] = [421657428.0 * two_to(-28), 9.920935796805404e-10];

/// `x + x^3 * series(x^2)`.
fn odd_series<'t>(x: Term<'t>, square: Term<'t>, series: &[f64]) -> Term<'t> {
    (x * square).mul_add(horner(square, series.iter().copied()), x)
}

/// `|x|` as so many right angles, and a rest of at most `pi / 4`.
fn right_angles(x: Term) -> (Term, Term) {
    // Below this, the product of the count and the leading bits is exact.
    x.machine.defer(x.abs().gt(two_to(24)).slot);
    let size = x.abs().convert(Ty::F64);
    let rounded = size.mul_add(FRAC_2_PI, WHOLE_ROUNDER);
    let count = rounded - WHOLE_ROUNDER;
    let rest = count.mul_add(-HALF_PI[1], count.mul_add(-HALF_PI[0], size));
    (rounded.bitcast(Ty::I64).convert(Ty::I32), rest.convert(Ty::F32))
}

fn sine_of<'t>(quadrant: Term<'t>, rest: Term<'t>) -> Term<'t> {
    let square = rest * rest;
    let unsigned = horner(square, COS.into_iter()).except((quadrant & 1).eq(0), odd_series(rest, square, &SIN));
    unsigned.times_sign_of((quadrant << 30).bitcast(Ty::F32))
}

pub(super) fn sin(x: Term) -> Term {
    let (quadrant, rest) = right_angles(x);
    sine_of(quadrant, rest).times_sign_of(x)
}

pub(super) fn cos(x: Term) -> Term {
    let (quadrant, rest) = right_angles(x);
    sine_of(quadrant + 1, rest)
}

pub(super) fn tan(x: Term) -> Term {
    let (quadrant, rest) = right_angles(x);
    let tangent = odd_series(rest, rest * rest, &TAN);
    (-1.0 / tangent).except((quadrant & 1).eq(0), tangent).times_sign_of(x)
}

pub(super) fn atan2<'t>(y: Term<'t>, x: Term<'t>) -> Term<'t> {
    let (height, width) = (y.abs(), x.abs());
    let is_upright = height.gt(width);
    let (rise, run) = (height.except(is_upright, width), width.except(is_upright, height));
    // Two zeros have the slope 0, and two infinities 1.
    let slope = (rise / run).except(rise.eq(run), x.constant(1.0).except(run.eq(0.0), 0.0));
    let from_axis = odd_series(slope, slope * slope, &ATAN);
    let acute = from_axis.except(is_upright, FRAC_PI_2 - from_axis);
    acute.except(x.bitcast(Ty::I32).lt(0), PI - acute).times_sign_of(y)
}

pub(super) fn atan(x: Term) -> Term {
    let is_upright = x.abs().gt(1.0);
    let slope = x.abs().except(is_upright, 1.0 / x.abs());
    let from_axis = odd_series(slope, slope * slope, &ATAN);
    from_axis.except(is_upright, FRAC_PI_2 - from_axis).times_sign_of(x)
}

pub(super) fn asin(x: Term) -> Term {
    asin_by(x, &ASIN)
}

pub(super) fn acos(x: Term) -> Term {
    acos_by(x, &ASIN)
}

/// `e^|x| / 2`.
fn half_exp(x: Term) -> Term {
    // Here the power overflows, and its half may not.
    x.machine.defer((x.abs().gt(88.0) & x.abs().lt(90.0)).slot);
    0.5 * x.abs().call(MathFn::Exp, &[])
}

pub(super) fn sinh(x: Term) -> Term {
    let (half, near) = (half_exp(x), odd_series(x.abs(), x * x, &[3, 5, 7, 9].map(inverse_factorial)));
    (half - 0.25 / half).except(x.abs().lt(1.0), near).times_sign_of(x)
}

pub(super) fn cosh(x: Term) -> Term {
    let half = half_exp(x);
    half + 0.25 / half
}

/// `ln(x + sqrt(x^2 ± 1))`, given the `excess` of that sum over 1, which may overflow for a large `x`.
fn area<'t>(x: Term<'t>, excess: Term<'t>) -> Term<'t> {
    let is_large = x.ge(two_to(13));
    let log = excess.except(is_large, x - 1.0).call(MathFn::Log1p, &[]);
    log.except(is_large, log + LN_2)
}

pub(super) fn asinh(x: Term) -> Term {
    let size = x.abs();
    area(size, size.mul_add(size / (1.0 + size.mul_add(size, 1.0).sqrt()), size)).times_sign_of(x)
}

pub(super) fn acosh(x: Term) -> Term {
    let above = x - 1.0;
    area(x, above + above.mul_add(above, above + above).sqrt()).except(x.lt(1.0), f64::NAN)
}

pub(super) fn hypot<'t>(x: Term<'t>, y: Term<'t>) -> Term<'t> {
    let [a, b] = [x, y].map(|side| side.convert(Ty::F64));
    a.mul_add(a, b * b).sqrt().convert(Ty::F32).except(x.is_infinite() | y.is_infinite(), f64::INFINITY)
}

/// `e^x` for an `f64`, from a series of so many `terms`. It saturates far outside the range of `f32`.
fn wide_exp(x: Term, terms: i32) -> Term {
    let x = x.at_least(-200.0).at_most(200.0);
    let rounded = x.mul_add(LOG2_E, WHOLE_ROUNDER + 1023.0);
    let rest = (rounded - (WHOLE_ROUNDER + 1023.0)).mul_add(-LN_2, x);
    horner(rest, (0..terms).map(inverse_factorial)) * (rounded.bitcast(Ty::I64) << FRACTION_BITS).bitcast(Ty::F64)
}

/// `ln((1 + u) / (1 - u))`, from a series of so many `terms`.
fn double_atanh(u: Term, terms: i32) -> Term {
    u * horner(u * u, (0..terms).map(|n| 2.0 / f64::from(2 * n + 1)))
}

/// The logarithm of a positive, normal `f64`. Each of the `terms` gives five bits.
fn wide_log(x: Term, terms: i32) -> Term {
    let least = FRAC_1_SQRT_2.to_bits().cast_signed();
    let lifted = x.bitcast(Ty::I64) + (1f64.to_bits().cast_signed() - least);
    let mantissa = ((lifted & FRACTION_MASK) + least).bitcast(Ty::F64);
    let exponent = (lifted >> FRACTION_BITS).convert(Ty::F64) - 1023.0;
    exponent.mul_add(LN_2, double_atanh((mantissa - 1.0) / (mantissa + 1.0), terms))
}

pub(super) fn pow<'t>(x: Term<'t>, y: Term<'t>) -> Term<'t> {
    let size = x.abs().convert(Ty::F64);
    let log = wide_log(size, 7).except(!size.lt(f64::INFINITY), size).except(size.eq(0.0), f64::NEG_INFINITY);
    with_cases_of_pow(x, y, wide_exp(log * y.convert(Ty::F64), 9).convert(Ty::F32))
}

pub(super) fn logaddexp<'t>(a: Term<'t>, b: Term<'t>) -> Term<'t> {
    // Equal infinities have no difference.
    let gap = (a.convert(Ty::F64) - b.convert(Ty::F64)).abs().except(a.eq(b), 0.0);
    let ratio = wide_exp(-gap, 11);
    let excess = double_atanh(ratio / (2.0 + ratio), 12);
    let sum = (a.max(b).convert(Ty::F64) + excess).convert(Ty::F32);
    a.machine.defer(sum.abs().lt((excess * two_to(-14)).convert(Ty::F32)).slot);
    sum
}

pub(super) fn erfc(x: Term) -> Term {
    // From here on the tail rounds to 0.
    let size = x.abs().at_most(10.2).convert(Ty::F64);
    let u = 1.0 / (size + 3.0);
    let tail = (wide_exp(-size * size, 9) * u * horner(u, ERFC.into_iter())).convert(Ty::F32);
    tail.except(x.lt(0.0), 2.0 - tail)
}

pub(super) fn erfinv(y: Term) -> Term {
    let w = -((1.0 - y) * (1.0 + y)).call(MathFn::Log, &[]);
    let ratio = SINGLE_ERFINV_1.at(w.abs().sqrt()).except(w.lt(5.0625), SINGLE_ERFINV_0.at(w));
    y * ratio.except(y.abs().eq(1.0), f64::INFINITY)
}

/// Stirling's series, eight steps further on. A negative number is reflected.
pub(super) fn lgamma(x: Term) -> Term {
    const STIRLING: [f64; 5] = [1.0 / 12.0, -1.0 / 360.0, 1.0 / 1260.0, -1.0 / 1680.0, 1.0 / 1188.0];
    let size = x.abs().convert(Ty::F64);
    // `size * (size + 1) * .. * (size + 7)`, by pairs of factors that have the same sum.
    let outer = size * (size + 7.0);
    let steps = outer * (outer + 6.0) * ((outer + 10.0) * (outer + 12.0));
    let (point, inverse) = (size + 8.0, 1.0 / (size + 8.0));
    let series = inverse.mul_add(horner(inverse * inverse, STIRLING.into_iter()), 0.5 * libm::log(TAU));
    let further = (point - 0.5).mul_add(wide_log(point, 9), series - point);

    // `gamma(x) * gamma(-x) = -pi / (x * sin(pi * x))`.
    let angle = (x - x.round_ties_even()).abs().convert(Ty::F64) * PI;
    let sine = angle * horner(-angle * angle, (0..9).map(|n| inverse_factorial(2 * n + 1)));
    let reflects = x.convert(Ty::F64).lt(0.0);
    let log = wide_log(steps / size.constant(1.0).except(reflects, size * sine * (1.0 / PI)), 9);
    let lgamma = (further - log).except(reflects, log - further).convert(Ty::F32);

    let (is_zero, is_infinite) = (x.eq(1.0) | x.eq(2.0), x.le(0.0) & x.is_whole() | x.gt(two_to(122)));
    x.machine.defer((lgamma.abs().lt(two_to(-14)) & !is_zero & !is_infinite).slot);
    lgamma.except(is_zero, 0.0).except(is_infinite, f64::INFINITY)
}
