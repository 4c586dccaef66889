//! Spells out a contraction, for a device that has no routine for its dtype.

use smallvec::smallvec;

use crate::base::Expr;
use crate::graph::{BinaryOp, Block, Node, NodeId, Op, ReduceOp, Shape, Type};

/// Adds the `contraction` to `block` as a sum over the axis `k` of products of the shape `[.., m, k, n]`.
pub(crate) fn sum_of_products(block: &mut Block, contraction: Node) -> NodeId {
    let Node { inputs, ty, origin, .. } = contraction;
    let k = ty.rank() - 1;
    let (m, n) = (k - 1, k + 1);
    let mut whole = block[inputs[0]].ty.shape.clone();
    whole.push(ty.shape[k].clone());
    let with_one_at = |axis: usize| -> Shape {
        let mut shape = whole.clone();
        shape[axis] = Expr::ONE;
        shape
    };

    let [left, right] = [(inputs[0], n), (inputs[1], m)].map(|(operand, missing_axis)| {
        let aligned = block.push_view(Op::Reshape(with_one_at(missing_axis)), operand, with_one_at(missing_axis));
        block.push_view(Op::Broadcast(whole.clone()), aligned, whole.clone())
    });
    let products = block.push(Node {
        op: Op::Binary(BinaryOp::Mul),
        inputs: smallvec![left, right],
        ty: Type { dtype: ty.dtype, shape: whole.clone() },
        origin,
    });
    let sums = block.push_view(Op::Reduce { op: ReduceOp::Sum, axis: k }, products, with_one_at(k));
    block.push_view(Op::Reshape(ty.shape.clone()), sums, ty.shape)
}
