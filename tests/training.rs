//! What a training step relies on beyond single ops: an optimizer's counts, dropout in attention, and the options that
//! layers gained after their first release. `golden.rs` holds that release's artifacts to them.

mod common;

use std::collections::BTreeMap;

use common::*;
use tracekiln::nn::{self, Conv, Embedding, MultiheadAttention, Weights};
use tracekiln::optim::{AdamWOptions, AdamWState, SgdOptions, SgdState, adamw, sgd};
use tracekiln::prelude::*;

type Pair = [Tensor; 2];
type Step<'a, State> = &'a dyn Fn(&mut Pair, &Pair, &mut State) -> Result<()>;

fn ones() -> Pair {
    [1f32, 1.0].map(Tensor::scalar)
}

/// The first parameter's gradient is 0.5. The second's is `late`, or absent.
fn gradients(late: Option<f32>) -> Pair {
    [Tensor::scalar(0.5f32), late.map_or(Tensor::zeros([0], DType::F32), Tensor::scalar)]
}

fn adamw_step(parameters: &mut Pair, gradients: &Pair, state: &mut AdamWState) -> Result<()> {
    adamw(parameters, gradients, state, 0.01, AdamWOptions::new().weight_decay(0.0))
}

/// Gives `test` each form of `step`. The artifact has one variant for each kind of gradients, both for `fresh` state.
fn each_form<State: Tree + Clone + 'static>(
    step: fn(&mut Pair, &Pair, &mut State) -> Result<()>,
    fresh: &State,
    test: impl Fn(Step<'_, State>) -> Result<()>,
) -> Result<()> {
    let compiled = compile(step);
    let variant = |late| compiled.aot_compile((&mut ones(), &gradients(late), &mut fresh.clone()));
    let loaded = reloaded(&variant(None)?.or(variant(Some(0.0))?))?;
    test(&step)?;
    test(&|parameters, gradients, state| compiled.call((parameters, gradients, state)))?;
    test(&|parameters, gradients, state| loaded.call((parameters, gradients, state)))
}

#[test]
fn adamw_corrects_each_parameter_by_its_own_steps() -> Result<()> {
    each_form(adamw_step, &AdamWState::new(&ones()), |step| {
        let (mut parameters, mut state) = (ones(), AdamWState::new(&ones()));
        (0..1000).try_for_each(|_| step(&mut parameters, &gradients(None), &mut state))?;
        (0..20).try_for_each(|_| step(&mut parameters, &gradients(Some(0.5)), &mut state))?;
        assert!((parameters[1].item::<f32>()? - 0.8).abs() < 1e-5, "{}", parameters[1]);
        assert_eq!(state.step.item::<i64>()?, 1020);
        Ok(())
    })
}

/// Steps that give a parameter no gradient leave no trace on it, wherever they fall.
fn ignores_gaps<State: Tree + Clone + 'static>(
    step: fn(&mut Pair, &Pair, &mut State) -> Result<()>,
    fresh: State,
) -> Result<()> {
    let gapped = [None, None, Some(0.0), Some(2.0), None, Some(-1.0), None, None, None, Some(0.25)];
    each_form(step, &fresh, |step| {
        let after = |late: Vec<Option<f32>>| {
            let (mut parameters, mut state) = (ones(), fresh.clone());
            late.into_iter().try_for_each(|late| step(&mut parameters, &gradients(late), &mut state))?;
            parameters[1].item::<f32>()
        };
        assert_eq!(after(gapped.into())?, after(gapped.into_iter().filter(Option::is_some).collect())?);
        Ok(())
    })
}

#[test]
fn no_optimizer_counts_a_step_without_a_gradient() -> Result<()> {
    ignores_gaps(adamw_step, AdamWState::new(&ones()))?;
    ignores_gaps(
        |parameters, gradients, state| {
            sgd(parameters, gradients, state, 0.1, SgdOptions::new().momentum(0.9).weight_decay(0.1))
        },
        SgdState::new(&ones()),
    )
}

#[test]
fn a_step_that_skips_a_parameter_keeps_the_structure_of_its_state() -> Result<()> {
    let (step, mut parameters, mut state) = (compile(adamw_step), ones(), AdamWState::new(&ones()));
    (0..3).try_for_each(|_| step.call((&mut parameters, &gradients(None), &mut state)))?;
    assert_eq!(step.stats().compiles, 1);

    let global = Global::new("state", AdamWState::new(&ones()));
    let through_global = compile(|parameters: &mut Pair| {
        let mut state = global.get();
        adamw_step(parameters, &gradients(None), &mut state).map(|()| global.set(state))
    });
    let saved = through_global.aot_compile(&mut ones())?;
    (0..3).try_for_each(|_| saved.call::<_, ()>(&mut parameters))?;
    assert_eq!(global.get().step.item::<i64>()?, 3);
    Ok(())
}

