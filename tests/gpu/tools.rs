//! The tools for debugging, and the `tracekiln` command.

use std::path::Path;
use std::process::Command;

use tracekiln::prelude::*;
use tracekiln::{Gpu, Manifest, debug};

use crate::GPU;
use crate::common::{child, child_task, random, refused, vector};

#[test]
fn the_profile_has_each_kernel_with_its_line() -> Result<()> {
    let (function, x) = (compile(|x: &Tensor| x.matmul(x).softmax(-1)), random(&[40, 40], 0).to(GPU));
    let (outcome, profile) = debug::profile(|| (0..3).try_for_each(|_| function.call(&x).map(drop)));
    let product = profile.kernels().iter().find(|kernel| kernel.description.contains("tiles of")).unwrap();
    assert_eq!((profile.kernels().len(), product.launches, product.flops), (2, 3, 3.0 * 2.0 * 64_000.0));
    assert!(product.lines[0].contains("tools.rs"), "{profile}");
    outcome
}

#[test]
fn the_nan_check_names_the_op() {
    let (function, x) = (compile(|x: &Tensor| (x - 2).log().sum(..)), vector(&[3f32, 1.0]).to(GPU));
    refused(debug::check_nan(|| function.call(&x)), ErrorKind::NotANumber, &["log", "tools.rs"]);
}

#[test]
fn verify_and_minify_run_on_the_gpu() -> Result<()> {
    let (function, x) = (compile(|x: &Tensor| x.tanh().sum(0)), random(&[9, 5], 0).to(GPU));
    let (outcome, profile) = debug::profile(|| function.verify(&x));
    assert!(profile.kernels().iter().any(|kernel| kernel.description.contains("blocks")), "{profile}");
    assert!(function.minify(&x)?.is_none());
    outcome.map(drop)
}

#[test]
fn the_debug_folder_has_the_ptx_and_the_schedule() {
    if child_task().is_some() {
        return drop(compile(|x: &Tensor| x.softmax(0)).call(&random(&[9], 0).to(GPU)).unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = child("tools::the_debug_folder_has_the_ptx_and_the_schedule", "");
    assert!(command.env("TRACEKILN_DEBUG", folder.path()).output().unwrap().status.success());
    let text = text_in(folder.path());
    assert!(text.contains(".visible .entry") && text.contains("threads to a row"), "{text}");
    assert!(!text.contains(r"\t"), "the PTX must be fit for ptxas as it is: {text}");
}

fn text_in(path: &Path) -> String {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| text_in(&entry.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path).unwrap_or_default(),
    }
}

#[test]
fn the_command_knows_gpus() -> Result<()> {
    let (folder, weight) = (tempfile::tempdir().unwrap(), random(&[4, 8], 0));
    let (path, example) = (folder.path().join("f.kiln"), Tensor::fake((Dim::dynamic("rows", 1..), 8), DType::F32));
    compile(|x: &Tensor| x.linear(&weight, None).relu()).aot_compile(&example)?.save(&path)?;
    tracekiln::save_safetensors(folder.path().join("x.safetensors"), [("x", random(&[3, 8], 1))])?;
    // The packed tests bring the command along.
    let beside = std::env::current_exe().unwrap().with_file_name("tracekiln");
    let program = if beside.exists() { beside } else { env!("CARGO_BIN_EXE_tracekiln").into() };
    let run = |line: &str, part: &str| {
        let output = Command::new(&program).args(line.split(' ')).current_dir(&folder).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains(part), "{line}: {part:?} is not in:\n{text}");
        output.status.success()
    };
    assert!(run("retarget f.kiln --gpus sm_80,sm_90a --output f.kiln", "sm_90a"));
    assert_eq!(Manifest::read(&path)?.gpus(), [Gpu::Sm80, Gpu::Sm90a]);
    assert!(run("inspect f.kiln", "sm_80"));
    assert!(run("run f.kiln x.safetensors --device cuda --output y.safetensors", ""));
    let got = tracekiln::load_safetensors(folder.path().join("y.safetensors"))?.into_values().next().unwrap();
    assert!(got.allclose(&random(&[3, 8], 1).linear(&weight, None).relu(), 1e-5, 1e-5)?);
    assert!(run("bench f.kiln --device cuda --size rows=5 --seconds 0.05", "tiles of"));
    assert!(run("verify f.kiln x.safetensors --device cuda", "compiled code is within"));
    assert!(run("report f.kiln --output f.html", ""));
    assert!(text_in(&folder.path().join("f.html")).contains(".visible .entry"));
    assert!(run("retarget f.kiln --no-gpus --output plain.kiln", ""));
    assert_eq!(Manifest::read(folder.path().join("plain.kiln"))?.gpus(), []);
    assert!(!run("run f.kiln x.safetensors --device cuda:99", "there is no cuda:99"));
    Ok(())
}

/// Whatever wins, the artifact gives the same results, near the sizes that were tuned and far from them.
#[test]
fn autotuning_tries_other_kernels_and_stores_what_it_chose() -> Result<()> {
    use std::sync::{Arc, Mutex};

    let weight = crate::agreement::whole(&[40, 48], DType::BF16, 1);
    let model = |x: &Tensor| x.linear(&weight, None).cast(DType::F32).amax(-1);
    let rows_of = |rows: usize| crate::agreement::whole(&[rows, 48], DType::BF16, 0).to(GPU);
    let last = Arc::new(Mutex::new(None));
    let report = Arc::clone(&last);
    let tuning = tracekiln::Autotune::within(std::time::Duration::from_secs(60))
        .on_progress(move |progress| *report.lock().unwrap() = Some(progress));
    let build = |compiler: Compiler| compiler.compile(model).aot_compile(&rows_of(20).mark_dynamic(0));
    let (plain, tuned) = (build(Compiler::new())?, crate::common::reloaded(&build(Compiler::new().autotune(tuning))?)?);

    let progress = last.lock().unwrap().expect("it reports");
    assert!(progress.finished && progress.trials > 100, "{progress}");
    for rows in [20, 30, 2, 300] {
        let x = rows_of(rows);
        let [(expected, usual), (got, chosen)] = [&plain, &tuned].map(|own| {
            let (result, profile) = tracekiln::debug::profile(|| own.call::<_, Tensor>(&x));
            let mut kernels: Vec<String> = profile.kernels().iter().map(|kernel| kernel.description.clone()).collect();
            kernels.sort();
            (result, kernels)
        });
        assert!(got?.allclose(&expected?, 0.0, 0.0)?);
        let is_near = (10..=40).contains(&rows);
        assert_eq!(usual != chosen, is_near && progress.improved > 0, "at {rows} rows, {usual:?} became {chosen:?}");
    }
    Ok(())
}

#[test]
fn a_profile_has_one_entry_for_a_kernel_at_all_its_sizes() -> Result<()> {
    let f = compile(|x: &Tensor| x.exp()).aot_compile(&Tensor::fake((Dim::dynamic("length", 1..),), DType::F32))?;
    let inputs = [1001, 3001, 5001].map(|length| random(&[length], 0).to(GPU));
    let (outcome, profile) = debug::profile(|| inputs.iter().try_for_each(|x| f.call::<_, Tensor>(x).map(drop)));
    assert_eq!(profile.kernels().iter().map(|kernel| kernel.launches).collect::<Vec<_>>(), [3], "{profile}");
    outcome
}
