//! A checkpoint in a model's folder, which may be several safetensors files with an index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::safetensors;
use crate::base::{Error, List, Result, bail, ensure, error, known_kind};
use crate::tensor::Tensor;

const WHOLE: &str = ".safetensors";
const INDEX: &str = ".safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, PathBuf>,
}

/// The file or the index that stands for the checkpoint in `folder`.
pub(super) fn find_in(folder: &Path) -> Result<PathBuf> {
    let usual = [WHOLE, INDEX].map(|ending| folder.join(format!("model{ending}")));
    if let Some(path) = usual.into_iter().find(|path| path.exists()) {
        return Ok(path);
    }
    let entries = fs::read_dir(folder).map_err(|cause| Error::io("read", folder, cause))?;
    let names: BTreeSet<String> = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    // macOS leaves a hidden `._` file beside each one that it copies.
    let ending_in =
        |ending| names.iter().filter(|name| name.ends_with(ending) && !name.starts_with('.')).collect::<Vec<_>>();
    for ending in [INDEX, WHOLE] {
        match &ending_in(ending)[..] {
            [] => {}
            [only] => return Ok(folder.join(only)),
            several => bail!(Argument, "{} has {}; name one file, or their index", folder.display(), List(several)),
        }
    }
    let pickle = [".bin", ".pt", ".pth"].into_iter().flat_map(ending_in).next();
    let hint = pickle.map(|name| format!("; convert {name} with safetensors.torch.save_file"));
    bail!(Io, "{} has no safetensors file{}", folder.display(), hint.unwrap_or_default())
}

/// The tensors of each shard that the index at `path` names.
pub(super) fn load(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let text = fs::read(path).map_err(|cause| Error::io("read", path, cause))?;
    // Only the first bytes tell what a file is, whatever it is called.
    if safetensors::starts_as_safetensors(&text) {
        return safetensors::read(&text[..], path);
    }
    let index = serde_json::from_slice(&text).map_err(|cause| match known_kind(&text) {
        Some(kind) => error!(Format, "it is {kind}"),
        None => error!(Format, "not an index of shards: {cause}"),
    });
    let folder = path.parent().unwrap_or(Path::new(""));
    index.and_then(|index| gather(&index, folder)).map_err(|error| error.about(path.display()))
}

fn gather(Index { weight_map }: &Index, folder: &Path) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        let is_inside = shard.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_inside, Format, "the shard {shard:?} is outside the index's folder");
        for (name, tensor) in safetensors::load(&folder.join(shard))? {
            // The index chooses among copies. A tensor that it leaves out is loaded too, as `transformers` does.
            if weight_map.get(&name).is_none_or(|listed| listed == shard) {
                ensure!(!tensors.contains_key(&name), Format, "it does not say which shard's {name:?} to take");
                tensors.insert(name, tensor);
            }
        }
    }
    match weight_map.iter().find(|(name, _)| !tensors.contains_key(*name)) {
        Some((name, shard)) => bail!(Format, "it puts {name:?} in {shard:?}, which has no such tensor"),
        None => Ok(tensors),
    }
}
