//! Quantizing, and where a tensor stays small.

use tracekiln::Quantization::*;
use tracekiln::nn::{self, Linear, Weights};
use tracekiln::optim::{SgdOptions, SgdState, sgd};
use tracekiln::prelude::*;
use tracekiln::{Loader, Precision};

use crate::{ALL, bits, plain, randn, relative_error};

fn saved(function: &AotFunction) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    function.write(&mut bytes).map(|()| bytes)
}

fn loaded(loader: Loader, bytes: &[u8]) -> Result<AotFunction> {
    // SAFETY: the test wrote the bytes.
    unsafe { loader.load_bytes(bytes) }
}

#[test]
fn the_error_is_that_of_so_many_bits_at_any_depth() {
    let most = [0.006, 0.09, 0.085, 0.045, 0.04, 0.35, 0.17, 0.085, 0.042, 0.02, 0.085, 0.005];
    for (quantization, most) in ALL.into_iter().zip(most) {
        for depth in [33, 100, 256, 300] {
            let weight = randn([37, depth], depth) * 0.05;
            let error = relative_error(&weight.quantize(quantization), &weight);
            assert!((most / 2.0..most).contains(&error), "{quantization} of {depth}: {error}");
        }
        for shape in [vec![0, 40], vec![3, 0], vec![1], vec![2, 3, 40], vec![5, 4, 3, 3]] {
            let zeros = Tensor::zeros(&shape[..], DType::F32).quantize(quantization);
            assert_eq!(zeros.dims(), shape);
            assert!(zeros.to_vec::<f32>().unwrap().iter().all(|&value| value == 0.0));
        }
    }
}

#[test]
fn what_cannot_be_quantized_is_named() {
    let refusal = |tensor: Tensor| tensor.quantize(Q4_0).check().unwrap_err().to_string();
    assert!(refusal(Tensor::ones([4, 4], DType::I32)).contains("only floats can be quantized, not i32"));
    assert!(refusal(Tensor::scalar(1f32)).contains("rank 0"));
    assert!(refusal(Tensor::full([40], f64::NAN, DType::F32)).contains("NaN cannot be quantized"));
    let large = refusal(Tensor::full([40], 1e6, DType::F32));
    assert!(large.contains("1000000 is too large for a scale of f16") && large.contains(file!()), "{large}");
    assert!("q9".parse::<tracekiln::Quantization>().unwrap_err().to_string().contains("Q4_K"));
}

#[test]
fn casts_and_views_keep_the_blocks_and_give_what_they_would_of_the_values() -> Result<()> {
    let small = randn([6, 4, 70], 0).quantize(Q5_1);
    let steps: [fn(&Tensor) -> Tensor; 6] = [
        |x| x.cast(DType::BF16),
        |x| x.cast(DType::F16).cast(DType::F64).cast(DType::BF16).cast(DType::F32),
        |x| x.transpose(0, 2).cast(DType::F16).movedim(0, 1),
        |x| x.flatten(0, 1).transpose(0, 1),
        |x| x.contiguous().detach(),
        |x| x.cast(DType::BF16).quantize(Q5_1),
    ];
    for step in steps {
        let want = step(&plain(&small));
        for got in [step(&small), compile(step).call(&small)?] {
            assert_eq!((got.quantization(), got.dtype(), got.dims()), (Some(Q5_1), want.dtype(), want.dims()));
            assert!(bits(&got) == bits(&want) || want.quantization().is_some());
        }
    }
    Ok(())
}

