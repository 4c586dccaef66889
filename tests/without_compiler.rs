//! Backward through a loaded function. With the compiler, this test writes the artifact and then uses it. Run again
//! with `--no-default-features`, it uses the same file in a build that could not have made it.

use tracekiln::prelude::*;

fn model(x: &Tensor, weight: &Tensor) -> Tensor {
    x.linear(weight, None).gelu().softmax(-1).square()
}

#[test]
fn backward_needs_no_compiler() -> Result<()> {
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/differentiable.kiln");
    let (x, weight) = (Tensor::randn([5, 8], DType::F32, 0), Tensor::randn([4, 8], DType::F32, 1).requires_grad());
    #[cfg(feature = "compiler")]
    compile(model).aot_compile((&Tensor::fake((Dim::dynamic("batch", 1..), 8), DType::F32), &weight))?.save(path)?;

    // SAFETY: this test wrote the file.
    let loaded = unsafe { tracekiln::load(path) }?;
    let gradient = |y: Tensor| y.sum(..).backward().map(|gradients| gradients.wrt(&weight));
    assert!(loaded.target().is_some());
    assert!(gradient(loaded.call((&x, &weight))?)?.allclose(&gradient(model(&x, &weight))?, 1e-4, 1e-5)?);
    Ok(())
}

#[test]
#[cfg(all(feature = "cuda", not(feature = "compiler")))]
#[ignore = "needs a GPU"]
fn a_gpu_runs_stored_code_but_no_eager_arithmetic() -> Result<()> {
    let path = |extension| format!("{}/tests/golden/2-gpus.{extension}", env!("CARGO_MANIFEST_DIR"));
    let stored = tracekiln::load_safetensors(path("safetensors"))?;
    let (x, index) = (stored["x"].to(Device::Cuda(0)), stored["index"].to(Device::Cuda(0)));
    // SAFETY: the file is the project's own.
    let results: Vec<Tensor> =
        unsafe { tracekiln::Loader::new().load_all(path("kiln")) }?.function("kernels")?.call((&x, &index))?;
    assert_eq!(results[0].t().to_vec::<f32>()?, stored["kernels.0"].t().to_vec::<f32>()?);

    let error = x.exp().check().unwrap_err();
    assert!(error.to_string().contains("`compiler`"), "{error}");
    Ok(())
}

#[test]
fn a_map_over_nothing_needs_no_tracer() {
    assert_eq!(map(&Tensor::zeros([0, 3], DType::F32), |row| row.outer(&row)).dims(), [0, 3, 3]);
}
