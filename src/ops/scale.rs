//! A size times a float.

use crate::base::{DType, MAX_ELEMENTS, Result};
use crate::tensor::{Ambient, Dim, Tensor};

/// The greatest numerator and denominator with which a factor is taken for a fraction.
const SIMPLEST: i64 = 1 << 12;
/// The most multiples of a denominator that are tried one by one.
const MOST_TRIED: i64 = 1 << 16;

/// `size * factor` in `f64`, rounded down, as PyTorch has it. That is not always what the fraction which was meant
/// would give: `49.0 * (1.0 / 49.0)` is less than 1. `factor` is positive.
pub(crate) fn scaled(size: Dim, factor: f64) -> Result<Dim> {
    let expr = size.expr()?;
    if expr.as_const().is_none() {
        if let Some((numerator, denominator)) = exact_fraction(factor, expr.range().1) {
            return Ok(size * numerator / denominator);
        }
        if !Ambient::has_example(&expr) {
            let product = (Tensor::full((), size, DType::F64) * factor).cast(DType::I64);
            let [least, most] = <[i64; 2]>::from(expr.range()).map(|bound| (bound as f64 * factor) as usize);
            return Ok(product.to_dim(least..=most));
        }
    }
    Ok(Dim::from((size.get()? as f64 * factor) as i64))
}

/// A fraction that scales each size up to `most` just as `factor` does.
///
/// Where the true product is no whole number it is at least `1 / SIMPLEST` from one, which no rounding bridges on an
/// axis that fits in memory. Where it is whole, the rounded product must not fall short of it.
fn exact_fraction(factor: f64, most: i64) -> Option<(i64, i64)> {
    let mut fractions = (1..=SIMPLEST).map(|denominator| ((factor * denominator as f64).round(), denominator));
    let (numerator, denominator) = fractions.find(|&(above, below)| above / below as f64 == factor)?;
    // The fused operation rounds only once, so this is exact.
    let shortfall = (-factor).mul_add(denominator as f64, numerator);
    let is_whole = |multiple: i64| (multiple * denominator) as f64 * factor >= multiple as f64 * numerator;
    // A relative shortfall of at most 2^-54 always rounds back up.
    let reaches = shortfall <= numerator * f64::EPSILON / 4.0
        || most / denominator <= MOST_TRIED && (1..=most / denominator).all(is_whole);
    let greatest = if shortfall == 0.0 { MAX_ELEMENTS } else { SIMPLEST };
    (reaches && numerator <= greatest as f64).then_some((numerator as i64, denominator))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_is_taken_only_where_it_scales_as_the_float_does() {
        let mut taken = 0;
        for factor in (1..60).flat_map(|below| [1, 2, 7, 10].map(|above| f64::from(above) / f64::from(below))) {
            let Some((numerator, denominator)) = exact_fraction(factor, MAX_ELEMENTS) else { continue };
            taken += 1;
            for size in (0..3000).chain((1 << 36)..(1 << 36) + 200) {
                assert_eq!(size * numerator / denominator, (size as f64 * factor) as i64, "{size} * {factor}");
            }
        }
        assert_eq!(exact_fraction(0.7, 200), None);
        assert!(taken > 150, "{taken}");
        assert_eq!((exact_fraction(1.0 / 49.0, 1000), exact_fraction(1.0 / 49.0, 48)), (None, Some((1, 49))));
    }
}
