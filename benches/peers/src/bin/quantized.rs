//! tracekiln's side of `quantized.py`.
//!
//! usage: quantized prompt|decode GGUF int8|full
//!        quantized divergence GGUF int8|full EXACT_GGUF TOKENS
//!        quantized minilm FOLDER int8|full [QUANTIZATION]

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::json;
use tracekiln::nn::Weights;
use tracekiln::{Compiler, DType, Precision, Tensor};
use tracekiln_models::bert::Bert;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::decoder::{self, Decoder, Generator};
use tracekiln_models::gguf;
use tracekiln_models::pooling::unit_length;
use tracekiln_peers::take_turns;

const PROMPT: usize = 256;
const DECODED: usize = 64;
/// As in llama.cpp's measure, a text is cut into chunks of so many tokens, and the second half of each is scored.
const CHUNK: usize = 512;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [mode, path, precision, rest @ ..] = &arguments[..] else { bail!("see the usage in quantized.rs") };
    let compiler =
        Compiler::new().matmul_precision(if precision == "int8" { Precision::Int8 } else { Precision::Full });
    match (mode.as_str(), rest) {
        ("prompt" | "decode", []) => time_decoder(&*model_of(path)?, &compiler, mode == "prompt"),
        ("divergence", [exact, tokens]) => {
            let tokens: Vec<u32> = serde_json::from_slice(&std::fs::read(tokens)?)?;
            divergence(&*model_of(path)?, &compiler, &*model_of(exact)?, &tokens)
        }
        ("minilm", _) => time_encoder(path.as_ref(), &compiler, rest.first().map(|name| name.parse()).transpose()?),
        _ => bail!("see the usage in quantized.rs"),
    }
}

fn model_of(path: &str) -> Result<Box<dyn Decoder>> {
    decoder::from_checkpoint(&gguf::checkpoint(&Weights::load(path)?)?)
}

/// Each turn gives the mean time of so many runs as `llama-bench` makes: of a prompt, or of the tokens after it.
fn time_decoder(model: &dyn Decoder, compiler: &Compiler, times_prompt: bool) -> Result<()> {
    let mut generator = Generator::compiled_by(compiler, model, PROMPT + DECODED)?;
    let prompt: Vec<u32> = (0..PROMPT as u32).map(|position| position * 97 % 30_000).collect();
    generator.next(&prompt)?;
    println!("{{}}");
    for runs in std::io::stdin().lines() {
        let (runs, started) = (runs?.parse::<u32>()?, Instant::now());
        for _ in 0..runs {
            if times_prompt {
                generator.restart();
                generator.next(&prompt)?;
            } else {
                let first = generator.rewind_for(&prompt)[0];
                (0..DECODED).try_fold(first, |token, _| generator.next(&[token]))?;
            }
        }
        println!("{}", (started.elapsed() / runs).as_secs_f64());
    }
    Ok(())
}

/// Prints the mean KL divergence of the model's predictions from those of the `exact` one.
fn divergence(model: &dyn Decoder, compiler: &Compiler, exact: &dyn Decoder, tokens: &[u32]) -> Result<()> {
    let mut generators = [Generator::new(exact, CHUNK)?, Generator::compiled_by(compiler, model, CHUNK)?];
    let mut each = Vec::new();
    for (chunk, end) in tokens.chunks_exact(CHUNK).flat_map(|chunk| (CHUNK / 2 + 1..CHUNK).map(move |end| (chunk, end)))
    {
        let [want, got] = generators.each_mut().map(|generator| -> Result<Tensor> {
            let unread = generator.rewind_for(&chunk[..end]);
            Ok(Tensor::from(tracekiln::ndarray::Array1::from(generator.logits(unread)?))
                .cast(DType::F64)
                .log_softmax(0))
        });
        let want = want?;
        each.push((want.exp() * (&want - got?)).sum(0).item::<f64>()?);
    }
    println!("{}", each.iter().sum::<f64>() / each.len() as f64);
    Ok(())
}

/// One sentence of 128 tokens. It reports the cosine of its embedding to that of the model in `f32`.
fn time_encoder(folder: &Path, compiler: &Compiler, quantization: Option<tracekiln::Quantization>) -> Result<()> {
    let ids = (Tensor::arange(0, 128, DType::I64) * 97 % 20_000 + 2000).unsqueeze(0);
    let (mask, checkpoint) = (ids.ones_like().contiguous(), Checkpoint::read(folder)?);
    let exact = Bert::new(&checkpoint)?.embed(&ids, &mask).1;
    let function = Bert::new(&checkpoint.quantized(quantization))?.compile(compiler)?;
    let call = || Ok(function.call::<_, (Tensor, Tensor)>((&ids, &mask))?.1);
    println!("{}", json!({"cosine": (unit_length(&call()?) * unit_length(&exact)).sum(..).item::<f32>()?}));
    take_turns(call)
}
