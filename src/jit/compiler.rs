//! [`Compiler`]: the settings of `compile`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Autotune, Compiled, Function, Signature};
use crate::artifact::format::manifest::NATIVE;
use crate::backend::dump::compile_observed;
use crate::backend::{Backend, DiskCache, Native};
use crate::base::{DefaultFloatMode, Quantization, Result};
use crate::call::{CompiledGraph, Executable};
use crate::compiler::{lower_precision, partition, quantize_weights};
use crate::graph::{Graph, Precision};
use crate::program::cpu::Target;
use crate::program::cuda::Gpu;
use crate::tensor::trace::Segment;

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
///
/// ```
/// use tracekiln::prelude::*;
///
/// let strict = Compiler::new().fullgraph(true).recompile_limit(2).fail_on_recompile_limit(true);
/// let f = strict.compile(|x: &Tensor| Ok(x * x.sum(..).item::<f32>()?));
/// assert_eq!(f.call(&Tensor::scalar(1f32)).unwrap_err().kind(), ErrorKind::GraphBreak);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Compiler {
    pub(crate) targets: Vec<Target>,
    pub(crate) gpus: Vec<Gpu>,
    cache_dir: Option<PathBuf>,
    cache_limit: u64,
    backend: Option<Arc<dyn Backend>>,
    pub(crate) precision: Precision,
    pub(crate) quantization: Option<Quantization>,
    pub(super) autotune: Option<Autotune>,
    pub(super) recompile_limit: usize,
    pub(super) fail_on_recompile_limit: bool,
    pub(super) fullgraph: bool,
}

/// Whether code is wanted for calls here and now, or for an artifact.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Run,
    Save,
}

impl Default for Compiler {
    fn default() -> Compiler {
        Compiler {
            targets: Vec::new(),
            gpus: Vec::new(),
            cache_dir: None,
            cache_limit: 256 << 20,
            backend: None,
            precision: Precision::Full,
            quantization: None,
            autotune: None,
            recompile_limit: 8,
            fail_on_recompile_limit: false,
            fullgraph: false,
        }
    }
}

impl Compiler {
    /// The default settings.
    pub fn new() -> Compiler {
        Compiler::default()
    }

    /// How many times a function may be traced for its calls: 8 by default. Past that, a call that no variant
    /// accepts runs eagerly, and the first such call logs a warning.
    pub fn recompile_limit(mut self, limit: usize) -> Compiler {
        self.recompile_limit = limit;
        self
    }

    /// Makes a call past the [limit](Compiler::recompile_limit) an error, instead of running it eagerly.
    pub fn fail_on_recompile_limit(mut self, fail: bool) -> Compiler {
        self.fail_on_recompile_limit = fail;
        self
    }

    /// Makes a graph break an error, as it always is in `aot_compile`.
    pub fn fullgraph(mut self, whole: bool) -> Compiler {
        self.fullgraph = whole;
        self
    }

    /// Runs graphs with `backend` instead of the native one, for which alone the targets and the cache are.
    pub fn backend(mut self, backend: impl Backend + 'static) -> Compiler {
        self.backend = Some(Arc::new(backend));
        self
    }

    /// Keeps compiled code in `folder` for later processes. It is made private to the user, and is bypassed with
    /// a warning if anyone else can write to it, or if anything else goes wrong.
    pub fn cache_dir(mut self, folder: impl AsRef<Path>) -> Compiler {
        self.cache_dir = Some(folder.as_ref().into());
        self
    }

    /// The bytes that the disk cache may take, 256 MiB by default. The entries used least recently go first.
    pub fn cache_limit(mut self, bytes: u64) -> Compiler {
        self.cache_limit = bytes;
        self
    }

    /// The instruction sets to build for. An artifact gets code for each, and calls use the best that the
    /// machine runs. The default is [`Target::host`].
    pub fn targets(mut self, targets: impl IntoIterator<Item = Target>) -> Compiler {
        self.targets = targets.into_iter().collect();
        self.targets.sort();
        self.targets.dedup();
        self
    }

    /// The kinds of GPU to build for, which needs the feature `cuda` but no GPU. An artifact gets code for each beside
    /// the CPU's, and calls use the best that their GPU runs. With none, as by default, an artifact has code for every kind
    /// if its example is on a GPU, and for none if not.
    pub fn gpus(mut self, gpus: impl IntoIterator<Item = Gpu>) -> Compiler {
        self.gpus = gpus.into_iter().collect();
        self.gpus.sort();
        self.gpus.dedup();
        self
    }

