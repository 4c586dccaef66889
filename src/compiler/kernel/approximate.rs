//! f32 transcendentals, each written once for every target, and within 4 ULP with or without fused
//! multiply-add.
//!
//! Polynomials list their coefficients from the constant up. Each is a weighted minimax fit (Lawson's
//! iteration) of the function named above it, rounded to f32 one coefficient at a time.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E, LOG10_2, LOG10_E};

use super::builder::Builder;
use super::{Binary, Dialect, Inst, Native, Shift, Ty, Value};
use crate::graph::CompareOp::{Eq, Ge, Lt};

/// `(e^r - 1) / r`, for `|r| <= ln(2) / 2`.
const EXP: [f64; 6] = [1.0, 0.49999994, 0.16666521, 0.04166829, 0.008368704, 0.0013818939];
/// `(2^r - 1) / r`, for `|r| <= 1/2`.
#[allow(clippy::approx_constant)] // the fit lands near ln 2, but is not it
const EXP2: [f64; 5] = [0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269407];
/// The same, to all the bits of an `f32`.
#[allow(clippy::approx_constant)] // the fit lands near ln 2, but is not it
const PRECISE_EXP2: [f64; 6] = [0.6931472, 0.24022648, 0.0555036, 0.009618506, 0.0013390806, 0.00015326461];
/// `(ln(1 + f) - f) / f^2`, for `|f| <= 1/3`.
const LOG: [f64; 8] = [-0.49999937, 0.333332, -0.2500775, 0.20011073, -0.1641703, 0.13997135, -0.15383598, 0.14020583];
/// `(tanh(x) / x - 1) / x^2` in `x^2`, for `|x| <= 0.625`.
const TANH: [f64; 5] = [-0.3333328, 0.13331406, -0.053736515, 0.020628167, -0.005692296];
/// `erf(x) / x` in `x^2`, for `|x| <= 1`.
#[allow(clippy::approx_constant)] // the fit lands near 2 / sqrt(pi), but is not it
const ERF: [f64; 6] = [1.1283791, -0.3761224, 0.112794094, -0.026687842, 0.004888668, -0.0005508065];
/// `log2(erfc(x))`, for `1 <= x <= 4`.
const LOG2_ERFC: [f64; 6] = [-0.0038544764, -1.6121229, -0.944228, -0.12787211, 0.021320349, -0.0016597145];
/// `log2(erfc(x)) / x`, for any `x >= 0`. It leaves `erf` and `erfc` within a fifth of an `f16`'s ULP.
const ROUGH_LOG2_ERFC: [f64; 5] = [-1.6277663, -0.92070585, -0.14404806, 0.026445543, -0.0022651893];

/// Adding this rounds a small number to a whole one, and leaves that in the sum's low bits.
const ROUNDER: f64 = (3 << 22) as f64;
/// What the exponent field of 1 holds.
const BIAS: f64 = 127.0;
/// The leading bits of ln 2: few enough that their product with any exponent is exact.
const LN_2_HIGH: f64 = 355.0 / 512.0;
/// Likewise, the leading bits of log10(2).
const LOG10_2_HIGH: f64 = 1233.0 / 4096.0;

impl Builder {
    pub fn exp(&mut self, x: Value) -> Value {
        if self.dialect.is_for_halves() {
            let exponent = self.mul(x, LOG2_E);
            return self.push(Ty::F32, Inst::Native(Native::Exp2, exponent));
        }
        // The lower limit is far enough below the last subnormal that no slow underflow is taken.
        let x = self.clamp(x, -120.0, 89.0);
        let (rounded, exponent, r) = self.reduce_by_ln_2(x, 2.0 * BIAS);
        let slope = self.polynomial(r, &EXP);
        let value = self.mul_add(slope, r, 1.0);
        self.scale(value, rounded, exponent)
    }

    pub fn exp2(&mut self, x: Value) -> Value {
        let x = self.clamp(x, -170.0, 129.0);
        let rounded = self.add(x, ROUNDER + 2.0 * BIAS);
        let exponent = self.sub(rounded, ROUNDER + 2.0 * BIAS);
        let r = self.sub(x, exponent);
        let slope = self.polynomial(r, &PRECISE_EXP2);
        let value = self.mul_add(slope, r, 1.0);
        self.scale(value, rounded, exponent)
    }

