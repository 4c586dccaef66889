//! Back ends: the ways to run a traced graph.
//!
//! [`Native`] is the default. [`Eager`] and [`AotEager`] replay the graph op by op, which tells a fault of the
//! tracer from one of the passes, and both from one of code generation. A back end of one's own implements
//! [`Backend`], and reads the graph through [`Graph::nodes`].
//!
//! ```
//! use tracekiln::backend::{Backend, CompiledGraph};
//! use tracekiln::prelude::*;
//!
//! /// Lists a graph's ops, then replays it.
//! struct Listing;
//!
//! impl Backend for Listing {
//!     fn name(&self) -> &str {
//!         "listing"
//!     }
//!
//!     fn compile(&self, graph: &tracekiln::Graph) -> Result<CompiledGraph> {
//!         graph.nodes().for_each(|node| println!("{}", node.op()));
//!         Ok(CompiledGraph::new(graph.clone(), |graph, inputs| graph.run(inputs)))
//!     }
//! }
//!
//! let f = Compiler::new().backend(Listing).compile(|x: &Tensor| x + 1);
//! assert_eq!(f.call(&Tensor::scalar(1i64))?.item::<i64>()?, 2);
//! # Ok::<(), Error>(())
//! ```

#[cfg(feature = "compiler")]
mod cache;
#[cfg(feature = "compiler")]
pub(crate) mod dump;
mod inspect;
#[cfg(feature = "compiler")]
mod native;

#[cfg(feature = "compiler")]
pub(crate) use cache::DiskCache;
pub use inspect::Node;
#[cfg(feature = "compiler")]
pub use native::{Native, native};

use crate::base::{Result, ensure};
use crate::call::GpuCompiler;
pub use crate::call::{CompiledGraph, Inputs};
use crate::graph::Graph;

/// What compiles a graph for a GPU that has no code of it, if this build can.
#[cfg(all(feature = "compiler", feature = "cuda"))]
pub(crate) const GPU_COMPILER: Option<GpuCompiler> = Some(native::compile_for_gpu);
#[cfg(not(all(feature = "compiler", feature = "cuda")))]
pub(crate) const GPU_COMPILER: Option<GpuCompiler> = None;

/// Something that makes a graph ready to run. Tracing, guards, variants and state are the same for all.
pub trait Backend: Send + Sync {
    /// An artifact stores the graph under this name, and a [`Loader`](crate::Loader) that is given a back end
    /// of the same name has it compile the graph again.
    fn name(&self) -> &str;

    /// Called once for each graph that is traced or loaded.
    fn compile(&self, graph: &Graph) -> Result<CompiledGraph>;
}

/// Has `backend` compile `graph`. Calls are guarded by the signature of what it returns, so that must be the graph's
/// own.
pub(crate) fn compile_checked(backend: &dyn Backend, graph: &Graph) -> Result<CompiledGraph> {
    let compiled = backend.compile(graph)?;
    let is_faithful = compiled.graph().signature == graph.signature;
    ensure!(is_faithful, Compile, "the back end {:?} compiled another graph than it was given", backend.name());
    Ok(compiled)
}

/// Replays the graph as it was traced.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Eager;

/// Replays the graph after the compiler's passes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AotEager;

/// The [`Eager`] back end.
pub fn eager() -> Eager {
    Eager
}

/// The [`AotEager`] back end.
pub fn aot_eager() -> AotEager {
    AotEager
}

impl Backend for Eager {
    fn name(&self) -> &str {
        "eager"
    }

    fn compile(&self, graph: &Graph) -> Result<CompiledGraph> {
        Ok(CompiledGraph::new(graph.clone(), Graph::run))
    }
}

impl Backend for AotEager {
    fn name(&self) -> &str {
        "aot_eager"
    }

    fn compile(&self, graph: &Graph) -> Result<CompiledGraph> {
        // Without the compiler a graph can only have been loaded, and then it has had its passes.
        #[cfg(feature = "compiler")]
        let graph = &graph.optimized()?;
        Eager.compile(graph)
    }
}
