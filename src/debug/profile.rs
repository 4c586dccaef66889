//! Where the time of compiled calls goes.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::base::observe::folder;
use crate::base::{Result, write_atomically};
use crate::call::Settings;
use crate::runtime::cpu::{Timer, Timing};
use crate::runtime::{LaunchLog, TimedLaunch};
use crate::tensor::attempt;

/// The latest profile's name in a debug folder.
pub(crate) const PROFILE: &str = "profile.json";

/// Runs `work`, and times each kernel of the compiled or loaded functions that it calls on this thread. On a GPU
/// it waits for each kernel, so the whole takes longer than it otherwise would.
///
/// ```
/// use tracekiln::prelude::*;
///
/// let (f, x) = (compile(|x: &Tensor| x.matmul(x).relu()), Tensor::randn([64, 64], DType::F32, 0));
/// f.call(&x)?;
/// let (result, profile) = tracekiln::debug::profile(|| f.call(&x));
/// result?;
/// println!("{profile}");
/// assert_eq!(profile.kernels()[0].flops, 2.0 * 64.0 * 64.0 * 64.0);
/// # Ok::<(), Error>(())
/// ```
pub fn profile<T>(work: impl FnOnce() -> T) -> (T, Profile) {
    let started = Instant::now();
    let (timer, gpu_log) = (Arc::new(Timer::default()), Arc::new(LaunchLog::default()));
    let result =
        Settings { timer: Some(timer.clone()), gpu_log: Some(gpu_log.clone()), ..Settings::ambient() }.scope(work);
    let profile = Profile::new(Trace::new(started, &timer.take_timings(), gpu_log.take()));
    folder::write_in_root(PROFILE, |path| profile.save_trace(path));
    (result, profile)
}

/// What [`profile`] measured. It prints as a table.
#[derive(Clone)]
pub struct Profile {
    trace: Trace,
    kernels: Vec<KernelProfile>,
}

/// Chrome's trace format. The first event spans the others, which are launches.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Trace {
    trace_events: Vec<Event>,
}

/// Its times are in microseconds.
#[derive(Clone, Serialize, Deserialize)]
struct Event {
    name: Arc<str>,
    ph: char,
    pid: u32,
    tid: u32,
    ts: f64,
    dur: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<Arc<Launch>>,
    /// The seconds of each stage. Viewers skip it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stages: Vec<f64>,
}

#[derive(Serialize, Deserialize)]
struct Launch {
    kernel: usize,
    description: String,
    lines: Vec<String>,
    flops: f64,
    bytes: f64,
}

/// The totals of the kernels that have the same stages and sizes, as those of a model's layers do. A dynamic size goes by
/// its name, so a kernel has one entry for all of its values.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KernelProfile {
    /// A line for its rows, then one for each stage.
    pub description: String,
    /// Their numbers, as `explain` gives them.
    pub numbers: BTreeSet<usize>,
    /// The user's calls that they compute, each as `op at file:line`.
    pub lines: Vec<String>,
    /// How often it ran.
    pub launches: usize,
    /// How long that took.
    pub time: Duration,
    /// Two for each multiplication in its matrix products.
    pub flops: f64,
    /// What it read and wrote, besides the values that never leave it.
    pub bytes: f64,
    /// The seconds that all threads spent in each stage.
    stages: Vec<f64>,
}

impl Trace {
    fn new(started: Instant, timings: &[Timing], on_gpus: Vec<TimedLaunch>) -> Trace {
        let event = |name, from: Instant, duration: Duration, args| {
            let [ts, dur] = [from - started, duration].map(|time| time.as_nanos() as f64 / 1e3);
            Event { name, ph: 'X', pid: std::process::id(), tid: 0, ts, dur, args, stages: Vec::new() }
        };
        let mut trace_events = vec![event("profile".into(), started, started.elapsed(), None)];
        let (mut programs, mut launches) = (FxHashMap::default(), FxHashMap::default());
        for timing @ Timing { program, graph, symbols, .. } in timings {
            let (name, launch) = launches.entry((Arc::as_ptr(program), timing.kernel, symbols)).or_insert_with(|| {
                let (nodes, kernels, descriptions) = programs.entry(Arc::as_ptr(program)).or_insert_with(|| {
                    (graph.every_node(), program.kernels(), program.show_kernels(&graph.signature.symbol_names()))
                });
                let kernel = kernels[timing.kernel];
                let launch = Launch {
                    kernel: kernel.number,
                    description: descriptions[timing.kernel].clone(),
                    lines: kernel.notes.origins(nodes).iter().map(ToString::to_string).collect(),
                    flops: timing.flops,
                    bytes: kernel.notes.traffic.evaluate_at(symbols).unwrap_or(0) as f64,
                };
                (Arc::<str>::from(kernel.name()), Arc::new(launch))
            });
            let whole = event(name.clone(), timing.started, timing.duration, Some(launch.clone()));
            trace_events.push(Event { stages: timing.stages.clone(), ..whole });
        }
        for TimedLaunch { kernel, name, description, lines, flops, bytes, started, duration } in on_gpus {
            let launch = Launch { kernel, description, lines, flops, bytes };
            trace_events.push(event(name.into(), started, duration, Some(Arc::new(launch))));
        }
        Trace { trace_events }
    }
}

