//! An allocator that puts buffers at the very end of accessible memory, so that a kernel which reads or writes past
//! one stops the test. What an alignment leaves between the two is watched for writes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SLOTS: usize = 4096;
/// A slot's last 64 KiB, which is whole pages on every system, cannot be touched.
const SLOT: usize = 32 << 20;
const USABLE: usize = SLOT - (64 << 10);
/// What fresh memory holds. As floats it is NaN, and as indices negative.
const POISON: u8 = 0xff;
/// A request for more fails. A random step that multiplies two large shapes is then an error, and is passed over.
const MOST_BYTES: usize = 1 << 30;

#[global_allocator]
static ALLOCATOR: Protected = Protected { start: AtomicUsize::new(0), free: Mutex::new(([0; SLOTS], 0, 0)) };

thread_local! {
    static ON: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with all that this thread allocates protected.
pub fn protected<T>(work: impl FnOnce() -> T) -> T {
    let before = ON.replace(true);
    let result = work();
    ON.set(before);
    result
}

struct Protected {
    start: AtomicUsize,
    /// A stack of freed slots, its height, and how many slots have ever been used.
    free: Mutex<([u16; SLOTS], usize, usize)>,
}

impl Protected {
    /// The end of a free slot's accessible part.
    fn take(&self) -> Option<usize> {
        let (stack, height, used) = &mut *self.free.lock().ok()?;
        if *height > 0 {
            *height -= 1;
            return Some(self.start.load(Relaxed) + usize::from(stack[*height]) * SLOT + USABLE);
        }
        if *used == 0 {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
            // SAFETY: a new mapping, at an address of the system's choice.
            let start = unsafe { libc::mmap(std::ptr::null_mut(), SLOTS * SLOT, libc::PROT_NONE, flags, -1, 0) };
            self.start.store((start != libc::MAP_FAILED).then_some(start as usize)?, Relaxed);
        }
        let slot = (*used < SLOTS).then(|| self.start.load(Relaxed) + *used * SLOT)?;
        *used += 1;
        // SAFETY: the slot is inside the mapping, and nothing uses it yet.
        (unsafe { libc::mprotect(slot as *mut _, USABLE, libc::PROT_READ | libc::PROT_WRITE) } == 0)
            .then_some(slot + USABLE)
    }
}

// SAFETY: each allocation is the system's, or the aligned end of a slot that no other has.
unsafe impl GlobalAlloc for Protected {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = layout.pad_to_align().size();
        if size > MOST_BYTES {
            return std::ptr::null_mut();
        }
        // Packed weights are made while compiling, and are known by their alignment.
        if !(ON.get() || layout.align() == 64) || size > USABLE {
            // SAFETY: the caller's promise.
            return unsafe { System.alloc(layout) };
        }
        self.take().map_or(std::ptr::null_mut(), |end| {
            let start = (end - size) as *mut u8;
            // SAFETY: these bytes are in the slot.
            unsafe { start.write_bytes(POISON, size) };
            start
        })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let start = self.start.load(Relaxed);
        let slot = (pointer as usize).wrapping_sub(start) / SLOT;
        if start == 0 || slot >= SLOTS {
            // SAFETY: it came from the system.
            return unsafe { System.dealloc(pointer, layout) };
        }
        // SAFETY: the padding is in the slot, and `alloc` wrote it.
        let padding = unsafe {
            std::slice::from_raw_parts(pointer.add(layout.size()), layout.pad_to_align().size() - layout.size())
        };
        if padding.iter().any(|&byte| byte != POISON) {
            std::process::abort();
        }
        if let Ok((stack, height, _)) = self.free.lock().as_deref_mut() {
            stack[*height] = slot as u16;
            *height += 1;
        }
    }
}

#[test]
fn touching_the_byte_after_a_buffer_ends_the_process() {
    use crate::common::{child, child_task};
    use std::os::unix::process::ExitStatusExt;

    if child_task().is_some() {
        let buffer = protected(|| vec![0f32; 3]);
        // SAFETY: it is not, and the process is meant to end here.
        unsafe { buffer.as_ptr().add(3).read_volatile() };
        return;
    }
    let status = child("protected::touching_the_byte_after_a_buffer_ends_the_process", "").output().unwrap().status;
    assert!(matches!(status.signal(), Some(libc::SIGSEGV | libc::SIGBUS)), "{status}");
}
