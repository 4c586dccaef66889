//! Inlines a finished graph into the trace, by applying its nodes again.

use super::{cond, while_loop};
use crate::base::{Condition, Expr, Result, Symbol, bail, ensure};
use crate::eager::CustomOp;
use crate::graph::{Block, Constant, Facts, Graph, Op, TensorSpec, token_paths};
use crate::ops::call_custom;
use crate::tensor::tape::no_grad;
use crate::tensor::trace::{Subgraph, captured};
use crate::tensor::tree::{Leaves, Snapshot};
use crate::tensor::{Ambient, Dim, Tensor, apply};

/// The graph's results for `call`, which has its arguments and its globals, and the values of its symbols. Its guards
/// become the trace's. Nothing goes on the tape, since a graph does not say what was detached.
///
/// Unless it `is_last_resort`, a guard chooses between variants, and so must be decided and not just required.
pub(crate) fn inline(graph: &Graph, call: &Snapshot, is_last_resort: bool) -> Result<(Snapshot, Vec<Dim>)> {
    let (signature, pattern) = (&graph.signature, &graph.signature.arguments);
    let names = signature.symbol_names();
    if let Some(at) = pattern.tokens.iter().zip(&call.tokens).position(|(a, b)| a != b) {
        let path = token_paths("args", &pattern.tokens).swap_remove(at);
        bail!(Guard, "{path} is {}, but the function was compiled for {}", call.tokens[at], pattern.tokens[at]);
    }
    let (mut given, mut inputs) = (Vec::new(), Vec::new());
    for (tensor, spec) in call.leaves.tensors.iter().zip(&pattern.tensors) {
        let ty = tensor.ty()?;
        let fits = (ty.dtype, ty.rank()) == (spec.ty.dtype, spec.ty.rank());
        ensure!(
            fits,
            Guard,
            "{}{} is not the {} that it was compiled for",
            ty.dtype,
            Ambient.show_shape(&ty.shape),
            spec.ty.show(&names)
        );
        given.extend(ty.shape);
        inputs.push(spec.order.as_ref().map_or_else(|| tensor.clone(), |order| tensor.permute(order)));
    }
    given.extend(call.leaves.dims.iter().map(|dim| dim.expr()).collect::<Result<Vec<_>>>()?);

    let value_of = |symbol: Symbol| {
        pattern.sizes().zip(&given).find_map(|(size, actual)| {
            let (_, factor, offset) = size.as_multiple().filter(|own| symbol == Symbol::Size(own.0 as u32))?;
            Some((actual - offset).div_floor(&Expr::Const(factor)))
        })
    };
    let shapes = pattern.sizes().zip(&given).map(|(size, value)| Condition::equal(&size.substitute(&value_of), value));
    let ranges = (0..).zip(&signature.symbols).flat_map(|(id, symbol)| {
        let value = value_of(Symbol::Size(id)).expect("the verifier has found each symbol");
        [Condition::at_most(&Expr::Const(symbol.min), &value), Condition::at_most(&value, &Expr::Const(symbol.max))]
    });
    let guards = signature.guards.iter().map(|guard| guard.condition.substitute(&value_of));
    let conditions: Vec<Condition> = shapes.chain(ranges).chain(guards).collect();
    let mut accepted = conditions.iter().all(|condition| condition.settled() != Some(false));
    for condition in conditions {
        accepted = accepted && if is_last_resort { Ambient.require(condition) } else { Ambient::decide(condition)? };
    }
    ensure!(
        accepted,
        Guard,
        "sizes {} fail the guards of a function for {}",
        Ambient.show_shape(&given),
        pattern.show(&names)
    );

    // The graph's ops count on the very sizes that it was traced with, such as a 1 to broadcast.
    let as_traced = |(input, spec): (&Tensor, &TensorSpec)| {
        input.reshape_to(spec.stored().shape.iter().map(|size| size.substitute(&value_of)).collect())
    };
    let inputs = inputs.iter().zip(&pattern.tensors).map(as_traced).collect::<Result<Vec<_>>>()?;
    let tensors = no_grad(|| Replay { constants: &graph.constants, value_of: &value_of }.block(&graph.body, &inputs));
    let tensors = tensors.iter().map(Tensor::detach).collect();
    let symbols = (0..names.len() as u32).filter_map(|id| value_of(Symbol::Size(id))).map(Dim::of).collect();
    let dims = signature.results.dims.iter().map(|dim| Dim::of(dim.substitute(&value_of))).collect();
    Ok((Snapshot { tokens: signature.results.tokens.clone(), leaves: Leaves { tensors, dims } }, symbols))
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
