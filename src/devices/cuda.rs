//! The NVIDIA GPU of each number.

use crate::base::{Array, Result};
use crate::program::cuda::Gpu;
use crate::runtime::cuda::{self, Context, MemoryUse};

pub(super) fn name(number: usize) -> Result<String> {
    Ok(Context::get(number)?.name().into())
}

/// The kinds of code that it runs, the best first.
pub(super) fn kinds(number: usize) -> Result<Vec<Gpu>> {
    Ok(Context::get(number)?.kinds().collect())
}

pub(super) fn synchronize(number: usize) -> Result<()> {
    Context::get(number)?.synchronize()
}

/// The bytes that are in use, and those that the driver has given.
pub(super) fn memory(number: usize) -> Result<(usize, usize)> {
    let MemoryUse { used, reserved } = cuda::memory_use(Context::get(number)?);
    Ok((used, reserved))
}

pub(super) fn release_unused(number: usize) -> Result<()> {
    cuda::release_unused(Context::get(number)?)
}

pub(super) fn upload(number: usize, dense: &Array) -> Result<Array> {
    cuda::upload(Context::get(number)?, dense)
}
