//! Functions that were compiled ahead of time: calling them, saving them, and loading and linking them again.

mod collection;
#[cfg(any(feature = "cli", feature = "serve"))]
mod externals;
mod function;
mod link;
mod load;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) mod ports;
#[cfg(feature = "cli")]
mod retarget;
mod save;
mod stored_code;

pub use collection::Artifact;
pub use function::AotFunction;
pub use load::{Loader, load};
#[cfg(feature = "cli")]
pub(crate) use retarget::retarget;
