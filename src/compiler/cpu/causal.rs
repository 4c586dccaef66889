//! Finds attention under a causal mask among a kernel's stages, so that a block of queries can stop at the diagonal.
//!
//! A hidden score is minus infinity, and its weight is 0. Neither changes a bit of the row's peak, its total or its
//! product with finite values. A row whose peak is NaN is NaN in the columns that are kept too.

use rustc_hash::FxHashSet;

use super::kernels::{Kernel, Loop, Stage};
use crate::base::{Expr, Scalar, Symbol};
use crate::compiler::fuse::index::{COLUMN, Index, ROW, behind_views, same_place};
use crate::compiler::fuse::{Action, behind_reshapes};
use crate::graph::{BinaryOp, Block, CompareOp, NodeId, Op, ReduceOp, UnaryOp};

/// Positions are among the kernel's stages.
pub(super) struct Causal {
    /// The first product, the loops along the keys, and the second product, in order.
    pub stages: Vec<usize>,
    /// The queries of one head.
    pub period: Expr,
}

/// A value that `is_whole` outlives the kernel.
pub(super) fn find(block: &Block, kernel: &Kernel, is_whole: impl Fn(NodeId) -> bool) -> Vec<Causal> {
    (0..kernel.stages.len()).filter_map(|context| ending_at(block, kernel, context, &is_whole)).collect()
}

fn ending_at(block: &Block, kernel: &Kernel, context: usize, is_whole: &dyn Fn(NodeId) -> bool) -> Option<Causal> {
    let Stage::Product(product) = &kernel.stages[context] else { return None };
    let operand = |id: NodeId, op: Op, position: usize| (block[id].op == op).then(|| block[id].inputs[position]);
    let weights = behind_reshapes(block, block[product.node].inputs[0]);
    let shifted = operand(weights, Op::Unary(UnaryOp::Exp), 0)?;
    let masked = operand(shifted, Op::Binary(BinaryOp::Sub), 0)?;
    let hidden = behind_all_views(block, operand(masked, Op::Select, 2)?);
    if !matches!(block[hidden].op, Op::Literal(_, fill) if fill == Scalar::float(f64::NEG_INFINITY)) {
        return None;
    }
    // The peak, or 0 in place of one that is minus infinity. Either leaves a hidden score as it is, or makes NaN of all.
    let shift = behind_all_views(block, block[shifted].inputs[1]);
    let is_zero =
        |id: NodeId| matches!(block[behind_all_views(block, id)].op, Op::Literal(_, number) if !number.to::<bool>());
    let is_replaced = operand(shift, Op::Select, 1).is_some_and(is_zero);
    let peak = if is_replaced { behind_all_views(block, block[shift].inputs[2]) } else { shift };
    let keys = block[masked].ty.shape.last()?;
    let is_fold = |id: NodeId, kind: ReduceOp, of: NodeId| {
        let node = &block[id];
        node.op == Op::Reduce { op: kind, axis: node.ty.rank() - 1 }
            && behind_reshapes(block, node.inputs[0]) == of
            && block[node.inputs[0]].ty.shape.last() == Some(keys)
    };
    if block[peak].ty.rank() == 0
        || !is_fold(peak, ReduceOp::Max, masked)
        || block[product.node].op != Op::Contract(Default::default())
    {
        return None;
    }

    // The loops that store the two values, and the product that the first of those reads.
    let loop_of = |id: NodeId| {
        kernel.stages[..context].iter().enumerate().find_map(|(at, stage)| match stage {
            Stage::Loop(own) if own.sweeps.iter().any(|sweep| sweep.node == id) => Some((at, own)),
            _ => None,
        })
    };
    let ((first, masking), (second, weighing)) = (loop_of(masked)?, loop_of(weights)?);
    let Stage::Product(scores) = &kernel.stages[first.checked_sub(1)?] else { return None };
    let has_only = |own: &Loop, stored: NodeId, fold: ReduceOp| {
        own.sweeps.iter().all(|sweep| {
            sweep.node == stored || matches!(sweep.action, Action::Fold { .. }) && is_fold(sweep.node, fold, stored)
        })
    };
    let here = same_place(&kernel.rows, keys);
    let partial: FxHashSet<NodeId> = [scores.node, masked, weights].into_iter().collect();
    let stages = vec![first - 1, first, second, context];
    let is_private = kernel.stages.iter().enumerate().all(|(at, stage)| match stage {
        Stage::Loop(own) if stages.contains(&at) => {
            own.reads.iter().all(|read| !partial.contains(&read.value) || read.offset == here)
        }
        _ => at == context || !stage.reads().iter().any(|value| partial.contains(value)),
    });
    // An epilogue is one stage with its product, which would be cut short too.
    let is_epilogue = matches!(&kernel.stages[second.checked_sub(1)?], Stage::Product(other) if other.has_epilogue);
    let is_sound = is_private
        && !is_epilogue
        && !partial.iter().copied().any(is_whole)
        && [masking, weighing].iter().all(|own| own.sweeps[0].columns(&kernel.rows) == *keys)
        && [scores.node, product.node].map(|id| block[id].ty.dtype) == [block[masked].ty.dtype; 2]
        && block[scores.node].ty.shape.last() == Some(keys)
        && block[block[product.node].inputs[0]].ty.shape.last() == Some(keys)
        && has_only(masking, masked, ReduceOp::Max)
        && has_only(weighing, weights, ReduceOp::Sum);
    period_of(block, block[masked].inputs[0], &kernel.rows).filter(|_| is_sound).map(|period| Causal { stages, period })
}

/// The size of the last axis but one, if the mask is true just where the position along the last is at most that along it.
fn period_of(block: &Block, mask: NodeId, rows: &Expr) -> Option<Expr> {
    let shape @ [.., queries, keys] = &block[mask].ty.shape[..] else { return None };
    let counter = |(axis, size): (usize, &Expr)| match shape.len() - axis {
        1 => Expr::index(COLUMN, keys),
        2 => Expr::index(ROW, queries),
        _ => Expr::index(Symbol::Loop(2 + axis as u32), size),
    };
    let (comparison, offset) = behind_views(block, mask, shape.iter().enumerate().map(counter).collect(), false)?;
    let (query, key) = (Expr::index(ROW, queries), Expr::index(COLUMN, keys));
    let index: Index = [query.clone(), key.clone()].into_iter().collect();
    let position = |number: usize| {
        let (source, position) = behind_views(block, block[comparison].inputs[number], index.clone(), false)?;
        matches!(block[source].op, Op::Iota(_)).then_some(position)
    };
    let is_causal = block[comparison].op == Op::Compare(CompareOp::Le)
        && block[comparison].ty.shape[..] == [queries.clone(), keys.clone()]
        && offset == &query * keys + &key
        && Expr::product(&shape[..shape.len() - 1]) == *rows
        && [position(0), position(1)] == [Some(key), Some(query)];
    is_causal.then(|| queries.clone())
}

fn behind_all_views(block: &Block, mut id: NodeId) -> NodeId {
    while matches!(block[id].op, Op::Reshape(_) | Op::Broadcast(_)) {
        id = block[id].inputs[0];
    }
    id
}
