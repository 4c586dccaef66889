//! Drops the nodes and constants that no output or effect needs.

use crate::graph::{ConstantId, Graph, Op};

pub(super) fn remove(graph: &mut Graph) {
    let mut kept = Vec::new();
    let mut renumbered = vec![None; graph.constants.len()];
    graph.body.change_each_block(&mut |original| {
        let needed = original.needed();
        *original = original.rewrite(|block, id, mut node| {
            if !needed[id.index()] {
                return None;
            }
            if let Op::Constant(constant) = &mut node.op {
                *constant = *renumbered[constant.index()].get_or_insert_with(|| {
                    kept.push(graph.constants[constant.index()].clone());
                    ConstantId::new(kept.len() - 1)
                });
            }
            Some(block.push(node))
        });
    });
    graph.constants = kept;
}
