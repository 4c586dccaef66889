//! The derivatives that users give their custom ops.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};

use super::engine::StepView;
use crate::base::{Result, bail, ensure, error};
use crate::eager::{Builtin, BuiltinKind, CustomOp};
use crate::tensor::{Tensor, attempt, on_own_lines};

type Derivative = dyn Fn(&Backward<'_>) -> Result<Vec<Option<Tensor>>> + Send + Sync;

/// One use of a custom op, as its [derivative](Builtin::register_derivative) sees it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Backward<'a> {
    /// What the op was given.
    pub operands: &'a [Tensor],
    /// What it gave.
    pub results: &'a [Tensor],
    /// The gradient of each result.
    pub gradients: &'a [Tensor],
}

static DERIVATIVES: RwLock<BTreeMap<&str, Arc<Derivative>>> = RwLock::new(BTreeMap::new());

impl Builtin {
    /// Gives a custom op its derivative, once for the whole process. `rule` returns the gradient of each operand, or
    /// `None` for one that has none. It is written in ordinary ops, so it compiles, and an artifact needs no rule when
    /// it is loaded.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let cube = Builtin::register("cube", |operands| Ok(operands.to_vec()), |x| Ok(vec![x[0].pow(3)]))?
    ///     .register_derivative(|op| Ok(vec![Some(3.0 * op.operands[0].square() * &op.gradients[0])]))?;
    /// let x = Tensor::scalar(2f32).requires_grad();
    /// assert_eq!(cube.call::<Tensor>(&[&x])?.backward()?.wrt(&x).item::<f32>()?, 12.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn register_derivative(
        self,
        rule: impl Fn(&Backward<'_>) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
    ) -> Result<Builtin> {
        attempt("register_derivative", || {
            let BuiltinKind::Custom(op) = self.0 else { bail!(Argument, "{:?} is not a custom op", self.name()) };
            let mut derivatives = DERIVATIVES.write().unwrap_or_else(PoisonError::into_inner);
            ensure!(!derivatives.contains_key(&*op.name), Argument, "{:?} has a derivative already", op.name);
            derivatives.insert(&op.name, Arc::new(rule));
            Ok(self)
        })
    }
}

pub(super) fn derivative(name: &str, step: StepView<'_>, gradients: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
    let rule = DERIVATIVES.read().unwrap_or_else(PoisonError::into_inner).get(name).cloned();
    let rule = rule.ok_or_else(|| {
        error!(Gradient, "the custom op {name:?} has no derivative; give it one with Builtin::register_derivative")
    })?;
    let operands: Vec<Tensor> = (0..step.0.operands.len()).map(|number| step.operand(number)).collect();
    let results: Vec<Tensor> = (0..gradients.len()).map(|number| step.result(number)).collect();
    let passed = CustomOp::find(name)?.guarded("derivative", || {
        on_own_lines(|| rule(&Backward { operands: &operands, results: &results, gradients }))
    })?;
    ensure!(
        passed.len() == operands.len(),
        CustomOp,
        "the derivative of {name:?} gave {} gradients for {} operands",
        passed.len(),
        operands.len()
    );
    let lacking = |number: usize| {
        Tensor::failed(
            error!(Gradient, "the custom op {name:?} has no derivative for operand {number}").at(&step.0.origin),
        )
    };
    Ok(step.each(|number| passed[number].clone().unwrap_or_else(|| lacking(number))))
}
