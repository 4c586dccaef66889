//! Allocation, copies and fills.

use std::ffi::{c_uint, c_void};

use super::{Handle, Out, Status, call, check_flags, produce};
use crate::config::CONFIG;
use crate::driver::{Driver, Work};
use crate::status::{Error, Result};

const HOST_PORTABLE: c_uint = 1;
const HOST_DEVICE_MAP: c_uint = 2;
const HOST_WRITE_COMBINED: c_uint = 4;

/// Allocates unset memory on the current device.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<u64>, len: usize) -> Status {
    produce("cuMemAlloc", address, || {
        let (mut driver, device) = Driver::lock_current()?;
        driver.allocate(device, len)
    })
}

/// Runs the work of the allocation's device, then frees the allocation.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> Status {
    call("cuMemFree", || Driver::lock_current()?.0.free(address))
}

/// Gives the free and the total bytes of the current device. Either pointer may be null.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    call("cuMemGetInfo", || {
        let (driver, device) = Driver::lock_current()?;
        for (out, bytes) in [(free, driver.available(device)), (total, CONFIG.memory)] {
            if let Some(out) = out {
                out.write(bytes);
            }
        }
        Ok(())
    })
}

/// Allocates pinned memory. With `CU_MEMHOSTALLOC_DEVICEMAP`, kernels may use the same pointer.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostAlloc(pointer: Out<*mut c_void>, len: usize, flags: c_uint) -> Status {
    produce("cuMemHostAlloc", pointer, || {
        let (mut driver, _) = Driver::lock_current()?;
        check_flags(flags, (HOST_PORTABLE | HOST_DEVICE_MAP | HOST_WRITE_COMBINED).into())?;
        let address = driver.allocate_pinned(len, flags & HOST_DEVICE_MAP != 0)?;
        Ok(std::ptr::with_exposed_provenance_mut(address as usize))
    })
}

/// Runs all work, then frees pinned memory.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(pointer: *mut c_void) -> Status {
    call("cuMemFreeHost", || {
        let (mut driver, device) = Driver::lock_current()?;
        driver.free_pinned(device, pointer.addr() as u64)
    })
}

/// Queues a copy to the current device. Pageable memory is read now, and pinned memory when the copy runs.
///
/// # Safety
/// `from` must be valid for reading `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, len: usize, stream: Handle) -> Status {
    transfer("cuMemcpyHtoDAsync", len, |driver, device| {
        driver.check_range(to, len, Some(device))?;
        let work = if driver.is_pinned(from.addr() as u64, len)? {
            Work::Copy { to, from: from.addr() as u64, len }
        } else {
            // SAFETY: the caller's buffer has `len` bytes.
            Work::Upload { to, bytes: unsafe { std::slice::from_raw_parts(from.cast(), len) }.to_vec() }
        };
        driver.submit(device, stream, work)
    })
}

/// Queues a copy from the current device to pinned memory, or waits for the stream and copies to pageable memory.
///
/// # Safety
/// `to` must be valid for writing `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, len: usize, stream: Handle) -> Status {
    transfer("cuMemcpyDtoHAsync", len, |driver, device| {
        driver.check_range(from, len, Some(device))?;
        if driver.is_pinned(to.addr() as u64, len)? {
            return driver.submit(device, stream, Work::Copy { to: to.addr() as u64, from, len });
        }
        driver.download(device, stream, from, len, |position, piece| {
            // SAFETY: every piece lies within the `len` bytes of the caller's buffer, which is not memory of ours.
            unsafe { to.cast::<u8>().add(position).copy_from_nonoverlapping(piece.as_ptr(), piece.len()) }
        })
    })
}

/// Queues a copy between ranges that do not overlap. As under unified addressing, they may be on any devices.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) -> Status {
    transfer("cuMemcpyDtoDAsync", len, |driver, device| {
        driver.check_range(to, len, None)?;
        driver.check_range(from, len, None)?;
        if (1..len as u64).contains(&to.abs_diff(from)) {
            return Err(Error::InvalidValue.report(format_args!("a copy from {from:#x} to {to:#x} overlaps itself")));
        }
        driver.submit(device, stream, Work::Copy { to, from, len })
    })
}

/// Queues a fill of memory on the current device.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(to: u64, value: u8, len: usize, stream: Handle) -> Status {
    transfer("cuMemsetD8Async", len, |driver, device| {
        driver.check_range(to, len, Some(device))?;
        driver.submit(device, stream, Work::Fill { to, value, len })
    })
}

/// Runs the `body` of a copy or fill on the current device. One of no bytes succeeds whatever its addresses are.
fn transfer(name: &'static str, len: usize, body: impl FnOnce(&mut Driver, usize) -> Result) -> Status {
    call(name, || {
        let (mut driver, device) = Driver::lock_current()?;
        if len == 0 { Ok(()) } else { body(&mut driver, device) }
    })
}
