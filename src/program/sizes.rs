//! The sizes that a program mentions, their values in one call, and the slots of memory that they measure.

use smallvec::SmallVec;

use crate::base::{self, Expr, LINE, id_type};

id_type! {
    /// A position in [`SizeTable::expressions`].
    SizeId
}
id_type! {
    /// A position in a list of [`Slot`]s.
    SlotId
}

id_type! {
    /// A position in [`SizeTable::phases`].
    PhaseId
}

impl PhaseId {
    /// The phase in which a call begins.
    pub const FIRST: PhaseId = PhaseId(0);
}

/// Every size that a plan mentions. A call evaluates each as it enters its phase, and the steps look them up.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SizeTable {
    pub expressions: Vec<Expr>,
    /// At least one.
    pub phases: Vec<Phase>,
}

/// A run of steps, from where sizes were last read or checked. Its own may mean nothing before that. Most programs have
/// only one.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Phase {
    pub sizes: Vec<SizeId>,
    /// The element count of each symbolic shape, with empty axes counted as 1. A call checks them against the limit.
    pub spans: Vec<SizeId>,
    /// What the graph divides sizes by. A call checks that they are positive.
    pub divisors: Vec<SizeId>,
    /// Its part of the workspace. No value in one outlives the phase.
    pub slots: Vec<SlotId>,
}

impl SizeTable {
    /// The value of each size, if none is symbolic.
    pub fn constant_values(&self) -> Option<Vec<i64>> {
        self.expressions.iter().map(Expr::as_const).collect()
    }
}

impl std::ops::Index<SizeId> for SizeTable {
    type Output = Expr;

    fn index(&self, id: SizeId) -> &Expr {
        &self.expressions[id.index()]
    }
}

/// The sizes of one call.
#[derive(Clone, Copy)]
pub(crate) struct Sizes<'a> {
    /// The value of each of the graph's symbols.
    pub symbols: &'a [i64],
    /// The value of each size in the program's table.
    pub values: &'a [i64],
}

impl Sizes<'_> {
    /// The value of a size that counts something.
    #[inline]
    pub fn get(&self, id: SizeId) -> usize {
        self.values[id.index()] as usize
    }

    /// The value of a stride, which may be negative.
    #[inline]
    pub fn signed(&self, id: SizeId) -> isize {
        self.values[id.index()] as isize
    }

    #[inline]
    pub fn shape(&self, shape: &[SizeId]) -> base::Sizes {
        shape.iter().map(|&size| self.get(size)).collect()
    }
}

/// A region of memory that values with disjoint lifetimes use in turn.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Slot {
    /// The distinct sizes of those values, in bytes. Which is the largest may depend on the call.
    pub sizes: Vec<SizeId>,
}

impl Slot {
    #[inline]
    pub fn bytes(&self, sizes: Sizes<'_>) -> usize {
        self.sizes.iter().map(|&size| sizes.get(size)).max().unwrap_or(0)
    }
}

/// Slots put end to end, each on a cache line.
pub(crate) struct SlotLayout {
    pub offsets: SmallVec<[usize; 16]>,
    /// It saturates, and an allocation of that size then fails.
    pub bytes: usize,
}

impl SlotLayout {
    #[inline]
    pub fn new(slot_bytes: impl Iterator<Item = usize>) -> SlotLayout {
        let mut layout = SlotLayout { offsets: SmallVec::new(), bytes: 0 };
        for bytes in slot_bytes {
            layout.offsets.push(layout.bytes);
            layout.bytes = layout.bytes.saturating_add(bytes.next_multiple_of(LINE));
        }
        layout
    }
}
