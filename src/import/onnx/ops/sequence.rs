//! Sequences and optional values. How long a sequence is, and whether a value is there, is known while tracing.

use super::{ANY, Call, Operator, Value, one, several};
use crate::base::{Result, bail, ensure};
use crate::import::indices::parts;
use crate::import::onnx::graph::Graph;
use crate::tensor::Tensor;

pub(super) const OPERATORS: &[Operator] = &[
    several("SequenceEmpty", 0, "dtype", |_| sequence(Vec::new())),
    several("SequenceConstruct", ANY, "", |call| {
        call.all_tensors()?;
        sequence(call.inputs.to_vec())
    }),
    one("SequenceLength", 1, "", |call| Ok(Tensor::scalar(items(call, 0)?.len() as i64))),
    several("SequenceAt", 2, "", |call| {
        let items = items(call, 0)?;
        Ok(vec![items[position(call, 1, items.len(), items.len())?].clone()])
    }),
    several("SequenceInsert", 3, "", |call| {
        let mut items = items(call, 0)?.to_vec();
        call.tensor(1)?;
        items.insert(position(call, 2, items.len(), items.len() + 1)?, call.value(1)?.clone());
        sequence(items)
    }),
    several("SequenceErase", 2, "", |call| {
        let mut items = items(call, 0)?.to_vec();
        items.remove(position(call, 1, items.len(), items.len())?);
        sequence(items)
    }),
    several("SplitToSequence", 2, "axis keepdims", split),
    several("ConcatFromSequence", 1, "axis new_axis", concatenate),
    several("SequenceMap", ANY, "body", map),
    several("Optional", 1, "type", |call| Ok(vec![call.inputs.first().cloned().unwrap_or_default()])),
    one("OptionalHasElement", 1, "", |call| Ok(Tensor::scalar(call.has(0)))),
    several("OptionalGetElement", 1, "", |call| Ok(vec![call.value(0)?.clone()])),
];

fn sequence(items: Vec<Value>) -> Result<Vec<Value>> {
    Ok(vec![Value::Sequence(items)])
}

fn items<'a>(call: &Call<'a>, number: usize) -> Result<&'a [Value]> {
    let Value::Sequence(items) = call.value(number)? else { bail!(Format, "its input {number} is no sequence") };
    Ok(items)
}

/// One of the `places` of a sequence of `length`, which is the last unless the input `number` names it.
fn position(call: &Call<'_>, number: usize, length: usize, places: usize) -> Result<usize> {
    let given = if call.has(number) { call.integer(number)? } else { places as i64 - 1 };
    let position = if given < 0 { given + length as i64 } else { given };
    ensure!((0..places as i64).contains(&position), Index, "position {given} is outside a sequence of {length}");
    Ok(position as usize)
}

fn split(call: &Call<'_>) -> Result<Vec<Value>> {
    let (x, axis) = (call.tensor(0)?, call.get_or("axis", 0i64)?);
    let parts = match call.optional(1)?.map(|lengths| lengths.rank()) {
        Some(0) => x.split(call.integer(1)?, axis)?,
        Some(_) => parts(&x, &call.lengths(1)?, axis)?,
        None if call.get_or("keepdims", true)? => x.unbind(axis)?.iter().map(|part| part.unsqueeze(axis)).collect(),
        None => x.unbind(axis)?,
    };
    sequence(super::values(parts)?)
}

fn concatenate(call: &Call<'_>) -> Result<Vec<Value>> {
    let (items, axis) = (items(call, 0)?, call.get::<i64>("axis")?);
    let tensors = items.iter().map(Value::tensor).collect::<Result<Vec<_>>>()?;
    let joined = if call.flag("new_axis")? { Tensor::stack(&tensors, axis) } else { Tensor::cat(&tensors, axis) };
    joined.check()?;
    Ok(vec![Value::of(joined, items[0].element()?)])
}

fn map(call: &Call<'_>) -> Result<Vec<Value>> {
    let (body, length) = (call.get::<&Graph>("body")?, items(call, 0)?.len());
    let mut results = vec![Vec::new(); body.outputs.len()];
    for position in 0..length {
        let argument = |input: &Value| match input {
            Value::Sequence(items) if items.len() == length => Ok(items[position].clone()),
            Value::Sequence(items) => bail!(Shape, "sequences of {length} and of {} items differ", items.len()),
            _ => Ok(input.clone()),
        };
        let outputs = call.frame.run(body, call.inputs.iter().map(argument).collect::<Result<_>>()?)?;
        for (all, own) in results.iter_mut().zip(outputs) {
            all.push(own.stored().map(|_| own)?);
        }
    }
    Ok(results.into_iter().map(Value::Sequence).collect())
}
