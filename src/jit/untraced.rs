//! Functions that are exempt from tracing.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::function::invoke;
use super::{Function, Signature};
use crate::base::Result;
use crate::graph::Token;
use crate::tensor::attempt;
use crate::tensor::trace::{UntracedCall, call_untraced, is_compiling};
use crate::tensor::tree::Snapshot;

/// Exempts `function` from tracing, as `torch.compiler.disable` does. A compiled function that calls it runs it
/// on real tensors at every call, between two graphs, so it may log, read files, or use any other library.
///
/// That is a graph break, and so an error under `fullgraph` and in `aot_compile`. There, use a
/// [custom op](crate::Builtin::register).
///
/// ```
/// use tracekiln::prelude::*;
///
/// let log = tracekiln::untraced(|loss: &Tensor| println!("loss {loss}"));
/// let f = compile(|x: &Tensor| {
///     log.call(&x.sum(..))?;
///     Ok(x * 2.0)
/// });
/// for step in 0..20 {
///     f.call(&Tensor::scalar(step as f32))?;
/// }
/// assert_eq!(f.stats().traces, 1);
/// # Ok::<(), Error>(())
/// ```
pub fn untraced<S: Signature>(function: impl Function<S> + 'static) -> Untraced<S> {
    let erased = move |call: &Snapshot| {
        let mut results = invoke(&function, &call.tokens, call.leaves.clone())?;
        results.check()?;
        // One tree, of the returned value and each `&mut` argument.
        results
            .tokens
            .insert(0, Token::Tuple(1 + call.tokens.iter().filter(|token| **token == Token::Mutable).count()));
        Ok(results)
    };
    Untraced { function: Arc::new(erased), signature: PhantomData }
}

/// A function that is never traced. [`untraced`] makes one.
pub struct Untraced<S: Signature> {
    function: UntracedCall,
    signature: PhantomData<fn() -> S>,
}

impl<S: Signature> Untraced<S> {
    /// Calls the function with `&x`, or a tuple such as `(&x, &mut state)`.
    #[track_caller]
    pub fn call(&self, mut arguments: S::Arguments<'_>) -> Result<S::Output> {
        let call = Snapshot::of_arguments(&arguments);
        let mut results = match is_compiling() {
            true => attempt("call", || call_untraced(self.function.clone(), &call))?,
            false => (self.function)(&call)?,
        };
        results.tokens.remove(0);
        results.parts().deliver(&mut arguments)
    }
}

impl<S: Signature> Clone for Untraced<S> {
    fn clone(&self) -> Self {
        Untraced { function: self.function.clone(), signature: PhantomData }
    }
}

impl<S: Signature> fmt::Debug for Untraced<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Untraced").finish_non_exhaustive()
    }
}
