//! The memory plan: where each stored value lives, and when its memory is taken and given back.
//!
//! | a value that | lives in |
//! |---|---|
//! | is an output, goes in or out of a control step, or outlives its phase | a tensor of its own, which the plan holds |
//! | a later kernel reads | a slot of the workspace |
//! | a later stage of its kernel reads | a slot of that kernel's scratch, for one block of rows |
//! | only its own loop reads | registers |

use rustc_hash::{FxHashMap, FxHashSet};

use super::kernels::Stage;
use super::schedule::Schedule;
use super::sizes::SizeTableBuilder;
use super::slots::SlotAllocator;
use crate::base::DType;
use crate::base::observe::stage;
use crate::compiler::fuse::{Action, behind_reshapes};
use crate::graph::{NodeId, Op};
use crate::program::cpu::Location;
use crate::program::{HeldId, PhaseId, Place, Slot, SlotId};

pub(super) struct MemoryPlan {
    /// A value that only its own loop reads has no location.
    pub locations: FxHashMap<NodeId, Location>,
    /// How many tensors the plan holds in all.
    pub held: usize,
    /// The last kernel that reads each value. An output has none, since it is needed to the end.
    pub last_readers: FxHashMap<NodeId, usize>,
    /// One for each kernel of the schedule.
    pub kernels: Vec<KernelMemory>,
}

#[derive(Clone, Default)]
pub(super) struct KernelMemory {
    /// The tensors that are released before the kernel's own are allocated.
    pub releases: Vec<HeldId>,
    /// The values that get tensors just before it runs.
    pub allocations: Vec<NodeId>,
    pub scratch: Vec<Slot>,
}

/// A moment in the schedule.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Time {
    kernel: usize,
    stage: usize,
}

impl Time {
    fn next_stage(self) -> Time {
        Time { stage: self.stage + 1, ..self }
    }
}

/// From the first write of a value to its last read.
#[derive(Clone, Copy)]
struct Lifetime {
    start: Time,
    end: Time,
}

/// What the schedule does with its values.
#[derive(Default)]
struct Liveness {
    /// The values that stages write, in the order of their first writes.
    written: Vec<NodeId>,
    /// The lifetime of each of those.
    lifetimes: FxHashMap<NodeId, Lifetime>,
    /// The last kernel that reads each value that is no output. Inputs and constants are among them.
    last_readers: FxHashMap<NodeId, usize>,
    /// The values that must be tensors of their own.
    whole_tensors: FxHashSet<NodeId>,
    /// Those among them that a control step makes, so that the plan need not allocate them.
    control_results: FxHashSet<NodeId>,
}

/// Plans a block that has so many `inputs`, and whose kernels run in `phases`. Its slots are added to the workspace,
/// which all blocks of a graph share.
pub(super) fn plan(schedule: &Schedule, inputs: usize, phases: &[PhaseId], sizes: &mut SizeTableBuilder) -> MemoryPlan {
    let _stage = stage!("memory");
    let block = &schedule.block;
    let mut liveness = Liveness::of(schedule);
    let overwritten = liveness.merge_overwritten_products(schedule);

    let mut plan = MemoryPlan {
        locations: FxHashMap::default(),
        held: inputs,
        last_readers: liveness.last_readers,
        kernels: vec![KernelMemory::default(); schedule.kernels.len()],
    };
    // For each phase, its slots and their numbers in the workspace.
    let mut workspace_slots: FxHashMap<PhaseId, (SlotAllocator, Vec<SlotId>)> = FxHashMap::default();
    let mut scratch_slots: Vec<SlotAllocator> = schedule.kernels.iter().map(|_| SlotAllocator::default()).collect();
    for id in liveness.written {
        let (Lifetime { start, end }, ty) = (liveness.lifetimes[&id], &block[id].ty);
        debug_assert!(start <= end);
        sizes.phase = phases[start.kernel];
        let location = if liveness.whole_tensors.contains(&id) || phases[end.kernel] != phases[start.kernel] {
            if !liveness.control_results.contains(&id) {
                plan.kernels[start.kernel].allocations.push(id);
            }
            plan.held += 1;
            Location::Whole(Place::Held(HeldId::new(plan.held - 1)))
        } else if end.kernel != start.kernel {
            // Threads are at different stages at once, so the workspace changes hands only between kernels.
            let (slots, ids) = workspace_slots.entry(sizes.phase).or_default();
            let slot = slots.assign(start.kernel..=end.kernel, &ty.bytes(), sizes);
            if slot == ids.len() {
                ids.push(sizes.add_slot());
            }
            Location::Whole(Place::Workspace(ids[slot]))
        } else if end.stage != start.stage {
            let row_bytes = &schedule.row_lengths[&id] * ty.dtype.size_in_bytes() as i64;
            let slot = scratch_slots[start.kernel].assign(start.stage..=end.stage, &row_bytes, sizes);
            Location::Scratch { slot: SlotId::new(slot), row_bytes: sizes.id(&row_bytes) }
        } else {
            continue;
        };
        plan.locations.insert(id, location);
    }
    for (product, result) in overwritten {
        plan.locations.insert(product, plan.locations[&result]);
    }
    for (id, node) in block.iter() {
        let place = match node.op {
            Op::Input(number) => Place::Held(HeldId(number)),
            Op::Constant(constant) => Place::Constant(constant),
            _ => continue,
        };
        plan.locations.insert(id, Location::Whole(place));
    }

    for (slots, ids) in workspace_slots.into_values() {
        ids.into_iter().zip(slots.finish()).for_each(|(id, slot)| sizes.set_slot(id, slot));
    }
    for (kernel, slots) in plan.kernels.iter_mut().zip(scratch_slots) {
        kernel.scratch = slots.finish();
    }
    plan.add_releases(schedule);
    plan
}

