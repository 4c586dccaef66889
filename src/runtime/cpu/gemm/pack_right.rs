//! Packs a block of the right-hand matrix as panels of f32.

use std::mem::MaybeUninit;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::right::{Format, Panels, Right};
use super::rounding::{Rounding, paired, rounded};
use super::simd::{Simd, TURNED, keep_rolled, unspecialized};
use crate::base::PANEL;
use crate::program::cpu::{RightElement, RightLayout};
use crate::runtime::cpu::caches::prefetch;

/// How many rows ahead a copy asks for its lines.
const ROWS_AHEAD: isize = 16;

/// Some rows and columns of the right-hand matrix.
pub(super) struct RightBlock {
    pub matrix: Right,
    pub rows: Range<usize>,
    /// They start a panel.
    pub columns: Range<usize>,
}

/// Writes `block` to `out` as panels that start `panel_rows` rows apart, with zeros after its last column. Panics if
/// `out` is too short.
///
/// # Safety
/// The machine must have `S`, and each element of the block must be readable.
#[inline(always)]
pub(super) unsafe fn pack<S: Simd>(
    block: &RightBlock,
    rounding: Rounding,
    out: &mut [MaybeUninit<f32>],
    panel_rows: usize,
) -> Panels {
    let RightBlock { matrix, rows, columns } = block;
    let panels = columns.len().div_ceil(PANEL);
    assert!(rows.len() <= panel_rows && ((panels - 1) * panel_rows + rows.len()) * PANEL <= out.len());
    let out = out.as_mut_ptr().cast::<[f32; PANEL]>();

    let (pair_stride, row_stride, column_stride) = match matrix.layout {
        RightLayout::Strided { row, column } => (2 * row, row, column),
        RightLayout::Panels { .. } => (2 * PANEL as isize, PANEL as isize, 1),
        RightLayout::Pairs { .. } => (2 * PANEL as isize, 1, 2),
    };

    // The whole panels of a row-major matrix of f32 are copied first, a row at a time, in the order of memory.
    let is_row_major =
        matches!((matrix.element, matrix.layout), (RightElement::F32, RightLayout::Strided { column: 1, .. }));
    let copied_by_rows = if is_row_major { columns.len() / PANEL } else { 0 };
    if copied_by_rows > 0 {
        let corner = matrix.at(rows.start, columns.start).cast::<f32>();
        for row in 0..rows.len() {
            for panel in 0..copied_by_rows {
                keep_rolled();
                let source = corner.wrapping_offset(row as isize * row_stride).wrapping_add(panel * PANEL);
                // SAFETY: these `PANEL` elements are in the block, and `out` has this row of this panel.
                unsafe {
                    prefetch(source.wrapping_offset(row_stride.wrapping_mul(ROWS_AHEAD)).cast());
                    S::store(out.add(panel * panel_rows + row).cast(), S::load(source));
                }
            }
        }
    }

    for (number, first_column) in columns.clone().step_by(PANEL).enumerate() {
        let panel = PanelCopy {
            source: matrix.at(rows.start, first_column),
            pair_stride,
            row_stride,
            column_stride,
            rows: rows.len(),
            columns: PANEL.min(columns.end - first_column),
            out: out.wrapping_add(number * panel_rows),
        };
        if number >= copied_by_rows {
            // SAFETY: the panel's source is in the block and holds this type of element, and `out` has its rows.
            unsafe {
                match matrix.element {
                    RightElement::F16 if panel.is_column_major() => panel.transpose_halves::<S, f16>(),
                    RightElement::BF16 if panel.is_column_major() => panel.transpose_halves::<S, bf16>(),
                    RightElement::F16 => panel.copy(0, |x: f16| x.to_f32_const()),
                    RightElement::BF16 => panel.copy(0, |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16)),
                    RightElement::F32 if panel.is_column_major() && panel.columns == PANEL => panel.transpose::<S>(),
                    RightElement::F32 => panel.copy(0, |x: f32| x),
                    RightElement::F64 | RightElement::I32 | RightElement::I64 => {
                        unreachable!("they have loops of their own")
                    }
                }
            }
        }
        // SAFETY: each row of the panel has been written.
        round(rounding, unsafe { std::slice::from_raw_parts_mut(panel.out, rows.len()) });
    }
    let format = if rounding == Rounding::Paired { Format::DotPairs } else { Format::F32 };
    Panels { start: out.cast_const().cast(), format, stride: (panel_rows * size_of::<[f32; PANEL]>()) as isize }
}

