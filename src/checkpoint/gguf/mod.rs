//! GGUF files, as llama.cpp writes them. [`header`] reads what a file says of itself, and [`blocks`] puts each quantized
//! tensor's numbers where the kernels want them.

mod blocks;
mod header;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use header::{Entry, Header, Kind};

use super::{Checkpoint, Metadata};
use crate::base::{Array, Blocked, Buffer, Error, Result, ensure, error, reserve};
use crate::tensor::{Quantized, Tensor, op};

pub(super) const MAGIC: &[u8] = b"GGUF";

/// The most files that one model may be split into.
const MOST_PARTS: i128 = 1024;

/// Reads the file, and the others of a model that is split, of which it must be the first.
pub(super) fn load(path: &Path) -> Result<Checkpoint> {
    let mut whole = load_part(path)?;
    let number = |key: &str| whole.metadata.get(key).and_then(Metadata::as_integer);
    let Some(count @ 2..) = number("split.count") else { return Ok(whole) };
    let ending = |part: i128| format!("-{part:05}-of-{count:05}.gguf");
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(1)));
    let stem = stem.filter(|_| number("split.no") == Some(0) && count <= MOST_PARTS).ok_or_else(|| {
        error!(
            Format,
            "{}: it is one of {count} parts; give the first, whose name ends in {}",
            path.display(),
            ending(1)
        )
    })?;
    for part in 2..=count {
        let path = path.with_file_name(format!("{stem}{}", ending(part)));
        for (name, tensor) in load_part(&path)?.tensors {
            ensure!(!whole.tensors.contains_key(&name), Format, "{}: an earlier part has {name:?} too", path.display());
            whole.tensors.insert(name, tensor);
        }
    }
    Ok(whole)
}

// The file is read, not mapped: a safe function cannot promise that it will stay as it is.
fn load_part(path: &Path) -> Result<Checkpoint> {
    let failed = |cause| Error::io("read", path, cause);
    let file = File::open(path).map_err(failed)?;
    let len = file.metadata().map_err(failed)?.len();
    let mut file = BufReader::new(file);
    let about_file = |error: Error| error.about(path.display());
    let Header { metadata, entries } = Header::read(&mut file, len, path).map_err(about_file)?;

    // The quantized tensors lie side by side, so that even small ones are on huge pages.
    let rooms = entries.iter().map(|entry| blocked(entry).map_or(Ok(0), Blocked::bytes));
    let rooms = rooms.collect::<Result<Vec<usize>>>().map_err(about_file)?;
    // SAFETY: the whole is never read, and each part only once it is written.
    let buffer = unsafe { Buffer::long_lived(rooms.iter().sum())? };
    let (mut tensors, mut used, mut bytes) = (BTreeMap::new(), 0, Vec::new());
    for (entry, room) in entries.iter().zip(rooms) {
        let mut read_into = |bytes: &mut Vec<u8>| {
            file.seek(SeekFrom::Start(entry.start)).map_err(failed)?;
            let count = file.by_ref().take(entry.len as u64).read_to_end(bytes).map_err(failed)?;
            ensure!(count == entry.len, Format, "{}: it has changed while it was being read", path.display());
            Ok(())
        };
        let tensor = match (entry.kind, blocked(entry)) {
            (Kind::Plain(dtype), _) => {
                let mut own = reserve(entry.len)?;
                read_into(&mut own)?;
                Tensor::real(Array::from_bytes(dtype, &entry.shape, Buffer::from_vec(own))?)
            }
            (_, Some(blocked)) => {
                bytes.clear();
                read_into(&mut bytes)?;
                // SAFETY: the buffer is new and aligned, and its parts are whole lines that do not overlap.
                let words = unsafe { blocks::transcribe(&bytes, blocked, buffer.part(used..used + room))? };
                Quantized::new(blocked, Tensor::real(words), entry.shape.clone()).into()
            }
            // The tensor carries a failure, which then stops only those who use it.
            _ => op("load", || {
                Err(about_file(error!(DType, "{:?} has the unsupported type {}", entry.name, entry.kind)))
            }),
        };
        used += room;
        tensors.insert(entry.name.clone(), tensor);
    }
    Ok(Checkpoint { tensors, metadata })
}

fn blocked(entry: &Entry) -> Option<Blocked> {
    let (Kind::Blocks(quantization), [rows @ .., depth]) = (entry.kind, &entry.shape[..]) else { return None };
    Some(Blocked { quantization, rows: rows.iter().product(), depth: *depth })
}
