//! Products of f64, i32 and i64, in the same kind of tiles and blocks as those of f32. The right-hand matrix is always
//! packed, in strips of one tile's width, and the left one if it is transposed.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::blocking::{MC, PackBuffer};
use super::left::{LeftBlock, RowOffsets, Run};
use super::right::Right;
use super::simd::{keep_rolled, unspecialized};
use super::task::Gemm;
use crate::base::{LINE, PANEL};
use crate::program::cpu::{RightElement, RightLayout};
use crate::runtime::cpu::caches::{prefetch, prefetch_runs};
use crate::runtime::cpu::ranges::even_parts;

/// The depth of a block. It is long enough to hide the stores of a tile.
const KC: usize = 128;
/// So many strips are packed at once, which reads enough of each row to stream.
const STRIPS: usize = 6;
/// The elements of the largest tile of any instruction set.
const MOST_IN_A_TILE: usize = 384;
/// How many rows ahead that asks for its lines.
const ROWS_AHEAD: isize = 4;

/// A register of elements and nothing else, which is zero if all its bits are. Each function needs a machine that has
/// its instructions.
pub(super) trait Vector: Copy {
    type Element: Copy;

    unsafe fn splat(element: Self::Element) -> Self;
    unsafe fn add(a: Self, b: Self) -> Self;
    unsafe fn mul_add(a: Self, b: Self, c: Self) -> Self;
}

/// Defines each vector as a wrapper of a type, from expressions for its three functions.
macro_rules! vectors {
    ($($name:ident($inner:ty) of $element:ty { |$x:ident| $splat:expr, |$a:ident, $b:ident, $c:ident| $add:expr, $mul_add:expr })*) => {$(
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub(super) struct $name($inner);

        impl $crate::runtime::cpu::gemm::others::Vector for $name {
            type Element = $element;

            $crate::runtime::cpu::gemm::simd::operations! {
                fn splat($x: $element) -> Self { $name($splat) }
                fn add(a: Self, b: Self) -> Self {
                    let ($a, $b) = (a.0, b.0);
                    $name($add)
                }
                fn mul_add(a: Self, b: Self, c: Self) -> Self {
                    let ($a, $b, $c) = (a.0, b.0, c.0);
                    $name($mul_add)
                }
            }
        }
    )*};
}
pub(super) use vectors;

