//! safetensors files.

use std::borrow::{Borrow, Cow};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::widen::{self, Float8};
use crate::base::{
    Array, Buffer, DType, Error, Result, TELLING_BYTES, bail, describe_start, ensure, error, write_atomically,
};
use crate::tensor::{Tensor, op};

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

/// Whether a file starts with the length of a header, which is far below 2^32, and then with that header's JSON.
pub(crate) fn starts_as_safetensors(front: &[u8]) -> bool {
    matches!(front, [_, _, _, _, 0, 0, 0, 0, b'{' | b' ' | b'\t' | b'\r' | b'\n', ..])
}

// The file is read, not mapped: a safe function cannot promise that it will stay as it is.
pub(super) fn load(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    read(File::open(path).map_err(|cause| Error::io("read", path, cause))?, path)
}

/// Reads `file` once from start to end, so it may be a pipe. Errors call it `path`. The tensors share one allocation.
pub(crate) fn read(mut file: impl Read, path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let (failed, mut bytes) = (|cause| Error::io("read", path, cause), Vec::new());
    // The first bytes come alone, so that a huge or endless file of another kind is refused at once.
    file.by_ref().take(TELLING_BYTES as u64).read_to_end(&mut bytes).map_err(failed)?;
    if !starts_as_safetensors(&bytes) {
        bail!(Format, "{}: not a safetensors file: {}", path.display(), describe_start(&bytes));
    }
    file.read_to_end(&mut bytes).map_err(failed)?;

    let file = Buffer::from_vec(bytes);
    let parsed = SafeTensors::deserialize(file.bytes())
        .map_err(|cause| error!(Format, "{}: not a whole safetensors file: {cause}", path.display()))?;
    let mut tensors = BTreeMap::new();
    for (name, view) in parsed.iter() {
        let about = |error: Error| error.about(format_args!("{}: {name:?}", path.display()));
        let tensor = match DTYPES.iter().find(|(_, stored)| *stored == view.dtype()) {
            Some(&(dtype, _)) => {
                let start = view.data().as_ptr().addr() - file.as_ptr().addr();
                let bytes = file.part(start..start + view.data().len());
                Tensor::real(Array::from_bytes(dtype, view.shape(), bytes).map_err(about)?)
            }
            // The tensor carries a failure, which then stops only those who use it.
            None => op("load_safetensors", || widened(&view).map(Tensor::real).map_err(about)),
        };
        tensors.insert(name.to_string(), tensor);
    }
    Ok(tensors)
}

fn widened(view: &TensorView<'_>) -> Result<Array> {
    let (bytes, shape) = (view.data(), view.shape());
    match view.dtype() {
        Dtype::I16 => widen::integers(bytes, shape, |element| i32::from(i16::from_le_bytes(element))),
        Dtype::U16 => widen::integers(bytes, shape, |element| i32::from(u16::from_le_bytes(element))),
        Dtype::U32 => widen::integers(bytes, shape, |element| i64::from(u32::from_le_bytes(element))),
        Dtype::U64 => widen::u64s(bytes, shape),
        Dtype::F8_E4M3 => Float8::E4M3.widen(bytes, shape),
        Dtype::F8_E4M3FNUZ => Float8::E4M3Fnuz.widen(bytes, shape),
        Dtype::F8_E5M2 => Float8::E5M2.widen(bytes, shape),
        Dtype::F8_E5M2FNUZ => Float8::E5M2Fnuz.widen(bytes, shape),
        Dtype::F8_E8M0 => Float8::E8M0.widen(bytes, shape),
        other => bail!(DType, "it has the unsupported dtype {other}"),
    }
}

pub(super) fn save(
    path: &Path,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<()> {
    let mut entries = BTreeMap::new();
    for (name, tensor) in tensors {
        let (name, entry) = (name.as_ref(), Entry(tensor.borrow().host_array()?.to_dense()?));
        ensure!(name != "__metadata__", Argument, "the format reserves the name {name:?}");
        ensure!(entries.insert(name.to_string(), entry).is_none(), Argument, "two tensors are called {name:?}");
    }
    // Older releases of `transformers` refuse a file that names no framework.
    let metadata = Some([("format".to_string(), "pt".to_string())].into());
    let bytes = safetensors::serialize(entries, metadata).map_err(|cause| error!(Format, "{cause}"))?;
    write_atomically(path, |file| file.write_all(&bytes))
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
