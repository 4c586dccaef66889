//! Loops, and what they stack.

use tracekiln::prelude::*;

use crate::common::*;
use crate::{check, gradients};

#[test]
fn a_stack_keeps_its_fill_unless_the_loop_overwrites_all_of_it_unread() -> Result<()> {
    type Write = fn(&Tensor, &Tensor, &Tensor) -> Tensor;
    let plain: Write = |stack, step, row| stack.index_copy(0, step, row);
    let loops: [(i64, i64, Write, bool); 6] = [
        (0, 6, plain, true),
        (0, 6, |stack, step, row| stack.index_copy(0, &(-step + 5), row), true),
        (1, 6, plain, false),
        (0, 5, plain, false),
        (0, 6, |stack, step, row| stack.index_copy(0, &(-step + step), row), false),
        (0, 6, |stack, step, row| stack.index_copy(0, step, &(row + stack.sum_keepdim(0))), false),
    ];
    for (number, (first, end, write, is_filled)) in loops.into_iter().enumerate() {
        let stacked = |x: &[Tensor]| {
            let start = (Tensor::full((), first, DType::I64), Tensor::full([6, 77], 7, DType::F32));
            let row = |step: &Tensor| (&x[0] * step).reshape([1, 77]);
            while_loop(start, |(step, _)| step.lt(end), |(step, stack)| (&step + 1, write(&stack, &step, &row(&step))))
                .1
        };
        let kernels = check(&stacked, &[random(&[77], 0)], 1e-6)?;
        assert_eq!(kernels.contains("concat"), is_filled, "loop {number}: {kernels}");
    }
    Ok(())
}

#[test]
fn what_a_stack_held_before_is_no_nan_of_this_call() -> Result<()> {
    let f = compile(|x: &Tensor| map(x, |row| row.sqrt()).sum(..));
    let x = random(&[50, 1000], 0).abs();
    for _ in 0..3 {
        assert!(f.call(&(-&x - 1))?.item::<f32>()?.is_nan());
    }
    assert!(tracekiln::debug::check_nan(|| f.call(&x))?.item::<f32>()? > 0.0);
    Ok(())
}

#[test]
fn a_recurrent_layer_stacks_the_gradient_of_its_gates_once() -> Result<()> {
    use tracekiln::nn::{Lstm, RecurrentOptions, Weights};
    let layer = Lstm::new(&Weights::random(0), 5, 8, RecurrentOptions::new().bidirectional(true))?;
    let step = |layer: &Lstm, x: &Tensor| {
        let (layer, x) = (layer.requires_grad(), x.requires_grad());
        let found = layer.forward(&x, None, None).0.square().sum(..).backward().unwrap();
        (found.wrt(&x), found.wrt(&layer))
    };
    let (x, f) = (random(&[11, 3, 5], 0), compile(step));
    let (got, expected) = (f.call((&layer, &x))?, step(&layer, &x));
    for (got, expected) in got.tensors().into_iter().zip(expected.tensors()) {
        assert!(got.isclose(expected, 1e-4, 1e-5).all(..).item()?);
    }
    // Each direction stacks its gates on the way there, and their gradient on the way back.
    let explanation = f.explain();
    assert_eq!(explanation.kernels().join("\n").matches("loop over 96: scatter").count(), 4, "{explanation}");
    Ok(())
}

#[test]
fn a_loop_multiplies_once_for_each_weight_and_repeats_no_product() -> Result<()> {
    let x = [random(&[9, 4, 24], 0), random(&[24, 24], 1) * 0.2, random(&[24, 24], 2) * 0.2];
    let recurrent = |x: &[Tensor]| {
        let step = |state: Tensor, item: Tensor| {
            let next = (state.linear(&x[1], None) + item.matmul(&x[1]) + x[2].matmul(&state.select(0, 0))).tanh();
            (next.clone(), next)
        };
        scan(x[0].select(0, 0), &x[0], step).1
    };
    check(&|x| gradients(recurrent, x), &x, 1e-4)?;
    let step = compile(|x: &[Tensor]| gradients(recurrent, x));
    let (outcome, profile) = tracekiln::debug::profile(|| step.call(&x[..]));
    // Two products at each step and two on the way back, and one of all the steps for each of the three terms.
    let expected = 2 * 24 * 24 * 9 * (4 * (2 + 2 + 2) + 1);
    assert_eq!(profile.kernels().iter().map(|kernel| kernel.flops).sum::<f64>(), f64::from(expected), "{profile}");
    let launches: Vec<usize> = profile
        .kernels()
        .iter()
        .filter(|kernel| kernel.description.contains("f32[36, 24]"))
        .map(|kernel| kernel.launches)
        .collect();
    assert!(!launches.is_empty() && launches.iter().all(|&count| count <= 2), "{profile}");
    outcome.map(drop)
}

#[test]
fn a_loop_packs_no_matrix_of_an_empty_batch() -> Result<()> {
    let steps = |x: &[Tensor]| scan((), &x[0], |(), item: Tensor| ((), (&x[1] * item).matmul(&x[2]))).1;
    let operands = |n: usize| {
        let (left, right) = (random(&[n, n, n, 600], 1), random(&[n, n, 600, 4096], 2));
        [random(&[3], 0), left.mark_dynamic([0, 1, 2]), right.mark_dynamic([0, 1])]
    };
    let compiled = compile(steps).aot_compile(&operands(2)[..])?;
    assert_eq!(compiled.call::<_, Tensor>(&operands(0)[..])?.dims(), [3, 0, 0, 0, 4096]);
    Ok(())
}

#[test]
fn a_size_that_a_step_reads_or_needs_stays_in_its_loop() -> Result<()> {
    let x = [random(&[5, 3, 4], 0), random(&[4, 4], 1)];
    let by_a_size_from_data = |x: &[Tensor]| {
        let step = |state: Tensor, item: Tensor| {
            let rows = (item.gt(0).any(..).cast(DType::I64) + 1).to_dim(1..=2);
            ((state + item).matmul(&x[1].reshape((rows, 16 / rows)).reshape([4, 4])).tanh(), ())
        };
        scan(x[0].select(0, 0), &x[0], step).0
    };
    let whole = Compiler::new().compile(|x: &[Tensor]| gradients(by_a_size_from_data, x)).aot_compile(&x[..])?;
    assert!(whole.call::<_, Tensor>(&x[..])?.allclose(&gradients(by_a_size_from_data, &x), 1e-4, 1e-4)?);

    let shortened = |x: &[Tensor]| {
        let step =
            |total: Tensor, item: Tensor| (total + item.narrow(0, 0, item.size(0) - 2).matmul(&x[1]).sin().sum(0), ());
        scan(x[1].sum(0), &x[0], step).0
    };
    let example =
        [Tensor::fake((Dim::dynamic("steps", 0..=9), Dim::dynamic("rows", 1..=9), 4), DType::F32), x[1].clone()];
    let any_size = compile(|x: &[Tensor]| gradients(shortened, x)).aot_compile(&example[..])?;
    let no_steps = [random(&[0, 1, 4], 0), x[1].clone()];
    let expected = gradients(|x| x[1].sum(0), &no_steps);
    assert!(any_size.call::<_, Tensor>(&no_steps[..])?.allclose(&expected, 1e-5, 1e-5)?);
    Ok(())
}
