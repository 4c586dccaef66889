//! Saving and loading, and files that are not what they should be.

mod common;

use std::path::Path;

use common::*;
use tracekiln::prelude::*;
use tracekiln::{Manifest, Target};

fn load(path: &Path) -> Result<AotFunction> {
    // SAFETY: these tests wrote the file, and any damage that they did is found by its checksums.
    unsafe { tracekiln::load(path) }
}

fn small_model() -> Result<AotFunction> {
    let weight = random(&[16, 4], 0);
    compile(|x: &Tensor| x.linear(&weight, None).sin())
        .aot_compile(&Tensor::fake((Dim::dynamic("batch", 1..=8), 4), DType::F32))
}

#[test]
fn builtins_load_in_a_fresh_process_with_nothing_supplied() -> Result<()> {
    let x = Tensor::zeros([4], DType::F32);
    if let Some(path) = std::env::var_os("TRACEKILN_TEST_ARTIFACT") {
        let (y, builtin): (Tensor, Builtin) = load(Path::new(&path))?.call(&x)?;
        println!("child: {:?} {}", y.to_vec::<f32>()?, builtin.name());
        return Ok(());
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    compile(|x: &Tensor| (x + 1.0, Builtin::type_of())).aot_compile(&x)?.save(file.path())?;
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    let output =
        child.args(["builtins_load", "--nocapture"]).env("TRACEKILN_TEST_ARTIFACT", file.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("child: [1.0, 1.0, 1.0, 1.0] type_of"), "{output:?}");
    assert_eq!(Manifest::read(file.path())?.builtins(), ["type_of"]);
    Ok(())
}

#[test]
fn the_manifest_describes_the_function() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    small_model()?.save(file.path())?;
    let manifest = Manifest::read(file.path())?;
    assert_eq!(
        (manifest.targets(), manifest.builtins()),
        (&[Target::host()?][..], &["gemm".to_string(), "sin".to_string()][..])
    );
    for part in ["(f32[batch, 4])", "f32[batch, 16]", "batch in 1..=8"] {
        assert!(manifest.to_string().contains(part), "{manifest}");
    }
    Ok(())
}

#[test]
fn the_same_function_gives_the_same_bytes_even_after_loading() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let bytes = |function: AotFunction| {
        function.save(folder.path().join("f")).map(|()| std::fs::read(folder.path().join("f")).unwrap())
    };
    let first = bytes(small_model()?)?;
    assert!(first == bytes(small_model()?)? && first == bytes(reloaded(&small_model()?)?)?);
    Ok(())
}

#[test]
fn a_missing_file_or_one_of_another_kind_is_named() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.kiln");
    refused(load(&path), ErrorKind::Io, &["model.kiln", "artifact.rs"]);
    refused(load(folder.path()), ErrorKind::Io, &["directory"]);
    refused(small_model()?.save(path.join("below")), ErrorKind::Io, &["below"]);

    tracekiln::save_safetensors(&path, [("w", &random(&[99], 0))])?;
    refused(load(&path), ErrorKind::Format, &["model.kiln", "not a tracekiln artifact"]);
    refused(Manifest::read(&path), ErrorKind::Format, &["not a tracekiln artifact"]);
    std::fs::write(&path, b"").unwrap();
    refused(load(&path), ErrorKind::Format, &["empty"]);
    Ok(())
}

#[test]
fn a_cut_file_is_refused_and_a_flipped_bit_is_refused_or_harmless() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (path, x) = (folder.path().join("f.kiln"), random(&[2, 4], 1));
    small_model()?.save(&path)?;
    let (bytes, expected) = (std::fs::read(&path).unwrap(), load(&path)?.call::<_, Tensor>(&x)?);
    for at in (1..40).chain((40..bytes.len()).step_by(13)) {
        std::fs::write(&path, &bytes[..at]).unwrap();
        refused(load(&path), ErrorKind::Format, &["cut short"]);

        let mut damaged = bytes.clone();
        damaged[at] ^= 1 << (at % 8);
        std::fs::write(&path, damaged).unwrap();
        match load(&path) {
            Ok(function) => assert!(bytes[at] == 0 && function.call::<_, Tensor>(&x)?.allclose(&expected, 0.0, 0.0)?),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Format),
        }
    }
    Ok(())
}

#[test]
fn code_for_another_machine_is_saved_but_not_run() -> Result<()> {
    let foreign = if cfg!(target_arch = "aarch64") { Target::X86_64V4 } else { Target::Aarch64 };
    let x = random(&[3, 40], 0);
    let f = Compiler::new().targets([foreign]).compile(|x: &Tensor| x.gelu().softmax(-1).cast(DType::F16));
    refused(f.call(&x), ErrorKind::Target, &[&foreign.to_string()]);
    refused(reloaded(&f.aot_compile(&x)?), ErrorKind::Target, &["load", &foreign.to_string()]);
    Ok(())
}
