//! Gathers the checks of sizes, since no kernel reaches across one.

use crate::graph::{Block, Graph, NodeId, Op};

/// Moves each `Require` up to the last `ReadSize` before it, or to the start of its block, and drops those that always
/// hold. A block has no branch of its own, so a call that gets to the one gets to the other.
pub(super) fn hoist_requirements(graph: &mut Graph) {
    graph.body.change_each_block(&mut |block| {
        if block.effects().next().is_some() {
            *block = hoisted(block);
        }
    });
}

fn hoisted(block: &Block) -> Block {
    // Each node is sorted by how many sizes have been read, and within that by its kind.
    let (mut order, mut reads) = (Vec::new(), 0);
    for (id, node) in block.iter() {
        reads += usize::from(matches!(node.op, Op::ReadSize(_)));
        match &node.op {
            Op::ReadSize(_) => order.push((reads, 0, id)),
            Op::Require(condition) if condition.settled() == Some(true) => {}
            Op::Require(_) => order.push((reads, 1, id)),
            _ => order.push((reads, 2, id)),
        }
    }
    order.sort_unstable();

    let (mut sorted, mut renumbered) = (Block::default(), vec![NodeId(0); block.nodes.len()]);
    for (.., id) in order {
        let mut node = block[id].clone();
        node.inputs.iter_mut().for_each(|input| *input = renumbered[input.index()]);
        renumbered[id.index()] = sorted.push(node);
    }
    sorted.outputs = block.outputs.iter().map(|output| renumbered[output.index()]).collect();
    sorted
}
