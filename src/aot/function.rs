//! [`AotFunction`]: a function that was compiled ahead of time, in this process or another.

use std::fmt;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use super::Artifact;
use crate::base::{Device, Error, ErrorKind, Origin, Result, error};
use crate::call::{Accepted, Executable, inline};
use crate::graph::{Graph, Token};
use crate::program::cpu::Target;
use crate::tensor::attempt;
use crate::tensor::trace::{is_compiling, read_global, write_global};
use crate::tensor::tree::{Arguments, Flat, Snapshot, Tree};

/// A compiled function with no closure behind it: from [`aot_compile`](crate::Compiled::aot_compile) or
/// [`load`](super::load). A call takes the first variant whose guards accept it, and is refused if there is none.
///
/// It is `Send + Sync` and cheap to clone.
#[derive(Clone)]
pub struct AotFunction {
    /// At least one.
    pub(super) variants: Arc<[Arc<Variant>]>,
    checks_guards: bool,
}

pub(super) struct Variant {
    pub executable: Executable,
    pub backend: String,
    /// For an imported model, its inputs in the order of its file.
    pub model_inputs: Option<Vec<String>>,
}

impl AotFunction {
    pub(crate) fn new(executable: Executable, backend: &str) -> AotFunction {
        AotFunction {
            variants: Arc::new([Arc::new(Variant { executable, backend: backend.into(), model_inputs: None })]),
            checks_guards: true,
        }
    }

    /// Marks a function that has just been made as an imported model.
    pub(crate) fn with_model_inputs(mut self, names: Option<Vec<String>>) -> AotFunction {
        for variant in Arc::get_mut(&mut self.variants).expect("a new function has one holder") {
            Arc::get_mut(variant).expect("a new variant has one holder").model_inputs.clone_from(&names);
        }
        self
    }

    /// The inputs in the order of the model's file, if `executable` is a variant that was imported.
    #[cfg(any(feature = "cli", feature = "serve"))]
    pub(crate) fn model_inputs(&self, executable: &Executable) -> Option<&[String]> {
        self.variants.iter().find(|variant| std::ptr::eq(&variant.executable, executable))?.model_inputs.as_deref()
    }

    /// A function with this one's variants, then `other`'s for the calls that those refuse.
    #[must_use]
    pub fn or(self, other: AotFunction) -> AotFunction {
        AotFunction { variants: self.variants.iter().chain(&*other.variants).cloned().collect(), checks_guards: true }
    }

    /// Calls the function with `&x`, or a tuple such as `(&x, &mut state)`. `R` is what the closure returned.
    /// Inside a trace, its graph is inlined.
    ///
    /// # Errors
    /// A mistake that an argument carries or an op makes, such as an `Index` out of range. `Guard` if no variant
    /// accepts the arguments, and `Argument` if `R` is not what the function returns.
    ///
    /// A call that is refused changes nothing. After a failure in mid-run, each tensor of a `&mut` argument is
    /// as it was or carries the error.
    #[track_caller]
    pub fn call<A: Arguments, R: Tree>(&self, mut arguments: A) -> Result<R> {
        if is_compiling() {
            return attempt("call", || self.call_in_trace(&mut arguments));
        }
        let origin = Origin::here("call");
        self.run(&mut arguments).map_err(|error| error.at(&origin))
    }

    /// A function that skips its guards, which saves some nanoseconds for each argument.
    ///
    /// # Safety
    /// Every call of it, with the globals as they then are, must be one that the first variant would accept.
    /// Any other reads and writes out of bounds.
    pub unsafe fn disable_guard_check(self) -> AotFunction {
        AotFunction { checks_guards: false, ..self }
    }

