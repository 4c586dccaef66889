//! The left-hand matrix: where its elements lie, and a copy of them if that suits the tiles better.

use std::ops::Range;

use smallvec::SmallVec;

use super::simd::Simd;
use super::{DEPTH_BLOCK, PANEL};
use crate::runtime::program::Steps;

/// The most rows that are packed, which is more than a block has.
const MOST_PACKED_ROWS: usize = 144;
/// Room for them, in elements. Each tile has a spare cache line, so that they do not all start in one set of the cache.
pub(super) const PACK: usize = (MOST_PACKED_ROWS + 8) * (DEPTH_BLOCK + PANEL);

pub(super) type Offsets = SmallVec<[isize; 256]>;

#[derive(Clone, Copy)]
pub(in crate::runtime) struct Left<'a> {
    pub start: *const f32,
    pub rows: &'a [Steps<isize>],
    pub depth: &'a [Steps<isize>],
}

/// Positions that lie one stride of the innermost axis apart.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub offset: isize,
    pub len: usize,
}

/// Some rows, for some of the depth.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub start: *const f32,
    /// Where each row starts.
    pub rows: &'a [isize],
    /// The depth, from the start of a row.
    pub runs: &'a [Run],
    pub step: isize,
}

impl Block<'_> {
    /// Each step along a transposed row is another cache line, and each tile of columns would fetch them all again.
    pub fn is_worth_packing(&self, columns: usize) -> bool {
        self.step.unsigned_abs() >= PANEL && columns >= 2 * PANEL && self.rows.len() <= MOST_PACKED_ROWS
    }

    /// Copies each tile so that its rows are neighbours and its depth steps by `S::ROWS`. Returns where each row
    /// starts.
    ///
    /// # Safety
    /// The block must be valid and [worth packing](Block::is_worth_packing), and `out` have room for [`PACK`].
    pub unsafe fn pack<S: Simd>(&self, out: *mut f32) -> Offsets {
        let tile_size = self.runs.iter().map(|run| run.len).sum::<usize>() * S::ROWS + PANEL;
        let tiles: SmallVec<[Range<usize>; 32]> = tiles::<S>(self.rows.len()).collect();
        let adjacent = self.rows.windows(2).all(|pair| pair[1] - pair[0] == 1);
        let steps =
            self.runs.iter().flat_map(|run| (0..run.len as isize).map(|number| run.offset + number * self.step));
        for (k, along) in steps.enumerate() {
            let source = self.start.wrapping_offset(along);
            for (number, rows) in tiles.iter().enumerate() {
                // SAFETY: the caller's promise. A whole tile's worth is copied only where the block has that many rows.
                unsafe {
                    let target = out.add(number * tile_size + k * S::ROWS);
                    if adjacent && rows.start + S::ROWS <= self.rows.len() {
                        let source = source.wrapping_offset(self.rows[rows.start]);
                        S::prefetch(source.wrapping_offset(self.step.wrapping_mul(8)));
                        target.copy_from_nonoverlapping(source, S::ROWS);
                    } else {
                        self.rows[rows.clone()]
                            .iter()
                            .enumerate()
                            .for_each(|(row, &at)| *target.add(row) = *source.wrapping_offset(at));
                    }
                }
            }
        }
        tiles
            .iter()
            .enumerate()
            .flat_map(|(number, rows)| (0..rows.len()).map(move |row| (number * tile_size + row) as isize))
            .collect()
    }
}

/// The fewest tiles that hold `rows`, of nearly one height.
pub(super) fn tiles<S: Simd>(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.div_ceil(S::ROWS).max(1);
    let (height, taller) = (rows / count, rows % count);
    let edge = move |number: usize| number * height + number.min(taller);
    (0..rows.div_ceil(S::ROWS)).map(move |number| edge(number)..edge(number + 1))
}

/// The stride within a run of `axes`.
pub(super) fn step(axes: &[Steps<isize>]) -> isize {
    axes[axes.len() - 1].stride
}

/// The runs that make up `positions`, which count through `axes` in row-major order.
pub(super) fn runs(axes: &[Steps<isize>], mut positions: Range<usize>) -> impl Iterator<Item = Run> {
    std::iter::from_fn(move || {
        if positions.is_empty() {
            return None;
        }
        let (mut outer, mut offset, mut len) = (positions.start as isize, 0, None);
        for axis in axes[1..].iter().rev() {
            let position = outer % axis.count;
            offset += position * axis.stride;
            len = len.or(Some((axis.count - position) as usize));
            outer /= axis.count;
        }
        let len = len.map_or(positions.len(), |len| len.min(positions.len()));
        positions.start += len;
        Some(Run { offset: offset + outer * axes[0].stride, len })
    })
}

/// The offset of each of `positions`.
pub(super) fn offsets(axes: &[Steps<isize>], positions: Range<usize>) -> impl Iterator<Item = isize> {
    let step = step(axes);
    runs(axes, positions).flat_map(move |run| (0..run.len as isize).map(move |number| run.offset + number * step))
}
