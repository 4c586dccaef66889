//! [`Loaded`]: a module that the driver has compiled. Equal PTX is compiled once in a process, and the driver keeps
//! its work on disk for the next.
//!
//! Each is loaded as a library. The driver compiles those side by side, and plain modules only one at a time.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128;

use super::arguments::Arguments;
use super::context::{Context, Current, PerGpu, lock};
use super::driver::{Edge, Handle, KernelNode, LaunchAttribute, LaunchConfig};
use crate::base::observe::stage;
use crate::base::{Result, error};
use crate::program::cuda::{ENTRY, Module};

/// Values of `CUjit_option`.
const ERROR_LOG: c_int = 5;
const ERROR_LOG_BYTES: c_int = 6;
const LOG_BYTES: usize = 1024;
/// The `CUfunction_attribute` that lets a block have more than 48 KB of shared memory.
const MOST_SHARED_BYTES: c_int = 8;

/// The modules that are alive, by the hash of their PTX.
static KNOWN: PerGpu<Mutex<FxHashMap<u128, Weak<Loaded>>>> = PerGpu::new();

pub(super) struct Loaded {
    context: &'static Context,
    library: Handle,
    function: Handle,
    /// The driver keeps its address for as long as the library, which it may compile again for another context.
    log: Vec<u8>,
    threads: u32,
    shared_bytes: u32,
    starts_early: bool,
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

    fn compile(gpu: &Current, Module { ptx, threads, shared_bytes, starts_early, .. }: &Module) -> Result<Loaded> {
        let _stage = stage!("driver");
        let text = |text: &str| CString::new(text).map_err(|_| error!(Format, "a kernel's PTX holds a zero byte"));
        let (driver, ptx, entry) = (gpu.driver, text(ptx)?, text(ENTRY)?);
        let mut loaded = Loaded {
            context: gpu.context,
            library: Handle::NULL,
            function: Handle::NULL,
            log: vec![0; LOG_BYTES],
            threads: *threads,
            shared_bytes: *shared_bytes,
            starts_early: *starts_early,
        };
        let (mut module, mut options) = (Handle::NULL, [ERROR_LOG, ERROR_LOG_BYTES]);
        let mut values: [*mut c_void; 2] = [loaded.log.as_mut_ptr().cast(), without_provenance_mut(LOG_BYTES - 1)];
        let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
        // The driver's settings decide which of the two steps compiles.
        let check = |status| {
            let log = CStr::from_bytes_until_nul(&loaded.log).unwrap_or_default().to_string_lossy();
            driver.check(status, format!("compile a kernel {}", log.trim()).trim_end())
        };
        // SAFETY: the PTX and the name end with a zero, each option has its value, and the log has the stated room.
        unsafe {
            check((driver.load_library)(
                &mut loaded.library,
                ptx.as_ptr(),
                options,
                values,
                2,
                null_mut(),
                null_mut(),
                0,
            ))?;
            check((driver.module)(&mut module, loaded.library))?;
            driver.check((driver.function)(&mut loaded.function, module, entry.as_ptr()), "find a kernel")?;
            let status = (driver.set_function_attribute)(loaded.function, MOST_SHARED_BYTES, *shared_bytes as c_int);
            driver.check(status, "give a kernel its shared memory")?;
        }
        Ok(loaded)
    }

    /// Puts a launch of so many `blocks` on the stream.
    ///
    /// # Safety
    /// `arguments` must be the kernel's, and the memory that they name must be as it expects when it runs.
    pub unsafe fn launch(&self, gpu: &Current, blocks: u32, arguments: &Arguments) -> Result<()> {
        let (Loaded { function, threads, shared_bytes, .. }, stream) = (self, gpu.stream);
        let mut pointers = arguments.pointers();
        let parameters = pointers.as_mut_ptr();
        let status = if self.starts_early {
            let (grid, block, attributes) = ([blocks, 1, 1], [*threads, 1, 1], &LaunchAttribute::EARLY_START);
            let config =
                LaunchConfig { grid, block, shared_bytes: *shared_bytes, stream, attributes, attribute_count: 1 };
            // SAFETY: there is a pointer for each parameter, and the driver copies them all before it returns.
            unsafe { (gpu.driver.for_hopper()?.launch)(&config, *function, parameters, null_mut()) }
        } else {
            // SAFETY: there is a pointer for each parameter, and the driver copies them all before it returns.
            unsafe {
                (gpu.driver.launch)(
                    *function,
                    blocks,
                    1,
                    1,
                    *threads,
                    1,
                    1,
                    *shared_bytes,
                    stream,
                    parameters,
                    null_mut(),
                )
            }
        };
        gpu.driver.check(status, "launch a kernel")
    }

    /// Adds such a launch to `graph`, to run after the node `before`, and returns its own node.
    ///
    /// # Safety
    /// `graph` must be alive, `before` a node of it, and `arguments` the kernel's.
    pub unsafe fn add_to(
        &self,
        gpu: &Current,
        graph: Handle,
        before: Option<Handle>,
        blocks: u32,
        arguments: &Arguments,
    ) -> Result<Handle> {
        let (mut pointers, mut added, driver) = (arguments.pointers(), Handle::NULL, gpu.driver);
        let (node, awaited) = (self.node(blocks, &mut pointers), before.filter(|_| !self.starts_early));
        let awaited = awaited.as_slice();
        // SAFETY: there is a pointer for each parameter, and the driver copies them all before it returns.
        let status = unsafe { (driver.add_kernel_node)(&mut added, graph, awaited.as_ptr(), awaited.len(), &node) };
        driver.check(status, "add a kernel to a graph")?;
        if let Some(before) = before.filter(|_| self.starts_early) {
            // SAFETY: both nodes are the graph's, and each list has one entry.
            let status = unsafe { (driver.for_hopper()?.add_edges)(graph, &before, &added, &Edge::EARLY_START, 1) };
            driver.check(status, "order the kernels of a graph")?;
        }
        Ok(added)
    }

    /// Gives a node other arguments, in the launches of `instance` that are yet to be asked for.
    ///
    /// # Safety
    /// `node` must be a launch of this kernel in the graph that `instance` was made from, both must be alive, and
    /// `arguments` must be the kernel's.
    pub unsafe fn update(
        &self,
        gpu: &Current,
        instance: Handle,
        node: Handle,
        blocks: u32,
        arguments: &Arguments,
    ) -> Result<()> {
        let mut pointers = arguments.pointers();
        // SAFETY: there is a pointer for each parameter, and the driver copies them all before it returns.
        let status = unsafe { (gpu.driver.set_kernel_node)(instance, node, &self.node(blocks, &mut pointers)) };
        gpu.driver.check(status, "update a graph")
    }

    fn node(&self, blocks: u32, parameters: &mut [*mut c_void]) -> KernelNode {
        KernelNode {
            function: self.function,
            grid: [blocks, 1, 1],
            block: [self.threads, 1, 1],
            shared_bytes: self.shared_bytes,
            parameters: parameters.as_mut_ptr(),
            extra: null_mut(),
        }
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if self.library != Handle::NULL
            && let Ok(gpu) = self.context.enter()
        {
            let _ = gpu.synchronize();
            // SAFETY: nothing else has the handle, and the launches of its kernel have ended.
            let _ = unsafe { (gpu.driver.unload_library)(self.library) };
        }
    }
}
