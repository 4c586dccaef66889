//! The verifier. A graph that passes it has these invariants:
//!
//! 1. Each pattern is whole trees, with one spec for each tensor and one value for each `Dim`.
//! 2. Each symbol has a value before it is mentioned. A multiple of it plus a number is a size of an argument, or it
//!    has a formula in earlier symbols, or one node reads it, and then only the rest of that node's block mentions it.
//! 3. Expressions are canonical, and mention only the graph's symbols, with the bounds that the signature checks.
//! 4. A node uses only earlier nodes, and has the type that its op's rule gives, or equal sizes by other names.
//! 5. Whatever a rule needs of sizes is proved by their bounds, or is a guard, a formula or an earlier `Require`.
//! 6. Inputs, constants and outputs have the types that the signature and the data have.
//! 7. An op with several results is used only through `Result`. Its blocks fit its operands, branches agree,
//!    and a loop gives back the types that it was given.
//!
//! So when the guards hold, every index that a view computes is inside its tensor.

use rustc_hash::FxHashSet;

use super::{
    Block, Constant, Facts, Graph, MAX_DERIVED, MAX_NESTING, MAX_NODES, Node, Op, Pattern, SizeSymbol, Type,
    check_intricacy, infer,
};
use crate::base::{Atom, Condition, DType, ErrorKind, Expr, MAX_ELEMENTS, Result, Symbol, ensure, error, is_order};

impl Graph {
    /// Checks that the graph is well formed and well typed. Every graph that a user can get hold of should pass.
    pub fn verify(&self) -> Result<()> {
        let signature = &self.signature;
        let guards = signature.guards.iter().map(|guard| guard.condition.clone()).collect();
        let mut verifier = Verifier {
            graph: self,
            known: guards,
            sound_sizes: FxHashSet::default(),
            symbols: signature.every_symbol().collect(),
            states: vec![State::Unset; signature.every_symbol().count()],
            names: signature.symbol_names(),
            depth: 0,
        };
        verifier.run().map_err(|error| error.about("invalid graph").with_kind(ErrorKind::Format))
    }
}

struct Verifier<'a> {
    graph: &'a Graph,
    /// The guards, and each condition that bounds have proved so far. A model's layers ask the same over and over.
    known: FxHashSet<Condition>,
    /// The symbolic sizes of the graph that have passed, by the address of their terms, which many nodes share.
    sound_sizes: FxHashSet<usize>,
    symbols: Vec<&'a SizeSymbol>,
    states: Vec<State>,
    names: Vec<String>,
    depth: usize,
}

/// Whether a symbol has a value, at the point that the verifier has reached.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Unset,
    Set,
    /// The block that read it has ended.
    Expired,
}

impl Facts for Verifier<'_> {
    fn require(&mut self, condition: Condition) -> bool {
        if let Some(value) = condition.expr().as_const() {
            return condition.holds_for(value) || self.known.contains(&condition);
        }
        if self.known.contains(&condition) {
            return true;
        }
        // The guards are well formed. In any other condition, a coefficient that has saturated proves nothing.
        let is_proved = condition.expr().is_well_formed() && condition.settled() == Some(true);
        if is_proved {
            self.known.insert(condition);
        }
        is_proved
    }

    fn show(&self, size: &Expr) -> String {
        size.show(&self.names)
    }
}

