//! Autotuning: times each way to cut up each kernel, and stores the fastest in the program.
//!
//! A trial is a whole call in which every kernel takes the same choice. So each is timed with the caches as the kernels
//! before it leave them, and one call tries a choice for all of them.

mod cpu;
#[cfg(feature = "cuda")]
mod gpu;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::observe::{log, stage};
use crate::base::{Device, ErrorKind, Expr, Result, bail, ensure, error};
use crate::call::{Executable, Settings};
use crate::graph::{Op, Signature, Tracking};
use crate::tensor::tree::{Leaves, Snapshot};
use crate::tensor::{Dim, Tensor, Value};

/// The value of a dynamic size that neither the example nor [`Autotune::at`] gives, if its range allows.
const USUAL_SIZE: i64 = 32;
/// Each round tries every choice once. With fewer, noise would decide, and more would change little.
const FEWEST_ROUNDS: usize = 3;
const MOST_ROUNDS: usize = 25;
/// A choice must take at most this share of the rules' time, in at least three rounds of four.
const WORTHWHILE: f64 = 0.99;

/// Settings for [`Compiler::autotune`](super::Compiler::autotune).
///
/// ```
/// use std::time::Duration;
/// use tracekiln::prelude::*;
/// use tracekiln::{Autotune, TuningProgress};
///
/// let tuning = Autotune::within(Duration::from_millis(200))
///     .at([("batch", 8)])
///     .at([("batch", 64)])
///     .on_progress(|progress: TuningProgress| eprintln!("{progress}"));
/// let weight = Tensor::randn([96, 64], DType::F32, 0);
/// let example = Tensor::fake((Dim::dynamic("batch", 1..=64), 64), DType::F32);
/// let tuned = Compiler::new().autotune(tuning).compile(|x: &Tensor| x.linear(&weight, None)).aot_compile(&example)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Autotune {
    budget: Duration,
    points: Vec<BTreeMap<String, usize>>,
    on_progress: Option<Arc<dyn Fn(TuningProgress) + Send + Sync>>,
}

/// How far autotuning has come. It prints as one line.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TuningProgress {
    /// The calls that have been timed.
    pub trials: usize,
    /// The time that has passed.
    pub elapsed: Duration,
    /// The time that it may take. It ends sooner once it has enough trials.
    pub budget: Duration,
    /// The kernels for which something faster than the usual rules has been found. A kernel counts once for each set
    /// of sizes.
    pub improved: usize,
    /// Whether this is the last report.
    pub finished: bool,
}

impl Autotune {
    /// Stops once `budget` has passed, at the end of the call in hand. About 50 calls must fit in it for each set of
    /// sizes, or nothing is chosen. On a GPU that is about 80, and the time to compile the function a dozen times.
    pub fn within(budget: Duration) -> Autotune {
        Autotune { budget, points: Vec::new(), on_progress: None }
    }

    /// Tunes for these values of the dynamic sizes, by name. Each use adds one more set. With none, it tunes for the
    /// example. A size that gets no value either way is 32, or the nearest in its range.
    pub fn at<'a>(mut self, sizes: impl IntoIterator<Item = (&'a str, usize)>) -> Autotune {
        self.points.push(sizes.into_iter().map(|(name, value)| (name.to_string(), value)).collect());
        self
    }

    /// Calls `report` after each round of trials, and at the end.
    pub fn on_progress(mut self, report: impl Fn(TuningProgress) + Send + Sync + 'static) -> Autotune {
        self.on_progress = Some(Arc::new(report));
        self
    }

    /// Replaces the program that runs on `device`, where the example is, by a tuned one.
    pub(super) fn tune(&self, executable: &mut Executable, example: &Snapshot, device: Device) -> Result<()> {
        let _stage = stage!("autotune");
        let progress =
            TuningProgress { trials: 0, elapsed: Duration::ZERO, budget: self.budget, improved: 0, finished: false };
        let mut tuner = Tuner { settings: self, example, device, started: Instant::now(), progress };
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(number) => gpu::tune(&mut tuner, executable, number)?,
            _ => cpu::tune(&mut tuner, executable)?,
        }
        tuner.progress.finished = true;
        tuner.report(tuner.progress.improved);
        Ok(())
    }
}

