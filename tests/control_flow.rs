//! Branches, loops, custom ops and inlined functions, in eager, compiled and loaded form.

mod common;

use common::*;
use tracekiln::TensorType;
use tracekiln::prelude::*;

#[test]
fn only_the_chosen_branch_runs() {
    let guarded = |x: &[Tensor]| cond(&x[1].ne(0).all(..), || x[0].floor_divide(&x[1]), || -&x[0]);
    gives(guarded, &[vector(&[7i64, 8]), vector(&[2i64, 4])], &[3.0, 2.0], 0.0);
    gives(guarded, &[vector(&[7i64, 8]), vector(&[2i64, 0])], &[-7.0, -8.0], 0.0);
}

#[test]
fn a_loop_runs_until_its_condition_fails() {
    let collatz = |x: &[Tensor]| {
        let step =
            |(n, steps): (Tensor, Tensor)| (cond(&(&n % 2).eq(0), || n.floor_divide(2), || 3 * &n + 1), steps + 1);
        while_loop((x[0].clone(), Tensor::scalar(0i64)), |(n, _)| n.ne(1), step).1
    };
    gives(collatz, &[Tensor::scalar(27i64)], &[111.0], 0.0);
    gives(collatz, &[Tensor::scalar(1i64)], &[0.0], 0.0);
}

