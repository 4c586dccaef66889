//! Both ResNets against PyTorch.

mod common;

use std::process::{Command, Output};

use anyhow::Result;
use common::picture;
use tracekiln::prelude::*;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::resnet::ResNet;
use tracekiln_models::source;

fn classify(arguments: &[&str]) -> Result<Output> {
    Ok(Command::new(env!("CARGO_BIN_EXE_classify")).args(arguments).output()?)
}

#[test]
fn one_artifact_gives_pytorchs_logits_at_any_size() -> Result<()> {
    let reference = tracekiln::load_safetensors("tests/reference/resnet.safetensors")?;
    for name in ["resnet18", "resnet50"] {
        let folder = source::fetch_files(&format!("timm/{name}.a1_in1k"), &Checkpoint::FILES)?;
        let model = ResNet::new(&Checkpoint::read(&folder)?)?;
        let side = |name| Dim::dynamic(name, 32..=2048);
        let example = Tensor::fake((Dim::dynamic("batch", 1..), 3, side("height"), side("width")), DType::F32);
        let function = compile(|images: &Tensor| model.logits(images)).aot_compile(&example)?;
        for (width, height) in [(224, 224), (131, 77)] {
            let pixels = Tensor::from_vec(picture(width, height).into_raw(), [height, width, 3]);
            let image = (pixels / 64.0 - 2.0).movedim(-1, 0);
            let logits: Tensor = function.call(&Tensor::stack(&[&image, &image.flip(1)], 0))?;
            let error: f32 = (logits - &reference[&format!("{name}.{width}")]).abs().amax(..).item()?;
            println!("{name} at {width} by {height}: within {error:e}");
            assert!(error <= 1e-3, "{name} at {width} by {height}: {error}");
        }
    }
    Ok(())
}

#[test]
fn the_command_ranks_a_file_as_timm_does() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, labels) = (folder.path().join("rings.png"), folder.path().join("labels.txt"));
    picture(400, 300).save(&path)?;
    std::fs::write(&labels, (0..1000).map(|class| format!("{class}\r\n")).collect::<String>())?;
    let output = classify(&["--labels", labels.to_str().unwrap(), "--top", "3", path.to_str().unwrap()])?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let expected = tracekiln::load_safetensors("tests/reference/resnet.safetensors")?["file"].to_vec::<f32>()?;
    let (printed, greatest) = (String::from_utf8(output.stdout)?, expected.iter().copied().fold(0.0, f32::max));
    let parse = |line: &str| {
        line.trim().split_once("%  ").map(|(share, class)| (share.parse().unwrap(), class.parse().unwrap()))
    };
    let ranked: Vec<(f32, usize)> = printed.lines().filter_map(parse).collect();
    assert!(ranked.len() == 3 && expected[ranked[0].1] == greatest, "{printed}");
    // The two libraries round differently as they resize.
    assert!(ranked.iter().all(|&(share, class)| (share / 100.0 - expected[class]).abs() < 0.02), "{printed}");
    Ok(())
}

#[test]
fn a_file_that_is_no_image_is_named() -> Result<()> {
    let output = classify(&["Cargo.toml"])?;
    assert!(!output.status.success() && String::from_utf8(output.stderr)?.contains("cannot read Cargo.toml"));
    Ok(())
}
