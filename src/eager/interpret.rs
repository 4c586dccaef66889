//! Evaluates verified blocks, node by node.

use super::{CustomOp, evaluate, scatter};
use crate::base::{Array, Result, error};
use crate::graph::{Block, Constant, Node, NodeId, Op};

pub(crate) struct Interpreter<'a> {
    pub constants: &'a [Constant],
    /// The value of each symbol.
    pub sizes: &'a [i64],
    /// It is shown each node's results, in blocks within blocks too.
    pub watch: Option<&'a Watch<'a>>,
}

type Watch<'a> = dyn Fn(&Node, &[Array]) + 'a;

impl<'a> Interpreter<'a> {
    pub fn new(constants: &'a [Constant], sizes: &'a [i64]) -> Interpreter<'a> {
        Interpreter { constants, sizes, watch: None }
    }

    /// The values of the nodes `wanted`. Nodes that they do not need are skipped.
    pub fn run(&self, block: &Block, inputs: &[Array], wanted: &[NodeId]) -> Result<Vec<Array>> {
        let needed = block.needed_by(wanted);
        let live = || block.iter().filter(|(id, _)| needed[id.index()]);
        let mut uses = vec![0usize; block.nodes.len()];
        live().flat_map(|(_, node)| &node.inputs).chain(wanted).for_each(|id| uses[id.index()] += 1);

        // A value is released by its last use, so that a scatter can take it over.
        let mut values: Vec<Vec<Array>> = vec![Vec::new(); block.nodes.len()];
        let mut fetch = |values: &mut [Vec<Array>], id: &NodeId| {
            uses[id.index()] -= 1;
            if uses[id.index()] == 0 { std::mem::take(&mut values[id.index()]) } else { values[id.index()].clone() }
        };
        for (id, node) in live() {
            let operands = node.inputs.iter().flat_map(|id| fetch(&mut values, id)).collect();
            values[id.index()] = self.node(node, inputs, operands)?;
            self.watch.iter().for_each(|watch| watch(node, &values[id.index()]));
        }
        Ok(wanted.iter().flat_map(|id| fetch(&mut values, id)).collect())
    }

    /// The node's results, of which most have one. The operands of `Result` are all the results of its op.
    pub fn node(&self, node: &Node, inputs: &[Array], mut operands: Vec<Array>) -> Result<Vec<Array>> {
        let is_true = |holds: Array| holds.view::<bool>()[[]];
        let results = match &node.op {
            Op::Input(number) => Ok(vec![inputs[*number as usize].clone()]),
            Op::Constant(id) => self.constants[id.index()].value().map(|value| vec![value]),
            Op::Result(number) => Ok(vec![operands.swap_remove(*number as usize)]),
            Op::Scatter { axis, combine } => {
                scatter(operands.remove(0), &operands[0], &operands[1], *axis, *combine).map(|result| vec![result])
            }
            Op::Cond(branches) => {
                let branch = &branches[usize::from(!is_true(operands.remove(0)))];
                self.run(branch, &operands, &branch.outputs)
            }
            Op::While(body) => {
                while is_true(operands.remove(0)) {
                    let next = self.run(body, &operands, &body.outputs)?;
                    operands.splice(..body.outputs.len() - 1, next);
                }
                operands.truncate(body.outputs.len() - 1);
                Ok(operands)
            }
            Op::Call { name, results } => {
                let promised: Option<Vec<_>> =
                    results.iter().map(|ty| Some((ty.dtype, ty.sizes_at(self.sizes)?))).collect();
                promised
                    .ok_or_else(|| error!(Limit, "a size overflows"))
                    .and_then(|promised| CustomOp::find(name)?.run(operands, &promised))
            }
            op => evaluate(op, &operands.iter().collect::<Vec<_>>(), &node.ty, self.sizes).map(|result| vec![result]),
        };
        results.map_err(|error| error.at(&node.origin))
    }
}
