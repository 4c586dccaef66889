//! The matrix product, summed in f32.
//!
//! The right-hand matrix is read as panels of [`PANEL`] columns: one layout for every target, in which the
//! compiler stores constant weights. Panels of halves are widened in registers. Any other right-hand matrix is
//! packed here, a slab at a time. The left-hand matrix is read where it lies, unless it is transposed or rounded.
//!
//! Each element of the product is a sum in order of depth, restarted after each block of at most [`DEPTH_BLOCK`]
//! terms, but for the instruction that adds two products of bf16 at once. So its bits do not depend on how rows and columns are tiled, or shared among threads.

mod left;
mod right;
mod simd;
#[cfg(test)]
mod tests;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

pub(super) use left::Left;
use left::Run;
pub(super) use right::Right;
use simd::Simd;
use smallvec::SmallVec;
use tile::{Lookahead, Panels, Tiles};

use super::Target;
use super::split::part;
use crate::graph::Precision;

/// Columns in a panel: a cache line of f32, and a whole number of vectors on every target.
pub(crate) const PANEL: usize = 16;
/// The panels in the widest tile.
pub(crate) const MOST_PANELS: usize = 3;
/// At this depth a block of the left matrix and a tile of the right one fit in L2 together.
const DEPTH_BLOCK: usize = 512;
/// The columns of the right matrix that are packed at once: whole tiles, and enough of each row for memory to stream.
const SLAB: usize = 2 * MOST_PANELS * PANEL;
/// Room for them, in elements. Each panel has a spare line, so that they do not all start in one set of the cache.
const RIGHT_PACK: usize = (DEPTH_BLOCK + 1) * SLAB;
/// That, and then room for a block of the left one.
pub(super) const PACK_BYTES: usize = (RIGHT_PACK + left::PACK) * size_of::<f32>();

pub(super) type GemmFn = unsafe fn(&Gemm<'_>);

/// Some rows and columns of `product = left * right`. Pointers are to column 0, and strides count elements.
#[derive(Clone)]
pub(super) struct Gemm<'a> {
    pub rows: Range<usize>,
    /// Starts at a multiple of `PANEL`.
    pub columns: Range<usize>,
    pub depth: usize,
    pub left: Left<'a>,
    pub right: Right,
    pub precision: Precision,
    /// The first of `rows`.
    pub product: *mut f32,
    pub product_stride: usize,
    /// `PACK_BYTES` to work in.
    pub pack: *mut f32,
    /// Room for the whole right matrix as panels of f32, where what is packed stays. The precision must be full.
    pub keep: Option<*mut f32>,
    /// The width of a tile, in place of the one that suits the rows.
    pub panels: Option<usize>,
}

/// The function needs a machine that runs `target`, and a task whose pointers are valid.
pub(super) fn for_target(target: Target) -> GemmFn {
    match target {
        #[cfg(target_arch = "x86_64")]
        Target::X86_64V4 if std::is_x86_feature_detected!("avx512bf16") => multiply::<x86::Avx512, true>,
        #[cfg(target_arch = "x86_64")]
        Target::X86_64V4 => multiply::<x86::Avx512, false>,
        #[cfg(target_arch = "x86_64")]
        Target::X86_64V3 => multiply::<x86::Avx2, false>,
        _ => multiply::<simd::Portable, false>,
    }
}

/// The form in which tiles get their operands.
#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    Exact,
    /// f32 that has been rounded to bf16.
    Rounded,
    /// Two depths of bf16 in the room of one f32, for the instruction that multiplies both.
    Paired,
}

/// # Safety
/// The machine must have `S`, and with `DOT` its [`Simd::dot_pairs`]. The task's pointers must be valid for its sizes.
unsafe fn multiply<S: Simd, const DOT: bool>(task: &Gemm<'_>) {
    let rounding = match task.precision {
        Precision::Full => Rounding::Exact,
        Precision::Bf16 if DOT => Rounding::Paired,
        Precision::Bf16 => Rounding::Rounded,
    };
    let most_rows = if task.left.needs_copy(rounding, task.columns.len()) { left::MOST_ROWS } else { usize::MAX };
    for rows in even_parts(task.rows.len(), most_rows) {
        let product = task.product.wrapping_add(rows.start * task.product_stride);
        let rows = task.rows.start + rows.start..task.rows.start + rows.end;
        // SAFETY: the caller's promise, and these rows are among the task's.
        unsafe { multiply_rows::<S>(&Gemm { rows, product, ..task.clone() }, rounding) };
    }
}

