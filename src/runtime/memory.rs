//! Where a call's values are.

use std::borrow::Cow;

use smallvec::SmallVec;

use crate::base::Array;
use crate::graph::Constant;
use crate::program::{Place, Sizes};

/// The tensors that a plan holds, by `HeldId`. An entry is empty before its tensor is made, and after it is let go.
pub(crate) type Held<'a> = SmallVec<[Option<Cow<'a, Array>>; 4]>;

/// The memory of a call, as a launch sees it.
#[derive(Clone, Copy)]
pub(super) struct Memory<'a> {
    pub sizes: Sizes<'a>,
    pub held: &'a [Option<Cow<'a, Array>>],
    pub constants: &'a [Constant],
    /// The bytes of each slot of the workspace.
    pub slots: &'a [*mut [u8]],
}

// SAFETY: the pointers are only addresses. Whoever writes through one shows that no other thread has those bytes.
unsafe impl Sync for Memory<'_> {}

impl Memory<'_> {
    /// The address of a value's first element.
    #[inline]
    pub fn address(&self, place: Place) -> *mut u8 {
        match place {
            Place::Workspace(slot) => self.slots[slot.index()].cast(),
            Place::Held(_) | Place::Constant(_) => whole_tensor(place, self.held, self.constants).as_ptr(),
        }
    }

    /// A number that the elements of the value in this place do not exceed.
    pub fn most_elements(&self, place: Place) -> usize {
        match place {
            Place::Workspace(slot) => self.slots[slot.index()].len(),
            Place::Held(_) | Place::Constant(_) => whole_tensor(place, self.held, self.constants).len(),
        }
    }
}

/// A value that is a tensor of its own.
#[inline]
pub(super) fn whole_tensor<'a>(
    place: Place,
    held: &'a [Option<Cow<'a, Array>>],
    constants: &'a [Constant],
) -> &'a Array {
    match place {
        Place::Held(id) => held[id.index()].as_deref().expect("a plan fills a place before it reads it"),
        Place::Constant(id) => constants[id.index()].stored(),
        Place::Workspace(_) => unreachable!("a value in the workspace is no tensor"),
    }
}
