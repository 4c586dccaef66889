//! Applies the nodes of a finished block again, so that the trace in hand records them.

use super::{cond, while_loop};
use crate::base::{Expr, Result, Symbol};
use crate::eager::CustomOp;
use crate::graph::{Block, Constant, Graph, Op};
use crate::ops::call_custom;
use crate::tensor::trace::{Subgraph, captured};
use crate::tensor::{Tensor, apply};

/// The outputs of a graph. `value_of` gives each of its symbols in terms of this trace's.
pub(crate) fn replay_graph(graph: &Graph, inputs: &[Tensor], value_of: &dyn Fn(Symbol) -> Option<Expr>) -> Vec<Tensor> {
    Replay { constants: &graph.constants, value_of }.block(&graph.body, inputs)
}

/// The outputs of a subgraph of this trace.
pub(super) fn replay(subgraph: &Subgraph, parameters: &[Tensor]) -> Vec<Tensor> {
    Replay { constants: &subgraph.constants, value_of: &|_| None }
        .block(&subgraph.block, &[parameters, &subgraph.captures].concat())
}

struct Replay<'a> {
    constants: &'a [Constant],
    value_of: &'a dyn Fn(Symbol) -> Option<Expr>,
}

impl Replay<'_> {
    fn block(&self, block: &Block, inputs: &[Tensor]) -> Vec<Tensor> {
        let mut values: Vec<Vec<Tensor>> = Vec::with_capacity(block.nodes.len());
        let needed = block.needed_by(&block.outputs);
        for (node, needed) in block.nodes.iter().zip(needed) {
            if !needed {
                values.push(Vec::new());
                continue;
            }
            let operands: Vec<Tensor> = node.inputs.iter().flat_map(|id| values[id.index()].clone()).collect();
            let count = node.op.results().map_or(1, |results| results.len());
            values.push(
                self.node(&node.op, inputs, &operands).unwrap_or_else(|error| vec![Tensor::failed(error); count]),
            );
        }
        block.outputs.iter().map(|id| values[id.index()][0].clone()).collect()
    }

    fn node(&self, op: &Op, inputs: &[Tensor], operands: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(match op {
            Op::Input(number) => vec![inputs[*number as usize].clone()],
            Op::Constant(id) => vec![captured(&self.constants[id.index()])?],
            Op::Result(number) => vec![operands[*number as usize].clone()],
            Op::Call { name, .. } => call_custom(CustomOp::find(name)?, operands)?,
            Op::Cond([first, second]) => {
                cond(&operands[0], || self.block(first, &operands[1..]), || self.block(second, &operands[1..]))
            }
            Op::While(body) => {
                let (state, captures) = operands.split_at(body.outputs.len());
                let step = |state: Vec<Tensor>| self.block(body, &[&state[1..], captures].concat());
                while_loop(state.to_vec(), |state| state[0].clone(), step).split_off(1)
            }
            _ => {
                let mut op = op.clone();
                op.substitute(self.value_of);
                vec![apply(op, &operands.iter().collect::<Vec<_>>())?]
            }
        })
    }
}
