//! [`Pool`]: cuts the segments that the driver gives into blocks, by best fit, and joins free neighbours again.
//!
//! It only keeps accounts, and never calls the driver.

use std::collections::{BTreeMap, BTreeSet};

/// Every block starts at a multiple of this, and has a multiple of it.
const GRAIN: usize = 512;
/// Blocks up to this size share segments of their own, so that none pins down a large one.
const SMALL: usize = 1 << 20;
/// The driver maps memory in pages of this size.
const PAGE: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Pool {
    /// Every block, by its address.
    blocks: BTreeMap<u64, Block>,
    free: BTreeSet<FreeBlock>,
    /// The bytes of the blocks that are in use, and of all the segments.
    pub used: usize,
    pub reserved: usize,
}

#[derive(Clone, Copy)]
struct Block {
    bytes: usize,
    /// The address of its segment.
    segment: u64,
    is_in_small_segment: bool,
    is_free: bool,
}

/// Ordered for the search for a best fit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FreeBlock {
    is_in_small_segment: bool,
    bytes: usize,
    address: u64,
}

impl Block {
    fn at(self, address: u64) -> FreeBlock {
        FreeBlock { is_in_small_segment: self.is_in_small_segment, bytes: self.bytes, address }
    }
}

impl Pool {
    /// The size of the segment to ask the driver for, when no block has so many `bytes`. It has up to an eighth to
    /// spare, so that sizes which creep up seldom need another.
    pub fn segment_for(bytes: usize) -> usize {
        bytes.max(1).next_multiple_of(PAGE.max(bytes.next_power_of_two() / 16))
    }

    /// Like [`Pool::segment_for`], when memory is short.
    pub fn least_segment_for(bytes: usize) -> usize {
        bytes.max(1).next_multiple_of(PAGE)
    }

    /// Adds a segment that was asked for to hold so many `wanted` bytes.
    pub fn add_segment(&mut self, address: u64, bytes: usize, wanted: usize) {
        self.reserved += bytes;
        self.insert_free(
            address,
            Block { bytes, segment: address, is_in_small_segment: wanted <= SMALL, is_free: true },
        );
    }

    /// The address of a block with room for so many bytes, if a free one has it.
    pub fn take(&mut self, wanted: usize) -> Option<u64> {
        let (is_in_small_segment, bytes) = (wanted <= SMALL, wanted.max(1).next_multiple_of(GRAIN));
        let found = *self.free.range(FreeBlock { is_in_small_segment, bytes, address: 0 }..).next()?;
        if found.is_in_small_segment != is_in_small_segment {
            return None;
        }
        let block = self.remove_free(found.address);
        self.blocks.insert(found.address, Block { bytes, is_free: false, ..block });
        if block.bytes > bytes {
            self.insert_free(found.address + bytes as u64, Block { bytes: block.bytes - bytes, ..block });
        }
        self.used += bytes;
        Some(found.address)
    }

    /// Frees a block that [`Pool::take`] gave.
    pub fn give_back(&mut self, mut address: u64) {
        let mut block = self.blocks.remove(&address).expect("the block is in use");
        self.used -= block.bytes;
        let joins =
            |(&address, other): (&u64, &Block)| (other.is_free && other.segment == block.segment).then_some(address);
        let before = self.blocks.range(..address).next_back().and_then(joins);
        let after = self.blocks.range(address..).next().and_then(joins);
        for neighbour in before.into_iter().chain(after) {
            block.bytes += self.remove_free(neighbour).bytes;
            address = address.min(neighbour);
        }
        self.insert_free(address, Block { is_free: true, ..block });
    }

    /// Takes out the segments of which nothing is in use, and returns their addresses.
    pub fn take_free_segments(&mut self) -> Vec<u64> {
        let is_whole = |&address: &u64| {
            self.blocks[&address].segment == address
                && self.blocks.range(address + 1..).next().is_none_or(|(_, next)| next.segment != address)
        };
        let segments: Vec<u64> = self.free.iter().map(|block| block.address).filter(is_whole).collect();
        for &address in &segments {
            self.reserved -= self.remove_free(address).bytes;
        }
        segments
    }

    fn insert_free(&mut self, address: u64, block: Block) {
        self.blocks.insert(address, block);
        self.free.insert(block.at(address));
    }

    fn remove_free(&mut self, address: u64) -> Block {
        let block = self.blocks.remove(&address).expect("a free block is among the blocks");
        self.free.remove(&block.at(address));
        block
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn blocks_never_overlap_and_join_into_whole_segments_again() {
        let (mut pool, mut rng) = (Pool::default(), SmallRng::seed_from_u64(0));
        let (mut held, mut segments, mut end) = (BTreeMap::new(), 0, 0);
        for _ in 0..20_000 {
            if held.len() > rng.random_range(0..40) {
                let address = *held.keys().nth(rng.random_range(0..held.len())).unwrap();
                held.remove(&address);
                pool.give_back(address);
                continue;
            }
            let most = 1 << rng.random_range(0..26);
            let bytes = rng.random_range(0..most);
            let address = pool.take(bytes).unwrap_or_else(|| {
                // Segments that touch must not be joined.
                pool.add_segment(end, Pool::segment_for(bytes), bytes);
                (segments, end) = (segments + 1, end + Pool::segment_for(bytes) as u64);
                pool.take(bytes).unwrap()
            });
            let own_end = address + bytes.max(1) as u64;
            assert!(held.range(..own_end).next_back().is_none_or(|(_, &other_end)| other_end <= address));
            held.insert(address, own_end);
        }
        assert!(segments < 30, "{segments} segments were needed");
        held.into_keys().for_each(|address| pool.give_back(address));
        assert_eq!((pool.take_free_segments().len(), pool.used, pool.reserved), (segments, 0, 0));
    }
}