/// `AdamWState` as its first release had it.
struct FirstState {
    step: Tensor,
    exp_avg: Vec<Tensor>,
    exp_avg_sq: Vec<Tensor>,
}
tracekiln::impl_tree!(FirstState { step, exp_avg, exp_avg_sq });

/// After 5 steps in which both gradients were 0.5.
fn first_state() -> FirstState {
    let mean = |value: f32, beta: f32| vec![Tensor::scalar(value * (1.0 - beta.powi(5))); 2];
    FirstState { step: Tensor::scalar(5i64), exp_avg: mean(0.5, 0.9), exp_avg_sq: mean(0.25, 0.999) }
}

#[test]
fn saved_state_resumes_with_or_without_its_counts() -> Result<()> {
    let old = nn::state_dict(&first_state());
    assert!(nn::state_dict(&AdamWState::new(&ones())).keys().eq(old.keys()));
    let next_move = |state: &mut AdamWState| {
        let mut parameters = ones();
        adamw_step(&mut parameters, &gradients(Some(0.5)), state)?;
        Ok::<_, Error>(1.0 - parameters[1].item::<f32>()?)
    };

    // Only the second of these has counts to save.
    let [mut saved, mut both] = [(); 2].map(|()| [(); 2].map(|()| AdamWState::new(&ones())));
    (0..3).try_for_each(|_| adamw_step(&mut ones(), &gradients(None), &mut saved[1]))?;
    nn::load_state_dict(&mut both, &Weights::from(nn::state_dict(&saved)))?;
    let [_, mut resumed] = both;
    // Rightly corrected, a constant gradient moves its parameter by the learning rate.
    assert!((next_move(&mut resumed)? - 0.01).abs() < 1e-6);
    nn::load_state_dict(&mut resumed, &Weights::from(old.clone()))?;
    assert!(nn::state_dict(&resumed).keys().eq(old.keys()));
    assert!((next_move(&mut resumed)? - 0.01).abs() < 1e-6);
    assert_eq!(resumed.step.item::<i64>()?, 6);
    Ok(())
}

#[test]
fn a_function_that_was_saved_without_the_counts_takes_the_state() -> Result<()> {
    let old = reloaded(&compile(|state: &mut FirstState| state.step += 1).aot_compile(&mut first_state())?)?;
    let mut state = AdamWState::new(&ones());
    old.call::<_, ()>(&mut state)?;
    adamw_step(&mut ones(), &gradients(None), &mut state)?;
    old.call::<_, ()>(&mut state)?;
    compile(|state: &mut AdamWState| old.call::<_, ()>(state)).call(&mut state)?;
    // SAFETY: the function has just accepted this state.
    unsafe { old.disable_guard_check() }.call::<_, ()>(&mut state)?;
    assert_eq!(state.step.item::<i64>()?, 5);
    Ok(())
}

#[test]
fn a_new_option_is_guarded_and_reaches_the_trace() -> Result<()> {
    let (weights, x) = (Weights::random(0), random(&[1, 2, 4], 1));
    let conv = |mode: PadMode| Conv::new(&weights, 2, 2, [3], ConvOptions::new().padding(1).padding_mode(mode));
    let forward = compile(Conv::forward);
    for mode in [PadMode::from(0), 1.into(), PadMode::Reflect, PadMode::Replicate, PadMode::Circular] {
        let layer = conv(mode)?;
        let expected = x.pad([1, 1], mode).conv1d(&layer.weight, &layer.bias, ConvOptions::new());
        assert!(forward.call((&layer, &x))?.allclose(&expected, 1e-5, 1e-6)?);
        assert!(
            reloaded(&forward.aot_compile((&layer, &x))?)?
                .call::<_, Tensor>((&layer, &x))?
                .allclose(&expected, 1e-5, 1e-6)?
        );
    }
    let zeros = forward.aot_compile((&conv(0.into())?, &x))?;
    refused(zeros.call::<_, Tensor>((&conv(PadMode::Reflect)?, &x)), ErrorKind::Guard, &["args.0.options"]);
    Ok(())
}

#[test]
fn the_padding_row_starts_as_zeros_and_is_not_trained() -> Result<()> {
    let layer = Embedding::with_padding_idx(&Weights::random(0), 3, 1, -2)?;
    assert_eq!(layer.weight.eq(0).to_vec::<bool>()?, [false, true, false]);
    let stored = Weights::from(BTreeMap::from([("weight".to_string(), Tensor::ones([3, 1], DType::F32))]));
    assert_eq!(Embedding::with_padding_idx(&stored, 3, 1, 1)?.weight.to_vec::<f32>()?, [1.0; 3]);
    refused(Embedding::with_padding_idx(&stored, 3, 1, 3), ErrorKind::Index, &["padding_idx 3", "training.rs"]);

    let gradient = compile(|layer: &Embedding, ids: &Tensor| {
        let tracked = layer.requires_grad();
        Ok(tracked.forward(ids).sum(..).backward()?.wrt(&tracked).weight)
    });
    assert_eq!(gradient.call((&layer, &vector(&[1i64, 2, 1, 2])))?.to_vec::<f32>()?, [0.0, 0.0, 2.0]);
    Ok(())
}

