//! The host's memory for what comes back from a GPU.
//!
//! The system clears each fresh page as it is first written, which is several times slower than the link. So the
//! buffers of a few large results are kept once they are dropped, for the results that follow.

use std::collections::VecDeque;
use std::sync::Mutex;

use super::context::lock;
use crate::base::{Buffer, Result};

/// The allocator itself reuses anything smaller.
const LEAST_KEPT: usize = 512 << 10;
/// The most that all the idle buffers hold together.
const MOST_IDLE: usize = 256 << 20;

/// The most recently dropped is the last.
static IDLE: Mutex<VecDeque<Buffer>> = Mutex::new(VecDeque::new());

/// Holds a buffer while a tensor has its bytes, and then makes it idle.
struct Loan(Buffer);

impl Drop for Loan {
    fn drop(&mut self) {
        let mut idle = lock(&IDLE);
        idle.push_back(self.0.clone());
        while idle.iter().map(Buffer::len).sum::<usize>() > MOST_IDLE {
            idle.pop_front();
        }
    }
}

/// # Safety
/// Each byte must be written before it is read.
pub(super) unsafe fn allocate(bytes: usize) -> Result<Buffer> {
    if !(LEAST_KEPT..=MOST_IDLE).contains(&bytes) {
        // SAFETY: each byte is written before it is read.
        return unsafe { Buffer::long_lived(bytes) };
    }
    // Results of nearly the same size share their buffers, and waste at most an eighth.
    let room = bytes.next_multiple_of(bytes.next_power_of_two() / 16);
    let buffer = match take_idle(room) {
        Some(buffer) => buffer,
        // SAFETY: each byte that the caller gets is written before it is read.
        None => unsafe { Buffer::long_lived(room)? },
    };
    // SAFETY: the loan keeps these bytes alive, and hands them to nobody else until it is dropped.
    Ok(unsafe { Buffer::owned_by(buffer.as_ptr(), bytes, Loan(buffer)) })
}

fn take_idle(room: usize) -> Option<Buffer> {
    let mut idle = lock(&IDLE);
    let position = idle.iter().rposition(|buffer| buffer.len() == room)?;
    idle.remove(position)
}

/// Gives the system back the buffers that no tensor has.
pub(super) fn release_idle() {
    lock(&IDLE).clear();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_only_once_it_is_dropped() -> Result<()> {
        // SAFETY: no byte is read.
        let allocate = |bytes| unsafe { allocate(bytes) };
        let (first, second) = (allocate(3_000_000)?, allocate(3_000_000)?);
        let (address, view) = (first.as_ptr(), first.clone());
        assert_ne!(address, second.as_ptr());
        drop(first);
        assert!(lock(&IDLE).is_empty());
        drop(view);
        let third = allocate(3_000_100)?;
        assert_eq!((third.as_ptr(), third.len()), (address, 3_000_100));

        drop([allocate(MOST_IDLE / 2)?, allocate(MOST_IDLE / 2)?, allocate(MOST_IDLE / 2)?]);
        assert_eq!(lock(&IDLE).len(), 2);
        Ok(())
    }
}