/// For each kernel, a row for each round, with the seconds that each candidate took. That is 0 if it was not timed.
type Times<Kernel> = BTreeMap<Kernel, Vec<Vec<f64>>>;

/// The fastest `among` these candidates, if it is clearly faster than the first, which is the rules' own choice.
fn clear_winner(times: &[Vec<f64>], among: impl Iterator<Item = usize>) -> Option<usize> {
    let worthwhile = among.filter_map(|number| {
        let timed = times.iter().filter(|round| round[number] > 0.0 && round[0] > 0.0);
        let mut shares: Vec<f64> = timed.map(|round| round[number] / round[0]).collect();
        shares.sort_by(f64::total_cmp);
        (shares.len() >= FEWEST_ROUNDS && shares[shares.len() * 3 / 4] <= WORTHWHILE)
            .then(|| (shares[shares.len() / 2], number))
    });
    worthwhile.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, number)| number)
}

struct Tuner<'a> {
    settings: &'a Autotune,
    example: &'a Snapshot,
    device: Device,
    started: Instant,
    progress: TuningProgress,
}

/// A call that works, at one of the sets of sizes.
struct TrialCall {
    arguments: Snapshot,
    symbols: Vec<i64>,
    /// When its share of the budget ends.
    deadline: Duration,
}

impl TrialCall {
    /// Changes no argument and no global. Made-up data may well give NaN, so `settings` should not check for that.
    fn run(&self, executable: &Executable, settings: &Settings) -> Result<()> {
        executable.check_and_run(&self.arguments, settings).map(drop).map_err(|error| match error.kind() {
            ErrorKind::Guard => {
                error.about("autotuning needs sizes that the function takes; give them with Autotune::at")
            }
            _ => error,
        })
    }
}

impl Tuner<'_> {
    /// How many sets of sizes it tunes for.
    fn points(&self) -> usize {
        self.settings.points.len().max(1)
    }

    /// Has `trial` time each of so many `candidates`, in rounds, until the call's deadline. `improved` counts the kernels that
    /// have a winner.
    fn search<Kernel: Ord>(
        &mut self,
        call: &TrialCall,
        candidates: usize,
        mut trial: impl FnMut(usize) -> Result<Vec<(Kernel, Duration)>>,
        improved: impl Fn(&Times<Kernel>) -> usize,
    ) -> Result<Times<Kernel>> {
        let (mut times, earlier) = (Times::new(), self.progress.improved);
        for round in 0..MOST_ROUNDS {
            // Each round starts with another choice, so that drift favours none.
            for number in (0..candidates).map(|turn| (turn + round) % candidates) {
                if self.started.elapsed() >= call.deadline {
                    self.progress.improved = earlier + improved(&times);
                    return Ok(times);
                }
                for (kernel, duration) in trial(number)? {
                    let rounds: &mut Vec<_> = times.entry(kernel).or_default();
                    rounds.resize(round + 1, vec![0.0; candidates]);
                    rounds[round][number] += duration.as_secs_f64();
                }
                self.progress.trials += 1;
            }
            self.report(earlier + improved(&times));
        }
        Ok(times)
    }

    fn report(&mut self, improved: usize) {
        (self.progress.elapsed, self.progress.improved) = (self.started.elapsed(), improved);
        log!(Autotune, INFO, "{}", self.progress);
        self.settings.on_progress.iter().for_each(|report| report(self.progress));
    }

    /// The call for the set of sizes of this `number`. It has the example's tensors where they fit, and made-up ones
    /// elsewhere.
    fn call_at(&self, executable: &Executable, number: usize) -> Result<TrialCall> {
        let (graph, signature, example) = (executable.compiled.graph(), executable.signature(), self.example);
        let point = self.settings.points.get(number).cloned().unwrap_or_default();
        let values = signature.values_for(&symbol_values(signature, &point, example)?);
        let deadline = self.settings.budget / self.points() as u32 * (number as u32 + 1);
        let value_of =
            |size: &Expr| size.evaluate_at(&values).map(Dim::from).ok_or_else(|| error!(Limit, "a size overflows"));
        let mut has_loop = false;
        graph.body.each_block(&mut |block| has_loop |= block.nodes.iter().any(|node| matches!(node.op, Op::While(_))));
        let filled_with = |number: i64| {
            let mut leaves = Leaves::default();
            for (given, spec) in example.leaves.tensors.iter().zip(&signature.arguments.tensors) {
                let fits = matches!(given.value(), Value::Real(array) if spec.ty.sizes_at(&values).as_deref() == Some(array.shape()));
                ensure!(
                    fits || !has_loop,
                    Argument,
                    "autotuning a loop needs a real example, since made-up data might never end it"
                );
                let shape = spec.ty.shape.iter().map(value_of).collect::<Result<Vec<Dim>>>()?;
                let tensor = if fits {
                    given.detach()
                } else {
                    Tensor::full(shape, number, spec.ty.dtype).contiguous().to(self.device)
                };
                tensor.check()?;
                leaves.tensors.push(if spec.tracking == Tracking::On { tensor.requires_grad() } else { tensor });
            }
            leaves.dims =
                signature.arguments.dims[..example.leaves.dims.len()].iter().map(value_of).collect::<Result<_>>()?;
            let call = TrialCall {
                arguments: Snapshot { tokens: example.tokens.clone(), leaves },
                symbols: values.to_vec(),
                deadline,
            };
            call.run(executable, &Settings::default()).map(|()| call)
        };
        // Zero is the safest index, and one the safest divisor.
        filled_with(0).or_else(|first| filled_with(1).or(Err(first)))
    }
}