/// # Safety
/// As for `multiply`. If the left matrix needs a copy, the task must have no more rows than there is room for.
unsafe fn multiply_rows<S: Simd>(task: &Gemm<'_>, rounding: Rounding) {
    let mut rows = left::Offsets::new();
    left::offsets(task.left.rows, task.rows.clone()).for_each(|offset| rows.push(offset));
    // With few rows, a tile needs more columns to keep the multipliers busy.
    let widest = S::HEIGHTS.iter().rposition(|&height| height >= rows.len()).map_or(0, |last| last + 1);
    let panels = task.panels.unwrap_or(widest.max(S::PANELS)).clamp(1, S::HEIGHTS.len());
    // Blocks are even, so that none splits a pair. An empty depth still takes one, which writes the zeros.
    let block = task.depth.div_ceil(task.depth.div_ceil(DEPTH_BLOCK).max(1)).max(1).next_multiple_of(2);
    for first in (0..task.depth.max(1)).step_by(block) {
        let depth = first..task.depth.min(first + block);
        let runs: SmallVec<[Run; 32]> = left::runs(task.left.depth, depth.clone()).collect();
        let mut left =
            left::LeftPart { start: task.left.start, rows: &rows, runs: &runs, step: left::step(task.left.depth) };
        let copy;
        if task.left.needs_copy(rounding, task.columns.len()) {
            // SAFETY: the caller's promise.
            copy = unsafe { S::copy_left(left, rounding, task.pack.wrapping_add(RIGHT_PACK)) };
            left = copy.block();
        }
        let in_pairs = left.runs.iter().all(|run| run.len.is_multiple_of(2));
        if let Some(right) = task.right.in_place::<S>(rounding, in_pairs, (first, task.columns.start)) {
            // After the last block, this thread's next task is most likely the columns that follow, or the first ones again.
            let following = if task.columns.end < task.product_stride { task.columns.end } else { 0 };
            let next =
                task.right.at(if depth.end < task.depth { (depth.end, task.columns.start) } else { (0, following) });
            // SAFETY: the caller's promise.
            unsafe { multiply_panels::<S>(task, (left, right), (first, task.columns.clone()), panels, next) };
            continue;
        }
        for start in task.columns.clone().step_by(SLAB) {
            let columns = start..task.columns.end.min(start + SLAB);
            let out = match task.keep {
                Some(whole) => (whole.wrapping_add(start * task.depth + first * PANEL), task.depth),
                None => (task.pack, depth.len() + 1),
            };
            // SAFETY: the caller's promise. The slab is inside the matrix, and there is room for it.
            unsafe {
                let right = S::copy_right(task.right, rounding, depth.clone(), columns.clone(), out);
                multiply_panels::<S>(task, (left, right), (first, columns), panels, right.start);
            }
        }
    }
}

/// Two tiles of two panels keep more multipliers busy than one of three and one of one.
fn tile_width(panels: usize, columns_left: usize) -> usize {
    columns_left.min(PANEL * if panels == 3 && columns_left.div_ceil(PANEL) == 4 { 2 } else { panels })
}

/// Multiplies every row by `columns`, for the block of the depth that starts at `first`, in tiles so many `panels` wide.
/// Each tile of columns fetches the next, and the last one the panels at `then`.
///
/// # Safety
/// As for `multiply`. `right` must start at the first of the columns.
unsafe fn multiply_panels<S: Simd>(
    task: &Gemm<'_>,
    (left, mut right): (left::LeftPart<'_>, Panels),
    (first, mut columns): (usize, Range<usize>),
    panels: usize,
    then: *const u8,
) {
    while !columns.is_empty() {
        let width = tile_width(panels, columns.len());
        let next = right.start.wrapping_offset(width.div_ceil(PANEL) as isize * right.stride);
        // Tiles are of nearly one height, the taller ones first.
        let count = left.rows.len().div_ceil(S::HEIGHTS[width.div_ceil(PANEL) - 1]);
        let (height, taller) = (left.rows.len() / count, left.rows.len() % count);
        let mut lookahead = Lookahead::new(right, if width < columns.len() { next } else { then }, count);
        for (rows, height) in [(0..taller * (height + 1), height + 1), (taller * (height + 1)..left.rows.len(), height)]
        {
            let tiles = Tiles {
                left: left::LeftPart { rows: &left.rows[rows.clone()], ..left },
                height,
                right,
                product: task.product.wrapping_add(rows.start * task.product_stride + columns.start),
                product_stride: task.product_stride,
                columns: width,
                accumulate: first > 0,
            };
            if !rows.is_empty() {
                // SAFETY: the tiles are inside the task, and panels are whole even where the columns end.
                unsafe { S::multiply(&tiles, &mut lookahead) };
            }
        }
        (columns.start, right.start) = (columns.start + width, next);
    }
}

/// The fewest parts of `0..len` that have at most `most` each, all of nearly one size.
fn even_parts(len: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let count = len.div_ceil(most);
    (0..count).map(move |number| part(len, count, number, 1))
}

/// The nearest bf16, ties to even, in the high half. NaN stays NaN.
#[inline(always)]
fn rounded_bits(x: f32) -> u32 {
    let bits = x.to_bits();
    (if x.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) }) & 0xffff_0000
}

/// Both as bf16, in the order of memory.
#[inline(always)]
fn paired(first: f32, second: f32) -> f32 {
    f32::from_bits(rounded_bits(first) >> 16 | rounded_bits(second))
}
