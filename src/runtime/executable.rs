//! One variant of a function, ready to call.

use std::borrow::Cow;
use std::sync::Arc;

use super::guards::{self, Mismatch, SizeValues};
use super::native::{Held, Native};
use crate::base::{Array, Expr, Result, error};
use crate::graph::{Graph, TensorSpec};
use crate::tensor::tree::{Arguments, Flat, Leaves, Parts, Tree};
use crate::tensor::{Dim, Tensor, Value};

/// A graph and the code that computes it.
pub(crate) struct Executable {
    pub graph: Arc<Graph>,
    pub native: Native,
}

impl Executable {
    #[inline]
    pub fn check(&self, call: &Flat<'_>, sizes: &mut SizeValues) -> Result<(), Mismatch> {
        guards::bind(&self.graph.signature, call, sizes)
    }

    /// Returns the leaves of the signature's results.
    ///
    /// # Safety
    /// `call` must have passed [`Executable::check`], which gave `sizes`.
    pub unsafe fn run(&self, call: &Flat<'_>, sizes: &[i64]) -> Result<Leaves> {
        let signature = &self.graph.signature;
        let mut held = Held::new();
        for (tensor, spec) in call.tensors.iter().zip(&signature.arguments.tensors) {
            let Value::Real(array) = tensor.value() else { unreachable!("the guards accept only real tensors") };
            held.push(Some(in_traced_layout(array, spec)?));
        }
        let mut leaves = Leaves::default();
        // SAFETY: the inputs are dense, and have the types that the graph was compiled for.
        unsafe {
            self.native
                .run(&mut held, &self.graph.constants, sizes, |array| leaves.tensors.push(Tensor::real(array)))?
        };
        for dim in &signature.results.dims {
            let value = dim.evaluate_at(sizes).ok_or_else(|| error!(Limit, "a returned Dim overflows"))?;
            leaves.dims.push(Dim::of(Expr::Const(value)));
        }
        Ok(leaves)
    }

    /// Builds the returned value from what [`Executable::run`] gave, and updates the `&mut` arguments.
    #[inline]
    pub fn deliver<R: Tree>(&self, leaves: Leaves, arguments: &mut impl Arguments) -> Result<R> {
        let mut parts = Parts::new(&self.graph.signature.results.tokens, leaves);
        let returned = R::rebuild(&mut parts)?;
        arguments.update_states(&mut parts)?;
        Ok(returned)
    }
}

/// The guard on layout. An argument that fails it is copied, so layout never refuses a call or compiles a variant.
#[inline]
fn in_traced_layout<'a>(array: &'a Array, spec: &TensorSpec) -> Result<Cow<'a, Array>> {
    match &spec.order {
        None if array.is_dense() => Ok(Cow::Borrowed(array)),
        None => array.to_dense().map(Cow::Owned),
        Some(order) => array.permute(order).to_dense().map(Cow::Owned),
    }
}
