//! The model behind the service, and its replacement when its file changes.

use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use tokenizers::{Encoding, Tokenizer};
use tracekiln::{AotFunction, Device, Tensor};

pub struct Encoder {
    path: PathBuf,
    tokenizer: Tokenizer,
    device: Device,
    current: RwLock<Loaded>,
}

/// A request keeps the one that it started with, and the file stays mapped until the last of them ends.
#[derive(Clone)]
struct Loaded {
    function: AotFunction,
    /// Counts the loads that have succeeded.
    version: u64,
}

/// What tells one file at a path from the next.
pub type Stamp = Option<(SystemTime, u64)>;

impl Encoder {
    pub fn open(path: &Path, tokenizer: &Path, device: Device) -> Result<Encoder> {
        let mut tokenizer =
            Tokenizer::from_file(tokenizer).map_err(|cause| anyhow!("cannot read {}: {cause}", tokenizer.display()))?;
        // A text that is too long is refused by the artifact's guard, not quietly cut.
        tokenizer.with_padding(None).with_truncation(None).map_err(|cause| anyhow!(cause))?;
        let function = load(path, &tokenizer, device)?;
        Ok(Encoder { path: path.into(), tokenizer, device, current: RwLock::new(Loaded { function, version: 1 }) })
    }

    /// One embedding for each text, and the version that gave them.
    pub fn embed(&self, texts: Vec<String>) -> Result<(Vec<Vec<f32>>, u64)> {
        let Loaded { function, version } = self.loaded();
        Ok((embed(&function, &self.tokenizer, self.device, texts)?, version))
    }

    pub fn version(&self) -> u64 {
        self.loaded().version
    }

    /// Loads the file again. If that fails, the old function carries on.
    pub fn reload(&self) -> Result<u64> {
        let next = Loaded { function: load(&self.path, &self.tokenizer, self.device)?, version: self.version() + 1 };
        // The old one is unmapped after the lock is released.
        let old = std::mem::replace(&mut *self.current.write().unwrap_or_else(PoisonError::into_inner), next);
        Ok(old.version + 1)
    }

    fn loaded(&self) -> Loaded {
        self.current.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

pub fn stamp(path: &Path) -> Stamp {
    let file = std::fs::metadata(path).ok()?;
    Some((file.modified().ok()?, file.len()))
}

/// A trial call shows that it is the right kind of function before any request depends on it.
fn load(path: &Path, tokenizer: &Tokenizer, device: Device) -> Result<AotFunction> {
    // SAFETY: whoever runs the service vouches for the file, and replaces it only by renaming another over it.
    let function = unsafe { tracekiln::load(path) }?;
    function.warm(device)?;
    embed(&function, tokenizer, device, vec!["ready".into()])
        .with_context(|| format!("{} is not a sentence encoder", path.display()))?;
    Ok(function)
}

fn embed(function: &AotFunction, tokenizer: &Tokenizer, device: Device, texts: Vec<String>) -> Result<Vec<Vec<f32>>> {
    let encodings = texts.into_iter().map(|text| tokenizer.encode(text, true)).collect::<Result<Vec<_>, _>>();
    let encodings = encodings.map_err(|cause| anyhow!(cause))?;
    let length = encodings.iter().map(Encoding::len).max().unwrap_or(0);
    let matrix = |field: fn(&Encoding) -> &[u32]| {
        let padded =
            |encoding| field(encoding).iter().map(|&value| i64::from(value)).chain(std::iter::repeat(0)).take(length);
        Tensor::from_vec(encodings.iter().flat_map(padded).collect(), [encodings.len(), length]).to(device)
    };
    let (_hidden, embeddings): (Tensor, Tensor) =
        function.call((&matrix(Encoding::get_ids), &matrix(Encoding::get_attention_mask)))?;
    Ok(embeddings.to_vec::<f32>()?.chunks(embeddings.size(-1).get()?.max(1)).map(<[f32]>::to_vec).collect())
}
