//! Where a kernel keeps the values that never leave it. One that a later stage reads gets a slot of the scratch, for
//! one block of rows. One that only its own loop reads stays in registers.

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use super::kernels::{Kernel, Product, Stage};
use super::schedule::Schedule;
use crate::compiler::fuse::Action;
use crate::compiler::fuse::index::same_place;
use crate::compiler::plan::{MemoryPlan, SizeTableBuilder, SlotAllocator};
use crate::graph::{Block, NodeId};
use crate::program::cpu::Location;
use crate::program::{Slot, SlotId};

/// The memory of one kernel.
pub(super) struct KernelMemory<'a> {
    whole: &'a MemoryPlan,
    /// The location of each value that the memory plan has no place for.
    own: FxHashMap<NodeId, Location>,
    pub scratch: Vec<Slot>,
}

/// The values that a kernel writes and no other reads, in order, each with the stages from its write to its last read.
type Lifetimes = Vec<(NodeId, RangeInclusive<usize>)>;

impl<'a> KernelMemory<'a> {
    pub fn new(schedule: &Schedule, kernel: &Kernel, whole: &'a MemoryPlan, sizes: &mut SizeTableBuilder) -> Self {
        let block = &schedule.spelled.block;
        let mut lifetimes = lifetimes(kernel, whole);
        let mut overwritten = merge_overwritten_products(block, kernel, &mut lifetimes);
        overwritten.extend(merge_overwritten_operands(schedule, kernel, &mut lifetimes));

        let (mut own, mut slots) = (FxHashMap::default(), SlotAllocator::default());
        for (id, stages) in lifetimes.into_iter().filter(|(_, stages)| stages.start() != stages.end()) {
            let row_bytes = &schedule.row_lengths[&id] * block[id].ty.dtype.size_in_bytes() as i64;
            let slot = SlotId::new(slots.assign(stages, &row_bytes, sizes));
            own.insert(id, Location::Scratch { slot, row_bytes: sizes.id(&row_bytes) });
        }
        let mut memory = KernelMemory { whole, own, scratch: slots.finish() };
        for (value, result) in overwritten.into_iter().rev() {
            debug_assert!(schedule.row_lengths[&result] == schedule.row_lengths[&value]);
            memory.own.insert(value, memory.location(result).expect("the result outlives its loop"));
        }
        memory
    }

    /// A value that only its own loop reads has none.
    pub fn location(&self, value: NodeId) -> Option<Location> {
        self.whole.place(value).map(Location::Whole).or_else(|| self.own.get(&value).copied())
    }
}

fn lifetimes(kernel: &Kernel, whole: &MemoryPlan) -> Lifetimes {
    let mut lifetimes = Lifetimes::new();
    for (time, stage) in kernel.stages.iter().enumerate() {
        for value in stage.writes() {
            if whole.place(value).is_none() && lifetimes.iter().all(|(known, _)| *known != value) {
                lifetimes.push((value, time..=time));
            }
        }
        // An epilogue starts while its product is still reading.
        let has_epilogue = matches!(stage, Stage::Product(product) if product.has_epilogue);
        let (reads, read_until) = (stage.reads(), time + usize::from(has_epilogue));
        for (_, stages) in lifetimes.iter_mut().filter(|(value, _)| reads.contains(value)) {
            *stages = *stages.start()..=read_until.max(*stages.end());
        }
    }
    lifetimes
}

/// Finds each product that only its epilogue reads, and a result of that epilogue that can overwrite it. The two then
/// count as one value, and the GEMM writes straight to where the result will be. Returns each such product, with its
/// result.
fn merge_overwritten_products(block: &Block, kernel: &Kernel, lifetimes: &mut Lifetimes) -> Vec<(NodeId, NodeId)> {
    let mut overwritten = Vec::new();
    for (time, pair) in kernel.stages.windows(2).enumerate() {
        let [Stage::Product(product), Stage::Loop(epilogue)] = pair else { continue };
        let ends_in_epilogue = |value| lifetimes.iter().any(|(own, stages)| *own == value && *stages.end() == time + 1);
        if !product.has_epilogue || !ends_in_epilogue(product.node) {
            continue;
        }
        let mut stored = epilogue.sweeps.iter().filter(|sweep| sweep.action == Action::Store).map(|own| own.node);
        if let Some(result) =
            stored.find(|&id| block[id].ty.dtype == block[product.node].ty.dtype && !ends_in_epilogue(id))
        {
            lifetimes.retain(|(value, _)| *value != product.node);
            if let Some((_, stages)) = lifetimes.iter_mut().find(|(value, _)| *value == result) {
                *stages = time..=*stages.end();
            }
            overwritten.push((product.node, result));
        }
    }
    lifetimes.sort_by_key(|(_, stages)| *stages.start());
    overwritten
}

/// Likewise for any other loop, and a value in scratch of which that is the last to read the element in hand. So the
/// steps of a softmax all work in one row.
fn merge_overwritten_operands(
    schedule: &Schedule,
    kernel: &Kernel,
    lifetimes: &mut Lifetimes,
) -> Vec<(NodeId, NodeId)> {
    let (block, mut overwritten) = (&schedule.spelled.block, Vec::new());
    for (time, pair) in (1..).zip(kernel.stages.windows(2)) {
        // An epilogue starts while its product is still reading.
        let [Stage::Loop(_) | Stage::Product(Product { has_epilogue: false, .. }), Stage::Loop(stage)] = pair else {
            continue;
        };
        let Some(result) = stage.sweeps.iter().find(|sweep| sweep.action == Action::Store) else { continue };
        let columns = result.columns(&kernel.rows);
        let here = same_place(&kernel.rows, &columns);
        let can_go = |(value, stages): &(NodeId, RangeInclusive<usize>)| {
            *stages.start() < time
                && *stages.end() == time
                && block[*value].ty.dtype == block[result.node].ty.dtype
                && schedule.row_lengths[value] == columns
                && stage.reads.iter().all(|read| read.value != *value || read.offset == here)
        };
        let is_result =
            |(value, stages): &(NodeId, RangeInclusive<usize>)| *value == result.node && *stages.end() > time;
        if let (Some(old), Some(new)) = (lifetimes.iter().position(can_go), lifetimes.iter().position(is_result)) {
            let (_, stages) = lifetimes.remove(new);
            overwritten.push((lifetimes[old].0, result.node));
            lifetimes[old] = (result.node, *lifetimes[old].1.start()..=*stages.end());
        }
    }
    overwritten
}
