//! Gives values with disjoint lifetimes the same slot of memory, by a linear scan with best fit.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::sizes::SizeTableBuilder;
use crate::base::{Expr, intern};
use crate::compiler::typical::typical;
use crate::program::Slot;

/// A value takes a slot of at most this many times its size.
const MOST_WASTE: u64 = 4;

#[derive(Default)]
pub(in crate::compiler) struct SlotAllocator {
    slots: Vec<Slot>,
    free: BTreeSet<Room>,
    /// The slots that are in use, by the last time at which their value is read.
    busy: BTreeSet<(usize, Room)>,
}

/// A slot, ordered by its size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Room {
    /// The typical size of the largest value that it has had.
    bytes: u64,
    slot: usize,
}

impl SlotAllocator {
    /// Returns the number of a slot for a value of so many `bytes`. Lifetimes must come in the order of their starts.
    pub fn assign(&mut self, lifetime: RangeInclusive<usize>, bytes: &Expr, sizes: &mut SizeTableBuilder) -> usize {
        while let Some(&(last_read, room)) = self.busy.first()
            && last_read < *lifetime.start()
        {
            self.busy.pop_first();
            self.free.insert(room);
        }

        let wanted = typical(bytes) as u64;
        let room = self.take_free(wanted).unwrap_or_else(|| {
            self.slots.push(Slot::default());
            Room { bytes: 0, slot: self.slots.len() - 1 }
        });
        intern(&mut self.slots[room.slot].sizes, sizes.id(bytes));
        self.busy.insert((*lifetime.end(), Room { bytes: room.bytes.max(wanted), ..room }));
        room.slot
    }

    /// The smallest free slot that holds so many bytes, unless it would be mostly wasted, and is better left to a
    /// larger value. Otherwise the largest of those that are too small, which then grows.
    fn take_free(&mut self, bytes: u64) -> Option<Room> {
        let exact = Room { bytes, slot: 0 };
        let large_enough = self.free.range(exact..).next().filter(|room| room.bytes / MOST_WASTE <= bytes);
        let room = *large_enough.or_else(|| self.free.range(..exact).next_back())?;
        self.free.take(&room)
    }

    pub fn finish(self) -> Vec<Slot> {
        self.slots
    }
}
