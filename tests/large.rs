//! Tensors that are too large for 32-bit offsets, or for the machine.

mod common;

use common::*;
use tracekiln::Target;
use tracekiln::prelude::*;

/// Zeros, which the system maps only as they are written, but for `marks`.
fn sparse<T: tracekiln::Element + Default>(shape: [usize; 2], marks: &[([usize; 2], T)]) -> Tensor {
    let mut values = vec![T::default(); shape[0] * shape[1]];
    marks.iter().for_each(|&([row, column], value)| values[row * shape[1] + column] = value);
    Tensor::from_vec(values, shape)
}

/// `cargo test --test large -- --ignored`
#[test]
#[ignore = "maps 9 GB, and writes 2"]
fn offsets_pass_2_to_the_32() -> Result<()> {
    let (rows, columns) = (65_539, 65_537);
    let x = [sparse([rows, columns], &[([32_769, 5], 3u8), ([rows - 1, 5], 7), ([rows - 1, columns - 1], 9)])];
    let at = |positions: &[usize]| vector(&positions.iter().map(|&position| position as i64).collect::<Vec<_>>());
    gives(|x| x[0].take(&at(&[32_769 * columns + 5, rows * columns - 1, 5])), &x, &[3.0, 9.0, 0.0], 0.0);
    gives(|x| x[0].transpose(0, 1).select(0, 5).sum(..), &x, &[10.0], 0.0);
    gives(|x| x[0].flip([0, 1]).narrow(0, 0, 1).narrow(1, 0, 2), &x, &[9.0, 0.0], 0.0);
    gives(|x| x[0].slice(0, 0, rows, 32_769).select(1, 5), &x, &[0.0, 3.0, 7.0], 0.0);

    let dynamic = Tensor::fake((Dim::dynamic("rows", 1..), Dim::dynamic("columns", 1..)), DType::U8);
    for target in Target::supported() {
        let compiler = Compiler::new().targets([target]);
        let peaks: Tensor = compiler.clone().compile(|x: &Tensor| x.amax(1)).aot_compile(&dynamic)?.call(&x[0])?;
        assert_eq!(peaks.nonzero().to_vec::<i64>()?, [32_769, 65_538]);
        let written = compiler.compile(|x: &Tensor| x + 1).call(&x[0].narrow(0, 32_769, 32_770))?;
        let written = written.as_slice::<u8>()?;
        assert!(written.len() > 1 << 31 && (written[5], written[1 << 31], written[written.len() - 1]) == (4, 1, 10));
    }
    drop(x);

    let matrix = [sparse([32_771, 65_536], &[([32_770, 1], 2f32), ([0, 0], 5.0)])];
    gives(
        |x| x[0].slice(0, 0, 32_771, 32_770).narrow(1, 0, 2).matmul(&f32s(&[1.0, 10.0], [2])),
        &matrix,
        &[5.0, 20.0],
        0.0,
    );
    Ok(())
}

#[test]
fn what_cannot_be_allocated_is_an_error() {
    // Each needs hundreds of terabytes, which is more than a process can address.
    let huge = |x: &Tensor| x.expand([1usize << 23, 1 << 23]);
    let ops: [&(dyn Fn(&Tensor) -> Tensor + Sync); 8] = [
        &|x| huge(x) + 1,
        &|x| huge(x).cumsum(0).select(0, 0).narrow(0, 0, 1),
        &|x| huge(x).argsort(1, false),
        &|x| x.repeat([1usize << 46]) * 2,
        &|x| x.pad([0, 1usize << 46], 1),
        &|x| x.reshape([1, 1, 1, 1]).interpolate(Resize::size([1 << 24, 1 << 22])) * 2,
        &|x| Tensor::rand([1usize << 46], DType::F32, 0) * x,
        &|x| huge(x).narrow(1, 0, 1).matmul(&huge(x).narrow(0, 0, 1)),
    ];
    for op in ops {
        fails(|x| op(&x[0]), &[vector(&[1f32])], ErrorKind::Limit, &["cannot allocate"]);
    }
}

#[test]
fn a_size_that_overflows_is_an_error() {
    const MOST: usize = usize::MAX;
    let ops: [fn(&Tensor) -> Tensor; 10] = [
        |x| x.repeat([MOST, MOST, 1, 1]),
        |x| x.repeat_interleave(1usize << 62, 0),
        |x| x.pad([MOST, MOST], 0),
        |x| x.interpolate(Resize::scale_factor(1e14)),
        |x| x.interpolate(Resize::size([MOST, 2])),
        |x| x.conv2d(x, None, ConvOptions::new().padding(MOST)),
        |x| x.max_pool2d(MOST),
        |x| x.adaptive_avg_pool2d([MOST, 1]),
        |x| x.cast(DType::I64).one_hot(MOST),
        |x| x.pixel_unshuffle(MOST),
    ];
    for op in ops {
        assert!(in_every_form(|x| op(&x[0]), &[Tensor::ones([1, 1, 2, 2], DType::F32)]).iter().all(Result::is_err));
    }
}

#[test]
fn a_huge_step_or_a_huge_empty_tensor_costs_nothing() -> Result<()> {
    type Op = fn(&Tensor) -> Tensor;
    let cases: [(Op, &[usize]); 5] = [
        (|x| x.unfold(0, 2, 1 << 48).matmul(&Tensor::ones([1, 2, 3], DType::F32)), &[4, 32_768]),
        (|x| x.unfold(0, 2, usize::MAX), &[5]),
        (|x| x.max_pool2d(PoolOptions::new(2).stride(1 << 24).ceil_mode(true)), &[1, 1, 4, 4]),
        (|x| x.cumsum(1), &[1 << 46, 0]),
        (|x| x.flip(1) + 1, &[1 << 46, 0]),
    ];
    for (op, shape) in cases {
        let x = Tensor::ones(shape, DType::F32);
        let compiled = compile(op).call(&x.mark_dynamic(..))?;
        assert!(compiled.dims() == op(&x).dims() && compiled.to_vec::<f32>()? == op(&x).to_vec::<f32>()?);
    }
    Ok(())
}

#[test]
#[ignore = "it computes 70 million scores twice"]
fn rows_that_go_through_a_kernel_in_bands_give_the_same_bits() -> Result<()> {
    // One thread takes these in blocks. Sixteen would each have too few rows, and so share bands of them.
    let (queries, keys) = (random(&[2, 700, 2], 0), random(&[2, 50_000, 2], 1));
    let f = compile(|queries: &Tensor, keys: &Tensor| queries.scaled_dot_product_attention(keys, keys, None));
    let on = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| f.call((&queries, &keys)))
    };
    assert_eq!(on(16)?.to_vec::<f32>()?, on(1)?.to_vec::<f32>()?);
    Ok(())
}
