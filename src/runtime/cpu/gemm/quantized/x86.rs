//! SSE, AVX2 and AVX-512, with and without VNNI.

use std::arch::x86_64::*;

use super::vector::{Dot, Vector, dot_instruction};
use crate::base::STEPS;
use crate::runtime::cpu::gemm::simd::operations;

/// Where the low bytes of four lanes are.
const LOW_BYTES: u32 = 0x0c08_0400;

/// Implements [`Vector`] from the names of its intrinsics.
macro_rules! vector {
    (
        $vector:ty: $lanes:literal,
        integers: $splat:ident $load:ident $store:ident $and:ident $or:ident $xor:ident $add:ident $max:ident
            $left:ident $right:ident,
        floats: $as_floats:ident $as_bits:ident $convert:ident $add_floats:ident $mul:ident,
        $($own:tt)*
    ) => {
        impl Vector for $vector {
            const LANES: usize = $lanes;

            operations! {
                fn splat(bits: u32) -> Self { $splat(bits as i32) }
                fn load(at: *const u32) -> Self { $load(at.cast()) }
                fn store(at: *mut u32, value: Self) { $store(at.cast(), value) }
                fn and(a: Self, b: Self) -> Self { $and(a, b) }
                fn or(a: Self, b: Self) -> Self { $or(a, b) }
                fn xor(a: Self, b: Self) -> Self { $xor(a, b) }
                fn add(a: Self, b: Self) -> Self { $add(a, b) }
                fn max(a: Self, b: Self) -> Self { $max(a, b) }
                fn shift_left(a: Self, by: usize) -> Self { $left(a, _mm_cvtsi32_si128(by as i32)) }
                fn shift_right(a: Self, by: usize) -> Self { $right(a, _mm_cvtsi32_si128(by as i32)) }
                fn to_floats(integers: Self) -> Self { $as_bits($convert(integers)) }
                fn add_floats(a: Self, b: Self) -> Self { $as_bits($add_floats($as_floats(a), $as_floats(b))) }
                fn mul(a: Self, b: Self) -> Self { $as_bits($mul($as_floats(a), $as_floats(b))) }
                $($own)*
            }
        }
    };
}

vector! {
    __m128i: 4,
    integers: _mm_set1_epi32 _mm_loadu_si128 _mm_storeu_si128 _mm_and_si128 _mm_or_si128 _mm_xor_si128 _mm_add_epi32
        _mm_max_epi32 _mm_sll_epi32 _mm_srl_epi32,
    floats: _mm_castsi128_ps _mm_castps_si128 _mm_cvtepi32_ps _mm_add_ps _mm_mul_ps,
    fn total(a: Self) -> i32 {
        let pairs = Self::add(a, _mm_srli_si128::<8>(a));
        _mm_cvtsi128_si32(Self::add(pairs, _mm_srli_si128::<4>(pairs)))
    }
    fn largest(a: Self) -> u32 {
        let pairs = Self::max(a, _mm_srli_si128::<8>(a));
        _mm_cvtsi128_si32(Self::max(pairs, _mm_srli_si128::<4>(pairs))) as u32
    }
    fn store_bytes(at: *mut u8, value: Self) { _mm_storeu_si32(at, _mm_shuffle_epi8(value, Self::splat(LOW_BYTES))) }
    fn mul_add(a: Self, b: Self, c: Self) -> Self { Self::add_floats(Self::mul(a, b), c) }
    fn widen_halves(halves: Self) -> Self {
        let magnitude = Self::and(halves, Self::splat(0x7fff));
        let normal = Self::add(_mm_slli_epi32::<13>(magnitude), Self::splat((127 - 15) << 23));
        let subnormal = Self::mul(Self::to_floats(magnitude), Self::splat((127 - 24) << 23));
        let finite = _mm_blendv_epi8(subnormal, normal, _mm_cmpgt_epi32(magnitude, Self::splat(0x3ff)));
        let full_exponent = Self::and(_mm_cmpgt_epi32(magnitude, Self::splat(0x7bff)), Self::splat(0xff << 23));
        Self::or(Self::or(finite, full_exponent), _mm_slli_epi32::<16>(Self::xor(halves, magnitude)))
    }
}

