//! Shares many keys among blocks, where attention has too few queries to fill the chip, as in decoding a long text.
//!
//! One kernel attends to each *part* of the keys by itself, and the attention's own kernel merges the parts in a fixed
//! order. The keys are seldom known before a call. In one that has few, the first kernel has no blocks.

use smallvec::smallvec;

use super::attention::{Attention, QUERIES_OF_WARP};
use super::chunks::covering;
use super::kernels::{Kernel, Kind, Schedule};
use super::matrix::Product;
use crate::base::{DType, Expr};
use crate::graph::{NodeId, Type};

pub(super) const PARTS: i64 = 16;
/// The warps of a block share a part's keys, so each has all the queries.
pub(super) const MOST_QUERIES: i64 = QUERIES_OF_WARP;
/// Each line of sums starts at a multiple of so many elements.
pub(super) const ALIGNMENT: i64 = 4;
/// With fewer keys, one more launch costs more than it saves. With more matrices, their blocks keep memory busy as it is.
const FEWEST_KEYS: i64 = 1280;
const MOST_MATRICES: i64 = 32;

/// What the two kernels have in common.
#[derive(Clone)]
pub(super) struct KeyParts {
    /// It has a line for each matrix, each of its parts, and each of [`MOST_QUERIES`].
    pub scratch: NodeId,
    /// A line has so many sums, which are the columns and some padding. Then come the peak and the total.
    pub sums: i64,
    /// Not negative in the calls that have parts.
    pub when: Expr,
}

impl KeyParts {
    pub fn stride(&self) -> i64 {
        self.sums + ALIGNMENT
    }

    /// 1 in the calls that have parts, and otherwise 0.
    pub fn are_used(&self) -> Expr {
        (&self.when + 1).lesser(&Expr::ONE).greater(&Expr::ZERO)
    }
}

pub(super) fn with_key_parts(mut schedule: Schedule) -> Schedule {
    for mut kernel in std::mem::take(&mut schedule.kernels) {
        if let Kind::Attention(attention) = &mut kernel.kind
            && let Some(when) = when_worthwhile(attention)
        {
            let Product { node, batch, right, .. } = &attention.mixing;
            let (lines, sums) = (
                batch.lesser(&Expr::Const(MOST_MATRICES)) * (PARTS * MOST_QUERIES),
                covering(&right.outer, ALIGNMENT).range().1 * ALIGNMENT,
            );
            let ty = Type { dtype: DType::F32, shape: smallvec![lines, Expr::Const(sums + ALIGNMENT)] };
            let scratch = schedule.spelled.push_scratch(*node, ty);
            let computed = kernel.computed.iter().copied().filter(|own| own <= node).collect();
            attention.parts = Some(KeyParts { scratch, sums, when });
            let first = Kernel {
                reads: kernel.reads.clone(),
                writes: vec![scratch],
                computed,
                ..Kernel::new(Kind::KeyParts(attention.clone()))
            };
            kernel.reads.push(scratch);
            schedule.kernels.push(first);
        }
        schedule.kernels.push(kernel);
    }
    schedule
}

fn when_worthwhile(attention: &Attention) -> Option<Expr> {
    let Product { batch, left, right, .. } = attention.scoring();
    let are_few = (Expr::Const(MOST_QUERIES) - &left.outer).lesser(&(Expr::Const(MOST_MATRICES) - batch));
    let when = are_few.lesser(&(&right.outer - FEWEST_KEYS)).lesser(&(&left.outer - 1));
    // The range of the whole does not show that a text which attends to itself has as many queries as keys.
    let can_hold = when.range().1 >= 0 && (&right.outer - &left.outer).range().1 >= FEWEST_KEYS - MOST_QUERIES;
    (attention.softmax.is_some() && can_hold).then_some(when)
}
