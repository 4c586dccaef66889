//! The left-hand matrix, which is read where it lies.

use std::ops::Range;

use crate::runtime::program::Steps;

#[derive(Clone, Copy)]
pub(in crate::runtime) struct Left<'a> {
    pub start: *const f32,
    pub rows: &'a [Steps<isize>],
    pub depth: &'a [Steps<isize>],
}

/// Positions that lie one stride of the innermost axis apart.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub offset: isize,
    pub len: usize,
}

/// The stride within a run of `axes`.
pub(super) fn step(axes: &[Steps<isize>]) -> isize {
    axes[axes.len() - 1].stride
}

/// The runs that make up `positions`, which count through `axes` in row-major order.
pub(super) fn runs(axes: &[Steps<isize>], mut positions: Range<usize>) -> impl Iterator<Item = Run> {
    std::iter::from_fn(move || {
        if positions.is_empty() {
            return None;
        }
        let (mut outer, mut offset, mut len) = (positions.start as isize, 0, None);
        for axis in axes[1..].iter().rev() {
            let position = outer % axis.count;
            offset += position * axis.stride;
            len = len.or(Some((axis.count - position) as usize));
            outer /= axis.count;
        }
        let len = len.map_or(positions.len(), |len| len.min(positions.len()));
        positions.start += len;
        Some(Run { offset: offset + outer * axes[0].stride, len })
    })
}

/// The offset of each of `positions`.
pub(super) fn offsets(axes: &[Steps<isize>], positions: Range<usize>) -> impl Iterator<Item = isize> {
    let step = step(axes);
    runs(axes, positions).flat_map(move |run| (0..run.len as isize).map(move |number| run.offset + number * step))
}
