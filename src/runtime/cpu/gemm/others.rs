//! Products of f64, i32 and i64, in the same kind of tiles and blocks as those of f32. The right-hand matrix is always
//! packed, in strips of one tile's width, and the left one if it is transposed.

use std::marker::PhantomData;
use std::ops::Range;

use super::blocking::{MC, PackBuffer};
use super::left::{LeftBlock, RowOffsets, Run};
use super::task::Gemm;
use crate::base::PANEL;
use crate::program::cpu::{RightElement, RightLayout};
use crate::runtime::cpu::caches::prefetch;
use crate::runtime::cpu::ranges::even_parts;

/// The depth of a block. It is long enough to hide the stores of a tile.
const KC: usize = 128;
/// So many strips are packed at once, which reads enough of each row to stream.
const STRIPS: usize = 6;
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

/// Tiles of `MR` rows by so many `VECTORS`, and the vectors of the three dtypes.
pub(super) struct Tile<const MR: usize, const VECTORS: usize, F64, I32, I64>(PhantomData<(F64, I32, I64)>);

impl<const MR: usize, const VECTORS: usize, F64, I32, I64> Tile<MR, VECTORS, F64, I32, I64>
where
    F64: Vector<Element = f64>,
    I32: Vector<Element = i32>,
    I64: Vector<Element = i64>,
{
    /// # Safety
    /// The machine must have the vectors. The task's operands must be readable, and its part of the product this
    /// thread's alone.
    #[inline(always)]
    pub unsafe fn multiply(task: &Gemm<'_>, pack: &mut PackBuffer) {
        // SAFETY: each is given the type that the task's three matrices have.
        unsafe {
            match task.right.element {
                RightElement::F64 => Self::of::<F64>(task, pack),
                RightElement::I32 => Self::of::<I32>(task, pack),
                RightElement::I64 => Self::of::<I64>(task, pack),
                RightElement::F32 | RightElement::F16 | RightElement::BF16 => unreachable!("they are summed in f32"),
            }
        }
    }

    /// # Safety
    /// All that [`Tile::multiply`] demands, and the matrices must hold the elements of `V`.
    #[inline(always)]
    unsafe fn of<V: Vector>(task: &Gemm<'_>, pack: &mut PackBuffer) {
        for part in even_parts(task.rows.len(), MC) {
            let rows = task.rows.start + part.start..task.rows.start + part.end;
            let product = task.product.cast::<V::Element>().wrapping_add(part.start * task.product_stride).cast();
            let task = Gemm { rows, product, ..task.clone() };
            // SAFETY: these rows are among the task's, and no more than can be packed.
            unsafe { multiply::<V, MR, VECTORS>(&task, pack) }
        }
    }
}

/// Copies a block so that the rows of each tile are neighbours. Returns where each row then starts.
///
/// # Safety
/// The block must be readable, with whole tiles of `MR` rows, and `out` must have room for them.
#[inline(always)]
unsafe fn pack_tiles<T: Copy, const MR: usize>(block: LeftBlock<'_>, depth: usize, out: *mut T) -> RowOffsets {
    let steps = block.runs.iter().flat_map(|run| (0..run.len as isize).map(|step| run.offset + step * block.step));
    for (number, offset) in steps.enumerate() {
        for (tile, rows) in block.rows.as_chunks::<MR>().0.iter().enumerate() {
            for (own, &row) in rows.iter().enumerate() {
                // SAFETY: the source is an element of the block, and the target is in this step of its tile.
                unsafe {
                    out.add((tile * depth + number) * MR + own).write(*block.start.cast::<T>().offset(offset + row))
                };
            }
        }
    }
    (0..block.rows.len()).map(|row| (row / MR * MR * depth + row % MR) as isize).collect()
}

/// # Safety
/// All that [`Tile::of`] demands, and the task may have at most `MC` rows.
#[inline(always)]
unsafe fn multiply<V: Vector, const MR: usize, const VECTORS: usize>(task: &Gemm<'_>, pack: &mut PackBuffer) {
    let lanes = size_of::<V>() / size_of::<V::Element>();
    let mut rows: RowOffsets = task.left.row_offsets(task.rows.clone());
    // The last tile repeats a row, and does not store the copies.
    rows.resize(rows.len().next_multiple_of(MR), rows[0]);
    let strip = pack.right.as_mut_ptr().cast::<V>();
    assert!(strip.is_aligned() && STRIPS * (KC + 1) * size_of::<[V; VECTORS]>() <= size_of_val(&pack.right));
    for depth in task.depth_blocks(KC) {
        let runs = task.left.depth_runs(depth.clone());
        let mut block = LeftBlock { start: task.left.start, rows: &rows, runs: &runs, step: task.left.depth_step() };
        let (packed_rows, one_run);
        if task.has_scattered_left() {
            assert!(rows.len() * KC * size_of::<V::Element>() <= size_of_val(&pack.left));
            let out = pack.left.as_mut_ptr();
            // SAFETY: the block is inside the left matrix, and the buffer has room for it.
            packed_rows = unsafe { pack_tiles::<V::Element, MR>(block, depth.len(), out.cast()) };
            one_run = [Run { offset: 0, len: depth.len() }];
            block = LeftBlock { start: out.cast(), rows: &packed_rows, runs: &one_run, step: MR as isize };
        }
        let mut columns = task.columns.clone();
        while !columns.is_empty() {
            // SAFETY: the block is this part of the task's depth, and the buffer has room for strips of the widest tile.
            columns.start = unsafe {
                match columns.len().div_ceil(lanes) {
                    1 => multiply_strips::<V, MR, 1>(task, block, &depth, &columns, strip.cast()),
                    2 if VECTORS > 2 => multiply_strips::<V, MR, 2>(task, block, &depth, &columns, strip.cast()),
                    _ => multiply_strips::<V, MR, VECTORS>(task, block, &depth, &columns, strip.cast()),
                }
            };
        }
    }
}

