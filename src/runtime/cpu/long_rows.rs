//! Folds and scans along a few long rows, which threads share by blocks.
//!
//! What each block comes to is kept in a table, and combined in order. So the bits are those of a row that one thread
//! does alone.

use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};

use smallvec::{SmallVec, smallvec};

use super::block::RowBlock;
use super::probe::StageClocks;
use super::ranges::part;
use super::split::Tile;
use super::team::Team;
use crate::program::cpu::{BlockResults, Columns, FOLD_BLOCK, Loop};

/// The kernel's stage of this `number`, for the rows of one `band`, each in so many `parts`.
pub(super) struct LongRows<'a> {
    pub block: RowBlock<'a>,
    pub stage: &'a Loop,
    pub number: usize,
    pub clocks: &'a StageClocks,
    pub band: Range<usize>,
    pub parts: usize,
}

// SAFETY: its addresses are only read, and `run` gives each task columns of its own behind them.
unsafe impl Sync for LongRows<'_> {}

impl LongRows<'_> {
    /// # Safety
    /// The stage must have these `columns`, which are folded or scanned. What it reads must be written, and nothing else
    /// may use what it writes.
    pub unsafe fn run(&self, columns: Columns, threads: usize, team: &mut Team) {
        let (len, rows, parts) = (self.block.memory.sizes.get(self.stage.columns), self.band.len(), self.parts);
        let blocks = len.div_ceil(FOLD_BLOCK);
        let mut table: SmallVec<[BlockResults; 64]> = smallvec![BlockResults::default(); rows * blocks];
        let mut in_parts = |table: &mut [BlockResults], own: Range<usize>| {
            let table = AtomicPtr::new(table.as_mut_ptr());
            team.run(threads, rows * own.len(), &|task, _| {
                let (row, columns) = (task / own.len(), part(len, parts, own.start + task % own.len(), FOLD_BLOCK));
                // SAFETY: each task has whole blocks of its own, and writes no word of the table that another reads.
                unsafe { self.run_part(row, columns, table.load(Ordering::Relaxed).wrapping_add(row * blocks)) }
            });
        };
        if columns == Columns::Folded {
            in_parts(&mut table, 0..parts);
            for (row, entries) in table.chunks_mut(blocks).enumerate() {
                // SAFETY: all the row's entries are filled, and the other threads have finished.
                unsafe { self.run_part(row, 0..0, entries.as_mut_ptr()) };
            }
        } else {
            // A part is scanned once for its totals, and again when those before it are known. The first needs no
            // totals, and nothing needs those of the last.
            in_parts(&mut table, 0..parts - 1);
            table.iter_mut().for_each(|entry| entry[0] = entry[1]);
            in_parts(&mut table, 1..parts);
        }
    }

    /// # Safety
    /// All that [`RowBlock::run_routine`] demands, for these `columns` of this `row` of the band, and the row's `entries`.
    unsafe fn run_part(&self, row: usize, columns: Range<usize>, entries: *mut BlockResults) {
        let tile = Tile { rows: self.band.start + row..self.band.start + row + 1, columns };
        // SAFETY: the caller has given this thread the tile, and its entries.
        let run = || unsafe { self.block.run_routine(self.stage, &tile, entries) }.expect("it checks nothing");
        self.clocks.time(self.number, run);
    }
}