/// Brings a panel of f32 into the form of `rounding`.
#[inline(always)]
fn round(rounding: Rounding, panel: &mut [[f32; PANEL]]) {
    match rounding {
        Rounding::Exact => {}
        Rounding::Rounded => {
            for value in panel.as_flattened_mut() {
                *value = rounded(*value);
            }
        }
        Rounding::Paired => {
            for pair in 0..panel.len().div_ceil(2) {
                let (first, second) = (panel[2 * pair], panel.get(2 * pair + 1).copied().unwrap_or_default());
                for column in 0..PANEL {
                    panel[pair][column] = paired(first[column], second[column]);
                }
            }
        }
    }
}

/// One panel to be copied. The source's rows come in twos, `pair_stride` apart, and strides count elements.
struct PanelCopy {
    source: *const u8,
    pair_stride: isize,
    row_stride: isize,
    column_stride: isize,
    rows: usize,
    columns: usize,
    out: *mut [f32; PANEL],
}

impl PanelCopy {
    #[inline(always)]
    fn is_column_major(&self) -> bool {
        self.row_stride == 1 && self.pair_stride == 2
    }

    /// Copies the rows from `first_row` on.
    ///
    /// # Safety
    /// The source must hold a `T` at each of the rows and columns, and `out` must have room for the rows.
    #[inline(always)]
    unsafe fn copy<T: Copy>(&self, first_row: usize, widen: impl Fn(T) -> f32) {
        for row in first_row..self.rows {
            let offset = (row / 2) as isize * self.pair_stride + (row % 2) as isize * self.row_stride;
            let source = self.source.cast::<T>().wrapping_offset(offset);
            // SAFETY: only the row's own columns are read, and only its own row of `out` is written.
            unsafe {
                let out = self.out.add(row);
                if unspecialized(self.column_stride == 1 && self.columns == PANEL) {
                    let values = source.cast::<[T; PANEL]>().read();
                    for (column, value) in values.into_iter().enumerate() {
                        out.cast::<f32>().add(column).write(widen(value));
                    }
                } else {
                    out.write([0.0; PANEL]);
                    for column in 0..self.columns {
                        keep_rolled();
                        out.cast::<f32>()
                            .add(column)
                            .write(widen(*source.offset(column as isize * self.column_stride)));
                    }
                }
            }
        }
    }

    /// Copies the panel a few rows at a time, which are transposed in registers.
    ///
    /// # Safety
    /// The machine must have `S`. The source must be a whole panel of f32 whose columns are each contiguous, and `out`
    /// must have room for the rows.
    #[inline(always)]
    unsafe fn transpose<S: Simd>(&self) {
        let (source, turned_rows) = (self.source.cast::<f32>(), self.rows / TURNED * TURNED);
        for row in (0..turned_rows).step_by(TURNED) {
            keep_rolled();
            // SAFETY: these rows are inside the panel, in the source and in `out`.
            unsafe {
                prefetch_columns(
                    source.wrapping_offset(self.column_stride.wrapping_mul(PANEL as isize)),
                    self.column_stride,
                    row,
                );
                for (step, line) in S::load_turned(source.add(row), self.column_stride).into_iter().enumerate() {
                    S::store(self.out.add(row + step).cast(), line);
                }
            }
        }
        // SAFETY: the source holds f32, and `out` has room for the rows that are left.
        unsafe { self.copy(turned_rows, |x: f32| x) };
    }

    /// Widens a run of each column, and transposes those.
    ///
    /// # Safety
    /// The machine must have `S`. The source's columns must each be contiguous and hold `T`, and `out` must have room
    /// for the rows.
    #[inline(always)]
    unsafe fn transpose_halves<S: Simd, T>(&self)
    where
        [T]: HalfFloatSliceExt,
    {
        const RUN: usize = 64;
        let mut runs = [[0.0; RUN]; PANEL];
        for first in (0..self.rows).step_by(RUN) {
            let rows = RUN.min(self.rows - first);
            for (column, run) in (0..).zip(&mut runs[..self.columns]) {
                let start = self.source.cast::<T>().wrapping_offset(column * self.column_stride).wrapping_add(first);
                // SAFETY: the column has these rows.
                unsafe { std::slice::from_raw_parts(start, rows) }.convert_to_f32_slice(&mut run[..rows]);
            }
            let (source, out) = (runs.as_ptr().cast(), self.out.wrapping_add(first));
            // SAFETY: the runs are a whole panel with so many rows, and `out` has room for them.
            unsafe {
                PanelCopy { source, column_stride: RUN as isize, rows, columns: PANEL, out, ..*self }.transpose::<S>()
            };
        }
    }
}

/// Asks for a share of a panel whose columns are contiguous and `stride` apart. Calls for every [`TURNED`]th `row` ask for
/// each of its cache lines once.
#[inline(always)]
pub(super) fn prefetch_columns(panel: *const f32, stride: isize, row: usize) {
    let first_column = row % PANEL;
    for column in first_column..first_column + TURNED {
        prefetch(panel.wrapping_offset(stride.wrapping_mul(column as isize)).wrapping_add(row - first_column).cast());
    }
}
