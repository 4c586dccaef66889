//! The left-hand matrix as bytes, by runs of 32, with what each run's products need besides.

use std::mem::MaybeUninit;
use std::ops::Range;

use crate::base::{RUN, STEPS};
use crate::runtime::cpu::caches::L2;
use crate::runtime::cpu::gemm::left::Left;
use crate::runtime::cpu::ranges::even_parts;

/// The most rows that meet a tile of the weight at once.
pub(super) const MOST_ROWS: usize = 64;
/// With fewer, decoding the weight would take a notable share of the time.
const FEWEST_ROWS: usize = 24;

/// One run of one row.
#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::runtime::cpu) struct LeftRun {
    /// Four bytes with a sign to each step.
    pub(super) steps: [u32; STEPS],
    pub(super) scale: f32,
    /// For each group of the weight, what the sum of its products starts from. That takes the zero point off its codes.
    pub(super) starts: [i32; 2],
    /// For each group of the weight, the sum of the values that its offset is to multiply.
    pub(super) totals: [f32; 2],
}

/// How the elements become bytes, and what the weight that they meet is like.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Narrowing {
    pub source: Source,
    /// What is taken off each byte of the weight, as the instruction reads it.
    pub zero: i32,
    pub has_two_groups: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// Each run is scaled so that its largest is 127, and rounded.
    Floats,
    /// Each is an `i32` in the range of an `i8`.
    Signed,
    /// Each is an `i32` in the range of a `u8`, and has 128 taken off. A last row of ones finds what that has cost.
    Unsigned,
}

/// A worker's room for the narrowed rows. They stay there for its next tile, and for the next product of the same rows.
pub(in crate::runtime::cpu) struct Narrowed<'a> {
    pub holds: &'a mut Held,
    pub runs: &'a mut [MaybeUninit<LeftRun>],
    /// The rows in hand.
    pub wanted: RowsOfStage,
}

/// Some of a kernel's rows, in the left matrix of one of its stages.
#[derive(Clone, PartialEq)]
pub(in crate::runtime::cpu) struct RowsOfStage {
    pub stage: usize,
    pub rows: Range<usize>,
}

/// What the room has in it.
#[derive(Default)]
pub(in crate::runtime::cpu) struct Held(Option<(RowsOfStage, Narrowing)>);

impl LeftRun {
    /// The room for so many rows of this depth.
    pub fn count_for(rows: usize, depth: usize) -> usize {
        (rows + rows.div_ceil(FEWEST_ROWS)).saturating_mul(depth.div_ceil(RUN))
    }
}

impl Narrowing {
    pub fn extra_rows(self) -> usize {
        usize::from(self.source == Source::Unsigned)
    }
}

/// The parts in which so many rows meet the weight. Each stays in L2 meanwhile, if it can.
pub(super) fn bands(rows: usize, depth: usize) -> impl Iterator<Item = Range<usize>> {
    let cached = *L2 / 2 / (depth.div_ceil(RUN).max(1) * size_of::<LeftRun>());
    even_parts(rows, cached.clamp(FEWEST_ROWS, MOST_ROWS))
}

impl<'a> Narrowed<'a> {
    /// Each of the [`bands`] of these `rows` in turn: its first run in every row, then its second, and so on.
    ///
    /// # Safety
    /// The rows must be readable to this `depth`, and be the wanted ones.
    #[inline(always)]
    pub(super) unsafe fn fill(
        self,
        left: &Left<'_>,
        rows: Range<usize>,
        depth: usize,
        how: Narrowing,
    ) -> &'a [LeftRun] {
        let (Narrowed { holds, runs, wanted }, per_row) = (self, depth.div_ceil(RUN));
        let wanted = Some((wanted, how));
        let mut filled = 0;
        for band in bands(rows.len(), depth) {
            let own = &mut runs[filled..][..(band.len() + how.extra_rows()) * per_row];
            filled += own.len();
            if holds.0 != wanted {
                let offsets = left.row_offsets(rows.start + band.start..rows.start + band.end);
                // SAFETY: these rows are among the readable ones.
                unsafe { narrow_band(left, &offsets, depth, how, own) };
            }
        }
        holds.0 = wanted;
        // SAFETY: those runs have been written, now or when the room came to hold the same rows in the same way.
        unsafe { std::slice::from_raw_parts(runs.as_ptr().cast(), filled) }
    }
}

/// # Safety
/// The rows that start at `offsets` must be readable to this `depth`.
#[inline(always)]
unsafe fn narrow_band(
    left: &Left<'_>,
    offsets: &[isize],
    depth: usize,
    how: Narrowing,
    out: &mut [MaybeUninit<LeftRun>],
) {
    let (start, step) = (left.start.cast::<u32>(), left.depth_step());
    for (first, out) in (0..depth).step_by(RUN).zip(out.chunks_exact_mut(offsets.len() + how.extra_rows())) {
        let pieces = left.depth_runs(first..depth.min(first + RUN));
        let (is_whole, mut gathered) = (pieces[0].len == RUN && step == 1, [0; RUN]);
        for (&row, out) in offsets.iter().zip(&mut *out) {
            let elements: &[u32; RUN] = if is_whole {
                // SAFETY: the run's elements are neighbours, and readable.
                unsafe { &*start.offset(row + pieces[0].offset).cast() }
            } else {
                let mut filled = 0;
                for piece in &pieces {
                    for (k, element) in gathered[filled..][..piece.len].iter_mut().enumerate() {
                        // SAFETY: this is an element of the row.
                        *element = unsafe { *start.offset(row + piece.offset + k as isize * step) };
                    }
                    filled += piece.len;
                }
                &gathered
            };
            out.write(narrow_run(elements, how));
        }
        if how.source == Source::Unsigned {
            out[offsets.len()].write(narrow_run(&[128 + 1; RUN], how));
        }
    }
}

#[inline(always)]
fn narrow_run(elements: &[u32; RUN], how: Narrowing) -> LeftRun {
    /// Adding it leaves a small number's nearest integer, ties to even, in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let (mut integers, mut scale) = ([0; RUN], 1.0);
    if how.source == Source::Floats {
        // Compared by their bits, NaN is the largest. It then makes the scale, and so the row's products, NaN too.
        let largest = f32::from_bits(elements.iter().fold(0, |largest, bits| largest.max(bits & 0x7fff_ffff)));
        scale = largest / 127.0;
        let inverse = if scale >= f32::MIN_POSITIVE { 127.0 / largest } else { 0.0 };
        for (integer, &bits) in integers.iter_mut().zip(elements) {
            *integer = (f32::from_bits(bits) * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        }
    } else {
        let middle = if how.source == Source::Unsigned { 128 } else { 0 };
        for (integer, &bits) in integers.iter_mut().zip(elements) {
            *integer = (bits as i32).wrapping_sub(middle);
        }
    }
    let sum = |integers: &[i32]| integers.iter().fold(0, |sum: i32, &integer| sum.wrapping_add(integer));
    let sums =
        if how.has_two_groups { [sum(&integers[..RUN / 2]), sum(&integers[RUN / 2..])] } else { [sum(&integers), 0] };
    let mut bytes = [0; RUN];
    for (byte, integer) in bytes.iter_mut().zip(integers) {
        *byte = integer as u8;
    }
    LeftRun {
        // SAFETY: both are plain integers of one size in all.
        steps: unsafe { std::mem::transmute::<[u8; RUN], [u32; STEPS]>(bytes) },
        scale,
        starts: [sums[0].wrapping_mul(-how.zero), sums[1].wrapping_mul(-how.zero)],
        totals: [sums[0] as f32 * scale, sums[1] as f32 * scale],
    }
}
