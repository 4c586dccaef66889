//! What version 1's graphs and programs are in version 2.

use super::{graph, program};
use crate::artifact::format::v1::sizes::Precision as OldPrecision;
use crate::artifact::format::v1::{graph as old_graph, program as old_program};

impl From<old_graph::Graph> for graph::Graph {
    fn from(old_graph::Graph { signature, body }: old_graph::Graph) -> graph::Graph {
        let old_graph::Signature { symbols, arguments, guards, results } = signature;
        let guard = |old_graph::Guard { condition, origin }| graph::Guard { condition, origin, is_implied: false };
        let guards = guards.into_iter().map(guard).collect();
        let signature = graph::Signature {
            landings: vec![graph::Landing::Follows; results.tensors.len()],
            home: None,
            symbols,
            arguments: arguments.into(),
            guards,
            results: results.into(),
            derived: Vec::new(),
            narrowings: Vec::new(),
            is_fast_path: false,
        };
        graph::Graph { signature, body: body.into() }
    }
}

impl From<old_graph::Pattern> for graph::Pattern {
    fn from(old_graph::Pattern { tokens, tensors, dims }: old_graph::Pattern) -> graph::Pattern {
        graph::Pattern { tokens: tokens.into_iter().map(Into::into).collect(), tensors, dims }
    }
}

impl From<old_graph::StoredValue> for graph::StoredValue {
    fn from(old_graph::StoredValue { tokens, dims }: old_graph::StoredValue) -> graph::StoredValue {
        graph::StoredValue { tokens: tokens.into_iter().map(Into::into).collect(), dims }
    }
}

impl From<old_graph::Token> for graph::Token {
    fn from(token: old_graph::Token) -> graph::Token {
        use graph::Token as New;
        use old_graph::Token as Old;
        match token {
            Old::Tensor => New::Tensor,
            Old::Dim => New::Dim,
            Old::Number(number) => New::Number(number),
            Old::Text(text) => New::Text(text),
            Old::Builtin(name) => New::Builtin(name),
            Old::None => New::None,
            Old::Some => New::Some,
            Old::Mutable => New::Mutable,
            Old::Tuple(len) => New::Tuple(len),
            Old::List(len) => New::List(len),
            Old::Map(len) => New::Map(len),
            Old::Named(name) => New::Named(name),
        }
    }
}

impl From<old_graph::Block> for graph::Block {
    fn from(old_graph::Block { nodes, outputs }: old_graph::Block) -> graph::Block {
        let node = |old_graph::Node { op, inputs, ty, origin }| graph::Node { op: op.into(), inputs, ty, origin };
        graph::Block { nodes: nodes.into_iter().map(node).collect(), outputs }
    }
}

impl From<old_graph::Op> for graph::Op {
    fn from(op: old_graph::Op) -> graph::Op {
        use old_graph::Op as Old;
        match op {
            Old::Input(number) => Self::Input(number),
            Old::Constant(number) => Self::Constant(number),
            Old::Literal(dtype, value) => Self::Literal(dtype, value),
            Old::Size(size) => Self::Size(size),
            Old::Iota(len) => Self::Iota(len),
            Old::Unary(op) => Self::Unary(op),
            Old::Binary(op) => Self::Binary(op),
            Old::Compare(op) => Self::Compare(op),
            Old::Select => Self::Select,
            Old::Cast(dtype) => Self::Cast(dtype),
            Old::Reshape(shape) => Self::Reshape(shape),
            Old::Permute(order) => Self::Permute(order),
            Old::Broadcast(shape) => Self::Broadcast(shape),
            Old::Slice { axis, start, len, step } => Self::Slice { axis, start, len, step },
            Old::Window { axis, count, size, step, dilation } => Self::Window { axis, count, size, step, dilation },
            Old::Pad { axis, before, after, fill } => Self::Pad { axis, before, after, fill },
            Old::Concat { axis } => Self::Concat { axis },
            Old::Reduce { op, axis } => Self::Reduce { op, axis },
            Old::Scan { op, axis } => Self::Scan { op, axis },
            Old::Sort { count, descending } => Self::Sort { count, descending },
            Old::Contract(OldPrecision::Full) => Self::Contract(graph::Precision::Full),
            Old::Contract(OldPrecision::Bf16) => Self::Contract(graph::Precision::Bf16),
            Old::Gather { axis } => Self::Gather { axis },
            Old::Scatter { axis, combine } => Self::Scatter { axis, combine },
            Old::Call { name, results } => Self::Call { name, results },
            Old::Result(number) => Self::Result(number),
            Old::Cond(branches) => Self::Cond(branches.map(Into::into)),
            Old::While(body) => Self::While(body.into()),
        }
    }
}

/// It has one phase, with every size and every slot.
impl From<old_program::Program> for program::Program {
    fn from(old: old_program::Program) -> program::Program {
        let old_program::Program { target, sizes, spans, divisors, custom_ops, imports, code, routines, slots, plan } =
            old;
        let all = |count: usize| (0..count as u32).collect();
        let phases = vec![program::Phase { sizes: all(sizes.len()), spans, divisors, slots: all(slots.len()) }];
        let routine =
            |old_program::Routine { entry, strip }| program::Routine { entry, strip, columns: program::Columns::Lanes };
        let routines = routines.into_iter().map(routine).collect();
        program::Program { target, sizes, phases, custom_ops, imports, code, routines, slots, plan: plan.into() }
    }
}

impl From<old_program::Plan> for program::Plan {
    fn from(old_program::Plan { held, steps, outputs }: old_program::Plan) -> program::Plan {
        program::Plan { held, steps: steps.into_iter().map(Into::into).collect(), outputs }
    }
}

impl From<old_program::Step> for program::Step {
    fn from(step: old_program::Step) -> program::Step {
        use old_program::Step as Old;
        match step {
            Old::Allocate { held, dtype, shape } => Self::Allocate { held, dtype, shape },
            Old::Release(held) => Self::Release(held),
            Old::Launch(kernel) => Self::Launch(program::Kernel {
                kernel,
                skips: Vec::new(),
                depthwise: Vec::new(),
                quantized: Vec::new(),
            }),
            Old::Control(control) => {
                let old_program::Control { kind, operands, results, origin } = *control;
                Self::Control(Box::new(program::Control { kind: kind.into(), operands, results, origin }))
            }
        }
    }
}

impl From<old_program::ControlKind> for program::ControlKind {
    fn from(kind: old_program::ControlKind) -> program::ControlKind {
        use old_program::ControlKind as Old;
        match kind {
            Old::TakeOver => Self::TakeOver,
            Old::Sort { count, descending } => Self::Sort { count, descending },
            Old::Cond(branches) => Self::Cond(branches.map(Into::into)),
            Old::While(body) => Self::While(body.into()),
            Old::Call { op, results } => Self::Call { op, results },
        }
    }
}
