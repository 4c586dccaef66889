//! A run of bytes with what is known about each: a page of global memory, or a block's shared memory.

use super::races::History;
use super::{Access, Clock, Violation};

/// Whether a byte may be read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Set,
    Unset,
    InFlight,
    /// Set by a kernel that may still be running when one that starts early does.
    Fresh = 4,
}

impl State {
    /// 0 if a byte may be read.
    fn hindrance(self) -> u8 {
        self as u8 & !(State::Fresh as u8)
    }
}

enum Storage {
    Owned(Box<[u8]>),
    /// The address of pinned memory, which the host also reads and writes.
    Pinned(usize),
}

impl Storage {
    /// The range must lie within the region. Every caller checks that by slicing the states first.
    #[inline]
    fn slice(&mut self, offset: usize, len: usize) -> &mut [u8] {
        match self {
            Self::Owned(bytes) => &mut bytes[offset..offset + len],
            // SAFETY: the range is within the region, whose memory is valid by the contract of `Region::pinned`, and
            // CUDA's rules keep the host away from the bytes that running work touches.
            Self::Pinned(start) => unsafe {
                std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(*start + offset), len)
            },
        }
    }
}

/// Bytes, their states and their history in the current launch. Methods panic on a range outside the region.
pub struct Region {
    storage: Storage,
    states: Box<[State]>,
    history: History,
    may_have_fresh: bool,
}

impl Region {
    /// A region of unset bytes.
    pub fn new(len: usize) -> Self {
        let storage = Storage::Owned(vec![0; len].into());
        Self { storage, states: vec![State::Unset; len].into(), history: History::new(len), may_have_fresh: false }
    }

    /// A view of host memory. It counts as set, because the host's writes cannot be seen.
    ///
    /// # Safety
    /// The `len` bytes at `start` must stay valid for reads and writes while the region is in use.
    pub unsafe fn pinned(start: usize, len: usize) -> Self {
        Self {
            storage: Storage::Pinned(start),
            states: vec![State::Set; len].into(),
            history: History::new(len),
            may_have_fresh: false,
        }
    }

    pub fn len(&self) -> usize {
        self.states.len()
    }

    pub fn has_history(&self) -> bool {
        !self.history.is_empty()
    }

    /// Releases the history, at the end of a launch.
    pub fn drop_history(&mut self) {
        self.history = History::new(self.len());
    }

    /// Makes every byte unset and untouched, for the next block.
    pub fn reset(&mut self) {
        self.states.fill(State::Unset);
        self.history.clear();
    }

    /// A kernel's load.
    #[inline(always)]
    pub fn load(&mut self, offset: usize, out: &mut [u8], access: Access, clock: &Clock) -> Result<(), Violation> {
        let states = &self.states[offset..offset + out.len()];
        if states.iter().fold(0, |any, &state| any | state.hindrance()) != 0 {
            return Err(if states.contains(&State::InFlight) { Violation::InFlight } else { Violation::Unset });
        }
        self.history.read(offset, out.len(), access, clock)?;
        out.copy_from_slice(self.storage.slice(offset, out.len()));
        Ok(())
    }

    /// A kernel's store.
    #[inline(always)]
    pub fn store(&mut self, offset: usize, new: &[u8], access: Access, clock: &Clock) -> Result<(), Violation> {
        let states = &mut self.states[offset..offset + new.len()];
        if states.iter().fold(false, |any, &state| any | (state == State::InFlight)) {
            return Err(Violation::InFlight);
        }
        let old = self.storage.slice(offset, new.len());
        self.history.write(offset, old, new, access, clock)?;
        old.copy_from_slice(new);
        states.fill(State::Fresh);
        self.may_have_fresh = true;
        Ok(())
    }

    /// Whether a kernel has written any of these bytes since the last [`Self::settle`].
    pub fn is_fresh(&self, offset: usize, len: usize) -> bool {
        self.states[offset..offset + len].contains(&State::Fresh)
    }

    /// Notes that every kernel so far has ended.
    pub fn settle(&mut self) {
        if std::mem::take(&mut self.may_have_fresh) {
            self.states.iter_mut().for_each(|state| *state = if *state == State::Fresh { State::Set } else { *state });
        }
    }

    /// Starts a `cp.async`. The bytes may land at any time from now on, so none can be touched until [`Self::land`].
    pub fn store_async(&mut self, offset: usize, new: &[u8], access: Access, clock: &Clock) -> Result<(), Violation> {
        let states = &mut self.states[offset..offset + new.len()];
        // Several threads may be copying the same value to one place.
        if self.storage.slice(offset, new.len()) == new {
            states.fill(State::Set);
        }
        self.store(offset, new, access, clock)?;
        self.states[offset..offset + new.len()].fill(State::InFlight);
        Ok(())
    }

    /// Completes a `cp.async`. Other threads need a barrier after this moment to read the bytes.
    pub fn land(&mut self, offset: usize, len: usize, access: Access) {
        self.states[offset..offset + len].fill(State::Set);
        self.history.redate(offset, len, access);
    }

    /// The bytes of a range for a copy to overwrite, now marked as set.
    pub fn overwrite(&mut self, offset: usize, len: usize) -> &mut [u8] {
        self.states[offset..offset + len].fill(State::Set);
        self.storage.slice(offset, len)
    }

    /// The bytes of a range, or the offset within it of the first unset one.
    pub fn contents(&mut self, offset: usize, len: usize) -> Result<&[u8], usize> {
        match self.states[offset..offset + len].iter().position(|&state| state.hindrance() != 0) {
            Some(unset) => Err(unset),
            None => Ok(self.storage.slice(offset, len)),
        }
    }

    /// Copies a range of `source` here, unset bytes staying unset.
    pub fn copy_from(&mut self, offset: usize, source: &mut Self, source_offset: usize, len: usize) {
        self.states[offset..offset + len].copy_from_slice(&source.states[source_offset..source_offset + len]);
        self.storage.slice(offset, len).copy_from_slice(source.storage.slice(source_offset, len));
    }
}
