//! Runs one function in every form that a user can give it.

#![allow(dead_code)] // each test file uses its own share

use tracekiln::Target;
use tracekiln::prelude::*;

pub fn f32s<const RANK: usize>(values: &[f32], shape: [usize; RANK]) -> Tensor {
    Tensor::from_vec(values.to_vec(), shape)
}

pub fn vector<T: tracekiln::Element>(values: &[T]) -> Tensor {
    Tensor::from_vec(values.to_vec(), [values.len()])
}

pub fn random(shape: &[usize], seed: u64) -> Tensor {
    Tensor::randn(shape, DType::F32, seed)
}

pub fn reloaded(function: &AotFunction) -> Result<AotFunction> {
    // Saving a file waits for the disk, and the op table does this thousands of times.
    let mut bytes = Vec::new();
    tracekiln::Artifact::from(function.clone()).write(&mut bytes)?;
    // SAFETY: this function wrote the bytes.
    unsafe { tracekiln::Loader::new().load(tracekiln::Source::bytes(&bytes)) }
}

/// The result of `function` in eager mode, then compiled and loaded at each vector width.
pub fn in_every_form(function: impl Fn(&[Tensor]) -> Tensor + Sync, inputs: &[Tensor]) -> Vec<Result<Tensor>> {
    let eager = function(inputs);
    let mut results = vec![eager.check().map(|()| eager)];
    for target in Target::supported() {
        let compiled = Compiler::new().targets([target]).compile(&function);
        results.push(compiled.call(inputs));
        results.push(compiled.aot_compile(inputs).and_then(|function| reloaded(&function)?.call(inputs)));
    }
    results
}

/// Every form gives `expected`, to within `tolerance`. NaN matches NaN.
#[track_caller]
pub fn gives(function: impl Fn(&[Tensor]) -> Tensor + Sync, inputs: &[Tensor], expected: &[f64], tolerance: f64) {
    for (form, result) in in_every_form(function, inputs).into_iter().enumerate() {
        let got = result.unwrap().cast(DType::F64).to_vec::<f64>().unwrap();
        let close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= tolerance || a.is_nan() && b.is_nan();
        assert!(
            got.len() == expected.len() && got.iter().zip(expected).all(close),
            "form {form}: {got:?}, not {expected:?}"
        );
    }
}

/// Every compiled form agrees with eager mode, to within `tolerance` both relative and absolute.
#[track_caller]
pub fn agrees(function: impl Fn(&[Tensor]) -> Tensor + Sync, inputs: &[Tensor], tolerance: f64) {
    let results: Vec<Tensor> = in_every_form(function, inputs).into_iter().map(Result::unwrap).collect();
    for (form, got) in results.iter().enumerate().skip(1) {
        assert_eq!((got.dtype(), got.dims()), (results[0].dtype(), results[0].dims()));
        assert!(
            got.allclose(&results[0], tolerance, tolerance).unwrap(),
            "form {form}:\n{got}\nand not\n{}",
            results[0]
        );
    }
}

/// Every form fails with `kind`, and a message that has each of `parts`.
#[track_caller]
pub fn fails(function: impl Fn(&[Tensor]) -> Tensor + Sync, inputs: &[Tensor], kind: ErrorKind, parts: &[&str]) {
    for result in in_every_form(function, inputs) {
        refused(result, kind, parts);
    }
}

#[track_caller]
pub fn refused<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let Err(error) = result else { panic!("it succeeded, where {parts:?} was expected") };
    assert!(error.kind() == kind && parts.iter().all(|part| error.to_string().contains(part)), "{error:?}");
}

/// The warnings that `work` logs on this thread.
pub fn warnings_of(work: impl FnOnce()) -> Vec<String> {
    let events = traces_of(work).0.into_iter();
    events.filter(|(_, level, _)| *level == tracing::Level::WARN).map(|(.., message)| message).collect()
}

/// The target, the level and the message of each event, then the name of each span.
type Traces = (Vec<(&'static str, tracing::Level, String)>, Vec<&'static str>);

/// What `work` gives to `tracing` on this thread.
pub fn traces_of(work: impl FnOnce()) -> Traces {
    use std::sync::{Arc, Mutex};

    use tracing::{Event, Metadata, span};

    struct Collector(Arc<Mutex<Traces>>);

    impl tracing::Subscriber for Collector {
        fn enabled(&self, _: &Metadata<'_>) -> bool {
            true
        }
        fn event(&self, event: &Event<'_>) {
            let (target, level) = (event.metadata().target(), *event.metadata().level());
            event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
                self.0.lock().unwrap().0.push((target, level, format!("{value:?}")))
            });
        }
        fn new_span(&self, span: &span::Attributes<'_>) -> span::Id {
            self.0.lock().unwrap().1.push(span.metadata().name());
            span::Id::from_u64(1)
        }
        fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
        fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
        fn enter(&self, _: &span::Id) {}
        fn exit(&self, _: &span::Id) {}
    }

    let traces = Arc::default();
    // With a second subscriber alive, `tracing` never caches one thread's lack of interest for all.
    let _other = tracing::Dispatch::new(Collector(Arc::default()));
    tracing::subscriber::with_default(Collector(Arc::clone(&traces)), work);
    traces.lock().unwrap().clone()
}

/// This test binary again, to run only the test `name`, with `task` for [`child_task`].
pub fn child(name: &str, task: impl AsRef<std::ffi::OsStr>) -> std::process::Command {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args([name, "--exact", "--nocapture", "--include-ignored"]).env("TRACEKILN_TEST_TASK", task);
    command
}

pub fn child_task() -> Option<std::path::PathBuf> {
    std::env::var_os("TRACEKILN_TEST_TASK").map(Into::into)
}

/// A number from the kernel's account of this process, such as the kB of `VmRSS:`.
pub fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok()).unwrap()
}

/// Returns whether this is the child. The parent only checks that the child passed.
pub fn is_alone(name: &str) -> bool {
    let is_child = child_task().is_some();
    if !is_child {
        let output = child(name, "").output().unwrap();
        let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success() && out.contains("1 passed"), "{errors}\n{out}\n{}", output.status);
    }
    is_child
}

/// The range that the variable `SEEDS` names, if it is set.
pub fn seeds(otherwise: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(seeds) = std::env::var("SEEDS") else { return otherwise };
    let (first, end) = seeds.split_once("..").expect("SEEDS is a range");
    first.parse().unwrap()..end.parse().unwrap()
}
