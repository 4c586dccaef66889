//! MiniLM against PyTorch, from one artifact that another process built.

use std::process::Command;

use anyhow::Result;
use tracekiln::prelude::*;

fn embed(arguments: &[&str]) -> Result<std::process::Output> {
    Ok(Command::new(env!("CARGO_BIN_EXE_embed")).args(arguments).output()?)
}

#[test]
fn one_artifact_ranks_sentences_and_gives_pytorchs_hidden_states() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("minilm.kiln");
    let sentences = ["Stocks fell on Monday.", "A kitten is asleep on the sofa.", "Dogs bark at night."];
    let output =
        embed(&[&["--artifact", path.to_str().unwrap(), "The cat naps on the couch."], &sentences[..]].concat())?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout)?;
    let ranked: Vec<&str> = printed.lines().map(|line| &line[8..]).collect();
    assert_eq!(ranked, [sentences[1], sentences[2], sentences[0]]);

    // SAFETY: the command above wrote the file.
    let encoder = unsafe { tracekiln::load(&path) }?;
    let reference = tracekiln::load_safetensors("tests/reference/minilm.safetensors")?;
    assert_eq!(reference.len(), 6 * 3);
    for batch in 0..6 {
        let [ids, positions, expected] =
            ["ids", "positions", "hidden"].map(|part| &reference[&format!("{batch}.{part}")]);
        let (hidden, _): (Tensor, Tensor) = encoder.call((&ids.cast(DType::I64), &ids.ne(0).cast(DType::I64)))?;
        let error: f32 = (hidden.flatten(0, -1).index_select(0, positions) - expected).abs().amax(..).item()?;
        println!("{:?}: within {error:e}", ids.dims());
        assert!(error <= 1e-4, "{:?}: {error}", ids.dims());
    }
    Ok(())
}

#[test]
fn a_folder_that_is_no_model_is_named() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let output = embed(&["--model", folder.path().to_str().unwrap()])?;
    assert!(!output.status.success() && String::from_utf8(output.stderr)?.contains("config.json"));
    Ok(())
}
