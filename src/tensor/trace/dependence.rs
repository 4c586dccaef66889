//! What a traced tensor's value depends on.

use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;

use super::in_trace;
use crate::base::{Array, Result};
use crate::eager::Interpreter;
use crate::graph::{NodeId, Op};
use crate::tensor::{Tensor, Value};

pub(crate) enum Dependence {
    /// It has this value in every call.
    Constant(Result<Array>),
    /// It depends only on symbolic sizes. With it is its value in the example, if those have one.
    Sizes(Option<Array>),
    Data,
}

/// `tensor` must have a type in this thread's trace.
pub(crate) fn dependence(tensor: &Tensor) -> Dependence {
    let traced = match tensor.value() {
        Value::Traced(traced) => traced,
        Value::Real(array) if tensor.0.external.is_none() => return Dependence::Constant(Ok(array.clone())),
        Value::Quantized(_) => return tensor.widened().map_or(Dependence::Data, |widened| dependence(&widened)),
        _ => return Dependence::Data,
    };
    in_trace(|trace| {
        let block = &trace.frames.iter().find(|frame| frame.id == traced.frame).expect("the tensor is alive").block;
        let node = NodeId(traced.node.load(Relaxed));
        // Most tensors soon lead to an input, so this does not pass over the whole block.
        let (mut needed, mut pending) = (FxHashSet::from_iter([node]), vec![node]);
        while let Some(own) = pending.pop().map(|id| &block[id]) {
            if matches!(own.op, Op::Input(_)) || own.op.has_several_results() {
                return Dependence::Data;
            }
            pending.extend(own.inputs.iter().filter(|&&input| needed.insert(input)));
        }
        let nodes = || needed.iter().map(|&id| &block[id]);
        let sizes = || nodes().flat_map(|node| node.ty.shape.iter().chain(node.op.sizes()));
        let value_at = |sizes: &[i64]| Interpreter::constant_value(block, node, &trace.draft.constants, sizes);
        if sizes().all(|size| size.as_const().is_some()) {
            return Dependence::Constant(value_at(&[]));
        }
        let examples: Vec<i64> = trace.sizes.symbols.iter().map(|symbol| symbol.example.unwrap_or(0)).collect();
        let has_example = sizes().all(|size| trace.sizes.example(size).is_some());
        Dependence::Sizes(has_example.then(|| value_at(&examples).ok()).flatten())
    })
}
