//! Attention itself: a masked softmax between two products.
//!
//! A hidden score is minus infinity, and its weight is 0. Neither changes a bit of the row's peak, its total or its
//! product with finite values. A row whose peak is NaN is NaN in the columns that are kept too.

use super::{Masked, Stages};
use crate::base::Scalar;
use crate::compiler::cpu::kernels::{Loop, Stage};
use crate::compiler::fuse::index::same_place;
use crate::compiler::fuse::{Action, Masking, behind_reshapes, literal_behind_views};
use crate::graph::{BinaryOp, Block, NodeId, Op, ReduceOp, UnaryOp};

/// The attention whose second product is the stage at `context`.
pub(super) fn ending_at(stages: &Stages<'_>, context: usize) -> Option<Masked> {
    let Stages { block, kernel, is_whole, is_readable } = *stages;
    let Stage::Product(product) = &kernel.stages[context] else { return None };
    let values = softmax_values(block, behind_reshapes(block, block[product.node].inputs[0]))?;
    let masked = values[0].0;
    let [.., period, keys] = &block[masked].ty.shape[..] else { return None };

    // The loops that store those values, and the product that the first of them reads.
    let loop_of = |&(id, fold): &(NodeId, Option<ReduceOp>)| {
        let has_only = |own: &Loop| {
            own.sweeps.iter().all(|sweep| {
                let folds_it =
                    |kind| matches!(sweep.action, Action::Fold { .. }) && is_fold(block, sweep.node, kind, id);
                sweep.node == id || fold.is_some_and(folds_it)
            })
        };
        kernel.stages[..context].iter().position(|stage| {
            matches!(stage, Stage::Loop(own) if own.sweeps[0].node == id && has_only(own) && own.sweeps[0].columns(&kernel.rows) == *keys)
        })
    };
    let loops: Vec<usize> = values.iter().map(loop_of).collect::<Option<_>>()?;
    let first = loops[0].checked_sub(1)?;
    let Stage::Product(scores) = &kernel.stages[first] else { return None };

    let here = same_place(&kernel.rows, keys);
    let partial: Vec<NodeId> = values.iter().map(|(id, _)| *id).chain([scores.node]).collect();
    let is_private = kernel.stages.iter().enumerate().all(|(at, stage)| match stage {
        Stage::Loop(own) if loops.contains(&at) => {
            own.reads.iter().all(|read| !partial.contains(&read.value) || read.offset == here)
        }
        _ => at == context || !stage.reads().iter().any(|value| partial.contains(value)),
    });
    // An epilogue is one stage with its product, which would be cut short too.
    let is_epilogue = |&at: &usize| matches!(&kernel.stages[at - 1], Stage::Product(other) if other.has_epilogue);
    let is_sound = is_private
        && !loops[1..].iter().any(is_epilogue)
        && !partial.iter().copied().any(is_whole)
        && scores.operands.method.is_gemm()
        && block[product.node].op == Op::Contract(Default::default())
        && [scores.node, product.node].map(|id| block[id].ty.dtype) == [block[masked].ty.dtype; 2]
        && [scores.node, block[product.node].inputs[0]].map(|id| block[id].ty.shape.last()) == [Some(keys); 2]
        && block[masked].ty.count() == &kernel.rows * keys;

    let limits = if is_sound { Masking::of(block, masked, f64::NEG_INFINITY, is_readable).limits } else { Vec::new() };
    let (over_keys, contexts) = ([first].into_iter().chain(loops).collect(), vec![context]);
    (!limits.is_empty()).then(|| Masked { over_keys, contexts, keys: keys.clone(), period: period.clone(), limits })
}

/// If `weights` is a softmax, with or without its division: the scores and each value along the keys that comes of
/// them, with the fold that may share its loop.
fn softmax_values(block: &Block, weights: NodeId) -> Option<Vec<(NodeId, Option<ReduceOp>)>> {
    let operand = |id: NodeId, op: Op, position: usize| (block[id].op == op).then(|| block[id].inputs[position]);
    let powers = operand(weights, Op::Binary(BinaryOp::Mul), 0).unwrap_or(weights);
    if powers != weights {
        let share = behind_all_views(block, block[weights].inputs[1]);
        literal_behind_views(block, operand(share, Op::Binary(BinaryOp::Div), 0)?)?;
        is_fold(block, behind_all_views(block, block[share].inputs[1]), ReduceOp::Sum, powers).then_some(())?;
    }
    let shifted = operand(powers, Op::Unary(UnaryOp::Exp), 0)?;
    let scores = operand(shifted, Op::Binary(BinaryOp::Sub), 0)?;
    // The peak, or 0 in place of one that is minus infinity. Either leaves a hidden score as it is, or makes NaN of all.
    let shift = behind_all_views(block, block[shifted].inputs[1]);
    let is_zero = |id: NodeId| literal_behind_views(block, id) == Some(Scalar::float(0.0));
    let is_replaced = operand(shift, Op::Select, 1).is_some_and(is_zero);
    let peak = if is_replaced { behind_all_views(block, block[shift].inputs[2]) } else { shift };

    let mut values = vec![(scores, Some(ReduceOp::Max)), (powers, Some(ReduceOp::Sum))];
    values.extend((powers != weights).then_some((weights, None)));
    is_fold(block, peak, ReduceOp::Max, scores).then_some(values)
}

/// Whether `id` is this `kind` of fold along the last axis `of` another node.
fn is_fold(block: &Block, id: NodeId, kind: ReduceOp, of: NodeId) -> bool {
    let node = &block[id];
    matches!(node.op, Op::Reduce { op, axis } if op == kind && axis + 1 == node.ty.rank())
        && behind_reshapes(block, node.inputs[0]) == of
        && block[node.inputs[0]].ty.shape.last() == block[of].ty.shape.last()
}

fn behind_all_views(block: &Block, mut id: NodeId) -> NodeId {
    while matches!(block[id].op, Op::Reshape(_) | Op::Broadcast(_)) {
        id = block[id].inputs[0];
    }
    id
}
