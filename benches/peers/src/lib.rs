//! What tracekiln's workers share.

use std::time::{Duration, Instant};

use anyhow::Result;

/// A field of `/proc/self/status`, such as `VmHWM`, in bytes.
pub fn memory(field: &str) -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        |line: &str| line.strip_prefix(field)?.strip_prefix(':')?.trim().strip_suffix(" kB")?.parse::<usize>().ok();
    Some(status.lines().find_map(kibibytes)? * 1024)
}

/// For each line of input, calls `run` for that many seconds and prints the median time.
pub fn take_turns<T>(mut run: impl FnMut() -> tracekiln::Result<T>) -> Result<()> {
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