/// Multiplies the `block` by as many of the `columns` as are packed at once. Returns the column after those.
///
/// # Safety
/// All that [`Tile::of`] demands. The block must be this `depth` of the task's rows, in whole tiles, and the `buffer` must
/// have room for [`STRIPS`] strips of one row more than that.
#[inline(always)]
unsafe fn multiply_strips<V: Vector, const MR: usize, const VECTORS: usize>(
    task: &Gemm<'_>,
    block: LeftBlock<'_>,
    depth: &Range<usize>,
    columns: &Range<usize>,
    buffer: *mut [V; VECTORS],
) -> usize {
    let (width, accumulate) =
        (size_of::<[V; VECTORS]>() / size_of::<V::Element>(), depth.start > task.live_depth.start);
    let end = columns.end.min(columns.start + (columns.len() / width).clamp(1, STRIPS) * width);
    // The spare row keeps the strips from all starting in one set of the cache.
    let strips = (columns.start..end).step_by(width).zip((0..).step_by(depth.len() + 1));
    let strips = strips.map(|(first, at)| (first, width.min(end - first), buffer.wrapping_add(at)));
    // Only a dense matrix that is one panel wide lies in panels.
    let (down, across) =
        if let RightLayout::Strided { row, column } = task.right.layout { (row, column) } else { (PANEL as isize, 1) };
    for (number, row) in depth.clone().enumerate() {
        for (first, count, strip) in strips.clone() {
            let source =
                task.right.start.cast::<V::Element>().wrapping_offset(row as isize * down + first as isize * across);
            for vector in 0..VECTORS {
                prefetch(source.wrapping_offset(down.wrapping_mul(ROWS_AHEAD)).cast::<V>().wrapping_add(vector).cast());
            }
            // SAFETY: only this row's own columns are read, and only its own row of the strip is written.
            unsafe { strip.add(number).write(load(source, across, count)) };
        }
    }
    for (first, count, strip) in strips {
        for (number, tile) in block.rows.chunks_exact(MR).enumerate() {
            let (left, height) = (LeftBlock { rows: tile, ..block }, MR.min(task.rows.len() - number * MR));
            // SAFETY: the tile reads its own rows of the block and its strip, and touches only the task's rows and
            // columns of the product.
            unsafe {
                let corner = task.product.cast::<V::Element>().add(number * MR * task.product_stride + first);
                if height == MR && count == width {
                    add_tile::<V, MR, VECTORS>(left, strip, corner, task.product_stride, accumulate);
                    continue;
                }
                // A tile at an edge is worked in a whole one of its own.
                let mut whole: [[V; VECTORS]; MR] = std::mem::zeroed();
                let lines = (0..height).map(|row| corner.add(row * task.product_stride));
                if accumulate {
                    lines.clone().zip(&mut whole).for_each(|(line, own)| *own = load(line, 1, count));
                }
                add_tile::<V, MR, VECTORS>(left, strip, whole.as_mut_ptr().cast(), width, accumulate);
                lines.zip(&whole).for_each(|(line, own)| line.copy_from_nonoverlapping(own.as_ptr().cast(), count));
            }
        }
    }
    end
}

/// Writes a tile's sums from `corner` on, or adds them to what is there if it is to `accumulate`.
///
/// # Safety
/// The machine must have `V`. The block must have `MR` readable rows, `strip` a row for each step of its depth, and
/// `corner` room for a whole tile whose rows are `stride` apart.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
unsafe fn add_tile<V: Vector, const MR: usize, const VECTORS: usize>(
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
        for row in 0..MR {
            for vector in 0..VECTORS {
                let (at, sum) = (corner.add(row * stride).cast::<V>().add(vector), sums[row][vector]);
                at.write_unaligned(if accumulate { V::add(at.read_unaligned(), sum) } else { sum });
            }
        }
    }
}

/// So many elements, `step` apart, and then zeros.
///
/// # Safety
/// Those elements must be readable, and no more than the vectors hold.
#[inline(always)]
unsafe fn load<V: Vector, const VECTORS: usize>(start: *const V::Element, step: isize, count: usize) -> [V; VECTORS] {
    // SAFETY: only `count` elements are read, and a vector is nothing but its elements.
    unsafe {
        if step == 1 && count * size_of::<V::Element>() == size_of::<[V; VECTORS]>() {
            return start.cast::<[V; VECTORS]>().read_unaligned();
        }
        let mut vectors: [V; VECTORS] = std::mem::zeroed();
        for at in 0..count {
            vectors.as_mut_ptr().cast::<V::Element>().add(at).write(*start.offset(at as isize * step));
        }
        vectors
    }
}