    /// Writes an artifact with this as its one function, `main`. See [`Artifact::save`].
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        Artifact::from(self.clone()).save(path)
    }

    /// Like [`save`](AotFunction::save), to a writer such as `&mut Vec<u8>`.
    #[track_caller]
    pub fn write(&self, writer: impl Write) -> Result<()> {
        Artifact::from(self.clone()).write(writer)
    }

    /// The first variant's graph, as its back end left it.
    pub fn graph(&self) -> &Graph {
        self.variants[0].executable.compiled.graph()
    }

    /// The instruction set of the code that the first variant runs here, if it runs native code.
    pub fn target(&self) -> Option<Target> {
        Some(self.variants[0].executable.compiled.running_program().ok()??.code.target)
    }

    /// Does now what the first calls on `device` would: it uploads the weights, and has the driver compile every
    /// kernel. On the CPU there is nothing to do.
    ///
    /// # Errors
    /// `Device` if the GPU cannot be used, `Limit` if it has no room, and `Target` if the function has no code for it
    /// and none can be made.
    #[track_caller]
    pub fn warm(&self, device: Device) -> Result<()> {
        let Device::Cuda(number) = device else { return Ok(()) };
        attempt("warm", || {
            let halves =
                self.executables().flat_map(|executable| [executable].into_iter().chain(executable.backward()));
            for compiled in halves.map(|half| &half.compiled).filter(|compiled| compiled.is_native()) {
                compiled.gpu_code().warm(compiled.graph(), number)?;
            }
            device.synchronize()
        })
    }

    /// Each variant, in the order in which calls try them.
    pub(crate) fn executables(&self) -> impl Iterator<Item = &Executable> {
        self.variants.iter().map(|variant| &variant.executable)
    }

    /// The variant that takes `call`.
    pub(crate) fn executable_for(&self, call: &Snapshot) -> Result<&Executable> {
        let call = call.flat();
        let found = self.executables().find(|executable| executable.accepts(&call, &mut Accepted::default()));
        found.ok_or_else(|| refusal(self.executables().filter_map(|executable| executable.refusal(&call))))
    }

    #[inline]
    fn run<R: Tree>(&self, arguments: &mut impl Arguments) -> Result<R> {
        let (mut call, mut accepted) = (Flat::default(), Accepted::default());
        call.take_arguments(arguments, self.executables().map(argument_tokens));
        let mut executables = self.executables();
        let found = match self.checks_guards {
            true => executables.find(|executable| executable.accepts(&call, &mut accepted)),
            false => executables.next().inspect(|executable| executable.assume(&call, &mut accepted)),
        };
        let executable =
            found.ok_or_else(|| refusal(self.executables().filter_map(|executable| executable.refusal(&call))))?;
        // SAFETY: the variant has just accepted the call, or the user has promised that it would.
        let begun = unsafe { executable.begin(&call, &accepted)? };
        drop(call);
        // SAFETY: the same variant began it.
        unsafe { executable.finish(begun, &accepted, arguments) }
    }

    fn call_in_trace<R: Tree>(&self, arguments: &mut impl Arguments) -> Result<R> {
        let mut refusals = Vec::new();
        let mut candidates = Vec::new();
        for executable in self.executables() {
            let mut flat = Flat::default();
            flat.take_arguments(arguments, std::iter::once(argument_tokens(executable)));
            let mut call = Snapshot::from(&flat);
            for cell in &executable.globals.reads {
                call.append(read_global(cell)?.named(cell.label.clone()));
            }
            candidates.push((executable, call));
        }
        // In a loop, state requires gradients in case they are wanted. So a variant without them may serve, but last.
        let (fitting, others): (Vec<_>, Vec<_>) =
            candidates.into_iter().partition(|(executable, call)| executable.tracks_as(&call.leaves.tensors));
        for (executable, call) in fitting.into_iter().chain(others) {
            match inline(executable.compiled.graph(), &call, refusals.len() + 1 == self.variants.len()) {
                Ok((mut results, symbols)) => {
                    executable.link_results(
                        &call.leaves.tensors.iter().collect::<Vec<_>>(),
                        symbols,
                        &mut results.leaves,
                    )?;
                    let mut parts = results.parts();
                    let returned = parts.deliver(arguments)?;
                    executable.globals.writes.iter().try_for_each(|cell| write_global(cell, parts.snapshot()))?;
                    return Ok(returned);
                }
                Err(error) if error.kind() == ErrorKind::Guard => refusals.push(error),
                Err(error) => return Err(error),
            }
        }
        Err(refusal(refusals.into_iter()))
    }
}

fn argument_tokens(executable: &Executable) -> &[Token<'static>] {
    &executable.signature().arguments.tokens
}

/// One error from each variant's reason to refuse a call. A mistake that an argument carries comes first.
#[cold]
fn refusal(reasons: impl Iterator<Item = Error>) -> Error {
    let mut reasons: Vec<Error> = reasons.collect();
    match reasons.iter().position(|reason| reason.kind() != ErrorKind::Guard) {
        Some(mistake) => reasons.swap_remove(mistake),
        None if reasons.is_empty() => error!(Guard, "a global changed while the call was being checked"),
        None if reasons.len() == 1 => reasons.swap_remove(0),
        None => error!(
            Guard,
            "no variant accepts the call: {}",
            reasons.iter().map(Error::to_string).collect::<Vec<_>>().join("; ")
        ),
    }
}

impl fmt::Debug for AotFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |variant: &Arc<Variant>| variant.executable.signature().show();
        write!(f, "AotFunction{}", self.variants.iter().map(show).collect::<Vec<_>>().join(" or "))
    }
}
