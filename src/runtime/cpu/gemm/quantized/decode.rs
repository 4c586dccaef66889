//! Reads blocks in vectors.

use std::marker::PhantomData;

use super::vector::Vector;
use crate::base::{Layout, PANEL, Plane, RUN, Reader};

/// One run of 32 elements, in as many neighbouring rows of a panel as a vector has lanes.
#[derive(Clone, Copy)]
pub(super) struct RunOfRows<V> {
    /// The first word of the first row's block.
    block: *const u32,
    /// The position of the run in the block, and of the group that is being read.
    run: usize,
    group: usize,
    vector: PhantomData<V>,
}

/// What gives the codes of a group their values. Each is a vector of floats.
#[derive(Clone, Copy)]
pub(super) struct Group<V> {
    pub scale: V,
    pub offset: Option<V>,
    /// By how much its zero point is above the layout's.
    pub zero_point: Option<V>,
}

impl<V: Vector> RunOfRows<V> {
    /// The run of this `number` in the rows whose first words are at `rows`.
    ///
    /// # Safety
    /// The machine must have `V`. The rows must lie in one panel that has this layout and this run, and be readable for
    /// as long as the result is used.
    #[inline(always)]
    pub unsafe fn new(layout: &Layout, rows: *const u32, number: usize) -> RunOfRows<V> {
        let (block, run) = (number / (layout.block / RUN), number % (layout.block / RUN));
        RunOfRows { block: rows.wrapping_add(block * layout.words() * PANEL), run, group: 0, vector: PhantomData }
    }

    /// The four codes of a `step`, one in each byte of a lane.
    #[inline(always)]
    pub fn codes(&self, layout: &Layout, step: usize) -> V {
        let (first, second) = Plane::of(layout.bits);
        let low = self.plane(layout, first, step);
        match second {
            // SAFETY: the machine has `V`.
            Some(second) => unsafe { V::or(low, self.plane(layout, second, step)) },
            None => low,
        }
    }

    #[inline(always)]
    fn plane(&self, layout: &Layout, plane: Plane, step: usize) -> V {
        let (number, shift) = plane.place_of(step);
        let word = self.word(layout.first_word_of(self.run) + number);
        // SAFETY: the machine has `V`.
        unsafe {
            let moved = if shift < plane.low {
                V::shift_left(word, plane.low - shift)
            } else {
                V::shift_right(word, shift - plane.low)
            };
            V::and(moved, V::splat(plane.byte_mask() << plane.low))
        }
    }

    /// The run's group of this `number`.
    #[inline(always)]
    pub fn group(mut self, layout: &Layout, number: usize) -> Group<V> {
        self.group = self.run * (RUN / layout.group) + number;
        #[allow(clippy::manual_map)] // a closure would not have its caller's instruction set
        let offset = match layout.offset {
            Some(offset) => Some(offset.read(&mut self)),
            None => None,
        };
        Group { scale: layout.scale.read(&mut self), offset, zero_point: layout.read_zero_point(&mut self) }
    }

    #[inline(always)]
    fn word(&self, number: usize) -> V {
        // SAFETY: the layout names only words of the block, which is readable, and the machine has `V`.
        unsafe { V::load(self.block.add(number * PANEL)) }
    }
}

impl<V: Vector> Reader for RunOfRows<V> {
    type Integer = V;
    type Float = V;

    #[inline(always)]
    fn bits(&mut self, start: usize, stride: usize, width: usize) -> V {
        let position = start + stride * self.group;
        let word = self.word(position / 32);
        // SAFETY: the machine has `V`.
        unsafe { V::and(V::shift_right(word, position % 32), V::splat(u32::MAX >> (32 - width))) }
    }

    #[inline(always)]
    fn joined(&mut self, low: V, high: V, by: usize) -> V {
        // SAFETY: the machine has `V`.
        unsafe { V::or(low, V::shift_left(high, by)) }
    }

    #[inline(always)]
    fn less(&mut self, integer: V, zero: i32) -> V {
        // SAFETY: the machine has `V`.
        unsafe { V::to_floats(V::add(integer, V::splat(-zero as u32))) }
    }

    #[inline(always)]
    fn float(&mut self, bits: V, width: usize) -> V {
        // SAFETY: the machine has `V`.
        if width == 16 { unsafe { V::widen_halves(bits) } } else { bits }
    }

    #[inline(always)]
    fn mul(&mut self, a: V, b: V) -> V {
        // SAFETY: the machine has `V`.
        unsafe { V::mul(a, b) }
    }
}
