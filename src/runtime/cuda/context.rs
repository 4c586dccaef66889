//! [`Context`]: one GPU, as this process uses it.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::driver::{Driver, Handle};
use crate::base::observe::log;
use crate::base::{Device, Result, bail, ensure};
use crate::program::cuda::Gpu;

/// Values of `CUdevice_attribute`.
const MULTIPROCESSORS: c_int = 16;
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;
/// A stream with this flag does not wait for the default one, which other libraries may use.
const NON_BLOCKING: u32 = 1;

/// The GPU's primary context, which other libraries of the process share, and the stream of all our work on it. It
/// lasts as long as the process.
pub(crate) struct Context {
    pub(super) driver: &'static Driver,
    number: usize,
    handle: Handle,
    name: String,
    capability: (i32, i32),
    pub(super) multiprocessors: u32,
    stream: Handle,
}

/// Proof that a context is current on this thread. The one before it is current again afterwards.
pub(super) struct Current {
    pub context: &'static Context,
    pub driver: &'static Driver,
    pub stream: Handle,
    _this_thread: PhantomData<*const ()>,
}

/// The process that started the driver.
static PROCESS: OnceLock<u32> = OnceLock::new();

impl Context {
    /// The context of the GPU that has this `number`. The first call starts the driver.
    pub fn get(number: usize) -> Result<&'static Context> {
        static CONTEXTS: PerGpu<OnceLock<Context>> = PerGpu::new();
        static STARTING: Mutex<()> = Mutex::new(());
        check_process()?;
        if let Some(context) = CONTEXTS.find(number).and_then(OnceLock::get) {
            return Ok(context);
        }
        let (driver, _alone) = (Driver::get()?, lock(&STARTING));
        let mut count = 0;
        // SAFETY: it writes one integer.
        driver.check(unsafe { (driver.device_count)(&mut count) }, "count the GPUs")?;
        let Some(slot) = CONTEXTS.find(number).filter(|_| number < count as usize) else {
            bail!(Device, "there is no cuda:{number}, since the driver shows {count} GPUs, numbered from 0");
        };
        if slot.get().is_none() {
            let context = Context::open(driver, number)?;
            log!(Load, INFO, "cuda:{number} is {}", context.name);
            slot.get_or_init(|| context);
        }
        Ok(slot.get().expect("it has just been opened"))
    }

    fn open(driver: &'static Driver, number: usize) -> Result<Context> {
        let (mut device, mut name, mut attributes) = (0, [0u8; 256], [0; 3]);
        // SAFETY: each call writes only what it is pointed to, and the name has room for its last zero.
        unsafe {
            driver.check((driver.device)(&mut device, number as c_int), "find the GPU")?;
            driver.check((driver.device_name)(name.as_mut_ptr().cast(), 255, device), "name the GPU")?;
            for (value, attribute) in attributes.iter_mut().zip([CAPABILITY_MAJOR, CAPABILITY_MINOR, MULTIPROCESSORS]) {
                driver.check((driver.device_attribute)(value, attribute, device), "describe the GPU")?;
            }
        }
        let (capability, multiprocessors) = ((attributes[0], attributes[1]), attributes[2] as u32);
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        ensure!(
            Gpu::Sm80.runs_on(capability, driver.version),
            Device,
            "cuda:{number} ({name}) has compute capability {}.{}; use a GPU with 8.0 (Ampere) or later, or the CPU",
            capability.0,
            capability.1
        );

        let (mut handle, mut stream) = (Handle::NULL, Handle::NULL);
        // SAFETY: each call writes one handle, and the context is current while the stream is made.
        unsafe {
            driver.check((driver.retain_primary_context)(&mut handle, device), "open the GPU")?;
            driver.check((driver.push_context)(handle), "enter the GPU's context")?;
            let created = (driver.create_stream)(&mut stream, NON_BLOCKING);
            let _ = (driver.pop_context)(&mut Handle::NULL.clone());
            driver.check(created, "create a stream")?;
        }
        Ok(Context { driver, number, handle, name, capability, multiprocessors, stream })
    }

    pub fn device(&self) -> Device {
        Device::Cuda(self.number)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kinds of code that it runs, the best first.
    pub fn kinds(&self) -> impl Iterator<Item = Gpu> {
        Gpu::ALL.into_iter().rev().filter(|gpu| gpu.runs_on(self.capability, self.driver.version))
    }

    pub fn best_kind(&self) -> Gpu {
        self.kinds().next().expect("a GPU that runs no kind is not opened")
    }

    /// Waits for all the work that any thread has asked of it so far.
    pub fn synchronize(&'static self) -> Result<()> {
        self.enter()?.synchronize()
    }

    pub(super) fn enter(&'static self) -> Result<Current> {
        check_process()?;
        let driver = self.driver;
        // SAFETY: the context is retained for good.
        driver.check(unsafe { (driver.push_context)(self.handle) }, "enter the GPU's context")?;
        Ok(Current { context: self, driver, stream: self.stream, _this_thread: PhantomData })
    }
}

fn check_process() -> Result<()> {
    ensure!(
        *PROCESS.get_or_init(std::process::id) == std::process::id(),
        Device,
        "this process was forked after its parent had used a GPU; fork first, or start a new program"
    );
    Ok(())
}

impl Current {
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is the current context's.
        self.driver.check(unsafe { (self.driver.wait_for_stream)(self.stream) }, "finish the GPU's work")
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: `enter` pushed a context on this thread.
        let _ = unsafe { (self.driver.pop_context)(&mut Handle::NULL.clone()) };
    }
}

/// The most GPUs that a process can use.
const MOST_GPUS: usize = 64;

/// One value for each GPU, which is made when it is first asked for.
pub(super) struct PerGpu<T>([OnceLock<T>; MOST_GPUS]);

impl<T: Default> PerGpu<T> {
    pub const fn new() -> PerGpu<T> {
        PerGpu([const { OnceLock::new() }; MOST_GPUS])
    }

    pub fn of(&self, context: &Context) -> &T {
        self.0[context.number].get_or_init(T::default)
    }

    fn find(&self, number: usize) -> Option<&T> {
        Some(self.0.get(number)?.get_or_init(T::default))
    }
}

/// No lock here guards anything that a panic could leave half done.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
