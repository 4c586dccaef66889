//! [`Compiler`]: the settings of `compile`.

use super::{Compiled, Function, Signature};
use crate::runtime::Target;

/// Compiles `function` with the default settings. Nothing happens until it is first called.
///
/// ```
/// use tracekiln::prelude::*;
///
/// let f = compile(|x: &Tensor, y: &Tensor| (x + y).gelu().softmax(-1));
/// let x = Tensor::randn([8, 64], DType::F32, 0);
/// assert_eq!(f.call((&x, &x))?.dims(), [8, 64]);
/// assert_eq!(f.stats().kernels, 1);
/// # Ok::<(), Error>(())
/// ```
pub fn compile<'f, S: Signature>(function: impl Function<S> + 'f) -> Compiled<'f, S> {
    Compiler::new().compile(function)
}

/// Settings with which to compile functions.
#[derive(Clone, Debug, Default)]
pub struct Compiler {
    pub(super) targets: Vec<Target>,
}

impl Compiler {
    /// The default settings.
    pub fn new() -> Compiler {
        Compiler::default()
    }

    /// The instruction sets to build for. An artifact gets code for each, and calls use the best that the
    /// machine runs. The default is [`Target::host`].
    pub fn targets(mut self, targets: impl IntoIterator<Item = Target>) -> Compiler {
        self.targets = targets.into_iter().collect();
        self.targets.sort();
        self.targets.dedup();
        self
    }

    /// Like [`compile`], with these settings.
    pub fn compile<'f, S: Signature>(&self, function: impl Function<S> + 'f) -> Compiled<'f, S> {
        Compiled::new(Box::new(function), self.clone())
    }
}
