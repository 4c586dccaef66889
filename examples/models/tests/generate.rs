//! Greedy decoding against PyTorch.

use anyhow::Result;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::decoder::{self, Generator};
use tracekiln_models::source;

#[derive(serde::Deserialize)]
struct Case {
    model: String,
    prompt: String,
    tokens: Vec<u32>,
}

fn gives_pytorchs_tokens(name: &str) -> Result<()> {
    let cases: Vec<Case> = serde_json::from_str(include_str!("reference/greedy.json"))?;
    let cases: Vec<Case> = cases.into_iter().filter(|case| case.model == name).collect();
    assert_eq!(cases.len(), 3);

    let folder = source::fetch(name)?;
    let (model, tokenizer) = (decoder::from_checkpoint(&Checkpoint::read(&folder)?)?, source::tokenizer(&folder)?);
    let mut generator = Generator::new(&*model, 128)?;
    for case in cases {
        generator.restart();
        let mut tokens = vec![generator.next(tokenizer.encode(&*case.prompt, false).unwrap().get_ids())?];
        while tokens.len() < 32 {
            tokens.push(generator.next(&tokens[tokens.len() - 1..])?);
        }
        assert_eq!(tokens, case.tokens, "{:?}", case.prompt);
    }
    assert_eq!(generator.compiles(), 1);
    Ok(())
}

#[test]
fn gpt2() -> Result<()> {
    gives_pytorchs_tokens("openai-community/gpt2")
}

#[test]
fn smollm2() -> Result<()> {
    gives_pytorchs_tokens("HuggingFaceTB/SmolLM2-135M-Instruct")
}

#[test]
fn the_command_streams_text_and_its_speed() -> Result<()> {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_generate"));
    let output = command.args(["--tokens", "12", "What is the capital of France?"]).output()?;
    assert!(
        String::from_utf8(output.stdout)?.contains("Paris")
            && String::from_utf8(output.stderr)?.contains("each second")
    );
    Ok(())
}
