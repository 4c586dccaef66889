//! The matrix product, summed in f32, with the structure and the terms of BLIS.
//!
//! A microkernel keeps a tile of `MR` rows by `NR` columns of the product in registers, where `NR` is a few panels of
//! [`PANEL`](crate::base::PANEL) columns. [`multiply`] loops around it, over blocks of `KC` of the depth.
//!
//! The right-hand matrix is read as panels: one layout for every target, in which the compiler packs constant weights.
//! Panels of halves are widened in registers. Any other right-hand matrix is packed here, `NC` columns at a time. The
//! left-hand matrix is read where it lies, unless it is transposed or rounded. Then it is packed `MC` rows at a time.
//!
//! Each element of the product is a sum in order of depth, restarted after each block of the depth, but for the
//! instruction that adds two products of bf16 at once. So its bits do not depend on how rows and columns are tiled, or
//! shared among threads.
//!
//! Products of f64 and of integers have the plainer loops of [`others`].

mod blocking;
mod kernel;
mod left;
mod microkernel;
mod multiply;
mod others;
mod pack_left;
mod pack_right;
mod portable;
mod right;
mod rounding;
mod simd;
mod task;
#[cfg(test)]
mod tests;
pub(super) mod winograd;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::mem::MaybeUninit;

pub(super) use blocking::PackBuffer;
pub(super) use left::Left;
pub(super) use multiply::GemmFn;
use multiply::multiply;
pub(super) use right::Right;
pub(super) use task::Gemm;
use winograd::{Convolution, ConvolveFn};

use crate::program::cpu::Target;

/// The GEMM for a target. Only a machine that runs the target may call it.
pub(super) fn for_target(target: Target) -> GemmFn {
    match target {
        #[cfg(target_arch = "x86_64")]
        Target::X86_64V4 if std::is_x86_feature_detected!("avx512bf16") => multiply::<x86::Avx512, true>,
        #[cfg(target_arch = "x86_64")]
        Target::X86_64V4 => multiply::<x86::Avx512, false>,
        #[cfg(target_arch = "x86_64")]
        Target::X86_64V3 => multiply::<x86::Avx2, false>,
        _ => multiply::<portable::Portable, false>,
    }
}

/// Winograd's convolution for a target. Only a machine that runs the target may call it.
pub(super) fn convolution_for(target: Target) -> ConvolveFn {
    /// Defines the function for one instruction set.
    macro_rules! with_features {
        ($set:ty $(, $features:literal)?) => {{
            $(#[target_feature(enable = $features)])?
            unsafe fn convolve(task: &Convolution<'_>, pack: &mut PackBuffer, scratch: &mut [MaybeUninit<f32>]) {
                // SAFETY: the machine has the set, and the task and the scratch are as that function demands.
                unsafe { winograd::convolve::<$set>(task, pack, scratch) }
            }
            convolve
        }};
    }
    match target {
        #[cfg(target_arch = "x86_64")]
        Target::X86_64V4 => with_features!(x86::Avx512, "avx512f"),
        #[cfg(target_arch = "x86_64")]
        Target::X86_64V3 => with_features!(x86::Avx2, "avx2,fma"),
        _ => with_features!(portable::Portable),
    }
}
