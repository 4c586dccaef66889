//! The ways in which a memory access can be wrong.

use std::fmt;

use super::Access;
use crate::status::Error;

/// Why an access is refused.
#[derive(Clone, Copy, Debug)]
pub enum Violation {
    /// Near the given range of valid addresses, but not within it.
    OutOfBounds {
        start: u64,
        len: usize,
    },
    Unallocated,
    Freed,
    OtherDevice(usize),
    /// In pinned memory that is not mapped for devices.
    Unmapped,
    Misaligned,
    Unset,
    /// In the destination of a `cp.async` that has not been waited for.
    InFlight,
    /// A launch that starts early writes, or reads what those ahead of it write, before it has waited for them.
    Early,
    Race {
        earlier: Access,
        wrote: bool,
        same_block: bool,
    },
    /// One launch both writes the bytes and reads them with `ld.global.nc`.
    NonCoherent {
        earlier: Access,
    },
}

impl Violation {
    /// The error that the context is left with.
    pub fn error(self) -> Error {
        match self {
            Self::Misaligned => Error::MisalignedAddress,
            Self::Unset | Self::InFlight | Self::Early | Self::Race { .. } | Self::NonCoherent { .. } => {
                Error::LaunchFailed
            }
            _ => Error::IllegalAddress,
        }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::OutOfBounds { start, len } => write!(f, "is out of bounds of the {len} bytes at {start:#x}"),
            Self::Unallocated => write!(f, "is out of bounds of every allocation"),
            Self::Freed => write!(f, "is in freed memory"),
            Self::OtherDevice(device) => write!(f, "is in the memory of another device ({device})"),
            Self::Unmapped => write!(f, "is in pinned memory allocated without CU_MEMHOSTALLOC_DEVICEMAP"),
            Self::Misaligned => write!(f, "is misaligned"),
            Self::Unset => write!(f, "reads bytes that nothing wrote"),
            Self::InFlight => write!(f, "touches the destination of a cp.async that has not been waited for"),
            Self::Early => write!(f, "comes before griddepcontrol.wait, while the kernels ahead may still run"),
            Self::Race { earlier, wrote, same_block } => write!(
                f,
                "races with a {} at line {} by thread {} of {} block",
                if wrote { "write" } else { "read" },
                earlier.line(),
                earlier.thread(),
                if same_block { "the same" } else { "another" },
            ),
            Self::NonCoherent { earlier } => write!(
                f,
                "conflicts with line {}: the launch writes bytes that it reads with ld.global.nc",
                earlier.line()
            ),
        }
    }
}
