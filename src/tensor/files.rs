//! safetensors files.

use std::borrow::{Borrow, Cow};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use safetensors::{Dtype, SafeTensors};

use super::{Tensor, attempt};
use crate::base::{Array, Buffer, DType, Error, Result, ensure, error, write_atomically};

const DTYPES: [(DType, Dtype); 9] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// Reads every tensor of a safetensors file, by name. They share one allocation.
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
        let file = read(path).map_err(|error| Error::io("read", path, error))?;
        parse(&file).map_err(|error| error.about(path.display()))
    })
}

/// Writes named tensors as a safetensors file. An old file at `path` is replaced only by a whole new one.
#[track_caller]
pub fn save_safetensors(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<()> {
    attempt("save_safetensors", || {
        let mut entries = BTreeMap::new();
        for (name, tensor) in tensors {
            let (name, entry) = (name.as_ref(), Entry(tensor.borrow().array()?.to_dense()?));
            ensure!(name != "__metadata__", Argument, "the format reserves the name {name:?}");
            ensure!(entries.insert(name.to_string(), entry).is_none(), Argument, "two tensors are called {name:?}");
        }
        let bytes = safetensors::serialize(entries, None).map_err(|cause| error!(Format, "{cause}"))?;
        write_atomically(path.as_ref(), |file| file.write_all(&bytes))
    })
}

// The file is read, not mapped: a safe function cannot promise that it will stay as it is.
fn read(path: &Path) -> io::Result<Buffer> {
    let mut bytes = Vec::new();
    File::open(path)?.read_to_end(&mut bytes)?;
    Ok(Buffer::from_vec(bytes))
}

fn parse(file: &Buffer) -> Result<BTreeMap<String, Tensor>> {
    let parsed = SafeTensors::deserialize(file.bytes())
        .map_err(|cause| error!(Format, "not a whole safetensors file: {cause}"))?;
    let mut tensors = BTreeMap::new();
    for (name, view) in parsed.iter() {
        let known = DTYPES.iter().find(|(_, stored)| *stored == view.dtype());
        let (dtype, _) = known.ok_or_else(|| error!(DType, "{name:?} has the unsupported dtype {}", view.dtype()))?;
        let start = view.data().as_ptr().addr() - file.as_ptr().addr();
        let array = Array::from_bytes(*dtype, view.shape(), file.part(start..start + view.data().len()));
        tensors.insert(name.to_string(), Tensor::real(array.map_err(|error| error.about(format_args!("{name:?}")))?));
    }
    Ok(tensors)
}

struct Entry(Array);

impl safetensors::View for Entry {
    fn dtype(&self) -> Dtype {
        DTYPES.iter().find(|(dtype, _)| *dtype == self.0.dtype()).expect("every dtype is listed").1
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(self.0.bytes())
    }

    fn data_len(&self) -> usize {
        self.0.bytes().len()
    }
}
