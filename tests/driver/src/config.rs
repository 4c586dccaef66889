//! The machine to imitate, as the environment describes it.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;

/// The settings, read from the environment on first use.
pub static CONFIG: LazyLock<Config> = LazyLock::new(|| Config {
    devices: setting("STAND_IN_DEVICES", 2),
    capability: setting("STAND_IN_CAPABILITY", Version(9, 0)),
    multiprocessors: setting("STAND_IN_MULTIPROCESSORS", 132),
    driver_version: setting("STAND_IN_DRIVER_VERSION", 12080),
    memory: setting("STAND_IN_MEMORY", 4 << 30),
    seed: setting("STAND_IN_SEED", 0),
    dump: std::env::var_os("STAND_IN_DUMP").filter(|folder| !folder.is_empty()).map(PathBuf::from),
});

/// The shared memory in bytes that a block may have without opting in to more.
pub const DEFAULT_SHARED_LIMIT: u32 = 48 << 10;

/// What the driver and its identical devices look like.
pub struct Config {
    pub devices: usize,
    pub capability: Version,
    pub multiprocessors: u32,
    /// 1000 times the major version of CUDA plus 10 times the minor one.
    pub driver_version: u32,
    /// Bytes per device.
    pub memory: usize,
    /// Picks the order of blocks, warps and graph nodes.
    pub seed: u64,
    /// The folder that receives a copy of each module.
    pub dump: Option<PathBuf>,
}

impl Config {
    /// The most shared memory in bytes that a block may opt in to.
    pub fn shared_limit(&self) -> u32 {
        let kilobytes = match self.capability {
            Version(..=6, _) => 48,
            Version(7, 5) => 64,
            Version(7, _) => 96,
            Version(8, 0 | 7) => 163,
            Version(9..=11, _) => 227,
            _ => 99,
        };
        kilobytes << 10
    }

    /// The newest PTX ISA that the driver reads. The ISA's numbers trail CUDA's by four major versions.
    pub fn newest_isa(&self) -> Version {
        Version((self.driver_version / 1000).saturating_sub(4), self.driver_version % 1000 / 10)
    }
}

/// A major and a minor number, of a compute capability or of the PTX ISA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl FromStr for Version {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (major, minor) = text.split_once('.').ok_or(())?;
        Ok(Self(major.parse().map_err(drop)?, minor.parse().map_err(drop)?))
    }
}

/// Panics on a malformed value, since falling back on the default would test another machine than was asked for.
fn setting<T: FromStr>(name: &str, default: T) -> T {
    match std::env::var(name) {
        Ok(text) if !text.is_empty() => text.parse().unwrap_or_else(|_| panic!("cannot parse {name}={text}")),
        _ => default,
    }
}
