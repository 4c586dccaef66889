//! Fusion. A view is a map of indices, and a value that is not stored is computed again at the index where it is used.
//! So fusing is deciding which values are stored.

#[cfg(feature = "cuda")]
mod expand;
pub(super) mod index;
mod limits;
mod spelled;
mod storage;
mod sweep;
mod weight;
mod widened;

#[cfg(feature = "cuda")]
pub(super) use expand::sum_of_products;
pub(super) use limits::{Limit, Masking};
pub(super) use spelled::Spelled;
pub(super) use storage::{Device, MOST_INLINED, Storage, behind_reshapes, is_control, literal_behind_views};
pub(super) use sweep::{Action, Footprint, Read, Sweep, label};
pub(super) use weight::{Weight, push_views};
pub(super) use widened::Widened;
