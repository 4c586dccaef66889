//! [`Joiner`]: makes an array of parts of others, with one loop for every dtype.

use std::ops::Range;

use super::{Array, Buffer, DType, Result, Sizes, element_count};

/// An array that is being filled in row-major order.
pub(crate) struct Joiner {
    dtype: DType,
    shape: Sizes,
    buffer: Buffer,
    /// In bytes.
    filled: usize,
}

impl Joiner {
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Joiner> {
        // SAFETY: `finish` gives the buffer out only once it is full.
        let buffer = unsafe { Buffer::uninit(element_count(shape)? * dtype.size_in_bytes()) }?;
        Ok(Joiner { dtype, shape: Sizes::from_slice(shape), buffer, filled: 0 })
    }

    /// Appends some `elements` of a dense `source`. Panics unless they are of its dtype, and there is room.
    pub fn append(&mut self, source: &Array, elements: Range<usize>) {
        let width = self.dtype.size_in_bytes();
        let part = &source.bytes()[elements.start * width..elements.end * width];
        assert!(source.dtype() == self.dtype && part.len() <= self.buffer.len() - self.filled);
        // SAFETY: nothing else has the buffer, which has room for the part after what is filled.
        unsafe { self.buffer.as_ptr().add(self.filled).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        self.filled += part.len();
    }

    /// Panics unless it is full.
    pub fn finish(self) -> Array {
        assert_eq!(self.filled, self.buffer.len());
        // SAFETY: the buffer is aligned, and has been filled with elements of this dtype.
        unsafe { Array::from_buffer(self.dtype, self.shape, self.buffer) }
    }
}
