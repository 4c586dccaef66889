//! Where tensors land, and what an error leaves behind.

use tracekiln::prelude::*;
use tracekiln::{Gpu, Loader};

use crate::GPU;
use crate::common::{random, refused, reloaded, vector};

#[test]
fn any_view_survives_a_move_there_and_back() -> Result<()> {
    let x = random(&[6, 5, 4], 0);
    let views: [fn(&Tensor) -> Tensor; 5] = [
        |x| x.permute([2, 0, 1]),
        |x| x.narrow(1, 1, 3).flip(2),
        |x| x.select(2, 3).unsqueeze(0).expand([2, 6, 5]),
        |x| x.narrow(0, 2, 0),
        |x| x.flatten(0, -1).narrow(0, 1, 77),
    ];
    for view in views {
        let expected = view(&x).to_vec::<f32>()?;
        assert_eq!(view(&x).to(GPU).to_vec::<f32>()?, expected);
        assert_eq!(view(&x.to(GPU)).to(Device::Cpu).to_vec::<f32>()?, expected);
        assert_eq!(compile(|x: &Tensor| x * 1).call(&view(&x.to(GPU)))?.to_vec::<f32>()?, expected);
    }
    Ok(())
}

#[test]
fn a_transfer_of_many_chunks_keeps_every_byte() -> Result<()> {
    let numbers: Vec<i32> = (0..9_000_001).collect();
    assert!(vector(&numbers).to(GPU).to_vec::<i32>()? == numbers);
    Ok(())
}

#[test]
fn each_result_lands_where_eager_mode_puts_it() -> Result<()> {
    let function = |a: &Tensor, b: &Tensor| vec![a + b, b * 2, (a * 3).to(Device::Cpu) + 1, (b - 1).to(GPU), a.clone()];
    let (compiled, x) = (compile(function), random(&[3], 0));
    for (a, b) in [(GPU, Device::Cpu), (Device::Cpu, GPU), (GPU, GPU), (Device::Cpu, Device::Cpu)] {
        let (a, b) = (x.to(a), x.to(b));
        for (got, expected) in compiled.call((&a, &b))?.into_iter().zip(function(&a, &b)) {
            assert_eq!((got.device(), got.to_vec::<f32>()?), (expected.device(), expected.to_vec()?));
        }
    }
    Ok(())
}

#[test]
fn a_map_over_no_items_lands_where_one_over_some_would() {
    let weight = random(&[3], 0).to(GPU);
    let function = |a: &Tensor, b: &Tensor| map(&(a.clone(), b.clone()), |(a, b)| vec![a * 2, &b * 2, b * &weight]);
    for length in [2, 0] {
        let x = random(&[length, 3], 1);
        let devices: Vec<Device> = function(&x.to(GPU), &x).iter().map(Tensor::device).collect();
        assert_eq!(devices, [GPU, Device::Cpu, GPU], "of {length} items");
    }
}

#[test]
fn a_gradient_is_on_the_device_of_its_tensor() -> Result<()> {
    let (x, weight) = (vector(&[1f32, 2.0]).to(GPU).requires_grad(), vector(&[3f32, 4.0]).requires_grad());
    let function = |x: &Tensor, weight: &Tensor| (x * weight).sum(..);
    for loss in [function(&x, &weight), compile(function).call((&x, &weight))?] {
        let gradients = loss.backward()?;
        let [of_x, of_weight] = [&x, &weight].map(|tensor| gradients.wrt(tensor));
        assert_eq!((of_x.device(), of_x.to_vec::<f32>()?), (GPU, vec![3.0, 4.0]));
        assert_eq!((of_weight.device(), of_weight.to_vec::<f32>()?), (Device::Cpu, vec![1.0, 2.0]));
    }
    Ok(())
}

