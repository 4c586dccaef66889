//! Memory for the tensors that a plan makes, from those that it has released where it can.

use rustc_hash::FxHashMap;

use crate::base::{Array, Buffer, DType, Result, Sizes};

/// Allocators map anything this large afresh each time, and small pages would fault by the thousand.
const MAPPED_FROM: usize = 32 << 20;

/// Tensors that a plan has released, and that nothing else holds, by their dtype and their number of elements. With
/// them, a function that replaces its state reuses most of the old state's memory.
#[derive(Default)]
pub(super) struct Spares(Option<FxHashMap<(DType, usize), Shelf>>);

#[derive(Default)]
struct Shelf {
    arrays: Vec<Array>,
    /// How many the call in hand has asked for.
    wanted: usize,
}

impl Spares {
    pub fn release(&mut self, mut array: Array) {
        if array.is_exclusive() {
            self.0.get_or_insert_default().entry((array.dtype(), array.len())).or_default().arrays.push(array);
        }
    }

    /// Ends a call. It keeps what another like it could use, and returns whether that is anything.
    #[inline]
    pub fn trim(&mut self) -> bool {
        self.0.as_mut().is_some_and(|shelves| {
            shelves.retain(|_, shelf| {
                shelf.arrays.truncate(std::mem::take(&mut shelf.wanted));
                !shelf.arrays.is_empty()
            });
            !shelves.is_empty()
        })
    }

    /// # Safety
    /// Each element must be written before it is read.
    #[inline]
    pub unsafe fn allocate(&mut self, dtype: DType, shape: Sizes) -> Result<Array> {
        let count = shape.iter().product::<usize>();
        if let Some(shelves) = &mut self.0 {
            let shelf = shelves.entry((dtype, count)).or_default();
            shelf.wanted += 1;
            if let Some(spare) = shelf.arrays.pop() {
                return spare.reshape(&shape);
            }
        }
        let bytes = count * dtype.size_in_bytes();
        // SAFETY: the buffer is aligned, has room for the shape, and each element is written before it is read.
        unsafe {
            let buffer = if bytes < MAPPED_FROM { Buffer::uninit(bytes) } else { Buffer::long_lived(bytes) };
            Ok(Array::from_buffer(dtype, shape, buffer?))
        }
    }
}