#[test]
fn attention_drops_weights_after_the_softmax() -> Result<()> {
    let inputs = [random(&[4, 3, 4], 0), random(&[2, 5, 4], 1), random(&[2, 5, 2], 2), Tensor::scalar(7i64)];
    let with_gradient = |attend: fn(&[Tensor]) -> Tensor| {
        move |x: &[Tensor]| {
            let tracked = x.to_vec().requires_grad();
            let y = attend(&tracked);
            let gradient = y.square().sum(..).backward().unwrap().wrt(&tracked[0]);
            Tensor::cat(&[y.detach(), gradient], -1)
        }
    };
    let plain = with_gradient(|x| {
        let weights = (x[0].matmul(&x[1].repeat_interleave(2, 0).transpose(1, 2)) * 0.5).softmax(-1);
        weights.dropout(0.25, &x[3]).matmul(&x[2].repeat_interleave(2, 0))
    });
    let fused = with_gradient(|x| {
        x[0].scaled_dot_product_attention(&x[1], &x[2], AttentionOptions::new().grouped(true).dropout(0.25, &x[3]))
    });
    gives(fused, &inputs, &plain(&inputs).cast(DType::F64).to_vec::<f64>()?, 1e-5);
    Ok(())
}

#[test]
fn the_attention_layer_drops_only_in_training() -> Result<()> {
    let (plain, x) = (MultiheadAttention::new(&Weights::random(0), 4, 2, true)?, random(&[2, 3, 4], 1));
    let train = |layer: &MultiheadAttention, x: &Tensor, seed: &Dim| layer.forward_training(x, x, x, None, None, seed);
    let mut layer = plain.clone();
    layer.dropout = 0.5;
    let (whole, compiled) = (plain.forward(&x, &x, &x, None, None), compile(train));
    let same = |a: &Tensor, b: &Tensor| a.allclose(b, 1e-5, 1e-6).unwrap();
    assert!(same(&layer.forward(&x, &x, &x, None, None), &whole) && same(&train(&plain, &x, &1.into()), &whole));
    let [first, second] = [1, 2].map(|seed| compiled.call((&layer, &x, &Dim::from(seed))).unwrap());
    assert!(same(&first, &train(&layer, &x, &1.into())) && !same(&first, &second) && !same(&first, &whole));
    Ok(())
}

#[test]
fn a_loss_names_what_it_refuses() {
    let (x, mean) = (vector(&[0.5f32, 1.5]), LossReduction::Mean);
    let parts = ["binary_cross_entropy", "input holds 1.5", "training.rs"];
    fails(|x| x[0].binary_cross_entropy(&x[0].zeros_like(), mean), std::slice::from_ref(&x), ErrorKind::Index, &parts);
    let parts = ["binary_cross_entropy", "target holds 1.5", "training.rs"];
    fails(|x| x[0].zeros_like().binary_cross_entropy(&x[0], mean), std::slice::from_ref(&x), ErrorKind::Index, &parts);
    fails(|x| x[0].mse_loss(&x[0], LossReduction::BatchMean), &[x], ErrorKind::Argument, &["BatchMean", "training.rs"]);
}

#[test]
fn one_artifact_reads_and_writes_subscripts_at_every_size() -> Result<()> {
    let shifted = |x: &Tensor, k: &Dim| {
        let part = x.subscript((1.., Subscript::step(..k, 2), -1));
        x.subscript_put((..-1, Subscript::step(..k, 2), 0), part)
    };
    let example = Tensor::fake((Dim::dynamic("rows", 1..), Dim::dynamic("columns", 0..), 2), DType::I64);
    let loaded = reloaded(&compile(shifted).aot_compile((&example, &Dim::dynamic("k", 0..=9)))?)?;
    for (rows, columns, k) in [(1, 0, 0), (1, 3, 2), (2, 1, 9), (3, 5, 0), (3, 5, 3), (4, 6, 6)] {
        let x = Tensor::arange(0, rows * columns * 2, DType::I64).reshape([rows, columns, 2]);
        let is_written =
            |at: i64| at % 2 == 0 && at / 2 % columns % 2 == 0 && at / 2 % columns < k && at / 2 / columns < rows - 1;
        let expected: Vec<i64> =
            (0..rows * columns * 2).map(|at| if is_written(at) { at + columns * 2 + 1 } else { at }).collect();
        assert_eq!(loaded.call::<_, Tensor>((&x, &Dim::from(k)))?.to_vec::<i64>()?, expected);
    }
    Ok(())
}
