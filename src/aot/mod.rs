//! Functions that were compiled ahead of time: calling them, saving them, and loading and linking them again.

mod collection;
mod function;
mod link;
mod load;
#[cfg(feature = "cli")]
mod retarget;
mod save;

pub use collection::Artifact;
pub use function::AotFunction;
pub use load::{Loader, load};
#[cfg(feature = "cli")]
pub(crate) use retarget::retarget;
