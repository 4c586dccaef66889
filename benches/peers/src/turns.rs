//! The timing loop of every Rust worker.

use std::time::{Duration, Instant};

use anyhow::Result;

/// For each line of input, calls `run` for that many seconds and prints the median time.
pub fn take_turns<T>(mut run: impl FnMut() -> Result<T>) -> Result<()> {
    for line in std::io::stdin().lines() {
        let (deadline, mut samples) = (Instant::now() + Duration::from_secs_f64(line?.parse()?), Vec::new());
        while Instant::now() < deadline || samples.len() < 3 {
            let started = Instant::now();
            std::hint::black_box(run()?);
            samples.push(started.elapsed());
        }
        samples.sort();
        println!("{}", samples[samples.len() / 2].as_secs_f64());
    }
    Ok(())
}
