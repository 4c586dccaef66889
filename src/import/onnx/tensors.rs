//! The tensors that a file stores.

use std::borrow::Cow;
use std::path::Path;

use super::element::Element;
use super::value::Value;
use super::{external, proto};
use crate::base::{Array, Buffer, DType, Result, element_count, ensure, error};
use crate::checkpoint::widen;
use crate::tensor::Tensor;

/// A sparse tensor is made dense, and may then have at most this many elements.
const LARGEST_SPARSE: usize = 1 << 28;

/// `model` is the path of the file, if it has one.
pub(super) fn dense(tensor: &proto::Tensor, model: Option<&Path>) -> Result<Value> {
    let read = || {
        let (element, shape) = (Element::of(tensor.data_type.into())?, shape_of(&tensor.dims)?);
        let length = (element_count(&shape)? * element.bits() as usize).div_ceil(8);
        let bytes = match tensor.is_external {
            true => Cow::Owned(external::read(&tensor.external_data, length, model)?),
            false if tensor.raw_data.is_empty() => Cow::Owned(listed_bytes(tensor, element)),
            false => Cow::Borrowed(&tensor.raw_data[..]),
        };
        ensure!(bytes.len() == length, Format, "{element}{shape:?} takes {length} bytes, not {}", bytes.len());
        Ok(Value::of(Tensor::real(decode(bytes, element, &shape)?), element))
    };
    read().map_err(|error: crate::base::Error| error.about(format!("the tensor {:?}", tensor.name)))
}

pub(super) fn sparse(tensor: &proto::SparseTensor, model: Option<&Path>) -> Result<Value> {
    let (values, shape) = (dense(&tensor.values, model)?, shape_of(&tensor.dims)?);
    let (listed, indices, count) = (values.stored()?, dense(&tensor.indices, model)?.stored()?, element_count(&shape)?);
    ensure!(count <= LARGEST_SPARSE, Limit, "a sparse tensor has at most {LARGEST_SPARSE} elements, not {shape:?}");
    // Its indices are offsets in row-major order, or a row of coordinates for each value.
    let whole = match indices.rank() {
        2 => Tensor::zeros(&shape, listed.dtype()).index_put(&indices.unbind(1)?, &listed, false),
        _ => Tensor::zeros([count], listed.dtype()).index_copy(0, &indices, &listed).reshape(&shape),
    };
    whole.check()?;
    Ok(Value::of(whole, values.element()?))
}

fn shape_of(dims: &[i64]) -> Result<Vec<usize>> {
    dims.iter().map(|&size| usize::try_from(size).map_err(|_| error!(Format, "its size {size} is negative"))).collect()
}

/// What `raw_data` would hold for a tensor that lists its elements in a field of their type.
fn listed_bytes(tensor: &proto::Tensor, element: Element) -> Vec<u8> {
    let width = element.bits().div_ceil(8) as usize;
    match element {
        Element::Native(DType::F32) => tensor.float_data.iter().flat_map(|value| value.to_le_bytes()).collect(),
        Element::Native(DType::F64) => tensor.double_data.iter().flat_map(|value| value.to_le_bytes()).collect(),
        Element::Native(DType::I64) => tensor.int64_data.iter().flat_map(|value| value.to_le_bytes()).collect(),
        Element::Integer { bits: 32.., .. } => {
            tensor.uint64_data.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect()
        }
        _ => tensor.int32_data.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect(),
    }
}

fn decode(bytes: Cow<'_, [u8]>, element: Element, shape: &[usize]) -> Result<Array> {
    match element {
        Element::Native(dtype) => {
            let buffer = match bytes {
                Cow::Borrowed(bytes) => Buffer::copy_of(bytes)?,
                Cow::Owned(bytes) => Buffer::from_vec(bytes),
            };
            Array::from_bytes(dtype, shape, buffer)
        }
        Element::Float8(kind) => kind.widen(&bytes, shape),
        Element::Integer { bits: 64, .. } => widen::u64s(&bytes, shape),
        Element::Integer { bits: 32, .. } => widen::integers(&bytes, shape, |own| i64::from(u32::from_le_bytes(own))),
        Element::Integer { bits: 16, signed: true } => {
            widen::integers(&bytes, shape, |own| i32::from(i16::from_le_bytes(own)))
        }
        Element::Integer { bits: 16, .. } => widen::integers(&bytes, shape, |own| i32::from(u16::from_le_bytes(own))),
        Element::Integer { bits, signed } => {
            // Several share a byte, the first in its lowest bits. Each goes to the top, and a shift then extends it.
            let at_top = bytes.iter().flat_map(|&byte| (1..=8 / bits).map(move |place| byte << (8 - place * bits)));
            let at_top = at_top.take(shape.iter().product());
            match signed {
                true => Array::collect(shape, at_top.map(|byte| byte.cast_signed() >> (8 - bits))),
                false => Array::collect(shape, at_top.map(|byte| byte >> (8 - bits))),
            }
        }
    }
}
