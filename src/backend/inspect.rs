//! A graph as a back end sees it.

use std::fmt;

use super::Inputs;
use crate::base::{Array, DType, Result, ensure, error};
use crate::eager::Interpreter;
use crate::graph::{Graph, NodeId, Op};
use crate::tensor::Tensor;

/// One node of a [`Graph`]. A `cond`, a `while` or a custom op is one node with several results, which the
/// `result` nodes after it pick from. A `read_size` or a `require` has no result, but later nodes' sizes rely on it, so
/// a back end must [run](Node::run) each in its turn.
#[derive(Clone, Copy)]
pub struct Node<'g> {
    graph: &'g Graph,
    id: NodeId,
}

impl Graph {
    /// The nodes, each after its operands. A node's number is its position here.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = Node<'_>> {
        (0..self.body.nodes.len()).map(|number| Node { graph: self, id: NodeId::new(number) })
    }

    /// The numbers of the nodes that a back end returns.
    pub fn outputs(&self) -> Vec<usize> {
        self.body.outputs.iter().map(|id| id.index()).collect()
    }

    /// Computes the outputs in eager mode.
    pub fn run(&self, inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
        let arrays = inputs.arrays_for(self)?;
        self.interpret(inputs, |interpreter| interpreter.run(&self.body, &arrays, &self.body.outputs))
    }

    /// Runs nodes at the sizes of a call, to which it adds those that they read.
    fn interpret(
        &self,
        inputs: &Inputs<'_>,
        work: impl FnOnce(&Interpreter<'_>) -> Result<Vec<Array>>,
    ) -> Result<Vec<Tensor>> {
        let interpreter = Interpreter::new(self, &inputs.every_size());
        let results = work(&interpreter)?;
        *inputs.every_size() = interpreter.sizes();
        Ok(results.into_iter().map(Tensor::real).collect())
    }

    /// The graph after the compiler's passes. It takes the same inputs.
    #[cfg(feature = "compiler")]
    pub fn optimized(&self) -> Result<Graph> {
        crate::compiler::optimize(self)
    }
}

impl<'g> Node<'g> {
    /// The primitive, as the graph prints it: `add`, `contract`, `sum` and so on. Later versions may have more, and
    /// may make an op of other primitives, so leave what you do not know to [`run`](Node::run).
    pub fn op(&self) -> String {
        self.node().op.name()
    }

    /// The numbers of the nodes that it uses.
    pub fn operands(&self) -> Vec<usize> {
        self.node().inputs.iter().map(|id| id.index()).collect()
    }

    /// The axis along which it works, or the new order of the axes for a `permute`.
    pub fn axes(&self) -> &'g [usize] {
        match &self.node().op {
            Op::Permute(order) => order,
            Op::Slice { axis, .. }
            | Op::Concat { axis }
            | Op::Reduce { axis, .. }
            | Op::Gather { axis }
            | Op::Window { axis, .. }
            | Op::Pad { axis, .. }
            | Op::Scan { axis, .. }
            | Op::Scatter { axis, .. } => std::slice::from_ref(axis),
            _ => &[],
        }
    }

    /// The dtype of its result, unless it has several.
    pub fn dtype(&self) -> Option<DType> {
        (!self.node().op.has_several_results()).then_some(self.node().ty.dtype)
    }

    /// The shape of its result in one call. It is an error if it has several.
    pub fn dims(&self, inputs: &Inputs<'_>) -> Result<Vec<usize>> {
        ensure!(!self.node().op.has_several_results(), Argument, "{self:?} has several results");
        self.node()
            .ty
            .sizes_at(&inputs.every_size())
            .map(|sizes| sizes.to_vec())
            .ok_or_else(|| error!(Limit, "a size overflows"))
    }

    /// The file and line that made it.
    pub fn location(&self) -> (&'g str, u32) {
        (&self.node().origin.site.file, self.node().origin.site.line)
    }

    /// Computes this node alone in eager mode, for a back end that handles only some ops itself. `operands` is
    /// every result of each of its operands, in order.
    pub fn run(&self, inputs: &Inputs<'_>, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let given = inputs.arrays_for(self.graph)?;
        let arrays = operands.iter().map(|operand| operand.clone().into_array()).collect::<Result<Vec<_>>>()?;
        self.graph.interpret(inputs, |interpreter| {
            let (Graph { signature, body, .. }, sizes) = (self.graph, interpreter.sizes());
            let sources = self.node().inputs.iter().map(|&id| &body[id]);
            let types = sources.flat_map(|source| source.op.results().unwrap_or_else(|| vec![source.ty.clone()]));
            let fits = types
                .map(|ty| (ty.dtype, ty.sizes_at(&sizes)))
                .eq(arrays.iter().map(|array| (array.dtype(), Some(array.shape().into()))));
            ensure!(fits, Argument, "the operands of {self:?} are not of the types that the graph gives them");

            // The node stays in bounds only if the conditions before it hold, and a back end may have skipped those.
            if signature.derived.iter().any(|derived| derived.formula.is_none()) {
                for earlier in body.nodes[..self.id.index()].iter().filter(|own| matches!(own.op, Op::Require(_))) {
                    interpreter.node(earlier, &[], Vec::new())?;
                }
            }
            interpreter.node(self.node(), &given, arrays)
        })
    }

    fn node(&self) -> &'g crate::graph::Node {
        &self.graph.body[self.id]
    }
}

impl fmt::Debug for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{} = {}", self.id.0, self.op())
    }
}
