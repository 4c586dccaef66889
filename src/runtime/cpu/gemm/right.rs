//! The right-hand matrix: where its elements lie, and the panels that the microkernel reads.

use std::ops::Range;

use super::rounding::Rounding;
use crate::base::PANEL;
use crate::program::cpu::{RightElement, RightLayout};

#[derive(Clone, Copy, PartialEq)]
pub(in crate::runtime::cpu) struct Right {
    pub start: *const u8,
    pub element: RightElement,
    pub layout: RightLayout<isize>,
}

/// Panels in a form that the microkernel reads, from some row of the first one on.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    pub start: *const u8,
    pub format: Format,
    /// From one panel to the next, in bytes.
    pub stride: isize,
}

/// What the rows of a panel hold.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    F32,
    F16,
    /// Two rows of bf16, interleaved. Each run of the left matrix has an even length.
    Bf16Pairs,
    /// Two rows of bf16, interleaved, for a left matrix that is [`Rounding::Paired`] too.
    DotPairs,
}

impl Format {
    /// A const parameter cannot be an enum, so it is a position in this.
    pub const ALL: [Format; 4] = [Format::F32, Format::F16, Format::Bf16Pairs, Format::DotPairs];

    /// The bytes of a panel that go with one element of a row on the left.
    #[inline]
    pub const fn row_bytes(self) -> usize {
        match self {
            Format::F32 | Format::DotPairs => PANEL * size_of::<f32>(),
            Format::F16 | Format::Bf16Pairs => PANEL * size_of::<u16>(),
        }
    }
}

impl Right {
    /// The address of an element. In panels, it must be in the first column of one.
    #[inline]
    pub(super) fn at(&self, row: usize, column: usize) -> *const u8 {
        let offset = match self.layout {
            RightLayout::Strided { row: down, column: across } => row as isize * down + column as isize * across,
            RightLayout::Panels { stride } | RightLayout::Pairs { stride } => {
                (column / PANEL) as isize * stride + (row * PANEL) as isize
            }
        };
        self.start.wrapping_offset(offset * self.element_bytes())
    }

    /// The panels from `row` and `column` on, if the matrix lies in a format that gives this rounding.
    pub(super) fn as_panels(&self, rounding: Rounding, row: usize, column: usize) -> Option<Panels> {
        let (format, stride) = match (self.layout, self.element, rounding) {
            (RightLayout::Pairs { stride }, RightElement::BF16, Rounding::Paired) => (Format::DotPairs, stride),
            (RightLayout::Pairs { stride }, RightElement::BF16, _) => (Format::Bf16Pairs, stride),
            (RightLayout::Panels { stride }, RightElement::F32, Rounding::Exact) => (Format::F32, stride),
            (RightLayout::Panels { stride }, RightElement::F16, Rounding::Exact) => (Format::F16, stride),
            _ => return None,
        };
        Some(Panels { start: self.at(row, column), format, stride: stride * self.element_bytes() })
    }

    /// Whether these `rows` hold only finite numbers, in their first so many `columns`. It may be false though they do.
    ///
    /// # Safety
    /// Those elements must be readable.
    pub unsafe fn is_finite(&self, rows: Range<usize>, columns: usize) -> bool {
        let exponent: u64 = match self.element {
            RightElement::F16 => 0x7c00,
            RightElement::BF16 => 0x7f80,
            RightElement::F32 | RightElement::I32 => 0x7f80_0000,
            RightElement::F64 | RightElement::I64 => 0x7ff << 52,
        };
        macro_rules! has_full_exponent {
            ($bits:ty, $row:expr) => {{
                // SAFETY: the row is among the readable ones, and its columns are neighbours.
                let row = unsafe { std::slice::from_raw_parts(self.at($row, 0).cast::<$bits>(), columns) };
                row.iter().fold(false, |any, bits| any | (bits & exponent as $bits == exponent as $bits))
            }};
        }
        let has_dense_rows = match self.layout {
            RightLayout::Strided { column, .. } => column == 1,
            RightLayout::Panels { .. } => columns <= PANEL,
            RightLayout::Pairs { .. } => false,
        };
        has_dense_rows
            && !rows.into_iter().any(|row| match self.element_bytes() {
                2 => has_full_exponent!(u16, row),
                4 => has_full_exponent!(u32, row),
                _ => has_full_exponent!(u64, row),
            })
    }

    fn element_bytes(&self) -> isize {
        self.element.dtype().size_in_bytes() as isize
    }
}
