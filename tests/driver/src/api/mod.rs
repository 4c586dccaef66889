//! The exported functions, with the signatures of `cuda.h`.
//!
//! A pointer to one value is typed as an optional reference and an opaque pointer as a [`Handle`], which have the same
//! ABI. So only the functions that take strings, arrays or buffers are `unsafe`.

#![allow(non_snake_case, reason = "the names are those of the C API")]

pub mod device;
pub mod graph;
pub mod memory;
pub mod module;
pub mod stream;
pub mod tensor_map;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_uint};
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard};

use crate::driver::Driver;
pub use crate::driver::{Geometry, Handle};
use crate::status::{Error, Result};

/// A `CUresult`.
pub type Status = c_uint;
/// A pointer through which a function returns a value.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// The number of calls so far to the driver function `name`, with or without its `_v2`. The name `bytes` gives the
/// bytes now allocated on all devices instead.
///
/// # Safety
/// `name` must point to a NUL-terminated string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn standInCount(name: *const c_char) -> u64 {
    // SAFETY: the caller passes a NUL-terminated string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    if name == "bytes" {
        return Driver::lock().map_or(0, |driver| driver.allocated() as u64);
    }
    counts().get(name.trim_end_matches("_v2")).copied().unwrap_or(0)
}

fn counts() -> MutexGuard<'static, BTreeMap<&'static str, u64>> {
    static COUNTS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());
    COUNTS.lock().expect("a panic in an exported function aborts")
}

/// Counts a call to the function `name`, and runs its `body`.
fn call(name: &'static str, body: impl FnOnce() -> Result) -> Status {
    *counts().entry(name).or_default() += 1;
    body().map_or_else(|error| error as Status, |()| 0)
}

/// Like [`call`], for a function that returns a value through `out`.
fn produce<T>(name: &'static str, out: Out<T>, body: impl FnOnce() -> Result<T>) -> Status {
    call(name, || {
        out.ok_or(Error::InvalidValue)?.write(body()?);
        Ok(())
    })
}

/// Fails if `flags` has a bit that is not `known`.
fn check_flags(flags: impl Into<u64>, known: u64) -> Result {
    if flags.into() & !known == 0 { Ok(()) } else { Err(Error::InvalidValue) }
}

/// Writes as much of `text` as fits in a buffer, and a NUL. Returns the number of bytes before the NUL.
///
/// # Safety
/// `buffer` must be null or valid for writing `capacity` bytes.
unsafe fn write_string(buffer: *mut c_char, capacity: usize, text: &str) -> usize {
    if buffer.is_null() || capacity == 0 {
        return 0;
    }
    let len = text.len().min(capacity - 1);
    // SAFETY: `len + 1` is at most the capacity, and the caller's buffer cannot overlap a string of ours.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), len);
        buffer.add(len).write(0);
    }
    len
}
