//! Gradients: what flows where, through control flow and compiled calls, and what is refused.

mod common;

use common::*;
use tracekiln::nn::{BatchNorm, Linear, Weights};
use tracekiln::optim::*;
use tracekiln::prelude::*;

type Function<'a> = &'a (dyn Fn(&[Tensor]) -> Tensor + Sync);

/// The gradients of the sum of `function`: eagerly, through a compiled and a loaded call, with that call inlined in a
/// trace, and all inside one trace.
fn gradients_in_every_form(function: Function<'_>, inputs: &[Tensor]) -> Vec<Result<Vec<Tensor>>> {
    let through = |call: &dyn Fn(&[Tensor]) -> Result<Tensor>, inputs: &[Tensor]| {
        let tracked = inputs.to_vec().requires_grad();
        let gradients = call(&tracked)?.sum(..).backward()?.wrt(&tracked);
        gradients.iter().try_for_each(Tensor::check).map(|()| gradients)
    };
    let compiled = compile(function);
    let example: Vec<Tensor> = inputs.to_vec().requires_grad().iter().map(|input| input.mark_dynamic(..)).collect();
    let loaded = reloaded(&compiled.aot_compile(&example).unwrap()).unwrap();
    vec![
        through(&|x| Ok(function(x)), inputs),
        through(&|x| compiled.call(x), inputs),
        through(&|x| loaded.call(x), inputs),
        compile(|x: &[Tensor]| through(&|x| loaded.call(x), x)).call(inputs),
        compile(|x: &[Tensor]| through(&|x| Ok(function(x)), x)).call(inputs),
    ]
}

/// Every form agrees with eager mode, whose gradients are returned.
#[track_caller]
fn gradients(function: Function<'_>, inputs: &[Tensor]) -> Vec<Vec<f32>> {
    let forms: Vec<Vec<Tensor>> = gradients_in_every_form(function, inputs).into_iter().map(Result::unwrap).collect();
    for (form, own) in forms.iter().enumerate() {
        for (got, expected) in own.iter().zip(&forms[0]) {
            assert!(
                got.dims() == expected.dims() && got.allclose(expected, 1e-4, 1e-5).unwrap(),
                "form {form}: {got}, not {expected}"
            );
        }
    }
    forms[0].iter().map(|gradient| gradient.cast(DType::F32).to_vec().unwrap()).collect()
}

#[test]
fn broadcasts_sum_and_uses_add() {
    assert_eq!(gradients(&|x| &x[0] + &x[1], &[random(&[2, 1], 0), random(&[1, 3], 1)]), [vec![3.0; 2], vec![2.0; 3]]);
    assert_eq!(gradients(&|x| &x[0] * &x[0] + &x[0] * 3, &[vector(&[1f32, 2.0])]), [[5.0, 7.0]]);
    assert_eq!(
        gradients(&|x| x[0].narrow(0, 0, 2).sum(..) + x[0].narrow(0, 1, 2) * 10, &[random(&[4], 0)]),
        [[2.0, 12.0, 10.0, 0.0]]
    );
}

#[test]
fn fused_softmax_and_layer_norm_have_the_unfused_gradient() {
    let function: Function<'_> = &|x| (x[0].layer_norm(&x[1], &x[2], 1e-5).softmax(-1) * &x[3]).square();
    let found = gradients(function, &[random(&[70, 33], 0), random(&[33], 1), random(&[33], 2), random(&[70, 33], 3)]);
    assert!(found.iter().all(|gradient| gradient.iter().any(|element| element.abs() > 0.01)));
}

#[test]
fn detach_and_no_grad_stop_the_flow_and_halves_keep_their_dtype() {
    let x = [vector(&[2f32, 3.0])];
    assert_eq!(gradients(&|x| &x[0] * x[0].detach(), &x), [[2.0, 3.0]]);
    assert_eq!(gradients(&|x| &x[0] * no_grad(|| x[0].square()), &x), [[4.0, 9.0]]);
    assert_eq!(gradients(&|x| x[0].square().cast(DType::F32), &[x[0].cast(DType::BF16)]), [[4.0, 6.0]]);
}

