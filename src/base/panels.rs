//! [`Panels`]: a matrix in the layout in which weights are stored.

use std::hash::{Hash, Hasher};
use std::ops::ControlFlow;

use rustc_hash::FxHasher;
use smallvec::smallvec;

use super::{Array, Buffer, DType, RUN, Result, Sizes, ensure};

/// Columns in a panel: a cache line of f32, and a whole number of vectors on every target.
pub(crate) const PANEL: usize = 16;

/// A matrix of f32, f16, bf16 or bytes, cut into row-major panels of [`PANEL`] columns. The last panel is padded.
///
/// The array has the shape `[panels, rows, PANEL]`. For bf16 with an even number of rows it is
/// `[panels, rows / 2, PANEL, 2]`, since a pair of bf16 widens with a shift and a mask, or is multiplied as it is. For bytes
/// it is `[panels, rows / 4, PANEL, 4]`, with the rows padded to whole runs, since a dot product takes four at once.
pub(crate) struct Panels {
    array: Array,
    rows: usize,
    columns: usize,
}

impl Panels {
    /// Whether a matrix of this dtype can be packed.
    pub fn accept(dtype: DType) -> bool {
        dtype.widened() == DType::F32 || matches!(dtype, DType::U8 | DType::I8)
    }

    /// The shape of the array that holds such a matrix.
    pub fn shape_for(dtype: DType, rows: usize, columns: usize) -> Sizes {
        let (panels, together) = (columns.div_ceil(PANEL), rows_together(dtype, rows));
        let rows = padded_rows(dtype, rows);
        if together > 1 { smallvec![panels, rows / together, PANEL, together] } else { smallvec![panels, rows, PANEL] }
    }

    /// The bytes that `matrix` takes once it is packed.
    pub fn bytes_for(matrix: &Array) -> usize {
        let shape = Panels::shape_for(matrix.dtype(), matrix.shape()[0], matrix.shape()[1]);
        shape.iter().product::<usize>() * matrix.dtype().size_in_bytes()
    }

    /// Takes a dense `array` for the panels of a matrix of this size, if its type is theirs.
    pub fn from_array(array: Array, rows: usize, columns: usize) -> Result<Panels> {
        let (dtype, shape) = (array.dtype(), array.shape());
        let fits = Panels::accept(dtype) && array.len() > 0 && *shape == Panels::shape_for(dtype, rows, columns)[..];
        ensure!(fits, Format, "{dtype}{shape:?} is not a matrix of {rows} by {columns} in panels");
        debug_assert!(array.is_dense());
        Ok(Panels { array, rows, columns })
    }

    /// Packs `matrix` into `buffer`, which must have [`Panels::bytes_for`] it.
    ///
    /// # Safety
    /// The buffer must be writable memory that is aligned for the dtype, and that nothing else reads or writes.
    pub unsafe fn pack(matrix: &Array, buffer: Buffer) -> Panels {
        assert!(Panels::accept(matrix.dtype()) && buffer.len() == Panels::bytes_for(matrix));
        let (dtype, rows, columns) = (matrix.dtype(), matrix.shape()[0], matrix.shape()[1]);
        // SAFETY: the buffer is aligned, has room for the panels, and is this function's alone. Writing every row of
        // every panel fills it.
        let array = unsafe {
            match dtype.size_in_bytes() {
                4 => write_rows::<u32>(matrix, buffer.as_ptr().cast()),
                2 => write_rows::<u16>(matrix, buffer.as_ptr().cast()),
                _ => write_rows::<u8>(matrix, buffer.as_ptr()),
            }
            Array::from_buffer(dtype, Panels::shape_for(dtype, rows, columns), buffer)
        };
        Panels { array, rows, columns }
    }

    pub fn array(&self) -> &Array {
        &self.array
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn has_pairs(&self) -> bool {
        rows_together(self.array.dtype(), self.rows) == 2
    }

    /// The rows and columns of the matrix with its padding.
    pub fn padded(&self) -> [usize; 2] {
        [padded_rows(self.array.dtype(), self.rows), self.columns.next_multiple_of(PANEL)]
    }

    /// The order of the array's axes in which it is the padded matrix, in row-major order.
    pub fn row_major_order(&self) -> &'static [usize] {
        if self.array.shape().len() == 4 { &[1, 3, 0, 2] } else { &[1, 0, 2] }
    }

    /// The plain matrix, copied from `panels`: this one's array, on any device.
    pub fn unpack(&self, panels: &Array) -> Result<Array> {
        let padded = panels.permute(self.row_major_order()).reshape(&self.padded())?;
        Ok(padded.slice(0, 0, self.rows, 1).slice(1, 0, self.columns, 1))
    }

    /// Whether packing `matrix` would give these very bytes.
    pub fn hold(&self, matrix: &Array) -> bool {
        if (matrix.dtype(), matrix.shape()) != (self.array.dtype(), &[self.rows, self.columns]) {
            return false;
        }
        // SAFETY: the array is the panels of a matrix with this dtype and shape.
        unsafe {
            match matrix.dtype().size_in_bytes() {
                4 => rows_are_equal::<u32>(matrix, self.array.as_ptr().cast()),
                2 => rows_are_equal::<u16>(matrix, self.array.as_ptr().cast()),
                _ => rows_are_equal::<u8>(matrix, self.array.as_ptr()),
            }
        }
    }

