//! Writes each kernel of the schedule as thread IR.
//!
//! The other files of this folder each share one kind of kernel among threads. They lower what a thread computes at one
//! place to a [`Body`](crate::compiler::kernel::Body), which [`lanes`] runs for a few neighbouring elements at a time.
//! A size that is not known yet may make another sharing the better one, so a kernel can have several variants.

mod attention;
mod bundle;
mod by_blocks;
mod check;
mod dialect;
mod emitter;
mod epilogue;
mod fma;
mod fold;
mod hopper;
mod key_parts;
mod lanes;
mod map;
mod ordered;
mod pipeline;
mod product;
mod prologue;
mod results;
mod rows;
mod runs;
mod scores;
mod search;
mod softmax;
mod sort;
mod tile;
mod vector;
mod warp;
mod ways;
mod weighing;

pub(super) use bundle::can_be_bundled;
pub(super) use emitter::{Context, Emitted};
pub(super) use prologue::{MOST_STAGED_BYTES, takes_prologue};
pub(super) use vector::blocks as vector_blocks;

pub(crate) use ways::{MOST_WAYS, Pick};

use self::emitter::{Emitter, Launch};
use super::kernels::Kind;
use crate::base::Result;

/// Those of the H100 that estimates are made for.
const MULTIPROCESSORS: i64 = 132;

/// The variants of a kernel, in the order in which a call tries them.
pub(super) fn variants(context: Context<'_>) -> Result<Vec<Emitted>> {
    let only = |emitted: Result<Emitted>| Ok(vec![emitted?]);
    match &context.kernel.kind {
        Kind::Map { .. } | Kind::Fold | Kind::Place => only(alone(context, bundle::write_member)),
        Kind::Bundle(members) => only(alone(context, |e| bundle::write(e, members))),
        Kind::Rows { rows, columns } => rows::variants(context, rows, columns),
        Kind::Product(product) => product::variants(context, product),
        Kind::Attention(attention) => attention::variants(context, attention),
        Kind::KeyParts(attention) => only(attention::of_key_parts(context, attention)),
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

/// The kernel that has nothing but what `write` adds.
fn alone<'a>(context: Context<'a>, write: impl FnOnce(&mut Emitter<'a>) -> Result<Launch>) -> Result<Emitted> {
    let mut e = Emitter::new(context);
    let launch = write(&mut e)?;
    Ok(e.finish(launch))
}

/// The least power of two that is at least `count`, within `least..=most`.
fn power_of_two(count: i64, least: i64, most: i64) -> i64 {
    (count.clamp(least, most) as u64).next_power_of_two() as i64
}
