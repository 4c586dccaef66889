//! Timing each kernel that this thread launches. A call that is not probed pays for one look at a thread-local.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::linked::Call;
use super::program::{Choice, Kernel, Program, Stage};
use crate::graph::Graph;

thread_local! {
    static PROBE: RefCell<Option<Probe>> = const { RefCell::new(None) };
}

struct Probe {
    trial: Option<Choice>,
    timings: Vec<Timing>,
}

/// One launch of a kernel.
pub(crate) struct Timing {
    pub program: Arc<Program>,
    pub graph: Arc<Graph>,
    /// The kernel's address, which `program` keeps taken.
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

impl Kernel {
    /// What tells it from the other kernels in [`Timing`]s.
    pub fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

/// Runs `work`, and times its kernels. With a `trial`, each kernel takes that choice and not its own.
pub(crate) fn probe<T>(trial: Option<Choice>, work: impl FnOnce() -> T) -> (T, Vec<Timing>) {
    struct Restore(Option<Probe>);
    impl Drop for Restore {
        fn drop(&mut self) {
            PROBE.set(self.0.take());
        }
    }
    let _outer = Restore(PROBE.replace(Some(Probe { trial, timings: Vec::new() })));
    let result = work();
    (result, PROBE.take().map_or(Vec::new(), |probe| probe.timings))
}

#[inline]
pub(super) fn is_on() -> bool {
    PROBE.with_borrow(Option::is_some)
}

/// What a probe asks of one launch.
#[derive(Default)]
pub(super) struct Request {
    pub trial: Option<Choice>,
    /// Nanoseconds for each stage, or none.
    clocks: Vec<AtomicU64>,
}

impl Request {
    #[inline]
    pub fn time_stage(&self, number: usize, work: impl FnOnce()) {
        let clock = self.clocks.get(number).map(|clock| (clock, Instant::now()));
        work();
        if let Some((clock, started)) = clock {
            clock.fetch_add(started.elapsed().as_nanos() as u64, Ordering::Relaxed);
        }
    }
}

#[cold]
pub(super) fn time<T>(kernel: &Kernel, call: &Call<'_>, launch: &mut dyn FnMut(&Request) -> T) -> T {
    let trial = PROBE.with_borrow(|probe| probe.as_ref()?.trial);
    let request =
        Request { trial, clocks: kernel.stages.iter().filter(|_| trial.is_none()).map(|_| 0.into()).collect() };
    let started = Instant::now();
    let result = launch(&request);
    let (duration, rows) = (started.elapsed(), call.size(kernel.rows));
    let flops = kernel.stages.iter().map(|stage| match stage {
        Stage::Matmul(matmul) => 2.0 * rows as f64 * call.size(matmul.depth) as f64 * call.size(matmul.columns) as f64,
        Stage::Loop(_) => 0.0,
    });
    let timing = Timing {
        program: call.linked.program.clone(),
        graph: call.linked.graph.clone(),
        started,
        kernel: kernel.address(),
        symbols: call.symbols.to_vec(),
        rows,
        duration,
        stages: request.clocks.into_iter().map(|clock| clock.into_inner() as f64 / 1e9).collect(),
        flops: flops.fold(0.0, |total, flops| total + flops),
    };
    PROBE.with_borrow_mut(|probe| probe.as_mut().map(|probe| probe.timings.push(timing)));
    result
}
