//! Which nodes are computed from some of a block's inputs.

use super::{Block, Op};

impl Block {
    /// For each node, whether it is computed from an input whose number `is_source`. Each result of a branch or a loop
    /// counts alone.
    pub fn reached_from(&self, is_source: &dyn Fn(usize) -> bool) -> Vec<bool> {
        let mut reached: Vec<bool> = Vec::with_capacity(self.nodes.len());
        // For each branch or loop, whether each of its results is reached. For any other node it is empty.
        let mut results: Vec<Vec<bool>> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let operands: Vec<bool> = node.inputs.iter().map(|input| reached[input.index()]).collect();
            reached.push(match node.op {
                Op::Input(number) => is_source(number as usize),
                Op::Result(number) => {
                    results[node.inputs[0].index()].get(number as usize).map_or(operands[0], |own| *own)
                }
                _ => operands.contains(&true),
            });
            results.push(match &node.op {
                Op::Cond([first, second]) => {
                    let is_given = |number: usize| operands[1 + number];
                    let both = first.outputs_reached(&is_given).into_iter().zip(second.outputs_reached(&is_given));
                    both.map(|(first, second)| operands[0] || first || second).collect()
                }
                Op::While(body) => body.state_reached(operands),
                _ => Vec::new(),
            });
        }
        reached
    }

    /// Like [`Block::reached_from`], for each output.
    pub fn outputs_reached(&self, is_source: &dyn Fn(usize) -> bool) -> Vec<bool> {
        let reached = self.reached_from(is_source);
        self.outputs.iter().map(|output| reached[output.index()]).collect()
    }

    /// Whether each result is reached, of a loop with this body and these `operands`.
    fn state_reached(&self, mut operands: Vec<bool>) -> Vec<bool> {
        loop {
            let before = operands.clone();
            for (own, next) in operands.iter_mut().zip(self.outputs_reached(&|number| before[1 + number])) {
                *own |= next;
            }
            if operands == before {
                // The number of steps counts for all of them.
                return operands[1..self.outputs.len()].iter().map(|own| *own || operands[0]).collect();
            }
        }
    }
}
