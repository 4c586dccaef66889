//! Faults that are planted in a back end are located, shrunk, and written down as tests.

mod common;
#[path = "common/faulty.rs"]
mod faulty;
#[path = "common/primitives.rs"]
mod primitives;

use std::path::{Path, PathBuf};
use std::process::Command;

use common::*;
use faulty::{Digest, Faulty};
use tracekiln::debug::{Reproduction, check_nan};
use tracekiln::prelude::*;

const PLANTED_LINE: u32 = line!() + 9;

/// Over 500 ops. The first `erf` is harmless.
fn model(x: &Tensor) -> Tensor {
    let weight = Tensor::from_vec((0..256).map(|at| (at % 7 - 3) as f32 / 20.0).collect(), [16, 16]);
    let layer = |x: Tensor, _| (x.matmul(&weight).tanh() * 0.1 + &x - x.softmax(-1) * 0.1).flip(0);
    let x = (0..17).fold(x.erf(), layer);
    let wave = x.sin();
    let shift = x.cos() * 0.1;
    let planted = wave.erf();
    (0..10).fold(planted + shift + x, layer)
}

fn backend(expression: &str) -> String {
    let module = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/common/faulty.rs");
    format!("Compiler::new().backend({{ #[path = {module:?}] mod faulty; faulty::{expression} }})")
}

/// Builds one test program from the files, against the library that this one is linked with.
fn build(folder: &Path, names: &[String]) -> PathBuf {
    let (root, program) = (folder.join("root.rs"), folder.join("root"));
    std::fs::write(&root, names.iter().map(|name| format!("mod {name};\n")).collect::<String>()).unwrap();
    let deps = std::env::current_exe().unwrap().parent().unwrap().to_path_buf();
    let mut libraries: Vec<PathBuf> = deps.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    libraries.retain(|path| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libtracekiln-") && name.ends_with(".rlib")
    });
    // Any that is newer than the one linked here is of the same source, but may lack the compiler.
    libraries.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().modified().unwrap()));
    let mut errors = String::new();
    for library in libraries {
        let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
        rustc.args(["--test", "--edition=2024", "-Dwarnings", "-Cstrip=debuginfo", "-L"]).arg(&deps);
        let built = rustc
            .arg(format!("--extern=tracekiln={}", library.display()))
            .arg(&root)
            .arg("-o")
            .arg(&program)
            .output()
            .unwrap();
        if built.status.success() {
            return program;
        }
        errors += &String::from_utf8_lossy(&built.stderr);
    }
    panic!("the written tests do not compile:\n{errors}");
}

/// How the test in the module `name` ends, and what it prints.
fn failure_of(program: &Path, name: &str) -> String {
    let output = Command::new(program).args([&format!("{name}::reproduction"), "--exact"]).output().unwrap();
    assert!(!output.status.success(), "{name} passes");
    format!("{}\n{}", output.status, String::from_utf8_lossy(&output.stdout))
}

fn shrunk(fault: Faulty) -> Result<Reproduction> {
    let (function, x) = (Compiler::new().backend(fault).compile(model), random(&[24, 16], 0));
    assert!(function.trace(&x)?.nodes().filter(|node| !node.operands().is_empty()).count() >= 500);
    Ok(function.minify(&x)?.expect("there is a fault"))
}

#[test]
fn each_fault_shrinks_to_its_two_ops_and_a_test_that_fails_for_it() -> Result<()> {
    let faults = [
        (Faulty::WrongOp, "`erf` is the first op to diverge"),
        (Faulty::WrongWhenFused, "only when it is fused"),
        (Faulty::FailsToCompile, "a planted refusal"),
        (Faulty::Panics, "a planted panic"),
        (Faulty::MakesNan, "is NaN, where eager mode gives"),
        #[cfg(unix)]
        (Faulty::Crashes, "SIGABRT"),
    ];
    let (folder, names) = (tempfile::tempdir().unwrap(), faults.map(|(fault, _)| format!("{fault:?}").to_lowercase()));
    for ((fault, symptom), name) in faults.iter().zip(&names) {
        let reproduction = shrunk(*fault)?;
        let last = reproduction.graph().nodes().last().unwrap();
        assert_eq!(
            (reproduction.op_count(), last.op(), last.location()),
            (2, "erf".into(), (file!(), PLANTED_LINE)),
            "{reproduction}"
        );
        let least = if *fault == Faulty::FailsToCompile { "f32[1, 1]" } else { "f32[1, 5]" };
        let text = reproduction.to_string().replace("f32[5, 1]", "f32[1, 5]");
        assert!(text.contains(symptom) && text.contains(least), "{text}");
        reproduction
            .with_compiler(backend(&format!("Faulty::{fault:?}")))
            .save_test(folder.path().join(format!("{name}.rs")))?;
    }
    let program = build(folder.path(), &names);
    for ((_, symptom), name) in faults.iter().zip(&names) {
        let failure = failure_of(&program, name);
        assert!(failure.contains(symptom), "{name}: {failure}");
    }
    Ok(())
}

#[test]
fn verify_names_the_first_op_that_diverges() {
    let x = random(&[24, 16], 0);
    for (fault, detail) in
        [(Faulty::WrongOp, "diverge: element"), (Faulty::WrongWhenFused, "fused"), (Faulty::MakesNan, "NaN")]
    {
        let error = Compiler::new().backend(fault).compile(model).verify(&x).unwrap_err();
        assert_eq!(error.location(), Some((file!(), PLANTED_LINE)), "{error}");
        refused::<()>(Err(error), ErrorKind::Divergence, &["`erf`", detail]);
    }
    let with_nan = Compiler::new().backend(Faulty::MakesNan).compile(model);
    refused(check_nan(|| with_nan.call(&x)), ErrorKind::NotANumber, &["output 0", "eager mode has none"]);
}

