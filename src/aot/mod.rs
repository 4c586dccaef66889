//! Functions that were compiled ahead of time: calling them, saving them, and loading and linking them again.

mod collection;
mod function;
mod link;
mod load;
#[cfg(feature = "cli")]
mod retarget;
mod save;
mod stored_code;

pub use collection::Artifact;
pub use function::AotFunction;
#[cfg(feature = "cli")]
pub(crate) use link::Problems;
pub use load::{Loader, load};
#[cfg(feature = "cli")]
pub(crate) use retarget::retarget;
