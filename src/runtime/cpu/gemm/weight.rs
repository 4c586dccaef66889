//! [`Weight`]: a right-hand matrix that is stored in blocks.

use std::ops::Range;

use crate::base::{DType, PANEL, RUN};
use crate::program::cpu::QuantizedMatrix;

/// A tile is two panels of the weight, and so has this many columns of the product.
pub(in crate::runtime::cpu) const TILE_COLUMNS: usize = 2 * PANEL;

/// Writes some runs of a panel as floats: a line for each element of the depth, a stride apart.
pub(super) type WidenFn = unsafe fn(*const u32, Range<usize>, *mut f32, usize);
/// Multiplies one row by two panels of so many words, over these runs, with a sum that restarts after so many of them.
pub(super) type RowFn = unsafe fn(*const f32, [*const u32; 2], usize, Range<usize>, usize) -> [f32; TILE_COLUMNS];
/// Rounds values to a half.
pub(super) type RoundFn = unsafe fn(&mut [f32], DType);

/// A part of a matrix in blocks, with the loops that widen it on this machine.
pub(in crate::runtime::cpu) struct Weight {
    pub(super) words: *const u32,
    pub(super) matrix: QuantizedMatrix,
    /// The row of the stored matrix at which the part starts, and the element of that row.
    pub(super) corner: [usize; 2],
    pub(super) widen: WidenFn,
    pub(super) multiply_row: Option<RowFn>,
    pub(super) round: RoundFn,
}

impl Weight {
    /// Whether each run of the product's depth is one of the stored matrix's runs.
    pub fn suits_integers(&self) -> bool {
        !self.matrix.is_turned && self.corner[1].is_multiple_of(RUN)
    }
}
