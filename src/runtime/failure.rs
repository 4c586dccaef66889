//! From what a kernel reports to the error that eager mode would give.

use crate::base::{Array, Buffer, Error, error};
use crate::eager::{index_error, refusal};
use crate::program::{Check, Fault, Sizes};

/// The size of the axis whose indices `check` is of, if it is of indices.
pub(super) fn checked_size(check: &Check, sizes: Sizes<'_>) -> Option<i64> {
    if let Fault::Index { size } = check.fault { Some(sizes.get(size) as i64) } else { None }
}

/// `culprit` is the bits of the value that failed, and `size` the [`checked_size`] at the time.
#[cold]
pub(super) fn error_of(check: &Check, culprit: u64, size: Option<i64>) -> Error {
    let error = match &check.fault {
        Fault::Index { .. } => index_error(culprit as i64, size.unwrap_or(0)),
        Fault::ZeroDivisor => error!(DivisionByZero, "integer division by zero"),
        Fault::Refused { dtype, message } => {
            let bytes = Buffer::copy_of(&culprit.to_le_bytes()[..dtype.size_in_bytes()]);
            let element = bytes.and_then(|bytes| Array::from_bytes(*dtype, &[], bytes));
            element.and_then(|element| refusal(&element, 0, message)).unwrap_or_else(|error| error)
        }
    };
    error.at(&check.origin)
}
