//! A number by which to compare sizes that are not known until a call.

use crate::base::Expr;

/// What each dynamic size counts as.
const TYPICAL_SIZE: i64 = 64;

pub(super) fn typical(size: &Expr) -> f64 {
    size.evaluate(&|_| Some(TYPICAL_SIZE)).unwrap_or(i64::MAX).max(0) as f64
}
