//! ONNX's element types, and the dtypes that hold them.

use std::fmt;

use crate::base::{DType, Result, bail};
use crate::checkpoint::widen::Float8;
use crate::tensor::Tensor;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Element {
    Native(DType),
    /// An integer type that tensors lack. A wider dtype holds it, and results wrap at its own width.
    Integer {
        bits: u32,
        signed: bool,
    },
    /// It is held as `bf16`. Nothing is rounded to one.
    Float8(Float8),
}

impl Element {
    /// The type with this number in `TensorProto.DataType`.
    pub fn of(number: i64) -> Result<Element> {
        let integer = |bits, signed| Element::Integer { bits, signed };
        Ok(match number {
            1 => Element::Native(DType::F32),
            2 => Element::Native(DType::U8),
            3 => Element::Native(DType::I8),
            4 => integer(16, false),
            5 => integer(16, true),
            6 => Element::Native(DType::I32),
            7 => Element::Native(DType::I64),
            8 => bail!(Unsupported, "tensors of strings are not supported"),
            9 => Element::Native(DType::Bool),
            10 => Element::Native(DType::F16),
            11 => Element::Native(DType::F64),
            12 => integer(32, false),
            13 => integer(64, false),
            14 | 15 => bail!(Unsupported, "complex tensors are not supported"),
            16 => Element::Native(DType::BF16),
            17 => Element::Float8(Float8::E4M3),
            18 => Element::Float8(Float8::E4M3Fnuz),
            19 => Element::Float8(Float8::E5M2),
            20 => Element::Float8(Float8::E5M2Fnuz),
            21 => integer(4, false),
            22 => integer(4, true),
            23 | 27 | 28 => bail!(Unsupported, "floats of fewer than 8 bits are not supported"),
            24 => Element::Float8(Float8::E8M0),
            25 => integer(2, false),
            26 => integer(2, true),
            _ => bail!(Format, "there is no element type {number}"),
        })
    }

    pub fn dtype(self) -> DType {
        match self {
            Element::Native(dtype) => dtype,
            Element::Integer { bits: ..8, signed: true } => DType::I8,
            Element::Integer { bits: ..8, signed: false } => DType::U8,
            Element::Integer { bits: 16, .. } => DType::I32,
            Element::Integer { .. } => DType::I64,
            Element::Float8(_) => DType::BF16,
        }
    }

    /// Its width in a file.
    pub fn bits(self) -> u32 {
        match self {
            Element::Native(dtype) => 8 * dtype.size_in_bytes() as u32,
            Element::Integer { bits, .. } => bits,
            Element::Float8(_) => 8,
        }
    }

    /// The least and the greatest integer that it has and its dtype holds.
    pub fn integer_range(self) -> Option<(i64, i64)> {
        match self {
            Element::Native(dtype) => dtype.integer_range(),
            Element::Integer { bits: 64, .. } => Some((0, i64::MAX)),
            Element::Integer { bits, signed: true } => Some((-1 << (bits - 1), (1 << (bits - 1)) - 1)),
            Element::Integer { bits, signed: false } => Some((0, (1 << bits) - 1)),
            Element::Float8(_) => None,
        }
    }

    /// The result of arithmetic in its dtype, as arithmetic in the type itself would give it.
    pub fn wrapped(self, tensor: &Tensor) -> Result<Tensor> {
        match (self, self.integer_range()) {
            (Element::Integer { bits: 64, .. }, _) => {
                tensor.only_where(&tensor.ge(0), "a uint64 of 2^63 or more does not fit in i64, where it would be {}")
            }
            (Element::Integer { .. }, Some((least, greatest))) => Ok(((tensor - least) & (greatest - least)) + least),
            _ => Ok(tensor.clone()),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Element::Native(dtype) => dtype.fmt(f),
            Element::Integer { bits, signed } => write!(f, "{}int{bits}", if *signed { "" } else { "u" }),
            Element::Float8(_) => f.write_str("float8"),
        }
    }
}
