//! One allocation, stored in pages that come into being when first touched.

use super::Region;

/// The size of a page. An aligned access by a kernel never straddles two.
pub const PAGE: usize = 4096;

/// Where an allocation lives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// The memory of a device, from `cuMemAlloc`.
    Device(usize),
    /// The memory of a device, holding a module's variable.
    Variable(usize),
    /// Host memory, which kernels may address if it is mapped.
    Pinned { mapped: bool },
}

/// A range of the unified address space.
pub struct Allocation {
    pub start: u64,
    pub len: usize,
    pub place: Place,
    pages: Vec<Option<Box<Region>>>,
    /// Owns the bytes of pinned memory, which are reached only through `start`. Empty for device memory.
    _host_buffer: Vec<u8>,
}

impl Allocation {
    /// Unset device memory.
    pub fn on_device(start: u64, len: usize, place: Place) -> Self {
        assert!(!matches!(place, Place::Pinned { .. }));
        Self { start, len, place, pages: absent_pages(len), _host_buffer: Vec::new() }
    }

    /// Page-aligned host memory.
    pub fn pinned(len: usize, mapped: bool) -> Self {
        // Aligning by hand keeps this a `calloc`, which leaves the pages of a large buffer untouched.
        let mut buffer = vec![0; len + PAGE];
        let start = buffer.as_mut_ptr().expose_provenance().next_multiple_of(PAGE) as u64;
        Self { start, len, place: Place::Pinned { mapped }, pages: absent_pages(len), _host_buffer: buffer }
    }

    pub fn is_pinned(&self) -> bool {
        matches!(self.place, Place::Pinned { .. })
    }

    #[inline]
    pub fn contains(&self, address: u64, len: usize) -> bool {
        let offset = address.wrapping_sub(self.start) as usize;
        offset < self.len && len <= self.len - offset
    }

    /// Whether the page that holds `address` is known to be wholly unset without creating it.
    pub fn is_untouched(&self, address: u64) -> bool {
        !self.is_pinned() && self.pages[(address - self.start) as usize / PAGE].is_none()
    }

    /// The page that holds `address`, and the offset of the address in it.
    #[inline]
    pub fn page(&mut self, address: u64) -> (&mut Region, usize) {
        let offset = (address - self.start) as usize;
        let (start, len, pinned) = (self.start as usize, self.len, self.is_pinned());
        let page = self.pages[offset / PAGE].get_or_insert_with(|| {
            let first = offset / PAGE * PAGE;
            let len = PAGE.min(len - first);
            // SAFETY: a pinned page lies within `_host_buffer`, which is never resized and lives as long as `pages`.
            Box::new(if pinned { unsafe { Region::pinned(start + first, len) } } else { Region::new(len) })
        });
        (page, offset % PAGE)
    }

    /// How many bytes there are from `address` to the end of its page, were the page whole.
    pub fn room_in_page(&self, address: u64) -> usize {
        PAGE - (address - self.start) as usize % PAGE
    }
}

fn absent_pages(len: usize) -> Vec<Option<Box<Region>>> {
    std::iter::repeat_with(|| None).take(len.div_ceil(PAGE)).collect()
}
