//! Inputs on which compilers of this kind have gone wrong, in eager, compiled and loaded form.

mod common;

use common::*;
use tracekiln::prelude::*;

const NAN: f64 = f64::NAN;

#[test]
fn a_reduction_of_a_permuted_padded_tensor_has_a_ragged_tail() {
    for axis in 0..3 {
        let mut shape = [6, 11, 6];
        shape.swap(axis, 2);
        let function = move |x: &[Tensor]| {
            x[0].permute([2, 0, 1]).pad([vec![0; 2 * (2 - axis)], vec![1, 2]].concat(), 0.5).sum(axis)
        };
        agrees(function, &[random(&[shape[1], shape[2], shape[0]], 0)], 1e-5);
    }
}

#[test]
fn unused_lanes_do_not_win_a_minimum_or_a_maximum() {
    let (rising, negative) = (Tensor::arange(3, 21, DType::U8), Tensor::arange(-20, -2, DType::I8));
    gives(|x| Tensor::stack(&[x[0].amin(..), x[0].argmin(..)], 0), &[rising], &[3.0, 0.0], 0.0);
    gives(|x| x[0].amax(..), &[negative], &[-3.0], 0.0);
}

#[test]
fn argmax_counts_positions_and_not_addresses() -> Result<()> {
    let (a, b) = (random(&[8, 8], 0), random(&[8, 8], 1));
    let expected = (a.transpose(0, 1).contiguous() + &b).argmax(-1).cast(DType::F64).to_vec()?;
    gives(|x| (x[0].transpose(0, 1) + &x[1]).argmax(-1), &[a.clone(), b.clone()], &expected, 0.0);
    gives(|x| (&x[0] + &x[1]).argmax(-1), &[a.transpose(0, 1), b], &expected, 0.0);
    Ok(())
}

#[test]
fn a_broadcast_in_the_middle_follows_its_channel() {
    let expected = [[2.0; 34], [3.0; 34], [2.0; 34], [3.0; 34]].concat();
    gives(
        |x| &x[0] * &x[1],
        &[Tensor::ones([2, 2, 17, 2], DType::F32), f32s(&[2.0, 3.0], [1, 2, 1, 1])],
        &expected,
        0.0,
    );
}

#[test]
fn sizes_of_one_and_zero_are_ordinary() {
    gives(|x| x[0].softmax(0), &[f32s(&[1.0, 2.0, 3.0], [3, 1, 1])], &[0.0900, 0.2447, 0.6652], 5e-5);
    gives(|x| Tensor::stack(&[x[0].mean(..), x[0].var(.., 1)], 0), &[f32s(&[], [0])], &[NAN, NAN], 0.0);
    // These folds join a kernel whose rows are longer than their own.
    let empty = |x: &[Tensor]| x[0].pad([vec![0; 2 * x[0].rank() - 1], vec![1]].concat(), 1.0);
    gives(|x| empty(x).sum(2) + empty(x).prod(2), &[f32s(&[], [1, 3, 0])], &[1.0; 6], 0.0);
    gives(|x| empty(x).prod(2), &[f32s(&[], [1, 2, 0, 2])], &[1.0; 8], 0.0);
    gives(|x| x[0].matmul(&x[1]), &[f32s(&[], [2, 0]), f32s(&[], [0, 3])], &[0.0; 6], 0.0);
}

#[test]
fn no_multiply_is_fused_with_an_add() {
    gives(|x| &x[0] * &x[1] - &x[2] * &x[3], &vec![vector(&[4097f32; 37]); 4], &[0.0; 37], 0.0);
}

#[test]
fn a_narrowing_cast_rounds_even_if_it_is_undone() {
    gives(|x| x[0].cast(DType::F16).cast(DType::F32), &[vector(&[2049f32; 20])], &[2048.0; 20], 0.0);
    gives(|x| x[0].cast(DType::F32).cast(DType::F64), &[vector(&[16777217f64])], &[16777216.0], 0.0);
}

#[test]
fn layer_norm_survives_a_large_mean() {
    let x = vector(&[50000f32, 50001.0, 50002.0, 50003.0]);
    gives(|x| x[0].layer_norm(None, None, 1e-5), &[x], &[-1.3416, -0.4472, 0.4472, 1.3416], 5e-5);
}

#[test]
fn a_long_sum_does_not_stall() -> Result<()> {
    // Past 2^24, adding 1.0 to an f32 changes nothing.
    let total = |count: usize| move |x: &Tensor| x.expand([count]).sum(..);
    let one = Tensor::scalar(1f32);
    assert_eq!(total(1 << 25)(&one).item::<f32>()?, (1 << 25) as f32);
    for target in tracekiln::Target::supported() {
        let compiled = Compiler::new().targets([target]).compile(total(1 << 30));
        assert_eq!(compiled.call(&one)?.item::<f32>()?, (1 << 30) as f32);
        assert_eq!(reloaded(&compiled.aot_compile(&one)?)?.call::<_, Tensor>(&one)?.item::<f32>()?, (1 << 30) as f32);
    }
    let down_columns = compile(|x: &Tensor| x.expand([1 << 25, 4]).sum(0));
    assert_eq!(down_columns.call(&one)?.to_vec::<f32>()?, [(1 << 25) as f32; 4]);
    Ok(())
}

