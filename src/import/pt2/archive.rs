//! The zip file, and the tensors in it.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};

use serde::de::DeserializeOwned;
use zip::ZipArchive;

use super::schema::{
    MAJOR_VERSION, Payload, Payloads, Program, STRIDED, SymInt, Version, Versioned, dtype_of, part_dtype_of,
};
use crate::base::{Array, Buffer, DType, Error, List, Result, bail, element_count, ensure, error, reserve};
use crate::tensor::Tensor;

const ARCHIVE_VERSION: &str = "0";
const SAVE_AGAIN: &str = "export it again with PyTorch 2.9 or later";

pub(super) struct Archive<R> {
    zip: ZipArchive<R>,
    /// The folder that has everything, with its slash.
    root: String,
    /// The name of the one program.
    model: String,
    /// The bytes that may still be read. Entries that overlap must not take more memory than the file has bytes.
    budget: u64,
    /// By path, since tied weights share one.
    storages: BTreeMap<String, Tensor>,
    /// The names of the tensors in each storage.
    users: BTreeMap<String, Vec<String>>,
}

impl<R: Read + Seek> Archive<R> {
    pub fn open(mut file: R) -> Result<Archive<R>> {
        let budget = file.seek(SeekFrom::End(0)).map_err(damaged)?;
        let zip = ZipArchive::new(file).map_err(damaged)?;
        let has = |name: &str| zip.file_names().any(|own| own.ends_with(name));
        ensure!(!has("serialized_exported_program.json"), Unsupported, "its weights are pickled; {SAVE_AGAIN}");
        let Some(root) = zip.file_names().find_map(|name| name.strip_suffix("archive_format")).map(String::from) else {
            ensure!(!has("data.pkl"), Format, "it is from torch.save or TorchScript; use torch.export.save");
            bail!(Format, "it is a zip file, but no .pt2 file")
        };
        let folder = format!("{root}models/");
        let models: Vec<&str> =
            zip.file_names().filter_map(|own| own.strip_prefix(&folder)?.strip_suffix(".json")).collect();
        let model = match models[..] {
            [only] => only.to_string(),
            [] => bail!(Format, "it has no exported program, as when it is a package of AOTInductor's"),
            _ => bail!(Unsupported, "it has the programs {}, and a model is one", List(&models)),
        };
        let mut archive = Archive { zip, root, model, budget, storages: BTreeMap::new(), users: BTreeMap::new() };
        let version = String::from_utf8_lossy(&archive.bytes("archive_version")?).into_owned();
        ensure!(version == ARCHIVE_VERSION, Unsupported, "its archive has version {version:?}, not {ARCHIVE_VERSION}");
        let is_little_endian = !archive.has("byteorder") || archive.bytes("byteorder")? == b"little";
        ensure!(is_little_endian, Unsupported, "it was saved on a big-endian machine");
        Ok(archive)
    }

    pub fn program(&mut self) -> Result<Program> {
        let path = format!("models/{}.json", self.model);
        let bytes = self.bytes(&path)?;
        let Version { major, minor } = decode::<Versioned>(&bytes, &path)?.schema_version;
        ensure!(major == MAJOR_VERSION, Unsupported, "its schema has version {major}.{minor}, not {MAJOR_VERSION}");
        decode(&bytes, &path)
    }

