//! Ways to see what compiled code does, and to corner a fault in it. None costs anything until it is used.
//!
//! | | |
//! |---|---|
//! | [`explain`](crate::Compiled::explain) | a function's graphs, breaks, guards, recompiles and kernels |
//! | [`verify`](crate::Compiled::verify) | whether it agrees with eager mode, and if not, the first op that diverges |
//! | [`minify`](crate::Compiled::minify) | the smallest graph that still fails, as a Rust test |
//! | [`check_nan`] | the first kernel and line to make a NaN |
//! | [`profile`] | each kernel's time |

#[cfg(feature = "compiler")]
pub(crate) mod explain;
#[cfg(feature = "compiler")]
pub(crate) mod fault;
mod profile;

#[cfg(feature = "compiler")]
pub use explain::Explanation;
#[cfg(feature = "compiler")]
pub use fault::{Reproduction, Verified};
#[cfg(feature = "cli")]
pub(crate) use profile::PROFILE;
pub use profile::{KernelProfile, Profile, profile};

/// Runs `work`, in which a call of a compiled or loaded function on this thread fails at the first kernel that stores
/// a NaN. The error names that kernel, and the line whose op made the NaN. A call that fails so changes no state.
///
/// ```
/// use tracekiln::prelude::*;
///
/// let f = compile(|x: &Tensor| (x - 3.0).sqrt().sum(..));
/// let error = tracekiln::debug::check_nan(|| f.call(&Tensor::arange(0, 8, DType::F32))).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NotANumber);
/// assert!(error.to_string().starts_with("sqrt: kernel 0"));
/// ```
pub fn check_nan<T>(work: impl FnOnce() -> T) -> T {
    crate::call::Settings::with_nan_check(true, work)
}
