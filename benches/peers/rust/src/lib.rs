//! What the workers for other Rust runtimes share. They speak the protocol that `worker.py` describes.
//!
//! usage: RUNTIME WORKLOAD FOLDER

#[path = "../../src/turns.rs"]
mod turns;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use safetensors::{Dtype, SafeTensors};

/// A workload, as `worker.py` wrote it.
pub struct Workload {
    /// Such as `minilm-1x16`.
    pub name: String,
    /// Where `model.onnx` and `checkpoint.txt` are.
    pub folder: PathBuf,
    /// Each with its shape. An encoder's are its ids, its mask and its segments.
    pub inputs: Vec<(Vec<usize>, Input)>,
    expected: Vec<f32>,
}

/// The elements of an input.
pub enum Input {
    /// Pixels.
    Floats(Vec<f32>),
    /// Tokens.
    Integers(Vec<i64>),
}

impl Workload {
    /// The one that the command line names.
    pub fn from_arguments() -> Result<Workload> {
        let Ok([name, folder]) = <[String; 2]>::try_from(std::env::args().skip(1).collect::<Vec<_>>()) else {
            bail!("usage: RUNTIME WORKLOAD FOLDER")
        };
        let folder = PathBuf::from(folder);
        let bytes = std::fs::read(folder.join("data.safetensors"))?;
        let tensors = SafeTensors::deserialize(&bytes)?;
        let floats = |data: &[u8]| data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        let mut inputs = Vec::new();
        while let Ok(tensor) = tensors.tensor(&format!("input.{}", inputs.len())) {
            let values = match tensor.dtype() {
                Dtype::I64 => Input::Integers(
                    tensor.data().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
                ),
                _ => Input::Floats(floats(tensor.data())),
            };
            inputs.push((tensor.shape().to_vec(), values));
        }
        if let (shape, Input::Integers(ids)) = &inputs[0] {
            inputs.push((shape.clone(), Input::Integers(vec![0; ids.len()])));
        }
        Ok(Workload { name, folder, inputs, expected: floats(tensors.tensor("expected")?.data()) })
    }

    /// Checks the result of `run`, which began to load at `started`, and then times it in turns.
    pub fn serve(&self, started: Instant, mut run: impl FnMut() -> Result<Vec<f32>>) -> Result<()> {
        let output = run()?;
        let first = started.elapsed().as_secs_f64();
        let errors = || output.iter().zip(&self.expected).map(|(got, expected)| (got - expected).abs());
        ensure!(
            output.len() == self.expected.len() && errors().all(|error| error < 2e-3),
            "the result is not PyTorch's"
        );
        println!("{}", serde_json::json!({"first": first, "error": errors().fold(0.0, f32::max)}));
        turns::take_turns(run)
    }
}
