//! [`Gemm`]: what one thread is asked to multiply.

use std::ops::Range;

use super::left::Left;
use super::right::Right;
use crate::graph::Precision;

/// Some rows and columns of `product = left * right`. Strides count elements. The left matrix and the product have the
/// dtype of the right one, widened, and their pointers are cast if that is not f32.
#[derive(Clone)]
pub(in crate::runtime::cpu) struct Gemm<'a> {
    pub rows: Range<usize>,
    /// They start a panel.
    pub columns: Range<usize>,
    pub depth: usize,
    /// The steps of the depth that are taken. The others would add only zeros, so the bits are those of the whole.
    pub live_depth: usize,
    pub left: Left<'a>,
    pub right: Right,
    pub precision: Precision,
    /// Column 0 of the first of `rows`.
    pub product: *mut f32,
    pub product_stride: usize,
    /// The width of a tile in panels, in place of the one that suits the rows.
    pub tile_panels: Option<usize>,
}