fn symbol_values(signature: &Signature, point: &BTreeMap<String, usize>, example: &Snapshot) -> Result<Vec<i64>> {
    if let Some(unknown) = point.keys().find(|&name| signature.symbols.iter().all(|symbol| symbol.name != *name)) {
        bail!(Argument, "Autotune::at names {unknown:?}, but the dynamic sizes are {:?}", signature.given_names());
    }
    let mut values: Vec<i64> =
        signature.symbols.iter().map(|symbol| USUAL_SIZE.clamp(symbol.min, symbol.max)).collect();
    let real = example.leaves.tensors.iter().zip(&signature.arguments.tensors).filter_map(|(given, spec)| {
        let Value::Real(array) = given.value() else { return None };
        Some(spec.ty.shape.iter().zip(array.shape().iter().map(|&size| size as i64)))
    });
    let dims = signature.arguments.dims.iter().zip(&example.leaves.dims);
    for (size, value) in real.flatten().chain(dims.filter_map(|(size, dim)| Some((size, dim.expr().ok()?.as_const()?))))
    {
        if let Some((id, value)) = size.solve_for(value).filter(|&(id, _)| id < values.len()) {
            values[id] = value;
        }
    }
    for (value, symbol) in values.iter_mut().zip(&signature.symbols) {
        *value = point.get(&symbol.name).map_or(*value, |&given| i64::try_from(given).unwrap_or(i64::MAX));
        let (name, range) = (&symbol.name, symbol.min..=symbol.max);
        ensure!(
            range.contains(value),
            Argument,
            "Autotune::at gives {name:?} the value {value}, which is outside {range:?}"
        );
    }
    Ok(values)
}

impl fmt::Display for TuningProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TuningProgress { trials, elapsed, budget, improved, finished } = self;
        let verb = if *finished { "tuned" } else { "tuning" };
        write!(f, "{verb}: {trials} trials in {elapsed:.1?} of {budget:.1?}, {improved} kernels improved")
    }
}

impl fmt::Debug for Autotune {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Autotune").field("budget", &self.budget).field("points", &self.points).finish_non_exhaustive()
    }
}