#[test]
fn a_failed_check_has_the_message_of_the_cpu() {
    let table = random(&[4, 2], 0);
    let functions: [&(dyn Fn(&Tensor) -> Tensor + Sync); 3] =
        [&|ids| ids.embedding(&table), &|ids| ids.floor_divide(ids - 2), &|ids| ids.one_hot(3)];
    for function in functions {
        let (compiled, ids) = (compile(function), vector(&[0i64, 2, -7, 1 << 40]));
        let message =
            |ids: &Tensor| compiled.call(ids).and_then(|y| y.to(Device::Cpu).check()).unwrap_err().to_string();
        assert_eq!(message(&ids.to(GPU)), message(&ids));
        assert!(compiled.call(&vector(&[0i64, 1, 0, 1]).to(GPU)).unwrap().to(Device::Cpu).check().is_ok());
    }
}

#[test]
fn a_division_among_the_scores_of_attention_is_checked() {
    let (rows, divisors) = (random(&[64, 8], 0), Tensor::eye(64, 64, DType::I32).to(GPU));
    let scores = |divisors: &Tensor| rows.matmul(&rows.t()).cast(DType::I32).floor_divide(divisors).cast(DType::F32);
    let forward = |divisors: &Tensor| {
        let scores = scores(divisors);
        let peak = scores.amax_keepdim(-1);
        (scores - peak.eq(f64::NEG_INFINITY).where_cond(0.0, &peak)).exp().matmul(&rows)
    };
    let backward = |divisors: &Tensor| {
        let values = rows.requires_grad();
        scores(divisors).exp().matmul(&values).sum(..).backward().unwrap().wrt(&values)
    };
    for function in [&forward as &(dyn Fn(&Tensor) -> Tensor + Sync), &backward] {
        let error = compile(function).call(&divisors).and_then(|own| own.to_vec::<f32>()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DivisionByZero);
    }
}

#[test]
fn state_is_intact_or_carries_the_error() -> Result<()> {
    let count = Global::new("count", Tensor::scalar(0i64).to(GPU));
    let write = compile(|state: &mut Tensor, at: &Tensor| {
        count.set(count.get() + 1);
        state.index_copy_(0, at, &Tensor::ones([1], DType::F32));
    });
    let mut state = Tensor::zeros([3], DType::F32).to(GPU);
    write.call((&mut state, &vector(&[1i64])))?;
    refused(write.call((&mut state, &vector(&[3i64]))), ErrorKind::Index, &["3", "semantics.rs"]);
    match state.to_vec::<f32>() {
        Ok(values) => assert_eq!(values, [0.0, 1.0, 0.0]),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Index),
    }
    assert_eq!(count.get().item::<i64>()?, 1);
    Ok(())
}

#[test]
fn a_custom_op_runs_on_the_host_between_copies() -> Result<()> {
    let reverse = |x: &[Tensor]| Ok(vec![vector(&x[0].as_slice::<f32>()?.iter().rev().copied().collect::<Vec<_>>())]);
    let reverse = Builtin::register("reverse", |types| Ok(types.to_vec()), reverse)?;
    let function = |x: &Tensor| Ok(reverse.call::<Tensor>(&[x * 2])? + 1);
    let (compiled, x) = (compile(function), vector(&[1f32, 2.0, 3.0]).to(GPU));
    for got in [function(&x)?, compiled.call(&x)?] {
        assert_eq!((got.device(), got.to_vec::<f32>()?), (GPU, vec![7.0, 5.0, 3.0]));
    }
    let explanation = compiled.explain().to_string();
    assert!(explanation.contains("\"reverse\" runs on the host"), "{explanation}");
    Ok(())
}

#[test]
fn weights_are_stored_once_for_every_device() -> Result<()> {
    let (weight, folder) = (random(&[512, 512], 0), tempfile::tempdir().unwrap());
    let (x, path) = (random(&[3, 512], 1), folder.path().join("f.kiln"));
    let compiler = Compiler::new().gpus([Gpu::Sm80, Gpu::Sm90a]);
    compiler.compile(|x: &Tensor| x.linear(&weight, None)).aot_compile(&x)?.save(&path)?;
    assert!(path.metadata().unwrap().len() < 1_300_000);
    // SAFETY: this test wrote the file.
    for loaded in [unsafe { tracekiln::load(&path) }?, Loader::new().recompile(&path)?] {
        loaded.warm(GPU)?;
        assert!(loaded.call::<_, Tensor>(&x.to(GPU))?.allclose(&x.linear(&weight, None), 1e-4, 1e-4)?);
    }
    Ok(())
}

