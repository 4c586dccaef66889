//! candle, with its own models on the checkpoint.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{bert, resnet, vit};
use rust_peers::{Input, Workload};

const CLASSES: usize = 1000;

fn main() -> Result<()> {
    let (workload, started, device) = (Workload::from_arguments()?, Instant::now(), Device::Cpu);
    let checkpoint = PathBuf::from(std::fs::read_to_string(workload.folder.join("checkpoint.txt"))?);
    let config = std::fs::read_to_string(checkpoint.join("config.json"))?;
    // Old checkpoints call a norm's parameters gamma and beta.
    let renamed =
        |(name, tensor): (String, Tensor)| (name.replace(".gamma", ".weight").replace(".beta", ".bias"), tensor);
    let tensors = candle_core::safetensors::load(checkpoint.join("model.safetensors"), &device)?;
    let weights = VarBuilder::from_tensors(tensors.into_iter().map(renamed).collect(), DType::F32, &device);
    let tensor = |(shape, input): &(Vec<usize>, Input)| match input {
        Input::Floats(values) => Tensor::from_slice(values, &shape[..], &device),
        Input::Integers(values) => Tensor::from_slice(values, &shape[..], &device),
    };
    let x = workload.inputs.iter().map(tensor).collect::<Result<Vec<_>, _>>()?;
    let serve = |forward: &dyn Fn() -> candle_core::Result<Tensor>| {
        workload.serve(started, || Ok(forward()?.flatten_all()?.to_vec1()?))
    };
    match &workload.name[..] {
        "resnet18" | "resnet50" => {
            let model =
                if workload.name == "resnet18" { resnet::resnet18 } else { resnet::resnet50 }(CLASSES, weights)?;
            serve(&|| model.forward(&x[0]))
        }
        "vit" => {
            let model = vit::Model::new(&vit::Config::vit_base_patch16_224(), CLASSES, weights)?;
            serve(&|| model.forward(&x[0]))
        }
        _ => {
            let model = bert::BertModel::load(weights, &serde_json::from_str(&config)?)?;
            serve(&|| model.forward(&x[0], &x[2], Some(&x[1])))
        }
    }
}
