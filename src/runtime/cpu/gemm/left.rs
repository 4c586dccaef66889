//! The left-hand matrix: where its elements lie. Offsets and strides count elements.

use std::ops::Range;

use smallvec::SmallVec;

use crate::program::cpu::Axis;

/// Where each of some rows starts.
pub(super) type RowOffsets = SmallVec<[isize; 256]>;

/// A matrix of f32 whose rows, and whose depth, each count through one or more axes in row-major order. So the windows
/// of a convolution are read in the image itself.
#[derive(Clone, Copy)]
pub(in crate::runtime::cpu) struct Left<'a> {
    pub start: *const f32,
    pub rows: &'a [Axis<isize>],
    pub depth: &'a [Axis<isize>],
}

/// Some rows of the matrix, for some of its depth, in the form that the microkernel reads.
#[derive(Clone, Copy)]
pub(super) struct LeftBlock<'a> {
    pub start: *const f32,
    /// Where each row starts.
    pub rows: &'a [isize],
    /// The depth, from the start of a row.
    pub runs: &'a [Run],
    /// The stride within a run.
    pub step: isize,
}

/// Positions that lie one stride of the innermost axis apart.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub offset: isize,
    pub len: usize,
}

impl Left<'_> {
    pub(super) fn row_offsets(&self, rows: Range<usize>) -> RowOffsets {
        let (step, mut offsets) = (innermost_stride(self.rows), RowOffsets::new());
        for run in runs(self.rows, rows) {
            offsets.extend((0..run.len as isize).map(|number| run.offset + number * step));
        }
        offsets
    }

    pub(super) fn depth_runs(&self, depth: Range<usize>) -> SmallVec<[Run; 32]> {
        runs(self.depth, depth).collect()
    }

    pub(super) fn depth_step(&self) -> isize {
        innermost_stride(self.depth)
    }
}

fn innermost_stride(axes: &[Axis<isize>]) -> isize {
    axes[axes.len() - 1].stride
}

/// The runs that make up `positions`, which count through `axes` in row-major order.
fn runs(axes: &[Axis<isize>], mut positions: Range<usize>) -> impl Iterator<Item = Run> {
    std::iter::from_fn(move || {
        if positions.is_empty() {
            return None;
        }
        // A run ends with the innermost axis. The outermost one needs no division, and never ends a run.
        let mut run = Run { offset: 0, len: positions.len() };
        let mut outer = positions.start as isize;
        for (number, axis) in axes[1..].iter().rev().enumerate() {
            let position = outer % axis.count;
            run.offset += position * axis.stride;
            if number == 0 {
                run.len = run.len.min((axis.count - position) as usize);
            }
            outer /= axis.count;
        }
        run.offset += outer * axes[0].stride;
        positions.start += run.len;
        Some(run)
    })
}
