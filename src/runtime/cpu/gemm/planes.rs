//! The depthwise convolution of images with their channels first. Its lanes run along the lines of one plane.
//!
//! The lines that some results need are copied with their margins, and with each phase of the step apart. A tap is then
//! the same offset from every result, so the lines are one long run. The bits are those of [`depthwise`](super::depthwise).

use smallvec::SmallVec;

use super::blocking::PackBuffer;
use super::simd::{Simd, keep_rolled, unrolled};
use super::task::Gemm;
use crate::base::PANEL;
use crate::program::cpu::Slide;

/// [`convolve`], for one instruction set.
pub(in crate::runtime::cpu) type PlanesFn = unsafe fn(&Gemm<'_>, &[Slide<isize>; 2], usize, &mut PackBuffer);

/// The most results of one line, and of all lines, that are computed at once. Their inputs then stay near L1.
const MOST_COLUMNS: usize = 1024;
const MOST_RESULTS: usize = 2048;

/// Computes the task's rows, which are the lines of all planes, and its columns of those. Its left matrix starts the
/// planes, and its right one has a row for each tap and a column for each of so many `channels`. A tile has so many
/// `LINES` of lanes.
///
/// # Safety
/// The machine must have `S`. The planes must be dense and readable with the sizes of `slides`, and the filters must be
/// of `f32`. The task's part of the product must be this thread's alone.
#[inline(always)]
pub(super) unsafe fn convolve<S: Simd, const LINES: usize>(
    task: &Gemm<'_>,
    [down, across]: &[Slide<isize>; 2],
    channels: usize,
    pack: &mut PackBuffer,
) {
    // How many more positions of a phase than results the windows reach.
    let reach = |slide: &Slide<isize>| ((slide.kernel - 1) * slide.dilation / slide.step) as usize;
    let (height, mut row) = (down.count as usize, task.rows.start);
    while row < task.rows.end {
        let (plane, top) = (row / height, row % height);
        let most_lines =
            (MOST_RESULTS / (task.columns.len().min(MOST_COLUMNS) + reach(across))).max(2 * reach(down)).max(1);
        let lines = most_lines.min(height - top).min(task.rows.end - row);
        for first in task.columns.clone().step_by(MOST_COLUMNS) {
            let columns = MOST_COLUMNS.min(task.columns.end - first);
            let width = columns + reach(across);
            let (phase, results) = ((lines + reach(down)) * width, (lines - 1) * width + columns);
            // The last tile reads and writes past the results.
            let (padded, slack) = ((down.step * across.step) as usize * phase, LINES * PANEL);
            let is_tall = !S::IS_FALLBACK && (down.step, down.dilation) == (1, 1) && lines >= LINES;
            assert!(padded + slack <= pack.left.len() && results + slack <= pack.right.len());
            let (inputs, sums) = (pack.left.as_mut_ptr().cast::<f32>(), pack.right.as_mut_ptr().cast::<f32>());

            let mut taps = SmallVec::<[(usize, f32); 64]>::new();
            // SAFETY: the plane and its filter are the task's, the two buffers have the room that was asserted, and only
            // the task's own lines and columns of the product are written.
            unsafe {
                let source = task.left.start.offset(plane as isize * down.size * across.size);
                let mut line = inputs;
                for (below, beside) in (0..down.step).flat_map(|y| (0..across.step).map(move |x| (y, x))) {
                    for y in (top..top + lines + reach(down)).map(|own| own as isize * down.step + below - down.before)
                    {
                        let from = (0..down.size).contains(&y).then(|| source.offset(y * across.size));
                        copy_line::<S>(
                            from,
                            first as isize * across.step + beside - across.before,
                            across,
                            line,
                            width,
                        );
                        line = line.add(width);
                    }
                }
                line.write_bytes(0, slack);
                for y in (0..down.kernel).map(|tap| tap * down.dilation) {
                    let in_line = (y % down.step * across.step) as usize * phase + (y / down.step) as usize * width;
                    for x in (0..across.kernel).map(|tap| tap * across.dilation) {
                        let weight = task.right.at(taps.len(), plane % channels).cast::<f32>().read();
                        let (own, position) =
                            if across.step == 1 { (0, x) } else { (x % across.step, x / across.step) };
                        taps.push((in_line + own as usize * phase + position as usize, weight));
                    }
                }
                let target = task.product.add((row - task.rows.start) * task.product_stride + first);
                let tall = Tall { inputs, width, taps: &taps, target, stride: task.product_stride, lines, columns };
                match down.kernel {
                    3 if is_tall => tall.compute::<S, LINES, 3>(),
                    5 if is_tall => tall.compute::<S, LINES, 5>(),
                    7 if is_tall => tall.compute::<S, LINES, 7>(),
                    _ => {
                        for start in (0..results).step_by(LINES * PANEL) {
                            add_taps::<S, LINES>(inputs.add(start), &taps, sums.add(start));
                        }
                        for own in 0..lines {
                            copy::<S>(sums.add(own * width), target.add(own * task.product_stride), columns);
                        }
                    }
                }
            }
        }
        row += lines;
    }
}

/// So many `lines` and `columns` of results, whose windows are one line apart. A load that straddles two cache lines takes
/// longer than its arithmetic, so a tile runs down the lines, and each load serves all the windows that have it.
struct Tall<'a> {
    /// Lines that are `width` apart.
    inputs: *const f32,
    width: usize,
    /// The offset and the weight of each, row by row.
    taps: &'a [(usize, f32)],
    /// Lines that are `stride` apart.
    target: *mut f32,
    stride: usize,
    lines: usize,
    columns: usize,
}

