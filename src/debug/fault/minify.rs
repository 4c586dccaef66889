//! `minify`: shrinks a graph that fails, for as long as it fails in the same way.

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::case::{Case, each_stored_case, native_like, traced_cases};
use super::compare::Comparison;
use super::edit::{End, Values};
use super::isolate::{Outcome, caught, isolated};
use super::source::{self, stock_tensors};
use super::verify::{as_tool, locate};
use crate::aot::AotFunction;
use crate::artifact::format::manifest::NATIVE;
use crate::backend::{Backend, Native};
use crate::base::{Device, Error, List, Result, bail, error, write_atomically};
use crate::graph::{Graph, Op, Precision};
use crate::jit::{Compiled, Signature};
use crate::program::cpu::Target;
use crate::program::cuda::Gpu;
use crate::tensor::attempt;
use crate::tensor::tree::{Arguments, Snapshot};

/// How long the whole graph may take to compile and run. A smaller one gets a few times what that took.
const FIRST_PATIENCE: Duration = Duration::from_secs(600);
/// An input with more elements is replaced by one that takes less room to write down, if the fault allows.
const SMALL: usize = 16;

/// The smallest graph and data that [`minify`](Compiled::minify) found to fail. It prints as the fault and the graph.
#[derive(Clone)]
pub struct Reproduction {
    case: Case,
    fault: String,
    /// A Rust expression.
    compiler: String,
}

impl<S: Signature> Compiled<'_, S> {
    /// Shrinks a call that fails to compile, crashes or gives a wrong result to the fewest ops and the least sizes that
    /// fail in the same way. It is `None` if the call does none of those. It changes no argument and no global.
    ///
    /// On Unix, each trial runs in a forked copy of this process, so even a signal is survived. Elsewhere, and on a
    /// GPU, only a panic is.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let f = compile(|x: &Tensor| x.tanh().sum(..));
    /// if let Some(reproduction) = f.minify(&Tensor::randn([64], DType::F32, 0))? {
    ///     println!("{reproduction}");
    ///     reproduction.save_test("tests/fault.rs")?;
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn minify(&self, arguments: S::Arguments<'_>) -> Result<Option<Reproduction>> {
        as_tool("minify", || {
            let (cases, _) = traced_cases(self, &Snapshot::of_arguments(&arguments))?;
            let settings = match self.compiler.backend_name() {
                NATIVE => targets(
                    Target::best_of(self.compiler.targets.iter().copied()).or(Target::host())?,
                    &self.compiler.gpus,
                ),
                own @ ("eager" | "aot_eager") => format!(".backend(tracekiln::backend::{own}())"),
                _ => ".backend(backend())".into(),
            };
            let subject = Subject { backend: self.compiler.backend_for_tools(), settings };
            minify(cases, &subject, &|_| {})
        })
    }
}

impl AotFunction {
    /// Like [`Compiled::minify`], from the graph that the function holds, with the native back end.
    #[track_caller]
    pub fn minify(&self, arguments: impl Arguments) -> Result<Option<Reproduction>> {
        as_tool("minify", || {
            let (call, mut cases) = (Snapshot::of_arguments(&arguments), Vec::new());
            let executable = self.executable_for(&call)?;
            each_stored_case(executable, &call, &mut |case, _| {
                cases.push(case);
                Ok(())
            })?;
            let (targets, gpus) =
                native_like(executable).map(|native| (native.targets, native.gpus)).unwrap_or_default();
            minify(cases, &Subject::native(targets.first().copied().map_or_else(Target::host, Ok)?, gpus), &|_| {})
        })
    }
}

/// The back end that is at fault.
pub(crate) struct Subject {
    backend: Arc<dyn Backend>,
    /// The calls on a `Compiler` that choose it, in Rust.
    settings: String,
}

impl Subject {
    pub fn native(target: Target, gpus: Vec<Gpu>) -> Subject {
        Subject {
            settings: targets(target, &gpus),
            backend: Arc::new(Native { targets: vec![target], gpus, cache: None }),
        }
    }
}

fn targets(target: Target, gpus: &[Gpu]) -> String {
    let kinds = List(gpus.iter().map(|gpu| format!("tracekiln::Gpu::{gpu:?}")));
    let gpus = if gpus.is_empty() { String::new() } else { format!(".gpus({kinds})") };
    format!(".targets([tracekiln::Target::{target:?}]){gpus}")
}

