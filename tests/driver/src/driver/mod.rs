//! The state behind the API: contexts, and the objects that handles name.
//!
//! One lock guards all of it and is held while work runs, so the calls of different threads take turns.

mod graph;
mod memory;
mod module;
mod stream;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};

pub use graph::Graph;
pub use module::{Geometry, LoadError, compile};
pub use stream::Work;

use crate::config::CONFIG;
use crate::memory::Memory;
use crate::status::{Error, Result};

/// An opaque pointer of the C API. It is never dereferenced or reused, so a stale one is always recognized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    const NULL: Self = Self(0);

    fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        Self(NEXT.fetch_add(16, Ordering::Relaxed))
    }
}

/// The live objects of one kind.
pub struct Table<T>(BTreeMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, object: T) -> Handle {
        let handle = Handle::new();
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or(Error::InvalidHandle)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or(Error::InvalidHandle)
    }
}

/// A device and its primary context, which is the only one it has.
struct Device {
    context: Handle,
    default_stream: Handle,
    /// The bytes that `cuMemAlloc` has handed out and that are not freed.
    allocated: usize,
    /// The first error of any work. From then on work is dropped, and every wait returns this.
    failure: Option<Error>,
}

/// Everything that the driver knows.
#[derive(Default)]
pub struct Driver {
    devices: Vec<Device>,
    memory: Memory,
    streams: Table<stream::Stream>,
    modules: Table<module::Loaded>,
    functions: Table<module::Function>,
    pub events: Table<stream::Event>,
    pub graphs: Table<Graph>,
    pub executables: Table<graph::Executable>,
}

static DRIVER: OnceLock<Mutex<Driver>> = OnceLock::new();

thread_local! {
    /// The devices whose contexts this thread has pushed.
    static CONTEXTS: RefCell<ContextStack> = const { RefCell::new(ContextStack { devices: [0; 64], len: 0 }) };
}

/// A stack with no destructor, so that it still works while the thread's other thread-locals free their buffers.
struct ContextStack {
    devices: [usize; 64],
    len: usize,
}

impl Driver {
    /// Creates the driver, unless it exists.
    pub fn initialize() -> Result {
        if CONFIG.devices == 0 {
            return Err(Error::NoDevice);
        }
        DRIVER.get_or_init(|| {
            let mut driver = Self::default();
            for device in 0..CONFIG.devices {
                let default_stream = driver.create_stream(device, true);
                driver.devices.push(Device { context: Handle::new(), default_stream, allocated: 0, failure: None });
            }
            Mutex::new(driver)
        });
        Ok(())
    }

    /// Waits for exclusive use of the driver.
    pub fn lock() -> Result<MutexGuard<'static, Self>> {
        let driver = DRIVER.get().ok_or(Error::NotInitialized)?;
        Ok(driver.lock().expect("a panic in an exported function aborts"))
    }

    /// Like [`Self::lock`], for a call that needs a current context. Also returns that context's device.
    pub fn lock_current() -> Result<(MutexGuard<'static, Self>, usize)> {
        let driver = Self::lock()?;
        let device = CONTEXTS.with_borrow(|stack| stack.devices[..stack.len].last().copied());
        Ok((driver, device.ok_or(Error::InvalidContext)?))
    }

    /// Checks a device's ordinal.
    pub fn device(&self, ordinal: i32) -> Result<usize> {
        usize::try_from(ordinal).ok().filter(|&device| device < self.devices.len()).ok_or(Error::InvalidDevice)
    }

    pub fn primary_context(&self, device: usize) -> Handle {
        self.devices[device].context
    }

    /// Makes `context` current on this thread.
    pub fn push_context(&self, context: Handle) -> Result {
        let device = self.devices.iter().position(|device| device.context == context).ok_or(Error::InvalidContext)?;
        CONTEXTS.with_borrow_mut(|stack| {
            let too_deep = || Error::OutOfMemory.report("contexts are pushed and never popped");
            *stack.devices.get_mut(stack.len).ok_or_else(too_deep)? = device;
            stack.len += 1;
            Ok(())
        })
    }

    /// Restores the context that was current before the last push, and returns the one it replaces.
    pub fn pop_context(&self) -> Result<Handle> {
        CONTEXTS.with_borrow_mut(|stack| {
            stack.len = stack.len.checked_sub(1).ok_or(Error::InvalidContext)?;
            Ok(self.primary_context(stack.devices[stack.len]))
        })
    }

    /// Fails if any work of the device's context has.
    fn health(&self, device: usize) -> Result {
        self.devices[device].failure.map_or(Ok(()), Err)
    }
}
