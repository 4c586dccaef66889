//! What a program records of each kernel for the debugging tools.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::kernels::{Kernel, Stage};
use super::memory::MemoryPlan;
use super::schedule::Schedule;
use crate::base::Expr;
use crate::graph::{NodeId, NodeNumber};
use crate::program::Place;
use crate::program::cpu::Notes;

/// `number` gives a node's number in the graph.
pub(super) fn notes(
    schedule: &Schedule,
    memory: &MemoryPlan,
    kernel: &Kernel,
    number: impl Fn(NodeId) -> NodeNumber,
) -> Notes {
    let nodes: BTreeSet<NodeNumber> = kernel.stages.iter().flat_map(Stage::nodes).map(&number).collect();
    let mut results: Vec<(NodeNumber, Place)> = Vec::new();
    for value in kernel.stages.iter().flat_map(Stage::writes) {
        if let Some(place) = memory.place(value)
            && schedule.sources[value.index()].has_same_elements
        {
            // An epilogue may overwrite its product.
            results.retain(|&(_, earlier)| earlier != place);
            results.push((number(value), place));
        }
    }
    Notes { traffic: traffic(schedule, memory, kernel), nodes: nodes.into_iter().collect(), results }
}

/// The bytes that the kernel reads and writes outside its scratch, with each counted once.
fn traffic(schedule: &Schedule, memory: &MemoryPlan, kernel: &Kernel) -> Expr {
    let (mut seen, mut total) = (FxHashSet::default(), Expr::ZERO);
    for stage in &kernel.stages {
        for value in stage.reads().into_iter().chain(stage.writes()) {
            if !seen.insert(value) || memory.place(value).is_none() {
                continue;
            }
            let ty = &schedule.block[value].ty;
            let elements = match stage {
                // A loop may touch only some of a value, as a gather does.
                Stage::Loop(stage) => ty.count().lesser(&Expr::product(&stage.sweeps[0].shape)),
                Stage::Product(_) | Stage::Control(_) => ty.count(),
            };
            total = total + elements * ty.dtype.size_in_bytes() as i64;
        }
    }
    total
}
