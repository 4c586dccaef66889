//! Allocation, and the checks that copies get when they are called.

use super::{Driver, Handle};
use crate::config::CONFIG;
use crate::memory::{Place, Violation};
use crate::status::{Error, Result};

/// Pinning more than this at once fails, as it would on a machine with that much memory.
const PINNED_LIMIT: usize = 16 << 30;

impl Driver {
    pub fn allocate(&mut self, device: usize, len: usize) -> Result<u64> {
        if len == 0 {
            return Err(Error::InvalidValue);
        }
        if len > self.available(device) {
            return Err(Error::OutOfMemory);
        }
        self.devices[device].allocated += len;
        Ok(self.memory.allocate(len, Place::Device(device)))
    }

    /// Frees device memory after the work of its device has run. A failed context still frees, and returns its error.
    pub fn free(&mut self, address: u64) -> Result {
        match self.memory.place_of_start(address) {
            Some(Place::Device(device)) => {
                let health = self.synchronize_device(device);
                self.devices[device].allocated -= self.memory.free(address);
                health
            }
            None if address == 0 => Ok(()),
            _ => Err(Error::InvalidValue.report(format_args!("{address:#x} is not a live device allocation"))),
        }
    }

    pub fn allocate_pinned(&mut self, len: usize, mapped: bool) -> Result<u64> {
        match len {
            0 => Err(Error::InvalidValue),
            PINNED_LIMIT.. => Err(Error::OutOfMemory),
            _ => Ok(self.memory.allocate(len, Place::Pinned { mapped })),
        }
    }

    /// Frees pinned memory after the work of every device has run, and returns the error of the current `device`.
    pub fn free_pinned(&mut self, device: usize, address: u64) -> Result {
        match self.memory.place_of_start(address) {
            Some(Place::Pinned { .. }) => {
                self.drain(|_, _| true);
                self.memory.free(address);
                self.health(device)
            }
            None if address == 0 => Ok(()),
            _ => Err(Error::InvalidValue.report(format_args!("{address:#x} is not a live pinned allocation"))),
        }
    }

    /// The bytes that a device can still allocate.
    pub fn available(&self, device: usize) -> usize {
        CONFIG.memory - self.devices[device].allocated
    }

    /// The bytes allocated on all devices together.
    pub fn allocated(&self) -> usize {
        self.devices.iter().map(|device| device.allocated).sum()
    }

    /// Checks that one allocation holds the device side of a copy, and that it is on no other than the given device.
    pub fn check_range(&mut self, address: u64, len: usize, device: Option<usize>) -> Result {
        let violation = match self.memory.place(address, len) {
            Ok(Place::Device(owner)) if device.is_some_and(|device| device != owner) => Violation::OtherDevice(owner),
            Ok(_) => return Ok(()),
            Err(violation) => violation,
        };
        Err(Error::InvalidValue.report(format_args!("a copy or fill of {len} bytes at {address:#x} {violation}")))
    }

    /// Whether the host side of a copy is pinned. It is an error for it to be partly so, or to be device memory.
    pub fn is_pinned(&mut self, address: u64, len: usize) -> Result<bool> {
        match self.memory.place(address, 1) {
            Ok(Place::Pinned { .. }) => self.check_range(address, len, None).map(|()| true),
            Err(_) if address != 0 => Ok(false),
            _ => Err(Error::InvalidValue.report(format_args!("{address:#x} is not a host address"))),
        }
    }

    /// Waits for a stream and then passes `sink` the pieces of a range, each with its position.
    pub fn download(
        &mut self,
        device: usize,
        stream: Handle,
        from: u64,
        len: usize,
        sink: impl FnMut(usize, &[u8]),
    ) -> Result {
        self.synchronize_stream(device, stream)?;
        self.devices[device].failure = self.memory.download(from, len, sink).map_err(report_copy).err();
        self.health(device)
    }
}

/// Reports a copy or fill that failed while it ran.
pub fn report_copy((address, violation): (u64, Violation)) -> Error {
    violation.error().report(format_args!("a copy or fill at {address:#x} {violation}"))
}
