//! Tensors that are made from sizes and numbers.

use super::{Call, Operator, Value, any, one};
use crate::base::{DType, Result};
use crate::import::indices::size_in;
use crate::import::pt2::call::default_dtype;
use crate::ops::Operand;
use crate::tensor::{Dim, Tensor};

const SHAPED: &str = "size stride dtype fill_value";
const WINDOW: &str = "window_length periodic dtype";

pub(super) const OPERATORS: &[Operator] = &[
    one("zeros new_zeros zeros_like zero empty new_empty empty_like empty_strided", SHAPED, |call| {
        filled(call, 0, DType::F32)
    }),
    one("ones new_ones ones_like", SHAPED, |call| filled(call, 1, DType::F32)),
    one("full new_full full_like", SHAPED, |call| {
        filled(call, call.operand("fill_value")?, default_dtype(call.tensor("fill_value")?.dtype()))
    }),
    one("fill", "value", |call| filled(call, call.operand("value")?, DType::F32)),
    one("scalar_tensor", "s dtype", |call| Ok(Tensor::full((), call.operand("s")?, call.get_or("dtype", DType::F32)?))),
    one("copy", "src", |call| call.x().and_then(|x| Ok(call.tensor("src")?.cast(x.dtype()).expand(x.shape())))),
    one("arange", "start end step dtype", range),
    one("linspace", "start end steps dtype", spaced),
    one("eye", "n m dtype", |call| {
        let rows = call.get::<Dim>("n")?;
        Ok(Tensor::eye(rows, call.get_or("m", rows)?, call.get_or("dtype", DType::F32)?))
    }),
    any("meshgrid", "tensors indexing", grids),
    one("rand rand_like", "size dtype", |call| {
        like(call, DType::F32).map(|(shape, dtype)| Tensor::rand(shape, dtype, call.node.number))
    }),
    one("randn randn_like", "size dtype", |call| {
        like(call, DType::F32).map(|(shape, dtype)| Tensor::randn(shape, dtype, call.node.number))
    }),
    one("hann_window", WINDOW, |call| window(call, Tensor::hann_window)),
    one("hamming_window", WINDOW, |call| window(call, Tensor::hamming_window)),
    one("blackman_window", WINDOW, |call| window(call, Tensor::blackman_window)),
];

/// The shape and the dtype that the node names, or else those of its tensor.
fn like(call: &Call<'_>, default: DType) -> Result<(Vec<Dim>, DType)> {
    let model = call.tensor_if_any("self")?;
    let shape = call.optional("size")?.or(model.as_ref().map(Tensor::shape)).unwrap_or_default();
    Ok((shape, call.get_or("dtype", model.map_or(default, |own| own.dtype()))?))
}

fn filled(call: &Call<'_>, value: impl Operand, default: DType) -> Result<Tensor> {
    like(call, default).map(|(shape, dtype)| Tensor::full((), value, dtype).expand(shape))
}

fn range(call: &Call<'_>) -> Result<Tensor> {
    let (zero, one) = (Value::Int(0.into()), Value::Int(1.into()));
    let (start, end, step) = (call.get_or("start", &zero)?, call.get::<&Value>("end")?, call.get_or("step", &one)?);
    if let (&Value::Int(start), &Value::Int(end), Value::Int(step)) = (start, end, step)
        && let Some(step) = step.known().filter(|step| step.checked_abs().is_some_and(|size| size > 0))
    {
        let count = ((end - start) * step.signum() + (step.abs() - 1)) / step.abs();
        let numbers =
            if step == 1 { Tensor::arange(start, end, DType::I64) } else { Tensor::positions(count) * step + start };
        return Ok(numbers.cast(call.get_or("dtype", DType::I64)?));
    }
    let [start, end, step] = [start.tensor()?, end.tensor()?, step.tensor()?];
    let dtype = call.get_or("dtype", default_dtype(start.dtype().promote(end.dtype()).promote(step.dtype())))?;
    let count = size_in(&((end.cast(DType::F64) - &start) / &step).ceil(), 0)?;
    Ok((Tensor::arange(0, count, DType::F64) * step + start).cast(dtype))
}

fn spaced(call: &Call<'_>) -> Result<Tensor> {
    let (count, dtype) = (call.get::<Dim>("steps")?, call.get_or("dtype", DType::F32)?);
    let [start, end] = [call.tensor("start")?, call.tensor("end")?].map(|own| own.cast(DType::F64));
    Ok((Tensor::arange(0, count, DType::F64) * ((end - &start) / (count - 1).max(1)) + start).cast(dtype))
}

fn grids(call: &Call<'_>) -> Result<Value> {
    let lists = call.get::<Vec<Tensor>>("tensors")?;
    let mut axes: Vec<usize> = (0..lists.len()).collect();
    if call.choice("indexing", &[("ij", false), ("xy", true)])? && lists.len() > 1 {
        axes.swap(0, 1);
    }
    let shape: Vec<Dim> = axes.iter().map(|&list| lists[list].numel()).collect();
    let grid = |(list, &axis): (&Tensor, &usize)| {
        let alone = |own| if own == axis { shape[own] } else { Dim::from(1) };
        list.reshape((0..shape.len()).map(alone).collect::<Vec<_>>()).expand(&shape)
    };
    Ok(lists.iter().zip(&axes).map(grid).collect::<Vec<_>>().into())
}

fn window(call: &Call<'_>, make: fn(Dim, bool, DType) -> Tensor) -> Result<Tensor> {
    Ok(make(call.get("window_length")?, call.get_or("periodic", true)?, call.get_or("dtype", DType::F32)?))
}
