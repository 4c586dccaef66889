//! The kernel for a CPU that has no other: plain arrays, which the compiler turns into SSE or NEON.

use super::kernel::impl_kernel;
use super::others::vectors;
use super::simd::{Simd, TURNED, operations};
use crate::base::PANEL;

/// An array of this value for each `lane`. `array::from_fn` is not always inlined, and a microkernel that calls it runs at
/// a tenth of its speed.
macro_rules! each_lane {
    ($lane:ident => $value:expr) => {{
        let mut lanes = [Default::default(); _];
        #[allow(clippy::needless_range_loop)] // the value reads other arrays at the same lane
        for $lane in 0..lanes.len() {
            lanes[$lane] = $value;
        }
        lanes
    }};
}
pub(super) use each_lane;

/// The operations of a set whose lines are arrays.
macro_rules! array_operations {
    () => {
        type Line = [f32; PANEL];

        operations! {
            fn splat(value: f32) -> Self::Line { [value; PANEL] }
            fn load(at: *const f32) -> Self::Line { at.cast::<Self::Line>().read() }
            fn load_first(at: *const f32, lanes: usize) -> Self::Line { $crate::runtime::cpu::gemm::portable::padded(std::slice::from_raw_parts(at, lanes)) }
            fn widen_bf16(pairs: Self::Line, second: bool) -> Self::Line {
                let half = |bits: u32| if second { bits & 0xffff_0000 } else { bits << 16 };
                $crate::runtime::cpu::gemm::portable::each_lane!(lane => f32::from_bits(half(pairs[lane].to_bits())))
            }
            fn store(at: *mut f32, value: Self::Line) { at.cast::<Self::Line>().write(value) }
            fn store_first(at: *mut f32, lanes: usize, value: Self::Line) { at.copy_from_nonoverlapping(value.as_ptr(), lanes) }
            fn add(a: Self::Line, b: Self::Line) -> Self::Line { $crate::runtime::cpu::gemm::portable::each_lane!(lane => a[lane] + b[lane]) }
            fn mul_add(a: Self::Line, b: Self::Line, c: Self::Line) -> Self::Line {
                let fused = cfg!(target_arch = "aarch64");
                $crate::runtime::cpu::gemm::portable::each_lane!(lane => if fused { a[lane].mul_add(b[lane], c[lane]) } else { a[lane] * b[lane] + c[lane] })
            }
            fn load_turned(at: *const f32, stride: isize) -> [Self::Line; TURNED] {
                let mut lines = [[0.0; PANEL]; TURNED];
                for lane in 0..PANEL {
                    let run = at.offset(lane as isize * stride).cast::<[f32; TURNED]>().read();
                    for (line, element) in lines.iter_mut().zip(run) {
                        line[lane] = element;
                    }
                }
                lines
            }
        }
    };
}

#[cfg(test)]
pub(super) use array_operations;

vectors! {
    F64x2([f64; 2]) of f64 {
        |x| [x; 2],
        |a, b, c| each_lane!(i => a[i] + b[i]),
        each_lane!(i => if cfg!(target_arch = "aarch64") { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] })
    }
    I32x4([i32; 4]) of i32 {
        |x| [x; 4], |a, b, c| each_lane!(i => a[i].wrapping_add(b[i])), each_lane!(i => a[i].wrapping_mul(b[i]).wrapping_add(c[i]))
    }
    I64x2([i64; 2]) of i64 {
        |x| [x; 2], |a, b, c| each_lane!(i => a[i].wrapping_add(b[i])), each_lane!(i => a[i].wrapping_mul(b[i]).wrapping_add(c[i]))
    }
}

/// The `first` elements of a line, and then zeros.
#[inline(never)]
pub(super) fn padded(first: &[f32]) -> [f32; PANEL] {
    let mut line = [0.0; PANEL];
    line[..first.len()].copy_from_slice(first);
    line
}

pub(super) struct Portable;

impl Simd for Portable {
    const IS_FALLBACK: bool = cfg!(target_arch = "x86_64");

    array_operations!();
}

#[cfg(target_arch = "aarch64")]
impl_kernel!(Portable, nr_panels: 1, others: 6 x 4 of [F64x2, I32x4, I64x2], formats: F32 Bf16Pairs, tiles: { 1: [1 2 3 4 5 6], 2: [1 2], 3: [1] });
#[cfg(not(target_arch = "aarch64"))]
impl_kernel!(Portable, nr_panels: 1, others: 4 x 2 of [F64x2, I32x4, I64x2], formats: F32 Bf16Pairs, tiles: { 1: [1 2], 2: [1] });
