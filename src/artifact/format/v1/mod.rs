//! The types of format version 1.
//!
//! bincode stores a field and a variant by its position alone, so no type in [`sizes`], [`graph`] or [`program`] may
//! ever change. [`convert`] has the conversions of those that the present version still uses.

mod convert;
pub(super) mod graph;
mod normalize;
pub(super) mod program;
pub(super) mod sizes;
mod stored;
mod weights;

pub(super) use graph::{Graph, StoredValue};
pub(super) use normalize::Normalizer;
pub(super) use program::Program;
pub(super) use stored::{Stored, as_numbers, same_fields, same_variants};
pub(super) use weights::find_packed_weights;
