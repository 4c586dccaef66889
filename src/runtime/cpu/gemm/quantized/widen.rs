//! Products of floats by blocks. One row meets the weight as it is widened in registers. For more, the GEMM has a block of
//! it widened into panels. Either way each sum has the bits that the widened weight would give.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::decode::{Group, RunOfRows};
use super::stream::Stream;
use super::vector::Vector;
use crate::base::{DType, Layout, PANEL, Quantization, RUN, STEPS};
use crate::program::cpu::{RightElement, RightLayout};
use crate::runtime::cpu::gemm::kernel::Kernel;
use crate::runtime::cpu::gemm::pack_right::RightBlock;
use crate::runtime::cpu::gemm::right::{Format, Panels, Right};
use crate::runtime::cpu::gemm::rounding::{Rounding, rounded};
use crate::runtime::cpu::gemm::simd::unspecialized;
use crate::runtime::cpu::gemm::task::Gemm;
use crate::runtime::cpu::gemm::weight::{TILE_COLUMNS, Weight};

/// The value of the code in one `byte` of each lane.
///
/// # Safety
/// The machine must have `V`.
#[inline(always)]
unsafe fn value<V: Vector>(layout: &Layout, group: &Group<V>, codes: V, byte: usize) -> V {
    // SAFETY: the machine has `V`.
    unsafe {
        let code = V::and(V::shift_right(codes, 8 * byte), V::splat(0xff));
        let mut centred = V::to_floats(V::add(code, V::splat(-layout.zero as u32)));
        if let Some(above) = group.zero_point {
            centred = V::add_floats(centred, V::xor(above, V::splat(1 << 31)));
        }
        match group.offset {
            Some(offset) => V::mul_add(group.scale, centred, offset),
            None => V::mul(group.scale, centred),
        }
    }
}

/// A [`WidenFn`](super::WidenFn) for the quantization at position `Q` of [`Quantization::ALL`].
///
/// # Safety
/// The machine must have `V`. The panel must have that quantization and these runs, and `out` room for their lines.
#[inline(always)]
pub(super) unsafe fn widen<V: Vector, const Q: usize>(
    panel: *const u32,
    runs: Range<usize>,
    out: *mut f32,
    stride: usize,
) {
    let layout = &const { Quantization::ALL[Q].layout() };
    let (steps, mut lines) = (STEPS * layout.group / RUN, out.cast::<u32>());
    for run in runs {
        for row in (0..unspecialized(PANEL)).step_by(V::LANES) {
            // SAFETY: the panel has this run, and `out` has its lines.
            unsafe {
                let rows = RunOfRows::<V>::new(layout, panel.add(row), run);
                for number in 0..RUN / layout.group {
                    let group = rows.group(layout, number);
                    let end = (number + 1) * steps;
                    // Steps that are written out have constant shifts.
                    for step in number * steps..if V::IS_FALLBACK { unspecialized(end) } else { end } {
                        let codes = rows.codes(layout, step);
                        for byte in 0..4 {
                            V::store(lines.add((4 * step + byte) * stride + row), value(layout, &group, codes, byte));
                        }
                    }
                }
            }
        }
        lines = lines.wrapping_add(RUN * stride);
    }
}

/// A [`RowFn`](super::RowFn) for the quantization at position `Q` of [`Quantization::ALL`].
///
/// # Safety
/// The machine must have `V`. The panels must have that quantization and these runs, and `left` as many elements.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
pub(super) unsafe fn multiply_row<V: Vector, const Q: usize>(
    left: *const f32,
    panels: [*const u32; 2],
    panel_words: usize,
    runs: Range<usize>,
    runs_in_a_sum: usize,
) -> [f32; TILE_COLUMNS] {
    let layout = &const { Quantization::ALL[Q].layout() };
    let (steps, mut totals) = (STEPS * layout.group / RUN, [0f32; TILE_COLUMNS]);
    let mut stream = Stream::new(panels, panel_words, runs.start, layout.words(), layout.block / RUN);
    for first in runs.clone().step_by(runs_in_a_sum) {
        for row in (0..PANEL).step_by(V::LANES) {
            // SAFETY: the panels have each run, the left row its elements, and the totals a vector for each panel.
            unsafe {
                let mut sums = [V::splat(0); 2];
                for run in first..runs.end.min(first + runs_in_a_sum) {
                    if row == 0 {
                        stream.fetch_for_a_run();
                    }
                    let left = left.add((run - runs.start) * RUN).cast::<u32>();
                    let rows = [
                        RunOfRows::new(layout, panels[0].add(row), run),
                        RunOfRows::new(layout, panels[1].add(row), run),
                    ];
                    for number in 0..RUN / layout.group {
                        let groups = [rows[0].group(layout, number), rows[1].group(layout, number)];
                        for step in number * steps..(number + 1) * steps {
                            let codes = [rows[0].codes(layout, step), rows[1].codes(layout, step)];
                            for byte in 0..4 {
                                let element = V::splat(*left.add(4 * step + byte));
                                for panel in 0..2 {
                                    let weights = value(layout, &groups[panel], codes[panel], byte);
                                    sums[panel] = V::mul_add(element, weights, sums[panel]);
                                }
                            }
                        }
                    }
                }
                for panel in 0..2 {
                    let at = totals.as_mut_ptr().add(panel * PANEL + row).cast();
                    V::store(
                        at,
                        if first == runs.start { sums[panel] } else { V::add_floats(V::load(at), sums[panel]) },
                    );
                }
            }
        }
    }
    totals
}

