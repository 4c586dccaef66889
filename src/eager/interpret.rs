//! Evaluates verified blocks, node by node.

use std::cell::RefCell;

use super::{CustomOp, evaluate, scatter};
use crate::base::{Array, Result, error};
use crate::graph::{Block, Constant, Graph, Node, NodeId, Op, Signature, SymbolValues, store_size};

pub(crate) struct Interpreter<'a> {
    constants: &'a [Constant],
    signature: &'a Signature,
    /// The value of each symbol. Nodes set those that depend on data.
    sizes: RefCell<SymbolValues>,
    /// It is shown each node's results, in blocks within blocks too.
    watch: Option<&'a Watch<'a>>,
}

type Watch<'a> = dyn Fn(&Node, &[Array]) + 'a;

impl<'a> Interpreter<'a> {
    /// `sizes` has the value of every one of the graph's symbols.
    pub fn new(graph: &'a Graph, sizes: &[i64]) -> Interpreter<'a> {
        let signature = &graph.signature;
        debug_assert_eq!(sizes.len(), signature.every_symbol().count());
        Interpreter { constants: &graph.constants, signature, sizes: RefCell::new(sizes.into()), watch: None }
    }

    pub fn watched_by(self, watch: &'a Watch<'a>) -> Interpreter<'a> {
        Interpreter { watch: Some(watch), ..self }
    }

    /// The value of each symbol, after what has been run.
    pub fn sizes(&self) -> SymbolValues {
        self.sizes.borrow().clone()
    }

    /// The value of a node that depends on no input, where the symbols have the values `sizes`.
    pub fn constant_value(block: &Block, node: NodeId, constants: &[Constant], sizes: &[i64]) -> Result<Array> {
        let signature = &Signature::default();
        let interpreter = Interpreter { constants, signature, sizes: RefCell::new(sizes.into()), watch: None };
        Ok(interpreter.run_needed(block, &[], &[node], &block.needed_by(&[node]))?.remove(0))
    }

    /// The values of the nodes `wanted`. Nodes that neither they nor an effect need are skipped.
    pub fn run(&self, block: &Block, inputs: &[Array], wanted: &[NodeId]) -> Result<Vec<Array>> {
        let roots: Vec<NodeId> = wanted.iter().copied().chain(block.effects()).collect();
        self.run_needed(block, inputs, wanted, &block.needed_by(&roots))
    }

    fn run_needed(&self, block: &Block, inputs: &[Array], wanted: &[NodeId], needed: &[bool]) -> Result<Vec<Array>> {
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
        let is_true = |holds: Array| holds.item::<bool>();
        let results = match &node.op {
            Op::Input(number) => Ok(vec![inputs[*number as usize].clone()]),
            Op::Constant(id) => self.constants[id.index()].value().map(|value| vec![value]),
            Op::Result(number) => Ok(vec![operands.swap_remove(*number as usize)]),
            Op::Scatter { axis, combine } => {
                scatter(operands.remove(0), &operands[0], &operands[1], *axis, *combine).map(|result| vec![result])
            }
            Op::Cond(branches) => {
                let branch = &branches[usize::from(!is_true(operands.remove(0))?)];
                self.run(branch, &operands, &branch.outputs)
            }
            Op::While(body) => {
                while is_true(operands.remove(0))? {
                    let next = self.run(body, &operands, &body.outputs)?;
                    operands.splice(..body.outputs.len() - 1, next);
                }
                operands.truncate(body.outputs.len() - 1);
                Ok(operands)
            }
            Op::Call { name, results } => {
                let promised: Option<Vec<_>> =
                    results.iter().map(|ty| Some((ty.dtype, ty.sizes_at(&self.sizes.borrow())?))).collect();
                promised
                    .ok_or_else(|| error!(Limit, "a size overflows"))
                    .and_then(|promised| CustomOp::find(name)?.run(operands, &promised))
            }
            Op::ReadSize(size) => {
                store_size(size, operands[0].item()?, &mut self.sizes.borrow_mut()).map(|()| Vec::new())
            }
            Op::Require(condition) => self.signature.require(condition, &self.sizes.borrow()).map(|()| Vec::new()),
            op => evaluate(op, &operands.iter().collect::<Vec<_>>(), &node.ty, &self.sizes.borrow())
                .map(|result| vec![result]),
        };
        results.map_err(|error| error.at(&node.origin))
    }
}
