//! The memory plan: where each value lies that leaves its kernel, and when that memory is taken and given back.
//!
//! | a value that | lives in |
//! |---|---|
//! | is an output, goes in or out of a control step, or outlives its phase | a tensor of its own, which the plan holds
//! |
//! | a later kernel reads | a slot of the workspace |
//! | only its own kernel reads | whatever the device gives it |

use std::ops::RangeInclusive;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Task;
use super::sizes::SizeTableBuilder;
use super::slots::SlotAllocator;
use crate::base::observe::stage;
use crate::compiler::fuse::behind_reshapes;
use crate::graph::{Block, NodeId, Op};
use crate::program::{HeldId, PhaseId, Place, SlotId};

pub(in crate::compiler) struct MemoryPlan {
    places: FxHashMap<NodeId, Place>,
    /// How many tensors the plan holds in all.
    pub(super) held: usize,
    /// The last task that reads each value. An output has none, since it is needed to the end.
    pub(super) last_readers: FxHashMap<NodeId, usize>,
    /// One for each task.
    pub(super) tasks: Vec<TaskMemory>,
}

#[derive(Clone, Default)]
pub(super) struct TaskMemory {
    /// The tensors that are released before the task's own are allocated.
    pub releases: Vec<HeldId>,
    /// The values that get tensors just before it runs.
    pub allocations: Vec<NodeId>,
}

/// What the tasks do with their values.
#[derive(Default)]
struct Liveness {
    /// The values that tasks write, in the order of their first writes.
    written: Vec<NodeId>,
    /// For each of those, the tasks from its first write to its last use.
    lifetimes: FxHashMap<NodeId, RangeInclusive<usize>>,
    /// The last task that reads each value that is no output. Inputs and constants are among them.
    last_readers: FxHashMap<NodeId, usize>,
    /// The values that must be tensors of their own.
    whole_tensors: FxHashSet<NodeId>,
    /// Those among them that a control step makes, so that the plan need not allocate them.
    control_results: FxHashSet<NodeId>,
}

impl MemoryPlan {
    /// Plans a block that has so many `inputs`, and whose tasks run in `phases`. Its slots are added to the workspace,
    /// which all blocks of a graph share.
    pub(super) fn new(
        block: &Block,
        tasks: &[Task],
        inputs: usize,
        phases: &[PhaseId],
        sizes: &mut SizeTableBuilder,
    ) -> MemoryPlan {
        let _stage = stage!("memory");
        let liveness = Liveness::of(block, tasks);
        let mut plan = MemoryPlan {
            places: FxHashMap::default(),
            held: inputs,
            last_readers: liveness.last_readers,
            tasks: vec![TaskMemory::default(); tasks.len()],
        };
        // For each phase, its slots and their numbers in the workspace.
        let mut workspace_slots: FxHashMap<PhaseId, (SlotAllocator, Vec<SlotId>)> = FxHashMap::default();
        for id in liveness.written {
            let (start, end) = liveness.lifetimes[&id].clone().into_inner();
            sizes.phase = phases[start];
            let place = if liveness.whole_tensors.contains(&id) || phases[end] != phases[start] {
                if !liveness.control_results.contains(&id) {
                    plan.tasks[start].allocations.push(id);
                }
                plan.held += 1;
                Place::Held(HeldId::new(plan.held - 1))
            } else if end != start {
                let (slots, ids) = workspace_slots.entry(sizes.phase).or_default();
                let slot = slots.assign(start..=end, &block[id].ty.bytes(), sizes);
                if slot == ids.len() {
                    ids.push(sizes.add_slot());
                }
                Place::Workspace(ids[slot])
            } else {
                continue;
            };
            plan.places.insert(id, place);
        }
        for (id, node) in block.iter() {
            match node.op {
                Op::Input(number) => plan.places.insert(id, Place::Held(HeldId(number))),
                Op::Constant(constant) => plan.places.insert(id, Place::Constant(constant)),
                _ => None,
            };
        }

        for (slots, ids) in workspace_slots.into_values() {
            ids.into_iter().zip(slots.finish()).for_each(|(id, slot)| sizes.set_slot(id, slot));
        }
        plan.add_releases(tasks);
        plan
    }

    /// The place of a value, unless only its own kernel reads it.
    pub fn place(&self, value: NodeId) -> Option<Place> {
        self.places.get(&value).copied()
    }

    /// Releases each tensor after its last use, if anything is allocated later. So new state takes the place of the
    /// old. None goes before the last step that can fail on its data, which leaves a caller's state as it was.
    fn add_releases(&mut self, tasks: &[Task]) {
        let last_failure = tasks.iter().rposition(|task| task.can_fail);
        let last_allocation = self.tasks.iter().rposition(|task| !task.allocations.is_empty()).unwrap_or(0);

        let mut last_uses: Vec<Option<usize>> = vec![None; self.held];
        for (value, place) in &self.places {
            if let Place::Held(held) = place {
                let last_reader = self.last_readers.get(value).copied().unwrap_or(usize::MAX);
                last_uses[held.index()] = last_uses[held.index()].max(Some(last_reader)).max(last_failure);
            }
        }
        for (held, last_use) in last_uses.into_iter().enumerate() {
            if let Some(last_use) = last_use
                && last_use < last_allocation
            {
                self.tasks[last_use + 1].releases.push(HeldId::new(held));
            }
        }
    }
}

impl Liveness {
    fn of(block: &Block, tasks: &[Task]) -> Liveness {
        let mut liveness = Liveness::default();
        for (time, Task { reads, writes, control, .. }) in tasks.iter().enumerate() {
            for &value in writes {
                liveness.lifetimes.entry(value).or_insert_with(|| {
                    liveness.written.push(value);
                    time..=time
                });
            }
            for value in reads.iter().chain(writes) {
                liveness.lifetimes.entry(*value).and_modify(|lifetime| *lifetime = *lifetime.start()..=time);
            }
            liveness.last_readers.extend(reads.iter().map(|&value| (value, time)));
            if control.is_some() {
                liveness.whole_tensors.extend(reads.iter().chain(writes));
                liveness.control_results.extend(writes);
            }
        }
        for &output in &block.outputs {
            let value = behind_reshapes(block, output);
            liveness.whole_tensors.insert(value);
            liveness.last_readers.remove(&value);
        }
        liveness
    }
}
