//! Walks over elements that lie a stride apart on each axis. An axis here is a size and a stride.

use std::mem::MaybeUninit;

use smallvec::{SmallVec, smallvec};

pub(super) type Axes = SmallVec<[(usize, isize); 4]>;

/// The fewest axes that step through memory as these do.
pub(super) fn joined(sizes: &[usize], strides: &[isize]) -> Axes {
    let mut joined = Axes::new();
    for (&size, &stride) in sizes.iter().zip(strides).filter(|(size, _)| **size != 1) {
        match joined.last_mut() {
            Some(outer) if outer.1 == size as isize * stride => *outer = (outer.0 * size, stride),
            _ => joined.push((size, stride)),
        }
    }
    joined
}

/// The offset of each index of some axes, in row-major order.
pub(super) struct Offsets {
    axes: Axes,
    index: SmallVec<[usize; 4]>,
    offset: isize,
    left: usize,
}

impl Offsets {
    #[inline(never)]
    pub fn new(sizes: &[usize], strides: &[isize]) -> Offsets {
        let axes = joined(sizes, strides);
        Offsets { index: smallvec![0; axes.len()], axes, offset: 0, left: sizes.iter().product() }
    }
}

impl Iterator for Offsets {
    type Item = isize;

    fn next(&mut self) -> Option<isize> {
        self.left = self.left.checked_sub(1)?;
        let offset = self.offset;
        for (position, &(size, stride)) in self.index.iter_mut().zip(&self.axes).rev() {
            (*position, self.offset) = (*position + 1, self.offset + stride);
            if *position < size {
                break;
            }
            (*position, self.offset) = (0, self.offset - stride * size as isize);
        }
        Some(offset)
    }
}

/// Writes the elements of `axes`, which are `width` bytes each, to `out` in row-major order.
///
/// # Safety
/// Each index must lead from `start` to a valid element, and `out` must be aligned and have room for them all.
pub(super) unsafe fn copy(width: usize, start: *const u8, axes: &[(usize, isize)], out: *mut u8) {
    let count = axes.iter().map(|&(size, _)| size).product();
    macro_rules! copy_as {
        ($bits:ty) => {
            // SAFETY: the type has the elements' width, and `out` has room for so many.
            unsafe { copy_elements::<$bits>(start.cast(), axes, std::slice::from_raw_parts_mut(out.cast(), count)) }
        };
    }
    match width {
        _ if count == 0 => {}
        1 => copy_as!(u8),
        2 => copy_as!(u16),
        4 => copy_as!(u32),
        8 => copy_as!(u64),
        _ => unreachable!("no element takes {width} bytes"),
    }
}

/// # Safety
/// Each index must lead from `start` to a valid element, and `out` must have one place for each.
unsafe fn copy_elements<T: Copy>(start: *const MaybeUninit<T>, axes: &[(usize, isize)], out: &mut [MaybeUninit<T>]) {
    // SAFETY: every address that is read is that of an index within the axes, and so of a valid element.
    unsafe {
        match *axes {
            [] | [(_, 0)] => out.fill(*start),
            [(size, 1)] => out.copy_from_slice(std::slice::from_raw_parts(start, size)),
            // A transposed matrix goes by squares, so that each cache line is used up before the next is read.
            [(_, 1), (columns, stride)] if stride > 1 => {
                const SIDE: usize = 16;
                for (first_row, band) in (0..).step_by(SIDE).zip(out.chunks_mut(SIDE * columns)) {
                    for first_column in (0..columns).step_by(SIDE) {
                        for (row, line) in (first_row..).zip(band.chunks_exact_mut(columns)) {
                            let corner = start.add(row).offset(first_column as isize * stride);
                            for (column, value) in (0..).zip(line[first_column..].iter_mut().take(SIDE)) {
                                *value = *corner.offset(column * stride);
                            }
                        }
                    }
                }
            }
            [(_, stride)] => (0..).zip(out).for_each(|(position, value)| *value = *start.offset(position * stride)),
            [(size, stride), ref inner @ ..] => {
                for (position, part) in (0..).zip(out.chunks_exact_mut(out.len() / size)) {
                    copy_elements(start.offset(position * stride), inner, part);
                }
            }
        }
    }
}
