//! The library's back ends, and one written outside it, behind the one trait.

mod common;

use common::*;
use tracekiln::backend::{self, Backend, CompiledGraph, Inputs};
use tracekiln::prelude::*;
use tracekiln::{Graph, Loader};

/// Does `exp` itself, scaled so that the tests can tell, and leaves the other nodes to eager mode.
struct OwnExp(f32);

impl OwnExp {
    fn run(scale: f32, graph: &Graph, inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
        let mut values: Vec<Vec<Tensor>> = Vec::new();
        for node in graph.nodes() {
            let operands: Vec<Tensor> = node.operands().into_iter().flat_map(|number| values[number].clone()).collect();
            values.push(match &*node.op() {
                "exp" => vec![Tensor::from_vec(
                    operands[0].as_slice::<f32>()?.iter().map(|x| x.exp() * scale).collect(),
                    node.dims(inputs)?,
                )],
                _ => node.run(inputs, &operands)?,
            });
        }
        Ok(graph.outputs().into_iter().map(|number| values[number][0].clone()).collect())
    }
}

impl Backend for OwnExp {
    fn name(&self) -> &str {
        "own exp"
    }

    fn compile(&self, graph: &Graph) -> Result<CompiledGraph> {
        let scale = self.0;
        Ok(CompiledGraph::new(graph.optimized()?, move |graph, inputs| OwnExp::run(scale, graph, inputs)))
    }
}

/// A back end that is one function.
struct Closure(fn(&Graph) -> Result<CompiledGraph>);

impl Backend for Closure {
    fn name(&self) -> &str {
        "closure"
    }

    fn compile(&self, graph: &Graph) -> Result<CompiledGraph> {
        self.0(graph)
    }
}

fn bytes_of(function: AotFunction) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    function.write(&mut bytes).map(|()| bytes)
}

#[test]
fn every_back_end_runs_saves_and_loads() -> Result<()> {
    let weight = random(&[16, 4], 0);
    let body = |x: &Tensor, total: &mut Tensor| {
        let _unused = x.sin();
        let y = x.linear(&weight, None).exp();
        *total = cond(&y.sum(..).gt(0), || &*total + 1, || total.clone());
        y
    };
    let wrapper = Closure(|graph| {
        let native = backend::native().compile(graph)?;
        Ok(CompiledGraph::new(graph.clone(), move |_, inputs| native.run(inputs)))
    });
    let base = Compiler::new;
    let compilers = [
        base(),
        base().backend(backend::eager()),
        base().backend(backend::aot_eager()),
        base().backend(OwnExp(1.0)),
        base().backend(wrapper),
    ];
    for (compiler, keeps_dead_code) in compilers.iter().zip([false, true, false, false, true]) {
        let (f, mut total) = (compiler.compile(body), Tensor::scalar(0i64));
        let ahead = f.aot_compile((&Tensor::fake((Dim::dynamic("n", 1..), 4), DType::F32), &mut total))?;
        assert_eq!(ahead.graph().nodes().any(|node| node.op() == "sin"), keeps_dead_code);
        let loader = Loader::new().backend(OwnExp(1.0)).backend(Closure(|graph| backend::native().compile(graph)));
        // SAFETY: this test wrote the bytes.
        let loaded = unsafe { loader.load_bytes(&bytes_of(ahead)?) }?;
        for rows in [1, 3] {
            let (x, expected) = (random(&[rows, 4], 1), body(&random(&[rows, 4], 1), &mut total.clone()));
            assert!(f.call((&x, &mut total))?.allclose(&expected, 1e-5, 1e-5)?);
            assert!(loaded.call::<_, Tensor>((&x, &mut total))?.allclose(&expected, 1e-5, 1e-5)?);
        }
        assert_eq!(total.item::<i64>()?, 4);
    }
    Ok(())
}

#[test]
fn a_users_back_end_is_the_one_that_runs_and_must_be_supplied() -> Result<()> {
    let (f, x) = (Compiler::new().backend(OwnExp(2.0)).compile(Tensor::exp), vector(&[0f32]));
    assert_eq!(f.call(&x)?.item::<f32>()?, 2.0);
    let bytes = bytes_of(f.aot_compile(&x)?)?;
    refused(Loader::new().recompile(tracekiln::Source::bytes(&bytes)), ErrorKind::Link, &["back end \"own exp\""]);
    Ok(())
}

#[test]
fn a_faulty_back_end_is_an_error() {
    let call = |backend| Compiler::new().backend(Closure(backend)).compile(Tensor::exp).call(&vector(&[0f32]));
    refused(call(|_| Err(Error::new(ErrorKind::Compile, "no such device"))), ErrorKind::Compile, &["no such device"]);
    refused(call(|graph| Ok(CompiledGraph::new(graph.clone(), |_, _| Ok(vec![])))), ErrorKind::Compile, &["0 outputs"]);
    refused(
        call(|graph| Ok(CompiledGraph::new(graph.clone(), |_, _| Ok(vec![random(&[2], 0)])))),
        ErrorKind::Compile,
        &["f32[2]", "f32[1]"],
    );
}

#[test]
fn a_back_end_that_compiles_another_graph_is_refused_by_the_loader_too() -> Result<()> {
    let other = |_: &Graph| backend::eager().compile(&compile(Tensor::exp).trace(&random(&[3], 0))?);
    let (x, why) = (vector(&[0f32]), ["back end \"closure\" compiled another graph"]);
    refused(Compiler::new().backend(Closure(other)).compile(Tensor::exp).call(&x), ErrorKind::Compile, &why);

    let honest = Compiler::new().backend(Closure(|graph| backend::eager().compile(graph)));
    let bytes = bytes_of(honest.compile(Tensor::exp).aot_compile(&x)?)?;
    let loader = Loader::new().backend(Closure(other));
    refused(loader.recompile(tracekiln::Source::bytes(&bytes)), ErrorKind::Compile, &why);
    Ok(())
}

#[test]
fn a_wrapped_back_end_gets_the_settings_of_the_call_on_any_thread() -> Result<()> {
    let elsewhere = Closure(|graph| {
        let native = backend::native().compile(graph)?;
        let run = move |_: &Graph, inputs: &Inputs<'_>| {
            std::thread::scope(|scope| scope.spawn(|| native.run(inputs)).join().unwrap())
        };
        Ok(CompiledGraph::new(graph.clone(), run))
    });
    let f = Compiler::new().backend(elsewhere).compile(Tensor::sqrt);
    let (result, profile) = tracekiln::debug::profile(|| f.call(&vector(&[4f32])));
    assert!(result?.item::<f32>()? == 2.0 && profile.kernels().len() == 1);
    refused(tracekiln::debug::check_nan(|| f.call(&vector(&[-4f32]))), ErrorKind::NotANumber, &["kernel 0 (sqrt)"]);
    Ok(())
}
