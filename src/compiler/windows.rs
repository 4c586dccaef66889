//! Sums over sliding windows, which passes, fusion and lowering must all tell apart in the same way.

use crate::base::DType;
use crate::graph::{BinaryOp, Block, Node, Op, ReduceOp};

/// A longer way to a window is not followed.
const MOST_VIEWS: usize = 12;

/// Whether `sum` adds up products of sliding windows across its lanes, as a depthwise convolution does. On a CPU each is
/// then added with no rounding of its own, as in any other convolution.
pub(super) fn adds_weighted_windows(block: &Block, sum: &Node) -> bool {
    let Op::Reduce { op: ReduceOp::Sum, axis } = sum.op else { return false };
    let products = &block[sum.inputs[0]];
    if axis + 1 == sum.ty.rank() || products.op != Op::Binary(BinaryOp::Mul) || sum.ty.dtype != DType::F32 {
        return false;
    }
    block.behind_views(products.inputs[0]).take(MOST_VIEWS).any(|id| matches!(block[id].op, Op::Window { .. }))
}
