//! A number by which to compare sizes that are not known until a call.

use crate::base::{Expr, Symbol};

/// What each dynamic size counts as.
const TYPICAL_SIZE: i64 = 64;

pub(super) fn typical(size: &Expr) -> f64 {
    size.evaluate(&|_| Some(TYPICAL_SIZE)).unwrap_or(i64::MAX).max(0) as f64
}

/// How far an `offset` moves as one loop's counter goes from 0 to 1.
pub(super) fn typical_step(offset: &Expr, counter: Symbol) -> i64 {
    let at = |position: i64| {
        let value_of = |symbol: Symbol| {
            if symbol.size_id().is_some() { TYPICAL_SIZE } else { position * i64::from(symbol == counter) }
        };
        offset.evaluate(&|symbol| Some(value_of(symbol))).unwrap_or(0)
    };
    at(1).saturating_sub(at(0))
}
