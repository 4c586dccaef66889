//! Shared bytes, wherever they live: the heap, a user's `Vec`, a mapped file, or a GPU.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Device, DeviceMemory, Element, Error, Result, error};

/// A cache line, and the widest vector.
pub(crate) const LINE: usize = 64;
/// Below this size, alignment costs more in the allocator than it saves in the kernel.
const ALIGN_FROM: usize = 1024;
const HUGE_PAGE: usize = 2 << 20;

#[cold]
pub(super) fn out_of_memory(bytes: usize) -> Error {
    error!(Limit, "cannot allocate {bytes} bytes")
}

/// Bytes that are cheap to clone, and never change while they are shared.
#[derive(Clone)]
pub(crate) struct Buffer(Arc<Storage>);

struct Storage {
    start: NonNull<u8>,
    len: usize,
    owner: Owner,
}

enum Owner {
    Heap(Layout),
    /// `writable` is false for a mapped file, and for a part of another buffer.
    Other {
        writable: bool,
        _kept_alive: Box<dyn Send + Sync>,
    },
    /// `start` is then the GPU's address, which the host must not follow.
    Device(Box<dyn DeviceMemory>),
}

// SAFETY: the bytes belong to `owner`, which is `Send + Sync`, and are written only by a sole holder.
unsafe impl Send for Storage {}
// SAFETY: bytes that are shared are only read.
unsafe impl Sync for Storage {}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Owner::Heap(layout) = self.owner {
            // SAFETY: `Buffer::uninit` allocated `start` with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
    }
}

impl Buffer {
    /// Allocates `len` bytes, aligned for every element type.
    ///
    /// # Safety
    /// Each byte must be written, through [`Buffer::as_ptr`], before it is read.
    #[inline]
    pub unsafe fn uninit(len: usize) -> Result<Buffer> {
        let refusal = || out_of_memory(len);
        let layout =
            Layout::from_size_align(len.max(1), if len < ALIGN_FROM { 8 } else { LINE }).map_err(|_| refusal())?;
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(refusal)?;
        Ok(Buffer(Arc::new(Storage { start, len, owner: Owner::Heap(layout) })))
    }

    /// Like [`Buffer::uninit`], on huge pages where the system offers them. Memory that many calls sweep
    /// then costs fewer TLB misses, and fills the physically indexed caches evenly.
    ///
    /// # Safety
    /// As for [`Buffer::uninit`].
    pub unsafe fn long_lived(len: usize) -> Result<Buffer> {
        if len < HUGE_PAGE / 4 {
            // SAFETY: each byte is written before it is read.
            return unsafe { Buffer::uninit(len) };
        }
        let mapped = memmap2::MmapMut::map_anon(len.saturating_add(2 * HUGE_PAGE));
        let mut map = mapped.map_err(|_| out_of_memory(len))?;
        let skip = map.as_ptr().align_offset(HUGE_PAGE);
        // A last page that would be mostly unused stays small. The advice may be refused, at no cost but speed.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, skip, (len + HUGE_PAGE * 3 / 4) / HUGE_PAGE * HUGE_PAGE);
        // SAFETY: the map has `len` bytes after those that are skipped, and nothing else knows of it.
        Ok(unsafe { Buffer::owned_by(map[skip..].as_mut_ptr(), len, map) })
    }

    /// The `len` bytes at `start`.
    ///
    /// # Safety
    /// They must be writable while `owner` lives, and nothing else may use them meanwhile.
    pub unsafe fn owned_by(start: *mut u8, len: usize, owner: impl Send + Sync + 'static) -> Buffer {
        let start = NonNull::new(start).expect("no allocation is at 0");
        let owner = Owner::Other { writable: true, _kept_alive: Box::new(owner) };
        Buffer(Arc::new(Storage { start, len, owner }))
    }

    /// An aligned copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Buffer> {
        // SAFETY: the new buffer has the length of `bytes`, and is filled at once.
        unsafe {
            let buffer = Buffer::uninit(bytes.len())?;
            buffer.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            Ok(buffer)
        }
    }

    /// Takes over `values` with no copy.
    pub fn from_vec<T: Element>(mut values: Vec<T>) -> Buffer {
        let len = size_of_val(values.as_slice());
        // SAFETY: the elements stay where they are as the `Vec` is moved, and nothing else has it.
        unsafe { Buffer::owned_by(values.as_mut_ptr().cast(), len, values) }
    }

    /// Takes over a mapped file with no copy.
    pub fn from_map(map: memmap2::Mmap) -> Buffer {
        let (start, len) = (NonNull::from(&map[..]).cast(), map.len());
        Buffer(Arc::new(Storage { start, len, owner: Owner::Other { writable: false, _kept_alive: Box::new(map) } }))
    }

    /// The `len` bytes at a GPU's `address`, which `memory` owns.
    pub fn on_device(address: u64, len: usize, memory: Box<dyn DeviceMemory>) -> Buffer {
        let start = NonNull::new(std::ptr::without_provenance_mut(address as usize)).expect("no allocation is at 0");
        Buffer(Arc::new(Storage { start, len, owner: Owner::Device(memory) }))
    }

    /// Its owner, if it is on a GPU.
    #[inline]
    pub fn device_memory(&self) -> Option<&dyn DeviceMemory> {
        if let Owner::Device(memory) = &self.0.owner { Some(&**memory) } else { None }
    }

    #[inline]
    pub fn device(&self) -> Device {
        self.device_memory().map_or(Device::Cpu, DeviceMemory::device)
    }

    /// A part of this buffer that keeps the whole alive. Panics if `range` is not inside it.
    pub fn part(&self, range: Range<usize>) -> Buffer {
        assert!(range.start <= range.end && range.end <= self.bytes().len(), "a part is inside its buffer");
        let owner = Owner::Other { writable: false, _kept_alive: Box::new(self.clone()) };
        // SAFETY: the range is inside the buffer.
        Buffer(Arc::new(Storage { start: unsafe { self.0.start.add(range.start) }, len: range.len(), owner }))
    }

    /// Whether the bytes may be written: they are ordinary memory, and nothing else holds them.
    pub fn is_exclusive(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some_and(|storage| !matches!(storage.owner, Owner::Other { writable: false, .. }))
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start.as_ptr()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Panics if they are on a GPU.
    pub fn bytes(&self) -> &[u8] {
        assert!(self.device_memory().is_none(), "the host reads only its own memory");
        // SAFETY: the owner keeps `len` bytes alive, and whoever made the buffer has written them.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) }
    }
}
