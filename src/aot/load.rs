//! From a file to functions.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::link::{Linker, Problem, Supplied};
use super::stored_code::{self, Unusable};
use super::{AotFunction, Artifact};
use crate::artifact::format::manifest::{Index, VariantEntry};
use crate::artifact::{Contents, Source};
use crate::backend::{self, Backend, CompiledGraph};
use crate::base::observe::{log, stage};
use crate::base::{Buffer, Device, Result};
use crate::call::Executable;
use crate::graph::Graph;
use crate::tensor::tree::{Snapshot, Tree};
use crate::tensor::{Bindings, Cell, Global, Linkage, Tensor, attempt};

/// Loads an artifact that has one function and needs nothing supplied: [`Loader::load`] with the defaults.
///
/// # Safety
/// As for [`Loader::load`].
///
/// ```
/// use tracekiln::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.kiln");
/// compile(|x: &Tensor| x + 1).aot_compile(&Tensor::scalar(0i64))?.save(&path)?;
/// // SAFETY: this program wrote the file.
/// let f = unsafe { tracekiln::load(&path) }?;
/// assert_eq!(f.call::<_, Tensor>(&Tensor::scalar(1i64))?.item::<i64>()?, 2);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub unsafe fn load<'a>(source: impl Into<Source<'a>>) -> Result<AotFunction> {
    // SAFETY: the artifact is from a trusted program, and its file does not change while the result lives.
    unsafe { Loader::new().load(source) }
}

/// Loads artifacts, and supplies what they name but do not hold. Custom ops are found among those
/// [registered](crate::Builtin::register). One error lists everything that is missing or does not fit.
///
/// ```
/// use tracekiln::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.kiln");
/// let (scale, x) = (Tensor::scalar(0f32).external("scale"), Tensor::scalar(2f32));
/// compile(|x: &Tensor| x * &scale).aot_compile(&x)?.save(&path)?;
///
/// let loader = tracekiln::Loader::new().external("scale", Tensor::scalar(3f32));
/// // SAFETY: this program wrote the file.
/// assert_eq!(unsafe { loader.load(&path) }?.call::<_, Tensor>(&x)?.item::<f32>()?, 6.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Loader {
    supplied: BTreeMap<(Linkage, String), Supplied>,
    backends: Vec<Arc<dyn Backend>>,
    may_interpret: bool,
}

/// Whether the file's machine code may run.
#[derive(Clone, Copy, PartialEq)]
enum Trust {
    Code,
    Nothing,
}

/// A variant, or its backward half, that has been read and bound.
struct Half<'m> {
    entry: &'m VariantEntry,
    graph: Arc<Graph>,
    globals: Bindings,
}

impl Loader {
    /// A loader that supplies nothing.
    pub fn new() -> Loader {
        Loader::default()
    }

    /// Supplies the tensor that was marked [`external`](Tensor::external) with this name.
    pub fn external(mut self, name: impl Into<String>, tensor: Tensor) -> Loader {
        let name = name.into();
        let cell = Cell::new(name.clone(), Linkage::External, Snapshot::as_passed(&tensor));
        self.supplied.insert((Linkage::External, name), Supplied::of::<Tensor>(cell));
        self
    }

    /// Makes loaded functions use this live global in place of the saved one of the same name.
    pub fn global<T: Tree>(mut self, global: &Global<T>) -> Loader {
        self.supplied.insert((Linkage::Global, global.name().into()), Supplied::of::<T>(global.cell.clone()));
        self
    }

    /// Supplies the back end, other than the library's own, with which functions were compiled.
    pub fn backend(mut self, backend: impl Backend + 'static) -> Loader {
        self.backends.push(Arc::new(backend));
        self
    }

    /// In a build without the compiler, lets a function that has no code for this machine run in eager mode,
    /// slowly, instead of being refused. With the compiler it is recompiled.
    pub fn interpret(mut self, allowed: bool) -> Loader {
        self.may_interpret = allowed;
        self
    }

