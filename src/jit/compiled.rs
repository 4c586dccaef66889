//! [`Compiled`]: a closure and its variants.

use std::fmt;
use std::sync::{Mutex, OnceLock, PoisonError};

use super::{Compiler, Function, Signature, build};
use crate::artifact::AotFunction;
use crate::base::{Origin, Result};
use crate::graph::Graph;
use crate::runtime::{Executable, SizeValues};
use crate::tensor::trace;
use crate::tensor::tree::{Arguments, Flat};

/// A closure that is traced and compiled when it is called. [`compile`](super::compile) makes one.
///
/// To keep one in a struct or a `static`, name it by its signature:
/// `Compiled<'static, fn(&Tensor, &mut Cache) -> Tensor>`. It is `Send + Sync`.
pub struct Compiled<'f, S: Signature> {
    function: Box<dyn Function<S> + 'f>,
    compiler: Compiler,
    /// A list that only grows, so that calls read it with no lock.
    variants: OnceLock<Box<Link>>,
    /// Held while compiling, so that racing calls compile once.
    stats: Mutex<Stats>,
}

struct Link {
    executable: Executable,
    next: OnceLock<Box<Link>>,
}

/// What a [`Compiled`] function has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Graphs compiled for calls.
    pub compiles: usize,
    /// The kernels in those graphs. Each is one pass over memory.
    pub kernels: usize,
}

impl<'f, S: Signature> Compiled<'f, S> {
    pub(super) fn new(function: Box<dyn Function<S> + 'f>, compiler: Compiler) -> Self {
        Compiled { function, compiler, variants: OnceLock::new(), stats: Mutex::default() }
    }

    /// Calls the function with `&x`, or a tuple such as `(&x, &mut state)`. It compiles first if no variant's
    /// guards accept the arguments.
    #[track_caller]
    pub fn call(&self, mut arguments: S::Arguments<'_>) -> Result<S::Output> {
        if trace::is_active() {
            return self.function.invoke(arguments);
        }
        let origin = Origin::here("call");
        let run = |arguments: &mut S::Arguments<'_>| {
            let (mut call, mut sizes) = (Flat::default(), SizeValues::new());
            arguments.flatten_arguments(&mut call);
            let executable = match self.find(&call, &mut sizes) {
                Some(executable) => executable,
                None => self.add_variant(&call, &mut sizes, &origin)?,
            };
            // SAFETY: the call has just passed the variant's check.
            let leaves = unsafe { executable.run(&call, &sizes)? };
            drop(call);
            executable.deliver(leaves, arguments)
        };
        run(&mut arguments).map_err(|error| error.at(&origin))
    }

    /// Compiles for arguments like `example`, into a function that can be saved. The example's tensors may be
    /// [fake](crate::Tensor::fake), with dynamic sizes. A real tensor fixes its sizes.
    #[track_caller]
    pub fn aot_compile(&self, example: S::Arguments<'_>) -> Result<AotFunction> {
        let origin = Origin::here("aot_compile");
        let variant = self.trace_example(&example, &origin).and_then(|graph| self.compiler.build_to_save(&graph));
        variant.map(AotFunction::new).map_err(|error| error.at(&origin))
    }

    /// The graph that the closure records for arguments like `example`, before any pass.
    #[track_caller]
    pub fn trace(&self, example: S::Arguments<'_>) -> Result<Graph> {
        let origin = Origin::here("trace");
        self.trace_example(&example, &origin).map_err(|error| error.at(&origin))
    }

    /// What calls have compiled so far.
    pub fn stats(&self) -> Stats {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn trace_example(&self, example: &S::Arguments<'_>, origin: &Origin) -> Result<Graph> {
        let mut flat = Flat::default();
        example.flatten_arguments(&mut flat);
        build::trace(&*self.function, &flat, &|_, _| false, origin)
    }

    fn links(&self) -> impl Iterator<Item = &Link> {
        std::iter::successors(self.variants.get(), |link| link.next.get()).map(|link| &**link)
    }

    #[inline]
    fn find(&self, call: &Flat<'_>, sizes: &mut SizeValues) -> Option<&Executable> {
        self.links().map(|link| &link.executable).find(|executable| executable.check(call, sizes).is_ok())
    }

    #[cold]
    fn add_variant(&self, call: &Flat<'_>, sizes: &mut SizeValues, origin: &Origin) -> Result<&Executable> {
        let mut stats = self.stats.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(executable) = self.find(call, sizes) {
            return Ok(executable);
        }
        call.tensors.iter().try_for_each(|tensor| tensor.ty().map(drop))?;
        let executable = self.compiler.build_to_run(&build::trace(&*self.function, call, &|_, _| false, origin)?)?;
        executable.check(call, sizes).map_err(|mismatch| mismatch.explain(&executable.graph.signature, call, sizes))?;
        stats.compiles += 1;
        stats.kernels += executable.native.program.kernels().count();
        let end = self.links().last().map_or(&self.variants, |link| &link.next);
        Ok(&end.get_or_init(|| Box::new(Link { executable, next: OnceLock::new() })).executable)
    }
}

impl<S: Signature> fmt::Debug for Compiled<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiled").field("variants", &self.links().count()).finish_non_exhaustive()
    }
}
