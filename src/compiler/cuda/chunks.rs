//! A *chunk* is the neighbouring elements that a thread takes at a time, and a *lane* is one of them.

use crate::base::{Expr, Symbol};

/// The bytes of the widest access.
pub(super) const CHUNK_BYTES: i64 = 16;
/// The position in a chunk.
pub(super) const LANE: Symbol = Symbol::Loop(2);

/// The position along an axis of this `size`, which is cut into chunks of `width` lanes that `chunk` counts.
pub(super) fn in_chunks(chunk: Symbol, size: &Expr, width: i64) -> Expr {
    Expr::index(chunk, &size.div_floor(&Expr::Const(width))) * width + Expr::index(LANE, &Expr::Const(width))
}

/// The most lanes, up to `most`, that `offset` puts side by side at a multiple of their number.
pub(super) fn aligned_run(offset: &Expr, most: i64) -> i64 {
    match offset.affine_in(LANE) {
        Some((start, Expr::Const(1))) => dividing(&start, most),
        _ => 1,
    }
}

/// How many runs of this `length` cover `count`.
pub(super) fn covering(count: &Expr, length: i64) -> Expr {
    (count + (length - 1)).div_floor(&Expr::Const(length))
}

/// The greatest power of two up to `most` that is known to divide `size`.
pub(super) fn dividing(size: &Expr, most: i64) -> i64 {
    let mut powers = std::iter::successors(Some(most), |width| Some(width / 2));
    powers.find(|&width| width <= 1 || size.div_exact(&Expr::Const(width)).is_some()).map_or(1, |width| width.max(1))
}
