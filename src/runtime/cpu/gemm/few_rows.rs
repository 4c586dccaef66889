//! Products of a few rows, such as one query by its keys and values. They read a strided right-hand matrix where it lies,
//! since packing it would take longer than they do. Each sum has the order that the microkernel gives it.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::left::LeftBlock;
use super::pack_right::prefetch_columns;
use super::right::Right;
use super::simd::{Simd, TURNED, keep_rolled, unspecialized};
use crate::base::PANEL;
use crate::program::cpu::{RightElement, RightLayout};
use crate::runtime::cpu::caches::prefetch;

/// With more rows, packing pays.
const MOST_ROWS: usize = 4;
/// A row-major matrix is read so many rows at a time, and so many columns of those, whose sums stay in L1.
const STEPS: usize = 4;
const STRIP: usize = 1024;
/// How far ahead the right-hand matrix is asked for, in elements.
const LEAD: usize = 1024;

/// One block of the depth, for some whole panels.
pub(super) struct FewRows {
    /// The first element of each row on the left. Only the first `rows` are used.
    left: [*const f32; MOST_ROWS],
    left_step: isize,
    rows: usize,
    depth: usize,
    right: *const f32,
    order: Order,
    pub columns: usize,
}

/// How the right-hand matrix lies, with the stride between its contiguous runs.
#[derive(Clone, Copy)]
enum Order {
    RowMajor(isize),
    ColumnMajor(isize),
}

/// Where the sums go.
#[derive(Clone, Copy)]
pub(super) struct Sums {
    pub start: *mut f32,
    pub stride: usize,
    /// Whether they are added to what is there.
    pub accumulate: bool,
}

impl FewRows {
    /// The whole panels among `columns`, for these steps of the `depth`, if the operands are suited.
    pub fn of(left: LeftBlock<'_>, right: Right, depth: &Range<usize>, columns: &Range<usize>) -> Option<FewRows> {
        let ([run], 1..=MOST_ROWS, RightElement::F32) = (left.runs, left.rows.len(), right.element) else {
            return None;
        };
        let order = match right.layout {
            RightLayout::Strided { row, column: 1 } => Order::RowMajor(row),
            RightLayout::Strided { row: 1, column } => Order::ColumnMajor(column),
            _ => return None,
        };
        let start_of = |row: usize| left.start.wrapping_offset(left.rows.get(row).unwrap_or(&0) + run.offset);
        Some(FewRows {
            left: std::array::from_fn(start_of),
            left_step: left.step,
            rows: left.rows.len(),
            depth: depth.len(),
            right: right.at(depth.start, columns.start).cast(),
            order,
            columns: columns.len() / PANEL * PANEL,
        })
    }

