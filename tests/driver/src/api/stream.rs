//! Streams and events.

use std::ffi::c_uint;

use super::{Handle, Out, Status, call, check_flags, produce};
use crate::driver::Driver;

const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_BLOCKING_SYNC: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;

/// Creates a stream in the current context.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: c_uint) -> Status {
    produce("cuStreamCreate", stream, || {
        let (mut driver, device) = Driver::lock_current()?;
        check_flags(flags, STREAM_NON_BLOCKING.into())?;
        Ok(driver.create_stream(device, flags & STREAM_NON_BLOCKING == 0))
    })
}

/// Runs the work of a stream, and fails if any work of its context has.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    call("cuStreamSynchronize", || {
        let (mut driver, device) = Driver::lock_current()?;
        driver.synchronize_stream(device, stream)
    })
}

/// Creates an event in the current context.
#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: Out<Handle>, flags: c_uint) -> Status {
    produce("cuEventCreate", event, || {
        let (mut driver, device) = Driver::lock_current()?;
        check_flags(flags, (EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING).into())?;
        Ok(driver.create_event(device, flags & EVENT_DISABLE_TIMING == 0))
    })
}

/// Places an event after the work now in a stream.
#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    call("cuEventRecord", || {
        let (mut driver, device) = Driver::lock_current()?;
        driver.record_event(device, event, stream)
    })
}

/// Runs the work before an event, and fails if any work of its context has.
#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    call("cuEventSynchronize", || Driver::lock()?.synchronize_event(event))
}

/// Gives the time between two events, both of which must have been waited for.
#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    produce("cuEventElapsedTime", milliseconds, || Driver::lock()?.elapsed_milliseconds(start, end))
}

/// Destroys an event without waiting for it.
#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    call("cuEventDestroy", || Driver::lock()?.events.remove(event).map(drop))
}
