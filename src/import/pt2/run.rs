//! The interpreter.

use super::call::Call;
use super::graph::{Graph, Node, Operand, Role};
use super::ops;
use super::value::Value;
use crate::base::{Result, bail, ensure};
use crate::import::constants::folded;
use crate::tensor::{Tensor, blaming};

pub(super) fn run(graph: &Graph, mut slots: Vec<Value>) -> Result<Vec<Value>> {
    ensure!(slots.len() == graph.inputs, Format, "a graph that takes {} inputs is given {}", graph.inputs, slots.len());
    slots.resize(graph.slots, Value::None);
    for node in &graph.nodes {
        blaming(&node.origin, || step(node, &mut slots))?;
    }
    Ok(graph.outputs.iter().map(|output| value_of(output, &slots)).collect())
}

fn value_of(operand: &Operand, slots: &[Value]) -> Value {
    match operand {
        Operand::Slot(slot) => slots[slot.index()].clone(),
        Operand::Literal(value) => value.clone(),
        Operand::List(items) => Value::List(items.iter().map(|item| value_of(item, slots)).collect()),
    }
}

fn step(node: &Node, slots: &mut [Value]) -> Result<()> {
    let values: Vec<Value> = node.arguments.iter().map(|(_, operand)| value_of(operand, slots)).collect();
    let call = Call { node, values: &values, results: node.outputs.len() };
    let constant = constants_in(&values).and_then(|operands| folded(&operands, || apply(call), tensors_in));
    let result = constant.map_or_else(|| apply(call), Ok)?;
    let mut results = result.leaves().into_iter();
    for (number, slot) in node.outputs.iter().enumerate() {
        match (slot, results.next()) {
            (Some(slot), Some(result)) => slots[slot.index()] = checked(result)?.clone(),
            (Some(_), None) => bail!(Unsupported, "its result {number} is not supported"),
            (None, _) => {}
        }
    }
    node.last_uses.iter().for_each(|slot| slots[slot.index()] = Value::None);
    Ok(())
}

fn apply(call: Call<'_>) -> Result<Value> {
    match call.node.role {
        Role::Fresh | Role::View | Role::MayShare => call.node.operator.apply(&call),
        Role::InPlace => Ok(match (call.node.operator.apply(&call)?, call.at::<&Value>(0)?) {
            (Value::Complex(parts), Value::Complex([old, _])) => {
                Value::Complex(parts.map(|part| part.cast(old.dtype())))
            }
            (result, _) => result.tensor()?.cast(call.x()?.dtype()).into(),
        }),
        Role::WriteBack { result, results } => ops::write_back(&Call { results, ..call }, result).map(Value::Tensor),
    }
}

/// The tensors among `values`, unless one of the others is known only at run time, or is a graph.
fn constants_in(values: &[Value]) -> Option<Vec<Tensor>> {
    let is_known = |value: &Value| match value {
        Value::Int(size) => size.known().is_some(),
        Value::Bool(condition) => condition.expr().as_const().is_some(),
        Value::Ratio(..) | Value::Graph(_) => false,
        _ => true,
    };
    values.iter().flat_map(Value::leaves).all(is_known).then(|| values.iter().flat_map(tensors_in).collect())
}

fn tensors_in(value: &Value) -> Vec<Tensor> {
    match value {
        Value::Tensor(tensor) | Value::Real(tensor) => vec![tensor.clone()],
        Value::Complex(parts) => parts.to_vec(),
        Value::List(items) => items.iter().flat_map(tensors_in).collect(),
        _ => Vec::new(),
    }
}

/// A mistake surfaces at its own node, so that no rule meets a value that carries one.
fn checked(value: &Value) -> Result<&Value> {
    match value {
        Value::Tensor(tensor) | Value::Real(tensor) => tensor.check()?,
        Value::Complex(parts) => parts.iter().try_for_each(Tensor::check)?,
        Value::Int(size) => drop(size.expr()?),
        Value::Ratio(over, under) => drop((over.expr()?, under.expr()?)),
        _ => {}
    }
    Ok(value)
}
