//! Streams and events. Work runs as late as CUDA allows, so that a host that forgets to wait sees stale data.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::memory::report_copy;
use super::{Driver, Handle};
use crate::machine::Launch;
use crate::status::{Error, Result};

/// A stream with more work than this, or with more bytes of uploads, runs its oldest work.
const QUEUE_LIMIT: usize = 1024;
const STAGED_BYTES_LIMIT: usize = 256 << 20;

/// Something that a stream does.
pub enum Work {
    /// A copy from pageable memory, whose bytes were taken at the call.
    Upload {
        to: u64,
        bytes: Vec<u8>,
    },
    /// A copy within device and pinned memory.
    Copy {
        to: u64,
        from: u64,
        len: usize,
    },
    Fill {
        to: u64,
        value: u8,
        len: usize,
    },
    Launch(Arc<Launch>),
    Record(Handle),
}

impl Work {
    fn staged_bytes(&self) -> usize {
        if let Self::Upload { bytes, .. } = self { bytes.len() } else { 0 }
    }
}

/// A queue of work for one device.
pub struct Stream {
    device: usize,
    /// Whether the stream and the device's default stream wait for each other.
    blocking: bool,
    queue: VecDeque<Work>,
    staged_bytes: usize,
    /// How much work has left the queue.
    completed: usize,
}

/// A point in a stream.
pub struct Event {
    device: usize,
    timed: bool,
    state: EventState,
}

#[derive(Clone, Copy, PartialEq)]
enum EventState {
    Unrecorded,
    /// The event happens when the stream has completed this much work.
    Pending {
        stream: Handle,
        position: usize,
    },
    Reached(Instant),
}

impl Driver {
    pub fn create_stream(&mut self, device: usize, blocking: bool) -> Handle {
        self.streams.insert(Stream { device, blocking, queue: VecDeque::new(), staged_bytes: 0, completed: 0 })
    }

    /// Appends `work` to a stream of the current `device`.
    pub fn submit(&mut self, device: usize, stream: Handle, work: Work) -> Result {
        let handle = self.enter_stream(device, stream)?;
        let stream = self.streams.get(handle)?;
        stream.staged_bytes += work.staged_bytes();
        stream.queue.push_back(work);
        self.run_while(handle, |stream| stream.queue.len() > QUEUE_LIMIT || stream.staged_bytes > STAGED_BYTES_LIMIT);
        Ok(())
    }

    /// Runs all the work of a stream of the current `device`.
    pub fn synchronize_stream(&mut self, device: usize, stream: Handle) -> Result {
        let stream = self.enter_stream(device, stream)?;
        self.run_while(stream, |_| true);
        self.memory.settle();
        self.health(device)
    }

    /// Runs all the work of a device.
    pub fn synchronize_device(&mut self, device: usize) -> Result {
        self.drain(|_, stream| stream.device == device);
        self.health(device)
    }

    pub fn create_event(&mut self, device: usize, timed: bool) -> Handle {
        self.events.insert(Event { device, timed, state: EventState::Unrecorded })
    }

    /// Places an event after the work now in a stream of the current `device`.
    pub fn record_event(&mut self, device: usize, event: Handle, stream: Handle) -> Result {
        if self.events.get(event)?.device != device {
            return Err(Error::InvalidHandle.report("the event belongs to another context"));
        }
        let stream = self.enter_stream(device, stream)?;
        let Stream { queue, completed, .. } = self.streams.get(stream)?;
        self.events.get(event)?.state = EventState::Pending { stream, position: *completed + queue.len() + 1 };
        self.submit(device, stream, Work::Record(event))
    }

    /// Runs the work before an event, and none after it.
    pub fn synchronize_event(&mut self, event: Handle) -> Result {
        let Event { device, state, .. } = *self.events.get(event)?;
        if let EventState::Pending { stream, position } = state {
            self.run_while(stream, |stream| stream.completed < position);
        }
        self.health(device)
    }

    /// The time that the CPU took between reaching two events.
    pub fn elapsed_milliseconds(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let mut time = |event| match *self.events.get(event)? {
            Event { timed: false, .. } | Event { state: EventState::Unrecorded, .. } => Err(Error::InvalidHandle),
            Event { state: EventState::Pending { .. }, .. } => Err(Error::NotReady),
            Event { state: EventState::Reached(time), .. } => Ok(time),
        };
        let (start, end) = (time(start)?, time(end)?);
        Ok(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1000.0)
    }

    /// Resolves the null handle, checks the stream's context, and runs the work that the stream implicitly follows.
    fn enter_stream(&mut self, device: usize, stream: Handle) -> Result<Handle> {
        let default = self.devices[device].default_stream;
        if stream == Handle::NULL || stream == default {
            self.drain(|handle, other| other.device == device && other.blocking && handle != default);
            return Ok(default);
        }
        let Stream { device: owner, blocking, .. } = *self.streams.get(stream)?;
        if owner != device {
            return Err(Error::InvalidHandle.report("the stream does not belong to the current context"));
        }
        self.run_while(default, |_| blocking);
        Ok(stream)
    }

    /// Runs all the work of the streams that `select` picks.
    pub(super) fn drain(&mut self, select: impl Fn(Handle, &Stream) -> bool) {
        let busy =
            self.streams.0.iter().filter(|&(&handle, stream)| !stream.queue.is_empty() && select(handle, stream));
        for handle in busy.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            self.run_while(handle, |_| true);
        }
    }

    fn run_while(&mut self, handle: Handle, condition: impl Fn(&Stream) -> bool) {
        while let Ok(stream) = self.streams.get(handle)
            && condition(stream)
            && let Some(work) = stream.queue.pop_front()
        {
            stream.completed += 1;
            stream.staged_bytes -= work.staged_bytes();
            let (device, position) = (stream.device, stream.completed);
            if !matches!(&work, Work::Launch(launch) if launch.starts_early) {
                self.memory.settle();
            }
            let outcome = match work {
                Work::Record(event) => {
                    // The event may have been destroyed or recorded anew since.
                    if let Ok(event) = self.events.get(event)
                        && event.state == (EventState::Pending { stream: handle, position })
                    {
                        event.state = EventState::Reached(Instant::now());
                    }
                    continue;
                }
                _ if self.health(device).is_err() => continue,
                Work::Upload { to, bytes } => self.memory.upload(to, &bytes).map_err(report_copy),
                Work::Copy { to, from, len } => self.memory.copy(to, from, len).map_err(report_copy),
                Work::Fill { to, value, len } => self.memory.fill(to, value, len).map_err(report_copy),
                Work::Launch(launch) => launch.run(&mut self.memory),
            };
            self.devices[device].failure = outcome.err();
        }
    }
}
