//! tract, on the ONNX file with its sizes fixed, and with threads for its matrix products.

use std::time::Instant;

use anyhow::Result;
use rust_peers::{Input, Workload};
use tract_linalg::multithread::{Executor, set_default_executor};
use tract_onnx::prelude::*;

fn main() -> Result<()> {
    set_default_executor(Executor::multithread(std::thread::available_parallelism()?.get()));
    let (workload, started) = (Workload::from_arguments()?, Instant::now());
    let mut model = tract_onnx::onnx()
        .with_ignore_output_shapes(true)
        .with_ignore_value_info(true)
        .model_for_path(workload.folder.join("model.onnx"))?;
    let mut inputs = TVec::<TValue>::new();
    for (number, (shape, input)) in workload.inputs.iter().enumerate().take(model.inputs.len()) {
        let tensor = match input {
            Input::Floats(values) => Tensor::from_shape(shape, values)?,
            Input::Integers(values) => Tensor::from_shape(shape, values)?,
        };
        model.set_input_fact(number, InferenceFact::dt_shape(tensor.datum_type(), shape))?;
        inputs.push(tensor.into());
    }
    let plan = model.into_optimized()?.into_runnable()?;
    workload.serve(started, || Ok(plan.run(inputs.clone())?[0].to_plain_array_view::<f32>()?.iter().copied().collect()))
}
