//! Finds the matrix in blocks behind a value, so that a product or a lookup can read the blocks where they lie.

use super::index::{Index, MOST_VIEWS, counters, through_view};
use crate::base::{Blocked, DType, Symbol};
use crate::graph::{Block, NodeId, Op};

/// A value that only rearranges and casts a matrix in blocks.
#[derive(Clone, Copy)]
pub(crate) struct Widened {
    pub words: NodeId,
    pub blocked: Blocked,
    /// The half through which its elements are cast.
    pub rounding: Option<DType>,
}

impl Widened {
    pub fn behind(block: &Block, id: NodeId) -> Option<Widened> {
        let mut rounding = None;
        for node in steps(block, id).map(|id| &block[id]) {
            match node.op {
                Op::Widen(blocked) => return Some(Widened { words: node.inputs[0], blocked, rounding }),
                Op::Cast(DType::F32 | DType::F64) => {}
                Op::Cast(half @ (DType::F16 | DType::BF16)) if rounding.is_none_or(|known| known == half) => {
                    rounding = Some(half);
                }
                _ if node.op.is_view() => {}
                _ => return None,
            }
        }
        None
    }

    /// Whether the right `operand` of a product is such a value, and each of its sums stays within one row of the matrix.
    pub fn is_summed_along_blocks(block: &Block, operand: NodeId) -> bool {
        let index = counters(&block[operand].ty.shape);
        let depth = Symbol::Loop(index.len() as u32 - 2);
        Widened::at(block, operand, index).is_some_and(|(_, place)| !place[0].mentions(depth))
    }

    /// Like [`Widened::behind`], with the row of the matrix and the position in it that the value has at `index`.
    pub fn at(block: &Block, id: NodeId, index: Index) -> Option<(Widened, Index)> {
        let widened = Widened::behind(block, id)?;
        let path = steps(block, id).map(|id| &block[id]).take_while(|node| !matches!(node.op, Op::Widen(_)));
        let index = path.filter(|node| node.op.is_view()).try_fold(index, |index, view| {
            index.iter().all(|position| position.division_depth() <= 2).then(|| through_view(block, view, &index))
        });
        Some((widened, index?))
    }
}

/// `id`, its first operand, and so on, as far as is worth following.
fn steps(block: &Block, id: NodeId) -> impl Iterator<Item = NodeId> {
    std::iter::successors(Some(id), |&id| block[id].inputs.first().copied()).take(MOST_VIEWS)
}
