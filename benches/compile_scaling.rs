//! How the time and memory of compiling grow with the graph: `cargo bench --bench compile_scaling [NAME]`.

#[path = "../tests/common/counting.rs"]
mod counting;

use std::time::{Duration, Instant};

use tracekiln::prelude::*;

/// A graph with this many repeats of some part, from an input of `[batch, 16, 8, 8]`.
type Family = fn(&Tensor, usize) -> Vec<Tensor>;

fn weight(shape: &[usize], number: usize) -> Tensor {
    let count = shape.iter().product();
    Tensor::from_vec((0..count).map(|at| ((at + number) % 7) as f32 * 0.01).collect(), shape)
}

/// Step `number` of a chain of slices, pads, strides, windows, concatenations and resizes of a matrix's last axis.
fn resized(x: Tensor, number: usize) -> Tensor {
    let size = x.size(1);
    match number % 7 {
        0 => x.pad([1.into(), size % 3], 1),
        1 => Tensor::cat(&[&x, &x.slice(1, 1, -1, 3)], 1),
        2 => x.pad([2, 1], 0).unfold(1, 3, 2).sum(2),
        3 => x.unsqueeze(0).interpolate(Resize::scale_factor(1.5)).squeeze(0),
        4 => x.slice(1, size / 5 - 2, -1, 1),
        5 => x.roll(size / 2, 1),
        _ => x.slice(1, 1, -1, 1).tanh(),
    }
}

const FAMILIES: [(&str, Family); 9] = [
    ("chain", |x, repeats| vec![(0..repeats).fold(x.clone(), |x, _| (&x + &x).tanh())]),
    // No two loops are alike, so that each needs its own code.
    ("distinct", |x, repeats| vec![(0..repeats).fold(x.clone(), |x, number| (x * (number as f64 + 0.5)).softmax(-1))]),
    ("transformer", |x, repeats| {
        let layer = |x: Tensor, number| {
            let q = x.linear(&weight(&[8, 8], number), None).gelu();
            (q.scaled_dot_product_attention(&q, &x, None) + x).layer_norm(None, None, 1e-5)
        };
        vec![(0..repeats).fold(x.clone(), layer)]
    }),
    ("convolutions", |x, repeats| {
        let layer = |x: Tensor, number| {
            (x.conv2d(&weight(&[16, 16, 3, 1], number), None, ConvOptions::new().same_padding()) + x).relu()
        };
        vec![(0..repeats).fold(x.clone(), layer)]
    }),
    // Each size is a new formula of the one before it.
    ("sizes", |x, repeats| vec![(0..repeats).fold(x.flatten(1, -1).t(), |x, _| (0..7).fold(x, resized))]),
    ("masks", |x, repeats| vec![(0..repeats).fold(x.clone(), |x, _| x.masked_select(&x.gt(0)).diff(0))]),
    ("outputs", |x, repeats| (0..repeats).map(|number| (x + number).sum(-1)).collect()),
    ("concatenation", |x, repeats| vec![Tensor::cat(&(0..repeats).map(|number| x + number).collect::<Vec<_>>(), 1)]),
    ("scatters", |x, repeats| {
        let index = Tensor::from_vec(vec![3i64, 1], [2]);
        vec![(0..repeats).fold(x.clone(), |x, _| x.index_add(1, &index, &x.narrow(1, 0, 2).cumsum(-1)))]
    }),
];

fn main() -> Result<()> {
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let example = Tensor::fake((Dim::dynamic("batch", 1..), 16, 8, 8), DType::F32);
    println!(
        "| graph | 1,000 ops | 10,000 | 100,000 | steepest tenfold, in time | in memory |\n|---|---|---|---|---|---|"
    );
    for (name, family) in FAMILIES.into_iter().filter(|(name, _)| only.as_deref().is_none_or(|only| only == *name)) {
        let nodes = |repeats| compile(|x: &Tensor| family(x, repeats)).trace(&example).map(|graph| graph.nodes().len());
        let fewest = 1000usize.div_ceil(nodes(2)? - nodes(1)?);
        let (mut times, mut peaks) = ([Duration::MAX; 3], [0.0; 3]);
        // The sizes take turns, so that a slow minute falls on all alike.
        for (size, scale) in [1, 10, 100].into_iter().enumerate().cycle().take(9) {
            let (function, started) = (compile(|x: &Tensor| family(x, fewest * scale)), Instant::now());
            peaks[size] =
                counting::peak_of(|| drop(function.aot_compile(&example).expect("the graph is valid"))) as f64;
            times[size] = times[size].min(started.elapsed());
        }
        let steepest = |[a, b, c]: [f64; 3]| (b / a).max(c / b);
        let ([a, b, c], time) = (times, steepest(times.map(|time| time.as_secs_f64())));
        println!("| {name} | {a:.0?} | {b:.0?} | {c:.1?} | {time:.1} | {:.1} |", steepest(peaks));
    }
    if only.is_none_or(|only| only == "sizes") {
        let chain = |ops: usize| compile(move |x: &Tensor| (0..ops).fold(x.flatten(1, -1).t(), resized));
        let [short, long] = fastest([100, 1000], |ops| chain(ops).aot_compile(&example).map(drop))?;
        println!(
            "\na chain of 100 ops on a dynamic axis: {short:.0?}, and of 1,000: {long:.0?}, {:.1} times",
            long.div_duration_f64(short)
        );
    }
    Ok(())
}

/// The least time of `work` at each of two scales, which take turns.
fn fastest(scales: [usize; 2], work: impl Fn(usize) -> Result<()>) -> Result<[Duration; 2]> {
    let mut times = [Duration::MAX; 2];
    for turn in 0..10 {
        let started = Instant::now();
        work(scales[turn % 2])?;
        times[turn % 2] = times[turn % 2].min(started.elapsed());
    }
    Ok(times)
}