#[test]
fn a_fault_is_found_in_a_branch_after_a_break_and_in_a_backward_half() -> Result<()> {
    let (compiler, x) = (Compiler::new().backend(Faulty::WrongOp), random(&[9], 0));
    let broken = compiler.compile(|x: &Tensor| Ok(if x.abs().sum(..).gt(0.0).item()? { x.sin().erf() } else { -x }));
    refused(broken.verify(&x), ErrorKind::Divergence, &["`erf`"]);
    assert_eq!(broken.minify(&x)?.unwrap().op_count(), 2);

    let identity = Builtin::register("identity", |types| Ok(types.to_vec()), |operands| Ok(operands.to_vec()))?;
    let identity = identity.register_derivative(|op| Ok(vec![Some(op.gradients[0].sin().erf())]))?;
    let tracked = compiler.compile(|x: &Tensor| identity.call::<Tensor>(&[x]));
    assert_eq!(tracked.verify(&x)?.graphs, 1);
    refused(tracked.verify(&x.requires_grad()), ErrorKind::Divergence, &["`erf`"]);

    let branch = Compiler::new()
        .backend(Digest(&["erf"]))
        .compile(|x: &Tensor| cond(&x.sum(..).gt(0.0), || x.exp().erf(), || -x));
    assert_eq!(branch.minify(&x)?.unwrap().op_count(), 1);
    Ok(())
}

#[test]
fn a_function_with_no_fault_has_nothing_to_shrink() -> Result<()> {
    let (function, x) = (compile(|x: &Tensor| x.matmul(x).sin().erf()), random(&[64, 64], 0));
    assert!(function.minify(&x)?.is_none() && function.aot_compile(&x)?.minify(&x)?.is_none());
    Ok(())
}

/// The back end fails only while the graph has each of the needles, so the test that is written has each.
#[test]
fn the_written_test_computes_the_same_for_every_primitive() -> Result<()> {
    const NEEDLES: &[&str] = &[
        "  size ",
        "= size(",
        "iota",
        "constant",
        "neg(",
        "not(",
        "erfinv(",
        "sub(",
        "div(",
        "floordiv(",
        "remainder(",
        "fmod(",
        "pow(",
        "minimum(",
        "atan2(",
        "logaddexp(",
        "xor(",
        "shiftright(",
        "le(",
        "select(",
        "bf16[",
        "u8[",
        "reshape(",
        "permute(",
        "broadcast(",
        "start=1)",
        "step=2)",
        "step=-1",
        "dilation=2",
        "fill=-inf",
        "concat(",
        "sum(",
        "prod(",
        "min(%",
        "max(%",
        "op=add",
        "op=mul",
        "op=logaddexp",
        "op=maximum",
        "op=minimum",
        "descending=true",
        "contract(",
        "gather(",
        "scatter(",
        "cond(",
        "while(",
    ];
    let x = random(&[5, 6], 0).mark_dynamic(0);
    let index = Tensor::randint(0, 6, [5, 6], DType::I64, 1).mark_dynamic(0);
    let function = Compiler::new().backend(Digest(NEEDLES)).compile(primitives::every_primitive);
    let graph = function.trace((&x, &index))?.to_string();
    assert_eq!(NEEDLES.iter().find(|&needle| !graph.contains(needle)), None);
    let reproduction = function.minify((&x, &index))?.expect("the graph has each needle");
    let text = reproduction.to_string();
    let digest = &text[text.find("<digest").unwrap()..=text.find('>').unwrap()];

    let folder = tempfile::tempdir().unwrap();
    reproduction.with_compiler(backend("Digest(&[])")).save_test(folder.path().join("all.rs"))?;
    let failure = failure_of(&build(folder.path(), &["all".into()]), "all");
    assert!(failure.contains(digest), "{failure}\n{}", std::fs::read_to_string(folder.path().join("all.rs")).unwrap());
    Ok(())
}

#[test]
fn sizes_from_data_are_shrunk_away_or_written_down() -> Result<()> {
    let function = |x: &Tensor| {
        let long =
            (0..4).fold(x.clone(), |x, _| Tensor::cat(&[x.pad([1.into(), x.size(0) % 3], 1), x.slice(0, 1, -1, 3)], 0));
        long.masked_select(&long.gt(0)).narrow(0, 1, 6).sin().erf()
    };
    let (x, wrong) = (random(&[9], 0).mark_dynamic(0), Compiler::new().backend(Faulty::WrongOp).compile(function));
    refused(wrong.verify(&x), ErrorKind::Divergence, &["`erf`"]);
    assert_eq!(wrong.minify(&x)?.unwrap().op_count(), 2);

    let needs_both = Compiler::new().backend(Digest(&["= read_size(", " is ", "erf("])).compile(function);
    let reproduction = needs_both.minify(&x)?.expect("the graph has each needle");
    let text = reproduction.to_string();
    let digest = &text[text.find("<digest").unwrap()..=text.find('>').unwrap()];
    let folder = tempfile::tempdir().unwrap();
    reproduction.with_compiler(backend("Digest(&[])")).save_test(folder.path().join("sizes.rs"))?;
    let failure = failure_of(&build(folder.path(), &["sizes".into()]), "sizes");
    assert!(
        failure.contains(digest),
        "{failure}\n{}",
        std::fs::read_to_string(folder.path().join("sizes.rs")).unwrap()
    );
    Ok(())
}