#[test]
fn any_other_op_sees_the_values() -> Result<()> {
    let ids = Tensor::from_vec(vec![18i64, 0, 16, 3], [2, 2]);
    let uses = |x: &Tensor| {
        let looked_up = [ids.embedding(x), ids.embedding(&x.cast(DType::BF16)), ids.embedding(&x.transpose(0, 1))];
        [x.amax(0), x * x, x.narrow(1, 5, 260).flip(0), x.transpose(0, 1).flatten(0, 1), x.cast(DType::I32)]
            .into_iter()
            .chain(looked_up)
            .collect::<Vec<_>>()
    };
    for quantization in ALL {
        let small = randn([19, 270], 1).quantize(quantization);
        let want: Vec<_> = uses(&plain(&small)).iter().map(bits).collect();
        for got in [uses(&small), compile(uses).call(&small)?] {
            assert!(got.iter().map(bits).eq(want.iter().cloned()), "{quantization}");
        }
    }
    let table = randn([4, 64], 0).quantize(Q8_0);
    assert_eq!(ids.embedding(&table).check().unwrap_err().kind(), ErrorKind::Index);
    assert!(table.to_string().ends_with("f32[4, 64] in Q8_0"));
    Ok(())
}

#[test]
fn a_tree_has_its_large_weights_quantized_by_a_rule() -> Result<()> {
    let layer = |name: &str, inputs| Linear::new(&Weights::random(0).at(name), inputs, 32);
    let (first, narrow) = (layer("a", 128)?, layer("b", 8)?);
    let model = (vec![first.clone(), narrow, layer("c", 128)?], first.weight.clone());
    let kinds =
        |model: &(Vec<Linear>, Tensor)| model.tensors().iter().map(|own| own.quantization()).collect::<Vec<_>>();
    let q8 = Some(Q8_0);
    assert_eq!(kinds(&model.quantize_weights(Q8_0)), [q8, None, None, None, q8, None, q8]);

    let mut asked = Vec::new();
    let mixed = model.quantize_weights_with(|name, _| {
        asked.push(name.to_string());
        (name != "0.2.weight").then_some(Q4_0)
    });
    assert_eq!(asked, ["0.0.weight", "0.2.weight"]);
    assert_eq!(kinds(&mixed), [Some(Q4_0), None, None, None, None, None, Some(Q4_0)]);
    assert_eq!(nn::state_dict(&mixed)["1"].quantization(), Some(Q4_0));
    Ok(())
}

#[test]
fn an_argument_is_guarded_and_read_in_its_blocks() -> Result<()> {
    let (x, weight) = (randn([3, 100], 0), randn([40, 100], 1));
    let f = compile(|x: &Tensor, weight: &Tensor| x.linear(weight, None));
    for (weight, compiles) in
        [(weight.quantize(Q4_0), 1), (randn([40, 100], 2).quantize(Q4_0), 1), (weight.quantize(Q8_0), 2)]
    {
        assert!(relative_error(&f.call((&x, &weight))?, &x.linear(&weight, None)) < 1e-6);
        assert_eq!(f.stats().compiles, compiles);
    }

    let example = Tensor::fake([40, 100], DType::F32).quantize(Q4_0);
    let f = loaded(Loader::new(), &saved(&f.aot_compile((&x, &example))?)?)?;
    let small = weight.quantize(Q4_0);
    assert!(relative_error(&f.call((&x, &small))?, &x.linear(&small, None)) < 1e-6);
    let refusal = |weight: &Tensor| f.call::<_, Tensor>((&x, weight)).unwrap_err().to_string();
    assert!(refusal(&weight).contains("args.1 is a tensor, but the function was compiled for a tensor in Q4_0"));
    assert!(
        refusal(&weight.quantize(Q8_0))
            .contains("args.1 is a tensor in Q8_0, but the function was compiled for a tensor in Q4_0")
    );
    Ok(())
}

#[test]
fn an_external_and_a_global_stay_small() -> Result<()> {
    let (x, [a, b]) = (randn([2, 256], 0), [1, 2].map(|seed| randn([512, 256], seed).quantize(Q4_0)));
    let (external, global) = (a.external("w"), Global::new("g", b.clone()));
    let f = compile(|x: &Tensor| x.linear(&external, None) + x.matmul(&global.get().transpose(0, 1)));
    let bytes = saved(&f.aot_compile(&x)?)?;
    assert!(bytes.len() < 512 * 256 * 6 / 8);
    let got = loaded(Loader::new().external("w", b.clone()), &bytes)?.call(&x)?;
    assert!(relative_error(&got, &(x.linear(&b, None) * 2)) < 1e-6);
    for misfit in [plain(&b), plain(&b).quantize(Q8_0)] {
        assert_eq!(loaded(Loader::new().external("w", misfit), &bytes).unwrap_err().kind(), ErrorKind::Link);
    }
    global.set(a.clone());
    assert!(relative_error(&f.call(&x)?, &(x.linear(&a, None) * 2)) < 1e-6);
    Ok(())
}