#[test]
fn nested_loops_with_captures_serve_any_size() -> Result<()> {
    let weight = random(&[16, 16], 0) * 0.2;
    let recurrent = |batch: &Tensor, gate: &Tensor| {
        map(batch, |sequence| {
            scan(Tensor::zeros([16], DType::F32), &sequence, |state, x| {
                let next = (state.linear(&weight, None) + &x).tanh();
                let next = cond(&x.sum(..).gt(gate), || &next * gate, || next.flip(0));
                (next.clone(), (next.sum(..), x.narrow(0, 0, 2)))
            })
        })
    };
    let (example, gate) =
        (Tensor::fake((Dim::dynamic("batch", ..), Dim::dynamic("length", ..), 16), DType::F32), Tensor::scalar(0.5f32));
    let (jit, loaded) = (compile(recurrent), reloaded(&compile(recurrent).aot_compile((&example, &gate))?)?);
    let replayed = Compiler::new().backend(tracekiln::backend::aot_eager()).compile(recurrent);
    for shape in [[2, 5, 16], [3, 0, 16], [0, 4, 16], [1, 1, 16]] {
        let x = random(&shape, 1);
        let (state, (sums, heads)) = recurrent(&x, &gate);
        assert_eq!((state.dims(), heads.dims()), (vec![shape[0], 16], vec![shape[0], shape[1], 2]));
        for got in [jit.call((&x, &gate))?, loaded.call((&x, &gate))?, replayed.call((&x, &gate))?] {
            for (got, expected) in [(got.0, &state), (got.1.0, &sums), (got.1.1, &heads)] {
                assert!(got.dims() == expected.dims() && got.allclose(expected, 1e-5, 1e-5)?, "{shape:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn mistakes_in_control_flow_say_what_to_do() {
    let x = random(&[4], 0);
    let traced = |body: fn(&Tensor) -> Tensor| compile(body).call(&x);
    let parts = ["cond", "the second branch is f32[2]", "f32[4]", "pad", "control_flow.rs"];
    refused(traced(|x| cond(&x.sum(..).gt(0), || x + 1, || x.narrow(0, 0, 2))), ErrorKind::Shape, &parts);
    refused(
        traced(|x| cond(&x.sum(..).gt(0), || (x + 1, 1), || (x - 1, 2)).0),
        ErrorKind::Shape,
        &["branch.1 is 2", "put the value in one"],
    );
    refused(
        traced(|x| while_loop(x.clone(), |x| x.sum(..).lt(9), |x| x.pad([0, 1], 1))),
        ErrorKind::Shape,
        &["next state is f32[5]"],
    );
    let leak = |x: &Tensor| {
        let mut leaked = x.clone();
        cond(&x.sum(..).gt(0), || leaked = x + 1, || ());
        leaked
    };
    refused(traced(leak), ErrorKind::Trace, &["outside its branch", "return it"]);

    let x = [x.clone(), random(&[3], 1)];
    fails(|x| cond(&x[0].gt(0), || x[0].clone(), || -&x[0]), &x, ErrorKind::DType, &["one bool", "bool[4]"]);
    fails(|x| map(&(x[0].clone(), x[1].clone()), |(a, b)| a + b), &x, ErrorKind::Shape, &["map", "[4, 3]"]);

    fn deep(x: &Tensor, depth: usize) -> Tensor {
        if depth == 0 { x + 1 } else { cond(&x.sum(..).gt(0), || deep(x, depth - 1), || x.clone()) }
    }
    agrees(|x| deep(&x[0].abs(), 16), &x, 0.0);
    refused(compile(|x: &Tensor| deep(x, 17)).call(&x[0]), ErrorKind::Limit, &["16 deep"]);
}

#[test]
fn a_read_inside_a_branch_runs_eagerly() -> Result<()> {
    let f = compile(|x: &Tensor| cond(&x.gt(0), || x * x.item::<f32>().unwrap_or(f32::NAN), || x.clone()));
    assert_eq!((f.call(&Tensor::scalar(3f32))?.item::<f32>()?, f.stats().eager_calls), (9.0, 1));
    Ok(())
}

#[test]
fn compiled_and_loaded_functions_are_inlined() -> Result<()> {
    let (weight, total) = (random(&[16, 3], 0), Global::new("total", Tensor::scalar(0f32)));
    let body = |x: &Tensor, calls: &mut Tensor| {
        *calls += 1;
        total.set(total.get() + 1);
        map(x, |row| cond(&row.sum(..).gt(0), || row.linear(&weight, None), || Tensor::zeros([16], DType::F32)))
    };
    let (inner, mut calls) = (compile(body), Tensor::scalar(0i64));
    let ahead = inner.aot_compile((&Tensor::fake((Dim::dynamic("n", 1..=6), 3), DType::F32), &mut calls))?;
    let outer = Compiler::new()
        .fullgraph(true)
        .compile(|x: &Tensor, calls: &mut Tensor| Ok(inner.call((x, calls))? + ahead.call::<_, Tensor>((x, calls))?));
    for rows in [2, 5, 6] {
        let x = random(&[rows, 3], 1);
        assert!(outer.call((&x, &mut calls))?.allclose(&(body(&x, &mut Tensor::scalar(0i64)) * 2), 1e-5, 1e-5)?);
    }
    assert_eq!((calls.item::<i64>()?, total.get().item::<f32>()?, inner.stats().compiles), (6, 9.0, 0));
    refused(outer.call((&random(&[7, 3], 1), &mut calls)), ErrorKind::Guard, &["[7, 3]"]);
    Ok(())
}

#[test]
fn builtins_are_called_passed_and_returned() -> Result<()> {
    let f = compile(|x: &Tensor, measure: &Builtin| {
        Ok((x * measure.call::<Dim>(&[x])?, Builtin::type_of().call::<DType>(&[x])?, *measure))
    });
    let loaded = reloaded(&f.aot_compile((&Tensor::fake((Dim::dynamic("n", ..),), DType::I32), &Builtin::len()))?)?;
    let (y, dtype, builtin): (Tensor, DType, Builtin) = loaded.call((&vector(&[1i32, 2, 3]), &Builtin::len()))?;
    assert_eq!((y.to_vec::<i32>()?, dtype, builtin), (vec![3, 6, 9], DType::I32, Builtin::len()));
    refused(
        loaded.call::<_, (Tensor, DType, Builtin)>((&y, &Builtin::type_of())),
        ErrorKind::Guard,
        &["type_of", "len"],
    );
    Ok(())
}

#[test]
fn a_custom_op_is_one_opaque_node() -> Result<()> {
    let halves = Builtin::register(
        "halves",
        |x| Ok(vec![TensorType::new((x[0].shape[0] / 2,), x[0].dtype); 2]),
        |x| match x[0].to_vec::<f32>()?[0] {
            13.0 => panic!("unlucky"),
            0.0 => Ok(vec![x[0].clone(); 2]),
            _ => Ok(x[0].flip(0).chunk::<2>(0).to_vec()),
        },
    )?;
    let body = |x: &[Tensor]| -> Result<Tensor> { halves.call(&[&x[0] + 0.0]).map(|[a, b]: [Tensor; 2]| a * b) };
    gives(|x| body(x).unwrap(), &[vector(&[1f32, 2.0, 3.0, 4.0])], &[8.0, 3.0], 0.0);

    let loaded = reloaded(&compile(body).aot_compile(&[Tensor::fake((Dim::dynamic("n", ..),), DType::F32)])?)?;
    assert_eq!(loaded.graph().nodes().filter(|node| node.op() == "call").count(), 1);
    for call in [&body as &dyn Fn(&[Tensor]) -> Result<Tensor>, &|x| loaded.call(x)] {
        refused(call(&[vector(&[13f32, 1.0])]), ErrorKind::CustomOp, &["halves", "unlucky", "control_flow.rs"]);
        refused(call(&[vector(&[0f32, 1.0])]), ErrorKind::CustomOp, &["gave [f32[2], f32[2]]", "[f32[1], f32[1]]"]);
        assert_eq!(call(&[vector(&[2f32, 5.0])])?.item::<f32>()?, 10.0);
    }
    refused(Builtin::register("halves", |x| Ok(x.to_vec()), |x| Ok(x.to_vec())), ErrorKind::Argument, &["already"]);
    Ok(())
}

#[test]
fn an_inlined_function_picks_its_variant_as_a_call_would() -> Result<()> {
    let weight = random(&[4, 2], 0);
    let body = compile(|x: &Tensor| x + &weight);
    let inner = body.aot_compile(&Tensor::fake([1, 2], DType::F32))?.or(body.aot_compile(&weight)?);
    let outer = compile(|x: &Tensor| inner.call::<_, Tensor>(x));
    for x in [random(&[4, 2], 1), random(&[1, 2], 1)] {
        assert!(outer.call(&x)?.allclose(&(&x + &weight), 0.0, 0.0)?);
    }

    let of_length = |range| Tensor::fake((Dim::dynamic("n", range),), DType::F32);
    let inner = compile(Tensor::exp)
        .aot_compile(&of_length(1..=16))?
        .or(compile(Tensor::exp).aot_compile(&of_length(17..=99))?);
    let outer = compile(|x: &Tensor| inner.call::<_, Tensor>(x));
    refused(outer.aot_compile(&of_length(1..=99)), ErrorKind::Trace, &["n <= 16"]);
    assert_eq!(outer.aot_compile(&of_length(20..=30))?.call::<_, Tensor>(&random(&[25], 0))?.dims(), [25]);
    Ok(())
}