impl Verifier<'_> {
    fn run(&mut self) -> Result<()> {
        let signature = &self.graph.signature;
        self.symbols()?;
        self.pattern(&signature.arguments)?;
        signature.guards.iter().try_for_each(|guard| self.expr(guard.condition.expr()))?;

        let inputs: Vec<Type> = signature.arguments.tensors.iter().map(|spec| spec.stored()).collect();
        let outputs = self.block(&self.graph.body, &inputs)?;
        self.pattern(&signature.results)?;
        let promised = signature.results.tensors.iter().map(|spec| spec.stored());
        ensure!(promised.eq(outputs), Format, "the outputs are not those of the signature");
        Ok(())
    }

    /// Checks each symbol's range, and how it gets its value.
    fn symbols(&mut self) -> Result<()> {
        let signature = &self.graph.signature;
        let given: FxHashSet<usize> =
            signature.arguments.sizes().filter_map(|size| Some(size.as_multiple()?.0)).collect();
        for (id, symbol) in signature.every_symbol().enumerate() {
            let derived = id.checked_sub(signature.symbols.len()).map(|position| &signature.derived[position]);
            let (name, min, max) = (&self.names[id], symbol.min, symbol.max);
            let limit = if derived.is_some() { MAX_DERIVED } else { MAX_ELEMENTS };
            ensure!([-limit, min, max, limit].is_sorted(), Format, "{name} has the range {min}..={max}");
            match derived.map(|derived| &derived.formula) {
                None => {
                    ensure!(given.contains(&id), Format, "no argument gives the size {name}");
                }
                Some(Some(formula)) => {
                    self.expr(formula)?;
                    self.known.insert(Condition::equal(&symbol.numbered(id), formula));
                }
                Some(None) => continue,
            }
            self.states[id] = State::Set;
        }
        Ok(())
    }

    fn pattern(&mut self, pattern: &Pattern) -> Result<()> {
        Pattern::check_whole(&pattern.tokens, pattern.tensors.len(), pattern.dims.len())?;
        for spec in &pattern.tensors {
            let is_valid = spec.order.as_ref().is_none_or(|order| is_order(order, spec.ty.rank()));
            ensure!(is_valid, Format, "{:?} is not an order of axes", spec.order);
        }
        pattern.tensors.iter().try_for_each(|spec| self.shape(&spec.ty.shape))?;
        pattern.dims.iter().try_for_each(|size| self.expr(size))
    }

    fn shape(&mut self, shape: &[Expr]) -> Result<()> {
        check_intricacy(shape)?;
        let span = shape.iter().try_fold(1i64, |span, size| match size.as_const() {
            Some(size) => span.checked_mul(size.max(1)).filter(|_| size >= 0),
            None => Some(span),
        });
        ensure!(span.is_some_and(|span| span <= MAX_ELEMENTS), Format, "a shape is negative, or passes 2^48 elements");
        shape.iter().try_for_each(|size| self.expr(size))
    }

    /// `expr` must be part of the graph, which keeps its address taken.
    fn expr(&mut self, expr: &Expr) -> Result<()> {
        let Expr::Sum(terms) = expr else { return Ok(()) };
        if self.sound_sizes.insert(terms.as_ptr().addr()) {
            self.form(expr)?;
        }
        let is_unset = |symbol: Symbol| symbol.size_id().is_some_and(|id| self.states[id] != State::Set);
        let has_values = self.graph.signature.derived.is_empty() || !expr.any_symbol(is_unset);
        ensure!(has_values, Format, "{} is mentioned where it has no value", expr.show(&self.names));
        Ok(())
    }

    fn form(&self, expr: &Expr) -> Result<()> {
        check_intricacy(std::slice::from_ref(expr))?;
        let symbols = &self.symbols;
        let foreign = expr.any_atom(&mut |atom| match atom {
            Atom::Var { symbol: Symbol::Size(id), min, max } => {
                symbols.get(*id as usize).is_none_or(|own| own.min != *min || Expr::Const(own.max) != *max)
            }
            Atom::Var { .. } => true,
            Atom::Div(..) | Atom::Min(..) | Atom::Max(..) => false,
        });
        ensure!(!foreign, Format, "{expr} mentions a size that the graph does not have");
        ensure!(expr.is_well_formed(), Format, "{expr} is not in canonical form, or overflows");
        Ok(())
    }

    /// Returns the types of the block's outputs.
    fn block(&mut self, block: &Block, inputs: &[Type]) -> Result<Vec<Type>> {
        ensure!(block.nodes.len() <= MAX_NODES, Format, "a block has more than {MAX_NODES} nodes");
        for (id, node) in block.iter() {
            let earlier = &block.nodes[..id.index()];
            self.node(node, earlier, inputs).map_err(|error| error.about(format_args!("node %{}", id.0)))?;
        }
        let output = |id: &super::NodeId| {
            block.nodes.get(id.index()).filter(|node| !node.op.has_several_results()).map(|node| node.ty.clone())
        };
        block.outputs.iter().map(output).collect::<Option<_>>().ok_or_else(|| error!(Format, "an output is no node"))
    }

    /// Like `block`, for one whose sizes and conditions end with it.
    fn nested(&mut self, block: &Block, inputs: &[Type]) -> Result<Vec<Type>> {
        let required =
            block.nodes.iter().filter_map(|node| if let Op::Require(own) = &node.op { Some(own) } else { None });
        let local: Vec<&Condition> = required.filter(|condition| !self.known.contains(condition)).collect();
        let outputs = self.block(block, inputs)?;
        for condition in local {
            self.known.remove(condition);
        }
        for id in block.nodes.iter().filter_map(|node| node.op.size_read()) {
            self.states[id] = State::Expired;
        }
        block.outputs.iter().try_for_each(|&output| self.shape(&block[output].ty.shape))?;
        Ok(outputs)
    }

    fn control(&mut self, op: &Op, operands: &[&Type]) -> Result<()> {
        if let Op::Call { results, .. } = op {
            return results.iter().try_for_each(|ty| self.shape(&ty.shape));
        }
        if op.blocks().is_empty() {
            return Ok(());
        }
        ensure!(self.depth < MAX_NESTING, Format, "blocks lie more than {MAX_NESTING} deep");
        let inputs: Vec<Type> = operands.iter().skip(1).map(|&ty| ty.clone()).collect();
        self.depth += 1;
        let outputs = op.blocks().iter().map(|block| self.nested(block, &inputs)).collect::<Result<Vec<_>>>()?;
        self.depth -= 1;
        let fits = match (op, outputs[0].split_first()) {
            (Op::While(_), Some((holds, carried))) => {
                *holds == Type::scalar(DType::Bool) && inputs.starts_with(carried)
            }
            (Op::While(_), None) => false,
            _ => outputs[0] == outputs[1],
        };
        ensure!(fits, Format, "its blocks give the wrong types");
        Ok(())
    }

    fn node(&mut self, node: &Node, earlier: &[Node], inputs: &[Type]) -> Result<()> {
        let operands: Option<Vec<&Type>> = node.inputs.iter().map(|id| Some(&earlier.get(id.index())?.ty)).collect();
        let operands = operands.ok_or_else(|| error!(Format, "it uses a later node"))?;
        self.shape(&node.ty.shape)?;
        if let Op::Reshape(shape) | Op::Broadcast(shape) = &node.op {
            self.shape(shape)?;
        }
        if let Op::ReadSize(size) = &node.op {
            let is_new = |&id: &usize| self.states.get(id) == Some(&State::Unset);
            let id = node.op.size_read().filter(is_new).ok_or_else(|| error!(Format, "{size} is no size to read"))?;
            self.states[id] = State::Set;
        }
        node.op.sizes().into_iter().try_for_each(|size| self.expr(size))?;
        if let Op::Require(condition) = &node.op
            && condition.expr().as_const().is_none()
        {
            self.known.insert(condition.clone());
        }
        let several = node.inputs.iter().find_map(|id| earlier[id.index()].op.results());
        ensure!(several.is_none() || matches!(node.op, Op::Result(_)), Format, "it uses several results as one");
        self.control(&node.op, &operands)?;
        let expected = match &node.op {
            Op::Result(number) if operands.len() == 1 => {
                several.and_then(|results| results.get(*number as usize).cloned())
            }
            Op::Input(number) if operands.is_empty() => inputs.get(*number as usize).cloned(),
            Op::Constant(id) if operands.is_empty() => self.graph.constants.get(id.index()).map(Constant::ty),
            op => Some(infer(op, &operands, self)?),
        };
        let expected = expected.ok_or_else(|| error!(Format, "there is no such input, constant or result"))?;
        let stated = &node.ty;
        // The compiler takes what comes from outside, and a result, to have its very type.
        let may_rename =
            !matches!(node.op, Op::Input(_) | Op::Constant(_) | Op::Result(_)) && !node.op.has_several_results();
        let agrees = expected == *stated
            || may_rename
                && (expected.dtype, expected.rank()) == (stated.dtype, stated.rank())
                && stated
                    .shape
                    .iter()
                    .zip(&expected.shape)
                    .all(|(own, ruled)| own == ruled || own.as_const().is_none() && self.equal(own, ruled));
        let names = &self.names;
        ensure!(agrees, Format, "its type is {}, not {}", expected.show(names), stated.show(names));
        Ok(())
    }
}
