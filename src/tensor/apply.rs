//! The one door through which every primitive passes.

use std::cell::RefCell;

use smallvec::SmallVec;

use super::tape::{self, Rule};
use super::{Tensor, Value, trace};
use crate::base::{Atom, Condition, Expr, Origin, Result};
use crate::eager;
use crate::graph::{Facts, Op, Type, infer};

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
    fn drop(&mut self) {
        ORIGIN.set(self.0.take());
    }
}

#[track_caller]
pub(super) fn current_origin() -> Origin {
    let fallback = Origin::here("size");
    ORIGIN.with_borrow(Clone::clone).unwrap_or(fallback)
}

/// Runs the body of the public function `name`, and blames its errors on the user's call.
#[track_caller]
pub(crate) fn attempt<T>(name: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let here = Origin::here(name);
    let origin = ORIGIN.with_borrow(Clone::clone).unwrap_or(here);
    let _scope = OriginScope::set(Some(origin.clone()));
    body().map_err(|error| error.at(&origin))
}

/// Like [`attempt`], with the error carried in the tensor.
#[track_caller]
pub(crate) fn op(name: &'static str, body: impl FnOnce() -> Result<Tensor>) -> Tensor {
    attempt(name, body).unwrap_or_else(Tensor::failed)
}

/// Like [`op`], for two results.
#[track_caller]
pub(crate) fn op_with_pair(name: &'static str, body: impl FnOnce() -> Result<(Tensor, Tensor)>) -> (Tensor, Tensor) {
    attempt(name, body).unwrap_or_else(|error| (Tensor::failed(error.clone()), Tensor::failed(error)))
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
    let mut result = trace_or_evaluate(op.clone(), operands)?;
    if result.dtype().is_float() {
        tape::record(Rule::Primitive(op), operands, std::slice::from_mut(&mut result))?;
    }
    Ok(result)
}

/// Records a primitive if this thread is tracing, and evaluates it if not.
fn trace_or_evaluate(op: Op, operands: &[&Tensor]) -> Result<Tensor> {
    let types = operands.iter().map(|operand| operand.ty()).collect::<Result<SmallVec<[Type; 3]>>>()?;
    let ty = infer(&op, &types.iter().collect::<SmallVec<[&Type; 3]>>(), &mut Ambient)?;
    if trace::is_compiling() {
        return trace::record(op, operands, ty);
    }
    let arrays = operands.iter().map(|operand| match operand.value() {
        Value::Real(array) => array,
        _ => unreachable!("outside a trace, only a real tensor has a type"),
    });
    eager::evaluate(&op, &arrays.collect::<SmallVec<[_; 3]>>(), &ty, &[]).map(Tensor::real)
}

/// What this thread knows of sizes: the trace's symbols if there is one, and otherwise plain numbers.
pub(crate) struct Ambient;

impl Facts for Ambient {
    fn require(&mut self, condition: Condition) -> bool {
        match condition.settled() {
            Some(true) if condition.expr().any_atom(&mut |atom| !matches!(atom, Atom::Var { .. })) => {
                // Merging symbols rewrites divisions, which can lose the proof. If it does not, the guard is dropped.
                trace::with_sizes(|sizes| sizes.guard(condition));
                true
            }
            settled => settled.or_else(|| trace::with_sizes(|sizes| sizes.require(condition))).unwrap_or(false),
        }
    }

    fn show(&self, size: &Expr) -> String {
        trace::with_sizes(|sizes| sizes.show(size)).unwrap_or_else(|| size.to_string())
    }
}

impl Ambient {
    /// Which way `condition` goes, where either answer is legal.
    pub fn decide(condition: Condition) -> Result<bool> {
        match condition.settled() {
            Some(truth) => Ok(truth),
            None => trace::with_sizes(|sizes| sizes.decide(condition)).unwrap_or_else(|| Err(super::dim::no_value())),
        }
    }

    /// Whether `size` is 1 in the example, or with none, is never more. It guards nothing: the caller goes on to
    /// require what it finds.
    pub fn looks_like_one(size: &Expr) -> bool {
        size.as_const().or_else(|| trace::with_sizes(|sizes| sizes.example(size))?).unwrap_or(size.range().1) == 1
    }
}
