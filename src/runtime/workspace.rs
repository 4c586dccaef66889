//! Memory that outlives a call, so that a warm call allocates only its outputs.

use crossbeam_queue::ArrayQueue;

use super::spares::Spares;
use crate::base::{Buffer, Result};

/// For how many calls a pool keeps memory. Calls beyond that many at once make their own.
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

/// What one call of a function works in.
#[derive(Default)]
pub(super) struct Workspace {
    /// Values that pass from one launch to another.
    pub slots: Arena,
    pub spares: Spares,
}

impl Workspace {
    /// Ends a call, and returns whether the workspace has anything that another could use.
    #[inline]
    pub fn end_call(&mut self) -> bool {
        self.spares.trim() || self.slots.0.is_some()
    }
}

/// Memory that no call is using. Taking some needs no lock.
pub(super) struct Pool<T>(ArrayQueue<T>);

impl<T: Default> Pool<T> {
    pub fn new() -> Pool<T> {
        Pool(ArrayQueue::new(MOST_IDLE))
    }

    #[inline]
    pub fn take(&self) -> T {
        // Most small functions never give any back, and `pop` costs a fence even when it finds nothing.
        if self.0.is_empty() { T::default() } else { self.0.pop().unwrap_or_default() }
    }

    pub fn give_back(&self, memory: T) {
        drop(self.0.push(memory));
    }
}
