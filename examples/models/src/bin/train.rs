//! Trains a small transformer on a text file, with each step one compiled program.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};
use tracekiln::nn::{self, Weights};
use tracekiln::prelude::*;
use tracekiln_models::options::Compute;
use tracekiln_models::training::{Shape, Trainer, Transformer};

/// The learning rate rises for this many steps, and then falls with the root of the step.
const WARM_UP: f64 = 100.0;
/// The tensor of a checkpoint that holds its [`Run`], as JSON.
const RUN: &str = "run";

/// Trains a small transformer to predict the next byte of a text file.
#[derive(Parser)]
struct Arguments {
    /// The text to learn from
    text: PathBuf,
    /// The safetensors file that keeps the model and the optimizer
    #[arg(long, default_value = "train.safetensors")]
    checkpoint: PathBuf,
    /// Carry on from the checkpoint, with its settings, exactly as if there had been no stop
    #[arg(long, conflicts_with = "Settings")]
    resume: bool,
    /// The step after which to stop
    #[arg(long, default_value_t = 1000)]
    steps: usize,
    /// Steps between one checkpoint and the next
    #[arg(long, default_value_t = 100, value_parser = up_to(1 << 40))]
    save_every: usize,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Args, Clone, Copy, Serialize, Deserialize)]
struct Settings {
    /// Pieces of text in one step
    #[arg(long, default_value_t = 16, value_parser = up_to(4096))]
    batch: usize,
    /// Bytes in one piece
    #[arg(long, default_value_t = 128, value_parser = up_to(8192))]
    context: usize,
    /// Numbers that stand for one byte
    #[arg(long, default_value_t = 128, value_parser = up_to(4096))]
    width: usize,
    /// Heads of attention, which must divide the width
    #[arg(long, default_value_t = 4, value_parser = up_to(4096))]
    heads: usize,
    /// Blocks of attention and MLP
    #[arg(long, default_value_t = 4, value_parser = up_to(64))]
    layers: usize,
    /// The learning rate at its peak
    #[arg(long, default_value_t = 3e-3)]
    learning_rate: f32,
    /// The share of each block's output that is dropped
    #[arg(long, default_value_t = 0.0)]
    dropout: f32,
    /// Chooses the first weights, the pieces and what is dropped
    #[arg(long, default_value_t = 0)]
    seed: u32,
}

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

/// What a run must keep in order to be resumed.
#[derive(Serialize, Deserialize)]
struct Run {
    settings: Settings,
    text_hash: u64,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let Compute { device, dtype } = arguments.compute;
    device.check()?;
    ensure!(dtype != DType::F16, "small gradients vanish in f16; train in bf16 or f32");
    let (path, name) = (&arguments.checkpoint, arguments.text.display());
    let text = std::fs::read(&arguments.text).with_context(|| format!("cannot read {name}"))?;
    let text_hash = xxhash_rust::xxh3::xxh3_64(&text);
    let (run, trainer) = if arguments.resume {
        resume(path).with_context(|| format!("cannot resume from {}", path.display()))?
    } else {
        ensure!(!path.exists(), "{} exists; pass --resume, or name another --checkpoint", path.display());
        (Run { settings: arguments.settings, text_hash }, fresh(arguments.settings)?)
    };
    let Settings { batch, context, learning_rate, dropout, seed, .. } = run.settings;
    ensure!(run.text_hash == text_hash, "{name} is not the text that {} was trained on", path.display());
    ensure!(text.len() > context, "{name} has {} bytes, and one piece needs {}", text.len(), context + 1);
    // A place that cannot be written is better found now than after the first hundred steps.
    save(path, &run, &trainer)?;

    let (starts, length) = ((text.len() - context) as i64, text.len());
    let (text, mut trainer) = (Tensor::from_vec(text, [length]), trainer).to(device);
    // Each step's pieces and noise follow from its number, which is why a checkpoint needs no generator.
    let step = compile(|trainer: &mut Trainer, text: &Tensor, learning_rate: &Tensor| {
        let seed = &trainer.optimizer.step + (i64::from(seed) << 31);
        let first = Tensor::randint(0, starts, [batch, 1], DType::I64, !&seed);
        let pieces = text.take(&(first + Tensor::arange(0, context + 1, DType::I64))).cast(DType::I64);
        trainer.step_in(dtype, &pieces, learning_rate, (dropout.into(), &seed))
    });

    let done = trainer.optimizer.step.item::<i64>()? as usize;
    let style = ProgressStyle::with_template("{wide_bar} step {pos}/{len}, loss {msg}, {eta} left")?;
    let bar = ProgressBar::new(arguments.steps as u64).with_position(done as u64).with_style(style);
    for number in done + 1..=arguments.steps {
        let progress = number as f64 / WARM_UP;
        let rate = f64::from(learning_rate) * progress.min(progress.sqrt().recip());
        let loss: f32 = step.call((&mut trainer, &text, &Tensor::scalar(rate)))?.item()?;
        ensure!(loss.is_finite(), "the loss is {loss} at step {number}; try a lower --learning-rate");
        bar.set_message(format!("{loss:.3}"));
        bar.inc(1);
        let saves = number % arguments.save_every == 0 || number == arguments.steps;
        if saves {
            save(path, &run, &trainer)?;
        }
        if saves || !std::io::stderr().is_terminal() && number % 10 == 0 {
            bar.suspend(|| eprintln!("step {number}: loss {loss:.4}"));
        }
    }
    bar.finish_and_clear();
    eprintln!("{} holds step {}", path.display(), done.max(arguments.steps));
    Ok(())
}

fn fresh(Settings { context, width, heads, layers, learning_rate, dropout, seed, .. }: Settings) -> Result<Trainer> {
    ensure!(heads > 0 && width % heads == 0, "a width of {width} is not {heads} equal heads");
    ensure!(
        learning_rate > 0.0 && learning_rate.is_finite(),
        "the learning rate {learning_rate} is not a positive number"
    );
    ensure!((0.0..1.0).contains(&dropout), "the dropout {dropout} is outside 0..1");
    Ok(Trainer::new(Transformer::new(&Weights::random(seed.into()), Shape { context, width, heads, layers })?))
}

fn resume(path: &Path) -> Result<(Run, Trainer)> {
    let tensors = tracekiln::load_safetensors(path)?;
    let run: Run = serde_json::from_slice(tensors.get(RUN).context("this command did not write it")?.as_slice()?)?;
    let mut trainer = fresh(run.settings)?;
    nn::load_state_dict(&mut trainer, &Weights::from(tensors))?;
    Ok((run, trainer))
}

/// The old checkpoint is replaced only by a whole new one.
fn save(path: &Path, run: &Run, trainer: &Trainer) -> Result<()> {
    let (mut tensors, json) = (nn::state_dict(trainer), serde_json::to_vec(run)?);
    let length = json.len();
    tensors.insert(RUN.into(), Tensor::from_vec(json, [length]));
    Ok(tracekiln::save_safetensors(path, tensors)?)
}