    /// `value * 2^exponent`, where `rounded` is `exponent + ROUNDER + 2 * BIAS`.
    fn scale(&mut self, value: Value, rounded: Value, exponent: Value) -> Value {
        // In two steps, since the whole power of two may not be a normal number. Each half gets one bias.
        let whole = self.bitcast(rounded, Ty::I32);
        let half = self.shift(Shift::Arithmetic, whole, 1);
        let rest = self.sub(whole, half);
        let spelled_out = [half, rest].into_iter().fold(value, |value, field| {
            let bits = self.shift(Shift::Left, field, 23);
            let power = self.bitcast(bits, Ty::F32);
            self.mul(value, power)
        });
        self.scale_as(value, exponent, spelled_out)
    }

    pub fn expm1(&mut self, x: Value) -> Value {
        let limited = self.clamp(x, -20.0, 89.0);
        let (rounded, _, r) = self.reduce_by_ln_2(limited, 0.0);
        let (curve, square) = (self.polynomial(r, &EXP[1..]), self.mul(r, r));
        let growth = self.mul_add(curve, square, r);
        // With half of the power of two, since the whole may overflow where the result does not.
        let low_bits = self.bitcast(rounded, Ty::I32);
        let half_power = self.times_power_of_two(0.5, low_bits);
        let offset = self.sub(half_power, 0.5);
        let half = self.mul_add(half_power, growth, offset);
        let (whole, size) = (self.add(half, half), self.magnitude(x));
        self.when((size, Lt, f64::from(f32::EPSILON) / 4.0), x, whole)
    }

    /// Writes `x` as `n * ln 2 + r`. Returns `n + ROUNDER + bias`, `n` and `r`.
    fn reduce_by_ln_2(&mut self, x: Value, bias: f64) -> (Value, Value, Value) {
        let rounded = self.mul_add(x, LOG2_E, ROUNDER + bias);
        let exponent = self.sub(rounded, ROUNDER + bias);
        let r = self.mul_add(exponent, -LN_2_HIGH, x);
        (rounded, exponent, self.mul_add(exponent, LN_2_HIGH - LN_2, r))
    }

    /// `unit * 2^n`, for the `n` in the low bits of an integer. The result must be a normal number.
    fn times_power_of_two(&mut self, unit: f32, low_bits: Value) -> Value {
        let field = self.shift(Shift::Left, low_bits, 23);
        let bits = self.add(field, i64::from(unit.to_bits()));
        self.bitcast(bits, Ty::F32)
    }

    pub fn log1p(&mut self, x: Value) -> Value {
        let sum = self.add(x, 1.0);
        let log = self.log(sum);
        // What the addition rounded away comes back through the derivative.
        let kept = self.sub(sum, 1.0);
        let lost = self.sub(x, kept);
        let correction = self.div(lost, sum);
        let corrected = self.add(log, correction);
        let has_none = self.is_nan(correction);
        let result = self.select(has_none, log, corrected);
        self.when((x, Eq, 0.0), x, result)
    }

    pub fn log(&mut self, x: Value) -> Value {
        let (exponent, small) = self.split_log(x);
        let small = self.mul_add(exponent, LN_2 - LN_2_HIGH, small);
        let finite = self.mul_add(exponent, LN_2_HIGH, small);
        self.within_domain(x, finite)
    }

    pub fn log2(&mut self, x: Value) -> Value {
        let (exponent, small) = self.split_log(x);
        let finite = self.mul_add(small, LOG2_E, exponent);
        self.within_domain(x, finite)
    }

    pub fn log10(&mut self, x: Value) -> Value {
        let (exponent, small) = self.split_log(x);
        let small = self.mul(small, LOG10_E);
        let small = self.mul_add(exponent, LOG10_2 - LOG10_2_HIGH, small);
        let finite = self.mul_add(exponent, LOG10_2_HIGH, small);
        self.within_domain(x, finite)
    }

    /// Writes a positive, finite `x` as `2^exponent * m`, with `m` near 1. Returns the exponent and `ln(m)`.
    fn split_log(&mut self, x: Value) -> (Value, Value) {
        let subnormal = self.compare(Lt, x, f64::from(f32::MIN_POSITIVE));
        let enlarged = self.mul(x, f64::from(1 << 23));
        let normal = self.select(subnormal, enlarged, x);

        // x = 2^exponent * (1 + f), with 1 + f from 2/3 to 4/3.
        let bits = self.bitcast(normal, Ty::I32);
        let above = self.sub(bits, i64::from((2.0f32 / 3.0).to_bits()));
        let exponent = self.shift(Shift::Arithmetic, above, 23);
        let field = self.shift(Shift::Left, exponent, 23);
        let mantissa = self.sub(bits, field);
        let mantissa = self.bitcast(mantissa, Ty::F32);
        let f = self.sub(mantissa, 1.0);
        let exponent = self.convert(exponent, Ty::F32);
        let lowered = self.sub(exponent, 23.0);
        let exponent = self.select(subnormal, lowered, exponent);

        let (curve, square) = (self.polynomial(f, &LOG), self.mul(f, f));
        (exponent, self.mul_add(curve, square, f))
    }

