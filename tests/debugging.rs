//! Logs, the debug folder, `explain`, `verify`, the NaN check and the profile.

mod common;

use std::path::Path;

use common::*;
use tracekiln::debug::{check_nan, profile};
use tracekiln::prelude::*;

fn here(line: u32) -> String {
    format!("{}:{line}", file!())
}

const BRANCHING_LINE: u32 = line!() + 2;
fn branching(x: &Tensor) -> Result<Tensor> {
    let is_large = x.sum(..).gt(0.0).item::<bool>()?;
    let scores = x.exp() * if is_large { 2.0 } else { 3.0 };
    Ok(x.narrow(0, 0, 3).matmul(&scores.t()))
}

/// What a child does: two traces with a break in each, through the disk cache, and a profile.
fn work(folder: &Path) -> Result<()> {
    let f = Compiler::new().cache_dir(folder.join("cache")).compile(branching);
    f.call(&Tensor::ones([4, 64], DType::F32))?;
    f.call(&Tensor::ones([700, 64], DType::F32))?;
    profile(|| f.call(&Tensor::ones([9000, 64], DType::F32))).0?;
    let threads = std::fs::read_dir("/proc/self/task").map_or(0, Iterator::count);
    eprintln!("process {} has {threads} threads", std::process::id());
    Ok(())
}

