//! Files that this version did not write, with checksums that fit. `recompile` is safe on any bytes, and `load` passes
//! over code that it cannot use.

mod common;
#[path = "common/forged.rs"]
mod forged;

use common::*;
use forged::Forgery;
use serde_json::Value;
use tracekiln::prelude::*;
use tracekiln::{Loader, Source, Target};

impl Forgery {
    fn of(function: AotFunction) -> Forgery {
        let mut file = Vec::new();
        function.write(&mut file).unwrap();
        Forgery::open(&file)
    }

    fn variant(&mut self) -> &mut Value {
        &mut self.manifest["functions"][0]["variants"][0]
    }

    fn graph(&mut self) -> Vec<u8> {
        let section = self.variant()["graph"].clone();
        self.read(&section)
    }

    fn with_graph(mut self, graph: &[u8]) -> Forgery {
        self.variant()["graph"] = self.append(graph);
        self
    }

    fn recompile(&self) -> Result<AotFunction> {
        Loader::new().recompile(Source::bytes(&self.bytes()))
    }
}

fn original() -> (Forgery, Tensor) {
    let weight = random(&[9, 4], 0);
    let f = compile(|x: &Tensor| x.narrow(0, 1, x.size(0) / 2).flip(1).linear(&weight, None).amax(0));
    (Forgery::of(f.aot_compile(&Tensor::fake((Dim::dynamic("n", 2..=9), 4), DType::F32)).unwrap()), random(&[5, 4], 1))
}

#[test]
fn a_changed_graph_is_refused_or_is_a_valid_one() {
    let (mut forgery, x) = original();
    let (graph, mut refusals) = (forgery.graph(), 0);
    // Bytes of text are names and lines, which change nothing.
    for (at, change) in (0..graph.len()).filter(|&at| graph[at] < b' ').flat_map(|at| [(at, 1), (at, 2), (at, 255)]) {
        let mut changed = graph.clone();
        changed[at] = changed[at].wrapping_add(change);
        match forgery.clone().with_graph(&changed).recompile() {
            // The same graph in eager mode, where a wrong index would panic, is the judge.
            Ok(function) => {
                let mut replayed = forgery.clone().with_graph(&changed);
                replayed.variant()["backend"] = "eager".into();
                match (function.call::<_, Tensor>(&x), replayed.recompile().unwrap().call::<_, Tensor>(&x)) {
                    (Ok(got), Ok(expected)) => assert!(got.allclose(&expected, 1e-5, 1e-5).unwrap(), "byte {at}"),
                    (got, expected) => assert_eq!(got.err().map(|e| e.kind()), expected.err().map(|e| e.kind())),
                }
            }
            Err(error) => {
                assert!(matches!(error.kind(), ErrorKind::Format | ErrorKind::Limit), "{error:?}");
                refusals += 1;
            }
        }
    }
    assert!(refusals > 500, "{refusals}");
}

#[test]
fn a_manifest_that_lies_is_refused() {
    let lie = |change: fn(&mut Forgery)| {
        let (mut forgery, _) = original();
        change(&mut forgery);
        forgery.recompile()
    };
    lie(|_| {}).unwrap();
    refused(
        lie(|f| f.manifest["weights"][0]["shape"] = serde_json::json!([1, 2, 16])),
        ErrorKind::Format,
        &["takes 128 bytes"],
    );
    refused(
        lie(|f| f.manifest["weights"][0]["shape"] = serde_json::json!([2, 2, 16])),
        ErrorKind::Format,
        &["invalid graph", "f32[2, 2, 16]"],
    );
    refused(lie(|f| f.manifest["weights"][0]["shape"] = serde_json::json!([u64::MAX, 2])), ErrorKind::Limit, &["2^48"]);
    refused(
        lie(|f| f.manifest["weights"][0]["section"]["offset"] = u64::MAX.into()),
        ErrorKind::Format,
        &["cut short"],
    );
    refused(lie(|f| f.variant()["constants"] = serde_json::json!([7])), ErrorKind::Format, &["weight"]);
    let views = |f: &mut Forgery| f.variant()["packed"][0]["views"] = serde_json::json!([{"permute": [0, 0]}]);
    refused(lie(views), ErrorKind::Format, &["constant #0", "is no view of [9, 4]"]);
    refused(lie(|f| f.variant()["packed"][0]["constant"] = 7.into()), ErrorKind::Format, &["constant #7"]);
    refused(lie(|f| f.variant()["packed"] = serde_json::json!([])), ErrorKind::Format, &["f32[1, 4, 16]"]);
    refused(lie(|f| f.variant()["reads"] = serde_json::json!([0])), ErrorKind::Format, &["globals"]);
    refused(lie(|f| f.magic_and_version[8] = 9), ErrorKind::Format, &["version 9"]);
}

