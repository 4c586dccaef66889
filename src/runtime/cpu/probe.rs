//! What a call may ask to know of each kernel that it launches on the CPU: how long each of its stages took.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::base::Result;
use crate::graph::Graph;
use crate::program::Sizes;
use crate::program::cpu::{Choice, Kernel, Program, Stage};
use crate::runtime::probe::NanScan;

/// The probes of one call. An ordinary call has none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Probes<'a> {
    pub timer: Option<&'a Timer>,
    pub nan_scan: Option<&'a NanScan<'a>>,
}

/// Times each launch of the calls that carry it.
#[derive(Default)]
pub(crate) struct Timer {
    /// A choice for every kernel to take in place of its own.
    pub(super) trial: Option<Choice>,
    timings: Mutex<Vec<Timing>>,
}

/// One launch of a kernel.
pub(crate) struct Timing {
    pub program: Arc<Program>,
    pub graph: Arc<Graph>,
    /// The kernel's number in the program.
    pub kernel: usize,
    /// The values of the graph's symbols.
    pub symbols: Vec<i64>,
    pub rows: usize,
    pub started: Instant,
    pub duration: Duration,
    /// Two for each multiplication in its matrix products.
    pub flops: f64,
    /// The seconds that all threads spent in each stage, if the kernel ran in blocks and was on no trial.
    pub stages: Vec<f64>,
}

impl Timer {
    /// A timer under which every kernel takes `choice`.
    pub fn for_trial(choice: Choice) -> Timer {
        Timer { trial: Some(choice), ..Timer::default() }
    }

    /// The launches that it has timed since this was last called.
    pub fn take_timings(&self) -> Vec<Timing> {
        std::mem::take(&mut self.timings.lock().unwrap_or_else(PoisonError::into_inner))
    }

    #[cold]
    pub(super) fn time(
        &self,
        (program, graph): (&Arc<Program>, &Arc<Graph>),
        kernel: &Kernel,
        sizes: Sizes<'_>,
        launch: &mut dyn FnMut(&StageClocks) -> Result<()>,
    ) -> Result<()> {
        // Reading a clock for each stage would disturb a trial.
        let timed_stages = if self.trial.is_some() { 0 } else { kernel.stages.len() };
        let clocks = StageClocks { nanoseconds: (0..timed_stages).map(|_| AtomicU64::new(0)).collect() };
        let started = Instant::now();
        let outcome = launch(&clocks);
        let duration = started.elapsed();

        let (rows, mut flops) = (sizes.get(kernel.rows), 0.0);
        for stage in &kernel.stages {
            if let Stage::Matmul(matmul) = stage {
                flops += 2.0 * rows as f64 * sizes.get(matmul.depth) as f64 * sizes.get(matmul.columns) as f64;
            }
        }
        self.timings.lock().unwrap_or_else(PoisonError::into_inner).push(Timing {
            program: program.clone(),
            graph: graph.clone(),
            kernel: kernel.number,
            symbols: sizes.symbols.to_vec(),
            rows,
            started,
            duration,
            flops,
            stages: clocks.nanoseconds.into_iter().map(|clock| clock.into_inner() as f64 / 1e9).collect(),
        });
        outcome
    }
}

/// The time that all threads spend in each stage of one launch. By default it times nothing.
#[derive(Default)]
pub(super) struct StageClocks {
    nanoseconds: Vec<AtomicU64>,
}

impl StageClocks {
    #[inline]
    pub fn time(&self, stage: usize, work: impl FnOnce()) {
        let running = self.nanoseconds.get(stage).map(|clock| (clock, Instant::now()));
        work();
        if let Some((clock, started)) = running {
            clock.fetch_add(started.elapsed().as_nanos() as u64, Ordering::Relaxed);
        }
    }
}
