//! The verifier. A graph that passes it has these invariants:
//!
//! 1. Each pattern is whole trees, with one spec for each tensor and one value for each `Dim`.
//! 2. Each symbol stands alone somewhere among the arguments, so that a call gives it a value.
//! 3. Expressions mention only the graph's symbols, with the bounds that the signature checks.
//! 4. A node uses only earlier nodes, and has the type that its op's rule gives.
//! 5. Whatever a rule needs of sizes is proved by their bounds, or is one of the guards.
//! 6. Inputs, constants and outputs have the types that the signature and the data have.
//!
//! So when the guards hold, every index that a view computes is inside its tensor.

use rustc_hash::FxHashSet;

use super::{Block, Facts, Graph, Node, Op, Pattern, Token, Type, infer};
use crate::base::{Atom, Condition, ErrorKind, Expr, Result, Symbol, ensure, error};

impl Graph {
    /// Checks that the graph is well formed and well typed.
    pub fn verify(&self) -> Result<()> {
        let signature = &self.signature;
        let guards = signature.guards.iter().map(|guard| &guard.condition).collect();
        let mut verifier = Verifier { graph: self, guards, names: signature.symbol_names() };
        verifier.run().map_err(|error| error.about("invalid graph").with_kind(ErrorKind::Format))
    }
}

struct Verifier<'a> {
    graph: &'a Graph,
    guards: FxHashSet<&'a Condition>,
    names: Vec<String>,
}

impl Facts for Verifier<'_> {
    fn require(&mut self, condition: Condition) -> bool {
        self.guards.contains(&condition) || condition.settled() == Some(true)
    }

    fn show(&self, size: &Expr) -> String {
        size.show(&self.names)
    }
}

impl Verifier<'_> {
    fn run(&mut self) -> Result<()> {
        let signature = &self.graph.signature;
        self.pattern(&signature.arguments)?;
        self.pattern(&signature.results)?;
        let alone: FxHashSet<Symbol> = signature.arguments.sizes().filter_map(Expr::as_symbol).collect();
        for (id, name) in self.names.iter().enumerate() {
            ensure!(alone.contains(&Symbol::Size(id as u32)), Format, "no argument gives the size {name}");
        }
        signature.guards.iter().try_for_each(|guard| self.expr(guard.condition.expr()))?;

        let inputs: Vec<Type> = signature.arguments.tensors.iter().map(|spec| spec.stored()).collect();
        let outputs = self.block(&self.graph.body, &inputs)?;
        let promised = signature.results.tensors.iter().map(|spec| spec.stored());
        ensure!(promised.eq(outputs), Format, "the outputs are not those of the signature");
        Ok(())
    }

    fn pattern(&self, pattern: &Pattern) -> Result<()> {
        let mut owed = 0usize;
        for token in &pattern.tokens {
            owed = owed.saturating_sub(1).saturating_add(token.children());
        }
        let count = |kind: Token<'_>| pattern.tokens.iter().filter(|token| **token == kind).count();
        let whole =
            owed == 0 && count(Token::Tensor) == pattern.tensors.len() && count(Token::Dim) == pattern.dims.len();
        ensure!(whole, Format, "a tree of arguments or results is not whole");
        for spec in &pattern.tensors {
            let is_order =
                |order: &Vec<usize>| order.len() == spec.ty.rank() && (0..order.len()).all(|a| order.contains(&a));
            ensure!(spec.order.as_ref().is_none_or(is_order), Format, "{:?} is not an order of axes", spec.order);
        }
        pattern.sizes().try_for_each(|size| self.expr(size))
    }

    fn expr(&self, expr: &Expr) -> Result<()> {
        let symbols = &self.graph.signature.symbols;
        let foreign = expr.any_atom(&mut |atom| match atom {
            Atom::Var { symbol: Symbol::Size(id), min, max } => {
                symbols.get(*id as usize).is_none_or(|own| own.min != *min || Expr::Const(own.max) != *max)
            }
            Atom::Var { .. } => true,
            Atom::Div(..) | Atom::Min(..) | Atom::Max(..) => false,
        });
        ensure!(!foreign, Format, "{expr} mentions a size that the graph does not have");
        Ok(())
    }

    /// Returns the types of the block's outputs.
    fn block(&mut self, block: &Block, inputs: &[Type]) -> Result<Vec<Type>> {
        for (id, node) in block.iter() {
            let earlier = &block.nodes[..id.index()];
            self.node(node, earlier, inputs).map_err(|error| error.about(format_args!("node %{}", id.0)))?;
        }
        let output = |id: &super::NodeId| block.nodes.get(id.index()).map(|node| node.ty.clone());
        block.outputs.iter().map(output).collect::<Option<_>>().ok_or_else(|| error!(Format, "an output is no node"))
    }

    fn node(&mut self, node: &Node, earlier: &[Node], inputs: &[Type]) -> Result<()> {
        let operands: Option<Vec<&Type>> = node.inputs.iter().map(|id| Some(&earlier.get(id.index())?.ty)).collect();
        let operands = operands.ok_or_else(|| error!(Format, "it uses a later node"))?;
        node.ty.shape.iter().try_for_each(|size| self.expr(size))?;
        if let Op::Size(expr) | Op::Slice { start: expr, .. } = &node.op {
            self.expr(expr)?;
        }
        let expected = match &node.op {
            Op::Input(number) if operands.is_empty() => inputs.get(*number as usize).cloned(),
            Op::Constant(id) if operands.is_empty() => self.graph.constants.get(id.index()).map(Type::of),
            op => Some(infer(op, &operands, self)?),
        };
        let expected = expected.ok_or_else(|| error!(Format, "there is no such input or constant"))?;
        let (stated, names) = (&node.ty, &self.names);
        ensure!(expected == *stated, Format, "its type is {}, not {}", expected.show(names), stated.show(names));
        Ok(())
    }
}
