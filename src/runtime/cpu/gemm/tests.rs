//! Every set that this machine has, and a stand-in for the widest, against a plain sum.

use std::mem::MaybeUninit;

use half::{bf16, f16};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::Products;
use super::blocking::PackBuffer;
use super::kernel::impl_kernel;
use super::left::Left;
use super::multiply::{GemmFn, multiply};
use super::portable::{F64x2, I32x4, I64x2, array_operations};
use super::right::Right;
use super::rounding::rounded;
use super::simd::{Simd, TURNED, operations};
use super::task::Gemm;
use crate::base::PANEL;
use crate::graph::Precision;
use crate::program::cpu::{Axis, RightElement, RightLayout, Target};

/// The tiles and the formats of AVX-512 with bf16, on any machine.
struct Widest;

impl Simd for Widest {
    array_operations!();

    operations! {
        fn load_f16(at: *const u16) -> Self::Line { at.cast::<[f16; PANEL]>().read().map(f16::to_f32) }
        fn dot_pairs(a: Self::Line, b: Self::Line, c: Self::Line) -> Self::Line {
            [true, false].into_iter().fold(c, |c, second| Self::mul_add(Self::widen_bf16(a, second), Self::widen_bf16(b, second), c))
        }
    }
}

impl_kernel!(
    Widest,
    nr_panels: 3,
    others: 6 x 4 of [F64x2, I32x4, I64x2],
    formats: F32 F16 Bf16Pairs DotPairs,
    tiles: { 1: [1 2 3 4 5 6 7 8], 2: [1 2 3 4 5 6 7 8], 3: [1 2 3 4 5 6 7 8], 4: [1], 5: [1], 6: [1] }
);

/// Whole numbers, so that every sum is exact in any order. A few have more bits than a bf16 keeps.
fn number(rng: &mut SmallRng) -> f32 {
    if rng.random_ratio(1, 40) { rng.random_range(257..400) as f32 } else { rng.random_range(-4..=4) as f32 }
}

fn check(function: GemmFn, seed: u64) {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let mut pick = |sizes: &[usize]| *sizes.choose(rng).unwrap();
    let (rows, columns) =
        (pick(&[1, 2, 3, 4, 5, 7, 8, 9, 13, 150]), pick(&[1, 7, 8, 9, 16, 31, 48, 50, 64, 67, 96, 115]));
    let (runs, run) = (pick(&[1, 1, 2, 3]), if rows > 100 { pick(&[2, 5]) } else { pick(&[0, 1, 2, 7, 8, 18, 259]) });
    let (depth, first_column) = (runs * run, if columns > PANEL { pick(&[0, PANEL]) } else { 0 });
    let precision = [Precision::Full, Precision::Bf16][pick(&[0, 1])];
    let element = [RightElement::F32, RightElement::F16, RightElement::BF16][pick(&[0, 1, 2])];
    let (is_transposed, panels) = (pick(&[0, 1]) == 1, Some(pick(&[0, 0, 1, 2, 3])).filter(|&panels| panels > 0));
    let stride = (depth.next_multiple_of(2) * PANEL) as isize;
    let layout = match pick(&[0, 1, 2, 3, 3]) {
        0 => RightLayout::Strided { row: columns as isize, column: 1 },
        1 => RightLayout::Strided { row: 1, column: depth as isize },
        3 if depth.is_multiple_of(2) => RightLayout::Pairs { stride },
        _ => RightLayout::Panels { stride },
    };

    // Each run of the left matrix is followed by a gap.
    let (down, along) = if is_transposed { (1, rows) } else { (runs * (run + 1), 1) };
    let left: Vec<f32> = (0..rows * runs * (run + 1)).map(|_| number(rng)).collect();
    let right: Vec<f32> = (0..columns.next_multiple_of(PANEL) * (depth + 1)).map(|_| number(rng)).collect();
    let halves: Vec<u16> = match element {
        RightElement::F16 => right.iter().map(|&x| f16::from_f32(x).to_bits()).collect(),
        _ => right.iter().map(|&x| bf16::from_f32(x).to_bits()).collect(),
    };
    let rounded = |x: f32, wanted: bool| if wanted { bf16::from_f32(x).to_f32() } else { x };
    let term = |row: usize, k: usize, column: usize| {
        let panel = column / PANEL * stride as usize;
        let at = match layout {
            RightLayout::Strided { row, column: across } => k * row as usize + column * across as usize,
            RightLayout::Panels { .. } => panel + k * PANEL + column % PANEL,
            RightLayout::Pairs { .. } => panel + (k / 2 * PANEL + column % PANEL) * 2 + k % 2,
        };
        let is_rounded = precision == Precision::Bf16;
        rounded(left[row * down + (k / run * (run + 1) + k % run) * along], is_rounded)
            * rounded(right[at], is_rounded || element == RightElement::BF16)
    };

    let axis = |count: usize, stride: usize| Axis { count: count as isize, stride: stride as isize };
    let (mut product, nan) = (vec![-0.5; rows * (columns + 1)], MaybeUninit::new(f32::NAN));
    let mut pack = PackBuffer { right: [nan; _], left: [nan; _] };
    let mut cache = vec![nan; depth * columns.next_multiple_of(PANEL)];
    let cache = (precision == Precision::Full && seed.is_multiple_of(3)).then_some(&mut cache[..]);
    let start = if element == RightElement::F32 { right.as_ptr().cast() } else { halves.as_ptr().cast() };
    let task = Gemm {
        quantized: None,
        rows: 0..rows,
        columns: first_column..columns,
        depth,
        live_depth: 0..depth,
        left: Left {
            start: left.as_ptr(),
            rows: &[axis(rows, down)],
            depth: &[axis(runs, (run + 1) * along), axis(run, along)],
        },
        right: Right { start, element, layout },
        precision,
        product: product.as_mut_ptr(),
        product_stride: columns + 1,
        tile_panels: panels,
    };
    // SAFETY: the machine has the function's set, and the buffers have the task's sizes.
    unsafe { function(&task, &mut pack, cache) };
    for (at, &got) in product.iter().enumerate() {
        let (row, column) = (at / (columns + 1), at % (columns + 1));
        let sum = || (0..depth).map(|k| term(row, k, column)).sum();
        assert_eq!(got, if task.columns.contains(&column) { sum() } else { -0.5 }, "seed {seed}, at {row}, {column}");
    }
}

#[test]
fn every_layout_and_format_gives_the_plain_sum() {
    let stand_ins: [GemmFn; 2] = [multiply::<Widest, true>, multiply::<Widest, false>];
    for function in Target::supported().into_iter().map(|target| Products::for_target(target).gemm).chain(stand_ins) {
        (0..600).for_each(|seed| check(function, seed));
    }
}

#[test]
fn rounding_is_that_of_bf16() {
    let special = [f32::INFINITY, f32::MAX, -0.0, f32::MIN_POSITIVE / 3.0, 257.0, 259.0].map(f32::to_bits);
    for bits in (0..=u32::MAX).step_by(32_749).chain(special).chain([0x7f80_0001, u32::MAX]) {
        let x = f32::from_bits(bits);
        let (got, expected) = (rounded(x), bf16::from_f32(x).to_f32());
        assert!(got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan(), "{x}");
    }
}
