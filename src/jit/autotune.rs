//! Autotuning: times each way to cut up each kernel, and stores the fastest in the program.
//!
//! A trial is a whole call in which every kernel takes the same choice. So each is timed with the caches as the kernels
//! before it leave them, and one call tries a choice for all of them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::observe::{log, stage};
use crate::base::{ErrorKind, Expr, Result, bail, ensure, error};
use crate::call::{Executable, Settings};
use crate::compiler::cpu;
use crate::graph::{Op, Signature, Tracking};
use crate::program::cpu::{Choice, MOST_PANELS, Program, Sharing, Tuning};
use crate::runtime::cpu::{Linked, Team, Timer};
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
    /// sizes, or nothing is chosen.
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

    /// Replaces the program that runs here by a tuned one.
    pub(super) fn tune(&self, executable: &mut Executable, example: &Snapshot) -> Result<()> {
        let _stage = stage!("autotune");
        let running = executable.compiled.running_program().map_err(|error| error.about("autotuning runs the code"))?;
        let Some(untuned) = running.cloned() else { bail!(Argument, "only the native back end can be autotuned") };
        let progress =
            TuningProgress { trials: 0, elapsed: Duration::ZERO, budget: self.budget, improved: 0, finished: false };
        let mut tuner = Tuner { settings: self, executable, started: Instant::now(), progress };
        let (unnamed, mut found) = ([BTreeMap::new()], Vec::new());
        let points = if self.points.is_empty() { &unnamed[..] } else { &self.points };
        for (number, point) in (1..).zip(points) {
            let call = tuner.call_at(point, example)?;
            found.extend(tuner.search(&call, self.budget / points.len() as u32 * number)?);
        }
        tuner.progress.finished = true;
        tuner.report(found.iter().filter(|(_, tuning)| tuning.choice != Choice::default()).count());

        let tuned = Arc::new(with_tunings(&untuned, &found));
        let graph = executable.compiled.graph().clone();
        // SAFETY: the code is the compiler's, and no tuning changes what it may touch.
        let linked = unsafe { Linked::link(graph, tuned.clone(), cpu::place(&tuned)?)? };
        executable.compiled.replace_program(linked);
        Ok(())
    }
}

/// A kernel keeps its tunings, those that change nothing too, if any of them changes something.
fn with_tunings(untuned: &Program, found: &[(usize, Tuning)]) -> Program {
    let mut tuned = untuned.clone();
    let mut kernels = tuned.plan.launches_mut();
    for &(number, tuning) in found {
        kernels[number].tunings.push(tuning);
    }
    for kernel in kernels {
        if kernel.tunings.iter().all(|tuning| tuning.choice == Choice::default()) {
            kernel.tunings.clear();
        }
    }
    tuned
}

/// The rules' own choice comes first. Tiles and splits are tried apart, and the best of each are then taken together.
fn candidates() -> Vec<Choice> {
    let rules = Choice::default();
    let split = |(sharing, doublings)| Choice { sharing: Some(sharing), doublings, ..rules };
    let by_blocks = (-2..=2).map(|doublings| (Sharing::ByBlocks, doublings));
    let splits =
        by_blocks.chain([(Sharing::ByStage, -1), (Sharing::ByStage, 0), (Sharing::ByStage, 1), (Sharing::Alone, 0)]);
    let tiles = (1..=MOST_PANELS as u8).map(|panels| Choice { panels: Some(panels), ..rules });
    [rules].into_iter().chain(splits.map(split)).chain(tiles).collect()
}

/// `times` has a row for each round, with the seconds that each of `candidates` took.
fn fastest(candidates: &[Choice], times: &[Vec<f64>]) -> Choice {
    if times.len() < FEWEST_ROUNDS {
        return Choice::default();
    }
    let best = |is_tile: bool| {
        let worthwhile = (1..candidates.len())
            .filter(|&number| candidates[number].panels.is_some() == is_tile)
            .filter_map(|number| {
                let mut shares: Vec<f64> = times.iter().map(|round| round[number] / round[0]).collect();
                shares.sort_by(f64::total_cmp);
                (shares[shares.len() * 3 / 4] <= WORTHWHILE).then(|| (shares[shares.len() / 2], candidates[number]))
            });
        worthwhile.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice).unwrap_or_default()
    };
    Choice { panels: best(true).panels, ..best(false) }
}

struct Tuner<'a> {
    settings: &'a Autotune,
    executable: &'a Executable,
    started: Instant,
    progress: TuningProgress,
}

