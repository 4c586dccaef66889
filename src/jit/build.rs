//! The way through: from a closure to a graph, and from a graph to code that can be called.

use std::sync::Arc;

use super::{Compiler, Function, Signature};
use crate::artifact::Variant;
use crate::base::{Origin, Result};
use crate::compiler;
use crate::graph::Graph;
use crate::runtime::{Executable, Native, Program, Target};
use crate::tensor::trace::Session;
use crate::tensor::tree::{Arguments, Flat, Parts, Tree};

/// Runs the closure on stand-ins for `example`. Axis `a` of its tensor `t` is symbolic if `is_dynamic(t, a)`.
pub(super) fn trace<S: Signature>(
    function: &dyn Function<S>,
    example: &Flat<'_>,
    is_dynamic: &dyn Fn(usize, usize) -> bool,
    origin: &Origin,
) -> Result<Graph> {
    let (session, leaves) = Session::begin(example, is_dynamic, origin)?;
    let tokens: Vec<_> = example.tokens[1..].to_vec();
    let mut owned = S::rebuild(&mut Parts::new(&tokens, leaves))?;
    let returned = function.invoke(S::lend(&mut owned));
    session.deferred()?;

    let (returned, states) = (returned?, S::lend(&mut owned));
    let mut results = Flat::default();
    returned.flatten(&mut results);
    states.flatten_states(&mut results);
    let graph = session.finish(&results)?;
    if cfg!(debug_assertions) {
        graph.verify()?;
    }
    Ok(graph)
}

impl Compiler {
    /// The target whose code runs here.
    fn local_target(&self) -> Result<Target> {
        if self.targets.is_empty() { Target::host() } else { Target::best_of(self.targets.iter().copied()) }
    }

    pub(super) fn build_to_run(&self, traced: &Graph) -> Result<Executable> {
        let graph = Arc::new(compiler::optimize(traced)?);
        let program = compiler::compile(&graph, self.local_target()?)?;
        executable(graph, Arc::new(program))
    }

    pub(super) fn build_to_save(&self, traced: &Graph) -> Result<Variant> {
        let graph = Arc::new(compiler::optimize(traced)?);
        let targets = if self.targets.is_empty() { vec![Target::host()?] } else { self.targets.clone() };
        let programs = targets.into_iter().map(|target| compiler::compile(&graph, target).map(Arc::new));
        let programs = programs.collect::<Result<Vec<_>>>()?;
        let executable = self.local_target().and_then(|target| {
            let program =
                programs.iter().find(|program| program.target == target).expect("each target has its program");
            executable(graph.clone(), program.clone())
        });
        Ok(Variant { graph, programs, executable })
    }
}

fn executable(graph: Arc<Graph>, program: Arc<Program>) -> Result<Executable> {
    let code = compiler::place(&program)?;
    // SAFETY: the program and its code have just come from the compiler.
    Ok(Executable { graph, native: unsafe { Native::link(program, code)? } })
}