#[test]
fn branches_and_scans_pass_gradients_to_their_operands_and_captures() {
    let branch: Function<'_> =
        &|x| cond(&x[0].sum(..).gt(0), || x[0].square() * x[1].detach(), || &x[1] * 3) + &x[0] + &x[1];
    assert_eq!(gradients(branch, &[vector(&[1f32, 2.0]), vector(&[5f32, 7.0])]), [[11.0, 29.0], [1.0; 2]]);
    assert_eq!(gradients(branch, &[vector(&[-1f32, -2.0]), vector(&[5f32, 7.0])]), [[1.0; 2], [4.0; 2]]);
    let recurrent: Function<'_> = &|x| {
        let step = |(state, count): (Tensor, Tensor), item: Tensor| {
            let next = (state.matmul(&x[2]) + item).tanh();
            let output = cond(&(&count % 2).eq(0), || next.square(), || &next * state.detach());
            ((next, count + 1), output)
        };
        let ((last, _), outputs) = scan((x[0].clone(), Tensor::scalar(0i64)), &x[1], step);
        outputs.cumsum(0).sum(0) + last * 2
    };
    gradients(recurrent, &[random(&[3], 0), random(&[5, 3], 1), random(&[3, 3], 2)]);
    gradients(
        &|x| map(&x[0], |row| map(&row, |element| element.exp() * &x[1])),
        &[random(&[2, 3], 0), random(&[2], 1)],
    );
    // The state requires gradients only from the second step on.
    assert_eq!(
        gradients(
            &|x| scan(Tensor::scalar(1f32), &Tensor::arange(0, 3, DType::I64), |power, _| (power * &x[0], ())).0,
            &[Tensor::scalar(2f32)]
        ),
        [[12.0]]
    );
}

#[test]
fn second_derivatives_work_eagerly_and_in_a_trace() -> Result<()> {
    let curvature = |x: &Tensor| {
        let x = x.requires_grad();
        let slope = (x.pow(4) + x.relu() * &x).sum(..).backward_with_graph()?.wrt(&x);
        Ok(slope.sum(..).backward()?.wrt(&x))
    };
    let x = vector(&[-1f32, 2.0]);
    for found in [curvature(&x)?, compile(curvature).call(&x)?] {
        assert_eq!(found.to_vec::<f32>()?, [12.0, 50.0]);
    }
    let x = x.requires_grad();
    let slope = compile(|x: &Tensor| x.pow(4).sum(..)).call(&x)?.backward_with_graph()?.wrt(&x);
    refused((slope * &x).sum(..).backward()?.wrt(&x).check(), ErrorKind::Gradient, &["no second derivative"]);
    Ok(())
}

#[test]
fn a_custom_op_has_its_rule_or_is_named() -> Result<()> {
    let register = |name| Builtin::register(name, |operands| Ok(operands[..1].to_vec()), |x| Ok(vec![&x[0] * &x[1]]));
    let ruled = register("ruled")?
        .register_derivative(|op| Ok(op.operands.iter().rev().map(|other| Some(other * &op.gradients[0])).collect()))?;
    let misshapen = register("misshapen")?.register_derivative(|op| Ok(vec![Some(op.gradients[0].sum(..)), None]))?;
    let inputs = [vector(&[2f32, 3.0]), vector(&[5f32, 7.0])];
    assert_eq!(gradients(&|x| ruled.call::<Tensor>(x).unwrap() * 2, &inputs), [[10.0, 14.0], [4.0, 6.0]]);
    for (op, cause) in
        [(register("unruled")?, "\"unruled\" has no derivative"), (misshapen, "gives f32[] for an operand")]
    {
        for form in gradients_in_every_form(&|x| cond(&x[0].any(..), || op.call(x).unwrap(), || x[0].clone()), &inputs)
        {
            refused(form, ErrorKind::Gradient, &[cause]);
        }
    }
    Ok(())
}