/// Shrinks the first of `cases` that fails. `progress` gets a line for each step.
pub(crate) fn minify(cases: Vec<Case>, subject: &Subject, progress: &dyn Fn(&str)) -> Result<Option<Reproduction>> {
    let backend = &*subject.backend;
    for case in cases {
        case.run_eagerly()?;
        let started = Instant::now();
        let Some(fault) = trial(&case, backend, Depth::Locate, FIRST_PATIENCE)? else { continue };
        match fault.symptom {
            Symptom::Rounding => bail!(Divergence, "there is no fault to shrink: {}", fault.message),
            Symptom::Hang => bail!(Limit, "the graph neither failed nor finished in {FIRST_PATIENCE:?}"),
            _ => progress(&format!("{} ops: {}", case.ops(), fault.message)),
        }
        let patience = Duration::from_secs(5) + 4 * started.elapsed();
        let mut shrinker = Shrinker { values: Values::of(&case)?, case, fault, backend, patience, progress };
        while shrinker.shrink()? {}
        shrinker.simplify_inputs()?;
        let Shrinker { case, fault, .. } = shrinker;
        let located = trial(&case, backend, Depth::Locate, patience)?.filter(|found| found.symptom == fault.symptom);
        let lowered = case.graph.every_node().into_iter().find_map(|(_, node)| match node.op {
            Op::Contract(precision) if precision != Precision::Full => Some(precision),
            _ => None,
        });
        let precision =
            lowered.map_or(String::new(), |own| format!(".matmul_precision(tracekiln::Precision::{own:?})"));
        let compiler = format!("Compiler::new(){}{precision}", subject.settings);
        return Ok(Some(Reproduction { case, fault: located.unwrap_or(fault).message, compiler }));
    }
    Ok(None)
}

/// A smaller case counts only if it has the same one.
#[derive(PartialEq, Serialize, Deserialize)]
enum Symptom {
    /// The step that failed, and the kind of its error.
    Error(String),
    Panic,
    Death(String),
    Hang,
    WrongResult,
    Rounding,
}

#[derive(Serialize, Deserialize)]
struct Fault {
    symptom: Symptom,
    message: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Detect,
    /// It also finds the op behind a wrong result.
    Locate,
}

fn trial(case: &Case, backend: &dyn Backend, depth: Depth, patience: Duration) -> Result<Option<Fault>> {
    let attempt = || observe(case, backend, depth).err();
    // A forked copy cannot use the GPU of the process that it came from.
    let outcome = if case.device() == Device::Cpu { isolated(patience, &attempt)? } else { caught(attempt) };
    let (symptom, message) = match outcome {
        Outcome::Returned(fault) => return Ok(fault),
        Outcome::Panicked(message) => (Symptom::Panic, format!("it panics: {message}")),
        Outcome::Died(how) => (Symptom::Death(how.clone()), format!("it crashes, with {how}")),
        Outcome::TimedOut => (Symptom::Hang, "it does not finish".into()),
    };
    Ok(Some(Fault { symptom, message }))
}

fn observe(case: &Case, backend: &dyn Backend, depth: Depth) -> Result<(), Fault> {
    // An edit may leave an index out of range, and then a failure is no fault.
    if !catch_unwind(AssertUnwindSafe(|| case.run_eagerly().is_ok())).unwrap_or(false) {
        return Ok(());
    }
    let failed = |step: &'static str| {
        move |error: Error| Fault {
            symptom: Symptom::Error(format!("{step} {:?}", error.kind())),
            message: format!("it fails to {step}: {error}"),
        }
    };
    let got = case.run(&case.compile(backend).map_err(failed("compile"))?).map_err(failed("run"))?;
    let comparisons = Comparison::of_outputs(case, &got).map_err(failed("compare"))?;
    let Some(wrong) = comparisons.into_iter().find(|comparison| !comparison.passes()) else { return Ok(()) };
    let divergence = (depth == Depth::Locate).then(|| locate(case, &got, backend).ok().flatten()).flatten();
    let symptom = if divergence.as_ref().is_some_and(|found| found.is_rounding) {
        Symptom::Rounding
    } else {
        Symptom::WrongResult
    };
    let error = divergence.map_or_else(|| error!(Divergence, "{wrong}"), |found| found.error);
    Err(Fault { symptom, message: format!("its result is wrong: {error}") })
}

struct Shrinker<'a> {
    case: Case,
    values: Values,
    fault: Fault,
    backend: &'a dyn Backend,
    patience: Duration,
    progress: &'a dyn Fn(&str),
}

