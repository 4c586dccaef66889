//! Memory that outlives a call, so that a warm call allocates only its outputs.

use crossbeam_queue::ArrayQueue;

use super::spares::Spares;
use crate::base::{Buffer, Result};

/// How many workspaces a function keeps. Calls beyond that many at once make their own.
const MOST_IDLE: usize = 64;

/// Bytes that are reused, and replaced when they are too few.
#[derive(Default)]
pub(super) struct Arena(Option<Buffer>);

impl Arena {
    /// The address of `len` bytes with no particular content. It is valid until the next request.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<*mut u8> {
        let held = self.0.as_ref().map_or(0, Buffer::len);
        if len > held {
            // Sizes that creep up, as a decoder's do, must not allocate at every call.
            let len = len.max(held + held / 2);
            self.0 = None;
            // SAFETY: stages read only what earlier stages wrote.
            self.0 = Some(unsafe { Buffer::long_lived(len)? });
        }
        Ok(self.0.as_ref().map_or(std::ptr::dangling_mut::<u64>().cast(), Buffer::as_ptr))
    }
}

/// What one call works in.
#[derive(Default)]
pub(super) struct Workspace {
    /// Values that pass from one kernel to another.
    pub slots: Arena,
    /// Values that stay inside a kernel.
    pub scratch: Arena,
    pub spares: Spares,
}

/// Idle workspaces. Taking one needs no lock.
pub(super) struct Pool(ArrayQueue<Workspace>);

impl Pool {
    pub fn new() -> Pool {
        Pool(ArrayQueue::new(MOST_IDLE))
    }

    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut Workspace) -> T) -> T {
        // Most small functions never need one, and `pop` costs a fence even when it finds nothing.
        let mut workspace = if self.0.is_empty() { Workspace::default() } else { self.0.pop().unwrap_or_default() };
        let result = work(&mut workspace);
        if workspace.spares.trim() || workspace.slots.0.is_some() || workspace.scratch.0.is_some() {
            drop(self.0.push(workspace));
        }
        result
    }
}
