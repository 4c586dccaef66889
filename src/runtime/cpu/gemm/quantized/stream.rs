//! Fetches a tile's panels ahead of the loop that reads them.

use crate::base::LINE;
use crate::runtime::cpu::caches::prefetch;

/// How far ahead each panel is fetched, in bytes. Half as far gave a Zen 5 a little less of its bandwidth, and a quarter
/// much less. Twice as far wastes too much at the end of a thread's share.
const LEAD: usize = 8192;

/// Where the fetching has got to. Past the end of a panel it goes on in the next tile's.
pub(super) struct Stream {
    panels: [*const u8; 2],
    panel_bytes: usize,
    /// From the start of a panel.
    position: usize,
    run_bytes: usize,
}

impl Stream {
    /// For a loop that starts at `first_run`, in blocks of so many `words` and `runs`.
    #[inline(always)]
    pub fn new(panels: [*const u32; 2], panel_words: usize, first_run: usize, words: usize, runs: usize) -> Stream {
        let (panel_bytes, run_bytes) = (panel_words * size_of::<u32>(), words * LINE / runs);
        let position = first_run * run_bytes + LEAD.min(panel_bytes);
        Stream { panels: [panels[0].cast(), panels[1].cast()], panel_bytes, position, run_bytes }
    }

    #[inline(always)]
    pub fn fetch_for_a_run(&mut self) {
        let offset = if self.position < self.panel_bytes { self.position } else { self.position + self.panel_bytes };
        for line in 0..self.run_bytes.div_ceil(LINE) {
            prefetch(self.panels[0].wrapping_add(offset + line * LINE));
            prefetch(self.panels[1].wrapping_add(offset + line * LINE));
        }
        self.position += self.run_bytes;
    }
}
