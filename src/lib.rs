//! `torch.compile` and `aot_compile` for Rust.
//!
//! [`compile`] traces a closure over [`Tensor`]s into a graph, fuses it, and runs it as native code.
//! [`aot_compile`](Compiled::aot_compile) does so ahead of time, for one file that [`load`] opens with no
//! compiling. The same closure also runs as it is, eagerly, which is the reference to test against.
//!
//! ```
//! use tracekiln::prelude::*;
//!
//! let weight = Tensor::randn([16, 8], DType::F32, 0);
//! let model = |x: &Tensor| x.linear(&weight, None).gelu().softmax(-1);
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("model.kiln");
//! let example = Tensor::fake((Dim::dynamic("batch", 1..=64), 8), DType::F32);
//! compile(model).aot_compile(&example)?.save(&path)?;
//!
//! // SAFETY: this program wrote the file. Loading runs the machine code in it.
//! let loaded = unsafe { tracekiln::load(&path) }?;
//! let x = Tensor::randn([3, 8], DType::F32, 1);
//! let y: Tensor = loaded.call(&x)?;
//! assert!(y.allclose(&model(&x), 1e-5, 1e-6)?);
//! # Ok::<(), Error>(())
//! ```

#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]
// What only the compiler, a GPU or an importer uses stays beside the types that it belongs to. The build with every
// feature finds what is really dead.
#![cfg_attr(not(all(feature = "compiler", feature = "cuda", feature = "import")), allow(dead_code, unused_imports))]
#![cfg_attr(not(feature = "compiler"), allow(rustdoc::broken_intra_doc_links))]

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("tracekiln needs a 64-bit little-endian system. It generates code for x86-64 and aarch64.");

// The stages, in order. Each imports only from those above it.
mod base;

mod graph;

mod eager;

mod tensor;

mod checkpoint;

mod ops;

mod autograd;

mod control;

pub mod nn;

pub mod optim;

mod program;

mod runtime;

mod call;

#[cfg(feature = "compiler")]
mod compiler;

mod artifact;

pub mod backend;

mod devices;

mod aot;

#[cfg(feature = "compiler")]
mod jit;

pub mod debug;

#[cfg(feature = "import")]
pub mod import;

#[cfg(feature = "cli")]
mod cli;

#[cfg(feature = "serve")]
mod serve;

pub use aot::{AotFunction, Artifact, Loader, load};
pub use artifact::{Manifest, Source};
pub use autograd::{Backward, Gradients};
pub use base::{DType, Device, Element, Error, ErrorKind, Quantization, Result};
pub use checkpoint::{load_safetensors, save_safetensors};
pub use control::{cond, map, scan, while_loop};
pub use eager::Builtin;
pub use graph::{Graph, Precision};
#[cfg(feature = "compiler")]
pub use jit::{Autotune, Compiled, Compiler, Stats, TuningProgress, Untraced, compile, untraced};
pub use ops::{Subscript, TensorType, options};
pub use program::cpu::Target;
pub use program::cuda::Gpu;
pub use tensor::tape::no_grad;
pub use tensor::trace::is_compiling;
pub use tensor::tree::Tree;
pub use tensor::{Dim, Global, Tensor};
pub use {half, ndarray};

/// The traits that say what a function accepts. They are sealed, and rarely need naming.
pub mod traits {
    #[cfg(feature = "compiler")]
    pub use crate::jit::{Function, Returned, Signature};
    pub use crate::ops::{Operand, PerAxis, Repeats, Subscripts};
    pub use crate::tensor::tree::{Argument, Arguments, Referent};
    pub use crate::tensor::{Axes, Axis, IntoShape};
}

/// What most programs need: `use tracekiln::prelude::*`.
pub mod prelude {
    pub use crate::options::{
        AttentionOptions, BinaryCrossEntropyOptions, ConvOptions, CrossEntropyOptions, Interpolation, LossReduction,
        PadMode, PoolOptions, Reduction, Resize, RoiAlignOptions, RoiMode, StftOptions,
    };
    pub use crate::{
        AotFunction, Builtin, DType, Device, Dim, Error, ErrorKind, Global, Result, Subscript, Tensor, Tree,
    };
    #[cfg(feature = "compiler")]
    pub use crate::{Compiled, Compiler, compile};
    pub use crate::{cond, map, no_grad, scan, while_loop};
}

#[doc(hidden)]
pub mod __private {
    #[cfg(feature = "cli")]
    pub use crate::cli::command_line;
    #[cfg(feature = "serve")]
    pub use crate::serve::serve;
    pub use crate::tensor::tree::{Flat, Parts};
}

/// Runs the snippets of the README and the docs as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/sizes.md")]
#[doc = include_str!("../docs/training.md")]
#[doc = include_str!("../docs/deploying.md")]
#[doc = include_str!("../docs/quantizing.md")]
#[doc = include_str!("../docs/gpu.md")]
#[doc = include_str!("../docs/debugging.md")]
#[doc = include_str!("../docs/from-pytorch.md")]
struct Manual;