#[test]
fn a_gradient_that_cannot_be_had_is_an_error_and_never_zero() -> Result<()> {
    let fails = |gradient: Tensor, cause: &str| refused(gradient.check(), ErrorKind::Gradient, &[cause]);
    let (plain, integers) = (vector(&[1f32, 2.0]), vector(&[1i64, 2]));
    let (x, other) = (plain.requires_grad(), plain.requires_grad());
    let doubled = &x * 2;
    let found = (&doubled * &integers + other.detach()).sum(..).backward()?;
    fails(integers.requires_grad(), "i64 tensors have no gradient");
    fails(found.wrt(&integers), "i64 tensors have no gradient");
    fails(found.wrt(&plain), "does not require gradients");
    fails(found.wrt(&other), "does not depend on");
    fails(found.wrt(&doubled), "is not kept");
    refused(x.cast(DType::I64).cast(DType::F32).sum(..).backward(), ErrorKind::Gradient, &["cast to integers"]);
    refused(x.backward(), ErrorKind::Shape, &["sum it first"]);

    // The part that the function cannot give spoils the part that is known.
    let captures = compile(|x: &Tensor| x * &other);
    no_grad(|| captures.call(&plain))?;
    for input in [&plain, &x] {
        fails((captures.call(input)? + &other).sum(..).backward()?.wrt(&other), "captured the tensor as a constant");
    }
    assert_eq!(captures.call(&x)?.sum(..).backward()?.wrt(&x).to_vec::<f32>()?, [1.0, 2.0]);

    let looped: Function<'_> = &|x| while_loop(x[0].clone(), |x| x.sum(..).lt(10), |x| x * 2);
    let mut forms = gradients_in_every_form(looped, std::slice::from_ref(&plain)).into_iter();
    assert_eq!(forms.next().unwrap()?[0].to_vec::<f32>()?, [4.0; 2]);
    forms.for_each(|form| refused(form, ErrorKind::Gradient, &["while_loop", "use scan"]));

    let inference = compile(|x: &Tensor| x * 2).aot_compile(&plain)?;
    refused(inference.call::<_, Tensor>(&x), ErrorKind::Guard, &["args.0 requires gradients"]);
    let outer = compile(|x: &Tensor| Ok(inference.call::<_, Tensor>(x)? + x));
    fails(outer.call(&x)?.sum(..).backward()?.wrt(&x), "compiled for an argument that requires no gradients");
    Ok(())
}

#[test]
fn requiring_gradients_is_guarded_and_inference_pays_nothing() -> Result<()> {
    let function = compile(|x: &Tensor, weight: &Tensor| x.matmul(weight).gelu().matmul(weight).sum(..));
    let (x, weight) = (random(&[4, 8], 0), random(&[8, 8], 1));
    let tracked = weight.requires_grad();
    refused(function.call((&x, &weight))?.backward(), ErrorKind::Gradient, &["requires gradients"]);
    refused(no_grad(|| function.call((&x, &tracked)))?.backward(), ErrorKind::Gradient, &["requires gradients"]);
    assert_eq!(function.stats().compiles, 1);
    function.call((&x, &tracked))?.backward()?.wrt(&tracked).check()?;
    assert!(function.recompile_reasons()[0].contains("args.1 requires gradients"));

    // The arguments and one product are saved. The GELU of that is computed again.
    assert_eq!(function.aot_compile((&x, &weight))?.graph().outputs().len(), 1);
    let forward = function.aot_compile((&x, &tracked))?;
    let ops: Vec<String> = forward.graph().nodes().map(|node| node.op()).collect();
    assert_eq!(
        forward.graph().outputs()[1..].iter().map(|&node| &ops[node][..]).collect::<Vec<_>>(),
        ["input", "input", "contract"]
    );
    Ok(())
}

#[test]
fn state_globals_and_graph_breaks_keep_the_tape_whole() -> Result<()> {
    let (x, scale) = (vector(&[1f32, -2.0]).requires_grad(), Tensor::scalar(3f32).requires_grad());
    let global = Global::new("scale", scale.clone());
    let step = compile(|kept: &mut Tensor, total: &mut Tensor| *total = &*total + &*kept * global.get());
    let (mut kept, mut total) = (x.clone(), &x - &x);
    (0..3).try_for_each(|_| step.call((&mut kept, &mut total)))?;
    let (of_x, of_scale) = total.sum(..).backward()?.wrt(&(kept, scale));
    assert_eq!((of_x.to_vec::<f32>()?, of_scale.item::<f32>()?, step.stats().compiles), (vec![9.0; 2], -3.0, 1));

    let double = tracekiln::untraced(|x: &Tensor| x * 2);
    let broken = compile(|x: &Tensor| Ok(if x.sum(..).item::<f32>()? < 0.0 { double.call(x)? } else { x.clone() }));
    assert_eq!(broken.call(&x)?.sum(..).backward()?.wrt(&x).to_vec::<f32>()?, [2.0; 2]);
    // A step that reads its own loss stays compiled.
    let logged = compile(|x: &Tensor| {
        let x = x.requires_grad();
        let loss = x.exp().sum(..);
        loss.gt(0).item::<bool>()?;
        Ok(loss.backward()?.wrt(&x))
    });
    assert!(logged.call(&x.detach())?.allclose(&x.exp(), 1e-6, 0.0)? && logged.stats().eager_calls == 0);
    Ok(())
}

