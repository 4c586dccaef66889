//! [`Settings`]: what a call does besides computing its results.

use std::cell::RefCell;
use std::sync::Arc;

use crate::base::observe::switches;
use crate::runtime::LaunchLog;
use crate::runtime::cpu::Timer;

/// A call takes these once, as it starts, and carries them down to its launches.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    /// Whether the call fails at the first NaN that it stores.
    pub check_nan: bool,
    /// What times its launches on the CPU, and those on a GPU.
    pub timer: Option<Arc<Timer>>,
    pub gpu_log: Option<Arc<LaunchLog>>,
}

thread_local! {
    static AMBIENT: RefCell<Settings> = RefCell::new(Settings { check_nan: switches().check_nan, ..Settings::default() });
}

impl Settings {
    /// The settings for a call that the user makes on this thread.
    #[inline]
    pub fn ambient() -> Settings {
        AMBIENT.with_borrow(Settings::clone)
    }

    /// Runs `work` with these as the ambient settings.
    pub fn scope<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Settings);
        impl Drop for Restore {
            fn drop(&mut self) {
                AMBIENT.set(std::mem::take(&mut self.0));
            }
        }
        let _outer = Restore(AMBIENT.replace(self));
        work()
    }

    /// Runs `work` with the NaN check on or off, and the other ambient settings as they are.
    pub fn with_nan_check<T>(check_nan: bool, work: impl FnOnce() -> T) -> T {
        Settings { check_nan, ..Settings::ambient() }.scope(work)
    }
}
