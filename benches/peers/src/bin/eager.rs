//! tracekiln's side of `eager.py`: `eager MODEL INPUTS`, or `eager ROWS COLUMNS --random` to make one random weight.

use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde_json::json;
use tracekiln::import::Model;
use tracekiln::nn::{Embedding, Weights};
use tracekiln::{Tensor, load_safetensors};
use tracekiln_peers::{memory, take_turns};

fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [model, inputs] => {
            let (model, inputs) = (Model::open(model)?, load_safetensors(inputs)?);
            let first: Tensor = model.forward(&inputs)?.into_values().next().context("the model has no output")?;
            println!("{}", json!({ "size": first.abs().sum(..).item::<f32>()? }));
            take_turns(|| Ok(model.forward(&inputs)?))
        }
        [rows, columns, flag] if flag == "--random" => {
            let before = memory("VmHWM").context("this system does not show its memory")?;
            let (rows, columns, started) = (rows.parse()?, columns.parse()?, Instant::now());
            Embedding::new(&Weights::random(0), rows, columns)?;
            let (seconds, peak) = (started.elapsed().as_secs_f64(), memory("VmHWM").map(|peak| peak - before));
            println!("{}", json!({ "seconds": seconds, "peak": peak }));
            Ok(())
        }
        _ => bail!("usage: eager MODEL INPUTS, or eager ROWS COLUMNS --random"),
    }
}
