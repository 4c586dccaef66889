//! Merges the equal stacks of a loop.
//!
//! A scan stacks each of its outputs by a scatter into a value that it carries. The way back through a recurrent layer stacks
//! the gradient of its gates twice: as that of its items, and as a factor of a weight's.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::graph::{Block, Graph, Node, NodeId, Op};

/// Returns whether anything was merged. A loop's body then has twin inputs, until common subexpressions are merged again.
pub(super) fn merge(graph: &mut Graph) -> bool {
    let mut merged = false;
    graph.body.change_each_block(&mut |original| {
        let loops: FxHashMap<NodeId, Renumbering> =
            original.iter().filter_map(|(id, node)| Some((id, Renumbering::of(node)?))).collect();
        if loops.is_empty() {
            return;
        }
        merged = true;
        *original = original.rewrite(|block, id, mut node| {
            if let Some(renumbering) = loops.get(&id) {
                renumbering.apply(&mut node);
            } else if let Op::Result(number) = &mut node.op
                && let Some(renumbering) = loops.get(&original[id].inputs[0])
            {
                *number = renumbering.numbers[*number as usize];
            }
            Some(block.push(node))
        });
    });
    merged
}

/// Each table has an entry for each input of a loop's body.
struct Renumbering {
    numbers: Vec<u32>,
    is_kept: Vec<bool>,
}

impl Renumbering {
    /// That of a loop in which two values start equal, and get the same write at each step.
    fn of(node: &Node) -> Option<Renumbering> {
        let Op::While(body) = &node.op else { return None };
        let (mut stacks, mut numbers, mut is_kept, mut next) = (FxHashMap::default(), Vec::new(), Vec::new(), 0);
        // The loop's first operand is its condition, and so is the body's first output.
        for (input, first) in (0..).zip(&node.inputs[1..]) {
            let write = body.outputs.get(1 + input as usize).map(|&output| &body[output]);
            let write =
                write.filter(|own| matches!(own.op, Op::Scatter { .. }) && body[own.inputs[0]].op == Op::Input(input));
            let number = write.map_or(next, |own| *stacks.entry((first, &own.op, &own.inputs[1..])).or_insert(next));
            numbers.push(number);
            is_kept.push(number == next);
            next += u32::from(number == next);
        }
        is_kept.contains(&false).then_some(Renumbering { numbers, is_kept })
    }

    fn apply(&self, node: &mut Node) {
        let Op::While(body) = &mut node.op else { unreachable!("it is a loop") };
        let Block { nodes, outputs } = Arc::make_mut(body);
        for own in nodes {
            if let Op::Input(number) = &mut own.op {
                *number = self.numbers[*number as usize];
            }
        }
        let kept = |ids: &[NodeId]| {
            let is_kept = [true].iter().chain(&self.is_kept);
            ids.iter().zip(is_kept).filter_map(|(&id, is_kept)| is_kept.then_some(id)).collect::<Vec<_>>()
        };
        *outputs = kept(outputs);
        node.inputs = kept(&node.inputs).into();
    }
}
