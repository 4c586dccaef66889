//! The matrix product, summed in f32, with the structure and the terms of BLIS.
//!
//! A microkernel keeps a tile of `MR` rows by `NR` columns of the product in registers, where `NR` is a few panels of
//! [`PANEL`](crate::base::PANEL) columns. [`multiply`] loops around it, over blocks of `KC` of the depth.
//!
//! The right-hand matrix is read as panels: one layout for every target, in which the compiler packs constant weights.
//! Panels of halves are widened in registers. Any other right-hand matrix is packed here, `NC` columns at a time,
//! unless only [`few_rows`] meet it. The left-hand matrix is read where it lies, unless it is transposed or rounded. Then
//! it is packed `MC` rows at a time.
//!
//! Each element of the product is a sum in order of depth, restarted after each block of the depth, but for the
//! instruction that adds two products of bf16 at once. So its bits do not depend on how rows and columns are tiled, or
//! shared among threads.
//!
//! Products of f64 and of integers have the plainer loops of [`others`]. Two kinds of convolution have loops of their own
//! too: [`winograd`], and the depthwise one in [`depthwise`] and [`planes`]. So have the products by a [`quantized`]
//! weight.

mod blocking;
mod depthwise;
mod few_rows;
mod kernel;
mod left;
mod microkernel;
mod multiply;
mod others;
mod pack_left;
mod pack_right;
mod planes;
mod portable;
pub(super) mod quantized;
mod right;
mod rounding;
mod simd;
mod task;
#[cfg(test)]
mod tests;
mod weight;
pub(super) mod winograd;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::mem::MaybeUninit;

pub(super) use blocking::PackBuffer;
use depthwise::DepthwiseFn;
pub(super) use left::Left;
use multiply::{GemmFn, PackFn, multiply, pack_whole};
use planes::PlanesFn;
pub(super) use right::Right;
pub(super) use task::Gemm;
use winograd::{Convolution, ConvolveFn};

use crate::program::cpu::{Slide, Target};

/// The routines for one target. Only a machine that runs the target may call them.
pub(super) struct Products {
    pub gemm: GemmFn,
    pub pack: PackFn,
    pub winograd: ConvolveFn,
    pub depthwise: DepthwiseFn,
    pub planes: PlanesFn,
    pub quantized: quantized::Kernels,
}

impl Products {
    pub fn for_target(target: Target) -> Products {
        /// Compiles the convolutions for one instruction set, whose registers hold the sums of so many `pixels`.
        macro_rules! of_set {
            ($set:ty, pixels: $pixels:literal $(, $features:literal)?) => {{
                $(#[target_feature(enable = $features)])?
                unsafe fn winograd(task: &Convolution<'_>, pack: &mut PackBuffer, scratch: &mut [MaybeUninit<f32>]) {
                    // SAFETY: the machine has the set, and the task and the scratch are as that function demands.
                    unsafe { winograd::convolve::<$set>(task, pack, scratch) }
                }
                $(#[target_feature(enable = $features)])?
                unsafe fn depthwise(task: &Gemm<'_>, slides: &[Slide<isize>; 2]) {
                    // SAFETY: the machine has the set, and the task is as that function demands.
                    unsafe { depthwise::convolve::<$set, $pixels>(task, slides) }
                }
                $(#[target_feature(enable = $features)])?
                unsafe fn planes(task: &Gemm<'_>, slides: &[Slide<isize>; 2], channels: usize, pack: &mut PackBuffer) {
                    // SAFETY: the machine has the set, and the task is as that function demands.
                    unsafe { planes::convolve::<$set, $pixels>(task, slides, channels, pack) }
                }
                let quantized = quantized::Kernels::for_target(target);
                Products { gemm: multiply::<$set, false>, pack: pack_whole::<$set>, winograd, depthwise, planes, quantized }
            }};
        }
        match target {
            #[cfg(target_arch = "x86_64")]
            Target::X86_64V4 => {
                let plain = of_set!(x86::Avx512, pixels: 8, "avx512f");
                let has_dot_pairs = std::is_x86_feature_detected!("avx512bf16");
                Products { gemm: if has_dot_pairs { multiply::<x86::Avx512, true> } else { plain.gemm }, ..plain }
            }
            #[cfg(target_arch = "x86_64")]
            Target::X86_64V3 => of_set!(x86::Avx2, pixels: 4, "avx2,fma"),
            _ => of_set!(portable::Portable, pixels: 2),
        }
    }
}