impl Weight {
    fn panel_with(&self, row: usize, panel_words: usize) -> *const u32 {
        self.words.wrapping_add(row / PANEL * panel_words)
    }

    /// Whether the product's depth starts a run, and its columns a panel, of the matrix as it is stored.
    fn is_aligned(&self) -> bool {
        let [row, first] = self.corner;
        !self.matrix.is_turned && row.is_multiple_of(PANEL) && first.is_multiple_of(RUN)
    }

    /// Rounds so many widened values, if the weight was cast through a half.
    ///
    /// # Safety
    /// They must have been written, and nothing else may use them.
    unsafe fn round_as_cast(&self, values: *mut f32, count: usize) {
        if let Some(half) = self.matrix.rounding {
            // SAFETY: the routine is this machine's, and the values are the caller's.
            unsafe { (self.round)(std::slice::from_raw_parts_mut(values, count), half) }
        }
    }

    /// Computes the task if it is of one row that lies well, with a sum that restarts after each `kc` of the depth. Returns
    /// whether it has.
    ///
    /// # Safety
    /// The task must have this weight. Its operands must be readable, and its part of the product this thread's alone.
    pub(in crate::runtime::cpu::gemm) unsafe fn multiply_one_row(&self, task: &Gemm<'_>, kc: usize) -> bool {
        let Some(multiply_row) = self.multiply_row else { return false };
        let is_dense = task.left.depth.len() == 1 && task.left.depth_step() == 1;
        let is_plain = self.is_aligned() && self.matrix.rounding.is_none();
        if task.rows.len() != 1 || !is_dense || !is_plain || !task.depth.is_multiple_of(RUN) {
            return false;
        }
        let left = task.left.start.wrapping_offset(task.left.row_offsets(task.rows.clone())[0]);
        let ([first_row, first], panel_words) = (self.corner, self.matrix.blocked.panel_words());
        for column in task.columns.clone().step_by(TILE_COLUMNS) {
            let columns = TILE_COLUMNS.min(task.columns.end - column);
            let panels = [0, columns - 1].map(|within| self.panel_with(first_row + column + within, panel_words));
            // SAFETY: both panels have columns of the task, which are this thread's in the product.
            unsafe {
                let sums = multiply_row(left, panels, panel_words, first / RUN..(first + task.depth) / RUN, kc / RUN);
                task.product.add(column).copy_from_nonoverlapping(sums.as_ptr(), columns);
            }
        }
        true
    }

    /// Writes some of the right matrix's `depth` and `columns` as panels of f32. Panics if `out` is too short.
    ///
    /// # Safety
    /// The machine must have `K`, and the weight those elements. The depth must start a run, and the columns a panel.
    pub(in crate::runtime::cpu::gemm) unsafe fn pack<K: Kernel>(
        &self,
        depth: Range<usize>,
        columns: Range<usize>,
        out: &mut [MaybeUninit<f32>],
    ) -> Panels {
        // A spare row keeps the panels from all starting in one set of the cache.
        let (panel_rows, panel_words) = (depth.len().next_multiple_of(RUN) + 1, self.matrix.blocked.panel_words());
        let out = &mut out[..columns.len().div_ceil(PANEL) * panel_rows * PANEL];
        let [first_row, first] = self.corner;
        if self.is_aligned() {
            let runs = (first + depth.start) / RUN..(first + depth.end).div_ceil(RUN);
            for (column, out) in columns.step_by(PANEL).zip(out.chunks_exact_mut(panel_rows * PANEL)) {
                let panel = self.panel_with(first_row + column, panel_words);
                // SAFETY: the panel has these runs, and `out` has room for their lines.
                unsafe {
                    (self.widen)(panel, runs.clone(), out.as_mut_ptr().cast(), PANEL);
                    self.round_as_cast(out.as_mut_ptr().cast(), runs.len() * RUN * PANEL);
                }
            }
        } else {
            let squares =
                |range: Range<usize>| range.clone().step_by(RUN).map(move |start| start..range.end.min(start + RUN));
            for rows in squares(depth.clone()) {
                for own in squares(columns.clone()) {
                    let start = (own.start - columns.start) * panel_rows + (rows.start - depth.start) * PANEL;
                    // SAFETY: the square is among the weight's elements.
                    unsafe { self.pack_square::<K>(rows.clone(), own, &mut out[start..], panel_rows) };
                }
            }
        }
        Panels {
            start: out.as_ptr().cast(),
            format: Format::F32,
            stride: (panel_rows * PANEL * size_of::<f32>()) as isize,
        }
    }

