//! Training against PyTorch, and resuming.

use std::process::{Command, Output};

use anyhow::Result;
use tracekiln::nn::Weights;
use tracekiln::prelude::*;
use tracekiln_models::training::{Shape, Trainer, Transformer};

#[test]
fn fifty_steps_follow_pytorchs_losses() -> Result<()> {
    let reference = tracekiln::load_safetensors("tests/reference/training.safetensors")?;
    let (batches, expected) = (reference["batches"].cast(DType::I64).unbind(0)?, reference["losses"].to_vec::<f32>()?);
    let shape = Shape { context: 12, width: 16, heads: 2, layers: 2 };
    let fresh = || Transformer::new(&Weights::from(reference.clone()), shape).map(Trainer::new);
    let step = |trainer: &mut Trainer, text: &Tensor, rate: &Tensor| trainer.step(text, rate, (0.0, rate));
    let (compiled, rate, mut bytes) = (compile(step), Tensor::scalar(1e-2), Vec::new());
    compiled.aot_compile((&mut fresh()?, &batches[0], &rate))?.write(&mut bytes)?;
    // SAFETY: this test wrote the bytes.
    let loaded = unsafe { tracekiln::Loader::new().load_bytes(&bytes) }?;

    let [mut first, mut second, mut third] = [fresh()?, fresh()?, fresh()?];
    let mut worst = 0f32;
    for (text, expected) in batches.iter().zip(&expected) {
        let losses = [
            step(&mut first, text, &rate),
            compiled.call((&mut second, text, &rate)),
            loaded.call((&mut third, text, &rate)),
        ];
        for loss in losses {
            let error = (loss?.item::<f32>()? - expected).abs();
            assert!(error <= 1e-3, "a loss is {error} away from {expected}");
            worst = worst.max(error);
        }
    }
    println!("within {worst:e}");
    assert!(expected.len() == 50 && expected[49] < expected[0] / 2.0 && compiled.stats().compiles == 1);
    Ok(())
}

#[test]
fn a_resumed_run_ends_with_the_same_bytes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let train = |arguments: &str| -> Result<Output> {
        Ok(Command::new(env!("CARGO_BIN_EXE_train")).args(arguments.split(' ')).current_dir(&folder).output()?)
    };
    let succeeds = |arguments: &str| train(arguments).map(|output| assert!(output.status.success(), "{output:?}"));
    let fails = |arguments: &str, cause: &str| {
        train(arguments).map(|output| {
            assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}")
        })
    };
    std::fs::write(folder.path().join("text"), "the quick brown fox jumps over the lazy dog. ".repeat(9))?;
    std::fs::write(folder.path().join("short"), "the end")?;
    let small = "--context 9 --width 16 --heads 2 --layers 1 --batch 3 --dropout 0.1 --seed 5";
    succeeds(&format!("text {small} --steps 20 --checkpoint whole"))?;
    succeeds(&format!("text {small} --steps 7 --checkpoint parts"))?;
    let read = |name: &str| std::fs::read(folder.path().join(name));
    assert!(read("parts")? != read("whole")?);
    succeeds("text --resume --steps 20 --checkpoint parts")?;
    assert!(read("parts")? == read("whole")?);

    fails("text --checkpoint whole", "--resume")?;
    fails("short --resume --checkpoint whole", "not the text")?;
    fails("text --resume --checkpoint whole --width 32", "--width")?;
    fails("text --resume --checkpoint text", "cannot resume from text")?;
    fails(&format!("short {small}"), "has 7 bytes")?;
    assert!(read("parts")? == read("whole")?);
    Ok(())
}