impl Shrinker<'_> {
    /// Tries each kind of edit, and returns whether any was kept.
    fn shrink(&mut self) -> Result<bool> {
        let is_dynamic = !self.case.sizes.is_empty() || self.case.body().effects().next().is_some();
        let mut shrank = is_dynamic && self.adopt([self.case.with_static_sizes()])?;
        shrank |=
            self.drop_parts(|case| case.body().outputs.len(), |this, part| vec![this.case.without_outputs(part)])?;
        shrank |= self.drop_parts(
            |case| case.removable().len(),
            |this, part| this.case.without_nodes(&this.values, &this.case.removable()[part]),
        )?;
        shrank |= self.adopt(self.case.inner_blocks(&self.values))?;
        for symbol in 0..self.case.sizes.len() {
            let (case, size) = (self.case.clone(), self.case.sizes[symbol]);
            shrank |= self.adopt(lesser_sizes(size).filter_map(|(to, end)| case.with_symbol(symbol, to, end)))?;
        }
        for size in self.case.static_sizes().into_iter().rev() {
            let case = self.case.clone();
            let is_smaller = |resized: &Case| elements(resized) < elements(&case);
            shrank |=
                self.adopt(lesser_sizes(size).filter_map(|(to, end)| case.resized(size, to, end)).filter(is_smaller))?;
        }
        Ok(shrank)
    }

    /// Delta debugging: it tries to drop each half of the parts, then each quarter, and so on.
    fn drop_parts(&mut self, count: fn(&Case) -> usize, without: fn(&Self, Range<usize>) -> Vec<Case>) -> Result<bool> {
        let (mut length, mut shrank) = (count(&self.case), false);
        while length > 1 {
            length = length.min(count(&self.case)).div_ceil(2);
            let mut start = 0;
            while start < count(&self.case) {
                let end = count(&self.case).min(start + length);
                if self.adopt(without(self, start..end))? { shrank = true } else { start = end }
            }
        }
        Ok(shrank)
    }

    fn simplify_inputs(&mut self) -> Result<()> {
        for number in 0..self.case.inputs.len() {
            let case = self.case.clone();
            let with = |(_, stock)| {
                let mut case = case.clone();
                case.inputs[number] = stock;
                case
            };
            let input = &case.inputs[number];
            self.adopt(stock_tensors(input, number).into_iter().filter(|_| input.len() > SMALL).map(with))?;
        }
        Ok(())
    }

    /// Goes on with the first of `candidates` that has the same fault, if any has.
    fn adopt(&mut self, candidates: impl IntoIterator<Item = Case>) -> Result<bool> {
        for case in candidates.into_iter().filter(Case::is_valid) {
            let fault = trial(&case, self.backend, Depth::Detect, self.patience)?;
            if let Some(fault) = fault.filter(|fault| fault.symptom == self.fault.symptom) {
                (self.progress)(&format!("{} ops, on {} elements", case.ops(), elements(&case)));
                (self.values, self.case, self.fault) = (Values::of(&case)?, case, fault);
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// 1, then a half, three quarters and so on, from either end.
fn lesser_sizes(size: i64) -> impl Iterator<Item = (i64, End)> {
    let steps = std::iter::successors(Some(size / 2), |step| Some(step / 2)).take_while(|&step| step > 0);
    let sizes = (size > 2).then_some(1).into_iter().chain(steps.map(move |step| size - step));
    sizes.flat_map(|size| [(size, End::First), (size, End::Last)])
}

fn elements(case: &Case) -> i64 {
    let sizes = case.every_size();
    case.body().nodes.iter().filter_map(|node| node.ty.count().evaluate_at(&sizes)).sum()
}

impl Reproduction {
    /// The graph. Its nodes keep the lines of source that made them.
    pub fn graph(&self) -> &Graph {
        &self.case.graph
    }

    /// How many of the graph's nodes compute or view something.
    pub fn op_count(&self) -> usize {
        self.case.ops()
    }

    /// Gives the test the Rust expression for its [`Compiler`](crate::Compiler). Only a back end of your own needs it:
    /// otherwise the test calls a function `backend` for you to add.
    #[must_use]
    pub fn with_compiler(self, expression: impl Into<String>) -> Reproduction {
        Reproduction { compiler: expression.into(), ..self }
    }

    /// Writes a file for `tests/`, with the data in it, whose one test fails until the fault is mended.
    #[track_caller]
    pub fn save_test(&self, path: impl AsRef<Path>) -> Result<()> {
        attempt("save_test", || {
            let test = source::test(&self.case, &self.fault, &self.compiler)?;
            write_atomically(path.as_ref(), |out| out.write_all(test.as_bytes()))
        })
    }
}

impl fmt::Display for Reproduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.fault, self.case.graph)
    }
}

impl fmt::Debug for Reproduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
