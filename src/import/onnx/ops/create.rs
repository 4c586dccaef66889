//! Constants, ranges and random numbers.

use super::{Call, Operator, Value, one, several};
use crate::base::{DType, Result, bail, ensure};
use crate::import::indices::size_in;
use crate::import::onnx::element::Element;
use crate::import::onnx::symbolic::operand;
use crate::tensor::{Dim, Tensor};

pub(super) const OPERATORS: &[Operator] = &[
    several("Constant", 0, "sparse_value value value_float value_floats value_int value_ints", constant),
    several("ConstantOfShape", 1, "value", constant_of_shape),
    one("EyeLike", 1, "dtype k", eye_like),
    one("Range", 3, "stash_type", range),
    one("RandomNormal", 0, "dtype mean scale seed shape", |call| normal(call, given_shape(call)?, DType::F32)),
    one("RandomUniform", 0, "dtype high low seed shape", |call| uniform(call, given_shape(call)?, DType::F32)),
    one("RandomNormalLike", 1, "dtype mean scale seed", |call| {
        call.tensor(0).and_then(|x| normal(call, x.shape(), x.dtype()))
    }),
    one("RandomUniformLike", 1, "dtype high low seed", |call| {
        call.tensor(0).and_then(|x| uniform(call, x.shape(), x.dtype()))
    }),
    one("Bernoulli", 1, "dtype seed", |call| {
        let x = call.tensor(0)?;
        Ok(x.bernoulli(seed(call)?).cast(call.dtype_or("dtype", x.dtype())?))
    }),
    one("Multinomial", 1, "dtype sample_size seed", |call| {
        let drawn = call.tensor(0)?.softmax(-1).multinomial(call.get_or("sample_size", 1usize)?, true, seed(call)?);
        Ok(drawn.cast(call.dtype_or("dtype", DType::I32)?))
    }),
];

fn constant(call: &Call<'_>) -> Result<Vec<Value>> {
    let [(name, _)] = call.node.attributes[..] else { bail!(Format, "it must have one value") };
    let floats = |values: Vec<f64>| values.into_iter().map(|value| value as f32).collect::<Vec<_>>();
    let tensor = match name {
        "value_float" => Tensor::scalar(call.get::<f64>(name)? as f32),
        "value_int" => Tensor::scalar(call.get::<i64>(name)?),
        "value_floats" => Tensor::from(ndarray::Array1::from(floats(call.get(name)?))),
        "value_ints" => Tensor::from(ndarray::Array1::from(call.get::<Vec<i64>>(name)?)),
        _ => return Ok(vec![call.get::<&Value>(name)?.clone()]),
    };
    super::values([tensor])
}

fn constant_of_shape(call: &Call<'_>) -> Result<Vec<Value>> {
    let (value, element) = match call.attribute::<&Value>("value")? {
        Some(value) => (value.stored()?, value.element()?),
        None => (Tensor::scalar(0f32), Element::Native(DType::F32)),
    };
    Ok(vec![Value::of(value.reshape(()).expand(call.lengths(0)?), element)])
}

fn eye_like(call: &Call<'_>) -> Result<Tensor> {
    let x = call.of_rank(0, 2..=2)?;
    Ok((x.positions_on(1) - x.positions_on(0)).eq(call.get_or("k", 0i64)?).cast(call.dtype_or("dtype", x.dtype())?))
}

fn range(call: &Call<'_>) -> Result<Tensor> {
    let whole = |number: usize| {
        let sizes =
            operand(call.value(number).ok()?).filter(|own| own.denominator == 1 && own.numerators.len() == 1)?;
        Some(sizes.numerators[0])
    };
    let dtype = call.value(0)?.element()?.dtype();
    if let (Some(start), Some(limit), Some(step)) = (whole(0), whole(1), whole(2).and_then(Dim::known)) {
        ensure!(step != 0, Argument, "the step is 0");
        let (span, stride) = (if step > 0 { limit - start } else { start - limit }, step.unsigned_abs());
        let positions = Tensor::positions(((span + (stride - 1)) / stride).max(0));
        return Ok(if (start.known(), step) == (Some(0), 1) { positions } else { positions * step + start }.cast(dtype));
    }
    let working = if dtype.is_float() { dtype.widened() } else { DType::I64 };
    let [start, limit, step] = call.tensors()?.map(|number| number.reshape(()).cast(working));
    let count =
        if dtype.is_float() { ((limit - &start) / &step).ceil() } else { -(&start - limit).floor_divide(&step) };
    Ok((Tensor::arange(0, size_in(&count.clamp_min(0), 0)?, working) * step + start).cast(dtype))
}

fn given_shape(call: &Call<'_>) -> Result<Vec<Dim>> {
    Ok(call.get::<Vec<usize>>("shape")?.into_iter().map(Dim::from).collect())
}

/// A model is a pure function, so a node draws the same numbers at each call, and no two nodes draw alike.
fn seed(call: &Call<'_>) -> Result<u64> {
    Ok(call.attribute::<f64>("seed")?.map_or(call.node.number as u64, f64::to_bits))
}

fn normal(call: &Call<'_>, shape: Vec<Dim>, dtype: DType) -> Result<Tensor> {
    let drawn = Tensor::randn(shape, call.dtype_or("dtype", dtype)?, seed(call)?);
    Ok(drawn * call.get_or("scale", 1.0)? + call.get_or("mean", 0.0)?)
}

fn uniform(call: &Call<'_>, shape: Vec<Dim>, dtype: DType) -> Result<Tensor> {
    let (low, high) = (call.get_or("low", 0.0)?, call.get_or("high", 1.0)?);
    Ok(Tensor::rand(shape, call.dtype_or("dtype", dtype)?, seed(call)?) * (high - low) + low)
}