impl Tuner<'_> {
    /// Tries rounds until `deadline`, and returns a tuning for each kernel's number.
    fn search(&mut self, call: &Snapshot, deadline: Duration) -> Result<Vec<(usize, Tuning)>> {
        let (candidates, threads, earlier) = (candidates(), Team::size(), self.progress.improved);
        // By each kernel's number and rows.
        let mut times: BTreeMap<(usize, usize), Vec<Vec<f64>>> = BTreeMap::new();
        let mut found = Vec::new();
        for round in 0..MOST_ROUNDS {
            // Each round starts with another choice, so that drift favours none.
            for number in (0..candidates.len()).map(|turn| (turn + round) % candidates.len()) {
                if self.started.elapsed() >= deadline {
                    return Ok(found);
                }
                let timer = Arc::new(Timer::for_trial(candidates[number]));
                self.run(call, Some(timer.clone()))?;
                for timing in timer.take_timings() {
                    let rounds = times.entry((timing.kernel, timing.rows)).or_default();
                    rounds.resize(round + 1, vec![0.0; candidates.len()]);
                    rounds[round][number] += timing.duration.as_secs_f64();
                }
                self.progress.trials += 1;
            }
            let tuning = |(&(kernel, rows), times): (_, &Vec<_>)| {
                (kernel, Tuning { rows, threads, choice: fastest(&candidates, times) })
            };
            found = times.iter().map(tuning).collect();
            self.report(earlier + found.iter().filter(|(_, tuning)| tuning.choice != Choice::default()).count());
        }
        Ok(found)
    }

    fn report(&mut self, improved: usize) {
        (self.progress.elapsed, self.progress.improved) = (self.started.elapsed(), improved);
        log!(Autotune, INFO, "{}", self.progress);
        self.settings.on_progress.iter().for_each(|report| report(self.progress));
    }

    /// Changes no argument and no global.
    fn run(&self, call: &Snapshot, timer: Option<Arc<Timer>>) -> Result<()> {
        // Made-up data may well give NaN.
        let settings = Settings { timer, ..Settings::default() };
        self.executable.check_and_run(call, &settings).map(drop).map_err(|error| match error.kind() {
            ErrorKind::Guard => {
                error.about("autotuning needs sizes that the function takes; give them with Autotune::at")
            }
            _ => error,
        })
    }

    /// A call that works, with these sizes. It has the example's tensors where they fit, and made-up ones elsewhere.
    fn call_at(&self, point: &BTreeMap<String, usize>, example: &Snapshot) -> Result<Snapshot> {
        let (graph, signature) = (self.executable.compiled.graph(), self.executable.signature());
        let values = signature.values_for(&symbol_values(signature, point, example)?);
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
                let tensor =
                    if fits { given.detach() } else { Tensor::full(shape, number, spec.ty.dtype).contiguous() };
                tensor.check()?;
                leaves.tensors.push(if spec.tracking == Tracking::On { tensor.requires_grad() } else { tensor });
            }
            leaves.dims =
                signature.arguments.dims[..example.leaves.dims.len()].iter().map(value_of).collect::<Result<_>>()?;
            let call = Snapshot { tokens: example.tokens.clone(), leaves };
            self.run(&call, None).map(|()| call)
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

#[cfg(test)]
mod tests {
    use super::*;

    fn rounds(count: usize, time: impl Fn(usize, Choice) -> f64) -> Choice {
        let all = candidates();
        let times: Vec<Vec<f64>> =
            (0..count).map(|round| all.iter().map(|&choice| time(round, choice)).collect()).collect();
        fastest(&all, &times)
    }

    #[test]
    fn the_best_split_and_the_best_tile_are_joined() {
        let time =
            |_, choice: Choice| 10.0 - f64::from(choice.doublings) - f64::from(u8::from(choice.panels == Some(2)));
        assert_eq!(rounds(5, time), Choice { doublings: 2, sharing: Some(Sharing::ByBlocks), panels: Some(2) });
        assert_eq!(rounds(FEWEST_ROUNDS - 1, time), Choice::default());
    }

    #[test]
    fn a_choice_that_wins_only_now_and_then_is_not_taken() {
        let time = |round: usize, choice: Choice| if choice.doublings == 1 { [0.5, 1.1][round % 2] } else { 1.0 };
        assert_eq!(rounds(9, time), Choice::default());
    }
}
