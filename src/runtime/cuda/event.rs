//! [`Event`]: a point in a GPU's stream.

use std::time::Duration;

use super::context::{Context, Current};
use super::driver::Handle;
use crate::base::Result;

/// An event with this flag keeps no time, which makes it cheaper.
const DISABLE_TIMING: u32 = 2;

pub(super) struct Event {
    context: &'static Context,
    handle: Handle,
}

impl Event {
    pub fn new(gpu: &Current) -> Result<Event> {
        Event::with_flags(gpu, DISABLE_TIMING)
    }

    fn with_flags(gpu: &Current, flags: u32) -> Result<Event> {
        let mut handle = Handle::NULL;
        // SAFETY: it writes one handle.
        gpu.driver.check(unsafe { (gpu.driver.create_event)(&mut handle, flags) }, "create an event")?;
        Ok(Event { context: gpu.context, handle })
    }

    /// Puts it at the end of the stream.
    pub fn record(&self, gpu: &Current) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        gpu.driver.check(unsafe { (gpu.driver.record_event)(self.handle, gpu.stream) }, "record an event")
    }

    /// Waits for the work before it. One that has never been recorded has none.
    pub fn wait(&self, gpu: &Current) -> Result<()> {
        // SAFETY: the event is alive.
        gpu.driver.check(unsafe { (gpu.driver.wait_for_event)(self.handle) }, "finish the GPU's work")
    }

    /// How long the GPU takes for what `work` puts on its stream. It waits for that.
    pub fn time(gpu: &Current, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let (start, end, mut milliseconds) = (Event::with_flags(gpu, 0)?, Event::with_flags(gpu, 0)?, 0.0);
        start.record(gpu)?;
        work()?;
        end.record(gpu)?;
        end.wait(gpu)?;
        // SAFETY: both events keep time and have passed, and it writes one number.
        let status = unsafe { (gpu.driver.time_between)(&mut milliseconds, start.handle, end.handle) };
        gpu.driver.check(status, "time a kernel")?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(gpu) = self.context.enter() {
            // SAFETY: nothing else has the handle. The driver keeps an event that is still in the stream.
            let _ = unsafe { (gpu.driver.destroy_event)(self.handle) };
        }
    }
}
