//! Applies the nodes of a finished block again, so that the trace in hand records them.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::{cond, while_loop};
use crate::base::{Expr, Result, Symbol, ensure};
use crate::eager::CustomOp;
use crate::graph::{Block, Constant, Facts, Graph, NodeId, Op};
use crate::ops::call_custom;
use crate::tensor::trace::{self, Subgraph, captured, read_size};
use crate::tensor::{Ambient, Tensor, apply};

/// The outputs of a graph. `symbols` has each of its symbols in terms of this trace's, and gains those that it reads.
pub(crate) fn replay_graph(graph: &Graph, inputs: &[Tensor], symbols: &mut [Option<Expr>]) -> Vec<Tensor> {
    let known = symbols.iter().enumerate().filter_map(|(id, value)| Some((id, value.clone()?)));
    let replay = Replay { constants: &graph.constants, symbols: RefCell::new(known.collect()) };
    let outputs = replay.block(&graph.body, inputs, &[]);
    graph.sizes_read().for_each(|id| symbols[id] = replay.symbols.borrow().get(&id).cloned());
    outputs
}

/// The outputs of a subgraph of this trace. Nodes whose values are `known` are not computed.
pub(super) fn replay(subgraph: &Subgraph, parameters: &[Tensor], known: &[(NodeId, Tensor)]) -> Vec<Tensor> {
    Replay { constants: &subgraph.constants, symbols: RefCell::default() }.block(
        &subgraph.block,
        &[parameters, &subgraph.captures].concat(),
        known,
    )
}

struct Replay<'a> {
    constants: &'a [Constant],
    /// What stands for each of the block's symbols in this trace, where that is another expression.
    symbols: RefCell<FxHashMap<usize, Expr>>,
}

impl Replay<'_> {
    fn block(&self, block: &Block, inputs: &[Tensor], known: &[(NodeId, Tensor)]) -> Vec<Tensor> {
        let mut values: Vec<Vec<Tensor>> = Vec::with_capacity(block.nodes.len());
        let known: FxHashMap<NodeId, Tensor> = known.iter().cloned().collect();
        let needed = block.needed_but_for(&|id| known.contains_key(&id));
        for ((id, node), needed) in block.iter().zip(needed) {
            if !needed || known.contains_key(&id) {
                values.push(known.get(&id).cloned().into_iter().collect());
                continue;
            }
            let operands: Vec<Tensor> = node.inputs.iter().flat_map(|id| values[id.index()].clone()).collect();
            let count = node.op.results().map_or(1, |results| results.len());
            match self.node(&node.op, inputs, &operands) {
                Ok(results) => values.push(results),
                // What follows an effect means nothing without it, and no result may be there to carry the error.
                Err(error) if node.op.is_effect() => {
                    let error = error.at(&node.origin);
                    if block.outputs.is_empty() {
                        trace::defer(error.clone());
                    }
                    return vec![Tensor::failed(error); block.outputs.len()];
                }
                Err(error) => values.push(vec![Tensor::failed(error); count]),
            }
        }
        block.outputs.iter().map(|id| values[id.index()][0].clone()).collect()
    }

    fn value_of(&self, symbol: Symbol) -> Option<Expr> {
        self.symbols.borrow().get(&symbol.size_id()?).cloned()
    }

    fn node(&self, op: &Op, inputs: &[Tensor], operands: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(match op {
            Op::Input(number) => vec![inputs[*number as usize].clone()],
            Op::Constant(id) => vec![captured(&self.constants[id.index()])?],
            Op::Result(number) => vec![operands[*number as usize].clone()],
            Op::Call { name, .. } => call_custom(CustomOp::find(name)?, operands)?,
            Op::Cond([first, second]) => cond(
                &operands[0],
                || self.block(first, &operands[1..], &[]),
                || self.block(second, &operands[1..], &[]),
            ),
            Op::While(body) => {
                let (state, captures) = operands.split_at(body.outputs.len());
                let step = |state: Vec<Tensor>| self.block(body, &[&state[1..], captures].concat(), &[]);
                while_loop(state.to_vec(), |state| state[0].clone(), step).split_off(1)
            }
            Op::ReadSize(size) => {
                let own = read_size(&operands[0], size.range())?;
                self.symbols.borrow_mut().extend(op.size_read().map(|id| (id, own)));
                Vec::new()
            }
            Op::Require(condition) => {
                let condition = condition.substitute(&|symbol| self.value_of(symbol));
                ensure!(Ambient.require(condition), Shape, "the sizes of this call never fit it");
                Vec::new()
            }
            _ => {
                let mut op = op.clone();
                op.substitute(&|symbol| self.value_of(symbol));
                vec![apply(op, &operands.iter().collect::<Vec<_>>())?]
            }
        })
    }
}
