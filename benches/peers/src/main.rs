//! tracekiln's worker for `run.py`. It speaks the protocol that `worker.py` describes.
//!
//! usage: tracekiln-peers WORKLOAD FOLDER [--loaded | --save-encoder]

#[path = "../../../tests/common/counting.rs"]
mod counting;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tracekiln::{AotFunction, Compiler, Target, Tensor};
use tracekiln_models::bert::Bert;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::resnet::ResNet;
use tracekiln_peers::{memory, take_turns};

type Forward = Box<dyn Fn(&[Tensor]) -> Tensor + Send + Sync>;

fn checkpoint(folder: &Path) -> Result<Checkpoint> {
    Checkpoint::read(Path::new(&std::fs::read_to_string(folder.join("checkpoint.txt"))?))
}

/// The workload's function, and the example to compile it for.
fn define(workload: &str, folder: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<(Forward, Vec<Tensor>)> {
    if workload.starts_with("minilm") {
        let model = Bert::new(&checkpoint(folder)?)?;

        let example = vec![model.example(); 2];
        return Ok((Box::new(move |x| model.hidden_states(&x[0], &x[1])), example));
    }
    let w = numbered(tensors, "weight");
    let forward: Forward = match workload {
        "add-3x4" => Box::new(|x| &x[0] + &x[1]),
        "swiglu" => Box::new(|x| x[0].silu() * &x[1]),
        "bias-gelu" => Box::new(move |x| (&x[0] + &w[0]).gelu()),
        "softmax" => Box::new(|x| (&x[0] * 0.125 + &x[1]).softmax(-1)),
        "add-layernorm" => Box::new(move |x| (&x[0] + &x[1]).layer_norm(&w[0], &w[1], 1e-5)),
        "linear-gelu" => Box::new(move |x| x[0].linear(&w[0], &w[1]).gelu()),
        "attention" => Box::new(|x| x[0].scaled_dot_product_attention(&x[1], &x[2], None)),
        "resnet18" | "resnet50" => {
            let model = ResNet::new(&checkpoint(folder)?)?;
            Box::new(move |x| model.logits(&x[0]))
        }
        _ => bail!("there is no workload {workload:?}"),
    };
    Ok((forward, numbered(tensors, "input")))
}

/// Copies of `name.0`, `name.1`, ..., each in an allocation of its own as the peers' are.
fn numbered(tensors: &BTreeMap<String, Tensor>, name: &str) -> Vec<Tensor> {
    let copy = |tensor: &Tensor| tracekiln::compile(|x: &Tensor| x * 1).call(tensor).expect("any tensor can be copied");
    (0..).map_while(|number| tensors.get(&format!("{name}.{number}"))).map(copy).collect()
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [workload, folder, flags @ ..] = &arguments[..] else {
        bail!("usage: tracekiln-peers WORKLOAD FOLDER [--loaded | --save-encoder]")
    };
    let (folder, loaded) = (Path::new(folder), flags == ["--loaded"]);
    if flags == ["--save-encoder"] {
        return Ok(Bert::new(&checkpoint(folder)?)?.compile(&Compiler::new())?.save(folder.join("encoder.kiln"))?);
    }
    let (tensors, artifact) =
        (tracekiln::load_safetensors(folder.join("data.safetensors"))?, folder.join("model.kiln"));
    let inputs = numbered(&tensors, "input");
    let definition = (!loaded).then(|| define(workload, folder, &tensors)).transpose()?;
    let targets = std::env::var("TRACEKILN_TARGET").ok().map(|name| name.parse::<Target>()).transpose()?;

    let started = Instant::now();
    let function: AotFunction = match definition {
        Some((forward, example)) => Compiler::new().targets(targets).compile(forward).aot_compile(&example)?,
        // SAFETY: the worker that compiled this workload wrote the file.
        None => unsafe { tracekiln::load(&artifact) }?,
    };
    let output: Tensor = function.call(&inputs)?;
    let first = started.elapsed();

    let before = counting::allocated();
    let output_bytes = function.call::<_, Tensor>(&inputs)?.numel().get()? * output.dtype().size_in_bytes();
    let (extra_bytes, peak) = (counting::allocated() - before - output_bytes, memory("VmHWM"));
    let error: f32 =
        (output - tensors.get("expected").context("the data has no expected result")?).abs().amax(..).item()?;
    ensure!(error <= 1e-4, "{workload} is {error} away from PyTorch");
    if !loaded {
        function.save(&artifact)?;
    }
    println!(
        "{}",
        json!({"first": first.as_secs_f64(), "error": error, "extra_bytes": extra_bytes, "peak_bytes": peak})
    );

    take_turns(|| function.call::<_, Tensor>(&inputs))
}
