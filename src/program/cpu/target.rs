//! The instruction sets that code is built for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::base::{Error, Result, ensure, error};

/// An instruction set. It parses from, and prints as, `x86-64-v2`, `x86-64-v3`, `x86-64-v4` or `aarch64`.
///
/// Of two targets of one architecture, the greater is the faster. Otherwise their order means nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Target {
    /// SSE4.2: 128-bit vectors.
    #[serde(rename = "x86-64-v2")]
    X86_64V2,
    /// AVX2 and FMA: 256-bit vectors.
    #[serde(rename = "x86-64-v3")]
    X86_64V3,
    /// AVX-512: 512-bit vectors.
    #[serde(rename = "x86-64-v4")]
    X86_64V4,
    /// NEON: 128-bit vectors.
    #[serde(rename = "aarch64")]
    Aarch64,
}

impl Target {
    pub(crate) const ALL: [Target; 4] = [Target::X86_64V2, Target::X86_64V3, Target::X86_64V4, Target::Aarch64];

    /// The best target that this machine runs.
    pub fn host() -> Result<Target> {
        Target::best_of(Target::ALL)
    }

    /// Every target that this machine runs, the best last.
    pub fn supported() -> Vec<Target> {
        Target::ALL.into_iter().filter(|target| target.missing_features().is_empty()).collect()
    }

    /// The best of `targets` that this machine runs. The error names what each one lacks.
    pub(crate) fn best_of(targets: impl IntoIterator<Item = Target> + Clone) -> Result<Target> {
        targets.clone().into_iter().filter(|target| target.missing_features().is_empty()).max().ok_or_else(|| {
            let lacks = |target: Target| format!("{target} needs {}", target.missing_features().join(", "));
            let reasons: Vec<String> = targets.into_iter().map(lacks).collect();
            error!(Target, "this machine runs none of the targets: {}", reasons.join("; "))
        })
    }

    pub(crate) fn check_supported(self) -> Result<()> {
        let missing = self.missing_features();
        ensure!(missing.is_empty(), Target, "{self} needs {}, which this machine lacks", missing.join(", "));
        Ok(())
    }

    fn name(self) -> &'static str {
        match self {
            Target::X86_64V2 => "x86-64-v2",
            Target::X86_64V3 => "x86-64-v3",
            Target::X86_64V4 => "x86-64-v4",
            Target::Aarch64 => "aarch64",
        }
    }

    #[cfg(target_arch = "x86_64")]
    fn missing_features(self) -> Vec<&'static str> {
        macro_rules! levels {
            ($($level:ident: [$($feature:tt)*];)*) => {
                [$($((Target::$level, $feature, std::is_x86_feature_detected!($feature))),*),*]
            };
        }
        if self == Target::Aarch64 {
            return vec!["an aarch64 CPU"];
        }
        let features = levels! {
            X86_64V2: ["sse3" "ssse3" "sse4.1" "sse4.2" "popcnt"];
            X86_64V3: ["avx" "avx2" "fma" "f16c" "bmi1" "bmi2" "lzcnt"];
            X86_64V4: ["avx512f" "avx512dq" "avx512bw" "avx512vl"];
        };
        features.into_iter().filter(|&(level, _, present)| level <= self && !present).map(|(_, name, _)| name).collect()
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn missing_features(self) -> Vec<&'static str> {
        match self {
            Target::Aarch64 if cfg!(all(target_arch = "aarch64", target_endian = "little")) => Vec::new(),
            Target::Aarch64 => vec!["a little-endian aarch64 CPU"],
            Target::X86_64V2 | Target::X86_64V3 | Target::X86_64V4 => vec!["an x86-64 CPU"],
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Target> {
        let found = Target::ALL.into_iter().find(|target| target.name() == name);
        found.ok_or_else(|| {
            error!(Target, "{name:?} is not one of the targets {}", Target::ALL.map(Target::name).join(", "))
        })
    }
}
