//! Branches and loops. What a trace can decide or unroll, it does. The rest stays in the graph.

use std::cell::RefCell;

use super::{ANY, Call, Operator, Value, several};
use crate::base::{Condition, DType, Error, Expr, Result, bail, ensure};
use crate::control::{cond, map, scan, while_loop};
use crate::graph::{Facts, Type};
use crate::import::indices::{decided, size_in};
use crate::import::onnx::graph::{Graph, Slot};
use crate::import::onnx::symbolic::operand;
use crate::tensor::trace::{Captures, Nested, is_compiling};
use crate::tensor::{Ambient, Dim, Tensor};

const SCAN: &str = "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes \
                    scan_output_directions";

pub(super) const OPERATORS: &[Operator] = &[
    several("If", 1, "else_branch then_branch", branch),
    several("Loop", ANY, "body", repeat),
    several("Scan", ANY, SCAN, |call| if call.opset() < 9 { scan_each_sample(call) } else { scan_once(call) }),
];

/// A loop of at most this many steps is unrolled, which lets its state change its shapes.
const MOST_UNROLLED: i64 = 16;
/// Likewise for one whose state has a sequence, which can be run in no other way.
const MOST_UNROLLED_WITH_SEQUENCES: i64 = 4096;

/// Runs a graph inside a closure of `cond` or of a loop, which gives only tensors. It keeps what those cannot carry.
#[derive(Default)]
struct Bridge {
    first_error: RefCell<Option<Error>>,
    /// The values whose leaves the closure last gave.
    last_values: RefCell<Vec<Value>>,
}

impl Bridge {
    /// The leaves of `values`, or `count` tensors that carry the error.
    fn leaves(&self, count: usize, values: Result<Vec<Value>>) -> Vec<Tensor> {
        let leaves = values.and_then(|values| {
            let leaves = Value::leaves(&values)?;
            self.last_values.replace(values);
            Ok(leaves.iter().map(crate::import::constants::as_operand).collect())
        });
        leaves.unwrap_or_else(|error: Error| {
            vec![Tensor::failed(self.first_error.borrow_mut().get_or_insert(error).clone()); count]
        })
    }

    fn values(self, leaves: Vec<Tensor>) -> Result<Vec<Value>> {
        self.first_error.into_inner().map_or(Ok(()), Err)?;
        leaves.iter().try_for_each(Tensor::check)?;
        Ok(Value::refilled(&self.last_values.into_inner(), &mut leaves.into_iter()))
    }
}

/// That the one bool in `value` is true, if that depends on no data.
fn as_condition(value: &Value) -> Result<Option<Condition>> {
    if !is_compiling() {
        let holds = value.stored()?.cast(DType::Bool).item::<bool>()?;
        return Ok(Some(Condition::NonZero(Expr::Const(holds.into()))));
    }
    let truth = operand(value).filter(|own| own.numerators.len() == 1);
    truth.map(|own| Ok(Condition::at_most(&Expr::ONE, &own.numerators[0].expr()?))).transpose()
}

fn branch(call: &Call<'_>) -> Result<Vec<Value>> {
    let graphs: [&Graph; 2] = [call.get("then_branch")?, call.get("else_branch")?];
    let run = |holds: bool| call.frame.run(graphs[usize::from(!holds)], Vec::new());
    let test = as_condition(call.value(0)?)?;
    if let Some(holds) = test.as_ref().and_then(decided) {
        return run(holds);
    }
    // Each branch is traced once and thrown away, to learn its types.
    let [first, second] = [true, false].map(|holds| {
        let trial = Nested::enter(Captures::default())?;
        if test.is_some() {
            trial.note_size_test();
        }
        Value::leaves(&run(holds)?)?.iter().map(Tensor::ty).collect::<Result<Vec<Type>>>()
    });
    let kinds = |types: &[Type]| types.iter().map(|ty| (ty.dtype, ty.rank())).collect::<Vec<_>>();
    match (first, second, test) {
        (Ok(first), Ok(second), _) if kinds(&first) == kinds(&second) => either(call, &run, &first, &second),
        // One graph cannot give both, as when an axis is dropped only if its size is 1. It serves the sizes of one.
        (first, _, Some(test)) => {
            let holds = first.is_ok() && Ambient.require(test.clone());
            ensure!(holds || Ambient.require(test.negated()), Shape, "neither branch fits the sizes");
            run(holds)
        }
        (Err(error), ..) | (_, Err(error), _) => Err(error),
        _ => Err(call.not_constant(0, "picks between results of different ranks or dtypes")),
    }
}

