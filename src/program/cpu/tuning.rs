//! What autotuning may choose for a kernel.

use std::fmt;

use crate::base::PANEL;

/// The panels in the GEMM's widest tile.
pub(crate) const MOST_PANELS: usize = 3;

/// What autotuning found fastest for calls with about this many rows, on this many threads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tuning {
    pub rows: usize,
    pub threads: usize,
    pub choice: Choice,
}

/// Departures from the rules by which a kernel is cut up. None changes a result.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Choice {
    /// How often the rows of a block are doubled, or if negative, halved.
    pub doublings: i8,
    pub sharing: Option<Sharing>,
    /// The width of the GEMM's tiles.
    pub panels: Option<u8>,
}

/// How threads share a kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sharing {
    /// The caller does it all.
    Alone,
    /// Each takes blocks of rows through every stage.
    ByBlocks,
    /// They share each stage, by columns too, and meet after it.
    ByStage,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sharing = self.sharing.map(|sharing| match sharing {
            Sharing::Alone => "one thread".to_string(),
            Sharing::ByBlocks => "shared by blocks".to_string(),
            Sharing::ByStage => "shared by stage".to_string(),
        });
        let blocks =
            (self.doublings != 0).then(|| format!("blocks of {} times the rows", f64::from(self.doublings).exp2()));
        let tiles = self.panels.map(|panels| format!("tiles of {} columns", usize::from(panels) * PANEL));
        let parts: Vec<String> = [sharing, blocks, tiles].into_iter().flatten().collect();
        if parts.is_empty() { f.write_str("no change") } else { f.write_str(&parts.join(", ")) }
    }
}