    /// The weights and the constants, by the program's names.
    pub fn tensors(&mut self) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::new();
        for kind in ["weights", "constants"] {
            let path = format!("data/{kind}/{}_{kind}_config.json", self.model);
            ensure!(self.has(&path), Unsupported, "its {kind} are pickled; {SAVE_AGAIN}");
            for (name, payload) in decode::<Payloads>(&self.bytes(&path)?, &path)?.config {
                let tensor =
                    self.tensor(kind, &payload).map_err(|error| error.about(format!("the tensor {name:?}")))?;
                self.users.entry(format!("{kind}/{}", payload.path_name)).or_default().push(name.clone());
                tensors.insert(name, tensor);
            }
        }
        Ok(tensors)
    }

    /// The names of those of the [`tensors`](Archive::tensors) that share their storage with another.
    pub fn sharing(&self) -> impl Iterator<Item = &String> {
        self.users.values().filter(|names| names.len() > 1).flatten()
    }

    fn tensor(&mut self, kind: &str, payload: &Payload) -> Result<Tensor> {
        let Some(meta) = payload.tensor_meta.as_ref().filter(|meta| !payload.use_pickle && meta.layout == STRIDED)
        else {
            bail!(Unsupported, "it is pickled or sparse, and only plain tensors are read")
        };
        let count = |number: &SymInt| match *number {
            SymInt::AsInt(count @ 0..) => Ok(count as usize),
            _ => Err(error!(Format, "its sizes, strides and offset are not all counts")),
        };
        let counts = |numbers: &[SymInt]| numbers.iter().map(count).collect::<Result<Vec<_>>>();
        let (mut shape, mut strides, mut offset) =
            (counts(&meta.sizes)?, counts(&meta.strides)?, count(&meta.storage_offset)?);
        let part_dtype = part_dtype_of(meta.dtype);
        // Complex numbers are read as pairs on one more axis.
        if part_dtype.is_some() {
            shape.push(2);
            (strides, offset) = (strides.iter().map(|stride| stride * 2).chain([1]).collect(), offset * 2);
        }
        let (dtype, elements) = (part_dtype.map_or_else(|| dtype_of(meta.dtype), Ok)?, element_count(&shape)?);
        ensure!(strides.len() == shape.len(), Format, "it has the shape {shape:?}, but the strides {strides:?}");
        if elements == 0 {
            return Ok(Tensor::zeros(&shape, dtype));
        }
        let storage = self.storage(format!("data/{kind}/{}", payload.path_name), dtype)?;
        // An axis that only repeats stays a view, so no tensor takes more memory than its storage.
        let distinct: Vec<usize> =
            shape.iter().zip(&strides).map(|(&size, &stride)| if stride == 0 { 1 } else { size }).collect();
        let (needed, stored) = (element_count(&distinct)?, storage.dims()[0]);
        ensure!(needed <= stored, Format, "it has {needed} elements, but its storage only {stored}");
        let is_row_major =
            |axis: usize| distinct[axis] == 1 || strides[axis] == distinct[axis + 1..].iter().product::<usize>();
        let tensor = match (0..shape.len()).all(is_row_major) {
            true => storage.narrow(0, offset, needed).reshape(&distinct),
            false => storage.as_strided(&distinct, &strides, offset),
        };
        let tensor = tensor.expand(&shape);
        tensor.check().map_err(|cause| error!(Format, "it does not lie in its storage: {cause}"))?;
        Ok(tensor)
    }

    fn storage(&mut self, path: String, dtype: DType) -> Result<Tensor> {
        if let Some(storage) = self.storages.get(&path) {
            ensure!(storage.dtype() == dtype, Unsupported, "it shares its storage with a tensor of another dtype");
            return Ok(storage.clone());
        }
        let bytes = self.bytes(&path)?;
        let count = bytes.len() / dtype.size_in_bytes();
        ensure!(count * dtype.size_in_bytes() == bytes.len(), Format, "{} bytes are no whole {dtype}s", bytes.len());
        let storage = Tensor::real(Array::from_bytes(dtype, &[count], Buffer::from_vec(bytes))?);
        Ok(self.storages.entry(path).or_insert(storage).clone())
    }

    fn has(&self, path: &str) -> bool {
        self.zip.index_for_name(&format!("{}{path}", self.root)).is_some()
    }

    fn bytes(&mut self, path: &str) -> Result<Vec<u8>> {
        ensure!(self.has(path), Format, "it lacks the entry {path:?}");
        let mut entry = self.zip.by_name(&format!("{}{path}", self.root)).map_err(damaged)?;
        let size = entry.size().max(entry.compressed_size());
        ensure!(size <= self.budget, Format, "its entry {path:?} claims {size} bytes, which the file does not have");
        self.budget -= size;
        let mut bytes = reserve(size as usize)?;
        entry.read_to_end(&mut bytes).map_err(|cause| damaged(format!("{path:?}: {cause}")))?;
        Ok(bytes)
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Format, "it is cut, damaged, or no .pt2 file: {cause}")
}

pub(super) fn decode<T: DeserializeOwned>(json: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(json).map_err(|cause| error!(Format, "its {what} is damaged: {cause}"))
}
