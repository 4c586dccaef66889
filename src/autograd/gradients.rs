//! [`Tensor::backward`], and the [`Gradients`] that it gives.

use std::fmt;

use rustc_hash::FxHashMap;

use super::{Flow, propagate};
use crate::base::{Condition, Error, Expr, Result, ensure, error};
use crate::graph::Facts;
use crate::tensor::tape::{Gradient, Rule};
use crate::tensor::tree::{Snapshot, Tree};
use crate::tensor::{Ambient, Tensor, attempt, trace};

/// The gradient of one number, for each tensor that it depends on and that [`requires_grad`](Tensor::requires_grad).
#[derive(Clone)]
pub struct Gradients {
    /// By the serial of each leaf.
    leaves: FxHashMap<u64, Tensor>,
    /// Leaves below this serial may have more of a gradient, by a tape that the trace cannot see.
    unseen_below: u64,
}

/// Gradients.
impl Tensor {
    /// The gradients of this tensor's one element. It works the same in eager mode, inside a compiled function, and
    /// on what a compiled or loaded function has returned.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let x = Tensor::from_vec(vec![1f32, 2.0], [2]).requires_grad();
    /// assert_eq!(x.square().sum(..).backward()?.wrt(&x).to_vec::<f32>()?, [2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn backward(&self) -> Result<Gradients> {
        attempt("backward", || self.gradients(false))
    }

    /// Like [`backward`](Tensor::backward), with gradients that can be differentiated again: `create_graph=True`.
    #[track_caller]
    pub fn backward_with_graph(&self) -> Result<Gradients> {
        attempt("backward_with_graph", || self.gradients(true))
    }

    fn gradients(&self, keeps_tape: bool) -> Result<Gradients> {
        let ty = self.ty()?;
        ensure!(ty.dtype.is_float(), Gradient, "{} tensors have no gradient", ty.dtype);
        ensure!(Ambient.equal(&ty.count(), &Expr::ONE), Shape, "{} is not one number; sum it first", self.shown());
        let link = self.own_link().ok_or_else(|| {
            error!(
                Gradient,
                "nothing behind it requires gradients, or only behind no_grad, a detach or a cast to integers"
            )
        })?;
        let flows = propagate(vec![(link.clone(), Gradient::always(self.ones_like()))], 0, keeps_tape);
        let floor = |(leaf, _): &Flow| if let Rule::StandIn { floor } = leaf.step.rule { floor } else { 0 };
        Ok(Gradients {
            unseen_below: flows.iter().map(floor).max().unwrap_or(0),
            leaves: flows.into_iter().map(|(leaf, gradient)| (leaf.step.serial, gradient.masked())).collect(),
        })
    }
}

impl Gradients {
    /// The gradient of a tensor that `requires_grad` gave, or a tree with that of each of a tree's tensors.
    ///
    /// A gradient that cannot be had carries an error that names the cause. It is never zero instead. In a tree, an
    /// integer tensor, and one that the number does not depend on, get the empty tensor of shape `[0]`. That is
    /// PyTorch's `None`, and the optimizers skip it. If there is no other, each carries an error.
    #[track_caller]
    pub fn wrt<T: Tree>(&self, tensors: &T) -> T {
        let tree = Snapshot::of(tensors);
        let gradients = attempt("wrt", || {
            let found = tree.leaves.tensors.iter().map(|tensor| self.of(tensor)).collect::<Result<Vec<_>>>()?;
            if let (true, Some(first)) = (found.iter().all(Option::is_none), tree.leaves.tensors.first()) {
                return Err(why_absent(first));
            }
            let or_absent = |(gradient, tensor): (Option<Tensor>, &Tensor)| {
                gradient.unwrap_or_else(|| Tensor::zeros([0], tensor.dtype()))
            };
            Ok(found.into_iter().zip(&tree.leaves.tensors).map(or_absent).collect::<Vec<_>>())
        });
        gradients.map_or_else(|error| tree.failed(error), |gradients| tree.restore_with(gradients))
    }

    fn of(&self, tensor: &Tensor) -> Result<Option<Tensor>> {
        tensor.check()?;
        let Some(link) = tensor.own_link() else { return Ok(None) };
        if link.step.serial < self.unseen_below || matches!(link.step.rule, Rule::StandIn { .. }) {
            let error = error!(
                GraphBreak,
                "the gradient may pass through the caller's tape, or through earlier steps of a loop; call \
                 requires_grad in this closure, and ask for that tensor's"
            );
            trace::defer(error.clone());
            return Err(error);
        }
        let is_leaf = link.step.is_leaf();
        ensure!(
            is_leaf,
            Gradient,
            "the gradient of what {} made is not kept; call requires_grad on it before it is used",
            link.step.origin
        );
        Ok(self.leaves.get(&link.step.serial).cloned())
    }
}

fn why_absent(tensor: &Tensor) -> Error {
    match tensor.own_link() {
        _ if !tensor.dtype().is_float() => error!(Gradient, "{} tensors have no gradient", tensor.dtype()),
        None => error!(Gradient, "the tensor does not require gradients; pass the one that requires_grad returned"),
        Some(link) => error!(
            Gradient,
            "the result does not depend on the tensor from {}, or only through detach, no_grad, integers, or a loaded \
             function that captured it as a constant",
            link.step.origin
        ),
    }
}

/// Whether this is what [`Gradients::wrt`] gives for a tensor that has no gradient. An optimizer skips those.
#[track_caller]
pub fn is_absent(gradient: &Tensor) -> Result<bool> {
    attempt("is_absent", || {
        let shape = gradient.ty()?.shape;
        Ok(shape.len() == 1 && Ambient::decide(Condition::equal(&shape[0], &Expr::ZERO))?)
    })
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gradients").field("leaves", &self.leaves.len()).finish()
    }
}
