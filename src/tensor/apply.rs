//! The one door through which every primitive passes.

use std::cell::RefCell;

use smallvec::SmallVec;

use super::{Ambient, Tensor, Value, tape, trace};
use crate::base::{DefaultFloatMode, Origin, Result};
use crate::eager;
use crate::graph::{Op, Type, infer};

thread_local! {
    /// The outermost public op in progress. Errors and nodes are blamed on it, not on its helpers.
    static ORIGIN: RefCell<Option<Origin>> = const { RefCell::new(None) };
}

/// Sets the op in progress until it is dropped.
pub(super) struct OriginScope(Option<Origin>);

impl OriginScope {
    pub fn set(origin: Option<Origin>) -> OriginScope {
        OriginScope(ORIGIN.replace(origin))
    }
}

impl Drop for OriginScope {
    #[inline(never)]
    fn drop(&mut self) {
        ORIGIN.set(self.0.take());
    }
}

#[track_caller]
pub(super) fn current_origin() -> Origin {
    let fallback = Origin::here("size");
    ORIGIN.with_borrow(Clone::clone).unwrap_or(fallback)
}

/// Whether a public op is in progress, and not the user's own code.
pub(super) fn is_within_op() -> bool {
    ORIGIN.with_borrow(Option::is_some)
}

/// Runs the body of the public function `name`, and blames its errors on the user's call.
#[track_caller]
pub(crate) fn attempt<T>(name: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let attempt = Attempt::begin(name);
    body().map_err(|error| error.at(&attempt.origin))
}

/// A public function in progress. Every op has one, so its code is kept out of line and not generic.
struct Attempt {
    origin: Origin,
    _mode: DefaultFloatMode,
    _scope: OriginScope,
}

impl Attempt {
    #[track_caller]
    #[inline(never)]
    fn begin(name: &'static str) -> Attempt {
        let here = Origin::here(name);
        let origin = ORIGIN.with_borrow(Clone::clone).unwrap_or(here);
        Attempt { _scope: OriginScope::set(Some(origin.clone())), _mode: DefaultFloatMode::set(), origin }
    }
}

/// Like [`attempt`], with the error carried in the tensor.
#[track_caller]
pub(crate) fn op(name: &'static str, body: impl FnOnce() -> Result<Tensor>) -> Tensor {
    // There are hundreds of ops, so all but the body is compiled once.
    #[track_caller]
    #[inline(never)]
    fn run(name: &'static str, body: &mut dyn FnMut() -> Result<Tensor>) -> Tensor {
        attempt(name, body).unwrap_or_else(Tensor::failed)
    }
    let mut body = Some(body);
    run(name, &mut || body.take().expect("it is called once")())
}

/// Like [`op`], for two results.
#[track_caller]
pub(crate) fn op_with_pair(name: &'static str, body: impl FnOnce() -> Result<(Tensor, Tensor)>) -> (Tensor, Tensor) {
    attempt(name, body).unwrap_or_else(|error| (Tensor::failed(error.clone()), Tensor::failed(error)))
}

/// Runs `body`, and blames its nodes and its errors on `origin` instead of the op in progress.
pub(crate) fn blaming<T>(origin: &Origin, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let _scope = OriginScope::set(Some(origin.clone()));
    body().map_err(|error| error.at(origin))
}

/// In a traced walk back along the tape, blames what follows on the gradient of the op at `forward`, until the result
/// is dropped. So a backward kernel names the lines of the model, and not just the call of `backward`.
pub(crate) fn blame_backward_of(forward: &Origin) -> Option<impl Drop + use<>> {
    let is_walking = ORIGIN.with_borrow(|origin| origin.as_ref().is_some_and(Origin::is_backward));
    (is_walking && trace::is_compiling()).then(|| OriginScope::set(Some(forward.backward())))
}

/// Runs the user's code from within an op, so that its own calls are blamed for its mistakes.
pub(crate) fn on_own_lines<T>(callback: impl FnOnce() -> T) -> T {
    let _scope = OriginScope::set(None);
    callback()
}

/// Applies a primitive, and puts it on the tape if an operand requires gradients.
pub(crate) fn apply(op: Op, operands: &[&Tensor]) -> Result<Tensor> {
    if !tape::any_linked(operands.iter().copied()) {
        return trace_or_evaluate(op, operands);
    }
    let result = trace_or_evaluate(op.clone(), operands)?;
    tape::record_as(op, operands, result)
}

/// Records a primitive if this thread is tracing, and evaluates it if not.
fn trace_or_evaluate(op: Op, operands: &[&Tensor]) -> Result<Tensor> {
    let types = operands.iter().map(|operand| operand.ty()).collect::<Result<SmallVec<[Type; 3]>>>()?;
    let types: SmallVec<[&Type; 3]> = types.iter().collect();
    let ty = infer(&op, &types, &mut Ambient)?;
    if let [only] = operands
        && let Some(same) = only.in_same_blocks(&op, &ty)?
    {
        return Ok(same);
    }
    if trace::is_compiling() {
        return trace::record(op, operands, &types, ty);
    }
    if operands.iter().any(|operand| operand.as_quantized().is_some()) {
        let widened = operands.iter().map(|operand| operand.widened()).collect::<Result<Vec<_>>>()?;
        return trace_or_evaluate(op, &widened.iter().collect::<Vec<_>>());
    }
    let arrays = operands.iter().map(|operand| match operand.value() {
        Value::Real(array) => array,
        _ => unreachable!("outside a trace, only a real tensor has a type"),
    });
    eager::evaluate(&op, &arrays.collect::<SmallVec<[_; 3]>>(), &ty, &[]).map(Tensor::real)
}
