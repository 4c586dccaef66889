//! Executable memory. No page is ever writable and executable at once.

use memmap2::MmapMut;

use super::program::{Frame, Routine};
use crate::base::{Result, error};

#[cfg(target_arch = "x86_64")]
type Entry = unsafe extern "sysv64" fn(*mut Frame) -> u32;
#[cfg(not(target_arch = "x86_64"))]
type Entry = unsafe extern "C" fn(*mut Frame) -> u32;

/// A program's code, placed where it can run.
pub(crate) struct Code {
    start: *const u8,
    _owner: Box<dyn Send>,
}

// SAFETY: the code is never written again, and the owner is only dropped.
unsafe impl Send for Code {}
// SAFETY: as above.
unsafe impl Sync for Code {}

impl Code {
    /// # Safety
    /// `start` must point to executable code that stays as it is while `owner` lives.
    pub unsafe fn placed(start: *const u8, owner: impl Send + 'static) -> Code {
        Code { start, _owner: Box::new(owner) }
    }

    /// Copies `bytes` into fresh pages, so that it works for a file on a `noexec` mount too.
    pub fn map(bytes: &[u8]) -> Result<Code> {
        let map = || {
            let mut pages = MmapMut::map_anon(bytes.len().max(1))?;
            pages[..bytes.len()].copy_from_slice(bytes);
            pages.make_exec()
        };
        let pages = map().map_err(|cause| error!(Limit, "cannot map {} bytes of code: {cause}", bytes.len()))?;
        synchronize_instructions(&pages);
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
        // SAFETY: both offsets are inside the code, and the first is a function of this type.
        unsafe {
            frame.strip = self.start.add(routine.strip as usize);
            std::mem::transmute::<*const u8, Entry>(self.start.add(routine.entry as usize))(frame) == 0
        }
    }
}

/// Arm's instruction cache does not follow writes. The kernel cleans it when a page becomes executable,
/// which leaves this core's pipeline to flush.
fn synchronize_instructions(_code: &[u8]) {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: barriers change no state.
    unsafe {
        std::arch::asm!("dsb ish", "isb", options(nostack, preserves_flags));
    }
}
