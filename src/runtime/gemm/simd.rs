//! The few vector operations that the product needs of an instruction set.

use std::ops::Range;

use super::left::{Copied, LeftPart};
use super::tile::{self, Format, Lookahead, Panels, Tiles};
use super::{PANEL, Right, Rounding};

/// An instruction set. Every function needs a machine that has it, and pointers that are valid for the
/// elements it touches.
pub(super) trait Simd {
    /// One row of a panel, in as many registers as that takes.
    type Line: Copy;
    /// The most rows that fit in the registers, in a tile of one panel, of two, and so on.
    const HEIGHTS: &[usize];
    /// The panels of the tile that is fastest for many rows.
    const PANELS: usize;
    /// The side of the square that `transpose` moves.
    const SQUARE: usize;
    /// Whether it has `load_f16`.
    const WIDENS_F16: bool;

    unsafe fn splat(value: f32) -> Self::Line;
    unsafe fn load(at: *const f32) -> Self::Line;
    unsafe fn load_first(at: *const f32, lanes: usize) -> Self::Line;
    unsafe fn load_f16(_at: *const u16) -> Self::Line {
        unreachable!("this set does not widen f16")
    }
    /// The first or the `second` bf16 of each pair.
    unsafe fn widen_bf16(pairs: Self::Line, second: bool) -> Self::Line;
    unsafe fn store(at: *mut f32, value: Self::Line);
    unsafe fn store_first(at: *mut f32, lanes: usize, value: Self::Line);
    unsafe fn add(a: Self::Line, b: Self::Line) -> Self::Line;
    unsafe fn mul_add(a: Self::Line, b: Self::Line, c: Self::Line) -> Self::Line;
    /// `c`, plus the products of both bf16 in each lane of `a` and `b`. It may need more than the set's features.
    unsafe fn dot_pairs(_a: Self::Line, _b: Self::Line, _c: Self::Line) -> Self::Line {
        unreachable!("this set does not multiply pairs")
    }
    unsafe fn prefetch(at: *const u8);
    /// Writes the square's contiguous runs, `stride` apart, as columns of a panel.
    unsafe fn transpose(source: *const f32, stride: isize, out: *mut f32);

    unsafe fn multiply(tiles: &Tiles<'_>, lookahead: &mut Lookahead);
    unsafe fn copy_left(block: LeftPart<'_>, rounding: Rounding, out: *mut f32) -> Copied;
    unsafe fn copy_right(
        right: Right,
        rounding: Rounding,
        depth: Range<usize>,
        columns: Range<usize>,
        out: (*mut f32, usize),
    ) -> Panels;
}

/// Compiles the generic loops with the set's features enabled: a tile for each format, width and height.
macro_rules! entry_points {
    ($set:ident, $(#[$features:meta])? formats: $($(#[$own_features:meta])? $format:ident)*, heights: $heights:tt) => {
        const HEIGHTS: &[usize] = entry_points!(@tallest $heights);

        unsafe fn multiply(tiles: &Tiles<'_>, lookahead: &mut Lookahead) {
            type Shaped = unsafe fn(&Tiles<'_>, &mut Lookahead);
            let by_shape: &[&[Shaped]] = match tiles.right.format {
                $(Format::$format => {
                    $(#[$own_features])?
                    #[inline(never)]
                    unsafe fn shaped<const ROWS: usize, const PANELS: usize>(tiles: &Tiles<'_>, lookahead: &mut Lookahead) {
                        // SAFETY: the trait's contract.
                        unsafe { tile::multiply::<$set, ROWS, PANELS, { Format::$format as usize }>(tiles, lookahead) }
                    }
                    entry_points!(@table $heights)
                })*
                #[allow(unreachable_patterns)]
                _ => unreachable!("a set is given only its own formats"),
            };
            // SAFETY: the trait's contract, and this is the function for the tile's shape.
            unsafe { by_shape[tiles.columns.div_ceil(PANEL) - 1][tiles.height - 1](tiles, lookahead) }
        }

        $(#[$features])?
        unsafe fn copy_left(block: LeftPart<'_>, rounding: Rounding, out: *mut f32) -> Copied {
            // SAFETY: the trait's contract.
            unsafe { block.copy::<$set>(rounding, out) }
        }

        $(#[$features])?
        unsafe fn copy_right(right: Right, rounding: Rounding, depth: Range<usize>, columns: Range<usize>, out: (*mut f32, usize)) -> Panels {
            // SAFETY: the trait's contract.
            unsafe { right.copy::<$set>(rounding, depth, columns, out) }
        }
    };
    (@tallest { $($panels:literal: [$($rows:literal)*]),* }) => { &[$([$($rows),*].len()),*] };
    (@table { $($panels:literal: [$($rows:literal)*]),* }) => { &[$(&[$(shaped::<$rows, $panels>),*]),*] };
}

/// Defines the small functions of a set, whose bodies all rest on the trait's contract.
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the trait's contract.
            unsafe { $body }
        }
    )*};
}

/// The operations of a set whose lines are arrays, which the compiler turns into SSE or NEON.
macro_rules! array_operations {
    () => {
        type Line = [f32; PANEL];
        const SQUARE: usize = 1;

        operations! {
            fn splat(value: f32) -> Self::Line { [value; PANEL] }
            fn load(at: *const f32) -> Self::Line { at.cast::<Self::Line>().read() }
            fn load_first(at: *const f32, lanes: usize) -> Self::Line {
                let mut line = [0.0; PANEL];
                at.copy_to_nonoverlapping(line.as_mut_ptr(), lanes);
                line
            }
            fn widen_bf16(pairs: Self::Line, second: bool) -> Self::Line {
                let half = |bits: u32| if second { bits & 0xffff_0000 } else { bits << 16 };
                std::array::from_fn(|lane| f32::from_bits(half(pairs[lane].to_bits())))
            }
            fn store(at: *mut f32, value: Self::Line) { at.cast::<Self::Line>().write(value) }
            fn store_first(at: *mut f32, lanes: usize, value: Self::Line) { at.copy_from_nonoverlapping(value.as_ptr(), lanes) }
            fn add(a: Self::Line, b: Self::Line) -> Self::Line { std::array::from_fn(|lane| a[lane] + b[lane]) }
            fn mul_add(a: Self::Line, b: Self::Line, c: Self::Line) -> Self::Line {
                let fused = cfg!(target_arch = "aarch64");
                std::array::from_fn(|lane| if fused { a[lane].mul_add(b[lane], c[lane]) } else { a[lane] * b[lane] + c[lane] })
            }
            fn prefetch(_at: *const u8) {}
            fn transpose(source: *const f32, _stride: isize, out: *mut f32) { *out = *source }
        }
    };
}

#[cfg(test)]
pub(super) use array_operations;
#[cfg(any(test, target_arch = "x86_64"))]
pub(super) use {entry_points, operations};

pub(super) struct Portable;

impl Simd for Portable {
    const PANELS: usize = 1;
    const WIDENS_F16: bool = false;

    array_operations!();

    #[cfg(target_arch = "aarch64")]
    entry_points!(Portable, formats: F32 Bf16Pairs, heights: { 1: [1 2 3 4 5 6], 2: [1 2], 3: [1] });
    #[cfg(not(target_arch = "aarch64"))]
    entry_points!(Portable, formats: F32 Bf16Pairs, heights: { 1: [1 2], 2: [1] });
}
