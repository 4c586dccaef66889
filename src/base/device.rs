//! [`Device`]: where a tensor's elements are, and what memory on a GPU must be able to do.

use std::fmt;
use std::str::FromStr;

use super::{Array, Buffer, Error, Result, ensure, error};

/// Where a tensor's elements are. It parses from, and prints as, `cpu` or `cuda:0`. `cuda` alone is `cuda:0`.
///
/// An op runs on the GPU of its operands, and operands on the host follow them there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host.
    #[default]
    Cpu,
    /// The NVIDIA GPU that the driver gives this number. It needs the feature `cuda`.
    Cuda(usize),
}

impl Device {
    /// This device if it is a GPU, and otherwise `other`.
    pub(crate) fn or(self, other: Device) -> Device {
        if self == Device::Cpu { other } else { self }
    }

    /// Where work on operands from these devices runs. Two different GPUs are an error.
    #[inline]
    pub(crate) fn shared_by(devices: impl IntoIterator<Item = Device>) -> Result<Device> {
        let mut gpus = devices.into_iter().filter(|device| *device != Device::Cpu);
        let Some(first) = gpus.next() else { return Ok(Device::Cpu) };
        for other in gpus {
            ensure!(other == first, Device, "one tensor is on {first} and another on {other}; move one with `to`");
        }
        Ok(first)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu => f.pad("cpu"),
            Device::Cuda(number) => f.pad(&format!("cuda:{number}")),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Device> {
        let found = match name {
            "cpu" => Some(Device::Cpu),
            "cuda" => Some(Device::Cuda(0)),
            _ => name.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Device::Cuda),
        };
        found.ok_or_else(|| error!(Device, "{name:?} is no device; write cpu, cuda, or cuda:N for the GPU numbered N"))
    }
}

/// The owner of a buffer on a GPU. Each method takes an array in that buffer.
pub(crate) trait DeviceMemory: Send + Sync {
    fn device(&self) -> Device;

    /// The bytes of a dense array, on the host. It waits for the work that writes them.
    fn download(&self, array: &Array) -> Result<Buffer>;

    /// The elements in row-major order, in new memory of the same GPU.
    fn copy(&self, array: &Array) -> Result<Buffer>;
}
