//! Finds a model's files: in a folder, or on the Hugging Face hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use hf_hub::HFClientSync;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressStyle};
use tokenizers::Tokenizer;

use crate::checkpoint::Checkpoint;

const TOKENIZER: &str = "tokenizer.json";

/// A folder with a text model's checkpoint and tokenizer, as from [`fetch_files`].
pub fn fetch(model: &str) -> Result<PathBuf> {
    fetch_files(model, &[&Checkpoint::FILES[..], &[TOKENIZER]].concat())
}

/// A folder with some of a model's files. `model` is one already, or a name such as `owner/model`, whose files are
/// downloaded into the hub's cache unless they are there.
pub fn fetch_files(model: &str, files: &[&str]) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let is_name = |(owner, name): &(&str, &str)| !owner.is_empty() && !owner.starts_with('.') && !name.contains('/');
    let (owner, name) = model
        .split_once('/')
        .filter(is_name)
        .with_context(|| format!("{model:?} is neither a folder nor owner/model"))?;
    let repository = HFClientSync::new()?.model(owner, name);
    let mut last = PathBuf::new();
    for &file in files {
        let cached = repository.download_file().filename(file).local_files_only(true).send();
        let fetched = cached.or_else(|_| repository.download_file().filename(file).progress(Bar::new(file)).send());
        last = fetched.with_context(|| format!("cannot download {file} of {model}"))?;
    }
    Ok(last.parent().context("the hub's cache has no folder")?.into())
}

/// The tokenizer in a folder from [`fetch`].
pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join(TOKENIZER);
    Tokenizer::from_file(&path).map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))
}

struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str) -> Bar {
        eprintln!("downloading {file}");
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")
            .expect("the template is valid");
        Bar(ProgressBar::no_length().with_style(style))
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