vector! {
    __m256i: 8,
    integers: _mm256_set1_epi32 _mm256_loadu_si256 _mm256_storeu_si256 _mm256_and_si256 _mm256_or_si256 _mm256_xor_si256
        _mm256_add_epi32 _mm256_max_epi32 _mm256_sll_epi32 _mm256_srl_epi32,
    floats: _mm256_castsi256_ps _mm256_castps_si256 _mm256_cvtepi32_ps _mm256_add_ps _mm256_mul_ps,
    fn total(a: Self) -> i32 { Vector::total(_mm_add_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a))) }
    fn largest(a: Self) -> u32 {
        Vector::largest(_mm_max_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a)))
    }
    fn store_bytes(at: *mut u8, value: Self) {
        let halves = _mm256_shuffle_epi8(value, Self::splat(LOW_BYTES));
        _mm_storeu_si64(at, _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves)))
    }
    fn mul_add(a: Self, b: Self, c: Self) -> Self {
        _mm256_castps_si256(_mm256_fmadd_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b), _mm256_castsi256_ps(c)))
    }
    fn widen_halves(halves: Self) -> Self {
        let packed = _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
        _mm256_castps_si256(_mm256_cvtph_ps(packed))
    }
}

vector! {
    __m512i: 16,
    integers: _mm512_set1_epi32 _mm512_loadu_si512 _mm512_storeu_si512 _mm512_and_si512 _mm512_or_si512 _mm512_xor_si512
        _mm512_add_epi32 _mm512_max_epi32 _mm512_sll_epi32 _mm512_srl_epi32,
    floats: _mm512_castsi512_ps _mm512_castps_si512 _mm512_cvtepi32_ps _mm512_add_ps _mm512_mul_ps,
    fn total(a: Self) -> i32 { _mm512_reduce_add_epi32(a) }
    fn largest(a: Self) -> u32 { _mm512_reduce_max_epi32(a) as u32 }
    fn store_bytes(at: *mut u8, value: Self) { _mm_storeu_si128(at.cast(), _mm512_cvtepi32_epi8(value)) }
    fn mul_add(a: Self, b: Self, c: Self) -> Self {
        _mm512_castps_si512(_mm512_fmadd_ps(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b), _mm512_castsi512_ps(c)))
    }
    fn widen_halves(halves: Self) -> Self { _mm512_castps_si512(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(halves))) }
}

/// Implements [`Dot`] with `pmaddubsw`, which adds pairs of products in 16 bits and would saturate. A pair of codes of `b`
/// bits gives less than `2^(b + 8)`, so `2^(7 - b)` steps fit. Codes of 8 bits are taken as two of 4.
macro_rules! dot_by_pairs {
    ($name:ident, $vector:ty, $multiply_bytes:ident $add_shorts:ident $multiply_shorts:ident) => {
        impl Dot for $name {
            type Vector = $vector;

            #[inline(always)]
            #[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
            unsafe fn add_products<const ROWS: usize, const WIDTH: usize>(
                sums: &mut [[$vector; WIDTH]; ROWS],
                codes: &[[$vector; STEPS]; WIDTH],
                left: [&[u32; STEPS]; ROWS],
                [first, steps]: [usize; 2],
                bits: usize,
            ) {
                type V = $vector;
                let (parts, at_once) = if bits == 8 { (2, steps) } else { (1, steps.min(1 << (7 - bits))) };
                // SAFETY: the machine has these instructions, which touch no memory.
                unsafe {
                    for row in 0..ROWS {
                        for column in 0..WIDTH {
                            for round in 0..steps / at_once {
                                let mut shorts = [V::splat(0); 2];
                                for step in first + round * at_once..first + (round + 1) * at_once {
                                    for part in 0..parts {
                                        let mut own = codes[column][step];
                                        if parts == 2 {
                                            own = V::and(V::shift_right(own, 4 * part), V::splat(0x0f0f_0f0f));
                                        }
                                        let pairs = $multiply_bytes(own, V::splat(left[row][step]));
                                        shorts[part] = $add_shorts(shorts[part], pairs);
                                    }
                                }
                                for part in 0..parts {
                                    let whole = $multiply_shorts(shorts[part], V::splat(0x0001_0001 << (4 * part)));
                                    sums[row][column] = V::add(sums[row][column], whole);
                                }
                            }
                        }
                    }
                }
            }
        }
    };
}

pub(super) struct Sse;
dot_by_pairs!(Sse, __m128i, _mm_maddubs_epi16 _mm_add_epi16 _mm_madd_epi16);

pub(super) struct Avx2;
dot_by_pairs!(Avx2, __m256i, _mm256_maddubs_epi16 _mm256_add_epi16 _mm256_madd_epi16);

pub(super) struct AvxVnni;
dot_instruction!(AvxVnni, __m256i, signed: false, _mm256_dpbusd_avx_epi32);

pub(super) struct Avx512Vnni;
dot_instruction!(Avx512Vnni, __m512i, signed: false, _mm512_dpbusd_epi32);
