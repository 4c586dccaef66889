//! The left-hand matrix as bytes, by runs of 32, with what each run's products need besides.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::vector::Vector;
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
    /// The machine must have `V`. The rows must be readable to this `depth`, and be the wanted ones.
    #[inline(always)]
    pub(super) unsafe fn fill<V: Vector>(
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
                unsafe { narrow_band::<V>(left, &offsets, depth, how, own) };
            }
        }
        holds.0 = wanted;
        // SAFETY: those runs have been written, now or when the room came to hold the same rows in the same way.
        unsafe { std::slice::from_raw_parts(runs.as_ptr().cast(), filled) }
    }
}

/// # Safety
/// The machine must have `V`, and the rows that start at `offsets` must be readable to this `depth`.
#[inline(always)]
unsafe fn narrow_band<V: Vector>(
    left: &Left<'_>,
    offsets: &[isize],
    depth: usize,
    how: Narrowing,
    out: &mut [MaybeUninit<LeftRun>],
) {
    let (start, step) = (left.start.cast::<u32>(), left.depth_step());
    for (first, out) in (0..depth).step_by(RUN).zip(out.chunks_exact_mut(offsets.len() + how.extra_rows())) {
        let pieces = left.depth_runs(first..depth.min(first + RUN));
        let (whole, mut gathered) = ((pieces[0].len == RUN && step == 1).then_some(pieces[0].offset), [0; RUN]);
        for (&row, out) in offsets.iter().zip(&mut *out) {
            let elements: &[u32; RUN] = if let Some(offset) = whole {
                // SAFETY: the run's elements are neighbours, and readable.
                unsafe { &*start.offset(row + offset).cast() }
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
            // SAFETY: the machine has `V`.
            unsafe { narrow_run::<V>(elements, how, out) };
        }
        if how.source == Source::Unsigned {
            // SAFETY: the machine has `V`.
            unsafe { narrow_run::<V>(&[128 + 1; RUN], how, &mut out[offsets.len()]) };
        }
    }
}

/// # Safety
/// The machine must have `V`.
#[inline(always)]
unsafe fn narrow_run<V: Vector>(elements: &[u32; RUN], how: Narrowing, out: &mut MaybeUninit<LeftRun>) {
    /// Adding it leaves a small number's nearest integer, ties to even, in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let (vectors, out) = (RUN / V::LANES, out.as_mut_ptr());
    // SAFETY: the machine has `V`. Each vector is inside the run, and each field is written.
    unsafe {
        let (mut scale, mut inverse) = (1.0, 1.0);
        if how.source == Source::Floats {
            // Compared by their bits, NaN is the largest. It then makes the scale, and so the row's products, NaN too.
            let mut magnitudes = V::splat(0);
            for number in 0..vectors {
                let own = V::load(elements.as_ptr().add(number * V::LANES));
                magnitudes = V::max(magnitudes, V::and(own, V::splat(0x7fff_ffff)));
            }
            let largest = f32::from_bits(V::largest(magnitudes));
            scale = largest / 127.0;
            inverse = if scale >= f32::MIN_POSITIVE { 127.0 / largest } else { 0.0 };
        }
        let mut halves = [V::splat(0); 2];
        for number in 0..vectors {
            let own = V::load(elements.as_ptr().add(number * V::LANES));
            let integers = match how.source {
                Source::Floats => {
                    let shifted =
                        V::add_floats(V::mul(own, V::splat(f32::to_bits(inverse))), V::splat(ROUNDER.to_bits()));
                    V::add(shifted, V::splat(ROUNDER.to_bits().wrapping_neg()))
                }
                Source::Signed => own,
                Source::Unsigned => V::add(own, V::splat(128u32.wrapping_neg())),
            };
            V::store_bytes((&raw mut (*out).steps).cast::<u8>().add(number * V::LANES), integers);
            halves[2 * number / vectors] = V::add(halves[2 * number / vectors], integers);
        }
        let sums = if how.has_two_groups {
            [V::total(halves[0]), V::total(halves[1])]
        } else {
            [V::total(V::add(halves[0], halves[1])), 0]
        };
        (*out).scale = scale;
        (*out).starts = [sums[0].wrapping_mul(-how.zero), sums[1].wrapping_mul(-how.zero)];
        (*out).totals = [sums[0] as f32 * scale, sums[1] as f32 * scale];
    }
}
