//! Packs a block of the left-hand matrix, where the microkernel cannot read it well as it lies.

use std::mem::MaybeUninit;
use std::ops::Range;

use smallvec::SmallVec;

use super::blocking::{KC, LEFT_ROW_STRIDE, LeftBuffer, MC, MOST_MR};
use super::left::{LeftBlock, RowOffsets, Run};
use super::rounding::{Rounding, paired, rounded};
use super::simd::{Simd, keep_rolled};
use crate::base::PANEL;
use crate::runtime::cpu::caches::prefetch;
use crate::runtime::cpu::ranges::even_parts;

/// A transposed matrix is copied by this many steps of its depth, whose lines stay in L1 even if they share one set.
const STEPS_AT_ONCE: usize = 8;

/// A block in the pack buffer.
pub(super) struct PackedLeft {
    start: *const f32,
    rows: RowOffsets,
    depth: [Run; 1],
    step: isize,
}

impl PackedLeft {
    pub fn block(&self) -> LeftBlock<'_> {
        LeftBlock { start: self.start, rows: &self.rows, runs: &self.depth, step: self.step }
    }
}

/// Packs `block` for tiles of at most `mr` rows. Panics if it has more than `MC` rows or `KC` of depth.
///
/// # Safety
/// The machine must have `S`, and each element of the block must be readable.
#[inline(always)]
pub(super) unsafe fn pack<S: Simd>(
    block: LeftBlock<'_>,
    mr: usize,
    rounding: Rounding,
    out: &mut LeftBuffer,
) -> PackedLeft {
    let depth = block.runs.iter().map(|run| run.len).sum();
    assert!(block.rows.len() <= MC && depth <= KC && mr <= MOST_MR);
    // SAFETY: the block is readable, and within the sizes that the buffer has room for.
    unsafe {
        match rounding {
            Rounding::Exact => pack_tiles::<S>(block, mr, depth, out),
            Rounding::Rounded | Rounding::Paired => pack_rounded_rows(block, rounding, depth, out),
        }
    }
}

/// Copies each tile so that its rows are neighbours, and its depth steps by `mr`.
///
/// # Safety
/// The machine must have `S`. The block must be readable, with at most `MC` rows and a `depth` of at most `KC`.
#[inline(always)]
unsafe fn pack_tiles<S: Simd>(block: LeftBlock<'_>, mr: usize, depth: usize, out: &mut LeftBuffer) -> PackedLeft {
    // Each tile ends in a spare cache line.
    let tile_len = depth * mr + PANEL;
    let tiles: SmallVec<[Range<usize>; 32]> = even_parts(block.rows.len(), mr).collect();
    debug_assert!(tiles.len() * tile_len <= out.len());
    let out = out.as_mut_ptr().cast::<f32>();
    let rows_are_adjacent = block.rows.windows(2).all(|pair| pair[1] - pair[0] == 1);

    let mut steps_done = 0;
    for run in block.runs {
        for first in (0..run.len).step_by(STEPS_AT_ONCE) {
            let steps = STEPS_AT_ONCE.min(run.len - first);
            let start = block.start.wrapping_offset(run.offset + first as isize * block.step);
            let source = |k: usize, row: usize| start.wrapping_offset(k as isize * block.step + block.rows[row]);
            for (number, rows) in tiles.iter().enumerate() {
                let target = |k: usize| out.wrapping_add(number * tile_len + (steps_done + k) * mr);
                if rows_are_adjacent && rows.start + MOST_MR <= block.rows.len() {
                    let first_row = source(0, rows.start);
                    for k in 0..steps {
                        let source = first_row.wrapping_offset(k as isize * block.step);
                        // SAFETY: the block has `MOST_MR` adjacent rows from this one on. What is copied beyond the
                        // tile's own rows lands on its next step, which is written later, or on its spare line.
                        unsafe {
                            prefetch(source.wrapping_offset(block.step.wrapping_mul(STEPS_AT_ONCE as isize)).cast());
                            target(k).copy_from_nonoverlapping(source, MOST_MR);
                        }
                    }
                } else {
                    for row in rows.clone() {
                        for k in 0..steps {
                            keep_rolled();
                            // SAFETY: the source is an element of the block, and the target is inside its tile.
                            unsafe { target(k).add(row - rows.start).write(*source(k, row)) };
                        }
                    }
                }
            }
            steps_done += steps;
        }
    }

    let mut rows = RowOffsets::new();
    for (number, tile) in tiles.iter().enumerate() {
        rows.extend((0..tile.len()).map(|row| (number * tile_len + row) as isize));
    }
    PackedLeft { start: out, rows, depth: [Run { offset: 0, len: depth }], step: mr as isize }
}

/// Copies each row, rounded to bf16.
///
/// # Safety
/// The block must be readable, and `depth` must be the length of its runs.
#[inline(always)]
unsafe fn pack_rounded_rows(
    block: LeftBlock<'_>,
    rounding: Rounding,
    depth: usize,
    out: &mut LeftBuffer,
) -> PackedLeft {
    let len = if rounding == Rounding::Paired { depth.div_ceil(2) } else { depth };
    // An odd depth ends in a pair with the zero that follows it here.
    let mut gathered = [0.0; KC];
    for (&row, target) in block.rows.iter().zip(out.chunks_exact_mut(LEFT_ROW_STRIDE)) {
        let run_start = |run: &Run| block.start.wrapping_offset(row + run.offset);
        let values = match block.runs {
            // SAFETY: the row's depth is one run of neighbouring elements, which are readable.
            [run] if block.step == 1 && depth.is_multiple_of(2) => unsafe {
                std::slice::from_raw_parts(run_start(run), depth)
            },
            runs => {
                let mut filled = 0;
                for run in runs {
                    for (k, value) in gathered[filled..][..run.len].iter_mut().enumerate() {
                        // SAFETY: this is an element of the block.
                        *value = unsafe { *run_start(run).offset(k as isize * block.step) };
                    }
                    filled += run.len;
                }
                &gathered
            }
        };
        if rounding == Rounding::Paired {
            for (target, pair) in target[..len].iter_mut().zip(values.chunks_exact(2)) {
                *target = MaybeUninit::new(paired(pair[0], pair[1]));
            }
        } else {
            for (target, &value) in target[..len].iter_mut().zip(values) {
                *target = MaybeUninit::new(rounded(value));
            }
        }
    }
    let rows = (0..block.rows.len()).map(|number| (number * LEFT_ROW_STRIDE) as isize).collect();
    PackedLeft { start: out.as_ptr().cast(), rows, depth: [Run { offset: 0, len }], step: 1 }
}
