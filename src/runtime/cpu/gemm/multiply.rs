//! The loops around the microkernel.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::blocking::{KC, MC, NC, PackBuffer};
use super::few_rows::{FewRows, Sums};
use super::kernel::Kernel;
use super::left::LeftBlock;
use super::microkernel::{Prefetch, TileColumn};
use super::pack_right::RightBlock;
use super::right::{Format, Panels, Right};
use super::rounding::Rounding;
use super::task::Gemm;
use crate::base::{DType, PANEL, RUN};
use crate::graph::Precision;
use crate::runtime::cpu::ranges::even_parts;

/// [`multiply`], for one instruction set.
pub(in crate::runtime::cpu) type GemmFn = unsafe fn(&Gemm<'_>, &mut PackBuffer, Option<&mut [MaybeUninit<f32>]>);

/// Computes the task's part of the product. With a `right_cache`, which has room for the whole right matrix as panels
/// of f32, the task's columns are packed there and stay.
///
/// # Safety
/// The machine must have `K`, and its `dot_pairs` too if `DOT`. Each element of the task's two operands must be
/// readable, with any panels whole, and its part of the product must be this thread's alone.
pub(super) unsafe fn multiply<K: Kernel, const DOT: bool>(
    task: &Gemm<'_>,
    pack: &mut PackBuffer,
    mut right_cache: Option<&mut [MaybeUninit<f32>]>,
) {
    debug_assert!(task.columns.start.is_multiple_of(PANEL) && task.columns.end <= task.product_stride);
    if task.right.element.dtype().widened() != DType::F32 {
        // SAFETY: the machine has `K`, and the task's memory is as that function needs it.
        return unsafe { K::OTHERS.multiply(task, pack) };
    }
    debug_assert!(right_cache.is_none() || task.precision == Precision::Full);
    let rounding = match task.precision {
        Precision::Full | Precision::Tf32 | Precision::Int8 => Rounding::Exact,
        Precision::Bf16 if DOT => Rounding::Paired,
        Precision::Bf16 => Rounding::Rounded,
    };
    let most_rows = if task.packs_left(rounding) { MC } else { usize::MAX };
    for part in even_parts(task.rows.len(), most_rows) {
        let rows = task.rows.start + part.start..task.rows.start + part.end;
        let product = task.product.wrapping_add(part.start * task.product_stride);
        // SAFETY: these rows are among the task's, so their operands are readable and their product is this thread's.
        unsafe {
            Gemm { rows, product, ..task.clone() }.multiply_rows::<K>(rounding, pack, right_cache.as_deref_mut())
        };
    }
}

/// [`pack_whole`], for one instruction set.
pub(in crate::runtime::cpu) type PackFn = unsafe fn(Right, [usize; 2], &mut [MaybeUninit<f32>]);

/// Writes a `matrix` of so many rows and columns as panels of f32 with no gap between them.
///
/// # Safety
/// The machine must have `K`, and each element of the matrix must be readable.
pub(super) unsafe fn pack_whole<K: Kernel>(matrix: Right, [rows, columns]: [usize; 2], out: &mut [MaybeUninit<f32>]) {
    // SAFETY: the block is the matrix.
    unsafe { K::pack_right(&RightBlock { matrix, rows: 0..rows, columns: 0..columns }, Rounding::Exact, out, rows) };
}

/// One block of the depth, for some columns.
pub(super) struct Block<'a> {
    pub left: LeftBlock<'a>,
    /// They start at the first of `columns`.
    pub right: Panels,
    pub columns: Range<usize>,
    /// Whether the product holds the sum over earlier blocks of the depth.
    pub accumulate: bool,
    /// The panels that this thread is likely to need after these, for the last tiles to fetch.
    pub following: *const u8,
    /// Column 0 of its first row.
    pub product: *mut f32,
    pub product_stride: usize,
}

