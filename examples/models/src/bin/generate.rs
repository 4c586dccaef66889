//! Streams text from a language model.

use std::io::{ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use tracekiln::{DType, Device, Gpu, Target};
use tracekiln_models::generator::Generator;
use tracekiln_models::language_model::LanguageModel;
use tracekiln_models::options::{Compute, Quantizing};
use tracekiln_models::prompt::Message;
use tracekiln_models::sampling::Sampler;

const USUAL_PROMPT: &str = "What does a compiler do?";
const CHAT_CAPACITY: usize = 4096;

/// Answers a prompt or keeps a conversation, with a Llama, a Qwen or a GPT-2 model.
#[derive(Parser)]
struct Arguments {
    /// A model on the Hugging Face hub, such as openai-community/gpt2; a folder as transformers saves one; a GGUF file; or a
    /// .kiln file from --save, which holds machine code and so must be one that you trust
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The most tokens to generate for each answer [default: 100, or in a chat as many as there is room for]
    #[arg(long)]
    tokens: Option<usize>,
    /// The tokens that the cache has room for [default: as many as are needed, or in a chat 4096]
    #[arg(long)]
    capacity: Option<usize>,
    /// Continue the prompt as it is, where a model with a chat template would take it as a user's message
    #[arg(long, conflicts_with_all = ["chat", "system"])]
    raw: bool,
    /// Keep a conversation, with a message on each line of the standard input
    #[arg(long)]
    chat: bool,
    /// What the model is told before the first message
    #[arg(long)]
    system: Option<String>,
    /// How freely tokens are chosen. At 0 each is the likeliest
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f32,
    /// Choose only among so many of the likeliest tokens, or with 0 among all
    #[arg(long, default_value_t = 0, requires = "temperature")]
    top_k: usize,
    /// Choose only among the likeliest tokens that have this share of the probability
    #[arg(long, default_value_t = 1.0, requires = "temperature")]
    top_p: f32,
    /// Makes the same choices at each run
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    quantizing: Quantizing,
    /// Generate nothing, but write the compiled model with its tokenizer as one .kiln file, which starts at once
    #[arg(long, conflicts_with_all = ["chat", "prompt"])]
    save: Option<PathBuf>,
    /// The instruction sets to save code for, such as x86-64-v3,aarch64 [default: this machine's]
    #[arg(long, value_delimiter = ',', requires = "save")]
    targets: Vec<Target>,
    /// The text to continue, or to answer [default: "What does a compiler do?", or in a chat none]
    prompt: Option<String>,
}

fn main() -> Result<()> {
    let outcome = run(Arguments::parse());
    let has_no_reader =
        |error: &anyhow::Error| error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::BrokenPipe);
    outcome.or_else(|error| if has_no_reader(&error) { Ok(()) } else { Err(error) })
}

fn run(arguments: Arguments) -> Result<()> {
    let sampler = Sampler::new(arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed)?;
    let (device, compiler) = (arguments.compute.device, arguments.quantizing.compiler());
    if let Some(path) = &arguments.save {
        ensure!(is_artifact(path), "{} must end in .kiln, by which --model knows an artifact", path.display());
        let gpus = if device == Device::Cpu { vec![] } else { vec![Gpu::Sm80, Gpu::Sm90a] };
        return open(&arguments)?.save(&compiler.targets(arguments.targets).gpus(gpus), path);
    }
    device.check()?;
    let model = open(&arguments)?;
    let mut messages: Vec<_> =
        arguments.system.into_iter().map(|content| Message { role: "system", content }).collect();

    if !arguments.chat {
        let (content, most) = (arguments.prompt.unwrap_or(USUAL_PROMPT.into()), arguments.tokens.unwrap_or(100));
        let prompt = if arguments.raw {
            model.prompter.plain(&model.tokenizer, &content)?
        } else {
            messages.push(Message { role: "user", content });
            model.prompter.conversation(&model.tokenizer, &messages)?
        };
        let capacity = arguments.capacity.unwrap_or(prompt.len().saturating_add(most));
        let generator = model.generator(&compiler, capacity)?.on(device);
        return Speaker { model: &model, generator, sampler }.answer(&prompt, most).map(drop);
    }

    let capacity = arguments.capacity.unwrap_or(CHAT_CAPACITY.min(model.max_length()?));
    let mut speaker = Speaker { model: &model, generator: model.generator(&compiler, capacity)?.on(device), sampler };
    let typed = std::iter::from_fn(|| {
        if std::io::stdin().is_terminal() {
            eprint!("> ");
        }
        std::io::stdin().lines().next()
    });
    for content in arguments.prompt.into_iter().map(Ok).chain(typed) {
        // A file that is piped in may start with a byte order mark.
        let content = content?.trim_start_matches('\u{feff}').to_string();
        if content.trim().is_empty() {
            continue;
        }
        messages.push(Message { role: "user", content });
        let prompt = model.prompter.conversation(&model.tokenizer, &messages)?;
        let content = speaker.answer(&prompt, arguments.tokens.unwrap_or(usize::MAX))?;
        writeln!(std::io::stdout())?;
        messages.push(Message { role: "assistant", content });
    }
    Ok(())
}

fn is_artifact(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "kiln")
}

fn open(Arguments { model, compute, quantizing, .. }: &Arguments) -> Result<LanguageModel> {
    if !is_artifact(model.as_ref()) {
        return LanguageModel::read(model, compute.dtype, quantizing.quantize);
    }
    let is_unchanged = compute.dtype == DType::F32 && quantizing.quantize.is_none() && !quantizing.float_activations;
    ensure!(is_unchanged, "an artifact keeps the --dtype, --quantize and --float-activations that it was saved with");
    // SAFETY: the user has named the file as an artifact, which the help says must be a trusted one.
    unsafe { LanguageModel::load(model.as_ref()) }
}

struct Speaker<'m> {
    model: &'m LanguageModel,
    generator: Generator<'m>,
    sampler: Sampler,
}

impl Speaker<'_> {
    /// Prints what follows `prompt`, up to the `most` tokens, and returns it. What the cache has of the prompt stays there.
    fn answer(&mut self, prompt: &[u32], most: usize) -> Result<String> {
        let (unread, started) = (self.generator.rewind_for(prompt), Instant::now());
        let mut token = self.after(unread)?;
        eprintln!("read {} tokens in {:.2?}", unread.len(), started.elapsed());

        let (mut stream, mut out, mut answer) =
            (self.model.tokenizer.decode_stream(true), std::io::stdout(), String::new());
        let (started, mut count) = (Instant::now(), 0);
        while count < most && !self.model.prompter.is_end(token) {
            let text = stream.step(token).map_err(|cause| anyhow!(cause))?.unwrap_or_default();
            out.write_all(text.as_bytes()).and_then(|()| out.flush())?;
            answer += &text;
            (token, count) = (self.after(&[token])?, count + 1);
        }
        eprintln!("\n{count} tokens, {:.1} each second", count as f64 / started.elapsed().as_secs_f64());
        Ok(answer)
    }

    fn after(&mut self, tokens: &[u32]) -> Result<u32> {
        if self.sampler.is_greedy() {
            self.generator.next(tokens)
        } else {
            self.sampler.sample(&self.generator.logits(tokens)?)
        }
    }
}
