//! [`Check`]: what it means when a kernel reports a failure.

use super::sizes::SizeId;
use crate::base::{DType, Origin};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Check {
    pub fault: Fault,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fault {
    /// The value that the kernel reports is outside `0..size`.
    Index {
        size: SizeId,
    },
    ZeroDivisor,
    /// The kernel reports the bits of an element of this dtype, which an `Op::Check` with this message refuses. Only a GPU
    /// has such kernels, since the CPU does that op as a control step.
    Refused {
        dtype: DType,
        message: String,
    },
}
