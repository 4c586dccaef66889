//! Finds the stacks that a loop fills: the values that it carries, and of which each step writes the next slice.
//!
//! A scan starts them as zeros. Nothing ever reads those, so they need not be written.

use smallvec::smallvec;

use crate::base::{DType, Expr, Scalar, Symbol};
use crate::compiler::fuse::literal_behind_views;
use crate::graph::{BinaryOp, Block, CompareOp, Node, NodeId, Op, UnaryOp};

/// The number of a loop's step.
const STEP: Symbol = Symbol::Loop(0);
/// The most ops that a position may be made with.
const DEEPEST: usize = 4;

/// Gives the loop memory with no content, in place of each fill that it overwrites unread.
pub(super) fn leave_unwritten(block: &mut Block, node: &mut Node) {
    let Op::While(body) = &node.op else { return };
    let Some(steps) = count_of_steps(block, node, body) else { return };
    let users = body.users();
    let mut readers = vec![0; node.inputs.len()];
    for (id, own) in body.iter() {
        if let Op::Input(number) = own.op {
            readers[1 + number as usize] += users[id.index()];
        }
    }
    // The loop's first operand is its condition, and so is the body's first output.
    for (at, &output) in body.outputs.iter().enumerate().skip(1) {
        let (write, fill) = (&body[output], node.inputs[at]);
        let (Op::Scatter { axis: 0, combine: None }, &[base, position, slice]) = (&write.op, &write.inputs[..]) else {
            continue;
        };
        let step = Expr::index(STEP, &steps);
        let is_filled = body[base].op == Op::Input(at as u32 - 1)
            && (readers[at], users[output.index()]) == (1, 1)
            && write.ty.shape[0] == steps
            && body[slice].ty.shape.split_first() == Some((&Expr::ONE, &write.ty.shape[1..]))
            && formula(body, position, &step, DEEPEST).is_some_and(|own| own == step || own == &steps - 1 - &step);
        if is_filled && literal_behind_views(block, fill).is_some() {
            node.inputs[at] = unwritten(block, fill);
        }
    }
}

/// A concatenation with the type of `like`, whose one part is empty. So it is stored, and no loop writes to it.
fn unwritten(block: &mut Block, like: NodeId) -> NodeId {
    let mut empty = block[like].ty.shape.clone();
    empty[0] = Expr::ZERO;
    let part = block.push_view(Op::Slice { axis: 0, start: Expr::ZERO, len: Expr::ZERO, step: 1 }, like, empty);
    block.push(Node { op: Op::Concat { axis: 0 }, inputs: smallvec![part], ..block[like].clone() })
}

/// How often the loop runs, if its first value counts from 0 for as long as it is less than a size.
fn count_of_steps(block: &Block, node: &Node, body: &Block) -> Option<Expr> {
    let (&[goes_on, next, ..], &[starts, first, ..]) = (&body.outputs[..], &node.inputs[..]) else { return None };
    let limit_of = |block: &Block, test: NodeId, counter: NodeId| match (&block[test].op, &block[test].inputs[..]) {
        (Op::Compare(CompareOp::Lt), &[own, limit]) if own == counter => as_size(&block[limit]),
        _ => None,
    };
    let steps = limit_of(body, goes_on, next)?;
    let step = Expr::index(STEP, &steps);
    let is_counted = block[first].op == Op::Literal(DType::I64, Scalar::Int(0))
        && formula(body, next, &step, DEEPEST)? == &step + 1
        && (literal_behind_views(block, starts).is_some_and(|holds| holds.to())
            || limit_of(block, starts, first)? == steps);
    is_counted.then_some(steps)
}

fn as_size(node: &Node) -> Option<Expr> {
    match &node.op {
        Op::Size(size) => Some(size.clone()),
        Op::Literal(DType::I64, number) => Some(Expr::Const(number.to())),
        _ => None,
    }
}

/// The number that each element of `id` is, if the body's first input is `step`.
fn formula(body: &Block, id: NodeId, step: &Expr, depth: usize) -> Option<Expr> {
    let node = &body[body.behind_views(id).last()?];
    let operand = |at: usize| formula(body, node.inputs[at], step, depth.checked_sub(1)?);
    match node.op {
        Op::Input(0) => Some(step.clone()),
        Op::Unary(UnaryOp::Neg) => Some(operand(0)? * -1),
        Op::Binary(BinaryOp::Add) => Some(operand(0)? + operand(1)?),
        _ => as_size(node),
    }
}
