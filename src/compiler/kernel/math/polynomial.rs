//! Polynomials: truncated power series, and fits where a series would converge too slowly.

use super::term::Term;

/// A polynomial in `x - center`, lowest power first.
pub(super) struct Fit {
    pub center: f64,
    pub coefficients: &'static [f64],
}

impl Fit {
    pub fn at<'t>(&self, x: Term<'t>) -> Term<'t> {
        horner(if self.center == 0.0 { x } else { x - self.center }, self.coefficients.iter().copied())
    }
}

/// The polynomial with these `coefficients`, lowest power first.
pub(super) fn horner(x: Term, coefficients: impl DoubleEndedIterator<Item = f64>) -> Term {
    let coefficients = coefficients.rev().map(|coefficient| x.constant(coefficient));
    coefficients.reduce(|sum, coefficient| sum.mul_add(x, coefficient)).expect("a polynomial has a coefficient")
}

/// `1 / n!`, correctly rounded up to 22, whose factorial is the last that an f64 holds.
pub(super) fn inverse_factorial(n: i32) -> f64 {
    1.0 / (1..=n).map(f64::from).product::<f64>()
}
