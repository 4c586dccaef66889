//! Tensor maps.

use std::ffi::c_int;
use std::slice::from_raw_parts;

use super::{Out, Status, produce};
use crate::machine::{Axis, ELEMENT_BYTES, MOST_AXES, TensorMap};
use crate::status::Error;

/// A `CUtensorMap`.
#[repr(C, align(64))]
pub struct Encoded([u64; 16]);

/// Describes a tensor to the copy engine. It must have 16-bit elements, and boxes whose lines are 128 bytes, swizzled,
/// with zeros outside.
///
/// # Safety
/// Each list must have an entry for each of `rank` axes, but for the first's stride.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: Out<Encoded>,
    data_type: c_int,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    box_sizes: *const u32,
    steps: *const u32,
    interleave: c_int,
    swizzle: c_int,
    promotion: c_int,
    fill: c_int,
) -> Status {
    produce("cuTensorMapEncodeTiled", map, || {
        let (1 | 6 | 9, 1..=MOST_AXES, 0, 3, 0..=3, 0) =
            (data_type, rank as usize, interleave, swizzle, promotion, fill)
        else {
            return Err(Error::NotSupported.report("unsupported kind of tensor map"));
        };
        let count = rank as usize;
        // SAFETY: the lists have these lengths.
        let (sizes, strides, box_sizes, steps) = unsafe {
            (
                from_raw_parts(sizes, count),
                from_raw_parts(strides, count - 1),
                from_raw_parts(box_sizes, count),
                from_raw_parts(steps, count),
            )
        };
        if box_sizes[0] != 64 || steps.iter().any(|&step| step != 1) {
            return Err(Error::NotSupported.report("unsupported box of a tensor map"));
        }
        let is_valid = address.is_multiple_of(16)
            && sizes.iter().all(|size| (1..=1 << 32).contains(size))
            && strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40)
            && box_sizes.iter().all(|size| (1..=256).contains(size));
        if !is_valid {
            return Err(
                Error::InvalidValue.report(format_args!("no tensor map has {sizes:?} and {strides:?} at {address:#x}"))
            );
        }
        let mut axes = [Axis { size: 1, stride: 0, box_size: 1 }; MOST_AXES];
        for (number, &stride) in [ELEMENT_BYTES].iter().chain(strides).enumerate() {
            axes[number] = Axis { size: sizes[number], stride, box_size: box_sizes[number].into() };
        }
        Ok(Encoded(TensorMap { address, rank: rank.into(), axes }.encode()))
    })
}
