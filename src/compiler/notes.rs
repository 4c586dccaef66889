//! What a program records of each kernel for the debugging tools.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::memory::Memory;
use super::schedule::{Kernel, Schedule, Stage};
use crate::base::Expr;
use crate::graph::{NodeId, NodeNumber};
use crate::program::Place;
use crate::program::cpu::{Location, Notes};

impl Memory {
    /// `number` gives a node's number in the graph.
    pub fn notes(&self, schedule: &Schedule, kernel: &Kernel, number: impl Fn(NodeId) -> NodeNumber) -> Notes {
        let nodes: BTreeSet<NodeNumber> = kernel.stages.iter().flat_map(Stage::nodes).map(&number).collect();
        let mut results: Vec<(NodeNumber, Place)> = Vec::new();
        for id in kernel.stages.iter().flat_map(Stage::writes).filter(|&id| !schedule.is_helper(id)) {
            if let Some(&Location::Whole(place @ (Place::Held(_) | Place::Workspace(_)))) = self.places.get(&id) {
                // An epilogue may overwrite its product.
                results.retain(|&(_, earlier)| earlier != place);
                results.push((number(id), place));
            }
        }
        Notes { traffic: self.traffic(schedule, kernel), nodes: nodes.into_iter().collect(), results }
    }

    /// The bytes that the kernel reads and writes outside its scratch, with each counted once.
    fn traffic(&self, schedule: &Schedule, kernel: &Kernel) -> Expr {
        let mut seen = FxHashSet::default();
        let mut total = Expr::ZERO;
        for stage in &kernel.stages {
            // A loop may touch only some of a value, as a gather does.
            let most = if let Stage::Sweeps(nest) = stage { Some(Expr::product(&nest.sweeps[0].shape)) } else { None };
            for id in stage.reads().into_iter().chain(stage.writes()).filter(|&id| seen.insert(id)) {
                if self.places.get(&id).is_some_and(|place| !matches!(place, Location::Scratch { .. })) {
                    let ty = &schedule.block[id].ty;
                    let count = most.iter().fold(ty.count(), |count, most| count.lesser(most));
                    total = total + count * ty.dtype.size_in_bytes() as i64;
                }
            }
        }
        total
    }
}
