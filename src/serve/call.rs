//! A call and its answer, as plain arrays on the host.

use crate::base::Array;

/// The leaves of a function's arguments.
pub(super) struct Call {
    /// The variant whose arguments have their structure.
    pub variant: usize,
    pub tensors: Vec<Array>,
    pub dims: Vec<i64>,
}

/// Arrays with the names of their ports.
pub(super) type Named = Vec<(String, Array)>;
