//! What stops a launch, and how it is reported.

use std::fmt;

use super::{Dim3, Launch, coordinates};
use crate::memory::Violation;
use crate::ptx::{Mask, Space};
use crate::status::Error;

/// A problem, and where it arose.
pub struct Fault {
    pub line: u32,
    /// The thread's index within its block.
    pub thread: usize,
    pub problem: Problem,
}

/// What a thread did wrong.
pub enum Problem {
    Access {
        space: Space,
        address: u64,
        len: usize,
        violation: Violation,
    },
    /// The source size of a `cp.async` exceeds the size of the copy.
    SourceSize(usize),
    /// The thread does not come to the barrier, but waits at this line.
    WaitsElsewhere(u32),
    /// The thread went around the barrier, stored at this line and exited.
    SkipsBarrier(u32),
    /// These lanes should take part in a warp-wide instruction and do not.
    MissingLanes(Mask),
    /// The thread's own lane is not in this member mask.
    NotAMember(Mask),
    /// Nothing is left to end the phase of an `mbarrier` that the thread waits for.
    Deadlock,
    /// The address is not that of an `mbarrier`, or that has had more arrivals than it expects.
    BadBarrier(u64),
    /// A matrix descriptor or a tensor map that the stand-in cannot read.
    BadDescriptor,
}

impl Fault {
    /// Prints the fault and returns the error that it leaves the context with.
    pub fn report(&self, launch: &Launch, block: Dim3) -> Error {
        let error = match self.problem {
            Problem::Access { violation, .. } => violation.error(),
            _ => Error::IllegalInstruction,
        };
        error.report(format_args!(
            "kernel {}, line {} `{}`, block {block:?}, thread {:?}: {}",
            launch.kernel().name,
            self.line,
            launch.image.module.line(self.line),
            coordinates(self.thread as u64, launch.block),
            self.problem,
        ))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Access { space, address, len, violation } => {
                let space = match space {
                    Space::Param => "parameter",
                    Space::Const => "constant",
                    Space::Global => "global",
                    Space::Shared => "shared",
                };
                write!(f, "the access to {len} bytes at {space} address {address:#x} {violation}")
            }
            Self::SourceSize(size) => write!(f, "the source size {size} exceeds the size of the copy"),
            Self::WaitsElsewhere(line) => write!(f, "the thread never reaches this barrier: it waits at line {line}"),
            Self::SkipsBarrier(line) => write!(f, "the thread never reaches this barrier: it goes on to line {line}"),
            Self::MissingLanes(lanes) => write!(f, "lanes {lanes:#010x} of the warp are missing"),
            Self::Deadlock => write!(f, "the phase that the thread waits for never ends"),
            Self::BadBarrier(address) => write!(f, "no mbarrier at {address:#x} expects this"),
            Self::BadDescriptor => write!(f, "the descriptor is not one of a tile swizzled in 128 bytes"),
            Self::NotAMember(members) => write!(f, "the thread is not in its own member mask {members:#010x}"),
        }
    }
}
