//! Random numbers one at a time, for a tensor too large to take each op of their formulas in turn. Those are in
//! `ops::random`, and give the same bits.

use std::array::from_fn;
use std::f64::consts::{LN_2, SQRT_2, TAU};

/// The terms of each series.
pub(crate) const TERMS: usize = 10;

/// The coefficients of the odd powers in the series of `atanh`, and in that of `sin`.
pub(crate) fn series() -> [[f64; TERMS]; 2] {
    let power = |term: usize| 2 * term as i32 + 1;
    let sine = |power: i32| f64::from(2 - power % 4) / (1..=power).map(f64::from).product::<f64>();
    [from_fn(|term| 1.0 / f64::from(power(term))), from_fn(|term| sine(power(term)))]
}

/// The steps of SplitMix64: what the state gains, and each shift with the factor that follows it.
pub(crate) const INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;
pub(crate) const ROUNDS: [(i64, u64); 2] = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)];
pub(crate) const LAST_SHIFT: i64 = 31;

/// The 64 random bits of each of these `positions`.
pub(crate) fn bits(seed: i64, positions: std::ops::Range<usize>) -> impl Iterator<Item = u64> {
    let mix = |z: u64| {
        let z = ROUNDS.iter().fold(z, |z, &(by, factor)| (z ^ z >> by).wrapping_mul(factor));
        z ^ z >> LAST_SHIFT
    };
    let start = mix(seed.cast_unsigned());
    positions.map(move |position| mix((position as u64 + 1).wrapping_mul(INCREMENT).wrapping_add(start)))
}

/// The highest `digits` of the bits, as a number in `[0, 1)`.
#[inline]
pub(crate) fn uniform(bits: u64, digits: i64) -> f64 {
    (bits >> (64 - digits)) as i64 as f64 / (1i64 << digits) as f64
}

#[inline]
pub(crate) fn normal(bits: u64, [atanh, sine]: &[[f64; TERMS]; 2]) -> f64 {
    let odd_series = |x: f64, coefficients: &[f64; TERMS]| {
        let higher = coefficients[1..].iter().rev().fold(0.0, |sum, coefficient| (sum + coefficient) * (x * x));
        (higher + coefficients[0]) * x
    };
    let share = 1.0 - uniform(bits, 32);
    // The nearest power of 2 is the one below `share` times the root of 2.
    let halvings = 1023 - ((share * SQRT_2).to_bits() >> 52) as i64;
    let near_one = share * (1i64 << halvings) as f64;
    let radius = (halvings as f64 * (2.0 * LN_2) - odd_series((near_one - 1.0) / (near_one + 1.0), atanh) * 4.0).sqrt();
    radius * odd_series(((uniform(bits << 32, 32) - 0.5).abs() - 0.25) * TAU, sine)
}