#[test]
fn nan_and_infinity_are_not_optimized_away() {
    gives(|x| &x[0] * 0.0, &[vector(&[f32::NAN, f32::INFINITY, 2.0])], &[NAN, NAN, 0.0], 0.0);
    gives(|x| x[0].argmax(..), &[vector(&[f32::NAN, 7.0])], &[0.0], 0.0);
    gives(|x| x[0].softmax(-1), &[vector(&[f32::NEG_INFINITY; 5])], &[NAN; 5], 0.0);
}

#[test]
fn integers_wrap_and_floats_saturate() {
    gives(|x| (&x[0] + &x[0]).cast(DType::I32), &[vector(&[200u8; 19])], &[144.0; 19], 0.0);
    gives(|x| x[0].cast(DType::U8), &[vector(&[-1.5f32, 300.0, f32::NAN, 7.9])], &[0.0, 255.0, 0.0, 7.0], 0.0);
    gives(|x| x[0].floor_divide(&x[1]), &[vector(&[i32::MIN]), vector(&[-1i32])], &[i32::MIN.into()], 0.0);
}

#[test]
fn an_integer_zero_divisor_is_an_error() {
    let operands = [vector(&[7i64, 8, 9]), vector(&[2i64, 0, 5])];
    fails(|x| &x[0] % &x[1], &operands, ErrorKind::DivisionByZero, &["pitfalls.rs"]);
    fails(|x| x[0].floor_divide(0), &operands, ErrorKind::DivisionByZero, &[]);
    // Fusion would compute only the first element.
    fails(|x| (&x[0] % &x[1]).narrow(0, 0, 1), &operands, ErrorKind::DivisionByZero, &[]);
}

#[test]
fn a_bad_index_is_an_error_and_the_next_call_works() -> Result<()> {
    for (picks, width) in [(1, 4), (600, 2048)] {
        let table = Tensor::ones([1, width], DType::F32);
        let rows = |last: i64| Tensor::from_vec([vec![0; picks - 1], vec![last]].concat(), [picks]);
        let select = |x: &[Tensor]| x[0].index_select(0, &x[1]);
        fails(select, &[table.clone(), rows(1)], ErrorKind::Index, &["index 1", "0..1", "pitfalls.rs"]);
        fails(|x| select(x).narrow(0, 0, 0), &[table.clone(), rows(-1)], ErrorKind::Index, &["index -1"]);

        let compiled = compile(select);
        assert!(compiled.call(&[table.clone(), rows(i64::MAX)]).is_err());
        assert_eq!(compiled.call(&[table.clone(), rows(0)])?.dims(), [picks, width]);
    }
    Ok(())
}

#[test]
fn a_float_argument_is_guarded_by_its_bits() -> Result<()> {
    let f = compile(|x: &Tensor, s: &f32| x / *s);
    let call = |s: f32| f.call((&Tensor::scalar(1f32), &s))?.item::<f32>();
    assert_eq!((call(0.0)?, call(-0.0)?), (f32::INFINITY, f32::NEG_INFINITY));
    assert!(call(f32::NAN)?.is_nan() && call(f32::NAN)?.is_nan());
    assert_eq!(f.stats().compiles, 3);
    Ok(())
}

#[test]
fn a_chain_of_shuffles_neither_overflows_nor_explodes() {
    for (shape, rounds) in [([3, 100_003], 3), ([5, 7], 40)] {
        let shuffle = move |x: &[Tensor]| (0..rounds).fold(x[0].clone(), |y, _| y.transpose(0, 1).reshape(shape) + 1.0);
        agrees(shuffle, &[Tensor::arange(0, shape[0] * shape[1], DType::F32).reshape(shape)], 0.0);
    }
}

#[test]
fn sizes_may_be_equal_only_by_a_guard() {
    let dynamic = |shape: &[usize]| random(shape, 0).mark_dynamic(..);
    agrees(
        |x| Tensor::cat(&[x[0].narrow(0, 1, x[0].size(0) - 1), x[1].clone()], 1),
        &[dynamic(&[5, 4]), dynamic(&[4, 4])],
        0.0,
    );
    agrees(|x| (&x[0] + x[1].unsqueeze(1)).reshape((x[1].size(0) + 1, -1)), &[dynamic(&[3, 4]), dynamic(&[3])], 0.0);
    let squared = |x: &[Tensor]| Tensor::cat(x, 0).matmul(&Tensor::cat(x, 0).transpose(0, 1)).sum(..);
    agrees(squared, &(1..=8).map(|rows| random(&[rows, 2], 0).mark_dynamic(0)).collect::<Vec<_>>(), 1e-4);
}

#[test]
fn vectors_need_no_alignment() {
    let ops: [fn(&Tensor, &Tensor) -> Tensor; 11] = [
        |a, b| a.lt(b),
        |a, b| a.ge(b),
        |a, b| a.gt(0).where_cond(b, 1),
        |a, b| a.gt(0).cast(DType::F32) * b,
        |a, _| a.gt(0).cast(DType::I32),
        |a, b| a.eq(b),
        |a, _| a.gt(0.5),
        |a, _| a.lt(0.5),
        |a, b| a.maximum(b),
        |a, b| a * b,
        |a, _| a.floor(),
    ];
    for op in ops {
        agrees(|x| op(&x[0], &x[1]), &[random(&[42], 0).narrow(0, 1, 40), random(&[43], 1).narrow(0, 3, 40)], 0.0);
    }
}
