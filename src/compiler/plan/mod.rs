//! Makes the plan of a graph, for any device.
//!
//! The device's [`Backend`] schedules each block as a list of [`Task`]s. [`memory`] decides where the values between
//! them lie, and [`steps`] puts allocations, launches, branches and loops in order.

mod check;
mod memory;
mod sizes;
mod slots;
mod steps;

pub(super) use check::check_of;
pub(super) use memory::MemoryPlan;
use rustc_hash::FxHashMap;
pub(super) use sizes::SizeTableBuilder;
pub(super) use slots::SlotAllocator;
pub(super) use steps::{Planned, assemble};

use crate::base::Result;
use crate::compiler::fuse::{Spelled, behind_reshapes};
use crate::graph::{Block, NodeId, Op};

/// What planning needs of a device.
pub(super) trait Backend {
    type Schedule;
    type Launch;

    fn schedule(&mut self, given: &Block) -> Self::Schedule;

    /// The block that the schedule speaks of, and what it does with that block's values, in order.
    fn outline(schedule: &Self::Schedule) -> (&Spelled, Vec<Task>);

    /// The launch for the task at `position`, which is no control step.
    fn launch(
        &mut self,
        schedule: &Self::Schedule,
        position: usize,
        planned: &Planned<'_>,
        sizes: &mut SizeTableBuilder,
    ) -> Result<Self::Launch>;

    /// Is shown each schedule once it has its memory.
    fn note(&mut self, _schedule: &Self::Schedule, _planned: &Planned<'_>) {}
}

/// A kernel or a control step, as far as memory is concerned.
pub(super) struct Task {
    pub reads: Vec<NodeId>,
    pub writes: Vec<NodeId>,
    /// Whether it can fail on its data.
    pub can_fail: bool,
    pub control: Option<Control>,
}

/// An op that takes and gives whole tensors, and is a step of the plan: one with several results, a scatter taking over
/// its base, or one that the device leaves to the host.
#[derive(Clone)]
pub(super) struct Control {
    pub node: NodeId,
    pub operands: Vec<NodeId>,
    /// The stored value behind each operand.
    pub reads: Vec<NodeId>,
    /// Each result that is used, with its number.
    pub results: Vec<(usize, NodeId)>,
}

impl Control {
    pub fn new(block: &Block, node: NodeId, operands: &[NodeId], results: Vec<(usize, NodeId)>) -> Control {
        let reads = operands.iter().map(|&operand| behind_reshapes(block, operand)).collect();
        Control { node, operands: operands.to_vec(), reads, results }
    }

    pub fn task(&self) -> Task {
        let writes = self.results.iter().map(|(_, id)| *id).collect();
        Task { reads: self.reads.clone(), writes, can_fail: true, control: Some(self.clone()) }
    }
}

/// For each op with several results, those that are used, each with its number.
pub(super) fn used_results(block: &Block) -> FxHashMap<NodeId, Vec<(usize, NodeId)>> {
    let mut used = FxHashMap::<_, Vec<_>>::default();
    for (id, node) in block.iter() {
        if let Op::Result(number) = node.op {
            used.entry(node.inputs[0]).or_default().push((number as usize, id));
        }
    }
    used
}
