//! The kinds of GPU that code is built for.

use std::fmt;
use std::str::FromStr;

use crate::base::{Error, Result, error};

/// A kind of NVIDIA GPU. It parses from, and prints as, `sm_80` or `sm_90a`.
///
/// Where a GPU runs two kinds, the greater is the faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Gpu {
    // The numbers leave room for the kinds in between.
    /// Ampere, and every later GPU.
    Sm80 = 800,
    /// Hopper alone: the H100 and the H200.
    Sm90a = 901,
}

impl Gpu {
    pub(crate) const ALL: [Gpu; 2] = [Gpu::Sm80, Gpu::Sm90a];

    /// Whether its code runs on a GPU of this compute capability, under a driver for this version of CUDA. Both are a
    /// major and a minor number.
    pub(crate) fn runs_on(self, capability: (i32, i32), driver: (i32, i32)) -> bool {
        driver >= self.oldest_driver()
            && match self {
                Gpu::Sm80 => capability >= (8, 0),
                Gpu::Sm90a => capability == (9, 0),
            }
    }

    /// The first version of CUDA whose driver has all that its code and the runtime use.
    pub(crate) fn oldest_driver(self) -> (i32, i32) {
        match self {
            Gpu::Sm80 => (12, 0),
            Gpu::Sm90a => (12, 3),
        }
    }

    /// The first lines of a module, with the oldest version of PTX that serves.
    pub(crate) fn ptx_header(self) -> String {
        let version = if self == Gpu::Sm80 { "7.1" } else { "8.0" };
        format!(".version {version}\n.target {self}\n.address_size 64\n")
    }

    fn name(self) -> &'static str {
        match self {
            Gpu::Sm80 => "sm_80",
            Gpu::Sm90a => "sm_90a",
        }
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Gpu {
    type Err = Error;

    fn from_str(name: &str) -> Result<Gpu> {
        let found = Gpu::ALL.into_iter().find(|gpu| gpu.name() == name);
        found.ok_or_else(|| error!(Target, "{name:?} is not one of the GPUs {}", Gpu::ALL.map(Gpu::name).join(", ")))
    }
}
