//! [`Pinned`]: memory of the host that a GPU can reach.

use super::context::{Context, Current};
use crate::base::Result;

/// With this flag kernels can address the memory too. On every supported system they use the host's own address.
const DEVICE_MAP: u32 = 2;

pub(super) struct Pinned {
    context: &'static Context,
    start: *mut u8,
}

// SAFETY: it owns plain bytes.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(gpu: &Current, bytes: usize) -> Result<Pinned> {
        let mut start = std::ptr::null_mut();
        // SAFETY: it writes one address.
        let status = unsafe { (gpu.driver.allocate_pinned)(&mut start, bytes, DEVICE_MAP) };
        gpu.driver.check(status, "pin memory of the host")?;
        Ok(Pinned { context: gpu.context, start })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Ok(gpu) = self.context.enter() {
            let _ = gpu.synchronize();
            // SAFETY: the driver gave this address, and the work that used it has ended.
            let _ = unsafe { (gpu.driver.free_pinned)(self.start) };
        }
    }
}