    /// A hash of the type of `matrix`, and of a few of its elements. It costs nothing beside packing.
    pub fn fingerprint(matrix: &Array) -> u64 {
        const SAMPLES: usize = 32;
        let (rows, columns, mut hasher) = (matrix.shape()[0], matrix.shape()[1], FxHasher::default());
        (matrix.dtype(), rows, columns).hash(&mut hasher);
        for sample in 0..SAMPLES {
            let (row, column) = (sample * rows / SAMPLES, sample * 7919 % columns);
            matrix.slice(0, row as isize, 1, 1).slice(1, column as isize, 1, 1).bytes().hash(&mut hasher);
        }
        hasher.finish()
    }
}

/// How many rows are interleaved.
fn rows_together(dtype: DType, rows: usize) -> usize {
    match dtype {
        DType::BF16 if rows.is_multiple_of(2) => 2,
        DType::U8 | DType::I8 => 4,
        _ => 1,
    }
}

fn padded_rows(dtype: DType, rows: usize) -> usize {
    if dtype.is_float() { rows } else { rows.next_multiple_of(RUN) }
}

/// One row of one panel.
struct PanelRow<Bits> {
    /// Where its first element goes in the panels, and how far apart its elements go.
    offset: usize,
    stride: usize,
    /// With zeros after the matrix's last column and its last row.
    elements: [Bits; PANEL],
}

/// Reads `matrix` panel by panel, as integers of its elements' size, until `visit` breaks.
#[inline(always)]
fn each_panel_row<Bits: Copy + Default>(
    matrix: &Array,
    mut visit: impl FnMut(PanelRow<Bits>) -> ControlFlow<()>,
) -> ControlFlow<()> {
    assert_eq!(size_of::<Bits>(), matrix.dtype().size_in_bytes());
    let (&[rows, columns], &[down, across]) = (matrix.shape(), &matrix.strides()[..]) else {
        unreachable!("only a matrix is packed")
    };
    // Only the size of `Bits` is known as this is compiled, and for f32 that settles it.
    let together = if size_of::<Bits>() == size_of::<f32>() { 1 } else { rows_together(matrix.dtype(), rows) };
    let padded = padded_rows(matrix.dtype(), rows);
    for first_column in (0..columns).step_by(PANEL) {
        for row in 0..padded {
            let filled = if row < rows { PANEL.min(columns - first_column) } else { 0 };
            let start =
                matrix.as_ptr().cast::<Bits>().wrapping_offset(row as isize * down + first_column as isize * across);
            // SAFETY: only the row's own `filled` columns are read, which are elements of the matrix, of this size.
            let read = |column: usize| unsafe { *start.offset(column as isize * across) };
            let elements = if filled == PANEL {
                std::array::from_fn(read)
            } else {
                std::array::from_fn(|column| if column < filled { read(column) } else { Bits::default() })
            };
            let within = row & (together - 1);
            let offset = first_column * padded + (row - within) * PANEL + within;
            visit(PanelRow { offset, stride: together, elements })?;
        }
    }
    ControlFlow::Continue(())
}

/// # Safety
/// `panels` must be aligned, have room for `matrix` in panels, and be used by nothing else.
unsafe fn write_rows<Bits: Copy + Default>(matrix: &Array, panels: *mut Bits) {
    let _ = each_panel_row(matrix, |PanelRow { offset, stride, elements }| {
        for (column, element) in elements.into_iter().enumerate() {
            // SAFETY: this is the element's place in the panels.
            unsafe { panels.add(offset + column * stride).write(element) };
        }
        ControlFlow::Continue(())
    });
}

/// # Safety
/// `panels` must point to the panels of a matrix that has the type of `matrix`.
unsafe fn rows_are_equal<Bits: Copy + Default + PartialEq>(matrix: &Array, panels: *const Bits) -> bool {
    let outcome = each_panel_row(matrix, |PanelRow { offset, stride, elements }| {
        // SAFETY: these are the places of the row's elements in the panels.
        let packed: [Bits; PANEL] = std::array::from_fn(|column| unsafe { *panels.add(offset + column * stride) });
        if packed == elements { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    outcome.is_continue()
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::base::Element;

    fn check<T: Element>(element: fn(f32) -> T) {
        for (rows, columns) in [(1, 1), (2, 16), (5, 17), (6, 40)] {
            // Transposed, as a linear layer's weight is.
            let matrix = |last: f32| {
                let values = (1..rows * columns).map(|number| number as f32).chain([last]).map(element);
                Array::collect(&[columns, rows], values).unwrap().permute(&[1, 0])
            };
            let original = matrix(0.0);
            // SAFETY: the buffer is new, and packing fills it.
            let panels = unsafe { Panels::pack(&original, Buffer::uninit(Panels::bytes_for(&original)).unwrap()) };
            assert!(
                panels.unpack(panels.array()).unwrap().to_dense().unwrap().is_identical(&original.to_dense().unwrap())
            );
            assert!(panels.hold(&original.to_dense().unwrap()) && !panels.hold(&matrix(-0.0)));
            assert_eq!(Panels::fingerprint(&original), Panels::fingerprint(&original.to_dense().unwrap()));
        }
    }

    #[test]
    fn panels_give_their_matrix_back_and_tell_it_from_another_by_one_bit() {
        check(|x| x);
        check(f16::from_f32);
        check(bf16::from_f32);
    }
}
