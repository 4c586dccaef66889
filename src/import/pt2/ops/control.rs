//! Branches and loops.

use super::{Call, Operator, POSITIONAL, Value, any};
use crate::base::{DType, MAX_ELEMENTS, Result, ensure};
use crate::control::{cond, map, scan, while_loop};
use crate::import::indices::{decided, integer_in};
use crate::import::pt2::graph::Graph;
use crate::import::pt2::run::run;
use crate::tensor::Tensor;

pub(super) const OPERATORS: &[Operator] = &[
    any("higher_order.cond", POSITIONAL, branch),
    any("higher_order.while_loop", POSITIONAL, repeat),
    any("higher_order.scan", POSITIONAL, fold),
    any("higher_order.map_impl", POSITIONAL, |call| {
        let body = Body::of(call, 0, 2)?;
        Ok(map(&call.at::<Vec<Tensor>>(1)?, |items| body.apply(items)).into())
    }),
];

/// A graph, and the last of its inputs, which are the same at each step.
struct Body<'a> {
    graph: &'a Graph,
    shared: Vec<&'a Value>,
}

impl<'a> Body<'a> {
    /// Takes the positions of the two among the arguments.
    fn of(call: &Call<'a>, graph: usize, shared: usize) -> Result<Body<'a>> {
        Ok(Body { graph: call.at(graph)?, shared: call.at(shared)? })
    }

    fn run(&self, first: Vec<Value>) -> Result<Vec<Tensor>> {
        let arguments = first.into_iter().chain(self.shared.iter().copied().cloned()).collect();
        run(self.graph, arguments)?.iter().map(Value::tensor).collect()
    }

    /// If the graph fails, each of its results carries the error.
    fn apply(&self, first: Vec<Tensor>) -> Vec<Tensor> {
        let results = self.run(first.into_iter().map(Value::Tensor).collect());
        results.unwrap_or_else(|error| vec![Tensor::failed(error); self.graph.outputs.len()])
    }
}

fn branch(call: &Call<'_>) -> Result<Value> {
    let (first, second) = (Body::of(call, 1, 3)?, Body::of(call, 2, 3)?);
    if let Value::Bool(condition) = call.at::<&Value>(0)?
        && let Some(holds) = decided(condition)
    {
        return Ok(if holds { first } else { second }.run(Vec::new())?.into());
    }
    let holds = call.at::<Tensor>(0)?.reshape(()).cast(DType::Bool);
    Ok(cond(&holds, || first.apply(Vec::new()), || second.apply(Vec::new())).into())
}

fn repeat(call: &Call<'_>) -> Result<Value> {
    let (test, body, start) = (Body::of(call, 0, 3)?, Body::of(call, 1, 3)?, call.at::<Vec<&Value>>(2)?);
    ensure!(test.graph.outputs.len() == 1, Format, "its condition is not one value");
    // An integer of the state is a tensor between the steps, and a size from data within each.
    let restore = |(first, now): (&&Value, &Tensor)| match first {
        Value::Int(_) => integer_in(now, -MAX_ELEMENTS).map(Value::Int),
        _ => Ok(Value::Tensor(now.clone())),
    };
    let step =
        |body: &Body<'_>, state: &[Tensor]| body.run(start.iter().zip(state).map(restore).collect::<Result<_>>()?);
    let failed = |error| vec![Tensor::failed(error); start.len().max(1)];
    let holds = |state: &Vec<Tensor>| step(&test, state).unwrap_or_else(failed)[0].reshape(());
    let last = while_loop(call.at(2)?, holds, |state| step(&body, &state).unwrap_or_else(failed));
    start.iter().zip(&last).map(restore).collect::<Result<_>>().map(Value::List)
}

fn fold(call: &Call<'_>) -> Result<Value> {
    let (body, start) = (Body::of(call, 0, 3)?, call.at::<Vec<Tensor>>(1)?);
    let kept = start.len().min(body.graph.outputs.len());
    let (last, outputs) = scan(start, &call.at::<Vec<Tensor>>(2)?, |state, items| {
        let mut state = body.apply([state, items].concat());
        let outputs = state.split_off(kept);
        (state, outputs)
    });
    Ok([last, outputs].concat().into())
}