/// Only a product that still finds the blocks rounds its other operand.
#[test]
fn the_blocks_are_found_in_a_loop_after_a_break_and_in_state() -> Result<()> {
    let (x, weight) = (randn([2, 64], 0), (randn([64, 64], 1) / 8).quantize(Q8_0));
    let int8 = || Compiler::new().matmul_precision(Precision::Int8);
    let want = int8().compile(|x: &Tensor| x.linear(&weight, None)).call(&x)?;
    assert!(relative_error(&want, &x.linear(&weight, None)) > 1e-3);

    let in_a_loop = int8().compile(|x: &Tensor, weight: &Tensor| {
        let turned = weight.transpose(0, 1);
        while_loop((x.clone(), x.sum(..).lt(1e9)), |state| state.1.clone(), |(x, go)| (x.matmul(&turned), !go)).0
    });
    let after_a_break = int8().compile(|x: &Tensor, weight: &Tensor| {
        x.sum(..).item::<f32>()?;
        Ok(x.linear(weight, None))
    });
    let in_state = int8().compile(|x: &Tensor, weight: &mut Tensor| x.linear(weight, None));
    let mut state = weight.clone();
    for got in [in_a_loop.call((&x, &weight))?, after_a_break.call((&x, &weight))?, in_state.call((&x, &mut state))?] {
        assert_eq!(bits(&got), bits(&want));
    }
    assert_eq!(state.quantization(), Some(Q8_0));
    Ok(())
}

#[test]
fn it_may_be_the_state_of_a_scan_over_nothing() -> Result<()> {
    let (weight, nothing) = (randn([16, 64], 0).quantize(Q8_0), Tensor::zeros([0, 64], DType::F32));
    let (state, outputs) =
        scan(weight, &nothing, |weight: Tensor, x: Tensor| (weight.clone(), x.linear(&weight, None)));
    assert_eq!((state.quantization(), outputs.dims()), (Some(Q8_0), vec![0, 16]));
    Ok(())
}

#[test]
fn an_adapter_trains_on_top() -> Result<()> {
    type Model = (Linear, Tensor);
    let base = Linear::new(&Weights::random(0), 100, 48)?.quantize_weights(Q4_0);
    let loss = |(base, adapter): &Model, x: &Tensor| base.forward(&(x + x.matmul(adapter))).square().mean(..);
    let gradients = |model: &Model, x: &Tensor| {
        let model = model.requires_grad();
        Ok(loss(&model, x).backward()?.wrt(&model))
    };
    let (model, x) = ((base, randn([100, 100], 1) * 0.01), randn([9, 100], 2));
    let want: Model = gradients(&model.map_tensors(plain), &x)?;
    let tracked = model.requires_grad();
    let through_a_call = compile(loss).call((&tracked, &x))?.backward()?.wrt(&tracked);
    for got in [gradients(&model, &x)?, compile(gradients).call((&model, &x))?, through_a_call] {
        assert!(relative_error(&got.1, &want.1) < 1e-5);
        assert_eq!(got.0.weight.dims(), [0]);
    }

    let (step, mut state, mut model) = (gradients(&model, &x)?, SgdState::new(&model), model);
    sgd(&mut model, &step, &mut state, 0.1, SgdOptions::new())?;
    assert_eq!(state.tensors()[0].dims(), [0]);
    assert_eq!(model.0.weight.quantization(), Some(Q4_0));
    Ok(())
}
