//! The timing loop of every Rust worker.

use std::time::{Duration, Instant};

use anyhow::Result;

/// For each line of input, calls `run` for that many seconds and prints the median time.
pub fn take_turns<T>(mut run: impl FnMut() -> Result<T>) -> Result<()> {
    for line in std::io::stdin().lines() {
        println!("{}", median_time(&mut run, line?.parse()?)?.as_secs_f64());
    }
    Ok(())
}

/// Calls `run` for so many seconds, and at least three times.
pub fn median_time<T>(mut run: impl FnMut() -> Result<T>, seconds: f64) -> Result<Duration> {
    let (deadline, mut samples) = (Instant::now() + Duration::from_secs_f64(seconds), Vec::new());
    while Instant::now() < deadline || samples.len() < 3 {
        let started = Instant::now();
        std::hint::black_box(run()?);
        samples.push(started.elapsed());
    }
    samples.sort();
    Ok(samples[samples.len() / 2])
}
