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
    if let Some(path) = child_task() {
        let (y, builtin): (Tensor, Builtin) = load(&path)?.call(&x)?;
        println!("child: {:?} {}", y.to_vec::<f32>()?, builtin.name());
        return Ok(());
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    compile(|x: &Tensor| (x + 1.0, Builtin::type_of())).aot_compile(&x)?.save(file.path())?;
    let output = child("builtins_load_in_a_fresh_process_with_nothing_supplied", file.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("child: [1.0, 1.0, 1.0, 1.0] type_of"), "{output:?}");
    assert_eq!(Manifest::read(file.path())?.builtins(), ["type_of"]);
    Ok(())
}

#[test]
fn the_manifest_describes_the_function() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    small_model()?.save(file.path())?;
    let manifest = Manifest::read(file.path())?;
    assert_eq!((manifest.targets(), manifest.builtins()), (&[Target::host()?][..], vec!["gemm", "sin"]));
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
fn the_loader_takes_the_best_code_or_recompiles() -> Result<()> {
    let foreign = if cfg!(target_arch = "aarch64") { Target::X86_64V4 } else { Target::Aarch64 };
    let (x, body) = (random(&[3, 40], 0), |x: &Tensor| x.gelu().softmax(-1));
    let built_for = |targets: &[Target]| Compiler::new().targets(targets.to_vec()).compile(body);
    refused(built_for(&[foreign]).call(&x), ErrorKind::Target, &[&foreign.to_string()]);

    let (least, best) = (Target::supported()[0], Target::host()?);
    for (targets, expected) in [(&[foreign][..], best), (&[least, foreign], least), (&[best, least], best)] {
        let loaded = reloaded(&built_for(targets).aot_compile(&x)?)?;
        assert!(loaded.target() == Some(expected) && loaded.call::<_, Tensor>(&x)?.allclose(&body(&x), 1e-5, 1e-6)?);
    }
    Ok(())
}

#[test]
fn replacing_a_file_does_not_disturb_a_function_that_is_loaded() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (path, x) = (folder.path().join("f.kiln"), random(&[2, 4], 1));
    small_model()?.save(&path)?;
    let old = load(&path)?;
    compile(|x: &Tensor| x.clone()).aot_compile(&x)?.save(&path)?;
    assert!(old.call::<_, Tensor>(&x)?.allclose(&small_model()?.call(&x)?, 0.0, 0.0)?);
    assert_eq!(load(&path)?.call::<_, Tensor>(&x)?.dims(), [2, 4]);
    Ok(())
}

/// A limit on the size of files stands for both: by default it kills the writer, and otherwise its write fails.
#[cfg(unix)]
#[test]
fn a_kill_or_a_full_disk_during_save_leaves_the_old_file() -> Result<()> {
    if let Some(path) = child_task() {
        let weight = Tensor::ones([1 << 18], DType::F32);
        refused(compile(|x: &Tensor| x + &weight).aot_compile(&weight)?.save(path), ErrorKind::Io, &["f.kiln"]);
        return Ok(());
    }
    for (setup, survives) in [("trap '' XFSZ;", true), ("ulimit -c 0;", false)] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("f.kiln");
        small_model()?.save(&path)?;
        let (old, saver) =
            (std::fs::read(&path).unwrap(), child("a_kill_or_a_full_disk_during_save_leaves_the_old_file", &path));
        let mut shell = std::process::Command::new("sh");
        shell
            .args(["-c", &format!("{setup} ulimit -f 100; exec \"$0\" \"$@\"")])
            .arg(saver.get_program())
            .args(saver.get_args());
        let output = shell.envs(saver.get_envs().filter_map(|(name, value)| Some((name, value?)))).output().unwrap();
        assert_eq!(output.status.code(), survives.then_some(0), "{output:?}");
        assert!(std::fs::read(&path).unwrap() == old);
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), if survives { 1 } else { 2 });
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn saving_goes_through_a_link_and_into_a_pipe() -> Result<()> {
    use std::os::unix::fs::FileTypeExt;
    let folder = tempfile::tempdir().unwrap();
    let [real, link, pipe] = ["real", "link", "pipe"].map(|name| folder.path().join(name));
    std::fs::write(&real, "old").and_then(|()| std::os::unix::fs::symlink(&real, &link)).unwrap();
    small_model()?.save(&link)?;
    assert!(link.is_symlink() && load(&real).is_ok());

    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let reader = std::thread::spawn({
        let pipe = pipe.clone();
        move || load(&pipe)
    });
    small_model()?.save(&pipe)?;
    assert!(pipe.metadata().unwrap().file_type().is_fifo());
    reader.join().unwrap().map(drop)
}

#[test]
fn damage_is_found_in_each_of_several_large_weights() -> Result<()> {
    let weights: Vec<Tensor> = (1..4).map(|value| Tensor::from_vec(vec![value as f32; 1 << 20], [1 << 20])).collect();
    let (f, mut bytes) = (compile(|x: &Tensor| weights.iter().fold(x.clone(), |x, weight| x * weight)), Vec::new());
    f.aot_compile(&Tensor::scalar(1f32))?.write(&mut bytes)?;
    for sixths in [1, 3, 5] {
        let mut damaged = bytes.clone();
        damaged[bytes.len() * sixths / 6] ^= 1;
        refused(
            tracekiln::Loader::new().recompile(tracekiln::Source::bytes(&damaged)),
            ErrorKind::Format,
            &["checksum"],
        );
    }
    Ok(())
}
