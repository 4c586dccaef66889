//! The unified address space: the memory of every device, and pinned host memory.

mod allocation;
mod copy;
mod races;
mod region;
mod violation;

use std::collections::BTreeMap;

use allocation::Allocation;
pub use allocation::Place;
pub use races::{Access, Clock, Knowledge};
pub use region::Region;
pub use violation::Violation;

/// Device addresses start beyond the 48 bits that a process is given, so the host faults if it dereferences one.
const FIRST_DEVICE_ADDRESS: u64 = 0x00d0_0000_0000_0000;
const ALIGNMENT: u64 = 256;
/// The unallocated space after each device allocation. It is an odd multiple of the alignment, so that addresses are
/// not reliably aligned any better than promised.
const GAP: u64 = (1 << 24) + ALIGNMENT;
/// How many freed ranges are remembered. An older one is reported as merely out of bounds.
const FREED_LIMIT: usize = 1 << 16;

/// Every live allocation. Device addresses are never reused.
#[derive(Default)]
pub struct Memory {
    allocations: Vec<Allocation>,
    /// Indices into `allocations`, by start.
    index: BTreeMap<u64, usize>,
    /// The index that the last lookup found. The lanes of a warp nearly always address one allocation.
    recent: usize,
    /// The lengths of freed ranges, by start.
    freed: BTreeMap<u64, usize>,
    address_space_used: u64,
    /// An address in each page that has a history in the current launch.
    touched: Vec<u64>,
    /// Likewise for the launches since the last [`Self::settle`].
    unsettled: Vec<u64>,
}

impl Memory {
    /// Returns the address of `len` new bytes.
    pub fn allocate(&mut self, len: usize, place: Place) -> u64 {
        let allocation = if let Place::Pinned { mapped } = place {
            Allocation::pinned(len, mapped)
        } else {
            let start = FIRST_DEVICE_ADDRESS + self.address_space_used;
            self.address_space_used += (len as u64).next_multiple_of(ALIGNMENT) + GAP;
            Allocation::on_device(start, len, place)
        };
        let start = allocation.start;
        self.index.insert(start, self.allocations.len());
        self.allocations.push(allocation);
        start
    }

    /// Frees the allocation that begins at `start`, which must exist, and returns its length.
    pub fn free(&mut self, start: u64) -> usize {
        let index = self.index.remove(&start).expect("the allocation is live");
        let len = self.allocations.swap_remove(index).len;
        if let Some(moved) = self.allocations.get(index) {
            self.index.insert(moved.start, index);
        }
        self.freed.insert(start, len);
        if self.freed.len() > FREED_LIMIT {
            self.freed.pop_first();
        }
        len
    }

    /// Where the allocation that begins at `start` lives, if there is one.
    pub fn place_of_start(&self, start: u64) -> Option<Place> {
        self.index.get(&start).map(|&index| self.allocations[index].place)
    }

    /// Where a range lives, if one allocation holds all of it.
    pub fn place(&mut self, address: u64, len: usize) -> Result<Place, Violation> {
        Ok(self.find(address, len)?.place)
    }

    /// The page and the offset in it for an aligned access by a kernel on `device`.
    #[inline(always)]
    pub fn resolve(&mut self, address: u64, len: usize, device: usize) -> Result<(&mut Region, usize), Violation> {
        match self.find(address, len)?.place {
            Place::Device(owner) | Place::Variable(owner) if owner != device => {
                return Err(Violation::OtherDevice(owner));
            }
            Place::Pinned { mapped: false } => return Err(Violation::Unmapped),
            _ => {}
        }
        let (page, offset) = self.allocations[self.recent].page(address);
        if !page.has_history() {
            self.touched.push(address);
        }
        Ok((page, offset))
    }

    /// Forgets who accessed what, since a launch is ordered before all later work.
    pub fn end_launch(&mut self) {
        while let Some(address) = self.touched.pop() {
            self.find(address, 1).expect("nothing is freed during a launch").page(address).0.drop_history();
            self.unsettled.push(address);
        }
    }

    /// Notes that every launch so far has ended, before what comes next begins.
    pub fn settle(&mut self) {
        while let Some(address) = self.unsettled.pop() {
            if let Ok(allocation) = self.find(address, 1) {
                allocation.page(address).0.settle();
            }
        }
    }

    #[inline(always)]
    fn find(&mut self, address: u64, len: usize) -> Result<&mut Allocation, Violation> {
        if !self.allocations.get(self.recent).is_some_and(|recent| recent.contains(address, len)) {
            self.recent = self.search(address, len)?;
        }
        Ok(&mut self.allocations[self.recent])
    }

    fn search(&self, address: u64, len: usize) -> Result<usize, Violation> {
        let below = self.index.range(..=address).next_back().map(|(_, &index)| (index, &self.allocations[index]));
        let is_freed =
            || self.freed.range(..=address).next_back().is_some_and(|(start, &len)| address - start < len as u64);
        match below {
            Some((index, allocation)) if allocation.contains(address, len) => Ok(index),
            _ if is_freed() => Err(Violation::Freed),
            Some((_, &Allocation { start, len, .. })) if address - start < len as u64 + GAP / 2 => {
                Err(Violation::OutOfBounds { start, len })
            }
            _ => Err(Violation::Unallocated),
        }
    }
}