    /// Loads an artifact that has one function. It takes the best code that this machine runs, compiles nothing
    /// unless there is none, and maps a file's weights with no copy.
    ///
    /// # Errors
    /// `Io` or `Format` for a file that cannot be read or is not whole, `Link` for what was not supplied, and `Target`
    /// if it has no code for this machine and none can be made.
    ///
    /// # Safety
    /// Calls run the machine code in the artifact, so it must have been saved by a program that you trust.
    /// Checksums catch damage, not forgery. While the function or its results live, the file may be replaced or
    /// deleted, but not written to or cut.
    #[track_caller]
    pub unsafe fn load<'a>(&self, source: impl Into<Source<'a>>) -> Result<AotFunction> {
        // SAFETY: the artifact is from a trusted program, and its file does not change while the result lives.
        attempt("load", || unsafe { self.load_all(source) }?.into_only())
    }

    /// [`load`](Loader::load) from [`Source::bytes`].
    ///
    /// # Safety
    /// As for [`Loader::load`].
    #[track_caller]
    pub unsafe fn load_bytes(&self, bytes: &[u8]) -> Result<AotFunction> {
        // SAFETY: the artifact is from a trusted program, and its file does not change while the result lives.
        unsafe { self.load(Source::bytes(bytes)) }
    }

    /// Like [`load`](Loader::load), for an artifact with any number of functions.
    ///
    /// # Safety
    /// As for [`Loader::load`].
    #[track_caller]
    pub unsafe fn load_all<'a>(&self, source: impl Into<Source<'a>>) -> Result<Artifact> {
        let source = source.into();
        attempt("load", || {
            // SAFETY: the caller promises that the file will not change.
            let (name, file) = (source.to_string(), unsafe { source.map() }?);
            // SAFETY: the caller trusts the file.
            unsafe { self.load_buffer(&file) }.map_err(|error| error.about(name))
        })
    }

    /// # Safety
    /// The bytes must have been saved by a trusted program.
    pub(crate) unsafe fn load_buffer(&self, file: &Buffer) -> Result<Artifact> {
        // SAFETY: a trusted program saves only what the compiler made.
        unsafe { self.decode(file, Trust::Code) }
    }

    /// Verifies the graph of an artifact that has one function, and compiles it for this machine. It runs none
    /// of the artifact's code, and so is safe on any bytes.
    #[cfg(feature = "compiler")]
    #[track_caller]
    pub fn recompile<'a>(&self, source: impl Into<Source<'a>>) -> Result<AotFunction> {
        attempt("recompile", || self.recompile_all(source)?.into_only())
    }

    /// Like [`recompile`](Loader::recompile), for an artifact with any number of functions.
    #[cfg(feature = "compiler")]
    #[track_caller]
    pub fn recompile_all<'a>(&self, source: impl Into<Source<'a>>) -> Result<Artifact> {
        let source = source.into();
        attempt("recompile", || {
            let (name, file) = (source.to_string(), source.read()?);
            // SAFETY: nothing is trusted.
            unsafe { self.decode(&file, Trust::Nothing) }.map_err(|error| error.about(name))
        })
    }

    /// # Safety
    /// With `Trust::Code`, the programs in `file` must be the compiler's, for the graphs beside them.
    unsafe fn decode(&self, file: &Buffer, trust: Trust) -> Result<Artifact> {
        let _stage = stage!("load");
        let (manifest, mut contents) = Contents::open(file)?;
        let mut linker = Linker::new(&self.supplied);
        for entry in &manifest.hidden_inputs {
            linker.add(entry, contents.global(entry)?)?;
        }
        // Every graph is read and bound before any is compiled, so that one error lists all that is missing.
        let mut variants = Vec::new();
        for function in &manifest.functions {
            for entry in &function.variants {
                let mut read = |entry| self.read_half(entry, &mut contents, &mut linker);
                let (forward, backward) = (read(entry)?, entry.backward.as_deref().map(read).transpose()?);
                variants.push((&function.name, forward, backward));
            }
        }
        linker.check_supplied(variants.iter().map(|(_, forward, _)| &*forward.graph));
        linker.finish()?;

        let mut artifact = Artifact { files: contents.files(&manifest)?, ..Artifact::new() };
        for (name, forward, backward) in variants {
            // SAFETY: with `Trust::Code`, the file's programs are the compiler's.
            let mut prepare = |half: &Half<'_>| unsafe { self.prepare(half, &manifest, &mut contents, trust) };
            let (compiled, backward) = (prepare(&forward)?, backward.as_ref().map(prepare).transpose()?);
            let executable = Executable::new(compiled, forward.globals).with_gradients(backward, Vec::new())?;
            let function = AotFunction::new(executable, &forward.entry.backend);
            artifact = artifact.with(name, function.with_model_inputs(forward.entry.model_inputs.clone()));
        }
        Ok(artifact)
    }

    fn read_half<'m>(
        &self,
        entry: &'m VariantEntry,
        contents: &mut Contents<'_>,
        linker: &mut Linker<'_>,
    ) -> Result<Half<'m>> {
        let graph = Arc::new(contents.graph(entry)?);
        if !entry.is_native() && self.backend_named(&entry.backend).is_none() {
            linker.report(Problem::MissingBackend { name: entry.backend.clone() });
        }
        Ok(Half { entry, globals: linker.bind(&graph, &entry.reads, &entry.writes)?, graph })
    }

    fn backend_named(&self, name: &str) -> Option<&dyn Backend> {
        let own: [&dyn Backend; 2] = [&backend::Eager, &backend::AotEager];
        self.backends.iter().map(|backend| &**backend).chain(own).find(|backend| backend.name() == name)
    }

    /// Makes a graph ready to run: by its back end, by its stored code, or by compiling it again.
    ///
    /// # Safety
    /// With `Trust::Code`, the half's programs must be what the compiler made of its graph.
    unsafe fn prepare(
        &self,
        Half { entry, graph, .. }: &Half<'_>,
        manifest: &Index,
        contents: &mut Contents<'_>,
        trust: Trust,
    ) -> Result<CompiledGraph> {
        if !entry.is_native() {
            let backend = self.backend_named(&entry.backend).expect("linking has found each back end");
            return backend::compile_checked(backend, graph);
        }
        if trust == Trust::Nothing {
            return self.without_stored_code(graph, Unusable::Untrusted);
        }
        // SAFETY: the programs are trusted to be the compiler's for this graph.
        let (linked, gpu) = unsafe {
            (stored_code::link(manifest, entry, graph, contents)?, stored_code::gpu_code(manifest, entry, contents)?)
        };
        let compiled = match linked {
            Ok(compiled) => compiled,
            Err(why) if graph.signature.home == Device::Cpu => self.without_stored_code(graph, why)?,
            Err(_) => CompiledGraph::for_gpu_alone(graph.clone(), false),
        };
        // Compiling again may change the graph, and the stored code is then not its own.
        let keeps_graph = compiled.graph().body == graph.body;
        Ok(if keeps_graph { compiled.with_gpu_code(gpu) } else { compiled })
    }

    #[cfg(feature = "compiler")]
    fn without_stored_code(&self, graph: &Graph, why: Unusable) -> Result<CompiledGraph> {
        log!(Load, INFO, "compiling from the graph, since {why}");
        match backend::dump::compile_observed(&backend::native(), graph) {
            Err(error) if error.kind() == crate::base::ErrorKind::Target && self.may_interpret => {
                backend::Eager.compile(graph)
            }
            compiled => compiled,
        }
    }

    #[cfg(not(feature = "compiler"))]
    fn without_stored_code(&self, graph: &Graph, why: Unusable) -> Result<CompiledGraph> {
        crate::base::ensure!(
            self.may_interpret,
            Target,
            "{why}; save it with such a target, enable the `compiler` feature, or allow `Loader::interpret`"
        );
        backend::Eager.compile(graph)
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("supplied", &self.supplied.keys()).finish_non_exhaustive()
    }
}
