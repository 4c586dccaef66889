//! The f32 matrix product.
//!
//! The right-hand matrix is read as panels of [`PANEL`] columns: one layout for every target, in which the
//! compiler stores constant weights. Panels of bf16 are widened in registers. Any other right-hand matrix is
//! packed here, a tile at a time. The left-hand matrix is read where it lies, unless it is transposed.
//!
//! Each element of the product is a sum in order of depth, restarted every [`DEPTH_BLOCK`] terms. So its
//! bits do not depend on how rows and columns are tiled, or shared among threads.

mod left;
mod pack;
mod simd;
mod tile;

use std::ops::Range;

pub(super) use left::Left;
use left::Run;
use simd::Simd;
use smallvec::SmallVec;
use tile::Tile;

use super::Target;
use super::program::RightLayout;
use crate::base::DType;

/// Columns in a panel: a cache line of f32, and a whole number of vectors on every target.
pub(crate) const PANEL: usize = 16;
/// Ranges of columns that start at a multiple of this are whole tiles on every target.
pub(super) const COLUMN_UNIT: usize = 3 * PANEL;
/// At this depth a block of the left matrix and a tile of the right one fit in L2 together.
const DEPTH_BLOCK: usize = 512;
/// Room for one tile of the right matrix, in elements.
const RIGHT_PACK: usize = DEPTH_BLOCK * COLUMN_UNIT;
/// That, and then room for a block of the left one.
pub(super) const PACK_BYTES: usize = (RIGHT_PACK + left::PACK) * size_of::<f32>();

pub(super) type Function = unsafe fn(&Gemm<'_>);

/// Some rows and columns of `product = left * right`. Pointers are to column 0, and strides count elements.
pub(super) struct Gemm<'a> {
    pub rows: Range<usize>,
    /// Starts at a multiple of `PANEL`.
    pub columns: Range<usize>,
    pub depth: usize,
    pub left: Left<'a>,
    pub right: Right,
    /// The first of `rows`.
    pub product: *mut f32,
    pub product_stride: usize,
    /// `PACK_BYTES` to work in.
    pub pack: *mut f32,
}

#[derive(Clone, Copy)]
pub(super) struct Right {
    pub start: *const u8,
    /// f32, f16 or bf16.
    pub dtype: DType,
    pub layout: RightLayout<isize>,
}

/// The function needs a machine that runs `target`, and a task whose pointers are valid.
pub(super) fn for_target(target: Target) -> Function {
    match target {
        #[cfg(target_arch = "x86_64")]
        Target::X86_64V4 => multiply::<simd::Avx512>,
        #[cfg(target_arch = "x86_64")]
        Target::X86_64V3 => multiply::<simd::Avx2>,
        _ => multiply::<simd::Portable>,
    }
}

/// # Safety
/// The machine must have `S`, and the task's pointers must be valid for its sizes.
unsafe fn multiply<S: Simd>(task: &Gemm<'_>) {
    let mut rows = left::Offsets::new();
    left::offsets(task.left.rows, task.rows.clone()).for_each(|offset| rows.push(offset));
    // An empty depth still takes one block, which writes the zeros.
    let block = task.depth.div_ceil(task.depth.div_ceil(DEPTH_BLOCK).max(1)).max(1);
    for first in (0..task.depth.max(1)).step_by(block) {
        let depth = first..task.depth.min(first + block);
        let runs: SmallVec<[Run; 32]> = left::runs(task.left.depth, depth.clone()).collect();
        let mut block =
            left::Block { start: task.left.start, rows: &rows, runs: &runs, step: left::step(task.left.depth) };
        let (packed_rows, whole);
        if block.is_worth_packing(task.columns.len()) {
            let out = task.pack.wrapping_add(RIGHT_PACK);
            // SAFETY: the caller's promise, and the block fits in the buffer.
            packed_rows = unsafe { block.pack::<S>(out) };
            whole = [Run { offset: 0, len: depth.len() }];
            block = left::Block { start: out, rows: &packed_rows, runs: &whole, step: S::ROWS as isize };
        }
        let mut column = task.columns.start;
        while column < task.columns.end {
            let columns = column..column + tile_width::<S>(task.columns.end - column);
            column = columns.end;
            // What the next pass of this loop will read, to be fetched during this one.
            let next = if column < task.columns.end { (first, column) } else { (depth.end, task.columns.start) };
            // SAFETY: the caller's promise, and both ranges are inside the task's.
            unsafe { multiply_columns::<S>(task, block, depth.clone(), columns, next) };
        }
    }
}

/// Two tiles of two vectors keep more multipliers busy than one of three and one of one.
fn tile_width<S: Simd>(columns_left: usize) -> usize {
    let vectors = if S::VECTORS == 3 && columns_left.div_ceil(S::LANES) == 4 { 2 } else { S::VECTORS };
    columns_left.min(vectors * S::LANES)
}

/// Multiplies every row by one tile of the right matrix.
///
/// # Safety
/// As for `multiply`.
unsafe fn multiply_columns<S: Simd>(
    task: &Gemm<'_>,
    left: left::Block<'_>,
    depth: Range<usize>,
    columns: Range<usize>,
    next: (usize, usize),
) {
    // `upcoming` is where the next tile's first panel starts, and the bytes from one of its rows to the next and from
    // one panel to the next.
    let (right, dtype, panel_stride, upcoming) = match task.right {
        Right { start, dtype: dtype @ (DType::F32 | DType::BF16), layout: RightLayout::Panels { stride } } => {
            let width = dtype.size_in_bytes() as isize;
            let at = |(row, column): (usize, usize)| {
                start.wrapping_offset(
                    ((column / PANEL) as isize * stride + (row * PANEL + column % PANEL) as isize) * width,
                )
            };
            (at((depth.start, columns.start)), dtype, stride, Some((at(next), PANEL as isize * width, stride * width)))
        }
        right => {
            // SAFETY: the tile is inside the matrix, and no larger than the buffer.
            unsafe { S::pack(right, depth.clone(), columns.clone(), task.pack) };
            let width = right.dtype.size_in_bytes() as isize;
            let upcoming = match right.layout {
                RightLayout::Strided { row, column: 1 } => Some((
                    right.start.wrapping_offset((next.0 as isize * row + next.1 as isize) * width),
                    row * width,
                    PANEL as isize * width,
                )),
                _ => None,
            };
            (task.pack.cast_const().cast(), DType::F32, (depth.len() * PANEL) as isize, upcoming)
        }
    };
    let panels = (S::VECTORS * S::LANES).div_ceil(PANEL);
    for (number, rows) in left::tiles::<S>(left.rows.len()).enumerate() {
        // The first tiles of rows each fetch one panel of the next tile of columns.
        let fetched = upcoming.filter(|_| number < panels);
        let tile = Tile {
            left: left::Block { rows: &left.rows[rows.clone()], ..left },
            right,
            is_bf16: dtype == DType::BF16,
            panel_stride,
            product: task.product.wrapping_add(rows.start * task.product_stride + columns.start),
            product_stride: task.product_stride,
            columns: columns.len(),
            accumulate: depth.start > 0,
            prefetch: fetched
                .map_or((right, 0), |(start, row, panel)| (start.wrapping_offset(number as isize * panel), row)),
        };
        // SAFETY: the tile is inside the task, and panels are whole even where the columns end.
        unsafe { S::multiply(&tile) };
    }
}
