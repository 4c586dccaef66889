//! [`Arguments`]: the values of one launch's parameters, as the driver takes them.

use std::ffi::{c_int, c_void};

use smallvec::SmallVec;

use super::context::Current;
use super::driver::EncodedMap;
use crate::base::Result;
use crate::program::SizeId;
use crate::program::cuda::{BOX_LENGTH, MATRIX_ALIGNMENT, TensorMap};

/// Values of `CUtensorMapDataType`, `CUtensorMapInterleave`, `CUtensorMapSwizzle`, `CUtensorMapL2promotion` and
/// `CUtensorMapFloatOOBfill`.
const HALF_WORDS: c_int = 1;
const NOT_INTERLEAVED: c_int = 0;
const SWIZZLED_IN_128_BYTES: c_int = 3;
const FETCHED_IN_128_BYTES: c_int = 2;
const ZEROS_OUTSIDE: c_int = 0;

#[derive(Default)]
pub(super) struct Arguments {
    pub words: SmallVec<[u64; 16]>,
    tensor_maps: Vec<EncodedMap>,
}

impl Arguments {
    pub fn of_words(words: impl IntoIterator<Item = u64>) -> Arguments {
        Arguments { words: words.into_iter().collect(), tensor_maps: Vec::new() }
    }

    /// Adds a tensor map, whose place and sizes have these values.
    pub fn add_tensor_map(
        &mut self,
        gpu: &Current,
        &TensorMap { box_lines, is_permuted, .. }: &TensorMap<SizeId>,
        [address, length, lines, stride]: [u64; 4],
    ) -> Result<()> {
        const HALF_BYTES: u64 = 2;
        const MOST_AXES: usize = 5;
        // The size of each axis, its stride, and the size of the box along it.
        let of_lines: &[(u64, u64, u32)] = if is_permuted {
            &[(2, stride, 2), (lines / 8, 8 * stride, box_lines / 8), (4, 2 * stride, 4)]
        } else {
            &[(lines, stride, box_lines)]
        };
        // The last axis reaches every offset that a coordinate can name.
        let (first, last) = ((length, 1, BOX_LENGTH as u32), (1 << 31, MATRIX_ALIGNMENT as u64, 1));
        let (mut sizes, mut strides, mut box_sizes) = ([0; MOST_AXES], [0; MOST_AXES], [0; MOST_AXES]);
        for (axis, &(size, stride, box_size)) in [first].iter().chain(of_lines).chain([&last]).enumerate() {
            (sizes[axis], strides[axis], box_sizes[axis]) = (size, stride * HALF_BYTES, box_size);
        }
        let (steps, mut map) = ([1; MOST_AXES], EncodedMap::default());
        // SAFETY: it writes one map, and each list has an entry for each axis, but for the first's stride.
        let status = unsafe {
            (gpu.driver.for_hopper()?.encode_tensor_map)(
                &mut map,
                HALF_WORDS,
                2 + of_lines.len() as u32,
                address,
                sizes.as_ptr(),
                strides[1..].as_ptr(),
                box_sizes.as_ptr(),
                steps.as_ptr(),
                NOT_INTERLEAVED,
                SWIZZLED_IN_128_BYTES,
                FETCHED_IN_128_BYTES,
                ZEROS_OUTSIDE,
            )
        };
        self.tensor_maps.push(map);
        gpu.driver.check(status, "describe a matrix")
    }

    /// A pointer to each. The driver only reads through them.
    pub fn pointers(&self) -> SmallVec<[*mut c_void; 16]> {
        fn pointer_to<T>(value: &T) -> *mut c_void {
            std::ptr::from_ref(value).cast_mut().cast()
        }
        self.words.iter().map(pointer_to).chain(self.tensor_maps.iter().map(pointer_to)).collect()
    }
}
