//! AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::kernel::impl_kernel;
use super::others::vectors;
use super::portable::I64x2;
use super::simd::{Simd, TURNED, operations};

const HIGH_HALF: i32 = -1 << 16;

vectors! {
    F64x4(__m256d) of f64 { |x| _mm256_set1_pd(x), |a, b, c| _mm256_add_pd(a, b), _mm256_fmadd_pd(a, b, c) }
    F64x8(__m512d) of f64 { |x| _mm512_set1_pd(x), |a, b, c| _mm512_add_pd(a, b), _mm512_fmadd_pd(a, b, c) }
    I32x8(__m256i) of i32 {
        |x| _mm256_set1_epi32(x), |a, b, c| _mm256_add_epi32(a, b), _mm256_add_epi32(_mm256_mullo_epi32(a, b), c)
    }
    I32x16(__m512i) of i32 {
        |x| _mm512_set1_epi32(x), |a, b, c| _mm512_add_epi32(a, b), _mm512_add_epi32(_mm512_mullo_epi32(a, b), c)
    }
    I64x8(__m512i) of i64 {
        |x| _mm512_set1_epi64(x), |a, b, c| _mm512_add_epi64(a, b), _mm512_add_epi64(_mm512_mullo_epi64(a, b), c)
    }
}

pub(super) struct Avx2;

impl Avx2 {
    operations! {
        fn first_lanes(lanes: usize) -> [__m256i; 2] {
            let (lanes, numbers) = (lanes as i32, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            [_mm256_cmpgt_epi32(_mm256_set1_epi32(lanes), numbers), _mm256_cmpgt_epi32(_mm256_set1_epi32(lanes - 8), numbers)]
        }
        // Runs `r` and `r + 4` share a vector, which leaves a 4 by 4 transpose in each half.
        fn turn_eight(at: *const f32, stride: isize) -> [__m256; TURNED] {
            let mut runs = [_mm256_setzero_ps(); TURNED];
            for (r, pair) in (0..).zip(&mut runs) {
                *pair = _mm256_loadu2_m128(at.offset((r + 4) * stride), at.offset(r * stride));
            }
            let (low01, high01) = (_mm256_unpacklo_ps(runs[0], runs[1]), _mm256_unpackhi_ps(runs[0], runs[1]));
            let (low23, high23) = (_mm256_unpacklo_ps(runs[2], runs[3]), _mm256_unpackhi_ps(runs[2], runs[3]));
            [
                _mm256_shuffle_ps::<0x44>(low01, low23),
                _mm256_shuffle_ps::<0xee>(low01, low23),
                _mm256_shuffle_ps::<0x44>(high01, high23),
                _mm256_shuffle_ps::<0xee>(high01, high23),
            ]
        }
        fn widen(pairs: __m256, second: bool) -> __m256 {
            let bits = _mm256_castps_si256(pairs);
            _mm256_castsi256_ps(if second { _mm256_and_si256(bits, _mm256_set1_epi32(HIGH_HALF)) } else { _mm256_slli_epi32::<16>(bits) })
        }
    }
}

impl Simd for Avx2 {
    type Line = [__m256; 2];

    operations! {
        fn splat(value: f32) -> Self::Line { [_mm256_set1_ps(value); 2] }
        fn load(at: *const f32) -> Self::Line { [_mm256_loadu_ps(at), _mm256_loadu_ps(at.add(8))] }
        fn load_first(at: *const f32, lanes: usize) -> Self::Line {
            let [low, high] = Self::first_lanes(lanes);
            [_mm256_maskload_ps(at, low), _mm256_maskload_ps(at.wrapping_add(8), high)]
        }
        fn load_f16(at: *const u16) -> Self::Line {
            [_mm256_cvtph_ps(_mm_loadu_si128(at.cast())), _mm256_cvtph_ps(_mm_loadu_si128(at.add(8).cast()))]
        }
        fn widen_bf16(pairs: Self::Line, second: bool) -> Self::Line { [Self::widen(pairs[0], second), Self::widen(pairs[1], second)] }
        fn store(at: *mut f32, value: Self::Line) {
            _mm256_storeu_ps(at, value[0]);
            _mm256_storeu_ps(at.add(8), value[1]);
        }
        fn store_first(at: *mut f32, lanes: usize, value: Self::Line) {
            // A masked store is slow on AMD.
            let [low, high] = Self::first_lanes(lanes);
            if lanes < 8 { _mm256_maskstore_ps(at, low, value[0]) } else { _mm256_storeu_ps(at, value[0]) }
            if lanes > 8 { _mm256_maskstore_ps(at.add(8), high, value[1]) }
        }
        fn add(a: Self::Line, b: Self::Line) -> Self::Line { [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])] }
        fn mul_add(a: Self::Line, b: Self::Line, c: Self::Line) -> Self::Line {
            [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])]
        }
        fn load_turned(at: *const f32, stride: isize) -> [Self::Line; TURNED] {
            let (low, high) = (Self::turn_eight(at, stride), Self::turn_eight(at.offset(8 * stride), stride));
            [[low[0], high[0]], [low[1], high[1]], [low[2], high[2]], [low[3], high[3]]]
        }
    }
}