    /// Packs at most 32 by 32 elements that lie anyhow, by way of a copy of the panels and runs that have them.
    ///
    /// # Safety
    /// The machine must have `K`, and the weight those elements.
    unsafe fn pack_square<K: Kernel>(
        &self,
        depth: Range<usize>,
        columns: Range<usize>,
        out: &mut [MaybeUninit<f32>],
        panel_rows: usize,
    ) {
        const LINE_LENGTH: usize = RUN + PANEL;
        let (rows, along) = if self.matrix.is_turned { (&depth, &columns) } else { (&columns, &depth) };
        let [rows, along] =
            [(rows, 0), (along, 1)].map(|(own, axis)| self.corner[axis] + own.start..self.corner[axis] + own.end);
        let (runs, panel_words) = (along.start / RUN..along.end.div_ceil(RUN), self.matrix.blocked.panel_words());
        let mut copy = [[MaybeUninit::<f32>::uninit(); LINE_LENGTH]; 2 * RUN];
        let start = copy.as_mut_ptr().cast::<f32>();
        for (number, row) in (rows.start / PANEL * PANEL..rows.end).step_by(PANEL).enumerate() {
            // SAFETY: the square meets at most three panels and two runs, for which the copy has room. What is rounded has
            // just been written.
            unsafe {
                (self.widen)(self.panel_with(row, panel_words), runs.clone(), start.add(number * PANEL), LINE_LENGTH);
                for line in 0..self.matrix.rounding.map_or(0, |_| runs.len() * RUN) {
                    self.round_as_cast(start.add(line * LINE_LENGTH + number * PANEL), PANEL);
                }
            }
        }
        let (row, column) = if self.matrix.is_turned { (1, LINE_LENGTH as isize) } else { (LINE_LENGTH as isize, 1) };
        let corner = start.wrapping_add(along.start % RUN * LINE_LENGTH + rows.start % PANEL);
        let matrix =
            Right { start: corner.cast(), element: RightElement::F32, layout: RightLayout::Strided { row, column } };
        let square = RightBlock { matrix, rows: 0..depth.len(), columns: 0..columns.len() };
        // SAFETY: the square's elements have been written to the copy.
        unsafe { K::pack_right(&square, Rounding::Exact, out, panel_rows) };
    }
}

/// A [`RoundFn`](super::RoundFn). It has no branch for an element, so that it is compiled to vectors.
#[inline(always)]
pub(super) fn round(values: &mut [f32], half: DType) {
    let each = values.iter_mut();
    if half == DType::BF16 {
        each.for_each(|value| *value = rounded(*value));
    } else {
        each.for_each(|value| *value = rounded_to_f16(*value));
    }
}

#[inline(always)]
fn rounded_to_f16(x: f32) -> f32 {
    let power_of_two = |exponent: i32| f32::from_bits(((127 + exponent) as u32) << 23);
    // Beside this, the last place of an `f32` is the one that `x` has as an `f16`.
    let exponent = (x.to_bits() & 0x7f80_0000).clamp(power_of_two(-14).to_bits(), power_of_two(16).to_bits());
    let large = f32::from_bits(exponent) * power_of_two(13);
    // What is 2^16 or more overflows on the way.
    (((x.abs() + large) - large) * power_of_two(112) * power_of_two(-112)).copysign(x)
}

#[cfg(test)]
mod tests {
    use half::f16;

    #[test]
    fn rounding_to_f16_gives_what_a_cast_does() {
        // Each has its low 12 bits at or beside a tie.
        for x in (0..1u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low))) {
            let (got, want) = (super::rounded_to_f16(x), f16::from_f32(x).to_f32());
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{x:e}");
        }
    }
}
