//! tracekiln's worker for `run.py`. It speaks the protocol that `worker.py` describes.
//!
//! usage: tracekiln-peers WORKLOAD FOLDER compile|run|profile|save-encoder VARIANT
//!
//! `compile` writes the variant's artifact, and `run` and `profile` load it. `VARIANT` is `plain`, `static` for a model
//! with the sizes of its inputs fixed, `bf16` or `tuned`.

#[path = "../../../tests/common/counting.rs"]
mod counting;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tracekiln::{AotFunction, Autotune, Compiler, Precision, Target, Tensor};
use tracekiln_models::bert::Bert;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::decoder::{self, Generator};
use tracekiln_models::dinov2::Dinov2;
use tracekiln_models::resnet::ResNet;
use tracekiln_models::vit::Vit;
use tracekiln_peers::{memory, take_turns};

const USAGE: &str = "usage: tracekiln-peers WORKLOAD FOLDER compile|run|profile|save-encoder VARIANT";
/// The tokens that are decoded before the text starts again.
const DECODED: usize = 128;

type Forward = Box<dyn Fn(&[Tensor]) -> Tensor + Send + Sync>;

fn checkpoint(folder: &Path) -> Result<Checkpoint> {
    Checkpoint::read(Path::new(&std::fs::read_to_string(folder.join("checkpoint.txt"))?))
}

/// The workload's function, and the example to compile it for.
fn define(workload: &str, folder: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<(Forward, Vec<Tensor>)> {
    if workload.starts_with("minilm") || workload.starts_with("bert") {
        let model = Bert::new(&checkpoint(folder)?)?;
        let example = vec![model.example(); 2];
        return Ok((Box::new(move |x| model.hidden_states(&x[0], &x[1])), example));
    }
    let w = numbered(tensors, "weight");
    let forward: Forward = match workload.trim_end_matches("-odd") {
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
        "dinov2" => {
            let model = Dinov2::new(&checkpoint(folder)?.weights())?;
            Box::new(move |x| model.forward(&x[0]))
        }
        "vit" => {
            let model = Vit::new(&checkpoint(folder)?)?;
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

fn compile(
    workload: &str,
    folder: &Path,
    tensors: &BTreeMap<String, Tensor>,
    variant: &str,
) -> Result<(AotFunction, Duration)> {
    let (inputs, (forward, mut example)) = (numbered(tensors, "input"), define(workload, folder, tensors)?);
    let targets = std::env::var("TRACEKILN_TARGET").ok().map(|name| name.parse::<Target>()).transpose()?;
    let mut compiler = Compiler::new().targets(targets);
    match variant {
        "plain" => {}
        "static" => example.clone_from(&inputs),
        "bf16" => compiler = compiler.matmul_precision(Precision::Bf16),
        "tuned" => {
            let sizes =
                ["batch", "length"].into_iter().zip(inputs[0].dims()).filter(|_| example[0].size(0).get().is_err());
            let tuning = Autotune::within(Duration::from_secs(15)).at(sizes);
            compiler = compiler.autotune(tuning.on_progress(|progress| eprintln!("{progress}")));
        }
        _ => bail!("there is no variant {variant:?}"),
    }
    let started = Instant::now();
    let function = compiler.compile(forward).aot_compile(&example)?;
    function.call::<_, Tensor>(&inputs)?;
    Ok((function, started.elapsed()))
}

/// Reports on the first call, which was `started` before the function was loaded.
fn check(
    function: &AotFunction,
    inputs: &Vec<Tensor>,
    expected: &Tensor,
    started: Instant,
    tolerance: f32,
) -> Result<()> {
    let output: Tensor = function.call(inputs)?;
    let (first, before) = (started.elapsed(), counting::allocated());
    let output_bytes = function.call::<_, Tensor>(inputs)?.numel().get()? * output.dtype().size_in_bytes();
    let (extra_bytes, peak) = (counting::allocated() - before - output_bytes, memory("VmHWM"));
    let error: f32 = (&output - expected).abs().amax(..).item()?;
    let relative: f32 = ((output - expected).square().sum(..) / expected.square().sum(..)).sqrt().item()?;
    ensure!(error <= tolerance, "the result is {error} away from PyTorch");
    let first = first.as_secs_f64();
    println!(
        "{}",
        json!({"first": first, "error": error, "relative": relative, "extra_bytes": extra_bytes, "peak_bytes": peak})
    );
    Ok(())
}

/// Times `run` in turns, or prints its profile.
fn measure<T>(command: &str, mut run: impl FnMut() -> Result<T>) -> Result<()> {
    if command == "run" {
        return take_turns(run);
    }
    let mut for_a_second = || {
        let started = Instant::now();
        std::iter::repeat_with(&mut run)
            .take_while(|_| started.elapsed().as_secs() < 1)
            .try_for_each(|outcome| outcome.map(drop))
    };
    for_a_second()?;
    let (outcome, profile) = tracekiln::debug::profile(for_a_second);
    println!("{profile}");
    outcome
}

fn decode(folder: &Path, command: &str) -> Result<()> {
    let model = decoder::from_checkpoint(&checkpoint(folder)?)?;
    let (mut generator, mut token, mut positions) = (Generator::new(&*model, DECODED)?, 1, (0..DECODED).cycle());
    let mut step = || {
        if positions.next() == Some(0) {
            generator.restart();
        }
        generator.next(&[token]).map(|next| token = next)
    };
    (0..3).try_for_each(|_| step())?;
    println!("{{}}");
    measure(command, step)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [workload, folder, command, variant] = &arguments[..] else { bail!(USAGE) };
    let folder = Path::new(folder);
    let artifact = folder.join(format!("{variant}.kiln"));
    let data = || tracekiln::load_safetensors(folder.join("data.safetensors"));
    match (&workload[..], &command[..]) {
        ("decode", "compile") => println!("{{}}"),
        ("decode", "run" | "profile") => decode(folder, command)?,
        (_, "save-encoder") => {
            Bert::new(&checkpoint(folder)?)?.compile(&Compiler::new())?.save(folder.join("encoder.kiln"))?
        }
        (_, "compile") => {
            let (function, first) = compile(workload, folder, &data()?, variant)?;
            function.save(&artifact)?;
            println!("{}", json!({"first": first.as_secs_f64()}));
        }
        (_, "run" | "profile") => {
            let tensors = data()?;
            let (inputs, expected) =
                (numbered(&tensors, "input"), tensors.get("expected").context("the data has no result")?);
            let started = Instant::now();
            // SAFETY: `compile` wrote the file.
            let function = unsafe { tracekiln::load(&artifact) }?;
            check(&function, &inputs, expected, started, if variant == "bf16" { 0.25 } else { 1e-4 })?;
            measure(command, || Ok(function.call::<_, Tensor>(&inputs)?))?;
        }
        _ => bail!(USAGE),
    }
    Ok(())
}
