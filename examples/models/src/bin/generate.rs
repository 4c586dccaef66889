//! Streams text from a language model.

use std::io::{ErrorKind, Write};
use std::time::Instant;

use anyhow::{Result, anyhow};
use clap::Parser;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::decoder::{self, Generator};
use tracekiln_models::options::Compute;
use tracekiln_models::prompt::Prompter;
use tracekiln_models::source;

/// Continues a prompt with the likeliest tokens, from a GPT-2 or a Llama model.
#[derive(Parser)]
struct Arguments {
    /// A model on the Hugging Face hub, such as openai-community/gpt2, or a folder as transformers saves one
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The most tokens to generate
    #[arg(long, default_value_t = 100)]
    tokens: usize,
    /// The tokens that the cache has room for [default: as many as are needed]
    #[arg(long)]
    capacity: Option<usize>,
    /// Continue the prompt as it is, where a model with a chat template would take it as a user's message
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    compute: Compute,
    /// The text to continue, or to answer
    #[arg(default_value = "What does a compiler do?")]
    prompt: String,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let Compute { device, dtype } = arguments.compute;
    device.check()?;
    let folder = source::fetch_with(&arguments.model, &Prompter::FILES)?;
    let (model, tokenizer) =
        (decoder::from_checkpoint(&Checkpoint::read(&folder)?.computing_in(dtype))?, source::tokenizer(&folder)?);
    let prompter = Prompter::read(&folder)?;
    let prompt = if arguments.raw {
        prompter.plain(&tokenizer, &arguments.prompt)?
    } else {
        prompter.chat(&tokenizer, &arguments.prompt)?
    };

    let started = Instant::now();
    let mut generator =
        Generator::new(&*model, arguments.capacity.unwrap_or(prompt.len().saturating_add(arguments.tokens)))?
            .on(device);
    let mut token = generator.next(&prompt)?;
    eprintln!("compiled, and read {} tokens, in {:.2?}", prompt.len(), started.elapsed());

    let (mut stream, mut out, started, mut count) =
        (tokenizer.decode_stream(true), std::io::stdout(), Instant::now(), 0);
    while count < arguments.tokens && !prompter.is_end(token) {
        let text = stream.step(token).map_err(|cause| anyhow!(cause))?.unwrap_or_default();
        match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            written => written?,
        }
        (token, count) = (generator.next(&[token])?, count + 1);
    }
    eprintln!("\n{count} tokens, {:.1} each second", count as f64 / started.elapsed().as_secs_f64());
    Ok(())
}
