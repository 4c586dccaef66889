//! Double-double arithmetic. It holds for finite numbers only: an infinity makes NaN of the low part.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::term::{IntoValue, Term};

/// The unevaluated sum of two floats, of which `low` is at most a few ULP of `high`.
#[derive(Clone, Copy)]
pub(super) struct Pair<'t> {
    pub high: Term<'t>,
    pub low: Term<'t>,
}

/// A number as the nearest float, and the float nearest to the rest.
#[derive(Clone, Copy)]
pub(super) struct Constant(pub f64, pub f64);

impl Constant {
    pub const fn ratio(numerator: f64, denominator: f64) -> Constant {
        let high = numerator / denominator;
        Constant(high, high.mul_add(-denominator, numerator) / denominator)
    }

    /// As a pair in the machine of `other`.
    pub fn beside(self, other: Term) -> Pair {
        Pair { high: other.constant(self.0), low: other.constant(self.1) }
    }
}

impl<'t> Pair<'t> {
    /// The exact sum: Knuth's TwoSum.
    pub fn sum(a: Term<'t>, b: impl IntoValue) -> Self {
        let (high, b) = (a + b, a.constant(b));
        let from_b = high - a;
        Pair { high, low: (a - (high - from_b)) + (b - from_b) }
    }

    /// The exact sum, if `greater` is 0 or has at least the exponent of `lesser`: Dekker's Fast2Sum.
    pub fn ordered_sum(greater: impl IntoValue, lesser: Term<'t>) -> Self {
        let high = lesser + greater;
        Pair { high, low: lesser - (high - greater) }
    }

    /// The exact product.
    pub fn product(a: Term<'t>, b: impl IntoValue) -> Self {
        let high = a * b;
        Pair { high, low: a.mul_add(b, -high) }
    }

    pub fn rounded(self) -> Term<'t> {
        self.high + self.low
    }

    pub fn reciprocal(self) -> Self {
        let high = 1.0 / self.high;
        let residual = (-high).mul_add(self.low, (-high).mul_add(self.high, 1.0));
        Pair { high, low: residual * high }
    }

    /// The product with a power of two or its negative, which is exact.
    pub fn scaled_by(self, factor: impl IntoValue) -> Self {
        Pair { high: self.high * factor, low: self.low * factor }
    }

    /// This, but `other` where `holds`.
    pub fn except(self, holds: Term<'t>, other: Self) -> Self {
        Pair { high: self.high.except(holds, other.high), low: self.low.except(holds, other.low) }
    }

    /// [`Term::branch`], for one pair.
    pub fn branch(holds: Term<'t>, then: impl Fn() -> Self, otherwise: impl Fn() -> Self) -> Self {
        let parts = |pair: Self| [pair.high, pair.low];
        let [high, low] = holds.branch(|| parts(then()), || parts(otherwise()));
        Pair { high, low }
    }
}

impl<'t> From<Term<'t>> for Pair<'t> {
    fn from(high: Term<'t>) -> Self {
        Pair { high, low: high.constant(0.0) }
    }
}

impl Neg for Pair<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        Pair { high: -self.high, low: -self.low }
    }
}

/// The `high` of a sum is that sum rounded.
impl Add for Pair<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let Pair { high, low } = Pair::sum(self.high, other.high);
        Pair::ordered_sum(high, low + (self.low + other.low))
    }
}

impl<Float: IntoValue> Add<Float> for Pair<'_> {
    type Output = Self;

    fn add(self, other: Float) -> Self {
        let Pair { high, low } = Pair::sum(self.high, other);
        Pair::ordered_sum(high, low + self.low)
    }
}

impl Sub for Pair<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

impl Mul for Pair<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let Pair { high, low } = self * other.high;
        Pair { high, low: self.high.mul_add(other.low, low) }
    }
}

impl<Float: IntoValue> Mul<Float> for Pair<'_> {
    type Output = Self;

    fn mul(self, other: Float) -> Self {
        let Pair { high, low } = Pair::product(self.high, other);
        Pair { high, low: self.low.mul_add(other, low) }
    }
}

/// One reciprocal gives both the quotient and its correction.
impl Div for Pair<'_> {
    type Output = Self;

    fn div(self, divisor: Self) -> Self {
        let inverse = 1.0 / divisor.high;
        let high = self.high * inverse;
        let residual = (-high).mul_add(divisor.high, self.high) + (-high).mul_add(divisor.low, self.low);
        Pair { high, low: residual * inverse }
    }
}