    /// `finite` where `x` is positive and finite, and elsewhere what every logarithm is there.
    fn within_domain(&mut self, x: Value, finite: Value) -> Value {
        let result = self.when((x, Lt, f64::INFINITY), finite, x);
        let result = self.when((x, Eq, 0.0), f64::NEG_INFINITY, result);
        self.when((x, Lt, 0.0), f64::NAN, result)
    }

    pub fn sigmoid(&mut self, x: Value) -> Value {
        // From e^-|x|, which cannot overflow, so that the far left tail keeps its digits.
        let negative = self.or(x, self.sign_bit(x));
        let decay = self.exp(negative);
        let (numerator, denominator) = (self.when((x, Ge, 0.0), 1.0, decay), self.add(decay, 1.0));
        self.div(numerator, denominator)
    }

    pub fn tanh(&mut self, x: Value) -> Value {
        let (size, square) = (self.magnitude(x), self.mul(x, x));
        let (curve, cube) = (self.polynomial(square, &TANH), self.mul(square, size));
        let near = self.mul_add(curve, cube, size);

        let double = self.add(size, size);
        let growth = self.exp(double);
        let (minus_two, denominator) = (self.constant(Ty::F32, -2.0), self.add(growth, 1.0));
        let gap = self.div(minus_two, denominator);
        let far = self.add(gap, 1.0);

        let magnitude = self.when((size, Lt, 0.625), near, far);
        self.with_sign_of(magnitude, x)
    }

    pub fn erf(&mut self, x: Value) -> Value {
        if let Dialect::NativeForHalves { has_rough_erf: true } = self.dialect {
            return self.rough_erf(x);
        }
        let (size, square) = (self.magnitude(x), self.mul(x, x));
        let slope = self.polynomial(square, &ERF);
        let near = self.mul(slope, x);

        // Beyond 4, erfc is less than half an ULP of 1.
        let limited = self.binary(Binary::Min, size, 4.0);
        let log2_erfc = self.polynomial(limited, &LOG2_ERFC);
        let far = self.one_minus_exp2(log2_erfc);
        let far = self.with_sign_of(far, x);
        self.when((size, Ge, 1.0), far, near)
    }

    fn rough_erf(&mut self, x: Value) -> Value {
        let size = self.magnitude(x);
        let slope = self.polynomial(size, &ROUGH_LOG2_ERFC);
        let log2_erfc = self.mul(slope, size);
        let far = self.one_minus_exp2(log2_erfc);
        // Near 0 that difference cancels, and the function is as good as straight.
        let (far, near) = (self.with_sign_of(far, x), self.mul(x, FRAC_2_SQRT_PI));
        self.when((size, Lt, 1.0 / 128.0), near, far)
    }

    /// `1 - 2^x`. Unless the target has an instruction for that power, it must be a normal number below 1/4.
    fn one_minus_exp2(&mut self, x: Value) -> Value {
        if self.dialect.is_native() {
            let power = self.push(Ty::F32, Inst::Native(Native::NormalExp2, x));
            return self.mul_add(power, -1.0, 1.0);
        }
        let rounded = self.add(x, ROUNDER);
        let exponent = self.sub(rounded, ROUNDER);
        let r = self.sub(x, exponent);
        let slope = self.polynomial(r, &EXP2);
        let mantissa = self.mul_add(slope, r, 1.0);
        let low_bits = self.bitcast(rounded, Ty::I32);
        let minus_power = self.times_power_of_two(-1.0, low_bits);
        self.mul_add(mantissa, minus_power, 1.0)
    }

    fn polynomial(&mut self, x: Value, coefficients: &[f64]) -> Value {
        let (&highest, lower) = coefficients.split_last().expect("a polynomial has coefficients");
        let highest = self.constant(Ty::F32, highest);
        lower.iter().rev().fold(highest, |sum, &coefficient| self.mul_add(sum, x, coefficient))
    }
}