#[test]
fn a_tape_of_100_000_ops_runs_and_drops_on_a_small_stack() {
    let work = || {
        let x = Tensor::scalar(1f32).requires_grad();
        let y = (0..50_000).fold(x.clone(), |x, _| (&x + &x) * 0.5);
        let absolute = compile(|x: &Tensor| x.abs());
        (0..10_000).try_fold(y, |y, _| absolute.call(&y))?.backward()?.wrt(&x).item::<f32>()
    };
    assert_eq!(std::thread::Builder::new().stack_size(1 << 20).spawn(work).unwrap().join().unwrap().unwrap(), 1.0);
}

#[test]
fn optimizers_follow_their_formulas_and_skip_what_has_no_gradient() -> Result<()> {
    let (mut weight, gradient) = (Tensor::scalar(1f32), Tensor::scalar(2f32));
    let (mut state, options) =
        (SgdState::new(&weight), SgdOptions::new().momentum(0.5).nesterov(true).weight_decay(1.0));
    // The directions are 3 + 1.5, then with a weight of 0.55, 2.55 + (1.5 + 2.55) / 2.
    (0..2).try_for_each(|_| sgd(&mut weight, &gradient, &mut state, 0.1, options))?;
    assert!((weight.item::<f32>()? - 0.0925).abs() < 1e-6);

    let mut gradients = (vector(&[3f32]), vector(&[0f32, -4.0]));
    assert_eq!(clip_grad_norm(&mut gradients, 10.0).item::<f32>()?, 5.0);
    assert!(
        clip_grad_norm(&mut gradients, 1.0).item::<f32>()? == 5.0
            && gradients.1.allclose(&vector(&[0f32, -0.8]), 1e-5, 0.0)?
    );

    type Model = (Linear, BatchNorm, Tensor);
    let step = |model: &mut Model, state: &mut AdamWState, x: &Tensor| {
        let tracked = model.requires_grad();
        let loss = tracked.1.forward(&tracked.0.forward(x)).square().mean(..);
        adamw(model, &loss.backward()?.wrt(&tracked), state, 0.1, AdamWOptions::new().weight_decay(0.5))
    };
    let first =
        (Linear::new(&Weights::random(0), 3, 2)?, BatchNorm::new(&Weights::random(0), 2, 1e-5)?, vector(&[7i64]));
    let (mut model, mut state) = (first.clone(), AdamWState::new(&first));
    compile(step).call((&mut model, &mut state, &random(&[5, 3], 1)))?;
    // The first step moves each parameter by the learning rate, after its decay.
    assert!((&model.0.weight - &first.0.weight * 0.95).abs().allclose(&Tensor::scalar(0.1f32), 1e-4, 0.0)?);
    assert_eq!(
        (model.1.running_var.to_vec::<f32>()?, model.2.item::<i64>()?, state.step.item::<i64>()?),
        (vec![1.0; 2], 7, 1)
    );

    let mut misshapen = model.clone();
    misshapen.1.bias = random(&[5], 0);
    let before = model.0.weight.clone();
    refused(
        adamw(&mut model, &misshapen, &mut state, 0.1, AdamWOptions::new()),
        ErrorKind::Shape,
        &["parameters.1.bias"],
    );
    assert!(model.0.weight.allclose(&before, 0.0, 0.0)? && state.step.item::<i64>()? == 1);
    Ok(())
}

#[test]
fn a_global_that_is_first_read_in_a_block_or_loaded_from_a_file_has_its_gradient() -> Result<()> {
    let (weight, x) = (Tensor::scalar(3f32).requires_grad(), vector(&[1f32, 2.0]));
    let global = Global::new("weight", weight.clone());
    let branch = compile(|x: &Tensor| cond(&x.any(..), || x * global.get(), || x.clone()) + global.get());
    let looped = compile(|x: &Tensor| map(x, |x| x * global.get()) + global.get());
    for function in [&branch, &looped] {
        assert_eq!(function.call(&x)?.sum(..).backward()?.wrt(&weight).item::<f32>()?, 5.0);
    }
    assert_eq!(reloaded(&branch.aot_compile(&x)?)?.call::<_, Tensor>(&x)?.to_vec::<f32>()?, [6.0, 9.0]);
    Ok(())
}

