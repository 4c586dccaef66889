//! Within one kernel: which sweeps share a loop, and which loops are epilogues.

use super::kernels::{Kernel, Loop, Stage};
use crate::base::Expr;
use crate::compiler::fuse::index::same_place;
use crate::compiler::fuse::{Action, Footprint, MOST_INLINED, Read, Sweep};
use crate::graph::{Block, NodeId};
use crate::program::cpu::MOST_FOLDS;

/// Adds a sweep to the kernel, in the same loop as the one before where it can.
pub(super) fn append_sweep(kernel: &mut Kernel, sweep: Sweep, footprint: Footprint) {
    let next = Loop { sweeps: vec![sweep], reads: footprint.reads, computed: footprint.computed };
    match kernel.stages.last_mut() {
        Some(Stage::Loop(last)) if can_merge(last, &next, &kernel.rows) => {
            last.sweeps.extend(next.sweeps);
            last.reads.extend(next.reads);
            last.computed.extend(next.computed);
        }
        _ => kernel.stages.push(Stage::Loop(next)),
    }
}

fn can_merge(last: &Loop, next: &Loop, rows: &Expr) -> bool {
    // Empty rows are equally long whatever their shapes.
    let columns = last.sweeps[0].columns(rows);
    if columns == Expr::ZERO || next.sweeps[0].columns(rows) != columns {
        return false;
    }
    if last.computed.len() + next.computed.len() > 2 * MOST_INLINED
        || last.reads.len() + next.reads.len() > 2 * MOST_INLINED
    {
        return false;
    }

    // Any other action than storing, or folding or scanning along the row, keeps a loop to itself.
    let others: Vec<&Sweep> =
        last.sweeps.iter().chain(&next.sweeps).filter(|own| own.action != Action::Store).collect();
    let folds_along_the_row = |sweep: &&Sweep| {
        matches!(sweep.action, Action::Fold { axis, .. } if axis + 1 == sweep.shape.len())
            && sweep.shape.last() == others[0].shape.last()
    };
    // Of what the loop itself stores, only the element in hand exists yet.
    let here = same_place(rows, &columns);
    let is_ready = |read: &Read| {
        let mut writers = last.sweeps.iter().filter(|sweep| sweep.node == read.value);
        writers.all(|sweep| (sweep.action == Action::Store || sweep.carries()) && read.offset == here)
    };
    let is_one_scan = matches!(others[..], [only] if only.carries());
    (is_one_scan || others.len() <= MOST_FOLDS && others.iter().all(folds_along_the_row))
        && next.reads.iter().all(is_ready)
}

/// Marks the products that have an epilogue, once the kernel has all its stages.
pub(super) fn mark_epilogues(block: &Block, kernel: &mut Kernel) {
    for next in 1..kernel.stages.len() {
        if let [Stage::Product(product), Stage::Loop(stage)] = &mut kernel.stages[next - 1..=next] {
            product.has_epilogue = is_epilogue(block, &kernel.rows, product.node, stage);
        }
    }
}

fn is_epilogue(block: &Block, rows: &Expr, product: NodeId, stage: &Loop) -> bool {
    let columns = block[product].ty.shape.last().expect("a product has columns");
    let here = same_place(rows, columns);
    stage.sweeps.iter().any(|sweep| sweep.action == Action::Store)
        && stage.sweeps[0].columns(rows) == *columns
        && stage.reads.iter().all(|read| read.value != product || read.offset == here)
}
