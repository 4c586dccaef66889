//! Weights in blocks, which stay so in a GPU's memory.

use tracekiln::Quantization::*;
use tracekiln::prelude::*;
use tracekiln::{Gpu, debug};

use crate::GPU;
use crate::common::{random, reloaded};

fn relative_error(got: &Tensor, want: &Tensor) -> f64 {
    assert_eq!((got.device(), got.dtype(), got.dims()), (GPU, want.dtype(), want.dims()), "{:?}", got.check());
    let (got, want) = (got.to(Device::Cpu).cast(DType::F64), want.cast(DType::F64));
    ((got - &want).square().sum(..) / want.square().sum(..)).sqrt().item().unwrap()
}

/// It agrees with eager mode on the CPU, in one kernel whose description has `part`.
#[track_caller]
fn is_one_kernel(function: impl Fn(&Tensor) -> Tensor + Sync, x: &Tensor, part: &str) {
    let (got, profile) = debug::profile(|| compile(&function).call(&x.to(GPU)));
    let (error, kernels) = (relative_error(&got.unwrap(), &function(x)), profile.kernels());
    assert!(error < if x.dtype() == DType::F32 { 1e-6 } else { 4e-3 }, "{part}: {error}");
    assert!(kernels.len() == 1 && kernels[0].description.contains(part), "{part}: {profile}");
}

#[test]
fn each_type_is_read_in_its_blocks_by_few_rows_and_by_many() {
    for quantization in [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Affine4, Affine8] {
        let (weight, bias) = (random(&[21, 288], 0).quantize(quantization), random(&[21], 1));
        let layer = |x: &Tensor| x.linear(&weight, &bias).relu();
        is_one_kernel(layer, &random(&[2, 288], 2), &format!("results, in {quantization}"));
        is_one_kernel(layer, &random(&[9, 288], 2), "tiles of");
    }
}

#[test]
fn halves_and_any_view_of_the_weight_are_read_there_too() {
    let weight = random(&[96, 200], 0).quantize(Q4_K);
    for dtype in [DType::BF16, DType::F16, DType::F32] {
        let (own, x) = (weight.cast(dtype), |rows: usize, depth: usize| random(&[rows, depth], 1).cast(dtype));
        is_one_kernel(|x| x.linear(&own.narrow(0, 32, 40).narrow(1, 64, 128), None), &x(1, 128), "results, in");
        let stack = |x: &Tensor| x.matmul(&own.reshape([3, 32, 200]).narrow(2, 0, 64).transpose(1, 2));
        is_one_kernel(stack, &x(1, 64), "results, in");
        is_one_kernel(|x| x.linear(&own, None), &x(20, 200), "tiles of");
        is_one_kernel(|x| x.linear(&own.narrow(0, 5, 33).narrow(1, 3, 77), None), &x(1, 77), "tiles of");
        is_one_kernel(|x| x.matmul(&own), &x(3, 96), "tiles of");
    }
}

#[test]
fn a_thread_takes_several_runs_of_a_long_row() {
    for quantization in [Q4_0, Q8_0, Q2_K, Affine4] {
        let deep = random(&[16, 4512], 2).quantize(quantization);
        is_one_kernel(|x| x.linear(&deep, None), &random(&[1, 4512], 3), "results, in");
    }
}

#[test]
fn a_product_may_take_any_number_of_runs_or_none() -> Result<()> {
    let weight = random(&[16, 128], 0).quantize(Q4_0);
    let layer = |x: &Tensor| x.reshape((1, x.size(0) * 32)).linear(&weight.narrow(1, 0, x.size(0) * 32), None);
    for fewest in [0, 1] {
        let example = Tensor::fake((Dim::dynamic("runs", fewest..=4), 32), DType::F32);
        let any_depth = Compiler::new().gpus([Gpu::Sm90a]).compile(layer).aot_compile(&example)?;
        for x in [fewest, 3].map(|runs| random(&[runs, 32], 1)) {
            assert!(any_depth.call::<_, Tensor>(&x.to(GPU))?.allclose(&layer(&x), 1e-5, 1e-5)?);
        }
    }
    Ok(())
}

#[test]
fn a_moved_weight_stays_small_for_eager_ops_arguments_and_artifacts() -> Result<()> {
    let (table, ids) = (random(&[40, 96], 0).quantize(Q5_0), Tensor::from_vec(vec![39i64, 0, 17], [3]));
    let (moved, tied) = (table.to(GPU), |ids: &Tensor, table: &Tensor| ids.embedding(table).tanh().linear(table, None));
    assert_eq!((moved.quantization(), moved.device()), (Some(Q5_0), GPU));
    assert_eq!(moved.to_vec::<f32>()?, table.to_vec::<f32>()?);
    assert_eq!(moved.to(Device::Cpu).quantization(), Some(Q5_0));
    assert_eq!(random(&[40, 96], 0).to(GPU).quantize(Q5_0).device(), GPU);

    let compiler = Compiler::new().gpus([Gpu::Sm80]);
    let saved = compiler.compile(|ids: &Tensor| tied(ids, &table)).aot_compile(&ids.mark_dynamic(0))?;
    for got in [tied(&ids, &moved), compile(tied).call((&ids, &moved))?, reloaded(&saved)?.call(&ids.to(GPU))?] {
        assert!(relative_error(&got, &tied(&ids, &table)) < 1e-6);
    }
    Ok(())
}
