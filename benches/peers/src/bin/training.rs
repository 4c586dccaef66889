//! tracekiln's worker for `training.py`.
//!
//! usage: training FILE HEADS LAYERS [--save | --memory | --profile]

use anyhow::{Context, Result, bail};
use serde_json::json;
use tracekiln::nn::Weights;
use tracekiln::prelude::*;
use tracekiln_models::training::{Shape, Trainer, Transformer};
use tracekiln_peers::{memory, take_turns};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [file, heads, layers, flags @ ..] = &arguments[..] else {
        bail!("usage: training FILE HEADS LAYERS [--save | --memory | --profile]")
    };
    let before = memory("RssAnon").context("this system does not show its memory")?;
    let tensors = tracekiln::load_safetensors(file)?;
    let (text, sizes) = (&tensors["text"] + 0, tensors["positions.weight"].dims());
    let shape = Shape { context: sizes[0], width: sizes[1], heads: heads.parse()?, layers: layers.parse()? };
    let (mut trainer, rate) = (Trainer::new(Transformer::new(&Weights::from(tensors), shape)?), Tensor::scalar(1e-4));
    let step = compile(|trainer: &mut Trainer, text: &Tensor, rate: &Tensor| trainer.step(text, rate, (0.0, rate)));
    let artifact = std::path::Path::new(file).with_extension("kiln");
    match flags.first().map(String::as_str) {
        None => {
            println!("{}", json!({"loss": step.call((&mut trainer, &text, &rate))?.item::<f32>()?}));
            take_turns(|| Ok(step.call((&mut trainer, &text, &rate))?))?;
        }
        Some("--profile") => {
            let mut ten_steps = || (0..10).try_for_each(|_| step.call((&mut trainer, &text, &rate)).map(drop));
            ten_steps()?;
            let (outcome, profile) = tracekiln::debug::profile(ten_steps);
            println!("{profile}");
            outcome?;
        }
        Some("--save") => step.aot_compile((&mut trainer, &text, &rate))?.save(artifact)?,
        // All that the process gains counts. It loads the step, so that the compiler's own memory is no part of that.
        Some(_) => {
            // SAFETY: `--save` wrote the file.
            let step = unsafe { tracekiln::load(artifact) }?;
            let mut peak_after = |steps: usize| {
                (0..steps).try_for_each(|_| step.call::<_, Tensor>((&mut trainer, &text, &rate)).map(drop))?;
                Ok::<_, Error>(memory("VmHWM").zip(memory("RssFile")).map(|(peak, code)| peak - code - before))
            };
            println!("{}", json!({"early": peak_after(50)?}));
            println!("{}", json!({"late": peak_after(950)?}));
        }
    }
    Ok(())
}
