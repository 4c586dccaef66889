//! A scatter of neighbouring slices, such as `slice_scatter` makes, as a concatenation.
//!
//! A scatter stores its source, takes over its base or copies that, and then writes. Where the source is most of the
//! result, it is cheaper to compute it straight into a new tensor, and to copy only what lies around it.

use smallvec::SmallVec;

use crate::base::Expr;
use crate::compiler::fuse::behind_reshapes;
use crate::compiler::fuse::index::counted_positions;
use crate::compiler::typical::typical;
use crate::graph::{Block, Node, NodeId, Op};

/// The source goes from `start` on along `axis`.
pub(super) struct WriteBack {
    axis: usize,
    start: Expr,
}

impl WriteBack {
    pub fn of(block: &Block, scatter: &Node) -> Option<WriteBack> {
        let Op::Scatter { axis, combine: None } = scatter.op else { return None };
        let (start, step) = counted_positions(block, scatter, axis)?;
        let [size, len] = [&scatter.ty, &block[scatter.inputs[2]].ty].map(|ty| typical(&ty.shape[axis]));
        // A view would have to be copied whole before the scatter could take it over.
        let base_is_view = block[behind_reshapes(block, scatter.inputs[0])].op.is_view();
        (step == Expr::ONE && (base_is_view || 2.0 * len > size)).then_some(WriteBack { axis, start })
    }

    pub fn push(self, block: &mut Block, scatter: Node) -> NodeId {
        let (WriteBack { axis, start }, base, source) = (self, scatter.inputs[0], scatter.inputs[2]);
        let end = &start + &block[source].ty.shape[axis];
        let mut kept = |start: Expr, len: Expr| {
            let mut shape = scatter.ty.shape.clone();
            shape[axis] = len.clone();
            (len != Expr::ZERO).then(|| block.push_view(Op::Slice { axis, start, len, step: 1 }, base, shape))
        };
        let parts = [kept(Expr::ZERO, start), Some(source), kept(end.clone(), &scatter.ty.shape[axis] - end)];
        let inputs: SmallVec<[NodeId; 3]> = parts.into_iter().flatten().collect();
        block.push(Node { op: Op::Concat { axis }, inputs, ..scatter })
    }
}
