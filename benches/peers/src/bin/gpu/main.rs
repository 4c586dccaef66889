//! tracekiln's worker for `gpu.py` and `gpu_models.py`. Each command reads what the script has put in a folder, and
//! prints one line of JSON.

mod models;
mod workloads;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tracekiln::Quantization;
use tracekiln::prelude::*;
use workloads::Form;

const USAGE: &str = "usage: gpu time|profile WORKLOAD FOLDER [dynamic | varied | SECONDS OF TUNING | QUANTIZATION], \
                     gpu transfer, or gpu start|encoder|llama|resnet|train FOLDER";
const GPU: Device = Device::Cuda(0);

/// The median time of a call in microseconds, by the method of `gpu.py`.
fn median_micros(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    const CALLS: usize = 10;
    let mut samples = Vec::new();
    for _ in 0..25 {
        GPU.synchronize()?;
        let started = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        GPU.synchronize()?;
        samples.push(started.elapsed().as_secs_f64() * 1e6 / CALLS as f64);
    }
    let warm = &mut samples[5..];
    warm.sort_by(f64::total_cmp);
    Ok(warm[warm.len() / 2])
}

/// The norm of the difference, over that of `expected`.
fn relative_error(got: &Tensor, expected: &Tensor) -> Result<f32> {
    let error = compile(|got: &Tensor, expected: &Tensor| {
        let (got, expected) = (got.cast(DType::F32), expected.cast(DType::F32));
        ((got - &expected).square().sum(..) / expected.square().sum(..)).sqrt()
    });
    Ok(error.call((got, expected))?.item()?)
}

fn time(name: &str, folder: &Path, option: Option<&str>, with_profile: bool) -> Result<Value> {
    let (form, quantization): (_, Option<Quantization>) = match option {
        None => (Form::Plain, None),
        Some("dynamic") => (Form::Dynamic, None),
        Some("varied") => (Form::Varied, None),
        Some(option) => match option.parse() {
            Ok(seconds) => (Form::Tuned(Duration::from_secs(seconds)), None),
            Err(_) => (Form::Plain, Some(option.parse()?)),
        },
    };
    let is_weight =
        |name: &str, tensor: &Tensor| tensor.rank() == 2 && !name.starts_with("input") && name != "expected";
    let tensors = tracekiln::load_safetensors(folder.join("data.safetensors"))?;
    let tensors = tensors.quantize_weights_with(|name, tensor| quantization.filter(|_| is_weight(name, tensor)));
    GPU.check()?;
    let (mut call, started) = (workloads::define(name, folder, &tensors, form)?, Instant::now());
    let output = call()?;
    GPU.synchronize()?;
    let (first, error) = (started.elapsed().as_secs_f64(), relative_error(&output, &tensors["expected"])?);
    let micros = median_micros(|| Ok(call().map(drop)?))?;
    if with_profile {
        let (outcome, profile) = tracekiln::debug::profile(|| (0..5).try_for_each(|_| call().map(drop)));
        eprintln!("{profile}");
        outcome?;
    }
    Ok(json!({"first": first, "error": error, "micros": micros, "bytes": GPU.memory_reserved()?}))
}

/// The first result of the encoder that `time` has left in the folder as an artifact.
fn start(folder: &Path) -> Result<Value> {
    // SAFETY: this program wrote the file.
    let encoder = unsafe { tracekiln::load(folder.join("model.kiln")) }?;
    let ones = Tensor::ones([1, 128], DType::I64).to(GPU);
    let states: Tensor = encoder.call(&vec![ones.clone(), ones])?;
    Ok(json!({"values": states.to(Device::Cpu).cast(DType::F32).to_vec::<f32>()?.len()}))
}

/// The bytes a second at which ordinary memory goes to the GPU, and comes back.
fn transfer() -> Result<Value> {
    const BYTES: usize = 1 << 27;
    let on_host = Tensor::from_vec(vec![1u8; BYTES], [BYTES]);
    let on_gpu = on_host.to(GPU);
    let speed =
        |from: &Tensor, to| Ok::<_, anyhow::Error>(BYTES as f64 * 1e6 / median_micros(|| Ok(from.to(to).check()?))?);
    Ok(json!({"up": speed(&on_host, GPU)?, "down": speed(&on_gpu, Device::Cpu)?}))
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let report = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [command @ ("time" | "profile"), name, folder, ref option @ ..] => {
            time(name, folder.as_ref(), option.first().copied(), command == "profile")?
        }
        ["start", folder] => start(folder.as_ref())?,
        ["transfer"] => transfer()?,
        ["encoder", folder] => models::save_encoder(folder.as_ref())?,
        ["llama", folder] => models::greedy_tokens(folder.as_ref())?,
        ["resnet", folder] => models::classify(folder.as_ref())?,
        ["train", folder] => models::train(folder.as_ref())?,
        _ => bail!(USAGE),
    };
    println!("{report}");
    Ok(())
}