#[test]
fn a_file_with_no_gpu_code_is_compiled_from_its_graph() -> Result<()> {
    let x = vector(&[1f32, 2.0]);
    let y: Tensor = reloaded(&compile(|x: &Tensor| x * 2).aot_compile(&x)?)?.call(&x.to(GPU))?;
    assert_eq!((y.device(), y.to_vec::<f32>()?), (GPU, vec![2.0, 4.0]));
    Ok(())
}

#[test]
fn full_memory_is_an_error_and_the_gpu_goes_on() -> Result<()> {
    let (outer, x) = (compile(|x: &Tensor| x.outer(x)), Tensor::ones([500_000], DType::F32).to(GPU));
    refused(outer.call(&x), ErrorKind::Limit, &["cuda:0", "bytes"]);
    assert_eq!(outer.call(&x.narrow(0, 0, 2))?.to_vec::<f32>()?, [1.0; 4]);
    Ok(())
}

#[test]
fn the_golden_file_runs_its_own_ptx() -> Result<()> {
    let path = |extension| format!("tests/golden/2-gpus.{extension}");
    let stored = tracekiln::load_safetensors(path("safetensors"))?;
    // SAFETY: the file is the project's own.
    let loaded = unsafe { tracekiln::Loader::new().load_all(path("kiln")) }?;
    let halves: Tensor = loaded.function("halves")?.call(&stored["x"].to(GPU))?;
    assert_eq!(halves.to_vec::<f32>()?, stored["halves.0"].to_vec::<f32>()?);
    let results: Vec<Tensor> = loaded.function("kernels")?.call((&stored["x"].to(GPU), &stored["index"].to(GPU)))?;
    assert_eq!(results.iter().map(Tensor::device).collect::<Vec<_>>(), [GPU, Device::Cpu, GPU]);
    for (number, got) in results.iter().enumerate() {
        assert!(got.to(Device::Cpu).allclose(&stored[&format!("kernels.{number}")], 1e-5, 1e-5)?);
    }
    Ok(())
}

#[test]
fn state_that_a_loaded_function_resets_stays_on_the_gpu() -> Result<()> {
    let mut state = Tensor::ones([3], DType::F32);
    let reset = reloaded(&compile(|state: &mut Tensor| *state = state.zeros_like()).aot_compile(&mut state)?)?;
    state = state.to(GPU);
    reset.call::<_, ()>(&mut state)?;
    assert_eq!((state.device(), state.to_vec::<f32>()?), (GPU, vec![0.0; 3]));
    Ok(())
}

#[test]
fn weights_on_a_gpu_still_make_an_artifact_for_cpus() -> Result<()> {
    let (weight, x) = (random(&[4, 4], 0).to(GPU), random(&[2, 4], 1));
    let loaded = reloaded(&compile(|x: &Tensor| x.linear(&weight, None).dropout(0.1, 0)).aot_compile(&x)?)?;
    assert_eq!(loaded.call::<_, Tensor>(&x)?.device(), Device::Cpu);
    Ok(())
}

#[test]
fn a_large_constant_is_fetched_while_every_thread_of_rayon_waits() {
    if !crate::common::is_alone("semantics::a_large_constant_is_fetched_while_every_thread_of_rayon_waits") {
        return;
    }
    let (weight, x) = (Tensor::ones([1 << 20], DType::F32).contiguous().to(GPU), vector(&[2f32]).to(GPU));
    let (tracing, has_begun) = std::sync::mpsc::sync_channel(1);
    let function = compile(|x: &Tensor| {
        let _ = tracing.try_send(());
        std::thread::sleep(std::time::Duration::from_millis(300));
        x * (&weight * 0.5).narrow(0, 0, 1)
    });
    std::thread::scope(|scope| {
        scope.spawn(|| function.call(&x).unwrap());
        has_begun.recv().unwrap();
        assert!(rayon::broadcast(|_| function.call(&x).unwrap().item::<f32>().unwrap()).iter().all(|&y| y == 1.0));
    });
}
