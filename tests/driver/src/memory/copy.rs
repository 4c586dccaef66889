//! Copies and fills, a page at a time.

use std::ops::Range;

use super::{Memory, Region, Violation};

/// A violation and the address at which it happened.
type Result = std::result::Result<(), (u64, Violation)>;

impl Memory {
    /// Copies `bytes` from the host.
    pub fn upload(&mut self, to: u64, bytes: &[u8]) -> Result {
        self.for_each_page(to, bytes.len(), |page, offset, part| {
            page.overwrite(offset, part.len()).copy_from_slice(&bytes[part]);
            Ok(())
        })
    }

    /// Sets `len` bytes to `value`.
    pub fn fill(&mut self, to: u64, value: u8, len: usize) -> Result {
        self.for_each_page(to, len, |page, offset, part| {
            page.overwrite(offset, part.len()).fill(value);
            Ok(())
        })
    }

    /// Copies to the host, passing `sink` each piece and its position. Every byte must be set.
    pub fn download(&mut self, from: u64, len: usize, mut sink: impl FnMut(usize, &[u8])) -> Result {
        self.for_each_page(from, len, |page, offset, part| {
            let unset = |index| (from + (part.start + index) as u64, Violation::Unset);
            sink(part.start, page.contents(offset, part.len()).map_err(unset)?);
            Ok(())
        })
    }

    /// Copies between two allocations. Unset bytes stay unset on a device, and may not reach pinned memory.
    pub fn copy(&mut self, to: u64, from: u64, len: usize) -> Result {
        self.find(from, len).map_err(|violation| (from, violation))?;
        let source = self.recent;
        if self.find(to, len).map_err(|violation| (to, violation))?.is_pinned() {
            let mut bytes = Vec::with_capacity(len);
            self.download(from, len, |_, piece| bytes.extend_from_slice(piece))?;
            return self.upload(to, &bytes);
        }
        let target = self.recent;
        // The two ranges may share a page, so each piece goes by way of a third.
        let mut staging = Region::new(len.min(super::allocation::PAGE));
        let mut done = 0;
        while done < len {
            let (to, from) = (to + done as u64, from + done as u64);
            let room = self.allocations[source].room_in_page(from).min(self.allocations[target].room_in_page(to));
            let piece = room.min(len - done);
            if !(self.allocations[source].is_untouched(from) && self.allocations[target].is_untouched(to)) {
                let (page, offset) = self.allocations[source].page(from);
                staging.copy_from(0, page, offset, piece);
                let (page, offset) = self.allocations[target].page(to);
                page.copy_from(offset, &mut staging, 0, piece);
            }
            done += piece;
        }
        Ok(())
    }

    /// Calls `visit` with each page of a range, the offset in it, and the part of `0..len` that it holds.
    fn for_each_page(
        &mut self,
        start: u64,
        len: usize,
        mut visit: impl FnMut(&mut Region, usize, Range<usize>) -> Result,
    ) -> Result {
        let allocation = self.find(start, len).map_err(|violation| (start, violation))?;
        let mut done = 0;
        while done < len {
            let (page, offset) = allocation.page(start + done as u64);
            let end = len.min(done + page.len() - offset);
            visit(page, offset, done..end)?;
            done = end;
        }
        Ok(())
    }
}
