//! The parts of an f64: its sign, its exponent and its class.

use super::term::Term;
use crate::compiler::kernel::Ty;

pub(super) const FRACTION_BITS: i64 = 52;
pub(super) const FRACTION_MASK: i64 = (1 << FRACTION_BITS) - 1;
const BIAS: i64 = 1023;
/// Adding this rounds a number below `2^51` in size to a whole one, and leaves that in the sum's low bits.
pub(super) const WHOLE_ROUNDER: f64 = 1.5 * two_to(FRACTION_BITS);

/// 2 to a power from -1022 to 1023.
pub(super) const fn two_to(power: i64) -> f64 {
    f64::from_bits(((power + BIAS) << FRACTION_BITS) as u64)
}

impl Term<'_> {
    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    pub fn is_infinite(self) -> Self {
        self.abs().eq(f64::INFINITY)
    }

    /// Infinities are whole.
    pub fn is_whole(self) -> Self {
        self.trunc().eq(self)
    }

    pub fn is_sign_negative(self) -> Self {
        self.bitcast(Ty::I64).lt(0)
    }

    /// Negated where `other` has its sign bit set.
    pub fn times_sign_of(self, other: Self) -> Self {
        self ^ (other & -0.0)
    }

    /// Unlike `min`, it keeps NaN.
    pub fn at_most(self, bound: f64) -> Self {
        self.except(self.gt(bound), bound)
    }

    /// Unlike `max`, it keeps NaN.
    pub fn at_least(self, bound: f64) -> Self {
        self.except(self.lt(bound), bound)
    }

    /// The unbiased exponent field of a float without a sign: -1023 for subnormals, and 1024 for infinity.
    pub fn exponent(self) -> Self {
        (self.bitcast(Ty::I64) >> FRACTION_BITS) - BIAS
    }

    /// A positive finite float as `mantissa * 2^exponent`, with a mantissa in `least..2 * least`.
    pub fn mantissa_and_exponent(self, least: f64) -> (Self, Self) {
        let subnormal = self.lt(f64::MIN_POSITIVE);
        let bits = self.except(subnormal, self * two_to(FRACTION_BITS)).bitcast(Ty::I64);
        let exponent = (bits - least.to_bits().cast_signed()).shift_right_signed(FRACTION_BITS);
        let mantissa = (bits - (exponent << FRACTION_BITS)).bitcast(Ty::F64);
        (mantissa, exponent.except(subnormal, exponent - FRACTION_BITS))
    }

    /// 2 to this integer, from -1022 to 1023.
    pub fn power_of_two(self) -> Self {
        ((self + BIAS) << FRACTION_BITS).bitcast(Ty::F64)
    }

    /// `self * 2^exponent`, for an integer from -2044 to 2046. It rounds once if half the scaling is exact.
    pub fn scale(self, exponent: Self) -> Self {
        let half = exponent.shift_right_signed(1);
        self * half.power_of_two() * (exponent - half).power_of_two()
    }
}
