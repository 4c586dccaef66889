//! Keeps values in the order in which they were made, where their users would only permute them back.
//!
//! A convolution works with its channels last, between two permutes. Whatever lies between one convolution and the
//! next is moved inside those permutes, which then cancel. So a whole network is stored with its channels last.

use smallvec::smallvec;

use crate::base::inverse_order;
use crate::graph::{Block, Graph, Node, NodeId, Op, Type};

/// Returns whether anything was moved.
pub(super) fn sink_permutes(graph: &mut Graph) -> bool {
    let mut moved = false;
    graph.body.change_each_block(&mut |original| {
        let orders = orders_worth_keeping(original);
        if orders.iter().any(Option::is_some) {
            moved = true;
            *original = original.rewrite(|block, id, node| match orders[id.index()] {
                Some(order) => Some(under_permute(block, node, order)),
                None => Some(block.push(node)),
            });
        }
    });
    moved
}

/// For each node that is to move, the permute that it moves under.
fn orders_worth_keeping(block: &Block) -> Vec<Option<&[usize]>> {
    let mut made_in: Vec<Option<&[usize]>> = Vec::with_capacity(block.nodes.len());
    for node in &block.nodes {
        made_in.push(match &node.op {
            Op::Permute(order) => Some(order),
            op if commutes(op) => node.inputs.iter().find_map(|input| made_in[input.index()]),
            _ => None,
        });
    }
    let mut kept = vec![None; block.nodes.len()];
    for (id, node) in block.iter().rev() {
        let wanted = match &node.op {
            Op::Permute(order) => Some(inverse_order(order)),
            _ => kept[id.index()].map(<[usize]>::to_vec),
        };
        for input in node.inputs.iter().filter(|&&input| commutes(&block[input].op)) {
            if wanted.is_some() && made_in[input.index()] == wanted.as_deref() {
                kept[input.index()] = made_in[input.index()];
            }
        }
    }
    kept
}

/// Whether the op does the same in any order of the axes.
fn commutes(op: &Op) -> bool {
    op.is_elementwise() || matches!(op, Op::Slice { .. } | Op::Pad { .. } | Op::Concat { .. })
}

fn under_permute(block: &mut Block, mut node: Node, order: &[usize]) -> NodeId {
    let inverse = inverse_order(order);
    let before_permute = |ty: &Type| inverse.iter().map(|&axis| ty.shape[axis].clone()).collect();
    for input in &mut node.inputs {
        *input = block.push_view(Op::Permute(inverse.clone()), *input, before_permute(&block[*input].ty));
    }
    if let Op::Slice { axis, .. } | Op::Pad { axis, .. } | Op::Concat { axis } = &mut node.op {
        *axis = order[*axis];
    }
    let inner = block.push(Node { ty: Type { shape: before_permute(&node.ty), ..node.ty }, ..node.clone() });
    block.push(Node { op: Op::Permute(order.to_vec()), inputs: smallvec![inner], ..node })
}
