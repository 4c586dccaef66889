//! The left-hand matrix: where its elements lie, and a copy of them if that suits the tiles better.

use std::ops::Range;

use smallvec::SmallVec;

use super::simd::Simd;
use super::{DEPTH_BLOCK, PANEL, Rounding, even_parts, paired, rounded_bits};
use crate::runtime::program::Steps;

/// The most rows that are copied at once.
pub(super) const MOST_ROWS: usize = 144;
/// A row of the copy has a spare cache line, so that they do not all start in one set of the cache.
const ROW_STRIDE: usize = DEPTH_BLOCK + PANEL;
/// Room for the copy, in elements. Its last tile may be partly empty.
pub(super) const PACK: usize = (MOST_ROWS + TALLEST) * (ROW_STRIDE + PANEL);
/// The rows of the tallest tile on any target.
const TALLEST: usize = 8;
/// A transposed matrix is copied by this many steps of its depth, whose lines stay in L1 even if they share one set.
const STEPS_AT_ONCE: usize = 8;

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
pub(super) struct LeftPart<'a> {
    pub start: *const f32,
    /// Where each row starts.
    pub rows: &'a [isize],
    /// The depth, from the start of a row.
    pub runs: &'a [Run],
    pub step: isize,
}

/// A block in the packing buffer.
pub(super) struct Copied {
    start: *const f32,
    rows: Offsets,
    depth: [Run; 1],
    step: isize,
}

impl Copied {
    pub fn block(&self) -> LeftPart<'_> {
        LeftPart { start: self.start, rows: &self.rows, runs: &self.depth, step: self.step }
    }
}

impl Left<'_> {
    /// Each step along a transposed row is another cache line, and each tile of columns would fetch them all again.
    pub(super) fn needs_copy(&self, rounding: Rounding, columns: usize) -> bool {
        rounding != Rounding::Exact || step(self.depth).unsigned_abs() >= PANEL && columns >= 2 * PANEL
    }
}

impl LeftPart<'_> {
    /// # Safety
    /// The block must be valid and have at most [`MOST_ROWS`], and `out` must have room for [`PACK`].
    #[inline(always)]
    pub unsafe fn copy<S: Simd>(&self, rounding: Rounding, out: *mut f32) -> Copied {
        let depth = self.runs.iter().map(|run| run.len).sum();
        // SAFETY: the caller's promise.
        unsafe {
            if rounding == Rounding::Exact {
                self.by_tiles::<S>(depth, out)
            } else {
                self.rounded(rounding, depth, out)
            }
        }
    }

    /// Copies each tile so that its rows are neighbours, and its depth steps by the tile's height.
    ///
    /// # Safety
    /// As for `copy`.
    #[inline(always)]
    unsafe fn by_tiles<S: Simd>(&self, depth: usize, out: *mut f32) -> Copied {
        let height = S::HEIGHTS[0];
        let tile_size = depth * height + PANEL;
        let tiles: SmallVec<[Range<usize>; 32]> = even_parts(self.rows.len(), height).collect();
        let adjacent = self.rows.windows(2).all(|pair| pair[1] - pair[0] == 1);
        let mut done = 0;
        for run in self.runs {
            for first in (0..run.len).step_by(STEPS_AT_ONCE) {
                let (source, steps) = (
                    self.start.wrapping_offset(run.offset + first as isize * self.step),
                    STEPS_AT_ONCE.min(run.len - first),
                );
                for (number, rows) in tiles.iter().enumerate() {
                    let at = |k: usize, row: usize| source.wrapping_offset(k as isize * self.step + self.rows[row]);
                    let target = |k: usize| out.wrapping_add(number * tile_size + (done + k) * height);
                    // SAFETY: the caller's promise. A whole vector is copied only where the block has that many rows, and
                    // what it has too many lands on the next step or on the tile's spare line.
                    unsafe {
                        if adjacent && rows.start + TALLEST <= self.rows.len() {
                            let start = at(0, rows.start);
                            for k in 0..steps {
                                let source = start.wrapping_offset(k as isize * self.step);
                                S::prefetch(
                                    source.wrapping_offset(self.step.wrapping_mul(STEPS_AT_ONCE as isize)).cast(),
                                );
                                target(k).copy_from_nonoverlapping(source, TALLEST);
                            }
                        } else {
                            for row in rows.clone() {
                                (0..steps).for_each(|k| *target(k).add(row - rows.start) = *at(k, row));
                            }
                        }
                    }
                }
                done += steps;
            }
        }
        let starts = |(number, rows): (usize, &Range<usize>)| {
            (0..rows.len()).map(move |row| (number * tile_size + row) as isize)
        };
        let rows = tiles.iter().enumerate().flat_map(starts).collect();
        Copied { start: out, rows, depth: [Run { offset: 0, len: depth }], step: height as isize }
    }

    /// Copies each row, rounded to bf16.
    ///
    /// # Safety
    /// As for `copy`.
    #[inline(always)]
    unsafe fn rounded(&self, rounding: Rounding, depth: usize, out: *mut f32) -> Copied {
        let len = if rounding == Rounding::Paired { depth.div_ceil(2) } else { depth };
        // An odd depth ends in a pair with this zero.
        let mut gathered = [0.0; DEPTH_BLOCK];
        for (number, &row) in self.rows.iter().enumerate() {
            let source = |run: &Run| self.start.wrapping_offset(row + run.offset);
            // SAFETY: the caller's promise.
            let (values, target) = unsafe {
                let values = match self.runs {
                    [run] if self.step == 1 && depth.is_multiple_of(2) => {
                        std::slice::from_raw_parts(source(run), depth)
                    }
                    runs => {
                        let each = runs.iter().flat_map(|run| (0..run.len as isize).map(move |k| (run, k)));
                        each.zip(&mut gathered)
                            .for_each(|((run, k), value)| *value = *source(run).offset(k * self.step));
                        &gathered
                    }
                };
                (values, out.add(number * ROW_STRIDE))
            };
            // SAFETY: the row has room for `len`.
            let write = |(k, value): (usize, f32)| unsafe { target.add(k).write(value) };
            match rounding {
                Rounding::Paired => {
                    values[..2 * len].chunks_exact(2).map(|x| paired(x[0], x[1])).enumerate().for_each(write)
                }
                _ => values[..len].iter().map(|&x| f32::from_bits(rounded_bits(x))).enumerate().for_each(write),
            }
        }
        let rows = (0..self.rows.len()).map(|number| (number * ROW_STRIDE) as isize).collect();
        Copied { start: out, rows, depth: [Run { offset: 0, len }], step: 1 }
    }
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
