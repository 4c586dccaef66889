//! Autotuning, products in bf16, and the savings that a training step depends on.

mod common;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::*;
use tracekiln::prelude::*;
use tracekiln::{Autotune, Precision, Target};

fn bytes_of(function: &AotFunction) -> Result<usize> {
    let mut bytes = Vec::new();
    function.write(&mut bytes).map(|()| bytes.len())
}

fn rows_of(width: usize) -> Tensor {
    Tensor::fake((Dim::dynamic("rows", 1..=512), width), DType::F32)
}

#[test]
fn tuning_reports_its_progress_changes_no_bit_and_is_saved() -> Result<()> {
    let weight = random(&[48, 24], 0);
    let model = |x: &Tensor| x.linear(&weight, None).softmax(-1).matmul(&weight);
    let reports = Arc::new(Mutex::new(Vec::new()));
    let sink = reports.clone();
    let tuning = Autotune::within(Duration::from_secs(60)).at([("rows", 3)]).at([("rows", 40)]);
    let tuning = tuning.on_progress(move |progress| sink.lock().unwrap().push(progress));
    let tuned = Compiler::new().autotune(tuning).compile(model).aot_compile(&rows_of(24))?;

    let reports = reports.lock().unwrap();
    let (last, earlier) = reports.split_last().unwrap();
    assert!(last.finished && earlier.len() > 2 && earlier.iter().all(|progress| !progress.finished));
    assert!(earlier.is_sorted_by(|a, b| a.trials < b.trials));
    let loaded = reloaded(&tuned)?;
    assert_eq!(loaded.explain().kernels(), tuned.explain().kernels());
    assert_eq!(loaded.explain().kernels().concat().contains("tuned for"), last.improved > 0);
    for rows in [1, 3, 40, 77] {
        let x = random(&[rows, 24], 1);
        assert_eq!(loaded.call::<_, Tensor>(&x)?.to_vec::<f32>()?, compile(model).call(&x)?.to_vec::<f32>()?);
    }
    Ok(())
}

#[test]
fn tuning_changes_no_state_and_refuses_sizes_that_the_function_lacks() -> Result<()> {
    let within = || Autotune::within(Duration::from_millis(20));
    let count = Global::new("count", Tensor::scalar(0i64));
    let step = |x: &mut Tensor| {
        count.set(count.get() + 1);
        *x = x.matmul(x);
    };
    let mut x = Tensor::ones([4, 4], DType::F32);
    Compiler::new().autotune(within()).compile(step).aot_compile(&mut x)?;
    assert_eq!((count.get().item::<i64>()?, x.sum(..).item::<f32>()?), (0, 16.0));

    let tuned = |tuning| Compiler::new().autotune(tuning).compile(|x: &Tensor| x.exp()).aot_compile(&rows_of(2));
    refused(tuned(within().at([("batch", 2)])), ErrorKind::Argument, &["\"batch\"", "\"rows\""]);
    refused(tuned(within().at([("rows", 513)])), ErrorKind::Argument, &["513", "1..=512"]);
    Ok(())
}

#[test]
fn products_in_bf16_are_those_of_the_rounded_operands_in_half_the_room() -> Result<()> {
    let (weight, x, y) = (random(&[130, 257], 0), random(&[9, 257], 1), random(&[130, 5], 2));
    let rounded = |x: &Tensor| x.cast(DType::BF16).cast(DType::F32);
    let model = |x: &Tensor, y: &Tensor| (x.linear(&weight, None), y.transpose(0, 1).matmul(y));
    let expected = (rounded(&x).linear(&rounded(&weight), None), model(&x, &rounded(&y)).1);
    assert!(!expected.0.allclose(&model(&x, &y).0, 1e-4, 1e-4)?);
    for target in Target::supported() {
        let build = |precision| {
            Compiler::new().targets([target]).matmul_precision(precision).compile(model).aot_compile((&x, &y))
        };
        let function = build(Precision::Bf16)?;
        let got: (Tensor, Tensor) = reloaded(&function)?.call((&x, &y))?;
        assert!(got.0.allclose(&expected.0, 1e-4, 1e-4)? && got.1.allclose(&expected.1, 1e-4, 1e-4)?);
        assert!(bytes_of(&function)? * 10 < bytes_of(&build(Precision::Full)?)? * 6);
    }
    Ok(())
}

#[test]
fn a_training_step_computes_cheap_values_again_and_agrees_with_eager_mode() -> Result<()> {
    let step = |weights: &mut Vec<Tensor>, x: &Tensor| -> Result<Tensor> {
        let tracked = weights.requires_grad();
        let loss = tracked.iter().fold(x.clone(), |x, weight| (x.matmul(weight) * 0.3).gelu().tanh()).sum(..);
        let gradients = loss.backward()?.wrt(&tracked);
        weights.iter_mut().zip(gradients).for_each(|(weight, gradient)| *weight = &*weight - gradient * 0.01);
        Ok(loss.detach())
    };
    let (x, mut weights) = (random(&[64, 8], 9), (0..8).map(|seed| random(&[8, 8], seed)).collect::<Vec<_>>());
    let (compiled, mut expected) = (compile(step), weights.clone());
    let function = compiled.aot_compile((&mut weights, &x))?;
    assert!(function.graph().nodes().filter(|node| node.op() == "erf").count() > 8);
    for _ in 0..3 {
        // What another holder has must survive the reuse of old state.
        let (kept, copy) = (weights[0].clone(), weights[0].to_vec::<f32>()?);
        assert!(compiled.call((&mut weights, &x))?.allclose(&step(&mut expected, &x)?, 1e-4, 1e-4)?);
        assert_eq!(kept.to_vec::<f32>()?, copy);
    }
    assert!(Tensor::stack(&weights, 0).allclose(&Tensor::stack(&expected, 0), 1e-4, 1e-4)?);
    Ok(())
}

#[test]
fn a_weight_that_many_products_use_is_rounded_once() -> Result<()> {
    let weight = random(&[32, 32], 0);
    let unrolled = |x: &Tensor| (0..5).fold(x.clone(), |x, _| x.linear(&weight, None).tanh());
    let function = Compiler::new().matmul_precision(Precision::Bf16).compile(unrolled).aot_compile(&rows_of(32))?;
    assert_eq!(function.graph().nodes().filter(|node| node.op() == "constant").count(), 1);
    Ok(())
}
