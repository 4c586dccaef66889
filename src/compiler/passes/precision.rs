//! Lowers the precision of matrix products, for those who ask.

use smallvec::smallvec;

use crate::base::DType;
use crate::graph::{Block, Graph, Node, NodeId, Op, Precision, Type};

/// The most views that are followed from a product to its weight.
const MOST_VIEWS: usize = 16;

/// Makes each product of f32 round its operands to bf16. A constant weight is rounded by a node of its own, so that
/// constant folding stores it in half the room.
pub(crate) fn multiply_in_bf16(graph: &mut Graph) {
    graph.body.change_each_block(&mut |original| {
        *original = original.rewrite(|block, _, mut node| {
            if node.op == Op::Contract(Precision::Full) && node.ty.dtype == DType::F32 {
                node.op = Op::Contract(Precision::Bf16);
                node.inputs[1] = rounded_weight(block, node.inputs[1]).unwrap_or(node.inputs[1]);
            }
            Some(block.push(node))
        });
    });
}

fn rounded_weight(block: &mut Block, matrix: NodeId) -> Option<NodeId> {
    let viewed = |&id: &NodeId| block[id].op.is_view().then(|| block[id].inputs[0]);
    let mut views: Vec<NodeId> = std::iter::successors(Some(matrix), viewed).take(MOST_VIEWS).collect();
    let weight = views.pop().filter(|&id| matches!(block[id].op, Op::Constant(_)))?;
    let rounded = [DType::BF16, DType::F32].into_iter().fold(weight, |input, dtype| {
        let Node { ty, origin, .. } = block[input].clone();
        block.push(Node { op: Op::Cast(dtype), inputs: smallvec![input], ty: Type { dtype, ..ty }, origin })
    });
    Some(
        views
            .into_iter()
            .rev()
            .fold(rounded, |input, view| block.push(Node { inputs: smallvec![input], ..block[view].clone() })),
    )
}
