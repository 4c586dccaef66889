//! `tracekiln import`, and the other commands on models and on what it writes.

use std::fs;

use tracekiln::prelude::*;
use tracekiln::{Gpu, Loader, Manifest, Target, load_safetensors, save_safetensors};

use crate::common::*;
use crate::desk::Desk;
use crate::writer::*;

fn desk() -> Result<Desk> {
    let desk = Desk(tempfile::tempdir().unwrap());
    fs::write(desk.path("m.onnx"), crate::onnx::product(floats(&[10.0, 100.0]))).unwrap();
    fs::write(desk.path("labels.txt"), "cat\ndog\n").unwrap();
    save_safetensors(desk.path("first.safetensors"), [("unnamed", f32s(&[3.0, 5.0], [1, 2]))])?;
    save_safetensors(desk.path("second.safetensors"), [("nameless", f32s(&[1.0, 1.0], [2]))])?;
    save_safetensors(desk.path("both.safetensors"), [("a", f32s(&[1.0, 1.0], [2])), ("x", f32s(&[3.0, 5.0], [1, 2]))])?;
    Ok(desk)
}

#[test]
fn inputs_and_outputs_keep_the_files_names_and_order() -> Result<()> {
    let desk = desk()?;
    desk.prints("import m.onnx --output m.kiln --bound rows=1..=8", &["the model, rows = 3", "wrote m.kiln"]);
    desk.prints("retarget m.kiln --targets x86-64-v2,aarch64 -o other.kiln", &[]);
    for file in ["m.onnx", "m.kiln", "other.kiln"] {
        for inputs in ["both.safetensors", "first.safetensors second.safetensors"] {
            desk.prints(&format!("run {file} {inputs} -o out.safetensors"), &[]);
            assert_eq!(load_safetensors(desk.path("out.safetensors"))?["y"].item::<f32>()?, 420.0);
        }
    }
    desk.prints("inspect m.kiln", &["input x: f32[rows, 2]\n  input a: f32[2]", "rows in 1..=8"]);
    desk.prints(
        "inspect m.onnx",
        &["input   x: f32[rows, 2]\ninput   a: f32[2]", "size    rows in 0..\n", "output  y"],
    );
    desk.prints("bench m.onnx --seconds 0.01 --size rows=4", &["y_node"]);
    fs::copy(crate::pt2::programs().join("stateful.pt2"), desk.path("s.pt2")).unwrap();
    desk.prints("inspect s.pt2 --json", &["\"signal.0\"", "\"max\": 50"]);
    desk.prints("import s.pt2 -o s.kiln --fix gain=0.5", &["wrote"]);
    Ok(())
}

#[test]
fn flags_settle_inputs_targets_and_files() -> Result<()> {
    let desk = desk()?;
    for value in ["[1,1]", "second.safetensors", "both.safetensors"] {
        desk.prints(&format!("run m.onnx first.safetensors --fix a={value} --declare x=1,2"), &["y = ", "420"]);
    }
    desk.prints(
        "import m.onnx -o m.kiln --targets aarch64,x86-64-v2 --gpus sm_80 --precision tf32 --with-file labels.txt",
        &[],
    );
    desk.prints("retarget m.kiln --targets aarch64,x86-64-v2 -o m.kiln", &[]);
    let manifest = Manifest::read(desk.path("m.kiln"))?;
    let targets: Vec<Target> = vec!["x86-64-v2".parse()?, "aarch64".parse()?];
    assert_eq!(
        (manifest.targets(), manifest.gpus(), manifest.files()),
        (&targets[..], &[Gpu::Sm80][..], vec!["labels.txt"])
    );
    desk.prints("inspect m.kiln", &["file      \"labels.txt\": 8 bytes"]);
    let artifact = Loader::new().recompile_all(desk.path("m.kiln"))?;
    assert_eq!(artifact.file("labels.txt")?, b"cat\ndog\n");
    refused(artifact.file("config.json"), ErrorKind::Link, &["\"config.json\"", "labels.txt"]);
    assert_eq!(Manifest::read_file(desk.path("m.kiln"), "labels.txt")?, b"cat\ndog\n");
    refused(Manifest::read_file(desk.path("m.kiln"), "config.json"), ErrorKind::Link, &["config.json", "labels.txt"]);

    let mut damaged = fs::read(desk.path("m.kiln")).unwrap();
    let at = damaged.windows(4).position(|own| own == b"cat\n").unwrap();
    damaged[at] = b'b';
    refused(Loader::new().recompile_all(tracekiln::Source::bytes(&damaged)), ErrorKind::Format, &["damaged"]);
    fs::write(desk.path("damaged.kiln"), damaged).unwrap();
    refused(
        Manifest::read_file(desk.path("damaged.kiln"), "labels.txt"),
        ErrorKind::Format,
        &["damaged.kiln is damaged"],
    );
    Ok(())
}

