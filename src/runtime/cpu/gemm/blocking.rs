//! The sizes of the blocks that the loops around the microkernel work on, and the memory to pack them in.

use std::mem::MaybeUninit;

use crate::base::PANEL;
use crate::program::cpu::MOST_PANELS;

/// The most of the depth in one block. A block of the left matrix and a tile of the right one then fit in L2 together.
pub(super) const KC: usize = 512;
/// The most rows of the left matrix that are packed at once.
pub(super) const MC: usize = 144;
/// The most columns of the right matrix that are packed at once: whole tiles, and enough of each row to stream.
pub(super) const NC: usize = 2 * MOST_PANELS * PANEL;
/// The rows of the tallest tile on any target.
pub(super) const MOST_MR: usize = 8;

/// How far apart the rows of a rounded left block lie. The spare cache line keeps them from all starting in one set of
/// the cache.
pub(super) const LEFT_ROW_STRIDE: usize = KC + PANEL;

/// Room for `MC` rows of the left matrix, in either of their packed forms. The last tile may be partly empty.
pub(super) type LeftBuffer = [MaybeUninit<f32>; (MC + MOST_MR) * (LEFT_ROW_STRIDE + PANEL)];

/// The memory in which one thread packs its operands.
#[repr(C)]
pub(in crate::runtime::cpu) struct PackBuffer {
    /// Room for `NC` columns of the right matrix. Each panel has a spare row, so that the panels do not all start in
    /// one set of the cache.
    pub(super) right: [MaybeUninit<f32>; (KC + 1) * NC],
    pub(super) left: LeftBuffer,
}
