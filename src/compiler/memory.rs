//! The memory plan: where each stored value lives, and which values take turns in one slot.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::schedule::{Action, Kernel, Schedule, Stage, behind_reshapes};
use super::sizes::{SizeTable, typical};
use crate::base::observe::stage;
use crate::base::{DType, Expr};
use crate::graph::{NodeId, Op};
use crate::program::cpu::Location;
use crate::program::{HeldId, Place, Slot, SlotId};

/// A value takes a slot of at most this many times its size.
const MOST_WASTE: u64 = 4;

/// A moment in the schedule: a kernel, and a stage of it.
type Time = (usize, usize);

pub(super) struct Memory {
    /// A value that only its own loop reads has no place.
    pub places: FxHashMap<NodeId, Location>,
    pub held: usize,
    /// The last kernel that reads each value. An output has none.
    pub last_readers: FxHashMap<NodeId, usize>,
    /// For each kernel, the values that are allocated just before it.
    pub allocations: Vec<Vec<NodeId>>,
    /// For each kernel, the tensors that are released before those allocations.
    pub releases: Vec<Vec<HeldId>>,
    /// For each kernel, the slots of its scratch.
    pub scratch: Vec<Vec<Slot>>,
}

#[derive(Clone, Copy)]
struct Life {
    birth: Time,
    death: Time,
}

pub(super) fn plan(schedule: &Schedule, inputs: usize, sizes: &mut SizeTable, workspace: &mut Vec<Slot>) -> Memory {
    let _stage = stage!("memory");
    let block = &schedule.block;
    let (mut born, mut lives) = lives(schedule);
    let mut last_readers: FxHashMap<NodeId, usize> =
        stages(schedule).flat_map(|(time, _, stage)| stage.reads().into_iter().map(move |id| (id, time.0))).collect();
    let mut held: FxHashSet<NodeId> = block.outputs.iter().map(|&id| behind_reshapes(block, id)).collect();
    last_readers.retain(|id, _| !held.contains(id));
    let controls = || stages(schedule).map(|(.., stage)| stage).filter(|stage| matches!(stage, Stage::Control(_)));
    let given: FxHashSet<NodeId> = controls().flat_map(Stage::writes).collect();
    held.extend(controls().flat_map(Stage::reads).chain(given.iter().copied()));
    let overwritten = products_overwritten_in_place(schedule, &lives, |id| held.contains(&id));
    for (product, result) in &overwritten {
        let birth = lives[product].birth;
        lives.get_mut(result).expect("a stage writes it").birth = birth;
    }
    born.retain(|id| !overwritten.contains_key(id));
    born.sort_by_key(|id| lives[id].birth);

    let kernels = schedule.kernels.len();
    let mut memory = Memory {
        places: FxHashMap::default(),
        held: inputs,
        last_readers,
        allocations: vec![Vec::new(); kernels],
        releases: vec![Vec::new(); kernels],
        scratch: Vec::new(),
    };
    let (mut shared, mut scratch) = (Slots::default(), (0..kernels).map(|_| Slots::default()).collect::<Vec<_>>());
    for id in born {
        let (Life { birth, death }, bytes) = (lives[&id], block[id].ty.bytes());
        let place = if held.contains(&id) {
            memory.allocations[birth.0].extend((!given.contains(&id)).then_some(id));
            memory.held += 1;
            Location::Whole(Place::Held(HeldId::new(memory.held - 1)))
        } else if death.0 != birth.0 {
            // Threads are at different stages at once, so the workspace changes hands only between kernels.
            let slot = shared.assign(birth.0, death.0, &bytes, sizes);
            Location::Whole(Place::Workspace(SlotId::new(workspace.len() + slot)))
        } else if death != birth {
            let row_bytes = &schedule.row_lengths[&id] * block[id].ty.dtype.size_in_bytes() as i64;
            let slot = scratch[birth.0].assign(birth.1, death.1, &row_bytes, sizes);
            Location::Scratch { slot: SlotId::new(slot), row_bytes: sizes.id(&row_bytes) }
        } else {
            continue;
        };
        memory.places.insert(id, place);
    }
    for (product, result) in overwritten {
        memory.places.insert(product, memory.places[&result]);
    }
    memory.places.extend(block.iter().filter_map(|(id, node)| match node.op {
        Op::Input(number) => Some((id, Location::Whole(Place::Held(HeldId(number))))),
        Op::Constant(constant) => Some((id, Location::Whole(Place::Constant(constant)))),
        _ => None,
    }));
    plan_releases(schedule, &mut memory);
    workspace.extend(shared.tenants);
    memory.scratch = scratch.into_iter().map(|slots| slots.tenants).collect();
    memory
}

