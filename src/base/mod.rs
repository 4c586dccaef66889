//! What every stage stands on: errors, logs, element types, memory and integer expressions.

mod array;
mod buffer;
mod device;
mod dtype;
mod error;
mod expr;
mod file;
mod file_kind;
mod float_mode;
mod interner;
mod joiner;
pub(crate) mod observe;
mod panels;
mod quantized;
mod scalar;
mod site;
pub(crate) mod special;
mod strided;

pub(crate) use array::{
    Array, MAX_ELEMENTS, MAX_RANK, Run, Sizes, any_nan, element_count, inverse_order, is_order, reserve,
};
pub(crate) use buffer::{Buffer, LINE};
pub use device::Device;
pub(crate) use device::DeviceMemory;
pub(crate) use dtype::{Category, with_element};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{bail, ensure, error, panic_message};
pub(crate) use expr::{Atom, Condition, Expr, List, Symbol, Term, checked_product};
pub(crate) use file::write_atomically;
pub(crate) use file_kind::{TELLING_BYTES, describe_start, known_kind};
pub(crate) use float_mode::DefaultFloatMode;
pub(crate) use interner::{Interner, intern};
pub(crate) use joiner::Joiner;
pub(crate) use panels::{PANEL, Panels};
pub use quantized::Quantization;
pub(crate) use quantized::{BlockWriter, Blocked, Factor, Layout, Plane, RUN, Reader, STEPS};
pub(crate) use scalar::Scalar;
pub(crate) use site::{Origin, Site};
pub(crate) use special::LibraryFn;

/// Defines a `u32` index into one table, so that indices of different tables cannot be mixed up.
macro_rules! id_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(pub u32);

        impl $name {
            pub fn new(index: usize) -> Self {
                Self(u32::try_from(index).expect("tables are limited to far fewer than 2^32 entries"))
            }

            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}
pub(crate) use id_type;

/// No other crate can name this, and so none can implement a trait that mentions it.
pub struct Seal;
