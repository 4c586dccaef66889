//! rten, on the ONNX file.

use std::time::Instant;

use anyhow::{Context, Result};
use rten::{Model, Value};
use rust_peers::{Input, Workload};

fn main() -> Result<()> {
    let (workload, started) = (Workload::from_arguments()?, Instant::now());
    let model = Model::load_file(workload.folder.join("model.onnx"))?;
    let value = |(shape, input): &(Vec<usize>, Input)| match input {
        Input::Floats(values) => Value::from_shape(&shape[..], values.clone()).map_err(anyhow::Error::from),
        Input::Integers(values) => Value::from_shape(&shape[..], values.iter().map(|&value| value as i32).collect())
            .map_err(anyhow::Error::from),
    };
    let values = workload.inputs.iter().map(value).collect::<Result<Vec<_>, _>>()?;
    workload.serve(started, || {
        let inputs = model.input_ids().iter().zip(&values).map(|(&id, value)| (id, value.into())).collect();
        let [output] = model.run_n(inputs, [model.output_ids()[0]], None)?;
        Ok(output.into_tensor::<f32>().context("the result is not of f32")?.into_data())
    })
}