impl Event {
    fn duration(&self) -> Duration {
        // One that was read from a file may be anything.
        Duration::from_nanos((self.dur * 1e3).round() as u64)
    }
}

fn distinct(lines: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    lines.into_iter().filter(|line| seen.insert(line.clone())).collect()
}

impl Profile {
    fn new(trace: Trace) -> Profile {
        let mut totals: FxHashMap<&str, KernelProfile> = FxHashMap::default();
        for (event, launch) in trace.trace_events.iter().filter_map(|event| Some((event, event.args.as_ref()?))) {
            let total = totals.entry(&launch.description).or_default();
            if total.numbers.insert(launch.kernel) {
                total.lines = distinct(total.lines.iter().chain(&launch.lines).cloned());
            }
            total.launches += 1;
            total.time += event.duration();
            total.flops += launch.flops;
            total.bytes += launch.bytes;
            total.stages.resize(total.stages.len().max(event.stages.len()), 0.0);
            total.stages.iter_mut().zip(&event.stages).for_each(|(total, own)| *total += own);
        }
        let described = |(description, total): (&str, _)| KernelProfile { description: description.into(), ..total };
        let mut kernels: Vec<KernelProfile> = totals.into_iter().map(described).collect();
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
        Profile { trace, kernels }
    }

    /// Reads what `save_trace` wrote.
    #[cfg(feature = "cli")]
    pub(crate) fn read(path: &Path) -> Result<Profile> {
        let file = std::fs::File::open(path).map_err(|cause| crate::base::Error::io("read", path, cause))?;
        let trace = serde_json::from_reader(std::io::BufReader::new(file));
        trace
            .map(Profile::new)
            .map_err(|cause| crate::base::error!(Format, "{} is no profile: {cause}", path.display()))
    }

    /// Writes each launch in Chrome's trace format, which Perfetto and `tracekiln report` read too.
    #[track_caller]
    pub fn save_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        attempt("save_trace", || write_atomically(path.as_ref(), |out| Ok(serde_json::to_writer(out, &self.trace)?)))
    }

    /// How long the whole of the work took.
    pub fn elapsed(&self) -> Duration {
        self.trace.trace_events.first().map_or(Duration::ZERO, Event::duration)
    }

    /// The kernels that ran, the slowest first.
    pub fn kernels(&self) -> &[KernelProfile] {
        &self.kernels
    }
}

impl KernelProfile {
    /// The description, with each stage's share of the time if it has several.
    pub(super) fn with_shares(&self) -> String {
        let (total, mut stages) =
            (self.stages.iter().sum::<f64>(), self.stages.iter().filter(|_| self.stages.len() > 1));
        let (rows, lines) = self.description.split_once('\n').unwrap_or((&self.description, ""));
        let line = |line: &str| match stages.next() {
            Some(seconds) if total > 0.0 => format!("\n{:4.0}%{line}", 100.0 * seconds / total),
            _ => format!("\n{line}"),
        };
        rows.to_string() + &lines.lines().map(line).collect::<String>()
    }

    /// The time of one launch, its GFLOP/s and its GB/s.
    pub(super) fn rates(&self) -> (Duration, f64, f64) {
        let nanoseconds = self.time.as_nanos().max(1) as f64;
        (self.time.div_f64(self.launches as f64), self.flops / nanoseconds, self.bytes / nanoseconds)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const COLUMNS: usize = 44;
        let inside: Duration = self.kernels.iter().map(|kernel| kernel.time).sum();
        writeln!(f, "{:.2?}, of which {inside:.2?} in kernels", self.elapsed())?;
        write!(f, "share  launches      each  GFLOP/s    GB/s  kernel")?;
        for kernel @ KernelProfile { lines, launches, time, .. } in &self.kernels {
            let (share, (each, flops, bytes)) = (100.0 * time.div_duration_f64(self.elapsed()), kernel.rates());
            let text = [kernel.with_shares()]
                .into_iter()
                .chain(lines.iter().map(|line| format!("  from {line}")))
                .collect::<Vec<_>>()
                .join("\n")
                .replace('\n', &format!("\n{:COLUMNS$}", ""));
            write!(f, "\n{share:4.1}% {launches:9} {each:>9.1?} {flops:8.1} {bytes:7.1}  {text}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile").field("elapsed", &self.elapsed()).field("kernels", &self.kernels).finish()
    }
}
