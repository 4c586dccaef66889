//! Holds every dot product that this machine has to plain arithmetic. A program uses only the fastest.

use std::mem::MaybeUninit;

use super::{Held, Kernels, LeftRun, Narrowed, RowsOfStage};
use crate::base::{Array, Blocked, Buffer, PANEL, Panels, Quantization, RUN};
use crate::graph::Precision;
use crate::program::cpu::{Axis, QuantizedMatrix, RightElement, RightLayout, Signs, Target};
use crate::runtime::cpu::gemm::{Gemm, Left, Right};

const ROWS: usize = 7;
const DEPTH: usize = 300;
const COLUMNS: usize = 41;

fn each_kernels() -> impl Iterator<Item = Kernels> {
    Target::ALL.into_iter().filter(|target| target.check_supported().is_ok()).flat_map(Kernels::each_for)
}

/// The bits of the product that `multiply` computes of the `left` matrix.
fn product(left: &[u32], right: Right, multiply: impl FnOnce(&Gemm<'_>, Narrowed<'_>)) -> Vec<u32> {
    let axis = |count: usize, stride: usize| [Axis { count: count as isize, stride: stride as isize }];
    let (mut product, mut runs) =
        (vec![0; ROWS * COLUMNS], vec![MaybeUninit::uninit(); LeftRun::count_for(ROWS, DEPTH)]);
    let task = Gemm {
        rows: 0..ROWS,
        columns: 0..COLUMNS,
        depth: DEPTH,
        live_depth: 0..DEPTH,
        left: Left { start: left.as_ptr().cast(), rows: &axis(ROWS, DEPTH), depth: &axis(DEPTH, 1) },
        right,
        quantized: None,
        precision: Precision::Full,
        product: product.as_mut_ptr().cast(),
        product_stride: COLUMNS,
        tile_panels: None,
    };
    let wanted = RowsOfStage { stage: 0, rows: 0..ROWS };
    multiply(&task, Narrowed { holds: &mut Held::default(), runs: &mut runs, wanted });
    product
}

/// The extremes of a byte come in long stretches, so that every partial sum meets its worst case.
fn byte(row: usize, position: usize) -> u8 {
    [0x80, 0x7f, 0xff, 0, (position * 37 + row * 11) as u8][(row + position / 64) % 5]
}

#[test]
fn products_of_bytes_are_exact() {
    let value = |byte: u8, is_signed: bool| if is_signed { i32::from(byte as i8) } else { i32::from(byte) };
    let matrix =
        Array::collect(&[DEPTH, COLUMNS], (0..DEPTH * COLUMNS).map(|at| byte(at % COLUMNS, at / COLUMNS))).unwrap();
    // SAFETY: the buffer is new, and packing fills it.
    let panels = unsafe { Panels::pack(&matrix, Buffer::uninit(Panels::bytes_for(&matrix)).unwrap()) };
    let layout = RightLayout::Panels { stride: (panels.padded()[0] / 4 * PANEL) as isize };
    let right = Right { start: panels.array().as_ptr(), element: RightElement::I32, layout };
    for signs in [false, true].into_iter().flat_map(|left| [false, true].map(|right| Signs { left, right })) {
        let left: Vec<u32> =
            (0..ROWS * DEPTH).map(|at| value(byte(at / DEPTH, at % DEPTH), signs.left) as u32).collect();
        let sum = |row, column| {
            (0..DEPTH).map(|k| value(byte(row, k), signs.left) * value(byte(column, k), signs.right)).sum::<i32>()
        };
        let want: Vec<u32> = (0..ROWS * COLUMNS).map(|at| sum(at / COLUMNS, at % COLUMNS) as u32).collect();
        for kernels in each_kernels() {
            // SAFETY: the machine runs the target, and the task is of whole matrices that nothing else has.
            let got = product(&left, right, |task, room| unsafe { kernels.multiply_bytes(task, signs, room) });
            assert!(got == want, "{signs:?}");
        }
    }
}

/// With scales of 1 and integers that reach 127 in each run, nothing is rounded.
#[test]
fn products_by_blocks_are_exact_where_floats_can_be() {
    let integer =
        |row: usize, k: usize| if k.is_multiple_of(RUN) { 127.0 } else { f32::from(byte(row, k) as i8).max(-127.0) };
    let left: Vec<u32> = (0..ROWS * DEPTH).map(|at| integer(at / DEPTH, at % DEPTH).to_bits()).collect();
    for quantization in Quantization::ALL {
        let blocked = Blocked { quantization, rows: COLUMNS, depth: DEPTH };
        let words = blocked.encode(|row, first, writer| {
            let layout = writer.layout;
            for (factor, group) in [Some(layout.scale), layout.offset]
                .into_iter()
                .flatten()
                .flat_map(|own| (0..layout.block / layout.group).map(move |group| (own, group)))
            {
                writer.set(factor.float, group, if factor.float.bits == 16 { 0x3c00 } else { 1f32.to_bits() });
                factor
                    .multiple
                    .iter()
                    .for_each(|&field| writer.set(field, group, (factor.zero + group as i32 % 3) as u32));
                layout.zero_point.iter().for_each(|&field| writer.set(field, group, byte(row, 0).into()));
            }
            for run in 0..layout.block / RUN {
                writer.set_codes(run, &std::array::from_fn(|k| byte(row, first + run * RUN + k)));
            }
            Ok(())
        });
        let words = words.unwrap();
        let values = blocked.widen(&words, 0..COLUMNS).unwrap().values::<f32>().unwrap().into_owned();
        let sum = |row, column: usize| {
            (0..DEPTH).map(|k| integer(row, k) * values[column * DEPTH + k]).fold(0.0, |a, b| a + b)
        };
        let want: Vec<u32> = (0..ROWS * COLUMNS).map(|at| f32::to_bits(sum(at / COLUMNS, at % COLUMNS))).collect();
        let right =
            Right { start: std::ptr::null(), element: RightElement::F32, layout: RightLayout::Panels { stride: 0 } };
        for kernels in each_kernels() {
            let matrix = QuantizedMatrix { blocked, is_turned: false, rounding: None };
            let weight = kernels.weight(matrix, words.as_ptr().cast(), 0);
            // SAFETY: the machine runs the target, and the task is of whole matrices that nothing else has.
            let got = product(&left, right, |task, room| unsafe { kernels.multiply_rounded(task, &weight, room) });
            assert!(got == want, "{quantization}");
        }
    }
}
