//! NumPy's `.npy` files, of versions 1 to 3, in either order of axes and of bytes.

use std::io::Read;
use std::path::Path;

use serde::Deserialize;

use crate::base::{Array, Buffer, DType, Result, element_count, ensure, error, write_atomically};

pub(super) const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// NumPy's own limit.
const MOST_HEADER_BYTES: usize = 10_000;
const ALIGNMENT: usize = 64;
const CODES: [(DType, &str); 8] = [
    (DType::Bool, "b1"),
    (DType::U8, "u1"),
    (DType::I8, "i1"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

struct Header {
    dtype: DType,
    is_big_endian: bool,
    is_fortran: bool,
    shape: Vec<usize>,
}

/// Reads what follows the magic number.
pub(super) fn read(mut file: impl Read) -> Result<Array> {
    let mut next = |count: usize, part: &str| {
        let mut bytes = Vec::new();
        file.by_ref().take(count as u64).read_to_end(&mut bytes).map_err(|cause| error!(Io, "{cause}"))?;
        ensure!(
            bytes.len() == count,
            Format,
            "it is cut short: it has {} of the {count} bytes of its {part}",
            bytes.len()
        );
        Ok(bytes)
    };
    let length = match next(2, "version")?[..] {
        [1, 0] => next(2, "header's length")?,
        [2 | 3, 0] => next(4, "header's length")?,
        ref other => {
            return Err(error!(Format, "it is .npy of version {}.{}, not 1.0, 2.0 or 3.0", other[0], other[1]));
        }
    };
    let length = length.iter().rev().fold(0, |length, &byte| length << 8 | usize::from(byte));
    ensure!(
        length <= MOST_HEADER_BYTES,
        Limit,
        "its header takes {length} bytes, and the limit is {MOST_HEADER_BYTES}"
    );
    let Header { dtype, is_big_endian, is_fortran, mut shape } =
        parse(&String::from_utf8_lossy(&next(length, "header")?))?;

    let mut bytes = next(element_count(&shape)? * dtype.size_in_bytes(), "data")?;
    ensure!(next(1, "end").is_err(), Format, "it has more bytes than its one {dtype}{shape:?} takes");
    if is_big_endian {
        bytes.chunks_exact_mut(dtype.size_in_bytes()).for_each(<[u8]>::reverse);
    }
    let mut order: Vec<usize> = (0..shape.len()).collect();
    if is_fortran {
        shape.reverse();
        order.reverse();
    }
    Array::from_bytes(dtype, &shape, Buffer::copy_of(&bytes)?)?.permute(&order).to_dense()
}

/// A header is a Python literal. One of plain numbers becomes JSON by a few replacements.
fn parse(text: &str) -> Result<Header> {
    #[derive(Deserialize)]
    struct Entries {
        descr: String,
        fortran_order: bool,
        shape: Vec<usize>,
    }
    const TO_JSON: [(&str, &str); 7] =
        [("'", "\""), ("(", "["), (")", "]"), (",]", "]"), (",}", "}"), ("True", "true"), ("False", "false")];

    // Only an array of records has more brackets than the dictionary's and the shape's.
    let is_plain = text.matches(['{', '[', '(']).count() <= 2;
    ensure!(is_plain, DType, "it holds records, and a tensor holds plain numbers");
    let tight = text.split(',').map(str::trim).collect::<Vec<_>>().join(",");
    let json = TO_JSON.iter().fold(tight, |text, (python, json)| text.replace(python, json));
    let Entries { descr: code, fortran_order: is_fortran, shape } = serde_json::from_str(&json).map_err(|_| {
        error!(Format, "its header is not valid: {:?}", text.trim().chars().take(120).collect::<String>())
    })?;
    let known = CODES.iter().find(|(_, own)| code.strip_prefix(['<', '>', '|', '=']).unwrap_or(&code) == *own);
    let supported = "bool, uint8, int8, int32, int64, float16, float32 and float64";
    let &(dtype, _) = known.ok_or_else(|| error!(DType, "its dtype is {code:?}, and tensors hold only {supported}"))?;
    Ok(Header { dtype, is_big_endian: code.starts_with('>'), is_fortran, shape })
}

pub(super) fn write(path: &Path, array: &Array) -> Result<()> {
    let (array, dtype) = (array.to_dense()?, array.dtype());
    let known = CODES.iter().find(|(own, _)| *own == dtype);
    let (_, code) = known.ok_or_else(|| error!(DType, "NumPy has no {dtype}; write a .safetensors file"))?;
    let order = if dtype.size_in_bytes() == 1 { '|' } else { '<' };
    let shape: String = array.shape().iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    let front = MAGIC.len() + 4;
    let length = (front + header.len() + 1).next_multiple_of(ALIGNMENT) - front;
    let header = format!("{header:0$}\n", length - 1);
    let parts = [MAGIC, &[1, 0][..], &(length as u16).to_le_bytes(), header.as_bytes(), array.bytes()];
    write_atomically(path, |out| parts.iter().try_for_each(|part| out.write_all(part)))
}
