//! How far a result lies from the one in `f64`, beside how far eager mode's does.
//!
//! An element's error is its distance over its own magnitude plus the tensor's median one. So neither an element that
//! cancels to nothing nor a mask of -3e38 decides the outcome.

use std::fmt;

use super::case::Case;
use crate::base::{Array, DType, Result, Scalar, with_element};

/// A result may be this many times as far off as eager mode's, which rounds each op only once.
const LEEWAY: f64 = 4.0;

/// The error that always passes.
pub(super) fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 3.2e-2,
        DType::F16 => 4e-3,
        DType::F32 => 1e-4,
        DType::F64 => 1e-9,
        DType::Bool | DType::U8 | DType::I8 | DType::I32 | DType::I64 => 0.0,
    }
}

/// It prints as its worst element.
#[derive(Default)]
pub(super) struct Comparison {
    pub error: f64,
    pub eager_error: f64,
    tolerance: f64,
    /// The element's index, then its value, eager mode's, and that in `f64`.
    worst: Option<(Vec<usize>, [Scalar; 3])>,
}

fn scalars(array: &Array) -> Result<Vec<Scalar>> {
    with_element!(array.dtype(), T => Ok(array.values::<T>()?.iter().map(|&value| Scalar::of(value)).collect()))
}

/// The median of the magnitudes that are finite and not zero.
pub(super) fn typical_magnitude(array: &Array) -> Result<f64> {
    let mut magnitudes: Vec<f64> = scalars(array)?.into_iter().map(|value| value.to::<f64>().abs()).collect();
    magnitudes.retain(|magnitude| magnitude.is_finite() && *magnitude > 0.0);
    let middle = magnitudes.len().saturating_sub(1) / 2;
    Ok(if magnitudes.is_empty() { 0.0 } else { *magnitudes.select_nth_unstable_by(middle, f64::total_cmp).1 })
}

impl Comparison {
    /// The three have one shape. No element's error is measured against less than `least_scale`.
    pub fn new([got, eager, exact]: [&Array; 3], tolerance: f64, least_scale: f64) -> Result<Comparison> {
        // Below the least normal number, precision is lost on purpose.
        let least_normal = match got.dtype() {
            DType::F16 => half::f16::MIN_POSITIVE.into(),
            DType::F64 => f64::MIN_POSITIVE,
            _ => f32::MIN_POSITIVE.into(),
        };
        let scale = typical_magnitude(exact)?.max(least_scale).max(least_normal);
        let (mut comparison, mut worst) = (Comparison { tolerance, ..Comparison::default() }, None);
        for (position, ((own, eager), exact)) in
            scalars(got)?.into_iter().zip(scalars(eager)?).zip(scalars(exact)?).enumerate()
        {
            let (error, eager_error) = if got.dtype().is_float() {
                float_errors([own, eager, exact].map(Scalar::to), scale)
            } else {
                (if own == eager || own == exact { 0.0 } else { f64::INFINITY }, 0.0)
            };
            comparison.eager_error = comparison.eager_error.max(eager_error);
            if error > comparison.error {
                (comparison.error, worst) = (error, Some((position, [own, eager, exact])));
            }
        }
        comparison.worst = worst.map(|(position, values)| {
            let index = |axis: usize| position / got.shape()[axis + 1..].iter().product::<usize>() % got.shape()[axis];
            ((0..got.shape().len()).map(index).collect(), values)
        });
        Ok(comparison)
    }

    /// Compares `got` with the outputs of `case`.
    pub fn of_outputs(case: &Case, got: &[Array]) -> Result<Vec<Comparison>> {
        let eager = case.run_eagerly()?;
        // In f64, an index that was rounded down may be out of range.
        let exact = case.run_in_f64().unwrap_or_else(|_| eager.clone());
        let narrows = case.graph.every_node().iter().any(|(_, node)| node.ty.dtype.widened() == DType::F32);
        let least = if narrows { tolerance(DType::F32) } else { 0.0 };
        let compare = |((got, eager), exact): ((&Array, &Array), &Array)| {
            Comparison::new([got, eager, exact], tolerance(got.dtype()).max(least), 0.0)
        };
        got.iter().zip(&eager).zip(&exact).map(compare).collect()
    }

    /// Compares two results that should differ by no more than rounding.
    pub fn of_pair(got: &Array, expected: &Array, least_scale: f64) -> Result<Comparison> {
        Comparison::new([got, expected, expected], tolerance(got.dtype()), least_scale)
    }

    pub fn passes(&self) -> bool {
        self.error <= LEEWAY * self.eager_error + self.tolerance
    }
}

/// The errors of the first two. Where either reference is not finite, eager mode alone is the judge.
fn float_errors([own, eager, exact]: [f64; 3], scale: f64) -> (f64, f64) {
    let reference = if eager.is_finite() && exact.is_finite() { exact } else { eager };
    let error = |value: f64| {
        let is_same = |other: f64| value == other || value.is_nan() && other.is_nan();
        match (value - reference).abs() / (reference.abs() + scale) {
            _ if is_same(reference) || is_same(exact) => 0.0,
            error if error.is_nan() => f64::INFINITY,
            error => error,
        }
    };
    (error(own), error(eager))
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((index, [own, eager, exact])) = &self.worst else { return f.write_str("every element agrees") };
        write!(f, "element {index:?} is {own}, where eager mode gives {eager}")?;
        if exact == eager { Ok(()) } else { write!(f, " and f64 gives {exact}") }
    }
}
