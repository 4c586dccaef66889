//! The graph as text.

use std::fmt;

use super::{Block, DerivedSize, Graph, Node, Op, Precision, Token, UnaryOp};
use crate::base::{Expr, List};

impl fmt::Display for Graph {
    /// The alternate form, `{:#}`, leaves out source lines.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signature = &self.signature;
        let names = signature.symbol_names();
        writeln!(f, "graph{} {{", signature.show())?;
        signature.symbols.iter().try_for_each(|symbol| writeln!(f, "  size {symbol}"))?;
        for DerivedSize { symbol, formula } in &signature.derived {
            let source = formula.as_ref().map_or("from data".into(), |formula| format!("is {}", formula.show(&names)));
            writeln!(f, "  size {symbol} {source}")?;
        }
        let inputs = signature.arguments.paths_of("args", &Token::Tensor);
        let mut printer = Printer { f, names: &names, inputs: &inputs };
        for guard in signature.binding_guards() {
            printer.line(1, format!("guard {}", guard.condition.show(&names)), &guard.origin)?;
        }
        printer.block(&self.body, 1)?;
        write!(f, "}}")
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

struct Printer<'a, 'f> {
    f: &'a mut fmt::Formatter<'f>,
    names: &'a [String],
    inputs: &'a [String],
}

impl Printer<'_, '_> {
    fn block(&mut self, block: &Block, depth: usize) -> fmt::Result {
        for (id, node) in block.iter() {
            let inputs = if depth == 1 { self.inputs } else { &[] };
            let call = node.show(0, self.names, inputs);
            self.line(depth, format!("%{}: {} = {call}", id.0, node.show_type(self.names)), &node.origin)?;
            node.op.blocks().iter().try_for_each(|inner| self.block(inner, depth + 2))?;
        }
        let outputs: Vec<String> = block.outputs.iter().map(|id| format!("%{}", id.0)).collect();
        writeln!(self.f, "{}return {}", "  ".repeat(depth), outputs.join(", "))
    }

    fn line(&mut self, depth: usize, text: String, origin: &dyn fmt::Display) -> fmt::Result {
        let indent = "  ".repeat(depth);
        if self.f.alternate() {
            writeln!(self.f, "{indent}{text}")
        } else {
            writeln!(self.f, "{indent}{text:<56} // {origin}")
        }
    }
}

impl Node {
    pub fn show_type(&self, names: &[String]) -> String {
        match self.op.results() {
            Some(results) => format!("({})", results.iter().map(|ty| ty.show(names)).collect::<Vec<_>>().join(", ")),
            None => self.ty.show(names),
        }
    }

    /// The op with its operands, which are counted from `first`. An input goes by its name, if `inputs` has one.
    pub fn show(&self, first: usize, names: &[String], inputs: &[String]) -> String {
        let show = |size: &Expr| size.show(names);
        let attribute = match &self.op {
            Op::Input(number) => Some(inputs.get(*number as usize).cloned().unwrap_or(number.to_string())),
            Op::Result(number) => Some(number.to_string()),
            Op::Call { name: text, .. } | Op::Check(text) => Some(format!("{text:?}")),
            Op::Constant(id) => Some(format!("#{}", id.0)),
            Op::Literal(_, value) => return value.to_string(),
            Op::Size(size) | Op::ReadSize(size) => Some(show(size)),
            Op::Require(condition) => Some(condition.show(names)),
            Op::Permute(order) => Some(List(order).to_string()),
            Op::Slice { axis, start, step: 1, .. } => Some(format!("axis={axis}, start={}", show(start))),
            Op::Slice { axis, start, step, .. } => Some(format!("axis={axis}, start={}, step={step}", show(start))),
            Op::Window { axis, step, dilation, .. } => Some(format!("axis={axis}, step={step}, dilation={dilation}")),
            Op::Pad { axis, before, fill, .. } => Some(format!("axis={axis}, before={}, fill={fill}", show(before))),
            Op::Scan { op, axis } | Op::Scatter { axis, combine: Some(op) } => {
                Some(format!("axis={axis}, op={}", Op::Binary(*op).name()))
            }
            Op::Search { right } => Some(format!("right={right}")),
            Op::Sort { descending, .. } => Some(format!("descending={descending}")),
            Op::Concat { axis } | Op::Reduce { axis, .. } | Op::Gather { axis } | Op::Scatter { axis, .. } => {
                Some(format!("axis={axis}"))
            }
            Op::Contract(Precision::Bf16) => Some("precision=bf16".into()),
            Op::Contract(Precision::Tf32) => Some("precision=tf32".into()),
            Op::Contract(Precision::Int8) => Some("precision=int8".into()),
            Op::Widen(blocked) => Some(blocked.quantization.to_string()),
            // The node's type says the rest.
            Op::Iota(_) | Op::Cast(_) | Op::Reshape(_) | Op::Broadcast(_) => None,
            Op::Unary(_)
            | Op::Binary(_)
            | Op::Compare(_)
            | Op::Select
            | Op::Contract(_)
            | Op::Cond(_)
            | Op::While(_) => None,
        };
        let operands = self.inputs.iter().map(|id| format!("%{}", first + id.index()));
        format!("{}({})", self.op.name(), operands.chain(attribute).collect::<Vec<_>>().join(", "))
    }
}

impl Op {
    pub fn name(&self) -> String {
        let lowercase = |variant: &dyn fmt::Debug| format!("{variant:?}").to_ascii_lowercase();
        String::from(match self {
            Op::Unary(UnaryOp::Library(function)) => function.name(),
            Op::Unary(op) => return lowercase(op),
            Op::Binary(op) => return lowercase(op),
            Op::Compare(op) => return lowercase(op),
            Op::Reduce { op, .. } => return lowercase(op),
            Op::Input(_) => "input",
            Op::Constant(_) => "constant",
            Op::Literal(..) => "literal",
            Op::Size(_) => "size",
            Op::Iota(_) => "iota",
            Op::Select => "select",
            Op::Cast(_) => "cast",
            Op::Reshape(_) => "reshape",
            Op::Permute(_) => "permute",
            Op::Broadcast(_) => "broadcast",
            Op::Slice { .. } => "slice",
            Op::Window { .. } => "window",
            Op::Pad { .. } => "pad",
            Op::Concat { .. } => "concat",
            Op::Scan { .. } => "scan",
            Op::Sort { .. } => "sort",
            Op::Search { .. } => "search",
            Op::Contract(_) => "contract",
            Op::Gather { .. } => "gather",
            Op::Scatter { .. } => "scatter",
            Op::Cond(_) => "cond",
            Op::While(_) => "while",
            Op::Call { .. } => "call",
            Op::Result(_) => "result",
            Op::ReadSize(_) => "read_size",
            Op::Require(_) => "require",
            Op::Check(_) => "check",
            Op::Widen(_) => "widen",
        })
    }
}
