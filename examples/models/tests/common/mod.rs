//! Inputs and references that several tests share.

#![allow(dead_code)] // each test file uses its own share

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;
use tracekiln::Tensor;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::source;

pub type Tensors = BTreeMap<String, Tensor>;

/// Rings and stripes, which `reference/make.py` draws too.
pub fn picture(width: u32, height: u32) -> image::RgbImage {
    image::RgbImage::from_fn(width, height, |x, y| {
        let ring = (x.abs_diff(width / 2).pow(2) + y.abs_diff(height / 2).pow(2)).isqrt();
        image::Rgb([ring * 9, ring * 5 + x / 2, x + 2 * y].map(|level| (level % 510).abs_diff(255) as u8))
    })
}

/// What `reference/make.py` stored under `name`.
pub fn reference(name: &str) -> Result<Tensors> {
    Ok(tracekiln::load_safetensors(format!("tests/reference/{name}.safetensors"))?)
}

/// The tensors whose names start with `prefix`, by the rest of their names.
pub fn under(tensors: &Tensors, prefix: &str) -> Tensors {
    tensors.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?.into(), tensor.clone()))).collect()
}

#[track_caller]
pub fn assert_within(tolerance: f32, got: &Tensor, expected: &Tensor, case: &str) -> Result<()> {
    got.check()?;
    assert_eq!(got.dims(), expected.dims(), "{case}");
    let error: f32 = (got - expected).abs().amax(..).item()?;
    println!("{case}: within {error:e}");
    assert!(error <= tolerance, "{case}: {error}");
    Ok(())
}

pub fn checkpoint_of(config: &Value, weights: &Tensors) -> Result<Checkpoint> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("config.json"), config.to_string())?;
    tracekiln::save_safetensors(folder.path().join("model.safetensors"), weights)?;
    Checkpoint::read(folder.path())
}

/// A copy of a model's `files`. `changes` replaces some by a text or by JSON, or with null removes them.
pub fn folder_of(model: &str, files: &[String], changes: &Value) -> Result<TempDir> {
    let original = source::fetch_files(model, &files.iter().map(String::as_str).collect::<Vec<_>>())?;
    let (folder, changes) = (tempfile::tempdir()?, changes.as_object().expect("changes are by name"));
    for name in files.iter().chain(changes.keys()) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().expect("it is in the folder"))?;
        match changes.get(name) {
            None => drop(fs::copy(original.join(name), path)?),
            Some(Value::Null) => {}
            Some(Value::String(text)) => fs::write(path, text)?,
            Some(json) => fs::write(path, json.to_string())?,
        }
    }
    Ok(folder)
}
