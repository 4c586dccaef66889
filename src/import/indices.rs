//! Positions and sizes as files have them: of either sign, and at times in a tensor.

use crate::base::{Condition, DType, Expr, MAX_ELEMENTS, Result, ensure};
use crate::graph::Facts;
use crate::tensor::trace::{Dependence, dependence, is_compiling, read_size};
use crate::tensor::{Ambient, Dim, Tensor};

/// `indices` into an axis of `size`, with the negative ones counted from its end.
pub(super) fn from_start(indices: &Tensor, size: Dim) -> Tensor {
    let indices = if indices.dtype() == DType::I32 { indices.cast(DType::I64) } else { indices.clone() };
    indices.lt(0).where_cond(&indices + size, &indices)
}

/// Files say "to the end" with the greatest integer, on which arithmetic would overflow. No axis is as long as this.
pub(super) fn limited(number: i64) -> Dim {
    Dim::from(number.clamp(-MAX_ELEMENTS, MAX_ELEMENTS))
}

/// The one number in `tensor`, which must be at least `least`. Unless it is a constant, the size depends on data.
pub(super) fn size_in(tensor: &Tensor, least: i64) -> Result<Dim> {
    integer_in(&tensor.cast(DType::I64).clamp(-MAX_ELEMENTS, MAX_ELEMENTS), least)
}

/// Like [`size_in`], for a number that may be no position. One that no size can be is an error.
pub(super) fn integer_in(tensor: &Tensor, least: i64) -> Result<Dim> {
    let value = tensor.reshape(()).cast(DType::I64);
    value.check()?;
    if is_compiling() && !matches!(dependence(&value), Dependence::Constant(_)) {
        return read_size(&value, (least, MAX_ELEMENTS)).map(Dim::of);
    }
    let size = Dim::from(value.item::<i64>()?);
    Dim::from(least).require_at_most(size).map(|()| size)
}

/// Which way `condition` goes, if all calls agree or the trace has an example to follow.
pub(super) fn decided(condition: &Condition) -> Option<bool> {
    if Ambient::has_example(condition.expr()) {
        return Ambient::decide(condition.clone()).ok();
    }
    condition.settled().or_else(|| {
        let holds = Ambient::always(condition.clone());
        (holds || Ambient::always(condition.negated())).then_some(holds)
    })
}

/// Like [`decided`], for a condition that sets a rank. One graph gives one rank, so if calls may differ, the graph is for
/// those in which the condition is false.
pub(super) fn decided_or_denied(condition: &Condition) -> bool {
    decided(condition).unwrap_or_else(|| !Ambient.require(condition.negated()))
}

/// 1 where `condition` holds, and 0 elsewhere.
pub(super) fn indicator(condition: &Condition) -> Dim {
    if let Some(truth) = decided(condition) {
        return Dim::from(i64::from(truth));
    }
    let value = Dim::of(condition.expr().clone());
    match condition {
        Condition::NonNegative(_) => (value + 1).max(0).min(1),
        Condition::NonZero(_) => value.max(0 - value).min(1),
        Condition::Zero(_) => 1 - value.max(0 - value).min(1),
    }
}

/// 1 where `a <= b`, and 0 elsewhere.
pub(super) fn is_at_most(a: Dim, b: Dim) -> Result<Dim> {
    Ok(indicator(&Condition::at_most(&a.expr()?, &b.expr()?)))
}

/// 1 where `a == b`, and 0 elsewhere.
pub(super) fn is_equal(a: Dim, b: Dim) -> Result<Dim> {
    Ok(indicator(&Condition::equal(&a.expr()?, &b.expr()?)))
}

/// `dividend / divisor`, rounded towards zero. `divisor` is positive.
pub(super) fn truncated(dividend: Dim, divisor: Dim) -> Result<Dim> {
    Ok(match is_at_most(0.into(), dividend)?.known() {
        Some(1) => dividend / divisor,
        Some(_) => 0 - (0 - dividend) / divisor,
        None => dividend.max(0) / divisor - (0 - dividend).max(0) / divisor,
    })
}

/// `x`, cut along `axis` into parts of these `lengths`.
pub(super) fn parts(x: &Tensor, lengths: &[Dim], axis: i64) -> Result<Vec<Tensor>> {
    let mut end = Dim::from(0);
    let next = |&length: &Dim| {
        end = end + length;
        x.narrow(axis, end - length, length)
    };
    let parts = lengths.iter().map(next).collect();
    need_equal(end, x.size(axis)).map(|()| parts)
}

/// Like [`Dim::require_equal`], but within a branch only of the calls that take it.
pub(super) fn need_equal(a: Dim, b: impl Into<Dim>) -> Result<()> {
    need(a, b.into(), "equal to", Condition::equal)
}

pub(super) fn need_at_most(a: Dim, b: Dim) -> Result<()> {
    need(a, b, "at most", Condition::at_most)
}

fn need(a: Dim, b: Dim, how: &str, condition: fn(&Expr, &Expr) -> Condition) -> Result<()> {
    let (a, b) = (a.expr()?, b.expr()?);
    ensure!(Ambient.require(condition(&a, &b)), Shape, "{} is not {how} {}", Ambient.show(&a), Ambient.show(&b));
    Ok(())
}
