//! Any bytes must be refused, or recompile into a function that can be called.
//!
//! The first byte chooses a seed artifact, and whether the rest is a whole file or that artifact's graph.

#![no_main]

mod seeds;

use std::sync::LazyLock;

use seeds::Seed;
use tracekiln::{Loader, Source, Tensor};

static SEEDS: LazyLock<Vec<Seed>> = LazyLock::new(seeds::all);

libfuzzer_sys::fuzz_target!(init: write_corpus(), |data: &[u8]| {
    let Some((&choice, rest)) = data.split_first() else { return };
    let seed = &SEEDS[usize::from(choice / 2) % SEEDS.len()];
    let file = if choice % 2 == 0 { rest.to_vec() } else { seed.with_graph(rest) };
    let Ok(function) = Loader::new().recompile(Source::bytes(&file)) else { return };
    // A valid graph may loop forever or fill the memory, and that is no finding.
    let text = format!("{:#}", function.graph());
    let modest = text.split(|c: char| !c.is_ascii_digit()).all(|number| number.len() <= 2 || number.starts_with('0'));
    if modest && !text.contains("while") {
        let _ = function.call::<_, Vec<Tensor>>(&seed.inputs);
    }
});

fn write_corpus() {
    std::fs::create_dir_all("corpus/artifact").unwrap();
    for (number, seed) in SEEDS.iter().enumerate() {
        for (mode, bytes) in [&seed.file[..], seed.graph()].into_iter().enumerate() {
            let choice = (2 * number + mode) as u8;
            std::fs::write(format!("corpus/artifact/seed-{choice}"), [&[choice], bytes].concat()).unwrap();
        }
    }
}