/// What it writes to stderr, with these variables set.
fn stderr_of(folder: &Path, variables: &[(&str, &str)]) -> String {
    let output =
        child("switches_are_silent_until_they_are_set", folder).envs(variables.iter().copied()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
fn has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

#[test]
fn switches_are_silent_until_they_are_set() -> Result<()> {
    if let Some(folder) = child_task() {
        return work(&folder);
    }
    assert!(!stderr_of(tempfile::tempdir().unwrap().path(), &[]).contains("tracekiln"));
    Ok(())
}

#[test]
fn each_topic_is_logged_with_no_subscriber() {
    let folder = tempfile::tempdir().unwrap();
    let log = |topics| stderr_of(folder.path(), &[("TRACEKILN_LOG", topics)]);
    let some = log("recompiles, guards,gaurds");
    has(
        &some,
        &["[recompiles] call at tests/debugging.rs", "has shape [700, 64]", "[guards] (f32[", ">= 3, for narrow"],
    );
    has(
        &some,
        &["names \"gaurds\", but the topics are graph, guards, recompiles, graph_breaks, schedule, output_code, cache"],
    );
    assert!(!some.contains("[graph]") && !some.contains("[cache]"));
    let breaks = format!("[graph_breaks] item at {} reads", here(BRANCHING_LINE));
    has(
        &log("all"),
        &[
            "[graph] as traced",
            "[graph] after the passes",
            &breaks,
            "kernel 0, for each",
            "[output_code]",
            "[cache] hit",
        ],
    );
}

#[test]
fn a_subscriber_gets_each_target_and_a_span_for_each_stage() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut outcome = Ok(());
    let (events, spans) = traces_of(|| outcome = work(folder.path()));
    for topic in ["graph", "guards", "recompiles", "graph_breaks", "schedule", "output_code", "cache"] {
        assert!(events.iter().any(|(target, ..)| *target == format!("tracekiln::{topic}")), "{topic}");
    }
    assert!(
        ["trace", "passes", "schedule", "memory", "lower", "codegen", "place"]
            .iter()
            .all(|stage| spans.contains(stage))
    );
    outcome
}

#[test]
fn the_debug_folder_has_each_stage_of_each_graph() {
    let folder = tempfile::tempdir().unwrap();
    let (debug, target) = (folder.path().join("deep/debug"), tracekiln::Target::host().unwrap());
    stderr_of(folder.path(), &[("TRACEKILN_DEBUG", debug.to_str().unwrap())]);
    let read = |name: &str| std::fs::read_to_string(debug.join(name)).unwrap();
    has(&read("graph-1/graph.txt"), &["exp(", &here(BRANCHING_LINE + 1)]);
    has(&read("graph-1/optimized.txt"), &["contract("]);
    has(&read("graph-3/guards.txt"), &[">= 3"]);
    has(&read("graph-1/schedule.txt"), &["kernel 1", "right-hand matrix"]);
    has(&read("graph-1/kernels.ir"), &["mul_add", "a0.f32["]);
    has(&read(&format!("graph-1/{target}.clif")), &["function", "block0"]);
    has(&read(&format!("graph-1/{target}.s")), &["routine 0", "ret"]);
    has(&read("graph-1/times.txt"), &["trace", "passes", "schedule", "codegen", " ms"]);
    has(&read("log.txt"), &["recompiles: ", "graph_breaks: ", "cache: miss"]);
    has(&read("profile.json"), &["traceEvents"]);

    // A second process adds to it, and a folder that cannot be made fails nothing.
    stderr_of(folder.path(), &[("TRACEKILN_DEBUG", debug.to_str().unwrap())]);
    assert!(debug.join("graph-7").is_dir());
    let complaint = stderr_of(folder.path(), &[("TRACEKILN_DEBUG", debug.join("log.txt").to_str().unwrap())]);
    assert_eq!(complaint.matches("TRACEKILN_DEBUG: cannot write").count(), 1, "{complaint}");
}

#[test]
#[cfg(target_os = "linux")]
fn one_thread_starts_no_pool_and_the_perf_map_names_the_loops() {
    let folder = tempfile::tempdir().unwrap();
    let run = |switch| {
        let report = stderr_of(folder.path(), &[(switch, "1"), ("RAYON_NUM_THREADS", "4")]);
        let numbers: Vec<u32> = report.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        (numbers[0], numbers[1])
    };
    let ((_, alone), (process, shared)) = (run("TRACEKILN_ONE_THREAD"), run("TRACEKILN_PERF_MAP"));
    assert_eq!(shared, alone + 4);
    let path = format!("/tmp/perf-{process}.map");
    let map = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    has(&map, &[&format!("tracekiln: exp mul at {}", here(BRANCHING_LINE + 1))]);
    assert!(
        map.lines()
            .all(|line| line.split(' ').take(2).all(|number| u64::from_str_radix(number, 16).is_ok_and(|n| n > 0)))
    );
}

#[test]
fn explain_gives_the_line_of_each_break_guard_recompile_and_kernel() -> Result<()> {
    let f = compile(branching);
    has(&f.explain().to_string(), &["call the function first"]);
    f.call(&Tensor::ones([4, 8], DType::F32))?;
    f.call(&Tensor::ones([5, 8], DType::F32))?;
    let (text, second_call) = (f.explain().to_string(), line!() - 1);
    has(&text, &["4 graphs, ", "2 breaks, 1 recompile", &format!("recompile: call at {}", here(second_call))]);
    has(&text, &[&format!("graph 0 ends, since item at {}", here(BRANCHING_LINE))]);
    has(
        &text,
        &[
            &format!(">= 3, for narrow at {}", here(BRANCHING_LINE + 2)),
            &format!("from exp at {}", here(BRANCHING_LINE + 1)),
        ],
    );
    has(&text, &["`contract` (kernel 1, matmul at", "is not fused with `mul` (kernel 0, ", "whole right-hand matrix"]);
    assert!(!text.contains("%0") && format!("{:#}", f.explain()).contains("%0"));

    let reason = |function: fn(&Tensor) -> Tensor| {
        Ok(compile(function).aot_compile(&random(&[32, 32], 0))?.explain().to_string())
    };
    has(&reason(|x| x.softmax(-1).sum(0))?, &["same rows"]);
    has(&reason(|x| x.softmax(-1).narrow(1, 0, 20).sum(0))?, &["same rows"]);
    has(&reason(|x| x.softmax(-1).sum(-1).flip(0) + x.sum(-1))?, &["more than the same row"]);
    has(&reason(|x| x.exp().argsort(1, false))?, &["whole tensors"]);

    let inside = compile(|x: &Tensor| cond(&x.gt(0), || Tensor::scalar(x.item::<i64>().unwrap_or(0)), || x.clone()));
    inside.call(&Tensor::scalar(1i64))?;
    has(&inside.explain().to_string(), &["runs eagerly", "inside a branch"]);
    refused(inside.verify(&Tensor::scalar(1i64)), ErrorKind::GraphBreak, &["runs eagerly"]);
    Ok(())
}

#[test]
fn verify_passes_right_code_and_changes_nothing() -> Result<()> {
    let (calls, weight) = (Global::new("calls", Tensor::scalar(0i64)), random(&[96, 96], 1));
    let f = compile(|state: &mut Tensor, x: &Tensor| {
        calls.set(calls.get() + 1);
        *state = &*state + x.linear(&weight.cast(x.dtype()), None).gelu();
        let masked = x.masked_fill(&x.lt(-1.0), x.dtype().least());
        (masked.softmax(-1), masked, x.log(), x.argmax(-1), state.sum(..))
    });
    for dtype in [DType::F32, DType::F64, DType::F16, DType::BF16] {
        let (x, mut state) = (random(&[33, 96], 0).cast(dtype), Tensor::zeros([33, 96], dtype));
        let verified = f.verify((&mut state, &x))?;
        assert_eq!(
            (verified.compiled_error > 1e-9, verified.eager_error > 1e-9),
            (dtype != DType::F64, dtype != DType::F64)
        );
        assert_eq!(reloaded(&f.aot_compile((&mut state, &x))?)?.verify((&mut state, &x))?.graphs, 1);
        assert_eq!((state.count_nonzero(..).item::<i64>()?, calls.get().item::<i64>()?, f.stats().traces), (0, 0, 0));
    }
    let (x, square) = (random(&[8, 8], 0).requires_grad(), compile(|x: &Tensor| x.matmul(x).softmax(0)));
    assert_eq!((square.verify(&x)?.graphs, square.aot_compile(&x)?.verify(&x)?.graphs), (2, 2));
    Ok(())
}

#[test]
fn verify_tells_a_closure_that_traces_otherwise_and_magnified_rounding() {
    let x = random(&[4096], 0);
    let two_faced = compile(|x: &Tensor| if tracekiln::is_compiling() { x * 2.0 } else { x * 3.0 });
    refused(two_faced.verify(&x), ErrorKind::Divergence, &["does something else when it is traced"]);
    // Eager mode rounds tanh once, as the cast does, so the difference is nothing but for compiled code.
    let magnified = compile(|x: &Tensor| x.tanh().ne(x.cast(DType::F64).tanh().cast(DType::F32)));
    refused(magnified.verify(&x), ErrorKind::Divergence, &["`ne`", "magnifies rounding"]);
    refused(magnified.minify(&x), ErrorKind::Divergence, &["no fault to shrink"]);
}

#[test]
fn the_nan_check_names_the_kernel_and_the_line() -> Result<()> {
    let body = |state: &mut Tensor, x: &Tensor| {
        let harmless = x.gt(0.0).where_cond(x.log(), 0.0);
        let centred = &harmless - harmless.mean_keepdim(0);
        let roots = centred.sqrt();
        *state = &*state + x.matmul(&(roots * 2.0).t());
    };
    let (f, x, roots_line) = (compile(body), random(&[8, 8], 0), line!() - 3);
    let mut state = Tensor::zeros([8, 8], DType::F32);
    let loaded = reloaded(&f.aot_compile((&mut state, &x))?)?;
    for error in [
        check_nan(|| f.call((&mut state, &x))).unwrap_err(),
        check_nan(|| loaded.call::<_, ()>((&mut state, &x))).unwrap_err(),
    ] {
        assert_eq!(error.location(), Some((file!(), roots_line)));
        refused::<()>(Err(error), ErrorKind::NotANumber, &["kernel 1 (sum div sub sqrt mul)", "`sqrt` made"]);
    }
    assert_eq!(state.to_vec::<f32>()?, [0.0; 64]);
    f.call((&mut state, &x))?;
    refused(check_nan(|| f.call((&mut state, &x.ones_like()))), ErrorKind::NotANumber, &["came in with args.0"]);

    let looping = compile(|x: &Tensor| while_loop(x.cast(DType::BF16), |x| x.amax(..).gt(-9.0), |x| x.log()));
    refused(check_nan(|| looping.call(&x.abs())), ErrorKind::NotANumber, &["`log` made"]);
    let wide = compile(|x: &Tensor| x.cast(DType::F64).matmul(&x.cast(DType::F64)));
    assert!(check_nan(|| wide.call(&x))?.allclose(&wide.call(&x)?, 0.0, 0.0)?);
    refused(check_nan(|| wide.call(&(&x / 0.0))), ErrorKind::NotANumber, &["`contract` made"]);
    Ok(())
}

#[test]
fn a_profile_counts_each_kernel_and_saves_a_chrome_trace() -> Result<()> {
    let (f, x, line) = (compile(|x: &Tensor| x.matmul(&x.exp())), random(&[32, 32], 0), line!());
    f.call(&x)?;
    let (outcome, profile) = profile(|| (0..3).try_for_each(|_| f.call(&x).map(drop)));
    let mut totals: Vec<_> =
        profile.kernels().iter().map(|own| (own.launches, own.flops as i64, own.bytes as i64)).collect();
    totals.sort();
    assert_eq!(totals, [(3, 0, 3 * 2 * 4096), (3, 3 * 2 * 32 * 32 * 32, 3 * 3 * 4096)]);
    has(&profile.to_string(), &["GFLOP/s", "GB/s", "loop over 32: exp", &here(line)]);

    let file = tempfile::NamedTempFile::new().unwrap();
    profile.save_trace(file.path())?;
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let names: Vec<&str> = events.iter().map(|event| event["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["profile", "exp", "matmul", "exp", "matmul", "exp", "matmul"]);
    assert!(events.iter().all(|event| event["ph"] == "X" && event["dur"].as_f64() > Some(0.0)));
    assert!(events.is_sorted_by(|a, b| a["ts"].as_f64() < b["ts"].as_f64()));
    outcome
}

#[test]
fn a_profile_gives_each_stage_its_share_and_explain_folds_repeats() -> Result<()> {
    let weight = random(&[64, 64], 1);
    let f = compile(|x: &Tensor| (0..4).fold(x.clone(), |x, _| x.linear(&weight, None).softmax(-1).t()));
    let (outcome, profile) = profile(|| f.call(&weight));
    let text = profile.to_string();
    let shares = text
        .lines()
        .filter_map(|line| line.trim().split_once("%  ").filter(|(_, stage)| stage.starts_with(['l', 'm'])));
    let total: f64 = shares.map(|(share, _)| share.parse::<f64>().unwrap()).sum();
    let of_several = profile.kernels().iter().filter(|kernel| kernel.description.lines().count() > 2).count();
    assert!(of_several > 0 && (total / of_several as f64 - 100.0).abs() < 4.0, "{text}");
    has(&f.explain().to_string(), &[", like kernel "]);
    outcome.map(drop)
}

#[test]
fn a_profile_has_one_entry_for_a_kernel_at_all_its_sizes() -> Result<()> {
    let keys = Tensor::fake((Dim::dynamic("length", 1..=64), 8), DType::F32);
    let f = compile(|keys: &Tensor| keys.exp().sum(0)).aot_compile(&keys)?;
    let call = |length: usize| f.call::<_, Tensor>(&Tensor::ones([length, 8], DType::F32)).map(drop);
    let (outcome, profile) = profile(|| (1..=20).try_for_each(call));
    let [only] = profile.kernels() else { panic!("{profile}") };
    assert_eq!((only.launches, only.bytes), (20, (4 * 8 * (210 + 20)) as f64));
    outcome
}

#[test]
fn a_backward_kernel_names_the_forward_line() -> Result<()> {
    let (x, line) = (Tensor::ones([4, 4], DType::F32), line!() + 1);
    let model = |x: &Tensor| x.matmul(x).sin();
    let step = compile(|x: &Tensor| {
        let x = x.requires_grad();
        Ok(model(&x).sum(..).backward()?.wrt(&x))
    });
    let (halves, tracked) = (compile(model), x.requires_grad());
    let (whole, in_one_graph) = profile(|| step.call(&x));
    let (apart, in_a_half) = profile(|| halves.call(&tracked)?.sum(..).backward());
    for profile in [in_one_graph, in_a_half] {
        for op in ["matmul", "sin"] {
            assert!(
                profile.to_string().contains(&format!("backward of {op} at tests/debugging.rs:{line}")),
                "{profile}"
            );
        }
    }
    whole.and(apart).map(drop)
}
