//! The few vector operations that the product needs of an instruction set.

use std::ops::Range;

use crate::base::PANEL;

/// The lines that [`Simd::load_turned`] gives.
pub(super) const TURNED: usize = 4;

/// An instruction set. Every function needs a machine that has it, and pointers that are valid for the elements that it
/// touches.
pub(super) trait Simd {
    /// One row of a panel, in as many registers as that takes.
    type Line: Copy;
    /// Whether a load or a store of some lanes is as fast as one of all. Then no loop needs a copy for whole lines.
    const HAS_FREE_MASKS: bool = false;
    /// Whether its registers hold 32 lines.
    const HAS_MANY_REGISTERS: bool = false;
    /// Whether only CPUs from before 2013 are left with it. A loop then gets no second copy for a common case.
    const IS_FALLBACK: bool = false;

    unsafe fn splat(value: f32) -> Self::Line;
    unsafe fn load(at: *const f32) -> Self::Line;
    /// Loads only so many `lanes`. The others are zero.
    unsafe fn load_first(at: *const f32, lanes: usize) -> Self::Line;
    #[inline(always)]
    unsafe fn load_lanes(at: *const f32, lanes: usize) -> Self::Line {
        // SAFETY: either reads only so many elements.
        unsafe { if !Self::HAS_FREE_MASKS && lanes == PANEL { Self::load(at) } else { Self::load_first(at, lanes) } }
    }
    unsafe fn load_f16(_at: *const u16) -> Self::Line {
        unreachable!("this set does not widen f16")
    }
    /// The first or the `second` bf16 of each pair.
    unsafe fn widen_bf16(pairs: Self::Line, second: bool) -> Self::Line;
    unsafe fn store(at: *mut f32, value: Self::Line);
    unsafe fn store_first(at: *mut f32, lanes: usize, value: Self::Line);
    #[inline(always)]
    unsafe fn store_lanes(at: *mut f32, lanes: usize, value: Self::Line) {
        // SAFETY: either writes only so many elements.
        unsafe {
            if !Self::HAS_FREE_MASKS && lanes == PANEL {
                Self::store(at, value)
            } else {
                Self::store_first(at, lanes, value)
            }
        }
    }
    unsafe fn add(a: Self::Line, b: Self::Line) -> Self::Line;
    unsafe fn mul_add(a: Self::Line, b: Self::Line, c: Self::Line) -> Self::Line;
    /// `c`, plus the products of both bf16 in each lane of `a` and `b`. It may need more than the set's features.
    unsafe fn dot_pairs(_a: Self::Line, _b: Self::Line, _c: Self::Line) -> Self::Line {
        unreachable!("this set does not multiply pairs")
    }
    /// Reads [`TURNED`] neighbours from each of `PANEL` runs that start `stride` apart. Each run becomes a lane.
    unsafe fn load_turned(at: *const f32, stride: isize) -> [Self::Line; TURNED];
}

/// Defines the small functions of a set.
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: `Simd` demands that the machine has the set, and that the elements touched are valid.
            unsafe { $body }
        }
    )*};
}
pub(super) use operations;

/// Hides a value within a loop. LLVM would otherwise copy the whole loop for each outcome of each test of it, in every shape
/// and for every instruction set, to save a branch that is always predicted.
#[inline(always)]
pub(super) fn unspecialized<T>(value: T) -> T {
    std::hint::black_box(value)
}

/// Keeps LLVM from unrolling or vectorizing a loop whose count it does not know. One that already works in whole lines, or
/// that runs a few times, gains nothing from the copies.
#[inline(always)]
pub(super) fn keep_rolled() {
    std::hint::black_box(());
}

/// A range whose loop is not written out, though its bounds are known.
#[inline(always)]
pub(super) fn rolled(range: Range<usize>) -> impl Iterator<Item = usize> {
    (range.start..unspecialized(range.end)).inspect(move |&counter| {
        keep_rolled();
        // SAFETY: hiding the end has not changed it.
        unsafe { std::hint::assert_unchecked(counter < range.end) }
    })
}

/// A loop up to a constant, written out. LLVM would not unroll so long a body, and could then keep no sum in a register.
macro_rules! unrolled {
    ($counter:ident in ..$end:expr => $body:block) => {
        const { assert!($end <= 21) };
        unrolled!(@each $counter, $end, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20)
    };
    (@each $counter:ident, $end:expr, $body:block, $($number:literal)*) => {$(
        if const { $number < $end } {
            let $counter: usize = $number;
            $body
        }
    )*};
}
pub(super) use unrolled;
