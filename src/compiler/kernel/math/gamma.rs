//! The logarithm of the gamma function, and its first two derivatives.
//!
//! Each has an asymptotic series for large arguments, a recurrence for the other positive ones, and a reflection
//! formula for the negative ones. Their terms cancel, so they are summed as pairs.

use super::fitted::{HALF_PI, LGAMMA, LGAMMA_SLOPE, STIRLING};
use super::float::two_to;
use super::logarithm::{log_of_pair, precise_log};
use super::pair::Pair;
use super::polynomial::horner;
use super::term::Term;
use super::trigonometric::Angle;

/// Where the asymptotic series take over.
const ASYMPTOTIC: f64 = 10.0;

/// Nearer to 0 than this, a derivative rounds to the term of its pole.
const TINY: f64 = two_to(-60);

/// The Bernoulli numbers `B(2)`, `B(4)` and so on.
const BERNOULLI: [f64; 10] = [
    1.0 / 6.0,
    -1.0 / 30.0,
    1.0 / 42.0,
    -1.0 / 30.0,
    5.0 / 66.0,
    -691.0 / 2730.0,
    7.0 / 6.0,
    -3617.0 / 510.0,
    43867.0 / 798.0,
    -174611.0 / 330.0,
];

/// The sum of `B(n) / divisor(n) * inverse^(n - 2)` over even `n` from 2 on.
fn bernoulli_series(inverse: Term, divisor: fn(f64) -> f64) -> Term {
    let coefficients = BERNOULLI.iter().enumerate().map(|(index, number)| number / divisor(2.0 * (index + 1) as f64));
    horner(inverse * inverse, coefficients)
}

fn pi(beside: Term) -> Pair {
    HALF_PI.beside(beside).scaled_by(2.0)
}

fn is_pole(x: Term) -> Term {
    x.le(0.0) & x.is_whole()
}

pub(super) fn lgamma(x: Term) -> Term {
    let reflects = x.lt(-0.5);
    let argument = x.except(reflects, -x);
    let direct = Pair::branch(argument.lt(ASYMPTOTIC), || lgamma_by_recurrence(argument), || stirling(argument));
    let [lgamma] = reflects.branch(
        || {
            // `gamma(x) * gamma(-x) = -pi / (x * sin(pi * x))`.
            let product = Angle::of_half_turns(x).sin() * x / pi(x);
            [-(log_of_pair(product.except(product.high.lt(0.0), -product)) + direct).high]
        },
        || [direct.high],
    );
    // An overflow makes NaN of a pair.
    lgamma.except(is_pole(x) | lgamma.is_nan(), f64::INFINITY).except(x.is_nan(), x)
}

/// From -1/2 on. It steps to `2 + t` with `|t| <= 1/2`, where the fit has `t` as a factor, so the zeros at 1 and 2 are
/// exact.
fn lgamma_by_recurrence(x: Term) -> Pair {
    let [nearest, high, low] = Term::iterate(
        [x, x.constant(1.0), x.constant(0.0)],
        ASYMPTOTIC as usize - 2,
        |[x, ..]| x.gt(2.5),
        |[x, high, low]| {
            let Pair { high, low } = Pair { high, low } * (x - 1.0);
            [x - 1.0, high, low]
        },
    );
    let (one_below, two_below) = (x.lt(1.5), x.le(0.5));
    let factors = Pair { high, low }.except(one_below, x.into()).except(two_below, Pair::sum(x, 1.0) * x.abs());
    let log = log_of_pair(factors);

    let t = (nearest - 2.0).except(one_below, x - 1.0).except(two_below, x);
    (LGAMMA_SLOPE.beside(x) + Pair::product(t, LGAMMA.at(t))) * t + log.except(one_below, -log)
}

/// `(x - 1/2) * (ln(x) - 1)` and smaller terms, so that no step overflows before the result does.
fn stirling(x: Term) -> Pair {
    let inverse = 1.0 / x;
    let series = inverse * bernoulli_series(inverse, |n| n * (n - 1.0));
    Pair::sum(x, -0.5) * (precise_log(x) + -1.0) + (STIRLING.beside(x) + series)
}

/// Steps from `x`, or from `1 - x` if `x` is negative, to where the asymptotic series hold. It gives the point that it
/// reaches, and the sum of `term` at those that it leaves.
fn climb<'t>(x: Term<'t>, term: impl Fn(Pair<'t>) -> Pair<'t>) -> (Pair<'t>, Pair<'t>) {
    let (start, zero) = (Pair::from(x).except(x.lt(0.0), Pair::sum(-x, 1.0)), x.constant(0.0));
    let unpack = |parts: [Term<'t>; 4]| [0, 2].map(|first| Pair { high: parts[first], low: parts[first + 1] });
    let [point, sum] = unpack(Term::iterate(
        [start.high, start.low, zero, zero],
        ASYMPTOTIC as usize,
        |[point, ..]| point.lt(ASYMPTOTIC),
        |parts| {
            let [point, sum] = unpack(parts);
            let (point, sum) = (point + 1.0, sum + term(point));
            [point.high, point.low, sum.high, sum.low]
        },
    ));
    (point, sum)
}

pub(super) fn digamma(x: Term) -> Term {
    let (point, passed) = climb(x, Pair::reciprocal);
    let inverse = point.reciprocal();
    let series = (inverse * inverse).rounded() * bernoulli_series(inverse.high, |n| n);
    let direct = log_of_pair(point) - (inverse.scaled_by(0.5) + series) - passed;
    let [digamma] = x.lt(0.0).branch(
        || {
            let angle = Angle::of_half_turns(x);
            [(direct - pi(x) * angle.cos() / angle.sin()).high]
        },
        || [direct.high],
    );
    digamma.except(x.is_infinite(), x).except(is_pole(x), f64::NAN).except(x.abs().lt(TINY), -1.0 / x)
}

pub(super) fn trigamma(x: Term) -> Term {
    let (point, passed) = climb(x, |point| (point * point).reciprocal());
    let inverse = point.reciprocal();
    let series = inverse.high.mul_add(bernoulli_series(inverse.high, |_| 1.0), 0.5);
    let direct = inverse + inverse * inverse * series + passed;
    let [trigamma] = x.lt(0.0).branch(
        || {
            let cosecant = pi(x) / Angle::of_half_turns(x).sin();
            [(cosecant * cosecant - direct).high]
        },
        || [direct.high],
    );
    let trigamma = trigamma.except(x.abs().lt(TINY), 1.0 / x / x).except(is_pole(x), f64::INFINITY);
    trigamma.except(x.eq(f64::INFINITY), 0.0).except(x.eq(f64::NEG_INFINITY), f64::NAN)
}
