//! Writes each kernel of the schedule as thread IR.
//!
//! The other files of this folder each share one kind of kernel among threads. They lower what a thread computes at one
//! place to a [`Body`](crate::compiler::kernel::Body), which [`lanes`] runs for a few neighbouring elements at a time.
//! A size that is not known yet may make another sharing the better one, so a kernel can have several variants.

mod attention;
mod by_blocks;
mod check;
mod emitter;
mod epilogue;
mod fold;
mod lanes;
mod map;
mod ordered;
mod product;
mod rows;
mod search;
mod sort;
mod tile;
mod vector;
mod warp;

pub(super) use emitter::{Context, Emitted};

use super::kernels::Kind;
use crate::base::{Expr, Result};

/// The variants of a kernel, in the order in which a call tries them.
pub(super) fn variants(context: Context<'_>) -> Result<Vec<Emitted>> {
    let only = |emitted: Result<Emitted>| Ok(vec![emitted?]);
    match &context.kernel.kind {
        Kind::Map { count } => only(map::emit(context, count)),
        Kind::Rows { rows, columns } => rows::variants(context, rows, columns),
        Kind::Product(product) => product::variants(context, product),
        Kind::Attention(attention) => only(attention::emit(context, attention)),
        Kind::Fold => only(fold::emit(context)),
        Kind::Scan => ordered::scans(context),
        Kind::Scatter => only(ordered::scatter(context)),
        Kind::Check { count } => only(check::of_sweep(context, count)),
        Kind::Refusal(node) => only(check::of_mask(context, *node)),
        Kind::SortRuns(node) => only(sort::runs(context, *node)),
        Kind::MergeRuns(node) => only(sort::merge(context, *node)),
        Kind::Search(node) => only(search::emit(context, *node)),
        Kind::Control(_) => unreachable!("it is a step of the plan"),
    }
}

/// Emits each of the `choices` that some call may take. A call takes the first whose size is not negative, and `last`
/// if there is none.
fn choose<T>(
    choices: impl IntoIterator<Item = (Expr, T)>,
    last: T,
    emit: impl Fn(T) -> Result<Emitted>,
) -> Result<Vec<Emitted>> {
    let mut variants = Vec::new();
    for (when, choice) in choices.into_iter().filter(|(when, _)| when.range().1 >= 0) {
        if when.range().0 >= 0 {
            variants.push(emit(choice)?);
            return Ok(variants);
        }
        variants.push(Emitted { when: Some(when), ..emit(choice)? });
    }
    variants.push(emit(last)?);
    Ok(variants)
}

/// How many runs of this `length` cover `count`.
fn covering(count: &Expr, length: i64) -> Expr {
    (count + (length - 1)).div_floor(&Expr::Const(length))
}

/// The greatest power of two up to `most` that is known to divide `size`.
fn dividing(size: &Expr, most: i64) -> i64 {
    let mut powers = std::iter::successors(Some(most), |width| Some(width / 2));
    powers.find(|&width| width <= 1 || size.div_exact(&Expr::Const(width)).is_some()).map_or(1, |width| width.max(1))
}

/// The least power of two that is at least `count`, within `least..=most`.
fn power_of_two(count: i64, least: i64, most: i64) -> i64 {
    (count.clamp(least, most) as u64).next_power_of_two() as i64
}
