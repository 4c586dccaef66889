//! tracekiln's worker for `training.py`.
//!
//! usage: training FILE HEADS LAYERS [--memory]

use anyhow::{Context, Result, bail};
use serde_json::json;
use tracekiln::nn::Weights;
use tracekiln::prelude::*;
use tracekiln_models::training::{Shape, Trainer, Transformer};
use tracekiln_peers::{memory, take_turns};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [file, heads, layers, flags @ ..] = &arguments[..] else {
        bail!("usage: training FILE HEADS LAYERS [--memory]")
    };
    let before = memory("RssAnon").context("this system does not show its memory")?;
    let tensors = tracekiln::load_safetensors(file)?;
    let (text, sizes) = (&tensors["text"] + 0, tensors["positions.weight"].dims());
    let shape = Shape { context: sizes[0], width: sizes[1], heads: heads.parse()?, layers: layers.parse()? };
    let (mut trainer, rate) = (Trainer::new(Transformer::new(&Weights::from(tensors), shape)?), Tensor::scalar(1e-4));
    let step = compile(|trainer: &mut Trainer, text: &Tensor, rate: &Tensor| trainer.step(text, rate, (0.0, rate)));
    let mut run = || step.call((&mut trainer, &text, &rate));
    if flags != ["--memory"] {
        println!("{}", json!({"loss": run()?.item::<f32>()?}));
        return take_turns(|| Ok(run()?));
    }
    // All that the process has gained counts, the compiler's own memory too.
    let mut peak_after = |steps: usize| {
        (0..steps).try_for_each(|_| run().map(drop))?;
        Ok::<_, Error>(memory("VmHWM").zip(memory("RssFile")).map(|(peak, code)| peak - code - before))
    };
    println!("{}", json!({"early": peak_after(50)?, "late": peak_after(950)?}));
    Ok(())
}
