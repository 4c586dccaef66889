//! Initialization, devices and contexts.

use std::ffi::{c_char, c_int, c_uint};

use super::{Handle, Out, Status, call, check_flags, produce, write_string};
use crate::config::{CONFIG, DEFAULT_SHARED_LIMIT};
use crate::driver::Driver;
use crate::status::{self, Error};

const MAX_SHARED_MEMORY_PER_BLOCK: c_uint = 8;
const MULTIPROCESSOR_COUNT: c_uint = 16;
const COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
const COMPUTE_CAPABILITY_MINOR: c_uint = 76;
const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_uint = 97;

/// Initializes the driver. Nearly every other function fails before this one has succeeded.
#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: c_uint) -> Status {
    call("cuInit", || check_flags(flags, 0).and_then(|()| Driver::initialize()))
}

/// Gives `STAND_IN_DRIVER_VERSION`.
#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Status {
    produce("cuDriverGetVersion", version, || Ok(CONFIG.driver_version as c_int))
}

/// Gives the static name of a status, or null and an error if the stand-in never returns that status.
#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(code: Status, name: Out<*const c_char>) -> Status {
    call("cuGetErrorName", || {
        let name = name.ok_or(Error::InvalidValue)?.write(std::ptr::null());
        *name = status::name(code).ok_or(Error::InvalidValue)?.as_ptr();
        Ok(())
    })
}

/// Gives `STAND_IN_DEVICES`.
#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Status {
    produce("cuDeviceGetCount", count, || Driver::lock().map(|_| CONFIG.devices as c_int))
}

/// Gives the device with an ordinal, which is that ordinal.
#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> Status {
    produce("cuDeviceGet", device, || Driver::lock()?.device(ordinal).map(|_| ordinal))
}

/// Gives a name that contains "stand-in".
///
/// # Safety
/// `name` must be null or valid for writing `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: c_int) -> Status {
    call("cuDeviceGetName", || {
        Driver::lock()?.device(device)?;
        if name.is_null() || capacity <= 0 {
            return Err(Error::InvalidValue);
        }
        // SAFETY: the caller's buffer has this capacity.
        unsafe { write_string(name, capacity as usize, "CPU stand-in for a GPU") };
        Ok(())
    })
}

/// Gives the compute capability, the number of multiprocessors or a limit of shared memory.
#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(value: Out<c_int>, attribute: c_uint, device: c_int) -> Status {
    produce("cuDeviceGetAttribute", value, || {
        Driver::lock()?.device(device)?;
        let value = match attribute {
            MAX_SHARED_MEMORY_PER_BLOCK => DEFAULT_SHARED_LIMIT,
            MULTIPROCESSOR_COUNT => CONFIG.multiprocessors,
            COMPUTE_CAPABILITY_MAJOR => CONFIG.capability.0,
            COMPUTE_CAPABILITY_MINOR => CONFIG.capability.1,
            MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => CONFIG.shared_limit(),
            _ => return Err(Error::NotSupported.report(format_args!("unsupported device attribute {attribute}"))),
        };
        Ok(value as c_int)
    })
}

/// Gives the one context of a device. It lasts as long as the process.
#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: c_int) -> Status {
    produce("cuDevicePrimaryCtxRetain", context, || {
        let driver = Driver::lock()?;
        Ok(driver.primary_context(driver.device(device)?))
    })
}

/// Makes a context current on the calling thread.
#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    call("cuCtxPushCurrent", || Driver::lock()?.push_context(context))
}

/// Undoes the calling thread's last push. `context` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Status {
    call("cuCtxPopCurrent", || {
        let popped = Driver::lock()?.pop_context()?;
        if let Some(context) = context {
            context.write(popped);
        }
        Ok(())
    })
}
