//! The tracer: its graph, trees of arguments and results, symbolic sizes and guards.

mod common;

use std::collections::{BTreeMap, HashMap};

use common::*;
use tracekiln::prelude::*;

fn fake(shape: impl tracekiln::traits::IntoShape) -> Tensor {
    Tensor::fake(shape, DType::F32)
}

#[test]
fn a_graph_prints_each_node_with_its_line() -> Result<()> {
    let (f, line) = (compile(|x: &Tensor, y: &Tensor| (x + y.narrow(0, 0, x.size(1))).sum(-1)), line!());
    let graph = f.trace((&fake((2, Dim::dynamic("n", 1..=9))), &fake([4])))?;
    graph.verify()?;
    insta::assert_snapshot!(format!("{graph:#}"), @"
    graph(f32[2, n], f32[4]) -> f32[2] {
      size n in 1..=9
      guard n <= 4
      %0: f32[2, n] = input(args.0)
      %1: f32[4] = input(args.1)
      %2: f32[n] = slice(%1, axis=0, start=0)
      %3: f32[1, n] = reshape(%2)
      %4: f32[2, n] = broadcast(%3)
      %5: f32[2, n] = add(%0, %4)
      %6: f32[2, 1] = sum(%5, axis=1)
      %7: f32[2] = reshape(%6)
      return %7
    }
    ");
    assert!(graph.to_string().contains(&format!("// sum at {}:{line}", file!())), "{graph}");
    Ok(())
}

#[derive(Clone, Debug, PartialEq)]
enum Activation {
    Relu,
    Tanh,
}
tracekiln::impl_tree!(
    enum Activation {
        Relu,
        Tanh,
    }
);

#[derive(Clone)]
struct Layer {
    gain: Tensor,
    shift: Option<Tensor>,
    activation: Activation,
}
tracekiln::impl_tree!(Layer { gain, shift, activation });

fn layers(
    layers: &[Layer],
    named: &HashMap<String, Tensor>,
    key: &str,
) -> (BTreeMap<String, [Tensor; 2]>, Activation, Dim) {
    let y = layers.iter().fold(named[key].clone(), |x, layer| {
        let y = x * &layer.gain + layer.shift.clone().unwrap_or(Tensor::scalar(0f32));
        if layer.activation == Activation::Relu { y.relu() } else { y.tanh() }
    });
    (BTreeMap::from([(key.to_string(), [-&y, y.clone()])]), layers[0].activation.clone(), y.size(0) * 2)
}

#[test]
fn trees_go_in_and_come_out_and_a_failed_guard_gives_its_path() -> Result<()> {
    let layer = Layer { gain: vector(&[2f32, -1.0]), shift: Some(Tensor::scalar(1f32)), activation: Activation::Relu };
    let model = vec![layer.clone(), Layer { shift: None, ..layer }];
    let named = HashMap::from([("x".to_string(), vector(&[1f32, 3.0])), ("unused".to_string(), vector(&[0u8]))]);
    type Output = (BTreeMap<String, [Tensor; 2]>, Activation, Dim);

    let f = compile(layers);
    let loaded = reloaded(&f.aot_compile((&model, &named, "x"))?)?;
    for (map, activation, size) in [f.call((&model, &named, "x"))?, loaded.call::<_, Output>((&model, &named, "x"))?] {
        assert_eq!((map["x"][1].to_vec::<f32>()?, activation, size.get()?), (vec![6.0, 0.0], Activation::Relu, 4));
    }

    let changed = |change: fn(&mut Vec<Layer>)| {
        let mut model = model.clone();
        change(&mut model);
        loaded.call::<_, Output>((&model, &named, "x"))
    };
    refused(changed(|m| drop(m.pop())), ErrorKind::Guard, &["args.0 is a list of 1", "a list of 2"]);
    refused(changed(|m| m[0].shift = None), ErrorKind::Guard, &["args.0[0].shift is None"]);
    refused(
        changed(|m| m[1].activation = Activation::Tanh),
        ErrorKind::Guard,
        &["args.0[1].activation", "Tanh", "Relu"],
    );
    refused(changed(|m| m[1].gain = vector(&[1f64, 2.0])), ErrorKind::Guard, &["args.0[1].gain is f64[2]", "f32[2]"]);
    refused(changed(|m| m[1].gain = f32s(&[1.0, 2.0], [1, 2])), ErrorKind::Guard, &["f32[1, 2]", "f32[2]"]);
    refused(changed(|m| m[1].gain = vector(&[1f32])), ErrorKind::Guard, &["shape [1]", "2 on axis 0", "tracing.rs"]);
    refused(loaded.call::<_, Output>((&model, &named, "unused")), ErrorKind::Guard, &["args.2", "\"unused\"", "\"x\""]);
    refused(loaded.call::<_, Tensor>((&model, &named, "x")), ErrorKind::Argument, &["a tuple of 3", "Tensor"]);
    Ok(())
}

#[test]
fn any_layout_is_accepted_whichever_was_traced() -> Result<()> {
    let base = random(&[6, 6], 0);
    let layouts = [
        base.clone(),
        base.transpose(0, 1),
        base.flip(1),
        base.narrow(0, 2, 1).expand([6, 6]),
        random(&[9, 8], 1).narrow(0, 3, 6).narrow(1, 1, 6),
    ];
    let body = |x: &Tensor| x - x.select(0, 1);
    for traced in &layouts {
        let f = compile(body).aot_compile(traced)?;
        for given in &layouts {
            assert!(f.call::<_, Tensor>(given)?.allclose(&body(given), 0.0, 0.0)?);
        }
    }
    Ok(())
}

#[test]
fn one_declaration_makes_sizes_equal_and_an_op_adds_its_own_guard() -> Result<()> {
    let (n, m) = (Dim::dynamic("n", 0..=100), Dim::dynamic("m", 2..));
    let zeros = |size: usize| Tensor::zeros([size], DType::F32);
    let f = compile(|a: &Tensor, b: &Tensor, c: &Tensor| (a + b).reshape([-1, 2]).sum(..) + c.sum(..));
    let f = reloaded(&f.aot_compile((&fake((n,)), &fake((m,)), &fake((n + 1,))))?)?;
    let call = |a, b, c| f.call::<_, Tensor>((&zeros(a), &zeros(b), &zeros(c)));
    call(4, 4, 5)?;
    refused(call(4, 6, 5), ErrorKind::Guard, &["args.1 has shape [6]", "n = 4"]);
    refused(call(4, 4, 4), ErrorKind::Guard, &["args.2", "n + 1 = 5"]);
    refused(call(0, 0, 1), ErrorKind::Guard, &["n in 2..=100"]);
    refused(call(5, 5, 6), ErrorKind::Guard, &["reshape at", "n = 5"]);
    Ok(())
}

#[test]
fn a_declared_size_is_never_quietly_fixed() {
    let example = fake((Dim::dynamic("batch", 1..=8), 2));
    let build = |body: fn(&Tensor) -> Tensor| compile(body).aot_compile(&example);
    refused(build(|x| x + Tensor::ones([4, 2], DType::F32)), ErrorKind::Shape, &["[batch, 2]", "[4, 2]"]);
    refused(build(|x| x * x.dims()[0]), ErrorKind::Trace, &["batch", "dims", "tracing.rs"]);
    refused(build(|x| if x.size(0) > 4 { -x } else { x.clone() }), ErrorKind::Trace, &["batch >= 5"]);
    build(|x| if x.size(0) > 8 { x.sum(9) } else { x.clone() }).unwrap();
}

#[test]
fn fake_tensors_and_dynamic_sizes_have_no_values() {
    let n = Dim::dynamic("n", ..);
    refused((fake([2]) + 1).check(), ErrorKind::Trace, &["fake"]);
    refused(compile(|x: &Tensor| x + 1).call(&fake([2])), ErrorKind::Trace, &["fake"]);
    refused(Tensor::zeros((n,), DType::F32).check(), ErrorKind::Trace, &["dynamic size"]);
    refused(compile(|x: &Tensor| x + 1).aot_compile(&fake((n * n,))), ErrorKind::Argument, &["could not give \"n\""]);
    #[allow(clippy::reversed_empty_ranges)]
    refused(fake((Dim::dynamic("n", 3..2),)).check(), ErrorKind::Argument, &["empty"]);
}

#[test]
fn a_size_that_overflows_at_a_call_is_an_error() -> Result<()> {
    let f = compile(|x: &Tensor, n: &Dim| x.expand((*n, *n, *n)).sum(..))
        .aot_compile((&fake(()), &Dim::dynamic("n", ..)))?;
    let call = |n: usize| f.call::<_, Tensor>((&Tensor::scalar(1f32), &Dim::from(n)));
    assert_eq!(call(3)?.item::<f32>()?, 27.0);
    refused(call(1 << 17), ErrorKind::Limit, &["131072"]);
    refused(call(1 << 40), ErrorKind::Limit, &["overflows"]);
    Ok(())
}

#[test]
fn a_leaked_tensor_names_both_lines() -> Result<()> {
    let leaked = std::sync::Mutex::new(None);
    let (f, made) = (compile(|x: &Tensor| leaked.lock().unwrap().insert(x.exp()).clone()), line!());
    f.call(&vector(&[1f32]))?;
    let leaked = leaked.lock().unwrap().take().unwrap();
    let (misuse, used) = (&leaked + 1, line!());
    refused(
        misuse.check(),
        ErrorKind::Trace,
        &[&format!("tracing.rs:{made}"), &format!("tracing.rs:{used}"), "return it"],
    );
    refused(
        compile(|x: &Tensor| x + &leaked).call(&vector(&[1f32])),
        ErrorKind::Trace,
        &[&format!("tracing.rs:{made}")],
    );
    Ok(())
}

#[test]
fn a_value_that_no_argument_changes_can_be_read_while_tracing() -> Result<()> {
    let limits = vector(&[1f32, 5.0]);
    let f = compile(|x: &Tensor| Ok(x * limits.amax(..).item::<f32>()?)).aot_compile(&fake([1]))?;
    assert_eq!(f.call::<_, Tensor>(&vector(&[2f32]))?.item::<f32>()?, 10.0);
    Ok(())
}

#[test]
fn a_tree_that_is_too_deep_is_refused() {
    struct Chain(Option<Box<Chain>>);
    tracekiln::impl_tree!(Chain { 0 });
    let chain = |length: usize| (0..length).fold(Chain(None), |rest, _| Chain(Some(Box::new(rest))));
    compile(|_: &Chain| chain(30)).call(&chain(30)).unwrap();
    refused(compile(|_: &Chain| ()).call(&chain(40)), ErrorKind::Limit, &["64 deep"]);
    refused(compile(|| chain(40)).call(()), ErrorKind::Limit, &["64 deep"]);
}

#[test]
fn a_dynamic_width_pads_or_crops_to_a_fixed_size() -> Result<()> {
    let to_four = compile(|x: &Tensor| x.pad((0, 4 - x.size(0)), 9) + Tensor::zeros([4], DType::F32));
    let to_four = to_four.aot_compile(&fake((Dim::dynamic("length", ..),)))?;
    for (length, expected) in [(0, [9.0; 4]), (2, [0.0, 1.0, 9.0, 9.0]), (7, [0.0, 1.0, 2.0, 3.0])] {
        assert_eq!(to_four.call::<_, Tensor>(&Tensor::arange(0, length, DType::F32))?.to_vec::<f32>()?, expected);
    }
    Ok(())
}

#[test]
fn a_dynamic_size_that_is_at_most_one_broadcasts() -> Result<()> {
    let add_first = compile(|x: &Tensor| Tensor::ones([3], DType::F32) + x.slice(0, 0, 1, 1));
    let add_first = add_first.aot_compile(&fake((Dim::dynamic("length", ..),)))?;
    assert_eq!(add_first.call::<_, Tensor>(&vector(&[2f32, 5.0]))?.to_vec::<f32>()?, [3.0; 3]);
    refused(add_first.call::<_, Tensor>(&vector::<f32>(&[])), ErrorKind::Guard, &["length = 0"]);
    Ok(())
}
