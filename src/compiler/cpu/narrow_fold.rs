//! Folds across lanes that are too few to fill a vector, or to share among threads. Each is spelled as other folds,
//! which add in the same order.

use smallvec::smallvec;

use crate::base::{DType, Expr};
use crate::compiler::fuse::Device;
use crate::compiler::typical::typical;
use crate::graph::{Block, Node, NodeId, Op, ReduceOp, Shape, Type};
use crate::program::cpu::FOLD_DEPTH;

/// A fold with at most so many results is shared by its depth, if that can be so long.
const FEW_RESULTS: i64 = 128;
const LONG: i64 = 32 * FOLD_DEPTH;

/// Adds `fold`, in the form that suits its shape.
pub(super) fn push(block: &mut Block, fold: Node, device: &dyn Device) -> NodeId {
    let Op::Reduce { op, axis } = fold.op else { unreachable!("it is a fold") };
    let shape = &block[fold.inputs[0]].ty.shape;
    let (outer, depth, lanes) = (Expr::product(&shape[..axis]), shape[axis].clone(), Expr::product(&shape[axis + 1..]));
    let (shortest, longest) = depth.range();
    // A depth that turns out short is padded to a whole block, which costs little only for the fewest results.
    let few = if shortest >= LONG { 4 * FEW_RESULTS } else { FEW_RESULTS };
    let is_deep = shortest >= 1 && longest >= LONG && (&outer * &lanes).range().1 <= few;
    let has_one_lane = lanes == Expr::ONE && typical(&outer) > 1.0 && longest > device.deepest_unrolled() as i64;
    if axis + 1 == shape.len() || !is_deep && !has_one_lane {
        return block.push(fold);
    }
    let mut folds = Folds { block, op, like: &fold };
    let x = folds.reshape(fold.inputs[0], smallvec![outer, depth, lanes]);
    let result = if is_deep { folds.by_blocks(x) } else { folds.middle_axis(x) };
    folds.reshape(result, fold.ty.shape.clone())
}

/// Each operand is `[outer, depth, lanes]`.
struct Folds<'a> {
    block: &'a mut Block,
    op: ReduceOp,
    like: &'a Node,
}

impl Folds<'_> {
    /// With a single lane, the outer axis becomes the lanes.
    fn middle_axis(&mut self, x: NodeId) -> NodeId {
        let ([outer, depth, lanes], op) = (self.sizes(x), self.op);
        if lanes != Expr::ONE {
            return self.add(Op::Reduce { op, axis: 1 }, x, smallvec![outer, Expr::ONE, lanes]);
        }
        let turned = self.add(Op::Permute(vec![2, 1, 0]), x, smallvec![lanes.clone(), depth, outer.clone()]);
        self.add(Op::Reduce { op, axis: 1 }, turned, smallvec![lanes, Expr::ONE, outer])
    }

    /// Each block of the depth is folded on its own, and their results are then combined in order.
    fn by_blocks(&mut self, mut x: NodeId) -> NodeId {
        let ([outer, depth, lanes], op, dtype) = (self.sizes(x), self.op, self.like.ty.dtype);
        let blocks = (&depth + (FOLD_DEPTH - 1)).div_floor(&Expr::Const(FOLD_DEPTH));
        let with_depth = |depth: Expr| -> Shape { smallvec![outer.clone(), depth, lanes.clone()] };
        let (whole, fill) = (&blocks * FOLD_DEPTH, op.identity(dtype));
        if whole != depth {
            x = self.add(Op::Pad { axis: 1, before: Expr::ZERO, after: &whole - depth, fill }, x, with_depth(whole));
        }
        x = self.reshape(x, smallvec![&outer * &blocks, Expr::Const(FOLD_DEPTH), lanes.clone()]);
        x = self.middle_axis(x);
        x = self.reshape(x, with_depth(blocks.clone()));
        if !dtype.is_float() || matches!(op, ReduceOp::Min | ReduceOp::Max) {
            return self.add(Op::Reduce { op, axis: 1 }, x, with_depth(Expr::ONE));
        }
        // A fold would cut these into blocks again. The last of their running totals is added in order.
        x = self.add(Op::Cast(if op == ReduceOp::Sum { DType::F64 } else { dtype }), x, with_depth(blocks.clone()));
        x = self.add(Op::Scan { op: op.combiner(), axis: 1 }, x, with_depth(blocks.clone()));
        x = self.add(Op::Slice { axis: 1, start: blocks - 1, len: Expr::ONE, step: 1 }, x, with_depth(Expr::ONE));
        self.add(Op::Cast(dtype), x, with_depth(Expr::ONE))
    }

    fn sizes(&self, x: NodeId) -> [Expr; 3] {
        std::array::from_fn(|axis| self.block[x].ty.shape[axis].clone())
    }

    fn reshape(&mut self, x: NodeId, shape: Shape) -> NodeId {
        self.add(Op::Reshape(shape.clone()), x, shape)
    }

    fn add(&mut self, op: Op, x: NodeId, shape: Shape) -> NodeId {
        let dtype = if let Op::Cast(dtype) = op { dtype } else { self.block[x].ty.dtype };
        self.block.push(Node { op, inputs: smallvec![x], ty: Type { dtype, shape }, origin: self.like.origin.clone() })
    }
}