impl_kernel!(
    Avx2,
    #[target_feature(enable = "avx2,fma")]
    nr_panels: 1,
    others: 6 x 2 of [F64x4, I32x8, I64x2],
    formats:
        #[target_feature(enable = "avx2,fma")] F32
        #[target_feature(enable = "avx2,fma,f16c")] F16
        #[target_feature(enable = "avx2,fma")] Bf16Pairs,
    tiles: { 1: [1 2 3 4 5 6], 2: [1 2 3], 3: [1] }
);

pub(super) struct Avx512;

impl Simd for Avx512 {
    type Line = __m512;
    const HAS_FREE_MASKS: bool = true;
    const HAS_MANY_REGISTERS: bool = true;

    operations! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(at: *const f32) -> __m512 { _mm512_loadu_ps(at) }
        fn load_first(at: *const f32, lanes: usize) -> __m512 { _mm512_maskz_loadu_ps(u16::MAX >> (16 - lanes), at) }
        fn load_f16(at: *const u16) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(at.cast())) }
        fn widen_bf16(pairs: __m512, second: bool) -> __m512 {
            let bits = _mm512_castps_si512(pairs);
            _mm512_castsi512_ps(if second { _mm512_and_si512(bits, _mm512_set1_epi32(HIGH_HALF)) } else { _mm512_slli_epi32::<16>(bits) })
        }
        fn store(at: *mut f32, value: __m512) { _mm512_storeu_ps(at, value) }
        fn store_first(at: *mut f32, lanes: usize, value: __m512) { _mm512_mask_storeu_ps(at, u16::MAX >> (16 - lanes), value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn dot_pairs(a: __m512, b: __m512, c: __m512) -> __m512 {
            _mm512_dpbf16_ps(c, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
        }
        // Runs that are 4 apart share a vector, which leaves a 4 by 4 transpose in each quarter.
        fn load_turned(at: *const f32, stride: isize) -> [__m512; TURNED] {
            let mut runs = [_mm512_setzero_ps(); TURNED];
            for (r, four) in (0..).zip(&mut runs) {
                *four = _mm512_castps128_ps512(_mm_loadu_ps(at.offset(r * stride)));
                *four = _mm512_insertf32x4::<1>(*four, _mm_loadu_ps(at.offset((r + 4) * stride)));
                *four = _mm512_insertf32x4::<2>(*four, _mm_loadu_ps(at.offset((r + 8) * stride)));
                *four = _mm512_insertf32x4::<3>(*four, _mm_loadu_ps(at.offset((r + 12) * stride)));
            }
            let (low01, high01) = (_mm512_unpacklo_ps(runs[0], runs[1]), _mm512_unpackhi_ps(runs[0], runs[1]));
            let (low23, high23) = (_mm512_unpacklo_ps(runs[2], runs[3]), _mm512_unpackhi_ps(runs[2], runs[3]));
            [
                _mm512_shuffle_ps::<0x44>(low01, low23),
                _mm512_shuffle_ps::<0xee>(low01, low23),
                _mm512_shuffle_ps::<0x44>(high01, high23),
                _mm512_shuffle_ps::<0xee>(high01, high23),
            ]
        }
    }
}

impl_kernel!(
    Avx512,
    #[target_feature(enable = "avx512f,avx512dq")]
    nr_panels: 3,
    others: 8 x 3 of [F64x8, I32x16, I64x8],
    formats:
        #[target_feature(enable = "avx512f")] F32
        #[target_feature(enable = "avx512f")] F16
        #[target_feature(enable = "avx512f")] Bf16Pairs
        #[target_feature(enable = "avx512f,avx512bf16")] DotPairs,
    tiles: { 1: [1 2 3 4 5 6 7 8], 2: [1 2 3 4 5 6 7 8], 3: [1 2 3 4 5 6 7 8], 4: [1 2 3 4 5 6], 5: [1], 6: [1] }
);
