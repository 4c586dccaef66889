//! Constant folding, common subexpressions, and views that cancel.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::dead_code;
use crate::base::{Array, DType, Expr, Scalar, with_element};
use crate::eager::evaluate;
use crate::graph::{BinaryOp, Block, Constant, ConstantId, Graph, Node, NodeId, Op, Type};

/// A longer chain of views over a constant is not followed, which keeps the pass linear.
const LONGEST_VIEW_CHAIN: usize = 16;

/// Simplifies, and drops what is left unused.
pub(super) fn tidy(graph: &mut Graph) {
    // A guard that no call passes vouches for views that are out of bounds, which folding would take.
    if graph
        .signature
        .guards
        .iter()
        .all(|guard| guard.condition.expr().as_const().is_none() || guard.condition.holds_at(&[]))
    {
        graph.body.change_each_block(&mut |block| simplify_block(block, &mut graph.constants));
    }
    dead_code::remove(graph);
}

fn simplify_block(original: &mut Block, constants: &mut Vec<Constant>) {
    // Two nodes may know one size by different names, and their users count on those.
    let mut seen: FxHashMap<(Op, SmallVec<[NodeId; 3]>, Type), NodeId> = FxHashMap::default();
    *original = original.rewrite(|block, _, mut node| {
        merge_views(block, &mut node);
        if changes_nothing(block, &node) {
            return Some(node.inputs[0]);
        }
        if let Some(chosen) = chosen_operand(block, &node).or_else(|| deciding_operand(block, &node)) {
            return Some(chosen);
        }
        // Folding it again would make a second constant, which nothing could tell from the first.
        let unfolded = (node.op.clone(), node.inputs.clone(), node.ty.clone());
        if let Some(&same) = seen.get(&unfolded) {
            return Some(same);
        }
        let mut id = None;
        if let Some(value) = fold(block, &node, constants) {
            node.inputs.clear();
            node.op = if node.ty.rank() == 0 {
                Op::Literal(node.ty.dtype, with_element!(value.dtype(), T => Scalar::of(value.view::<T>()[[]])))
            } else {
                constants.push(Constant::Dense(value));
                Op::Constant(ConstantId::new(constants.len() - 1))
            };
            id = Some(
                *seen
                    .entry((node.op.clone(), SmallVec::new(), node.ty.clone()))
                    .or_insert_with(|| block.push(node.clone())),
            );
        }
        Some(*seen.entry(unfolded).or_insert_with(|| id.unwrap_or_else(|| block.push(node))))
    });
}

fn merge_views(block: &Block, node: &mut Node) {
    let Some(&inner) = node.inputs.first() else { return };
    let inner = &block[inner];
    match (&mut node.op, &inner.op) {
        // The two counts may be equal only by way of two guards, which the verifier would not chain.
        (Op::Reshape(_), Op::Reshape(_)) if block[inner.inputs[0]].ty.count() == node.ty.count() => {}
        (Op::Permute(order), Op::Permute(first)) => order.iter_mut().for_each(|axis| *axis = first[*axis]),
        _ => return,
    }
    node.inputs = smallvec![inner.inputs[0]];
}

fn changes_nothing(block: &Block, node: &Node) -> bool {
    let identity = match &node.op {
        Op::Reshape(_) | Op::Broadcast(_) | Op::Cast(_) => true,
        Op::Permute(order) => order.is_sorted(),
        Op::Slice { start, step, .. } => *start == Expr::ZERO && *step == 1,
        Op::Concat { .. } => node.inputs.len() == 1,
        _ => false,
    };
    identity && block[node.inputs[0]].ty == node.ty
}

/// The operand that a selection gives, if its condition is a literal.
fn chosen_operand(block: &Block, node: &Node) -> Option<NodeId> {
    let (Op::Select, &[holds, if_true, if_false]) = (&node.op, &node.inputs[..]) else { return None };
    let Op::Literal(_, holds) = view_chain(block, holds)?[0].op else { return None };
    Some(if holds.to() { if_true } else { if_false }).filter(|&chosen| block[chosen].ty == node.ty)
}

/// The operand that `&` or `|` of two flags gives, if one is a literal. It drops no operand that could fail.
fn deciding_operand(block: &Block, node: &Node) -> Option<NodeId> {
    let (Op::Binary(op @ (BinaryOp::And | BinaryOp::Or)), &[a, b]) = (&node.op, &node.inputs[..]) else { return None };
    [[a, b], [b, a]].into_iter().find_map(|[literal, other]| {
        let Op::Literal(DType::Bool, holds) = block[literal].op else { return None };
        let is_neutral = holds.to::<bool>() == (*op == BinaryOp::And);
        if is_neutral { Some(other) } else { block[other].op.is_source().then_some(literal) }
    })
}

/// The node's value, if it can be had now, and storing it takes no more room than its operands.
///
/// Only ops that give the same bits everywhere are folded. A static variant can fold more than a dynamic
/// one, and which of them serves a call must not show in the result.
fn fold(block: &Block, node: &Node, constants: &[Constant]) -> Option<Array> {
    let exact = match &node.op {
        Op::Constant(id) => {
            return (node.ty.rank() == 0).then(|| constants[id.index()].value().ok()?.to_host().ok())?;
        }
        Op::Unary(op) => op.is_exact(),
        Op::Binary(op) => op.is_exact(node.ty.dtype),
        Op::Size(_) | Op::Compare(_) | Op::Select | Op::Cast(_) | Op::Concat { .. } | Op::Gather { .. } => true,
        _ => false,
    };
    if !exact {
        return None;
    }
    let bytes = node.ty.bytes().as_const()?;
    let chains = node.inputs.iter().map(|&input| view_chain(block, input)).collect::<Option<Vec<_>>>()?;
    let stored: i64 = chains.iter().filter_map(|chain| chain[0].ty.bytes().as_const()).sum();
    // A view in the middle of a chain can be far larger than either end.
    let swells = |chain: &Vec<&Node>| {
        let most = [chain[0], node].map(|end| end.ty.count().as_const()).into_iter().max().flatten();
        chain.iter().any(|view| view.ty.count().as_const().is_none_or(|count| Some(count) > most))
    };
    if node.ty.rank() > 0 && bytes > stored || chains.iter().any(swells) {
        return None;
    }
    let operands = chains.iter().map(|chain| value_of(chain, constants)).collect::<Option<Vec<_>>>()?;
    // An op that fails is left to fail when it is called.
    evaluate(&node.op, &operands.iter().collect::<Vec<_>>(), &node.ty, &[]).ok()
}

/// A constant or literal, then the views that lead from it to `id`.
fn view_chain(block: &Block, id: NodeId) -> Option<Vec<&Node>> {
    let mut chain = vec![&block[id]];
    while chain[0].op.is_view() && chain.len() < LONGEST_VIEW_CHAIN {
        chain.insert(0, &block[chain[0].inputs[0]]);
    }
    matches!(chain[0].op, Op::Constant(_) | Op::Literal(..)).then_some(chain)
}

fn value_of(chain: &[&Node], constants: &[Constant]) -> Option<Array> {
    let root = match chain[0].op {
        Op::Constant(id) => constants[id.index()].value().ok()?.to_host().ok()?,
        _ => evaluate(&chain[0].op, &[], &chain[0].ty, &[]).ok()?,
    };
    chain[1..].iter().try_fold(root, |value, view| evaluate(&view.op, &[&value], &view.ty, &[]).ok())
}