#[test]
fn endless_nesting_is_refused_before_the_stack_ends() {
    // No symbols, no argument tokens or tensors, and one `Dim`: a sum of one term of one division, of a sum of ...
    let graph = [vec![0, 0, 0, 1], [1, 1, 1, 1].repeat(100_000)].concat();
    refused(original().0.with_graph(&graph).recompile(), ErrorKind::Format, &["nested too deep"]);
}

/// Loads a function of one `f32[4, 4]` after `change` has been made to each of its programs.
fn recovers_from(function: fn(&Tensor) -> Tensor, change: impl Fn(&mut Vec<u8>)) -> Result<()> {
    let x = random(&[4, 4], 0);
    let honest = Forgery::of(compile(function).aot_compile(&x)?);
    let mut forgery = honest.clone();
    forgery.change_programs(change);
    // SAFETY: no program of the file can be decoded, so none runs.
    let loaded = unsafe { Loader::new().load_bytes(&forgery.bytes()) }?;
    assert!(loaded.call::<_, Tensor>(&x)?.allclose(&function(&x), 1e-5, 1e-6)?);
    // Only code that was compiled again can be saved as the very program that the file had at first.
    assert!(Forgery::of(loaded).bytes() == honest.bytes());
    Ok(())
}

/// Sets the byte that is `offset` into the last occurrence of `pattern`.
fn patch(program: &mut [u8], pattern: &[u8], offset: usize, byte: u8) {
    let start = program.windows(pattern.len()).rposition(|window| window == pattern).expect("the pattern is there");
    program[start + offset] = byte;
}

#[test]
fn a_program_with_an_unknown_stage_is_compiled_again() -> Result<()> {
    // No scratch, and one stage: a loop, whose routine 0 has the two operands that the plan holds.
    recovers_from(Tensor::exp, |program| patch(program, &[0, 1, 0, 0, 2, 0, 0, 0, 1], 2, 9))
}

#[test]
fn a_product_of_dtypes_that_the_gemm_cannot_read_is_compiled_again() -> Result<()> {
    const F64: u8 = 8;
    // Each matrix is the held tensor 0, of f32, at the constant offset 0. Then the left one has one axis for its rows,
    // and the right one is strided.
    recovers_from(|x| x.matmul(x), |program| patch(program, &[0, 0, 7, 0, 0, 1], 2, F64))?;
    recovers_from(|x| x.matmul(x), |program| patch(program, &[0, 0, 7, 0, 0, 0], 2, F64))
}

#[test]
fn only_the_program_that_runs_is_decoded() -> Result<()> {
    let (x, host) = (random(&[4], 0), Target::host()?);
    let foreign = if host == Target::Aarch64 { Target::X86_64V2 } else { Target::Aarch64 };
    let mut forgery = Forgery::of(Compiler::new().targets([host, foreign]).compile(Tensor::exp).aot_compile(&x)?);
    let rubbish = forgery.append(b"no program");
    let programs = forgery.variant()["programs"].as_array_mut().unwrap();
    programs.retain(|program| program["target"] == host.to_string());
    for target in [foreign.to_string(), "a later target".into()] {
        programs.push(serde_json::json!({"target": target, "section": rubbish}));
    }
    forgery.manifest["targets"].as_array_mut().unwrap().push("a later target".into());

    // SAFETY: the program for this machine is the compiler's.
    let loaded = unsafe { Loader::new().load_bytes(&forgery.bytes()) }?;
    assert!(loaded.call::<_, Tensor>(&x)?.allclose(&x.exp(), 1e-5, 1e-6)?);
    assert_eq!(Forgery::of(loaded).manifest["targets"], serde_json::json!([host.to_string()]));
    Ok(())
}