    /// # Safety
    /// The machine must have `S`. Both operands must be readable, and the sums this thread's alone.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd>(&self, sums: Sums, scratch: &mut [MaybeUninit<f32>]) {
        // SAFETY: each function is given a matrix in its own order, and its own number of rows.
        unsafe {
            match (self.order, self.rows) {
                (Order::RowMajor(stride), _) => self.by_rows::<S>(stride, sums, &mut scratch[..MOST_ROWS * STRIP]),
                (Order::ColumnMajor(stride), _) if S::IS_FALLBACK => {
                    for row in 0..self.rows {
                        let one = FewRows { left: [self.left[row]; MOST_ROWS], ..*self };
                        one.by_columns::<S, 1>(stride, Sums { start: sums.start.add(row * sums.stride), ..sums });
                    }
                }
                (Order::ColumnMajor(stride), 1) => self.by_columns::<S, 1>(stride, sums),
                (Order::ColumnMajor(stride), 2) => self.by_columns::<S, 2>(stride, sums),
                (Order::ColumnMajor(stride), 3) => self.by_columns::<S, 3>(stride, sums),
                (Order::ColumnMajor(stride), _) => self.by_columns::<S, MOST_ROWS>(stride, sums),
            }
        }
    }

    /// An element of the left-hand matrix, in each lane.
    ///
    /// # Safety
    /// The machine must have `S`, and the matrix that element.
    #[inline(always)]
    unsafe fn factor<S: Simd>(&self, row: usize, step: usize) -> S::Line {
        // SAFETY: the element is readable.
        unsafe { S::splat(*self.left[row].offset(step as isize * self.left_step)) }
    }

    /// Takes each panel through the whole depth, and transposes it in registers.
    ///
    /// # Safety
    /// All that [`FewRows::multiply`] demands. The columns must be contiguous and `stride` apart, and the rows `ROWS`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
    unsafe fn by_columns<S: Simd, const ROWS: usize>(&self, stride: isize, sums: Sums) {
        let turned_depth = self.depth / TURNED * TURNED;
        let columns_ahead = (LEAD / self.depth.max(1)).next_multiple_of(PANEL).max(PANEL) as isize;
        for column in (0..self.columns).step_by(PANEL) {
            let (turned_depth, depth, sums) = unspecialized((turned_depth, self.depth, sums));
            // SAFETY: the panel is whole, and each step is within the depth.
            unsafe {
                let (panel, mut partial) = (self.right.offset(column as isize * stride), [S::splat(0.0); ROWS]);
                for first in (0..turned_depth).step_by(TURNED) {
                    prefetch_columns(panel.wrapping_offset(stride.wrapping_mul(columns_ahead)), stride, first);
                    keep_rolled();
                    let lines = S::load_turned(panel.add(first), stride);
                    for step in 0..TURNED {
                        for row in 0..ROWS {
                            partial[row] = S::mul_add(self.factor::<S>(row, first + step), lines[step], partial[row]);
                        }
                    }
                }
                for step in turned_depth..depth {
                    keep_rolled();
                    let mut line = [0.0; PANEL];
                    for lane in 0..PANEL {
                        line[lane] = *panel.offset(lane as isize * stride).add(step);
                    }
                    for row in 0..ROWS {
                        partial[row] = S::mul_add(self.factor::<S>(row, step), S::load(line.as_ptr()), partial[row]);
                    }
                }
                for row in 0..ROWS {
                    sums.put::<S>(row, column, partial[row]);
                }
            }
        }
    }

    /// Reads the matrix in the order of memory, and keeps the partial sums in `scratch`.
    ///
    /// # Safety
    /// All that [`FewRows::multiply`] demands. The rows must be contiguous and `stride` apart, and the scratch must have a
    /// [`STRIP`] for each row on the left.
    #[inline(always)]
    unsafe fn by_rows<S: Simd>(&self, stride: isize, sums: Sums, scratch: &mut [MaybeUninit<f32>]) {
        for first_column in (0..self.columns).step_by(STRIP) {
            let width = STRIP.min(self.columns - first_column);
            scratch[..self.rows * width].fill(MaybeUninit::new(0.0));
            let start = self.right.wrapping_add(first_column);
            let strip = Strip {
                start,
                stride,
                width,
                rows_ahead: (LEAD / width).max(STEPS),
                partial: scratch.as_mut_ptr().cast(),
            };
            // SAFETY: the strip is inside the matrix, each step is within the depth, and the partial sums are written.
            unsafe {
                let grouped_depth = self.depth / STEPS * STEPS;
                for first in (0..grouped_depth).step_by(STEPS) {
                    self.add_steps::<S, STEPS>(&strip, first);
                }
                for step in grouped_depth..self.depth {
                    self.add_steps::<S, 1>(&strip, step);
                }
                for row in 0..self.rows {
                    for column in (0..width).step_by(PANEL) {
                        keep_rolled();
                        sums.put::<S>(row, first_column + column, S::load(strip.partial.add(row * width + column)));
                    }
                }
            }
        }
    }

    /// Adds `COUNT` steps of the depth, from the `first` on, to the strip's partial sums.
    ///
    /// # Safety
    /// The machine must have `S`. Both operands must have those steps, and the partial sums must be written.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // constant indices are what keeps the factors in registers
    unsafe fn add_steps<S: Simd, const COUNT: usize>(&self, strip: &Strip, first: usize) {
        // SAFETY: each line is inside the strip, and each partial sum is that of its row and columns.
        unsafe {
            let start = strip.start.offset(first as isize * strip.stride);
            for row in 0..self.rows {
                let mut factors = [S::splat(0.0); COUNT];
                for step in 0..COUNT {
                    factors[step] = self.factor::<S>(row, first + step);
                }
                for column in (0..strip.width).step_by(PANEL) {
                    keep_rolled();
                    let at = strip.partial.add(row * strip.width + column);
                    let mut sum = S::load(at);
                    for step in 0..COUNT {
                        let line = start.offset(step as isize * strip.stride).add(column);
                        prefetch(line.wrapping_offset(strip.stride.wrapping_mul(strip.rows_ahead as isize)).cast());
                        sum = S::mul_add(factors[step], S::load(line), sum);
                    }
                    S::store(at, sum);
                }
            }
        }
    }
}

/// Some columns of a row-major matrix, with their partial sums for each row on the left.
struct Strip {
    start: *const f32,
    stride: isize,
    width: usize,
    rows_ahead: usize,
    partial: *mut f32,
}

impl Sums {
    /// # Safety
    /// The machine must have `S`, and a whole line from this row and column on must be this thread's.
    #[inline(always)]
    unsafe fn put<S: Simd>(self, row: usize, column: usize, line: S::Line) {
        // SAFETY: that line is this thread's, and is written if the sums accumulate.
        unsafe {
            let at = self.start.add(row * self.stride + column);
            S::store(at, if self.accumulate { S::add(S::load(at), line) } else { line });
        }
    }
}
