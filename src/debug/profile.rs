//! Where the time of compiled calls goes.

use std::fmt;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::runtime::probe::{Timing, probe};
use crate::runtime::program::Kernel;

/// Runs `work`, and times each kernel of the compiled or loaded functions that it calls on this thread.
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
    let (result, timings) = probe(None, work);
    (result, Profile::new(started.elapsed(), &timings))
}

/// What [`profile`] measured. It prints as a table.
#[derive(Clone, Debug)]
pub struct Profile {
    elapsed: Duration,
    kernels: Vec<KernelProfile>,
}

/// The totals of the kernels that have the same stages and sizes, as those of a model's layers do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KernelProfile {
    /// A line for its rows, then one for each stage.
    pub description: String,
    /// How often it ran.
    pub launches: usize,
    /// How long that took.
    pub time: Duration,
    /// Two for each multiplication in its matrix products.
    pub flops: f64,
    /// What it read and wrote, besides the values that never leave it.
    pub bytes: f64,
}

impl Profile {
    fn new(elapsed: Duration, timings: &[Timing]) -> Profile {
        let mut by_address: FxHashMap<usize, &Kernel> = FxHashMap::default();
        let mut totals: FxHashMap<String, KernelProfile> = FxHashMap::default();
        for Timing { program, kernel, symbols, duration, flops, .. } in timings {
            if !by_address.contains_key(kernel) {
                by_address.extend(program.plan.kernels().into_iter().map(|kernel| (kernel.address(), kernel)));
            }
            let kernel = by_address[kernel];
            let description =
                kernel.show(&|id| program.sizes[id.index()].evaluate_at(symbols).unwrap_or(0).to_string());
            let total = totals.entry(description).or_default();
            total.launches += 1;
            total.time += *duration;
            total.flops += flops;
            total.bytes += kernel.traffic.evaluate_at(symbols).unwrap_or(0) as f64;
        }
        let mut kernels: Vec<_> =
            totals.into_iter().map(|(description, total)| KernelProfile { description, ..total }).collect();
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
        Profile { elapsed, kernels }
    }

    /// The kernels that ran, the slowest first.
    pub fn kernels(&self) -> &[KernelProfile] {
        &self.kernels
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const COLUMNS: usize = 44;
        let inside: Duration = self.kernels.iter().map(|kernel| kernel.time).sum();
        writeln!(f, "{:.2?}, of which {inside:.2?} in kernels", self.elapsed)?;
        write!(f, "share  launches      each  GFLOP/s    GB/s  kernel")?;
        for KernelProfile { description, launches, time, flops, bytes } in &self.kernels {
            let (share, each) = (100.0 * time.div_duration_f64(self.elapsed), time.div_f64(*launches as f64));
            let [flops, bytes] = [flops, bytes].map(|amount| amount / time.as_nanos().max(1) as f64);
            let description = description.replace('\n', &format!("\n{:COLUMNS$}", ""));
            write!(f, "\n{share:4.1}% {launches:9} {each:>9.1?} {flops:8.1} {bytes:7.1}  {description}")?;
        }
        Ok(())
    }
}
