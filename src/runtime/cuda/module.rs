//! [`Loaded`]: a module that the driver has compiled. Equal PTX is compiled once in a process, and the driver keeps
//! its work on disk for the next.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_128;

use super::context::{Context, Current, PerGpu, lock};
use super::driver::{Handle, KernelNode};
use crate::base::observe::stage;
use crate::base::{Result, error};
use crate::program::cuda::{ENTRY, Module};

/// Values of `CUjit_option`.
const ERROR_LOG: c_int = 5;
const ERROR_LOG_BYTES: c_int = 6;
/// The `CUfunction_attribute` that lets a block have more than 48 KB of shared memory.
const MOST_SHARED_BYTES: c_int = 8;

/// The modules that are alive, by the hash of their PTX.
static KNOWN: PerGpu<Mutex<FxHashMap<u128, Weak<Loaded>>>> = PerGpu::new();

pub(super) struct Loaded {
    context: &'static Context,
    module: Handle,
    function: Handle,
    threads: u32,
    shared_bytes: u32,
}

impl Loaded {
    pub fn of(context: &'static Context, module: &Module) -> Result<Arc<Loaded>> {
        let key = xxh3_128(module.ptx.as_bytes()) ^ u128::from(module.shared_bytes);
        let known = lock(KNOWN.of(context)).get(&key).and_then(Weak::upgrade);
        if let Some(loaded) = known {
            return Ok(loaded);
        }
        let loaded = Arc::new(Loaded::compile(&context.enter()?, module)?);
        let mut known = lock(KNOWN.of(context));
        if known.len() == known.capacity() {
            known.retain(|_, other| other.strong_count() > 0);
        }
        known.insert(key, Arc::downgrade(&loaded));
        Ok(loaded)
    }

    fn compile(gpu: &Current, Module { ptx, threads, shared_bytes }: &Module) -> Result<Loaded> {
        let _stage = stage!("driver");
        let text = |text: &str| CString::new(text).map_err(|_| error!(Format, "a kernel's PTX holds a zero byte"));
        let (driver, ptx, entry) = (gpu.driver, text(ptx)?, text(ENTRY)?);
        let (mut module, mut log) = (Handle::NULL, [0u8; 1024]);
        let mut options = [ERROR_LOG, ERROR_LOG_BYTES];
        let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), without_provenance_mut(log.len() - 1)];
        // SAFETY: the PTX ends with a zero, each option has its value, and the log has the stated room.
        let status =
            unsafe { (driver.load_module)(&mut module, ptx.as_ptr(), 2, options.as_mut_ptr(), values.as_mut_ptr()) };
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        driver.check(status, format!("compile a kernel {}", log.trim()).trim_end())?;

        let mut loaded = Loaded {
            context: gpu.context,
            module,
            function: Handle::NULL,
            threads: *threads,
            shared_bytes: *shared_bytes,
        };
        // SAFETY: the module is loaded, and the name ends with a zero.
        unsafe {
            driver.check((driver.function)(&mut loaded.function, module, entry.as_ptr()), "find a kernel")?;
            let status = (driver.set_function_attribute)(loaded.function, MOST_SHARED_BYTES, *shared_bytes as c_int);
            driver.check(status, "give a kernel its shared memory")?;
        }
        Ok(loaded)
    }

    /// Puts a launch of so many `blocks` on the stream.
    ///
    /// # Safety
    /// `words` must be the kernel's parameters, and the memory that they name must be as it expects when it runs.
    pub unsafe fn launch(&self, gpu: &Current, blocks: u32, words: &[u64]) -> Result<()> {
        let Loaded { function, threads, shared_bytes, .. } = *self;
        let parameters = &mut pointers_to(words);
        // SAFETY: there is a pointer for each parameter, and the driver copies them all before it returns.
        let status = unsafe {
            let parameters = parameters.as_mut_ptr();
            (gpu.driver.launch)(function, blocks, 1, 1, threads, 1, 1, shared_bytes, gpu.stream, parameters, null_mut())
        };
        gpu.driver.check(status, "launch a kernel")
    }

    /// Adds such a launch to `graph`, to run after the node `before`, and returns its own node.
    ///
    /// # Safety
    /// `graph` must be alive, `before` a node of it, and `words` the kernel's parameters.
    pub unsafe fn add_to(
        &self,
        gpu: &Current,
        graph: Handle,
        before: Option<Handle>,
        blocks: u32,
        words: &[u64],
    ) -> Result<Handle> {
        let (mut parameters, mut added, before) = (pointers_to(words), Handle::NULL, before.as_slice());
        let node = KernelNode {
            function: self.function,
            grid: [blocks, 1, 1],
            block: [self.threads, 1, 1],
            shared_bytes: self.shared_bytes,
            parameters: parameters.as_mut_ptr(),
            extra: null_mut(),
        };
        // SAFETY: there is a pointer for each parameter, and the driver copies them all before it returns.
        let status = unsafe { (gpu.driver.add_kernel_node)(&mut added, graph, before.as_ptr(), before.len(), &node) };
        gpu.driver.check(status, "add a kernel to a graph").map(|()| added)
    }
}

/// The driver only reads through them.
fn pointers_to(words: &[u64]) -> SmallVec<[*mut c_void; 16]> {
    words.iter().map(|word| std::ptr::from_ref(word).cast_mut().cast()).collect()
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if let Ok(gpu) = self.context.enter() {
            let _ = gpu.synchronize();
            // SAFETY: nothing else has the handle, and the launches of its kernel have ended.
            let _ = unsafe { (gpu.driver.unload_module)(self.module) };
        }
    }
}