/// A tensor is released after its last use, if anything is allocated later. So new state takes the place of the old.
/// None goes before the last step that can fail on its data, which leaves a caller's state as it was.
fn plan_releases(schedule: &Schedule, memory: &mut Memory) {
    let can_fail = |stage: &Stage| match stage {
        Stage::Sweeps(nest) => nest.sweeps[0].action.is_check(),
        Stage::Control(_) => true,
        Stage::Product(_) => false,
    };
    let last_failure = schedule.kernels.iter().rposition(|kernel| kernel.stages.iter().any(can_fail)).unwrap_or(0);
    let last_allocation = memory.allocations.iter().rposition(|values| !values.is_empty()).unwrap_or(0);
    // A product shares its place with what overwrites it, so the last use is that of the place.
    let mut last_uses = vec![None; memory.held];
    for (id, place) in &memory.places {
        if let Location::Whole(Place::Held(held)) = place {
            let last_use = memory.last_readers.get(id).copied().unwrap_or(usize::MAX);
            last_uses[held.index()] = last_uses[held.index()].max(Some(last_use.max(last_failure)));
        }
    }
    for (held, last_use) in last_uses.into_iter().enumerate() {
        if let Some(last_use) = last_use.filter(|&last_use| last_use < last_allocation) {
            memory.releases[last_use + 1].push(HeldId::new(held));
        }
    }
}

/// The values that stages write, in order, and when each is first written and last read.
fn lives(schedule: &Schedule) -> (Vec<NodeId>, FxHashMap<NodeId, Life>) {
    let (mut born, mut lives) = (Vec::new(), FxHashMap::default());
    for (time, _, stage) in stages(schedule) {
        for id in stage.writes() {
            lives.entry(id).or_insert_with(|| {
                born.push(id);
                Life { birth: time, death: time }
            });
        }
        // An epilogue starts while its product is still reading.
        let until = if matches!(stage, Stage::Product(_)) { (time.0, time.1 + 1) } else { time };
        for id in stage.reads() {
            lives.entry(id).and_modify(|life| life.death = life.death.max(until));
        }
    }
    (born, lives)
}

fn stages(schedule: &Schedule) -> impl Iterator<Item = (Time, &Kernel, &Stage)> {
    let kernels = schedule.kernels.iter().enumerate();
    kernels.flat_map(|(k, kernel)| kernel.stages.iter().enumerate().map(move |(s, stage)| ((k, s), kernel, stage)))
}

/// Products that only the next loop reads, element for element, each with a result of that loop that can
/// replace it. The GEMM then writes straight to where the result will be.
fn products_overwritten_in_place(
    schedule: &Schedule,
    lives: &FxHashMap<NodeId, Life>,
    is_held: impl Fn(NodeId) -> bool,
) -> FxHashMap<NodeId, NodeId> {
    let replacement = |((k, s), kernel, stage): (Time, &Kernel, &Stage)| {
        let (Stage::Product(product), Some(Stage::Sweeps(nest))) = (stage, kernel.stages.get(s + 1)) else {
            return None;
        };
        let columns = &schedule.row_lengths[&product.node];

        let only_here = lives[&product.node].death == (k, s + 1) && !is_held(product.node);
        let in_step = nest.read_in_place(product.node, &kernel.rows, columns);
        let mut results = nest.sweeps.iter().filter(|sweep| sweep.action == Action::Store).map(|sweep| sweep.node);
        let result = results.find(|&id| {
            let kept = is_held(id) || lives[&id].death != (k, s + 1);
            kept && schedule.block[id].ty.dtype == DType::F32 && schedule.row_lengths[&id] == *columns
        });
        result.filter(|_| only_here && in_step).map(|result| (product.node, result))
    };
    stages(schedule).filter_map(replacement).collect()
}

#[derive(Default)]
struct Slots {
    tenants: Vec<Slot>,
    /// Free slots, by their typical size.
    free: BTreeSet<(u64, usize)>,
    /// Occupied slots with their typical sizes, by the last moment at which their tenant is read.
    busy: BTreeSet<(usize, u64, usize)>,
}

impl Slots {
    /// Values must come in order of birth. Each takes the smallest free slot that holds it, or else grows the largest.
    /// It leaves a slot that it would mostly waste to a larger value.
    fn assign(&mut self, birth: usize, death: usize, bytes: &Expr, sizes: &mut SizeTable) -> usize {
        while let Some(&(_, room, slot)) = self.busy.first().filter(|(until, ..)| *until < birth) {
            self.busy.pop_first();
            self.free.insert((room, slot));
        }
        let wanted = typical(bytes) as u64;
        let larger = self.free.range((wanted, 0)..).next().filter(|(room, _)| room / MOST_WASTE <= wanted);
        let (room, slot) =
            larger.or_else(|| self.free.range(..(wanted, 0)).next_back()).copied().unwrap_or_else(|| {
                self.tenants.push(Slot::default());
                (0, self.tenants.len() - 1)
            });
        self.free.remove(&(room, slot));
        crate::base::intern(&mut self.tenants[slot].sizes, sizes.id(bytes));
        self.busy.insert((death, room.max(wanted), slot));
        slot
    }
}