/// Writes a tile's sums from a corner on, whose rows are a stride apart, or adds them to what is there. It is [`add_tile`].
type TileFn<T> = unsafe fn(LeftBlock<'_>, *const T, *mut T, usize, bool);

/// The tiles of one dtype on one instruction set.
pub(super) struct Tiles<T> {
    pub rows: usize,
    /// The columns of each width of tile, the widest last, with its loop.
    pub by_width: [(usize, TileFn<T>); 3],
}

/// The [`Tiles`] of so many rows, by one, two and the `$most` of these vectors.
macro_rules! tiles {
    ($(#[$features:meta])? $vector:ty, $rows:literal x $most:literal) => {{
        type Element = <$vector as others::Vector>::Element;
        $(#[$features])?
        unsafe fn tile<const VECTORS: usize>(
            left: LeftBlock<'_>,
            strip: *const Element,
            corner: *mut Element,
            stride: usize,
            accumulate: bool,
        ) {
            // SAFETY: the machine has the set, and the arguments are as that function demands.
            unsafe { others::add_tile::<$vector, $rows, VECTORS>(left, strip.cast(), corner, stride, accumulate) }
        }
        let lanes = size_of::<$vector>() / size_of::<Element>();
        others::Tiles { rows: $rows, by_width: [(lanes, tile::<1>), (2 * lanes, tile::<2>), ($most * lanes, tile::<$most>)] }
    }};
}
pub(super) use tiles;

/// The tiles of one instruction set.
pub(super) struct Others {
    pub f64: Tiles<f64>,
    pub i32: Tiles<i32>,
    pub i64: Tiles<i64>,
}

impl Others {
    /// # Safety
    /// The machine must have the set. The task's operands must be readable, and its part of the product this thread's
    /// alone.
    pub unsafe fn multiply(&self, task: &Gemm<'_>, pack: &mut PackBuffer) {
        for part in even_parts(task.rows.len(), MC) {
            let rows = task.rows.start + part.start..task.rows.start + part.end;
            let skipped = part.start * task.product_stride * task.right.element.dtype().size_in_bytes();
            let task = Gemm { rows, product: task.product.wrapping_byte_add(skipped), ..task.clone() };
            // SAFETY: these rows are among the task's, and no more than can be packed. The tiles have its matrices' type.
            unsafe {
                match task.right.element {
                    RightElement::F64 => self.f64.multiply(&task, pack),
                    RightElement::I32 => self.i32.multiply(&task, pack),
                    RightElement::I64 => self.i64.multiply(&task, pack),
                    RightElement::F32 | RightElement::F16 | RightElement::BF16 => {
                        unreachable!("they are summed in f32")
                    }
                }
            }
        }
    }
}

impl<T: Copy> Tiles<T> {
    /// # Safety
    /// All that [`Others::multiply`] demands. The matrices must hold `T`, and the task may have at most `MC` rows.
    unsafe fn multiply(&self, task: &Gemm<'_>, pack: &mut PackBuffer) {
        let mut rows: RowOffsets = task.left.row_offsets(task.rows.clone());
        // The last tile repeats a row, and does not store the copies.
        rows.resize(rows.len().next_multiple_of(self.rows), rows[0]);
        let (strips, [.., widest]) = (pack.right.as_mut_ptr().cast::<T>(), self.by_width);
        assert!(strips.addr().is_multiple_of(LINE) && self.rows * widest.0 <= MOST_IN_A_TILE);
        assert!(STRIPS * (KC + 1) * widest.0 * size_of::<T>() <= size_of_val(&pack.right));
        for depth in task.depth_blocks(KC) {
            let runs = task.left.depth_runs(depth.clone());
            let mut block =
                LeftBlock { start: task.left.start, rows: &rows, runs: &runs, step: task.left.depth_step() };
            let (packed_rows, one_run);
            if task.has_scattered_left() {
                assert!(rows.len() * KC * size_of::<T>() <= size_of_val(&pack.left));
                let out = pack.left.as_mut_ptr();
                // SAFETY: the block is inside the left matrix, and the buffer has room for it.
                packed_rows = unsafe { self.pack_left(block, depth.len(), out.cast()) };
                one_run = [Run { offset: 0, len: depth.len() }];
                block = LeftBlock { start: out.cast(), rows: &packed_rows, runs: &one_run, step: self.rows as isize };
            }
            let mut first = task.columns.start;
            while first < task.columns.end {
                let left = task.columns.end - first;
                let (width, add_tile) = self.by_width.into_iter().find(|(width, _)| *width >= left).unwrap_or(widest);
                let columns = first..first + left.min((left / width).clamp(1, STRIPS) * width);
                // The spare row keeps the strips from all starting in one set of the cache.
                let strips = Strips { start: strips, width, stride: (depth.len() + 1) * width, columns };
                // SAFETY: the block is this part of the task's depth, and the buffer has room for strips of the widest tile.
                unsafe {
                    strips.pack(task.right, depth.clone());
                    self.multiply_strips(task, block, &strips, add_tile, depth.start > task.live_depth.start);
                }
                first = strips.columns.end;
            }
        }
    }

    /// Copies a block so that the rows of each tile are neighbours. Returns where each row then starts.
    ///
    /// # Safety
    /// The block must be readable, with whole tiles, and `out` must have room for them.
    unsafe fn pack_left(&self, block: LeftBlock<'_>, depth: usize, out: *mut T) -> RowOffsets {
        let steps = block.runs.iter().flat_map(|run| (0..run.len as isize).map(|step| run.offset + step * block.step));
        let mut starts = RowOffsets::new();
        (0..block.rows.len())
            .for_each(|row| starts.push((row / self.rows * self.rows * depth + row % self.rows) as isize));
        for (number, offset) in steps.enumerate() {
            for (&row, &start) in block.rows.iter().zip(&starts) {
                keep_rolled();
                // SAFETY: the source is an element of the block, and the target is in this step of its tile.
                unsafe {
                    out.offset(start).add(number * self.rows).write(*block.start.cast::<T>().offset(offset + row))
                };
            }
        }
        starts
    }

    /// # Safety
    /// All that [`Tiles::multiply`] demands. The block must be the task's rows in whole tiles, the strips packed for its
    /// depth, and `add_tile` the loop for their width.
    unsafe fn multiply_strips(
        &self,
        task: &Gemm<'_>,
        block: LeftBlock<'_>,
        strips: &Strips<T>,
        add_tile: TileFn<T>,
        accumulate: bool,
    ) {
        for (first, count, strip) in strips.each() {
            for (top, tile) in (0..).step_by(self.rows).zip(block.rows.chunks_exact(self.rows)) {
                let (count, accumulate) = unspecialized((count, accumulate));
                let (left, height) = (LeftBlock { rows: tile, ..block }, self.rows.min(task.rows.len() - top));
                // SAFETY: the tile reads its own rows of the block and its strip, and touches only the task's rows and
                // columns of the product.
                unsafe {
                    let corner = task.product.cast::<T>().add(top * task.product_stride + first);
                    if height == self.rows && count == strips.width {
                        add_tile(left, strip, corner, task.product_stride, accumulate);
                        continue;
                    }
                    // A tile at an edge is worked in a whole one of its own.
                    let mut whole = MaybeUninit::<[T; MOST_IN_A_TILE]>::uninit();
                    let whole = whole.as_mut_ptr().cast::<T>();
                    let lines =
                        (0..height).map(|row| (corner.add(row * task.product_stride), whole.add(row * strips.width)));
                    if accumulate {
                        whole.write_bytes(0, self.rows * strips.width);
                        lines.clone().for_each(|(line, own)| own.copy_from_nonoverlapping(line, count));
                    }
                    add_tile(left, strip, whole, strips.width, accumulate);
                    lines.for_each(|(line, own)| line.copy_from_nonoverlapping(own, count));
                }
            }
        }
    }
}

/// Some `columns` of the right-hand matrix, in strips of one tile's `width` that start a `stride` apart.
struct Strips<T> {
    start: *mut T,
    width: usize,
    stride: usize,
    columns: Range<usize>,
}

impl<T: Copy> Strips<T> {
    /// The first column of each, how many it has, and where it starts.
    fn each(&self) -> impl Iterator<Item = (usize, usize, *mut T)> {
        let firsts = self.columns.clone().step_by(self.width).enumerate();
        firsts.map(|(number, first)| {
            (first, self.width.min(self.columns.end - first), self.start.wrapping_add(number * self.stride))
        })
    }

    /// Copies these `rows`, with zeros after the last column.
    ///
    /// # Safety
    /// The matrix must hold `T`, and be readable in these rows and columns. Each strip must have room for the rows.
    unsafe fn pack(&self, matrix: Right, rows: Range<usize>) {
        // Only a dense matrix that is one panel wide lies in panels.
        let (down, across) =
            if let RightLayout::Strided { row, column } = matrix.layout { (row, column) } else { (PANEL as isize, 1) };
        for (number, row) in rows.enumerate() {
            for (first, count, strip) in self.each() {
                let across = unspecialized(across);
                let source = matrix.start.cast::<T>().wrapping_offset(row as isize * down + first as isize * across);
                prefetch_runs(
                    source.wrapping_offset(down.wrapping_mul(ROWS_AHEAD)).cast(),
                    0,
                    1,
                    count * size_of::<T>(),
                );
                // SAFETY: only this row's own columns are read, and only its own row of the strip is written.
                unsafe {
                    let line = strip.add(number * self.width);
                    if across == 1 {
                        line.copy_from_nonoverlapping(source, count);
                    } else {
                        for column in 0..count {
                            keep_rolled();
                            line.add(column).write(*source.offset(column as isize * across));
                        }
                    }
                    if count < self.width {
                        line.add(count).write_bytes(0, self.width - count);
                    }
                }
            }
        }
    }
}

/// Writes a tile's sums from `corner` on, or adds them to what is there if it is to `accumulate`.
///
/// # Safety
/// The machine must have `V`. The block must have `MR` readable rows, `strip` a row for each step of its depth, and
/// `corner` room for a whole tile whose rows are `stride` apart.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
pub(super) unsafe fn add_tile<V: Vector, const MR: usize, const VECTORS: usize>(
    left: LeftBlock<'_>,
    mut strip: *const [V; VECTORS],
    corner: *mut V::Element,
    stride: usize,
    accumulate: bool,
) {
    // SAFETY: only elements of the block and rows of the strip are read, and only the tile is written.
    unsafe {
        let mut rows = [left.start.cast::<V::Element>(); MR];
        for row in 0..MR {
            rows[row] = rows[row].wrapping_offset(left.rows[row]);
            for vector in 0..VECTORS {
                prefetch(corner.add(row * stride).cast::<V>().add(vector).cast());
            }
        }
        let mut sums = [[V::splat(std::mem::zeroed()); VECTORS]; MR];
        for run in left.runs {
            for step in 0..run.len as isize {
                let right = strip.read();
                for row in 0..MR {
                    let factor = V::splat(*rows[row].wrapping_offset(run.offset + step * left.step));
                    for vector in 0..VECTORS {
                        sums[row][vector] = V::mul_add(factor, right[vector], sums[row][vector]);
                    }
                }
                strip = strip.add(1);
            }
        }
        let place = |row: usize, vector: usize| corner.add(row * stride).cast::<V>().add(vector);
        if accumulate {
            for row in 0..MR {
                for vector in 0..VECTORS {
                    sums[row][vector] = V::add(place(row, vector).read_unaligned(), sums[row][vector]);
                }
            }
        }
        for row in 0..MR {
            for vector in 0..VECTORS {
                place(row, vector).write_unaligned(sums[row][vector]);
            }
        }
    }
}