#[test]
fn backward_inside_a_function_does_not_miss_a_tape_that_goes_on_outside() -> Result<()> {
    let weight = vector(&[1f32, 2.0]).requires_grad();
    let of_first = compile(|a: &Tensor, b: &Tensor| Ok((a * b).sum(..).backward()?.wrt(a)));
    assert_eq!(of_first.call((&weight, &(&weight * 2)))?.to_vec::<f32>()?, [4.0, 8.0]);
    refused(of_first.aot_compile((&weight, &weight)), ErrorKind::GraphBreak, &["call requires_grad"]);

    let slopes = |x: &Tensor| {
        let x = x.requires_grad();
        scan(x.clone(), &Tensor::zeros([2], DType::I8), |power, _| {
            (&power * &x, (&power * &x).backward().unwrap().wrt(&x))
        })
        .1
    };
    assert_eq!(compile(slopes).call(&Tensor::scalar(3f32))?.to_vec::<f32>()?, [6.0, 27.0]);
    Ok(())
}

#[test]
fn no_grad_reaches_an_untraced_function_and_leaves_state_tracked() -> Result<()> {
    let (weight, x) = (Tensor::scalar(3f32).requires_grad(), vector(&[1f32, 2.0]));
    let captured = weight.clone();
    let scale = tracekiln::untraced(move |x: &Tensor| x * &captured);
    let scaled = compile(|x: &Tensor| Ok(no_grad(|| scale.call(x))? * 2)).call(&x)?;
    refused(scaled.sum(..).backward(), ErrorKind::Gradient, &["requires gradients"]);

    let evaluate = compile(|_: &mut Tensor, detached: &mut Tensor| *detached = detached.detach());
    let (mut kept, mut detached) = (weight.clone(), weight.clone());
    no_grad(|| evaluate.call((&mut kept, &mut detached)))?;
    assert_eq!((kept * 2 + detached).backward()?.wrt(&weight).item::<f32>()?, 2.0);
    Ok(())
}

#[test]
fn a_leaf_that_is_made_during_the_trace_and_outlives_it_is_captured() -> Result<()> {
    let weight = std::sync::LazyLock::new(|| Tensor::scalar(3f32).requires_grad());
    let y = compile(|x: &Tensor| x * &*weight).call(&Tensor::scalar(2f32))? + &*weight;
    refused(y.backward()?.wrt(&*weight).check(), ErrorKind::Gradient, &["captured"]);
    Ok(())
}

#[test]
fn slices_in_any_order_and_scans_cost_one_pass_on_the_way_back() -> Result<()> {
    let count = |graph: &tracekiln::Graph, op: &str| graph.nodes().filter(|node| node.op() == op).count();
    let backwards = compile(|x: &Tensor| {
        let x = x.requires_grad();
        let total = (0..9).rev().fold(Tensor::scalar(0f32), |total, at| total * x.select(0, at) + x.select(0, at));
        Ok(total.backward()?.wrt(&x))
    });
    assert_eq!(count(&backwards.trace(&random(&[9], 0))?, "concat"), 1);

    // The state before each step is saved, so the loop need not run again.
    let product = compile(|x: &Tensor| scan(Tensor::scalar(1f32), x, |product, x| (product * x, ())).0);
    assert_eq!(count(product.aot_compile(&random(&[9], 0).requires_grad())?.graph(), "result"), 2);
    Ok(())
}

/// Compiled, it is differentiated by a formula of its own.
#[test]
fn attention_on_f16_has_the_derivatives_of_eager_mode() -> Result<()> {
    let derivatives = |x: &Vec<Tensor>| {
        let x = x.requires_grad();
        let result = x[0].scaled_dot_product_attention(&x[1], &x[2], AttentionOptions::new().causal(true));
        let first = result.square().sum(..).backward_with_graph()?.wrt(&x);
        let second = Tensor::cat(&first, 0).square().sum(..).backward()?.wrt(&x);
        Ok::<_, Error>(Tensor::cat(&[first, second].concat(), 0).detach())
    };
    let x: Vec<Tensor> = (0..3).map(|seed| (Tensor::randn([6, 4], DType::F32, seed) * 0.5).cast(DType::F16)).collect();
    let (got, expected) = (compile(derivatives).call(&x)?, derivatives(&x)?);
    assert!(got.allclose(&expected, 4e-3, 4e-3)?, "{got}\nand not\n{expected}");
    Ok(())
}
