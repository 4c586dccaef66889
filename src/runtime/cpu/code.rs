//! Executable memory. No page is ever writable and executable at once.

use std::error::Error;

use memmap2::{Mmap, MmapMut};
use wasmtime_internal_jit_icache_coherence as icache;

use crate::base::{Result, error};
use crate::program::cpu::{Frame, Routine};

#[cfg(target_arch = "x86_64")]
type Entry = unsafe extern "sysv64" fn(*mut Frame) -> u32;
#[cfg(not(target_arch = "x86_64"))]
type Entry = unsafe extern "C" fn(*mut Frame) -> u32;

/// A program's code, placed where it can run.
pub(crate) struct Code {
    start: *const u8,
    _owner: Box<dyn Send>,
}

// SAFETY: the owner is `Send`, and `start` points into memory that the owner keeps.
unsafe impl Send for Code {}
// SAFETY: the code is never written again, and a shared `Code` gives no access to its owner.
unsafe impl Sync for Code {}

impl Code {
    /// # Safety
    /// `start` must point to executable code that stays as it is while `owner` lives.
    pub unsafe fn placed(start: *const u8, owner: impl Send + 'static) -> Code {
        Code { start, _owner: Box::new(owner) }
    }

    /// Copies `bytes` into fresh pages, so that it works for a file on a `noexec` mount too.
    pub fn map(bytes: &[u8]) -> Result<Code> {
        let pages = executable_copy(bytes);
        let pages = pages.map_err(|cause| error!(Limit, "cannot map {} bytes of code: {cause}", bytes.len()))?;
        // SAFETY: the pages are executable and read-only until they are dropped.
        Ok(unsafe { Code::placed(pages.as_ptr(), pages) })
    }

    pub fn address(&self) -> usize {
        self.start.addr()
    }

    /// Runs a routine, and returns whether its checks passed.
    ///
    /// # Safety
    /// `routine` must be one of this code's, and `frame` must hold what it was compiled to expect.
    #[inline]
    pub unsafe fn run(&self, routine: Routine, frame: &mut Frame) -> bool {
        // SAFETY: both of the routine's offsets are inside the code, and `entry` is a function of this type.
        unsafe {
            frame.strip = self.start.add(routine.strip as usize);
            std::mem::transmute::<*const u8, Entry>(self.start.add(routine.entry as usize))(frame) == 0
        }
    }
}

/// Arm's instruction cache does not follow writes, and any core may still hold what was at these addresses before. The
/// steps, and the crate that takes them, are those by which `cranelift-jit` places fresh code.
fn executable_copy(bytes: &[u8]) -> Result<Mmap, Box<dyn Error>> {
    let mut pages = MmapMut::map_anon(bytes.len().max(1))?;
    pages[..bytes.len()].copy_from_slice(bytes);
    // SAFETY: the range is the mapping, which no thread has run yet.
    unsafe { icache::clear_cache(pages.as_ptr().cast(), pages.len())? };
    let pages = pages.make_exec()?;
    icache::pipeline_flush_mt()?;
    Ok(pages)
}
