//! [`Gemm`]: what one thread is asked to multiply.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::left::Left;
use super::right::Right;
use super::weight::Weight;
use crate::base::PANEL;
use crate::graph::Precision;
use crate::program::cpu::RightElement;

/// Some rows and columns of `product = left * right`. Strides count elements. The left matrix and the product have the
/// dtype of the right one, widened, and their pointers are cast if that is not f32.
#[derive(Clone)]
pub(in crate::runtime::cpu) struct Gemm<'a> {
    pub rows: Range<usize>,
    /// They start a panel.
    pub columns: Range<usize>,
    pub depth: usize,
    /// The steps of the depth that are taken. The others would add only zeros, so the bits are those of the whole.
    pub live_depth: Range<usize>,
    pub left: Left<'a>,
    pub right: Right,
    /// The right-hand matrix, if it is stored in blocks. `right` then says only that the product is of f32.
    pub quantized: Option<&'a Weight>,
    pub precision: Precision,
    /// Column 0 of the first of `rows`.
    pub product: *mut f32,
    pub product_stride: usize,
    /// The width of a tile in panels, in place of the one that suits the rows.
    pub tile_panels: Option<usize>,
}

impl Gemm<'_> {
    /// Whether each step along a row of the left matrix is another cache line, and those lie too far apart to stay in L1.
    pub(super) fn has_scattered_left(&self) -> bool {
        const CLOSE: usize = 4096;
        let step = self.left.depth_step().unsigned_abs();
        step >= PANEL && step.saturating_mul(self.depth) > CLOSE
    }

    /// The live part of each block of `size` steps of the depth. An empty depth still has one, to write the zeros.
    pub(super) fn depth_blocks(&self, size: usize) -> impl Iterator<Item = Range<usize>> {
        let Range { start, end } = self.live_depth;
        (start / size * size..end.max(1)).step_by(size).map(move |first| first.max(start)..end.min(first + size))
    }

    /// Adds a zero to each float of its part of the product, as a step that was left out might have.
    ///
    /// # Safety
    /// That part must be written, and this thread's alone.
    pub unsafe fn lose_signs_of_zeros(&self) {
        for start in (0..self.rows.len()).map(|row| row * self.product_stride + self.columns.start) {
            // SAFETY: these are the task's columns of one of its rows, in the dtype that the product has.
            unsafe {
                if self.right.element == RightElement::F64 {
                    from_raw_parts_mut(self.product.cast::<f64>().add(start), self.columns.len())
                        .iter_mut()
                        .for_each(|sum| *sum += 0.0);
                } else {
                    from_raw_parts_mut(self.product.add(start), self.columns.len())
                        .iter_mut()
                        .for_each(|sum| *sum += 0.0);
                }
            }
        }
    }
}
