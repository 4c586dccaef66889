//! The few vector operations that the product needs, for each instruction set.

use std::ops::Range;

use super::tile::{self, Tile};
use super::{PANEL, Right, pack};

/// An instruction set. Every function needs a machine that has it, and pointers that are valid for the
/// elements it touches.
pub(super) trait Simd {
    type Vector: Copy;
    const LANES: usize;
    /// The largest tile that fits in the registers is `ROWS` by `VECTORS`.
    const ROWS: usize;
    const VECTORS: usize;
    /// The side of the square that `transpose` moves.
    const SQUARE: usize;

    unsafe fn splat(value: f32) -> Self::Vector;
    unsafe fn load(at: *const f32) -> Self::Vector;
    unsafe fn load_bf16(at: *const u16) -> Self::Vector;
    unsafe fn load_first(at: *const f32, lanes: usize) -> Self::Vector;
    unsafe fn store_first(at: *mut f32, lanes: usize, value: Self::Vector);
    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    unsafe fn prefetch(at: *const f32);
    /// Writes the square's contiguous runs, `stride` apart, as columns of a panel.
    unsafe fn transpose(source: *const f32, stride: isize, out: *mut f32);

    unsafe fn multiply(tile: &Tile<'_>);
    unsafe fn pack(right: Right, depth: Range<usize>, columns: Range<usize>, out: *mut f32);
}

/// Compiles the generic loops with the set's features enabled, once for each shape of tile.
macro_rules! entry_points {
    ($set:ident, $(#[$features:meta])? rows: $($rows:literal)*, vectors: $vectors:tt) => {
        unsafe fn multiply(tile: &Tile<'_>) {
            $(#[$features])?
            #[inline(never)]
            unsafe fn shaped<const ROWS: usize, const VECTORS: usize>(tile: &Tile<'_>) {
                // SAFETY: the trait's contract.
                unsafe {
                    match tile.is_bf16 {
                        true => tile::multiply::<$set, ROWS, VECTORS, true>(tile),
                        false => tile::multiply::<$set, ROWS, VECTORS, false>(tile),
                    }
                }
            }
            let by_shape: &[&[unsafe fn(&Tile<'_>)]] = &[$(entry_points!(@row $rows $vectors)),*];
            // SAFETY: the trait's contract, and this is the function for the tile's shape.
            unsafe { by_shape[tile.left.rows.len() - 1][tile.columns.div_ceil(Self::LANES) - 1](tile) }
        }

        $(#[$features])?
        unsafe fn pack(right: Right, depth: Range<usize>, columns: Range<usize>, out: *mut f32) {
            // SAFETY: the trait's contract.
            unsafe { pack::pack::<$set>(right, depth, columns, out) }
        }
    };
    (@row $rows:literal [$($vectors:literal)*]) => { &[$(shaped::<$rows, $vectors>),*] };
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

/// Arrays of four, which the compiler turns into SSE or NEON.
pub(super) struct Portable;

impl Simd for Portable {
    type Vector = [f32; 4];
    const LANES: usize = 4;
    const ROWS: usize = if cfg!(target_arch = "aarch64") { 6 } else { 2 };
    const VECTORS: usize = 4;
    const SQUARE: usize = 1;

    operations! {
        fn splat(value: f32) -> [f32; 4] { [value; 4] }
        fn load(at: *const f32) -> [f32; 4] { at.cast::<[f32; 4]>().read() }
        fn load_bf16(at: *const u16) -> [f32; 4] { at.cast::<[u16; 4]>().read().map(|bits| f32::from_bits(u32::from(bits) << 16)) }
        fn load_first(at: *const f32, lanes: usize) -> [f32; 4] {
            std::array::from_fn(|lane| if lane < lanes { *at.add(lane) } else { 0.0 })
        }
        fn store_first(at: *mut f32, lanes: usize, value: [f32; 4]) { at.copy_from_nonoverlapping(value.as_ptr(), lanes) }
        fn add(a: [f32; 4], b: [f32; 4]) -> [f32; 4] { std::array::from_fn(|lane| a[lane] + b[lane]) }
        fn mul_add(a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
            let fused = cfg!(target_arch = "aarch64");
            std::array::from_fn(|lane| if fused { a[lane].mul_add(b[lane], c[lane]) } else { a[lane] * b[lane] + c[lane] })
        }
        fn prefetch(_at: *const f32) {}
        fn transpose(source: *const f32, _stride: isize, out: *mut f32) { *out = *source }
    }

    entry_points!(Portable, rows: 1 2 3 4 5 6, vectors: [1 2 3 4]);
}

#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;

    pub struct Avx2;

    impl Avx2 {
        operations! {
            fn first_lanes(lanes: usize) -> __m256i {
                _mm256_cmpgt_epi32(_mm256_set1_epi32(lanes as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
            }
        }
    }

    impl Simd for Avx2 {
        type Vector = __m256;
        const LANES: usize = 8;
        const ROWS: usize = 6;
        const VECTORS: usize = 2;
        const SQUARE: usize = 8;

        operations! {
            fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
            fn load(at: *const f32) -> __m256 { _mm256_loadu_ps(at) }
            fn load_bf16(at: *const u16) -> __m256 {
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(at.cast()))))
            }
            fn load_first(at: *const f32, lanes: usize) -> __m256 { _mm256_maskload_ps(at, Self::first_lanes(lanes)) }
            fn store_first(at: *mut f32, lanes: usize, value: __m256) {
                // A masked store is slow on AMD.
                if lanes == 8 { _mm256_storeu_ps(at, value) } else { _mm256_maskstore_ps(at, Self::first_lanes(lanes), value) }
            }
            fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
            fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
            fn prefetch(at: *const f32) { _mm_prefetch::<_MM_HINT_T1>(at.cast()) }
            fn transpose(source: *const f32, stride: isize, out: *mut f32) {
                // Runs `r` and `r + 4` share a vector, which leaves a 4 by 4 transpose in each half.
                for half in [0, 4] {
                    let mut runs = [_mm256_setzero_ps(); 4];
                    for (r, pair) in (0..).zip(&mut runs) {
                        *pair = _mm256_loadu2_m128(source.offset((r + 4) * stride).add(half), source.offset(r * stride).add(half));
                    }
                    let (low01, high01) = (_mm256_unpacklo_ps(runs[0], runs[1]), _mm256_unpackhi_ps(runs[0], runs[1]));
                    let (low23, high23) = (_mm256_unpacklo_ps(runs[2], runs[3]), _mm256_unpackhi_ps(runs[2], runs[3]));
                    _mm256_storeu_ps(out.add(half * PANEL), _mm256_shuffle_ps::<0x44>(low01, low23));
                    _mm256_storeu_ps(out.add((half + 1) * PANEL), _mm256_shuffle_ps::<0xee>(low01, low23));
                    _mm256_storeu_ps(out.add((half + 2) * PANEL), _mm256_shuffle_ps::<0x44>(high01, high23));
                    _mm256_storeu_ps(out.add((half + 3) * PANEL), _mm256_shuffle_ps::<0xee>(high01, high23));
                }
            }
        }

        entry_points!(Avx2, #[target_feature(enable = "avx2,fma")] rows: 1 2 3 4 5 6, vectors: [1 2]);
    }

    pub struct Avx512;

    impl Simd for Avx512 {
        type Vector = __m512;
        const LANES: usize = 16;
        const ROWS: usize = 8;
        const VECTORS: usize = 3;
        const SQUARE: usize = Avx2::SQUARE;

        operations! {
            fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
            fn load(at: *const f32) -> __m512 { _mm512_loadu_ps(at) }
            fn load_bf16(at: *const u16) -> __m512 {
                _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(at.cast()))))
            }
            fn load_first(at: *const f32, lanes: usize) -> __m512 { _mm512_maskz_loadu_ps(u16::MAX >> (16 - lanes), at) }
            fn store_first(at: *mut f32, lanes: usize, value: __m512) { _mm512_mask_storeu_ps(at, u16::MAX >> (16 - lanes), value) }
            fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
            fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
            fn prefetch(at: *const f32) { Avx2::prefetch(at) }
            fn transpose(source: *const f32, stride: isize, out: *mut f32) { Avx2::transpose(source, stride, out) }
        }

        entry_points!(Avx512, #[target_feature(enable = "avx512f")] rows: 1 2 3 4 5 6 7 8, vectors: [1 2 3]);
    }
}