impl Tall<'_> {
    /// # Safety
    /// The machine must have `S`. Windows must be `HEIGHT` high, and there must be at least `LINES` lines. `LINES`
    /// panels must be readable at each tap's offset from each result, and the results must be this thread's alone.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
    unsafe fn compute<S: Simd, const LINES: usize, const HEIGHT: usize>(&self) {
        // Where the registers allow it, two panels share each weight and hide each other's latency.
        let (across, panels) = (self.taps.len() / HEIGHT, const { if LINES >= 8 { 2 } else { 1 } });
        // The last tile overlaps the one above it.
        for top in (0..self.lines).step_by(LINES).map(|top| top.min(self.lines - LINES)) {
            for first in (0..self.columns).step_by(panels * PANEL) {
                // SAFETY: only the taps of the tile's results are read, and only those results are written.
                unsafe {
                    let (mut sums, corner) = ([[S::splat(0.0); 2]; LINES], self.inputs.add(top * self.width + first));
                    unrolled!(line in ..LINES + HEIGHT - 1 => {
                        for column in 0..across {
                            keep_rolled();
                            let start = corner.add(line * self.width + self.taps.get_unchecked(column).0);
                            let inputs = [S::load(start), S::load(start.add((panels - 1) * PANEL))];
                            for row in 0..HEIGHT {
                                let Some(sums) = sums.get_mut(line.wrapping_sub(row)) else { continue };
                                let weight = S::splat(self.taps.get_unchecked(row * across + column).1);
                                for panel in 0..panels {
                                    sums[panel] = S::mul_add(inputs[panel], weight, sums[panel]);
                                }
                            }
                        }
                    });
                    for panel in 0..panels {
                        let column = first + panel * PANEL;
                        for line in 0..LINES {
                            if column < self.columns {
                                let at = self.target.add((top + line) * self.stride + column);
                                S::store_lanes(at, (self.columns - column).min(PANEL), sums[line][panel]);
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Writes `width` positions of a `line`, a step apart from `first` on, with zeros for those outside the image.
///
/// # Safety
/// The machine must have `S`, the line must be readable if there is one, and `out` must have the room and a panel more.
#[inline(always)]
unsafe fn copy_line<S: Simd>(
    line: Option<*const f32>,
    first: isize,
    slide: &Slide<isize>,
    out: *mut f32,
    width: usize,
) {
    let steps_to = |edge: isize| match slide.step {
        1 => (edge - first).max(0) as usize,
        step => ((edge - first).max(0) as usize).div_ceil(step as usize),
    };
    // SAFETY: only the positions inside the line are read, and less than a panel more than `width` is written.
    unsafe {
        (0..width).step_by(PANEL).for_each(|at| S::store(out.add(at), S::splat(0.0)));
        let (Some(line), inside) = (line, steps_to(0)..steps_to(slide.size).min(width)) else { return };
        match slide.step {
            _ if inside.is_empty() => {}
            1 => copy::<S>(line.offset(first + inside.start as isize), out.add(inside.start), inside.len()),
            // With a constant step, this is shuffles of vectors.
            2 => inside.for_each(|at| *out.add(at) = *line.offset(first + 2 * at as isize)),
            step => inside.for_each(|at| *out.add(at) = *line.offset(first + step * at as isize)),
        }
    }
}

/// # Safety
/// The machine must have `S`, and both places so many elements.
#[inline(always)]
unsafe fn copy<S: Simd>(from: *const f32, to: *mut f32, count: usize) {
    let whole = count / PANEL * PANEL;
    // SAFETY: only `count` elements are touched.
    unsafe {
        for at in (0..whole).step_by(PANEL) {
            keep_rolled();
            S::store(to.add(at), S::load(from.add(at)));
        }
        if whole < count {
            S::store_first(to.add(whole), count - whole, S::load_first(from.add(whole), count - whole));
        }
    }
}

/// # Safety
/// The machine must have `S`. There must be a tile's elements at each tap's offset from `inputs`, and room for them at `out`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
unsafe fn add_taps<S: Simd, const LINES: usize>(inputs: *const f32, taps: &[(usize, f32)], out: *mut f32) {
    // SAFETY: a tile is read for each tap, and one is written.
    unsafe {
        let mut sums = [S::splat(0.0); LINES];
        for &(offset, weight) in taps {
            keep_rolled();
            for line in 0..LINES {
                sums[line] = S::mul_add(S::load(inputs.add(offset + line * PANEL)), S::splat(weight), sums[line]);
            }
        }
        for line in 0..LINES {
            S::store(out.add(line * PANEL), sums[line]);
        }
    }
}