impl Gemm<'_> {
    /// Each tile of columns would fetch a scattered row's lines all again.
    fn packs_left(&self, rounding: Rounding) -> bool {
        rounding != Rounding::Exact || self.has_scattered_left() && self.columns.len() >= 2 * PANEL
    }

    /// # Safety
    /// The machine must have `K`, with `dot_pairs` for that rounding. The task's operands must be readable, and its
    /// part of the product this thread's alone.
    unsafe fn multiply_rows<K: Kernel>(
        &self,
        rounding: Rounding,
        pack: &mut PackBuffer,
        mut right_cache: Option<&mut [MaybeUninit<f32>]>,
    ) {
        let rows = self.left.row_offsets(self.rows.clone());
        let Gemm { product, product_stride, .. } = *self;
        let tile_panels = self.choose_tile_panels::<K>();
        // Blocks are of one length, which splits neither a pair of bf16 nor a run of a quantized weight.
        let blocks = self.depth.div_ceil(KC).max(1);
        let kc = self.depth.div_ceil(blocks).max(1).next_multiple_of(RUN);
        // SAFETY: the weight is the task's, and the task's memory is as that function needs it.
        if self.quantized.is_some_and(|weight| unsafe { weight.multiply_one_row(self, kc) }) {
            return;
        }

        for depth in self.depth_blocks(kc) {
            let (first, accumulate) = (depth.start, depth.start > self.live_depth.start);
            let runs = self.left.depth_runs(depth.clone());
            let mut left = LeftBlock { start: self.left.start, rows: &rows, runs: &runs, step: self.left.depth_step() };
            let packed_left;
            if self.packs_left(rounding) {
                // SAFETY: the block is inside the left matrix.
                packed_left = unsafe { K::pack_left(left, rounding, &mut pack.left) };
                left = packed_left.block();
            }

            let can_read = |panels: &Panels| {
                let splits_a_pair = || left.runs.iter().any(|run| !run.len.is_multiple_of(2));
                K::FORMATS.contains(&panels.format) && !(panels.format == Format::Bf16Pairs && splits_a_pair())
            };
            if let Some(right) = self.right.as_panels(rounding, first, self.columns.start).filter(can_read) {
                let following = self.panels_after(depth.end);
                let block = Block {
                    left,
                    right,
                    columns: self.columns.clone(),
                    accumulate,
                    following,
                    product,
                    product_stride,
                };
                // SAFETY: the block is inside the task, and the right matrix lies in whole panels.
                unsafe { block.multiply::<K>(tile_panels) };
                continue;
            }

            let mut first_packed = self.columns.start;
            if rounding == Rounding::Exact
                && right_cache.is_none()
                && self.quantized.is_none()
                && let Some(block) = FewRows::of(left, self.right, &depth, &self.columns)
            {
                let sums = Sums { start: product.wrapping_add(self.columns.start), stride: product_stride, accumulate };
                // SAFETY: the block and its sums are inside the task.
                unsafe { K::multiply_few_rows(&block, sums, &mut pack.right) };
                first_packed += block.columns;
            }
            for start in (first_packed..self.columns.end).step_by(NC) {
                let columns = start..self.columns.end.min(start + NC);
                let (out, panel_rows) = match &mut right_cache {
                    Some(whole) => (&mut whole[start * self.depth + first * PANEL..], self.depth),
                    None => (&mut pack.right[..], depth.len() + 1),
                };
                let source = RightBlock { matrix: self.right, rows: depth.clone(), columns: columns.clone() };
                // SAFETY: the source is inside the right matrix, and packing makes whole panels of it.
                unsafe {
                    let right = match self.quantized {
                        Some(weight) => weight.pack::<K>(source.rows, source.columns, out),
                        None => K::pack_right(&source, rounding, out, panel_rows),
                    };
                    let block =
                        Block { left, right, columns, accumulate, following: right.start, product, product_stride };
                    block.multiply::<K>(tile_panels);
                }
            }
        }
    }

    /// With few rows, a tile needs more columns to keep the multipliers busy. Each panel is also a stream from memory,
    /// and a core reads several streams faster than one.
    fn choose_tile_panels<K: Kernel>(&self) -> usize {
        let widest_with_all_rows = K::MR.iter().rposition(|&mr| mr >= self.rows.len()).map_or(0, |last| last + 1);
        self.tile_panels.unwrap_or(widest_with_all_rows.max(K::NR_PANELS)).clamp(1, K::MR.len())
    }

    /// The panels that this thread is likely to need once it has reached `depth`. After the last block of the depth,
    /// its next task most likely has the columns that follow, or the first ones again.
    fn panels_after(&self, depth: usize) -> *const u8 {
        if depth < self.live_depth.end {
            self.right.at(depth, self.columns.start)
        } else if self.columns.end < self.product_stride {
            self.right.at(0, self.columns.end)
        } else {
            self.right.at(0, 0)
        }
    }
}

impl Block<'_> {
    /// Multiplies every row by the block's columns, in tiles that are `tile_panels` wide.
    ///
    /// # Safety
    /// The machine must have `K`, for the block's format. The block must be readable and in whole panels, and its part
    /// of the product must be this thread's alone.
    pub unsafe fn multiply<K: Kernel>(self, tile_panels: usize) {
        let Block { left, mut right, mut columns, accumulate, following, product, product_stride } = self;
        while !columns.is_empty() {
            let nr = tile_width::<K>(tile_panels, columns.len());
            let next_panels = right.start.wrapping_offset(nr.div_ceil(PANEL) as isize * right.stride);
            let tile_count = left.rows.len().div_ceil(K::MR[nr.div_ceil(PANEL) - 1]);
            let mut prefetch =
                Prefetch::new(right, if nr < columns.len() { next_panels } else { following }, tile_count);

            // The tiles are of nearly one height: the first few have one row more than the rest.
            let short_mr = left.rows.len() / tile_count;
            let tall_rows = left.rows.len() % tile_count * (short_mr + 1);
            for (rows, mr) in [(0..tall_rows, short_mr + 1), (tall_rows..left.rows.len(), short_mr)] {
                if rows.is_empty() {
                    continue;
                }
                let tiles = TileColumn {
                    left: LeftBlock { rows: &left.rows[rows.clone()], ..left },
                    mr,
                    right,
                    product: product.wrapping_add(rows.start * product_stride + columns.start),
                    product_stride,
                    columns: nr,
                    accumulate,
                };
                // SAFETY: the tiles are inside the block, whose panels are whole even where its columns end.
                unsafe { K::multiply(&tiles, &mut prefetch) };
            }
            columns.start += nr;
            right.start = next_panels;
        }
    }
}

/// The columns of the next tile. The last four panels are never cut into three and one, which would leave multipliers idle.
fn tile_width<K: Kernel>(tile_panels: usize, columns_left: usize) -> usize {
    let panels = match (tile_panels, columns_left.div_ceil(PANEL)) {
        (3, 4) if K::MR.get(3).is_some_and(|&rows| rows > 1) => 4,
        (3, 4) => 2,
        _ => tile_panels,
    };
    columns_left.min(panels * PANEL)
}
