//! Tensors whose bytes lie in files beside the model.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use super::proto::Entry;
use crate::base::{Error, Result, TELLING_BYTES, bail, ensure, error, known_kind, reserve};

/// The `length` bytes that `entries` point to, for the model at the path `model`.
pub(super) fn read(entries: &[Entry], length: usize, model: Option<&Path>) -> Result<Vec<u8>> {
    let entry = |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
    let number = |key: &str| {
        let parse = |text: &str| text.parse::<u64>().map_err(|_| error!(Format, "its {key} {text:?} is no number"));
        entry(key).map(parse).transpose()
    };
    let Some(location) = entry("location") else { bail!(Format, "its external data has no location") };
    let Some(model) = model else {
        bail!(Argument, "its data is in the file {location:?}, which only Model::open can find")
    };
    let (offset, stated) = (number("offset")?.unwrap_or(0), number("length")?.unwrap_or(length as u64));
    ensure!(stated == length as u64, Format, "it takes {length} bytes, but its external data has {stated}");

    let path = locate(location, model)?;
    let unreadable = |cause| Error::io("read", &path, cause);
    let mut file = File::open(&path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    let mut front = Vec::new();
    (&mut file).take(TELLING_BYTES as u64).read_to_end(&mut front).map_err(unreadable)?;
    if offset.checked_add(stated).is_none_or(|end| end > size) || front.starts_with(b"version https://") {
        let kind = known_kind(&front).map_or("cut".into(), String::from);
        bail!(
            Format,
            "it needs {stated} bytes from byte {offset} of {location:?}, which has {size}: that file is {kind}"
        );
    }
    let mut bytes = reserve(length)?;
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.take(stated).read_to_end(&mut bytes)).map_err(unreadable)?;
    Ok(bytes)
}

/// The real path of a data file. A model must not read any file that it likes, so that path has to lie in the model's
/// folder. If the model is itself a link, as in the Hugging Face hub's cache, it may also lie where that link leads.
fn locate(location: &str, model: &Path) -> Result<PathBuf> {
    let outside = || error!(Format, "its external data {location:?} lies outside the model's folder");
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let real = |path: &Path| path.canonicalize().map_err(|cause| Error::io("read", path, cause));
    let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let (data, real_model) = (real(&folder.join(location))?, real(model)?);
    if !data.starts_with(real(folder)?) && data.parent() != real_model.parent() {
        return Err(outside());
    }
    ensure!(data.is_file(), Format, "its external data {location:?} is no regular file");
    Ok(data)
}
