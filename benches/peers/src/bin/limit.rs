//! A worker for `run.py` that stands for the hardware. Its time is what all cores need for so many floating-point
//! operations with nothing else to do, or for reading so many bytes, whichever is longer.
//!
//! usage: limit FLOPS BYTES

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tracekiln::Target;

/// Enough independent sums to cover the latency of two multipliers.
const SUMS: usize = 12;
/// Memory is read in this many streams at once, since one leaves the prefetchers short of work.
const STREAMS: [usize; 3] = [1, 2, 4];
/// A sample is long enough that starting the threads does not count.
const SAMPLE_STEPS: usize = 1 << 20;
const SAMPLE_BYTES: usize = 64 << 20;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line([u64; 8]);

/// Returns the operations done.
#[inline(always)]
fn multiply_add<const LANES: usize>() -> usize {
    let (mut sums, x) = (black_box([[1f32; LANES]; SUMS]), black_box(0.5f32));
    for _ in 0..SAMPLE_STEPS {
        // With a loop for each vector, LLVM would vectorize the one around those for AVX-512, by gathers.
        for sum in sums.as_flattened_mut() {
            *sum = x.mul_add(x, *sum);
        }
    }
    black_box(sums);
    2 * LANES * SUMS * SAMPLE_STEPS
}

fn multiply_add_on(target: Target) -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        fn avx2() -> usize {
            multiply_add::<8>()
        }
        #[target_feature(enable = "avx512f")]
        fn avx512() -> usize {
            multiply_add::<16>()
        }
        match target {
            // SAFETY: `main` has checked that the machine runs the target.
            Target::X86_64V3 => return unsafe { avx2() },
            // SAFETY: as above.
            Target::X86_64V4 => return unsafe { avx512() },
            _ => {}
        }
    }
    multiply_add::<4>()
}

/// One word of each line brings in the whole. Returns the bytes read.
fn read(lines: &[Line], streams: usize) -> usize {
    let (len, passes) = (lines.len() / streams, SAMPLE_BYTES.div_ceil(size_of_val(lines)));
    for _ in 0..passes {
        let lines = black_box(lines);
        black_box(
            (0..len).fold(0, |all, at| (0..streams).fold(all, |all, stream| all ^ lines[stream * len + at].0[0])),
        );
    }
    passes * len * streams * size_of::<Line>()
}

/// What all threads together do in a second: the median of the samples that fit in `time`.
fn rate(time: Duration, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let (deadline, mut rates) = (Instant::now() + time, Vec::new());
    while Instant::now() < deadline || rates.len() < 3 {
        let started = Instant::now();
        let done: usize = rayon::broadcast(|thread| work(thread.index())).into_iter().sum();
        rates.push(done as f64 / started.elapsed().as_secs_f64());
    }
    rates.sort_by(f64::total_cmp);
    rates[rates.len() / 2]
}

fn main() -> Result<()> {
    let numbers = std::env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<usize>, _>>()?;
    let [flops, bytes] = numbers[..] else { bail!("usage: limit FLOPS BYTES") };
    let target = std::env::var("TRACEKILN_TARGET").map_or_else(|_| Target::host(), |name| name.parse())?;
    if !Target::supported().contains(&target) {
        bail!("this machine does not run {target}");
    }
    let each = (bytes / size_of::<Line>() / rayon::current_num_threads()).max(64);
    let memory = rayon::broadcast(|_| vec![Line([1; 8]); each]);
    let measure = |time: Duration| {
        let bandwidths = STREAMS.map(|streams| rate(time / 5, |thread| read(&memory[thread], streams)));
        (rate(time * 2 / 5, |_| multiply_add_on(target)), bandwidths.into_iter().fold(0.0, f64::max))
    };
    let (peak, bandwidth) = measure(Duration::from_millis(300));
    println!("{}", serde_json::json!({"peak": peak, "bandwidth": bandwidth}));
    for line in std::io::stdin().lines() {
        let (peak, bandwidth) = measure(Duration::from_secs_f64(line?.parse()?));
        println!("{}", f64::max(flops as f64 / peak, bytes as f64 / bandwidth));
    }
    Ok(())
}
