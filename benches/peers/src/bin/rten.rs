//! Prints the seconds from rten's loading of an ONNX encoder to its first result on 16 tokens.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rten::{Model, Value};

fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("usage: rten MODEL.onnx")?;
    let started = Instant::now();
    let model = Model::load_file(path)?;
    let mut inputs = Vec::new();
    for (name, value) in [("input_ids", 1996i32), ("attention_mask", 1), ("token_type_ids", 0)] {
        inputs.push((model.node_id(name)?, Value::from_shape([1, 16], vec![value; 16])?.into()));
    }
    let [hidden] = model.run_n(inputs, [model.node_id("last_hidden_state")?], None)?;
    let elapsed = started.elapsed();
    ensure!(hidden.into_shape_vec::<f32, 3>()?.0 == [1, 16, 384], "the result has another shape");
    println!("{}", elapsed.as_secs_f64());
    Ok(())
}
