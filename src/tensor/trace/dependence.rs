//! What a traced tensor's value depends on.

use std::sync::atomic::Ordering::Relaxed;

use super::in_trace;
use crate::base::{Array, Result};
use crate::eager::Interpreter;
use crate::graph::{NodeId, Op};
use crate::tensor::{Tensor, Value};

pub(crate) enum Dependence {
    /// It has this value in every call.
    OnNothing(Result<Array>),
    /// Only on symbolic sizes. With it is its value in the example, if those have one.
    OnSizes(Option<Array>),
    OnData,
}

/// `tensor` must have a type in this thread's trace.
pub(crate) fn dependence(tensor: &Tensor) -> Dependence {
    let traced = match tensor.value() {
        Value::Traced(traced) => traced,
        Value::Real(array) if tensor.0.external.is_none() => return Dependence::OnNothing(Ok(array.clone())),
        _ => return Dependence::OnData,
    };
    in_trace(|trace| {
        let block = &trace.frames.iter().find(|frame| frame.id == traced.frame).expect("the tensor is alive").block;
        let node = NodeId(traced.node.load(Relaxed));
        let needed = block.needed_by(&[node]);
        let nodes = || block.iter().filter(|(id, _)| needed[id.index()]).map(|(_, node)| node);
        if nodes().any(|node| matches!(node.op, Op::Input(_)) || node.op.has_several_results()) {
            return Dependence::OnData;
        }
        let sizes = || nodes().flat_map(|node| node.ty.shape.iter().chain(node.op.sizes()));
        let value_at = |sizes: &[i64]| Interpreter::constant_value(block, node, &trace.draft.constants, sizes);
        if sizes().all(|size| size.as_const().is_some()) {
            return Dependence::OnNothing(value_at(&[]));
        }
        let examples: Vec<i64> = trace.sizes.symbols.iter().map(|symbol| symbol.example.unwrap_or(0)).collect();
        let has_example = sizes().all(|size| trace.sizes.example(size).is_some());
        Dependence::OnSizes(has_example.then(|| value_at(&examples).ok()).flatten())
    })
}