/// A `cond` needs equal shapes. So where the branches' differ, an earlier `cond` finds the sizes, and both branches
/// then give those.
fn either(
    call: &Call<'_>,
    run: &dyn Fn(bool) -> Result<Vec<Value>>,
    first: &[Type],
    second: &[Type],
) -> Result<Vec<Value>> {
    let holds = call.tensor(0)?;
    let axes = (0..first.len()).flat_map(|leaf| (0..first[leaf].rank()).map(move |axis| (leaf, axis)));
    let differing: Vec<(usize, usize)> =
        axes.filter(|&(leaf, axis)| first[leaf].shape[axis] != second[leaf].shape[axis]).collect();
    let mut sizes = Vec::new();
    if !differing.is_empty() {
        let measured = |holds: bool| {
            let leaves = Bridge::default().leaves(first.len(), run(holds));
            differing
                .iter()
                .map(|&(leaf, axis)| Tensor::full((), leaves[leaf].size(axis), DType::I64))
                .collect::<Vec<_>>()
        };
        let found = cond(&holds, || measured(true), || measured(false));
        sizes = found.iter().map(|size| size_in(size, 0)).collect::<Result<_>>()?;
    }
    let bridge = Bridge::default();
    let side = |holds: bool| {
        let mut leaves = bridge.leaves(first.len(), run(holds));
        for (&(leaf, axis), &size) in differing.iter().zip(&sizes) {
            leaves[leaf] = leaves[leaf].narrow(axis, 0, size);
        }
        leaves
    };
    let leaves = cond(&holds, || side(true), || side(false));
    bridge.values(leaves)
}

/// The body of a `Loop`. It takes the number of the step, the condition and the state, and gives the next condition, the
/// next state, and outputs that are stacked.
struct Body<'a> {
    call: &'a Call<'a>,
    graph: &'a Graph,
    /// The first state.
    start: &'a [Value],
}

impl Body<'_> {
    fn step(&self, number: Tensor, state: Vec<Value>) -> Result<(Value, Vec<Value>, Vec<Value>)> {
        let arguments = [vec![number.into(), Tensor::scalar(true).into()], state].concat();
        let mut state = self.call.frame.run(self.graph, arguments)?;
        let outputs = state.split_off(1 + self.start.len());
        Ok((state.remove(0), state, outputs))
    }

    /// Whether only the count ends the loop.
    fn keeps_going(&self) -> Result<bool> {
        if !self.call.has(1) {
            return Ok(true);
        }
        let mut condition: Slot = self.graph.outputs[0];
        let mut is_true = false;
        for node in self.graph.nodes.iter().rev().filter(|node| node.outputs.len() == 1) {
            match (node.operator.name, node.inputs.first()) {
                _ if node.outputs[0] != Some(condition) => {}
                ("Identity" | "Cast", Some(&Some(input))) => condition = input,
                ("Constant", _) => is_true = is_constant_true(&node.operator.apply(&Call { node, ..*self.call })?[0]),
                _ => {}
            }
        }
        let known = self.graph.constants.iter().find(|(slot, _)| *slot == condition).map(|(_, value)| value.clone());
        let known = known.or_else(|| self.graph.captures.contains(&condition).then(|| self.call.frame.get(condition)));
        let stays =
            is_true || self.graph.inputs.get(1) == Some(&condition) || known.as_ref().is_some_and(is_constant_true);
        Ok(stays && is_constant_true(self.call.value(1)?))
    }

    /// Runs step after step, for as long as the conditions are known.
    fn unrolled(&self, most: i64) -> Result<Vec<Value>> {
        let goes_on = |value: &Value| {
            Ok::<_, Error>(
                !self.call.has(1) || is_compiling() || as_condition(value)?.and_then(|own| decided(&own)) == Some(true),
            )
        };
        let (mut state, mut stacks) =
            (self.start.to_vec(), vec![Vec::new(); self.graph.outputs.len() - 1 - self.start.len()]);
        let (mut number, mut condition) = (0, self.call.inputs.get(1).cloned().unwrap_or_default());
        while number < most && goes_on(&condition)? {
            let outputs;
            (condition, state, outputs) = self.step(Tensor::scalar(number), state)?;
            stacks.iter_mut().zip(outputs).for_each(|(stack, output)| stack.push(output));
            number += 1;
        }
        if number == 0 && !stacks.is_empty() {
            return self.counted(0.into());
        }
        for stack in stacks {
            let tensors = stack.iter().map(Value::tensor).collect::<Result<Vec<_>>>()?;
            state.push(Value::of(Tensor::stack(&tensors, 0), stack[0].element()?));
        }
        Ok(state)
    }

    /// Exactly `count` steps, as a `scan`.
    fn counted(&self, count: Dim) -> Result<Vec<Value>> {
        scanned(self.start, &[Tensor::positions(count).into()], self.graph.outputs.len() - 1, |state, mut items| {
            self.step(items.remove(0).stored()?, state).map(|(_, state, outputs)| [state, outputs].concat())
        })
    }

    /// Runs until the count or the condition ends it. Gives the number of steps, and the last state.
    fn until_false(&self) -> Result<(Tensor, Vec<Value>)> {
        let (bridge, start) = (Bridge::default(), Value::leaves(self.start)?);
        let most = self.call.optional(0)?.map_or(Tensor::scalar(i64::MAX), |most| most.reshape(()));
        let first = (Tensor::scalar(0i64), self.call.tensor(1)?.reshape(()), start.clone());
        let goes_on = |(number, holds, _): &(Tensor, Tensor, Vec<Tensor>)| number.lt(&most) & holds;
        let (count, holds, last) = while_loop(first, goes_on, |(number, _, state)| {
            let next = self.step(number.clone(), Value::refilled(self.start, &mut state.into_iter()));
            let mut next = bridge.leaves(1 + start.len(), next.map(|(holds, state, _)| [vec![holds], state].concat()));
            (number + 1, if next.is_empty() { Tensor::scalar(false) } else { next.remove(0).reshape(()) }, next)
        });
        Ok((count, bridge.values([vec![holds], last].concat())?.split_off(1)))
    }
}