    /// What matrix products and convolutions of `f32` multiply: [`Precision::Full`] by default. With
    /// [`Precision::Bf16`], constant weights are also stored in half the room, and lookups in a tied embedding get
    /// those rounded values. A weight that any other op reads stays whole. [`Precision::Tf32`] lets a GPU use its
    /// tensor cores, and [`Precision::Int8`] lets a CPU multiply quantized weights as integers. Eager mode is always exact.
    pub fn matmul_precision(mut self, precision: Precision) -> Compiler {
        self.precision = precision;
        self
    }

    /// Stores the large constant weights of each graph in blocks, for a model whose tensors are out of reach, such as an
    /// imported one. It takes those that only products, convolutions and lookups read, and gives each its blocks along the
    /// axes that are summed. A table that is only looked up gets [`Quantization::Q8_0`], if its rows have over 256 elements.
    ///
    /// Each variant has its own copy, so prefer [`Tree::quantize_weights`](crate::Tree::quantize_weights) where you hold the weights.
    pub fn quantize_weights(mut self, quantization: Quantization) -> Compiler {
        self.quantization = Some(quantization);
        self
    }

    /// Makes [`aot_compile`](Compiled::aot_compile) time other tiles and other ways to share work, and store the
    /// fastest for each kernel. It tunes the code for the device that the example is on. The choices serve calls of about
    /// the same sizes, and on the CPU with the same number of threads. There none changes a result, and on a GPU one may change
    /// the order of a sum. Trials call custom ops, but change no argument and no global.
    pub fn autotune(mut self, settings: Autotune) -> Compiler {
        self.autotune = Some(settings);
        self
    }

    /// Like [`compile`], with these settings.
    pub fn compile<'f, S: Signature>(&self, function: impl Function<S> + 'f) -> Compiled<'f, S> {
        Compiled::new(Arc::new(function), self.clone())
    }

    pub(crate) fn backend_name(&self) -> &str {
        self.backend.as_ref().map_or(NATIVE, |backend| backend.name())
    }

    pub(super) fn build(&self, mut segment: Segment, purpose: Purpose) -> Result<Executable> {
        // Constants are folded, and weights rounded.
        let _mode = DefaultFloatMode::set();
        if purpose == Purpose::Save {
            segment.graph.fetch_constants()?;
        }
        if let Some(quantization) = self.quantization {
            quantize_weights(&mut segment.graph, quantization)?;
        }
        lower_precision(&mut segment.graph, self.precision);
        let (forward, backward) = match segment.joint {
            Some(joint) => partition(segment.graph, joint).map(|(forward, backward)| (forward, Some(backward)))?,
            None => (segment.graph, None),
        };
        let backward = backward.map(|graph| self.build_graph(&graph, purpose)).transpose()?;
        Executable::new(self.build_graph(&forward, purpose)?, segment.globals)
            .with_gradients(backward, segment.captured)
    }

    fn native(&self) -> Native {
        let cache = self.cache_dir.clone().map(|folder| DiskCache { folder, limit: self.cache_limit });
        Native { targets: self.targets.clone(), gpus: self.gpus.clone(), cache }
    }

    /// The back end that calls use, with no disk cache for a tool's many graphs to flood.
    pub(crate) fn backend_for_tools(&self) -> Arc<dyn Backend> {
        self.backend.clone().unwrap_or_else(|| Arc::new(ForCalls(Native { cache: None, ..self.native() })))
    }

    fn build_graph(&self, graph: &Graph, purpose: Purpose) -> Result<CompiledGraph> {
        if cfg!(debug_assertions) {
            graph.verify()?;
        }
        match (&self.backend, purpose) {
            (Some(backend), _) => compile_observed(&**backend, graph),
            (None, Purpose::Run) => compile_observed(&ForCalls(self.native()), graph),
            (None, Purpose::Save) => compile_observed(&self.native(), graph),
        }
    }
}

/// The native back end, making only the code that runs here.
struct ForCalls(Native);

impl Backend for ForCalls {
    fn name(&self) -> &str {
        NATIVE
    }

    fn compile(&self, graph: &Graph) -> Result<CompiledGraph> {
        self.0.for_this_machine(graph)?.compile(graph)
    }
}

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiler")
            .field("backend", &self.backend_name())
            .field("targets", &self.targets)
            .finish_non_exhaustive()
    }
}
