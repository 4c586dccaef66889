//! [`Arguments`]: the values of one launch's parameters, as the driver takes them.

use std::ffi::{c_int, c_void};

use smallvec::SmallVec;

use super::context::Current;
use super::driver::EncodedMap;
use crate::base::Result;
use crate::program::cuda::{BOX_LENGTH, MATRIX_ALIGNMENT};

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

    /// Adds a [`TensorMap`](crate::program::cuda::TensorMap) with these values.
    pub fn add_tensor_map(
        &mut self,
        gpu: &Current,
        [address, length, lines, stride]: [u64; 4],
        box_lines: u32,
    ) -> Result<()> {
        const HALF_BYTES: u64 = 2;
        // The last axis reaches every offset that a coordinate can name.
        let (sizes, strides) =
            ([length, lines, 1 << 31], [stride, MATRIX_ALIGNMENT as u64].map(|own| own * HALF_BYTES));
        let (box_sizes, steps, mut map) = ([BOX_LENGTH as u32, box_lines, 1], [1; 3], EncodedMap::default());
        // SAFETY: it writes one map, and each list has an entry for each of three axes, but for the first's stride.
        let status = unsafe {
            (gpu.driver.for_hopper()?.encode_tensor_map)(
                &mut map,
                HALF_WORDS,
                3,
                address,
                sizes.as_ptr(),
                strides.as_ptr(),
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
