//! tracekiln's side of `arrays.py`: `arrays everyday|layers|table FILE`.
//!
//! It first prints the name of each case. A line of input such as `#7` then compiles that case, writes its operands to
//! the file, and prints what PyTorch needs to run it. Any other line is a number of seconds for which to time it.

#[allow(dead_code)]
#[path = "../../../../../tests/ops/samples.rs"]
mod samples;
#[allow(dead_code)]
#[macro_use]
#[path = "../../../../../tests/ops/table/mod.rs"]
mod table;

mod enlarge;
mod everyday;

use anyhow::{Result, bail};
use serde_json::json;
use table::{Kind, Row};
use tracekiln::prelude::*;
use tracekiln_peers::median_time;

fn main() -> Result<()> {
    let [suite, file] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("usage: arrays everyday|layers|table FILE")
    };
    let cases: Vec<(String, Row, Option<DType>)> = match &suite[..] {
        "everyday" => everyday::cases().into_iter().map(|(name, row)| (name.into(), row, None)).collect(),
        "layers" => everyday::layers().into_iter().map(|(name, row)| (name.into(), row, None)).collect(),
        _ => {
            let in_both = |row: Row| {
                [DType::F32, DType::F64].map(|dtype| (format!("{dtype} {}", row.rust), row.clone(), Some(dtype)))
            };
            table::rows().into_iter().flat_map(in_both).collect()
        }
    };
    println!("{}", json!({ "names": cases.iter().map(|(name, ..)| name).collect::<Vec<_>>() }));

    let mut run: Box<dyn Fn() -> Result<Vec<Tensor>>> = Box::new(|| bail!("no case has been chosen"));
    for line in std::io::stdin().lines() {
        let line = line?;
        let Some(number) = line.strip_prefix('#') else {
            println!("{}", median_time(&run, line.parse()?)?.as_secs_f64());
            continue;
        };
        let (_, row, dtype) = &cases[number.parse::<usize>()?];
        let sample = match dtype {
            Some(dtype) => enlarge::sample(row, *dtype),
            None => Some(enlarge::filled(&row.samples, enlarge::RANGES[0])),
        };
        let Some(samples::Sample { text, inputs }) = sample else {
            println!("null");
            continue;
        };
        tracekiln::save_safetensors(file, row.names.iter().map(|name| name.to_string()).zip(inputs.clone()))?;
        let call = row.call;
        let compiled = compile(move |inputs: &Vec<Tensor>| call(inputs));
        run = Box::new(move || Ok(compiled.call(&inputs)?));
        let magnitude = |y: &Tensor| y.cast(DType::F64).abs().nansum(..).item::<f64>();
        let sizes = match run() {
            Ok(outputs) => outputs.iter().map(magnitude).collect::<Result<Vec<_>, _>>()?,
            Err(error) => {
                println!("{}", json!({ "error": format!("{text}: {error}") }));
                continue;
            }
        };
        println!(
            "{}",
            json!({ "code": row.torch, "sample": text, "sizes": (row.kind != Kind::Random).then_some(sizes) })
        );
    }
    Ok(())
}
