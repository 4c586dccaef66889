//! Ranks sentences by their similarity to a query, with a BERT encoder that runs from an artifact.

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow};
use clap::Parser;
use tracekiln::{Device, Gpu, Target, Tensor, Tree};
use tracekiln_models::bert::Bert;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::options::{Compute, Quantizing};
use tracekiln_models::pooling::{Pooling, unit_length};
use tracekiln_models::{sentences, source};

/// Sentences in one call, which bounds the memory that a long list takes.
const BATCH: usize = 32;

/// Compiles a sentence encoder into one artifact for any batch and length, loads it, and ranks sentences by
/// their cosine similarity to a query.
#[derive(Parser)]
struct Arguments {
    /// A model on the Hugging Face hub, or a folder as sentence-transformers saves one
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// Where to keep the artifact, with the tokenizer beside it [default: a temporary file]
    #[arg(long)]
    artifact: Option<PathBuf>,
    /// The instruction sets to build for, such as x86-64-v3,x86-64-v4,aarch64 [default: this machine's]
    #[arg(long, value_delimiter = ',')]
    targets: Vec<Target>,
    /// The GPUs to build for as well: sm_80, sm_90a or both [default: with --device cuda, both]
    #[arg(long, value_delimiter = ',')]
    gpus: Vec<Gpu>,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    quantizing: Quantizing,
    /// What to look for
    #[arg(default_value = "How do I make my program run faster?")]
    query: String,
    /// The sentences to rank
    #[arg(default_values = [
        "Knead the dough until it is smooth.",
        "Profile the code, then optimize the hottest loop.",
        "The marathon starts at nine.",
        "A compiler can fuse loops to save memory traffic.",
    ])]
    sentences: Vec<String>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let Compute { device, dtype } = arguments.compute;
    device.check()?;
    let folder = source::fetch_with(&arguments.model, &[&Pooling::FILES[..], &sentences::FILES].concat())?;
    let checkpoint = Checkpoint::read(&folder)?.computing_in(dtype).quantized(arguments.quantizing.quantize);
    let model = Bert::new(&checkpoint)?.with_pooling(Pooling::read(&folder)?);
    let tokenizer = sentences::tokenizer(&folder, model.max_length())?;

    let scratch = tempfile::tempdir()?;
    let path = arguments.artifact.unwrap_or_else(|| scratch.path().join("encoder.kiln"));
    let started = Instant::now();
    let needs_default = arguments.gpus.is_empty() && device != Device::Cpu;
    let gpus = if needs_default { vec![Gpu::Sm80, Gpu::Sm90a] } else { arguments.gpus };
    let compiled = model.compile(&arguments.quantizing.compiler().targets(arguments.targets).gpus(gpus))?;
    eprintln!("compiled in {:.0?}", started.elapsed());
    tokenizer
        .save(path.with_extension("tokenizer.json"), false)
        .map_err(|cause| anyhow!("cannot write beside {}: {cause}", path.display()))?;
    compiled.save(&path)?;
    drop((checkpoint, model, compiled));

    let started = Instant::now();
    // SAFETY: this program has just written the file.
    let encoder = unsafe { tracekiln::load(&path) }?;
    eprintln!("loaded {} in {:.0?}", path.display(), started.elapsed());

    let embed = |texts: &[String]| -> Result<Tensor> {
        let (ids, mask) = sentences::tokenize(&tokenizer, texts)?.to(device);
        let (_hidden, embeddings): (Tensor, Tensor) = encoder.call((&ids, &mask))?;
        Ok(unit_length(&embeddings.to(Device::Cpu)))
    };
    let query = embed(&[arguments.query])?.select(0, 0);
    let mut ranked = Vec::new();
    for sentences in arguments.sentences.chunks(BATCH) {
        ranked.extend(embed(sentences)?.matmul(&query).to_vec::<f32>()?.into_iter().zip(sentences));
    }
    ranked.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    let mut out = std::io::stdout().lock();
    match ranked.iter().try_for_each(|(similarity, sentence)| writeln!(out, "{similarity:6.3}  {sentence}")) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