fn is_constant_true(value: &Value) -> bool {
    operand(value).is_some_and(|own| own.numerators.iter().map(|own| own.known()).eq([Some(1)]))
}

fn repeat(call: &Call<'_>) -> Result<Vec<Value>> {
    let body = Body { call, graph: call.get("body")?, start: call.inputs.get(2..).unwrap_or_default() };
    ensure!(body.graph.outputs.len() > body.start.len(), Format, "its body has too few outputs");
    ensure!(call.has(0) || call.has(1), Format, "it has neither a count nor a condition, and so never ends");
    if !is_compiling() {
        return body.unrolled(if call.has(0) { call.integer(0)? } else { i64::MAX });
    }
    if call.has(0) && body.keeps_going()? {
        let (count, has_sequence) = (call.sizes(0)?, body.start.iter().any(|own| matches!(own, Value::Sequence(_))));
        let [count] = count[..] else { bail!(Shape, "its count is not one number") };
        let most = if has_sequence { MOST_UNROLLED_WITH_SEQUENCES } else { MOST_UNROLLED };
        return match count.known().filter(|&count| count <= most) {
            Some(count) => body.unrolled(count),
            None => body.counted(count.max(0)),
        };
    }
    let (count, last) = body.until_false()?;
    // Outputs need their length before the first step, so the loop runs again once that is known.
    if body.graph.outputs.len() == 1 + body.start.len() { Ok(last) } else { body.counted(size_in(&count, 0)?) }
}

/// Folds `step` along the first axis of `items`. It gives `count` values: the next state, and then its outputs.
fn scanned(
    start: &[Value],
    items: &[Value],
    count: usize,
    step: impl Fn(Vec<Value>, Vec<Value>) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let (bridge, first) = (Bridge::default(), Value::leaves(start)?);
    let (kept, count) = (first.len(), first.len() + count.saturating_sub(start.len()));
    let (last, outputs) = scan(first, &Value::leaves(items)?, |state, item| {
        let results =
            step(Value::refilled(start, &mut state.into_iter()), Value::refilled(items, &mut item.into_iter()));
        let results = results.and_then(|results| match Value::leaves(&results)?.len() == count {
            true => Ok(results),
            false => bail!(Unsupported, "a sequence changes its length in a loop whose steps are not known"),
        });
        let mut state = bridge.leaves(count, results);
        let outputs = state.split_off(kept);
        (state, outputs)
    });
    bridge.values([last, outputs].concat())
}

/// Applies the `Scan`'s body to these inputs, of which the last are those that it goes along.
fn scan_inputs(call: &Call<'_>, inputs: &[Value], directions: &str) -> Result<Vec<Value>> {
    let (body, scanned_count) = (call.get::<&Graph>("body")?, call.get::<usize>("num_scan_inputs")?);
    let Some(states) = inputs.len().checked_sub(scanned_count) else { bail!(Format, "it has too few inputs to scan") };
    ensure!(body.outputs.len() >= states, Format, "its body has too few outputs");
    let setting = |name: &str, number: usize| {
        call.get_or(name, Vec::<i64>::new()).map(|all| all.get(number).copied().unwrap_or(0))
    };
    let turned = |x: Tensor, direction: i64| if direction == 0 { x } else { x.flip(0) };
    let mut items = Vec::new();
    for (number, input) in inputs[states..].iter().enumerate() {
        let x = input.tensor()?.movedim(setting("scan_input_axes", number)?, 0);
        items.push(Value::of(turned(x, setting(directions, number)?), input.element()?));
    }
    let mut results = scanned(&inputs[..states], &items, body.outputs.len(), |state, item| {
        call.frame.run(body, [state, item].concat())
    })?;
    for (number, output) in results.iter_mut().skip(states).enumerate() {
        let y = turned(output.tensor()?, setting("scan_output_directions", number)?);
        *output = Value::of(y.movedim(0, setting("scan_output_axes", number)?), output.element()?);
    }
    Ok(results)
}

fn scan_once(call: &Call<'_>) -> Result<Vec<Value>> {
    scan_inputs(call, call.inputs, "scan_input_directions")
}

/// In opset 8, every input has a first axis of samples.
fn scan_each_sample(call: &Call<'_>) -> Result<Vec<Value>> {
    ensure!(!call.has(0), Unsupported, "lengths for each sample are not supported");
    let (bridge, inputs) = (Bridge::default(), call.inputs.get(1..).unwrap_or_default());
    let count = call.get::<&Graph>("body")?.outputs.len();
    let results = map(&Value::leaves(inputs)?, |sample| {
        bridge.leaves(count, scan_inputs(call, &Value::refilled(inputs, &mut sample.into_iter()), "directions"))
    });
    bridge.values(results)
}
