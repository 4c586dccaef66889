//! What a call may ask to know of each kernel that it launches, on any device.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::base::{DType, Result, bail};
use crate::graph::{Node, NodeNumber};
use crate::program::{Notes, Place, Sizes};

/// The launches on GPUs of the calls that carry it. Each is waited for, and timed by the GPU.
#[derive(Default)]
pub(crate) struct LaunchLog(Mutex<Vec<TimedLaunch>>);

pub(crate) struct TimedLaunch {
    /// The kernel's number in its program.
    pub kernel: usize,
    pub name: String,
    pub description: String,
    /// The user's calls that it computes.
    pub lines: Vec<String>,
    pub flops: f64,
    pub bytes: f64,
    pub started: Instant,
    pub duration: Duration,
}

impl LaunchLog {
    pub fn add(&self, launch: TimedLaunch) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(launch);
    }

    pub fn take(&self) -> Vec<TimedLaunch> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Scans what each kernel leaves in memory, and ends the call at the first NaN.
pub(crate) struct NanScan<'g> {
    /// Every node of the graph that is running.
    nodes: &'g [(usize, &'g Node)],
    found: OnceLock<StoredNan>,
}

/// The first NaN that a call stored.
pub(crate) struct StoredNan {
    /// The kernel that stored it, in words.
    pub launch: String,
    pub node: NodeNumber,
}

impl<'g> NanScan<'g> {
    pub fn new(nodes: &'g [(usize, &'g Node)]) -> NanScan<'g> {
        NanScan { nodes, found: OnceLock::new() }
    }

    pub fn found(&self) -> Option<&StoredNan> {
        self.found.get()
    }

    /// Scans the results of the kernel of this `number`, which has just run. `has_nan` looks at so many elements of a
    /// dtype in a place.
    #[cold]
    pub(super) fn scan(
        &self,
        number: usize,
        name: impl Fn() -> String,
        notes: &Notes,
        sizes: Sizes<'_>,
        has_nan: impl Fn(Place, DType, usize) -> Result<bool>,
    ) -> Result<()> {
        for &(node, place) in &notes.results {
            let ty = &self.nodes[node.index()].1.ty;
            let count = ty.count().evaluate_at(sizes.symbols).unwrap_or(0) as usize;
            if count > 0 && ty.dtype.is_float() && has_nan(place, ty.dtype, count)? {
                self.found.get_or_init(|| StoredNan { launch: format!("kernel {number} ({})", name()), node });
                bail!(NotANumber, "a kernel stored a NaN");
            }
        }
        Ok(())
    }
}
