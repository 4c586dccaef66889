//! The right-hand matrix: its panels where they lie, or a copy of some columns as panels.

use std::ops::Range;

use half::{bf16, f16};

use super::simd::Simd;
use super::tile::{Format, Panels};
use super::{PANEL, Rounding, paired, rounded_bits};
use crate::base::DType;
use crate::runtime::program::RightLayout;

/// How many rows ahead a copy asks for its lines.
const ROWS_AHEAD: isize = 8;

#[derive(Clone, Copy)]
pub(in crate::runtime) struct Right {
    pub start: *const u8,
    /// f32, f16 or bf16.
    pub dtype: DType,
    pub layout: RightLayout<isize>,
}

impl Right {
    /// The address of an element. In panels, it must be in the first column of one.
    pub(super) fn at(&self, (row, column): (usize, usize)) -> *const u8 {
        let offset = match self.layout {
            RightLayout::Strided { row: down, column: across } => row as isize * down + column as isize * across,
            RightLayout::Panels { stride } | RightLayout::Pairs { stride } => {
                (column / PANEL) as isize * stride + (row * PANEL) as isize
            }
        };
        self.start.wrapping_offset(offset * self.dtype.size_in_bytes() as isize)
    }

    /// The panels from `corner` on, if a tile can read them as they are. Pairs need a left matrix that comes `in_pairs`.
    pub(super) fn in_place<S: Simd>(
        &self,
        rounding: Rounding,
        in_pairs: bool,
        corner: (usize, usize),
    ) -> Option<Panels> {
        let (format, stride) = match (self.layout, self.dtype, rounding) {
            (RightLayout::Pairs { stride }, DType::BF16, Rounding::Paired) => (Format::DotPairs, stride),
            (RightLayout::Pairs { stride }, DType::BF16, _) if in_pairs => (Format::Bf16Pairs, stride),
            (RightLayout::Panels { stride }, DType::F32, Rounding::Exact) => (Format::F32, stride),
            (RightLayout::Panels { stride }, DType::F16, Rounding::Exact) if S::WIDENS_F16 => (Format::F16, stride),
            _ => return None,
        };
        Some(Panels { start: self.at(corner), format, stride: stride * self.dtype.size_in_bytes() as isize })
    }

    /// Writes a part of the matrix to `out` as panels that start `rows_apart`, with zeros after the last column.
    ///
    /// # Safety
    /// The machine must have `S`, the part must be inside the matrix, and `out` must have room for it.
    #[inline(always)]
    pub(super) unsafe fn copy<S: Simd>(
        &self,
        rounding: Rounding,
        depth: Range<usize>,
        columns: Range<usize>,
        (out, rows_apart): (*mut f32, usize),
    ) -> Panels {
        let (pair_stride, row_stride, column_stride) = match self.layout {
            RightLayout::Strided { row, column } => (2 * row, row, column),
            RightLayout::Panels { .. } => (2 * PANEL as isize, PANEL as isize, 1),
            RightLayout::Pairs { .. } => (2 * PANEL as isize, 1, 2),
        };
        let rows = depth.len();
        // Whole panels of plain f32 go a row at a time, in the order of memory.
        let is_plain = matches!((self.dtype, self.layout), (DType::F32, RightLayout::Strided { column: 1, .. }));
        let (by_rows, corner) =
            (if is_plain { columns.len() / PANEL } else { 0 }, self.at((depth.start, columns.start)).cast::<f32>());
        for row in (0..rows).filter(|_| by_rows > 0) {
            for number in 0..by_rows {
                let source = corner.wrapping_offset(row as isize * row_stride).wrapping_add(number * PANEL);
                // SAFETY: the caller's promise.
                unsafe {
                    S::prefetch(source.wrapping_offset(row_stride.wrapping_mul(ROWS_AHEAD)).cast());
                    S::store(out.add((number * rows_apart + row) * PANEL), S::load(source));
                }
            }
        }
        for (number, first) in columns.clone().step_by(PANEL).enumerate() {
            let (start, out) = (self.at((depth.start, first)), out.wrapping_add(number * rows_apart * PANEL).cast());
            let columns = PANEL.min(columns.end - first);
            let panel = Panel { start, pair_stride, row_stride, column_stride, rows, columns, out };
            // SAFETY: the caller's promise.
            unsafe {
                match self.dtype {
                    _ if number < by_rows => {}
                    DType::F16 => panel.copy(0, |x: f16| x.to_f32_const()),
                    DType::BF16 => panel.copy(0, |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16)),
                    _ if (pair_stride, row_stride, columns) == (2, 1, PANEL) => panel.transpose::<S>(),
                    _ => panel.copy(0, |x: f32| x),
                }
                round(rounding, std::slice::from_raw_parts_mut(out, rows));
            }
        }
        let format = if rounding == Rounding::Paired { Format::DotPairs } else { Format::F32 };
        Panels { start: out.cast_const().cast(), format, stride: (rows_apart * size_of::<[f32; PANEL]>()) as isize }
    }
}

/// Brings a panel of f32 into the form of `rounding`.
#[inline(always)]
fn round(rounding: Rounding, panel: &mut [[f32; PANEL]]) {
    match rounding {
        Rounding::Exact => {}
        Rounding::Rounded => panel.as_flattened_mut().iter_mut().for_each(|x| *x = f32::from_bits(rounded_bits(*x))),
        Rounding::Paired => {
            for pair in 0..panel.len().div_ceil(2) {
                let (first, second) = (panel[2 * pair], panel.get(2 * pair + 1).copied().unwrap_or_default());
                (0..PANEL).for_each(|column| panel[pair][column] = paired(first[column], second[column]));
            }
        }
    }
}

/// One panel to be copied. Its rows come in twos, `pair_stride` apart.
struct Panel {
    start: *const u8,
    pair_stride: isize,
    row_stride: isize,
    column_stride: isize,
    rows: usize,
    columns: usize,
    out: *mut [f32; PANEL],
}

impl Panel {
    /// Copies the rows from `first_row` on.
    ///
    /// # Safety
    /// As for [`Right::copy`].
    #[inline(always)]
    unsafe fn copy<T: Copy>(&self, first_row: usize, widen: impl Fn(T) -> f32) {
        for row in first_row..self.rows {
            let offset = (row / 2) as isize * self.pair_stride + (row % 2) as isize * self.row_stride;
            let source = self.start.cast::<T>().wrapping_offset(offset);
            // SAFETY: the caller's promise.
            unsafe {
                let out = &mut *self.out.add(row);
                if self.column_stride == 1 && self.columns == PANEL {
                    let source = source.cast::<[T; PANEL]>().read();
                    (0..PANEL).for_each(|column| out[column] = widen(source[column]));
                } else {
                    *out = [0.0; PANEL];
                    (0..self.columns)
                        .for_each(|column| out[column] = widen(*source.offset(column as isize * self.column_stride)));
                }
            }
        }
    }

    /// Copies a whole panel of f32 whose columns are each contiguous.
    ///
    /// # Safety
    /// As for [`Right::copy`].
    #[inline(always)]
    unsafe fn transpose<S: Simd>(&self) {
        let whole = self.rows / S::SQUARE * S::SQUARE;
        // SAFETY: the caller's promise. Each square is inside the panel.
        unsafe {
            for row in (0..whole).step_by(S::SQUARE) {
                for column in (0..PANEL).step_by(S::SQUARE) {
                    let source = self.start.cast::<f32>().offset(column as isize * self.column_stride).add(row);
                    S::transpose(source, self.column_stride, self.out.add(row).cast::<f32>().add(column));
                }
            }
            self.copy(whole, |x: f32| x);
        }
    }
}