impl MemoryPlan {
    /// The place of a value that is in memory whole.
    pub fn place(&self, value: NodeId) -> Option<Place> {
        match self.locations.get(&value)? {
            Location::Whole(place) => Some(*place),
            Location::Scratch { .. } => None,
        }
    }

    /// Releases each tensor after its last use, if anything is allocated later. So new state takes the place of the
    /// old. None goes before the last step that can fail on its data, which leaves a caller's state as it was.
    fn add_releases(&mut self, schedule: &Schedule) {
        let last_failure = schedule.kernels.iter().rposition(|kernel| kernel.stages.iter().any(Stage::can_fail));
        let last_allocation = self.kernels.iter().rposition(|kernel| !kernel.allocations.is_empty()).unwrap_or(0);

        // A product shares its tensor with what overwrites it, so a tensor's last use is the last of any of its values.
        let mut last_uses: Vec<Option<usize>> = vec![None; self.held];
        for (value, location) in &self.locations {
            if let Location::Whole(Place::Held(held)) = location {
                let last_reader = self.last_readers.get(value).copied().unwrap_or(usize::MAX);
                last_uses[held.index()] = last_uses[held.index()].max(Some(last_reader)).max(last_failure);
            }
        }
        for (held, last_use) in last_uses.into_iter().enumerate() {
            if let Some(last_use) = last_use
                && last_use < last_allocation
            {
                self.kernels[last_use + 1].releases.push(HeldId::new(held));
            }
        }
    }
}

impl Liveness {
    fn of(schedule: &Schedule) -> Liveness {
        let mut liveness = Liveness::default();
        for (time, stage) in stages(schedule) {
            let (reads, writes) = (stage.reads(), stage.writes());
            for &value in &writes {
                liveness.lifetimes.entry(value).or_insert_with(|| {
                    liveness.written.push(value);
                    Lifetime { start: time, end: time }
                });
            }
            // An epilogue starts while its product is still reading.
            let has_epilogue = matches!(stage, Stage::Product(product) if product.has_epilogue);
            let read_until = if has_epilogue { time.next_stage() } else { time };
            for &value in &reads {
                liveness.last_readers.insert(value, time.kernel);
                if let Some(lifetime) = liveness.lifetimes.get_mut(&value) {
                    lifetime.end = lifetime.end.max(read_until);
                }
            }
            if let Stage::Control(_) = stage {
                liveness.whole_tensors.extend(reads.iter().chain(&writes));
                liveness.control_results.extend(writes);
            }
        }
        for &output in &schedule.block.outputs {
            let value = behind_reshapes(&schedule.block, output);
            liveness.whole_tensors.insert(value);
            liveness.last_readers.remove(&value);
        }
        liveness
    }

    /// Finds each product that only its epilogue reads, and a result of that epilogue that can overwrite it. The two
    /// then count as one value, and the GEMM writes straight to where the result will be. Returns each such product,
    /// with its result.
    fn merge_overwritten_products(&mut self, schedule: &Schedule) -> FxHashMap<NodeId, NodeId> {
        let mut overwritten = FxHashMap::default();
        for (time, stage) in stages(schedule) {
            let Stage::Product(product) = stage else { continue };
            let ends_in_epilogue =
                |value: NodeId| !self.whole_tensors.contains(&value) && self.lifetimes[&value].end == time.next_stage();
            if !product.has_epilogue || !ends_in_epilogue(product.node) {
                continue;
            }
            let Stage::Loop(epilogue) = &schedule.kernels[time.kernel].stages[time.stage + 1] else {
                unreachable!("an epilogue is a loop")
            };
            let mut stored = epilogue.sweeps.iter().filter(|sweep| sweep.action == Action::Store).map(|own| own.node);
            if let Some(result) = stored.find(|&id| schedule.block[id].ty.dtype == DType::F32 && !ends_in_epilogue(id))
            {
                debug_assert!(schedule.row_lengths[&result] == schedule.row_lengths[&product.node]);
                self.lifetimes.get_mut(&result).expect("the epilogue writes it").start = time;
                overwritten.insert(product.node, result);
            }
        }
        self.written.retain(|value| !overwritten.contains_key(value));
        self.written.sort_by_key(|value| self.lifetimes[value].start);
        overwritten
    }
}

fn stages(schedule: &Schedule) -> impl Iterator<Item = (Time, &Stage)> {
    schedule
        .kernels
        .iter()
        .enumerate()
        .flat_map(|(kernel, own)| own.stages.iter().enumerate().map(move |(stage, own)| (Time { kernel, stage }, own)))
}
