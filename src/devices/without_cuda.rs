//! What a build without the feature `cuda` says of any GPU.

pub(super) use {missing as kinds, missing as name, missing as release_unused, missing as synchronize};

use crate::base::{Array, Result, bail};

pub(super) fn missing<T>(number: usize) -> Result<T> {
    bail!(Device, "cuda:{number} needs tracekiln's feature `cuda`; enable it in Cargo.toml")
}

pub(super) fn memory(number: usize) -> Result<(usize, usize)> {
    missing(number)
}

pub(super) fn upload(number: usize, _: &Array) -> Result<Array> {
    missing(number)
}
