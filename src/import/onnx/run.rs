//! The interpreter.

use std::cell::RefCell;

use rustc_hash::FxHashSet;

use super::call::Call;
use super::element::Element;
use super::graph::{Graph, Node, Slot};
use super::symbolic;
use super::value::Value;
use crate::base::{Result, bail, ensure};
use crate::import::constants::folded;
use crate::tensor::blaming;

/// The values of one run of a model.
pub(super) struct Frame<'a> {
    slots: RefCell<Vec<Value>>,
    main: &'a Graph,
    /// The inputs of the model that are no constants in this run.
    variables: Vec<(Slot, &'a str)>,
}

impl<'a> Frame<'a> {
    pub fn new(slots: usize, main: &'a Graph, variables: Vec<(Slot, &'a str)>) -> Frame<'a> {
        Frame { slots: RefCell::new(vec![Value::Absent; slots]), main, variables }
    }

    /// The inputs of the model on whose elements the value in `slot` depends.
    pub fn sources_of(&self, slot: Slot) -> Vec<&'a str> {
        let mut needed = FxHashSet::from_iter([slot]);
        self.main.add_sources(&mut needed);
        self.variables.iter().filter(|(slot, _)| needed.contains(slot)).map(|(_, name)| *name).collect()
    }

    /// Inputs for which there are no `arguments` are absent.
    pub fn run(&self, graph: &Graph, mut arguments: Vec<Value>) -> Result<Vec<Value>> {
        let (given, taken) = (arguments.len(), graph.inputs.len());
        ensure!(given <= taken, Format, "a graph that takes {taken} inputs is given {given}");
        arguments.resize(taken, Value::Absent);
        for (slot, value) in graph.inputs.iter().copied().zip(arguments).chain(graph.constants.iter().cloned()) {
            self.set(slot, value);
        }
        for node in &graph.nodes {
            blaming(&node.origin, || self.step(node))?;
        }
        Ok(graph.outputs.iter().map(|&slot| self.get(slot)).collect())
    }

    fn step(&self, node: &Node) -> Result<()> {
        let inputs: Vec<Value> =
            node.inputs.iter().map(|slot| slot.map_or(Value::Absent, |own| self.get(own))).collect();
        let mut results = evaluate(Call { node, inputs: &inputs, frame: self })?.into_iter();
        for (number, slot) in node.outputs.iter().enumerate() {
            match (slot, results.next()) {
                (Some(slot), Some(result)) => self.set(*slot, checked(result)?),
                (Some(_), None) => bail!(Unsupported, "its output {number} is not supported"),
                (None, _) => {}
            }
        }
        node.last_uses.iter().for_each(|&slot| self.set(slot, Value::Absent));
        Ok(())
    }

    pub fn get(&self, slot: Slot) -> Value {
        self.slots.borrow()[slot.index()].clone()
    }

    fn set(&self, slot: Slot, value: Value) {
        self.slots.borrow_mut()[slot.index()] = value;
    }
}

/// A trace records as little as it can: nothing for constants, and nothing for arithmetic on sizes.
fn evaluate(call: Call<'_>) -> Result<Vec<Value>> {
    let constants = || {
        let present = call.inputs.iter().filter(|value| !matches!(value, Value::Absent));
        let operands = present.map(|value| value.constant().cloned()).collect::<Option<Vec<_>>>()?;
        folded(&operands, || apply(call), |results| Value::leaves(results).unwrap_or_default())
    };
    if call.node.subgraphs().next().is_none()
        && let Some(results) = constants().or_else(|| symbolic::evaluate(call))
    {
        return Ok(results);
    }
    apply(call)
}

/// The node's rule. Results of a type that a wider dtype holds get that type, and wrap at its width.
fn apply(call: Call<'_>) -> Result<Vec<Value>> {
    let operator = call.node.operator;
    let mut results = operator.apply(&call)?;
    if let Some(&Value::Widened(_, element)) = operator.typed_like().and_then(|number| call.inputs.get(number)) {
        let typed = if operator.name == "Split" { results.len() } else { 1 };
        for result in results.iter_mut().take(typed) {
            *result = retyped(result, element)?;
        }
    }
    Ok(results)
}

fn retyped(result: &Value, element: Element) -> Result<Value> {
    Ok(match result {
        Value::Tensor(tensor) if tensor.dtype() == element.dtype() => Value::Widened(element.wrapped(tensor)?, element),
        Value::Sequence(items) => {
            Value::Sequence(items.iter().map(|item| retyped(item, element)).collect::<Result<_>>()?)
        }
        _ => result.clone(),
    })
}

/// A mistake surfaces at its own node, so that no rule meets a tensor that carries one.
fn checked(value: Value) -> Result<Value> {
    match &value {
        Value::Tensor(tensor) | Value::Widened(tensor, _) => tensor.check()?,
        Value::Sizes(sizes) => sizes.numerators.iter().try_for_each(|size| size.expr().map(drop))?,
        Value::Sequence(items) => items.iter().try_for_each(|item| checked(item.clone()).map(drop))?,
        Value::Absent => {}
    }
    Ok(value)
}
