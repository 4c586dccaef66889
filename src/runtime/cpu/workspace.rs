//! Memory that outlives a call, so that a warm call allocates only its outputs.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::spares::Spares;
use crate::base::{Buffer, Result};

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
    /// Values that pass from one launch to another, in the phase that the call's own plan is in.
    slots: Arena,
    /// Likewise for the phase of each branch or loop that the call is within, outermost first.
    nested_slots: Vec<Arena>,
    pub spares: Spares,
}

impl Workspace {
    /// The arena for the phases of a plan that lies within so many branches and loops.
    #[inline]
    pub fn arena(&mut self, depth: usize) -> &mut Arena {
        let Some(position) = depth.checked_sub(1) else { return &mut self.slots };
        if self.nested_slots.len() < depth {
            self.nested_slots.resize_with(depth, Arena::default);
        }
        &mut self.nested_slots[position]
    }

    /// Ends a call, and returns whether the workspace has anything that another could use.
    #[inline]
    pub fn end_call(&mut self) -> bool {
        self.spares.trim() || self.slots.0.is_some() || !self.nested_slots.is_empty()
    }
}

/// Memory that no call is using. No call ever waits for it.
///
/// Calls take and give back at the first shelf that will do. So however many have once run at the same time, those that
/// come in turn keep using the same memory, and only that grows.
pub(super) struct Pool<T> {
    shelves: Box<[Mutex<Option<T>>]>,
    /// A bit for each shelf that holds something. It changes only under that shelf's lock.
    filled: AtomicU64,
}

impl<T: Default> Pool<T> {
    /// Calls beyond as many at once as it has shelves make their own memory.
    pub fn new() -> Pool<T> {
        Pool { shelves: (0..u64::BITS).map(|_| Mutex::default()).collect(), filled: AtomicU64::new(0) }
    }

    #[inline]
    pub fn take(&self) -> T {
        for number in set_bits(self.filled.load(Relaxed)) {
            if let Ok(mut shelf) = self.shelves[number].try_lock()
                && let Some(memory) = shelf.take()
            {
                self.filled.fetch_and(!(1 << number), Relaxed);
                return memory;
            }
        }
        T::default()
    }

    pub fn give_back(&self, memory: T) {
        for number in set_bits(!self.filled.load(Relaxed)) {
            if let Ok(mut shelf) = self.shelves[number].try_lock()
                && shelf.is_none()
            {
                *shelf = Some(memory);
                self.filled.fetch_or(1 << number, Relaxed);
                return;
            }
        }
    }
}

/// The positions of the bits that are set, lowest first.
#[inline]
fn set_bits(bits: u64) -> impl Iterator<Item = usize> {
    let remaining = std::iter::successors(Some(bits), |bits| Some(bits & bits.wrapping_sub(1)));
    remaining.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_in_turn_keep_to_the_same_memory_after_a_burst() {
        let pool = Pool::<Vec<usize>>::new();
        (0..100).for_each(|_| pool.give_back(Vec::new()));
        for call in 0..200 {
            let mut both = [pool.take(), pool.take()];
            both.iter_mut().for_each(|memory| memory.push(call));
            both.into_iter().for_each(|memory| pool.give_back(memory));
        }
        let uses: Vec<usize> = (0..100).map(|_| pool.take().len()).filter(|&uses| uses > 0).collect();
        assert_eq!(uses, [200, 200]);
    }
}
