//! Tensor maps.

use std::ffi::c_int;

use super::{Out, Status, produce};
use crate::machine::TensorMap;
use crate::status::Error;

/// A `CUtensorMap`.
#[repr(C, align(64))]
pub struct Encoded([u64; 16]);

/// Describes a tensor to the copy engine. It must have three axes of 16-bit elements, and boxes whose lines are 128 bytes,
/// swizzled, with zeros outside.
#[unsafe(no_mangle)]
pub extern "C" fn cuTensorMapEncodeTiled(
    map: Out<Encoded>,
    data_type: c_int,
    rank: u32,
    address: u64,
    sizes: Option<&[u64; 3]>,
    strides: Option<&[u64; 2]>,
    box_sizes: Option<&[u32; 3]>,
    steps: Option<&[u32; 3]>,
    interleave: c_int,
    swizzle: c_int,
    promotion: c_int,
    fill: c_int,
) -> Status {
    produce("cuTensorMapEncodeTiled", map, || {
        let (1 | 6 | 9, 3, 0, 3, 0..=3, 0) = (data_type, rank, interleave, swizzle, promotion, fill) else {
            return Err(Error::NotSupported.report("unsupported kind of tensor map"));
        };
        let (Some(&sizes), Some(&strides), Some(&[64, box_lines, 1]), Some([1, 1, 1])) =
            (sizes, strides, box_sizes, steps)
        else {
            return Err(Error::NotSupported.report("unsupported box of a tensor map"));
        };
        let is_valid = address.is_multiple_of(16)
            && sizes.iter().all(|size| (1..=1 << 32).contains(size))
            && strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40)
            && (1..=256).contains(&box_lines);
        if !is_valid {
            return Err(
                Error::InvalidValue.report(format_args!("no tensor map has {sizes:?} and {strides:?} at {address:#x}"))
            );
        }
        Ok(Encoded(TensorMap { address, sizes, strides, box_lines: box_lines.into() }.encode()))
    })
}
