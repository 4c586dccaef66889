//! Copies a tile of the right-hand matrix into f32 panels.

use std::ops::Range;

use half::{bf16, f16};

use super::simd::Simd;
use super::{PANEL, Right};
use crate::base::DType;
use crate::runtime::program::RightLayout;

/// Writes panels of `depth.len()` rows to `out`, with zeros after the last column.
///
/// # Safety
/// The machine must have `S`, the tile must be inside the matrix, and `out` must have room for it.
#[inline(always)]
pub(super) unsafe fn pack<S: Simd>(right: Right, depth: Range<usize>, columns: Range<usize>, out: *mut f32) {
    for (number, first) in columns.clone().step_by(PANEL).enumerate() {
        let (row_stride, column_stride, offset) = match right.layout {
            RightLayout::Strided { row, column } => (row, column, first as isize * column),
            RightLayout::Panels { stride } => {
                (PANEL as isize, 1, (first / PANEL) as isize * stride + (first % PANEL) as isize)
            }
        };
        let panel = Panel {
            offset: offset + depth.start as isize * row_stride,
            row_stride,
            column_stride,
            rows: depth.len(),
            columns: PANEL.min(columns.end - first),
            out: out.wrapping_add(number * depth.len() * PANEL),
        };
        // SAFETY: the caller's promise.
        unsafe {
            match right.dtype {
                DType::F16 => panel.copy(right.start.cast(), 0, |x: f16| x.to_f32_const()),
                DType::BF16 => {
                    panel.copy(right.start.cast(), 0, |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16))
                }
                _ if row_stride == 1 && panel.columns == PANEL => panel.transpose::<S>(right.start.cast()),
                _ => panel.copy(right.start.cast(), 0, |x: f32| x),
            }
        }
    }
}

struct Panel {
    offset: isize,
    row_stride: isize,
    column_stride: isize,
    rows: usize,
    columns: usize,
    out: *mut f32,
}

impl Panel {
    /// Copies the rows from `first_row` on.
    ///
    /// # Safety
    /// As for `pack`.
    #[inline(always)]
    unsafe fn copy<T: Copy>(&self, start: *const T, first_row: usize, widen: impl Fn(T) -> f32) {
        for row in first_row..self.rows {
            let source = start.wrapping_offset(self.offset + row as isize * self.row_stride);
            // SAFETY: the caller's promise.
            unsafe {
                let out = &mut *self.out.add(row * PANEL).cast::<[f32; PANEL]>();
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

    /// Copies a whole panel whose columns are each contiguous.
    ///
    /// # Safety
    /// As for `pack`.
    #[inline(always)]
    unsafe fn transpose<S: Simd>(&self, start: *const f32) {
        let whole = self.rows / S::SQUARE * S::SQUARE;
        // SAFETY: the caller's promise. Each square is inside the panel.
        unsafe {
            for row in (0..whole).step_by(S::SQUARE) {
                for column in (0..PANEL).step_by(S::SQUARE) {
                    let source =
                        start.wrapping_offset(self.offset + column as isize * self.column_stride).wrapping_add(row);
                    S::transpose(source, self.column_stride, self.out.add(row * PANEL + column));
                }
            }
            self.copy(start, whole, |x: f32| x);
        }
    }
}
