//! Attention's gradient: products by matrices in which a mask has put zeros.
//!
//! Those add nothing to a product with finite values, so neither they nor what they replace need be computed. For the
//! gradients of keys and values the matrix is transposed, and what is called a query here is a key.

use super::{Masked, Stages};
use crate::base::Expr;
use crate::compiler::cpu::kernels::Stage;
use crate::compiler::fuse::index::same_place;
use crate::compiler::fuse::{Action, Limit, Masking, behind_reshapes, literal_behind_views};
use crate::graph::{BinaryOp, NodeId, Op, Precision};

/// The left operand of a product, which is zero beyond its limits.
#[derive(PartialEq)]
struct Zeros<'a> {
    period: &'a Expr,
    keys: &'a Expr,
    limits: Vec<Limit>,
}

/// The product at `first` and the later ones that have the same zeros, with the stages that serve only those.
pub(super) fn from(stages: &Stages<'_>, first: usize) -> Option<Masked> {
    let all = &stages.kernel.stages;
    let zeros = zeros_of(stages, &all[first])?;
    let contexts: Vec<usize> =
        (first..all.len()).filter(|&at| zeros_of(stages, &all[at]).as_ref() == Some(&zeros)).collect();
    let here = same_place(&stages.kernel.rows, zeros.keys);

    // Going backwards, each reader of a stage's values has been decided before the stage is.
    let mut over_keys: Vec<usize> = Vec::new();
    for (at, stage) in all.iter().enumerate().rev().filter(|(at, _)| !contexts.contains(at)) {
        let needs_only_seen = |(later, reader): (usize, &Stage), value: NodeId| match reader {
            _ if !reader.reads().contains(&value) => true,
            Stage::Product(product) => contexts.contains(&later) && product.operands.right.value != value,
            Stage::Loop(own) => {
                over_keys.contains(&later) && own.reads.iter().all(|read| read.value != value || read.offset == here)
            }
            Stage::Control(_) => false,
        };
        let is_private = |value: NodeId| {
            !(stages.is_whole)(value)
                && all.iter().enumerate().skip(at + 1).all(|reader| needs_only_seen(reader, value))
        };
        if stores_rows_of(stages, stage, zeros.keys) && stage.writes().into_iter().all(is_private) {
            over_keys.insert(0, at);
        }
    }

    // An epilogue is one stage with its product, so they must have the same columns.
    let is_sound = all.iter().enumerate().all(|(at, stage)| {
        !matches!(stage, Stage::Product(product) if product.has_epilogue)
            || over_keys.contains(&at) == over_keys.contains(&(at + 1))
    });
    let Zeros { period, keys, limits } = zeros;
    is_sound.then(|| Masked { over_keys, contexts, keys: keys.clone(), period: period.clone(), limits })
}

fn zeros_of<'a>(stages: &Stages<'a>, stage: &Stage) -> Option<Zeros<'a>> {
    let (block, Stage::Product(product)) = (stages.block, stage) else { return None };
    let node = &block[product.node];
    let left = behind_reshapes(block, node.inputs[0]);
    let [.., period, keys] = &block[left].ty.shape[..] else { return None };
    // A zero that is left out could have changed the sign of a sum that underflows, which only a gradient may overlook.
    let is_suited = node.op == Op::Contract(Precision::Full)
        && node.origin.is_backward()
        && product.operands.method.is_gemm()
        && product.operands.left.value == left
        && block[node.inputs[0]].ty.shape.last() == Some(keys)
        && block[left].ty.count() == &stages.kernel.rows * keys;

    // Attention's scale leaves a zero as it is, but for its sign.
    let is_finite = |id: NodeId| literal_behind_views(block, id).is_some_and(|number| number.to::<f64>().is_finite());
    let selected = match (&block[left].op, &block[left].inputs[..]) {
        (Op::Binary(BinaryOp::Mul), &[scaled, scale]) if is_finite(scale) => scaled,
        _ => left,
    };
    let limits = if is_suited { Masking::of(block, selected, 0.0, stages.is_readable).limits } else { Vec::new() };
    (!limits.is_empty()).then_some(Zeros { period, keys, limits })
}

/// Whether all that the stage does is to store rows of so many `columns`.
fn stores_rows_of(stages: &Stages<'_>, stage: &Stage, columns: &Expr) -> bool {
    match stage {
        Stage::Product(product) => {
            product.operands.method.is_gemm() && stages.block[product.node].ty.shape.last() == Some(columns)
        }
        Stage::Loop(own) => own
            .sweeps
            .iter()
            .all(|sweep| sweep.action == Action::Store && sweep.columns(&stages.kernel.rows) == *columns),
        Stage::Control(_) => false,
    }
}
