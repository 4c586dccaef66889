//! NEON, with and without its dot products.

use std::arch::aarch64::*;
use std::arch::asm;

use super::vector::{Dot, Vector, dot_instruction};
use crate::base::STEPS;
use crate::runtime::cpu::gemm::simd::operations;

impl Vector for uint32x4_t {
    const LANES: usize = 4;

    operations! {
        fn splat(bits: u32) -> Self { vdupq_n_u32(bits) }
        fn load(at: *const u32) -> Self { vld1q_u32(at) }
        fn store(at: *mut u32, value: Self) { vst1q_u32(at, value) }
        fn and(a: Self, b: Self) -> Self { vandq_u32(a, b) }
        fn or(a: Self, b: Self) -> Self { vorrq_u32(a, b) }
        fn xor(a: Self, b: Self) -> Self { veorq_u32(a, b) }
        fn add(a: Self, b: Self) -> Self { vaddq_u32(a, b) }
        fn max(a: Self, b: Self) -> Self { vmaxq_u32(a, b) }
        fn total(a: Self) -> i32 { vaddvq_u32(a) as i32 }
        fn largest(a: Self) -> u32 { vmaxvq_u32(a) }
        fn store_bytes(at: *mut u8, value: Self) {
            let bytes = vqtbl1_u8(vreinterpretq_u8_u32(value), vcreate_u8(0x0c08_0400));
            at.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_u8(bytes)))
        }
        fn shift_left(a: Self, by: usize) -> Self { vshlq_u32(a, vdupq_n_s32(by as i32)) }
        fn shift_right(a: Self, by: usize) -> Self { vshlq_u32(a, vdupq_n_s32(-(by as i32))) }
        fn to_floats(integers: Self) -> Self { vreinterpretq_u32_f32(vcvtq_f32_s32(vreinterpretq_s32_u32(integers))) }
        fn widen_halves(halves: Self) -> Self {
            let wide;
            asm!("fcvtl {:v}.4s, {:v}.4h", out(vreg) wide, in(vreg) vmovn_u32(halves), options(pure, nomem, nostack));
            wide
        }
        fn add_floats(a: Self, b: Self) -> Self {
            vreinterpretq_u32_f32(vaddq_f32(vreinterpretq_f32_u32(a), vreinterpretq_f32_u32(b)))
        }
        fn mul(a: Self, b: Self) -> Self {
            vreinterpretq_u32_f32(vmulq_f32(vreinterpretq_f32_u32(a), vreinterpretq_f32_u32(b)))
        }
        fn mul_add(a: Self, b: Self, c: Self) -> Self {
            vreinterpretq_u32_f32(vfmaq_f32(vreinterpretq_f32_u32(c), vreinterpretq_f32_u32(a), vreinterpretq_f32_u32(b)))
        }
    }
}

/// It multiplies bytes into 16 bits, and adds neighbours into 32.
pub(super) struct Neon;

impl Dot for Neon {
    type Vector = uint32x4_t;
    const SIGNED: bool = true;

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
    unsafe fn add_products<const ROWS: usize, const WIDTH: usize>(
        sums: &mut [[uint32x4_t; WIDTH]; ROWS],
        codes: &[[uint32x4_t; STEPS]; WIDTH],
        left: [&[u32; STEPS]; ROWS],
        [first, steps]: [usize; 2],
        _: usize,
    ) {
        for row in 0..ROWS {
            for column in 0..WIDTH {
                // SAFETY: every aarch64 has these instructions, which touch no memory.
                unsafe {
                    // Each of these has two sums for each of two lanes.
                    let (mut low, mut high) = (vdupq_n_s32(0), vdupq_n_s32(0));
                    for step in first..first + steps {
                        let [a, b] = [codes[column][step], vdupq_n_u32(left[row][step])];
                        let (a, b) = (vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b));
                        low = vpadalq_s16(low, vmull_s8(vget_low_s8(a), vget_low_s8(b)));
                        high = vpadalq_s16(high, vmull_high_s8(a, b));
                    }
                    sums[row][column] = vaddq_u32(sums[row][column], vreinterpretq_u32_s32(vpaddq_s32(low, high)));
                }
            }
        }
    }
}

pub(super) struct NeonDot;
dot_instruction!(NeonDot, uint32x4_t, signed: true, sdot);

/// The intrinsic for it is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction is the one that this function's feature gives, and it changes only `sums`.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}
