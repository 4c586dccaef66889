//! Checkpoints: files of named tensors.

mod gguf;
mod metadata;
mod safetensors;
mod shards;
pub(crate) mod widen;

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

#[cfg(feature = "cli")]
pub(crate) use self::safetensors::{read as read_safetensors, starts_as_safetensors};
use crate::base::Result;
use crate::tensor::{Tensor, attempt};
pub use metadata::Metadata;

/// What a file of either format holds.
#[derive(Default)]
pub(crate) struct Checkpoint {
    pub tensors: BTreeMap<String, Tensor>,
    pub metadata: BTreeMap<String, Metadata>,
}

impl Checkpoint {
    /// Reads a GGUF file, whatever it is called, or else what [`load_safetensors`] does.
    #[track_caller]
    pub fn load(path: &Path) -> Result<Checkpoint> {
        let mut front = [0; gguf::MAGIC.len()];
        // Looking into a pipe would take the bytes away.
        let has_front = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut front)).is_ok();
        if has_front && front == gguf::MAGIC {
            return attempt("load", || gguf::load(path));
        }
        Ok(Checkpoint { tensors: load_safetensors(path)?, ..Checkpoint::default() })
    }
}

/// Reads every tensor of a safetensors checkpoint, by name.
///
/// `path` is a file, the `.json` index of several shards, or a model's folder. In a folder it takes
/// `model.safetensors`, or else `model.safetensors.index.json`, or else the only index or the only safetensors file.
///
/// A dtype that tensors lack is widened with no loss: the 8-bit floats to `bf16`, `I16` and `U16` to `i32`, and `U32`
/// and `U64` to `i64`. A tensor that cannot be, such as a complex one, [carries an error](Tensor::check), and the
/// others can still be used.
///
/// ```
/// use tracekiln::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// tracekiln::save_safetensors(&path, [("bias", Tensor::ones([3], DType::F32))])?;
/// assert_eq!(tracekiln::load_safetensors(&path)?["bias"].dims(), [3]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn load_safetensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let path = path.as_ref();
    attempt("load_safetensors", || {
        let path = if path.is_dir() { &shards::find_in(path)? } else { path };
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            shards::load(path)
        } else {
            safetensors::load(path)
        }
    })
}

/// Writes named tensors as a safetensors file, which `transformers` takes for one of PyTorch's. An old file at `path`
/// is replaced only by a whole new one. The format has no blocks, so a quantized tensor is written as its values.
#[track_caller]
pub fn save_safetensors(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<()> {
    attempt("save_safetensors", || safetensors::save(path.as_ref(), tensors))
}
