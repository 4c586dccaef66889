//! Lowers the precision of matrix products, for those who ask.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use crate::base::DType;
use crate::compiler::fuse::Widened;
use crate::graph::{Block, ConstantId, Graph, Node, NodeId, Op, Precision, Type};

/// Gives this `precision` to each product of f32 that it applies to.
pub(crate) fn lower_precision(graph: &mut Graph, precision: Precision) {
    match precision {
        Precision::Full => {}
        Precision::Bf16 => multiply_in_bf16(graph),
        Precision::Tf32 | Precision::Int8 => graph.body.change_each_block(&mut |block| {
            for id in (0..block.nodes.len()).map(NodeId::new) {
                let has_blocks = || Widened::is_summed_along_blocks(block, block[id].inputs[1]);
                if is_f32_product(&block[id]) && (precision == Precision::Tf32 || has_blocks()) {
                    block.nodes[id.index()].op = Op::Contract(precision);
                }
            }
        }),
    }
}

/// Makes each product of f32 round its operands to bf16. A constant weight is rounded by a node of its own, so that
/// constant folding stores it in half the room.
fn multiply_in_bf16(graph: &mut Graph) {
    let weights = weights_to_round(&graph.body);
    graph.body.change_each_block(&mut |original| {
        // For each node that is a rounded weight or a view of one, the same values as bf16.
        let mut halves: FxHashMap<NodeId, NodeId> = FxHashMap::default();
        *original = original.rewrite(|block, _, mut node| {
            if is_f32_product(&node) {
                node.op = Op::Contract(Precision::Bf16);
            }
            let half = node.inputs.first().and_then(|input| halves.get(input)).copied();
            Some(match (&node.op, half) {
                (Op::Constant(constant), _) if weights.contains(constant) => {
                    let whole = block.push(node);
                    let half = push_cast(block, whole, DType::BF16);
                    let rounded = push_cast(block, half, DType::F32);
                    halves.insert(rounded, half);
                    rounded
                }
                // A lookup widens the rows that it takes. Otherwise each call would widen the whole table.
                (Op::Gather { .. }, Some(half)) => {
                    let rows = block.push(on_halves(node, half));
                    push_cast(block, rows, DType::F32)
                }
                (op, Some(half)) if op.is_view() => {
                    let (half, view) = (block.push(on_halves(node.clone(), half)), block.push(node));
                    halves.insert(view, half);
                    view
                }
                _ => block.push(node),
            })
        });
    });
}

fn push_cast(block: &mut Block, input: NodeId, dtype: DType) -> NodeId {
    let Node { ty, origin, .. } = block[input].clone();
    block.push(Node { op: Op::Cast(dtype), inputs: smallvec![input], ty: Type { dtype, ..ty }, origin })
}

/// The same view or lookup, of the bf16 values `half`.
fn on_halves(mut node: Node, half: NodeId) -> Node {
    (node.inputs[0], node.ty.dtype) = (half, DType::BF16);
    node
}

fn is_f32_product(node: &Node) -> bool {
    matches!(node.op, Op::Contract(_)) && node.ty.dtype == DType::F32
}

/// The constants that a product multiplies by, and that only products and lookups read. So a tied embedding is rounded
/// for both of its uses. A weight that any other op reads stays whole, and the product rounds it as it runs, since a
/// rounded copy beside it would take more room, not less.
fn weights_to_round(body: &Block) -> FxHashSet<ConstantId> {
    let (mut multiplied, mut needed_whole) = (FxHashSet::default(), FxHashSet::default());
    body.each_block(&mut |block| {
        // For each node, the constant that it is, or is a view of.
        let mut roots: Vec<Option<ConstantId>> = Vec::with_capacity(block.nodes.len());
        for node in &block.nodes {
            let mut root = None;
            match node.op {
                Op::Constant(constant) => root = Some(constant),
                _ if node.op.is_view() => root = roots[node.inputs[0].index()],
                _ if is_f32_product(node) => multiplied.extend(roots[node.inputs[1].index()]),
                Op::Gather { .. } => {}
                _ => needed_whole.extend(node.inputs.iter().filter_map(|input| roots[input.index()])),
            }
            roots.push(root);
        }
        needed_whole.extend(block.outputs.iter().filter_map(|output| roots[output.index()]));
    });
    &multiplied - &needed_whole
}
