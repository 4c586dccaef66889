//! Finds a model's files: in a folder, or on the Hugging Face hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use tokenizers::Tokenizer;

use crate::checkpoint::{CONFIG, Checkpoint, WEIGHTS, read_json};

const TOKENIZER: &str = "tokenizer.json";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// A folder with a text model's checkpoint and tokenizer, as from [`fetch_files`].
pub fn fetch(model: &str) -> Result<PathBuf> {
    fetch_with(model, &[])
}

/// Like [`fetch`], with those of the `optional` files that the model has.
pub fn fetch_with(model: &str, optional: &[&str]) -> Result<PathBuf> {
    gather(model, &[&Checkpoint::FILES[..], &[TOKENIZER]].concat(), optional)
}

/// A folder with some of a model's files. `model` is one already, or a name such as `owner/model`, whose files are
/// downloaded into the hub's cache unless they are there. They are all of one revision: the one that the cache has, or
/// else the latest. With `HF_HUB_OFFLINE=1` nothing is downloaded.
pub fn fetch_files(model: &str, files: &[&str]) -> Result<PathBuf> {
    gather(model, files, &[])
}

/// The tokenizer in a folder from [`fetch`]. It neither pads nor cuts, whatever it did when it was saved.
pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join(TOKENIZER);
    let unreadable = |cause| anyhow!("cannot read {}: {cause}", path.display());
    let mut tokenizer = Tokenizer::from_file(&path).map_err(unreadable)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
    Ok(tokenizer)
}

fn gather(model: &str, required: &[&str], optional: &[&str]) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let mut hub = Hub::open(model)?;
    let config = hub.require(CONFIG)?;
    // The cache names each revision's folder by its commit.
    let folder = config.parent().context("the hub's cache has no folder")?;
    hub.revision = folder.file_name().unwrap_or_default().to_string_lossy().into();

    for &file in required {
        if file == WEIGHTS { hub.require_weights()? } else { drop(hub.require(file)?) }
    }
    for &file in optional {
        if let Found::Unknown = hub.find(file)? {
            eprintln!("{file} is not in the cache and HF_HUB_OFFLINE is set, so {model} is taken to have none");
        }
    }
    Ok(folder.into())
}

/// One revision of a model on the hub.
struct Hub<'a> {
    model: &'a str,
    repository: HFRepositorySync<RepoTypeModel>,
    revision: String,
    is_offline: bool,
}

enum Found {
    At(PathBuf),
    Absent,
    /// The cache does not say, and the hub may not be asked.
    Unknown,
}

impl Hub<'_> {
    fn open(model: &str) -> Result<Hub<'_>> {
        let is_name =
            |(owner, name): &(&str, &str)| !owner.is_empty() && !owner.starts_with('.') && !name.contains('/');
        let parts = model.split_once('/').filter(is_name);
        let (owner, name) = parts.with_context(|| format!("{model:?} is neither a folder nor owner/model"))?;
        // These are the values that the hub's Python client takes for true.
        let is_true = |value: String| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase());
        let is_offline = std::env::var("HF_HUB_OFFLINE").is_ok_and(is_true);
        Ok(Hub { model, repository: HFClientSync::new()?.model(owner, name), revision: "main".into(), is_offline })
    }

    fn find(&self, file: &str) -> Result<Found> {
        let request = || self.repository.download_file().filename(file).revision(&self.revision);
        let answer = match request().local_files_only(true).send() {
            Err(HFError::LocalEntryNotFound { .. }) if self.is_offline => return Ok(Found::Unknown),
            Err(HFError::LocalEntryNotFound { .. }) => request().progress(Bar::new(file)).send(),
            cached => cached,
        };
        match answer {
            Ok(path) => Ok(Found::At(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(Found::Absent),
            Err(cause) => Err(cause).with_context(|| {
                format!("cannot download {file} of {}; HF_HUB_OFFLINE=1 uses the cache alone", self.model)
            }),
        }
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        match self.find(file)? {
            Found::At(path) => Ok(path),
            Found::Absent => Err(anyhow!("the hub has no {file} for {}", self.model)),
            Found::Unknown => Err(anyhow!("{file} of {} is not in the cache, and HF_HUB_OFFLINE is set", self.model)),
        }
    }

    /// The one file of weights, or else an index and its shards.
    fn require_weights(&self) -> Result<()> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let Err(missing) = self.require(WEIGHTS) else { return Ok(()) };
        let Ok(Found::At(index)) = self.find(SHARD_INDEX) else { return Err(missing) };
        for shard in read_json::<Index>(&index)?.weight_map.into_values().collect::<BTreeSet<_>>() {
            let is_inside = Path::new(&shard).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(is_inside, "the shard {shard:?} of {} is outside its folder", self.model);
            self.require(&shard)?;
        }
        Ok(())
    }
}

struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str) -> Bar {
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")
            .expect("the template is valid");
        Bar(ProgressBar::no_length().with_style(style).with_message(file.to_string()))
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                eprintln!("downloading {}", self.0.message());
                self.0.set_length(*total_bytes);
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
