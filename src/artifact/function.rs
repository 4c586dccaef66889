//! [`AotFunction`]: a function that was compiled ahead of time, in this process or another.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::save;
use crate::base::{Origin, Result, write_atomically};
use crate::graph::Graph;
use crate::runtime::{Executable, Program, SizeValues};
use crate::tensor::attempt;
use crate::tensor::tree::{Arguments, Flat, Tree};

/// A compiled function with no closure behind it: from [`aot_compile`](crate::Compiled::aot_compile) or
/// [`load`](super::load). It never compiles, and refuses a call that fails its guards.
///
/// It is `Send + Sync` and cheap to clone.
#[derive(Clone)]
pub struct AotFunction(pub(super) Arc<Variant>);

/// A graph, with its code for each target.
pub(crate) struct Variant {
    pub graph: Arc<Graph>,
    pub programs: Vec<Arc<Program>>,
    /// An error if this machine runs none of the programs.
    pub executable: Result<Executable>,
}

impl AotFunction {
    pub(crate) fn new(variant: Variant) -> AotFunction {
        AotFunction(Arc::new(variant))
    }

    /// Calls the function with `&x`, or a tuple such as `(&x, &mut state)`. `R` is what the closure returned.
    #[track_caller]
    pub fn call<A: Arguments, R: Tree>(&self, mut arguments: A) -> Result<R> {
        let origin = Origin::here("call");
        let run = |arguments: &mut A| {
            let executable = self.0.executable.as_ref().map_err(Clone::clone)?;
            let (mut call, mut sizes) = (Flat::default(), SizeValues::new());
            arguments.flatten_arguments(&mut call);
            executable
                .check(&call, &mut sizes)
                .map_err(|mismatch| mismatch.explain(&self.0.graph.signature, &call, &sizes))?;
            // SAFETY: the call has just passed the check.
            let leaves = unsafe { executable.run(&call, &sizes)? };
            drop(call);
            executable.deliver(leaves, arguments)
        };
        run(&mut arguments).map_err(|error| error.at(&origin))
    }

    /// Writes the artifact: the graph, its guards, captured tensors and builtins, and the code for each target.
    /// An old file at `path` is replaced only by a whole new one.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        attempt("save", || {
            let file = save::encode(&self.0)?;
            write_atomically(path.as_ref(), |out| file.write_to(out))
        })
    }

    /// The graph, after the compiler's passes.
    pub fn graph(&self) -> &Graph {
        &self.0.graph
    }

    /// A description of each kernel, in the order in which they run.
    pub fn kernels(&self) -> Vec<String> {
        self.0
            .programs
            .first()
            .map_or(Vec::new(), |program| program.show_kernels(&self.0.graph.signature.symbol_names()))
    }
}

impl fmt::Debug for AotFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signature = &self.0.graph.signature;
        let names = signature.symbol_names();
        write!(f, "AotFunction{} -> {}", signature.arguments.show(&names), signature.results.show(&names))
    }
}