#[test]
fn quantizing_shrinks_the_artifact_and_reports_the_error() -> Result<()> {
    let (desk, [x, matrix]) = (desk()?, [[3, 256], [256, 256]].map(|shape| Tensor::randn(shape, DType::F32, shape[0])));
    let stored = weight("w", F32, &[256, 256], floats(&matrix.to_vec()?));
    let graph = [node("MatMul", "x w", "y", &[]), input("x", F32, "rows 256"), output("y"), stored];
    fs::write(desk.path("wide.onnx"), model(18, &graph)).unwrap();
    desk.prints("import wide.onnx -o q8.kiln --quantize q8_0", &["error of quantizing, on made-up inputs", "y: 0."]);
    desk.prints("import wide.onnx -o q4.kiln --quantize Q4_0 --precision full", &["with a cosine of 0.99"]);
    desk.refuses("import wide.onnx -o q.kiln --quantize q1", 2, "Q4_K");

    save_safetensors(desk.path("x.safetensors"), [("x", x.clone())])?;
    for (file, bits, errors) in [("q8.kiln", 8.5, 0.002..0.01), ("q4.kiln", 4.5, 0.05..0.12)] {
        assert!((fs::metadata(desk.path(file)).unwrap().len() as f64) < 256.0 * 256.0 * bits / 8.0 + 12e3);
        desk.prints(&format!("run {file} x.safetensors -o y.safetensors"), &[]);
        let (got, want) = (&load_safetensors(desk.path("y.safetensors"))?["y"], x.matmul(&matrix));
        let error: f32 = ((got - &want).square().sum(..) / want.square().sum(..)).sqrt().item()?;
        assert!(errors.contains(&error), "{file}: {error}");
    }
    Ok(())
}

#[test]
fn the_comparison_finds_sizes_that_no_guard_asks_for() -> Result<()> {
    let (desk, at) = (desk()?, weight("at", I64, &[1], number(7, 40)));
    let graph = [node("Gather", "x at", "y", &[]), input("x", F32, "n"), output("y"), at];
    fs::write(desk.path("far.onnx"), model(18, &graph)).unwrap();
    desk.prints("import far.onnx -o far.kiln", &["the model, n = ", "wrote"]);
    Ok(())
}

#[test]
fn a_mistake_is_named_and_nothing_is_written() -> Result<()> {
    let desk = desk()?;
    desk.refuses("import m.onnx -o m.onnx", 1, "would replace the input");
    desk.refuses("import m.onnx -o m.kiln --with-file absent.txt", 1, "absent.txt");
    desk.refuses("import m.onnx -o m.kiln --bound rows=1..8", 2, "batch=1..=64");
    for (flags, cause) in
        [("--bound batch=2", "no size \"batch\""), ("--fix a=true", "true is no f32"), ("--fix b=1", "no input \"b\"")]
    {
        let output = desk.command(&format!("import m.onnx -o m.kiln {flags}")).output().unwrap();
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
    assert!(!desk.path("m.kiln").exists());
    desk.prints("import m.onnx -o m.kiln --no-verify", &["wrote"]);
    desk.refuses("run m.kiln both.safetensors --fix a=1", 1, "not for artifacts");
    Ok(())
}
