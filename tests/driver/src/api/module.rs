//! Modules, functions and launches.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Arc;

use super::{Geometry, Handle, Out, Status, call, produce, write_string};
use crate::driver::{Driver, LoadError, Work, compile};
use crate::machine::Launch;
use crate::status::{Error, Result};

/// The options that give the buffer of a log and its size.
const INFO_LOG: [c_uint; 2] = [3, 4];
const ERROR_LOG: [c_uint; 2] = [5, 6];
const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_uint = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: c_uint = 9;

/// Loads PTX as a library, whose one module is in the current context. The options for logs are honored, and the others only
/// tune a compiler.
///
/// # Safety
/// `image` must be null or a NUL-terminated string. `options` and `values` must each have `count` elements, and a log
/// buffer among the values must be as large as the size given for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLibraryLoadData(
    library: Out<Handle>,
    image: *const c_void,
    options: *const c_uint,
    values: *mut *mut c_void,
    count: c_uint,
    _library_options: *const c_uint,
    _library_values: *mut *mut c_void,
    library_option_count: c_uint,
) -> Status {
    produce("cuLibraryLoadData", library, || {
        if library_option_count > 0 {
            return Err(Error::NotSupported.report("unsupported option of a library"));
        }
        // Other threads may use the driver while this one parses.
        let device = Driver::lock_current()?.1;
        if image.is_null() || count > 0 && (options.is_null() || values.is_null()) {
            return Err(Error::InvalidValue);
        }
        // SAFETY: the caller passes a NUL-terminated string.
        let compiled = compile(unsafe { CStr::from_ptr(image.cast()) }.to_bytes());
        if count > 0 {
            // SAFETY: both arrays have `count` elements, and the buffers in them have their stated sizes.
            unsafe {
                let options = std::slice::from_raw_parts(options, count as usize);
                let values = std::slice::from_raw_parts_mut(values, count as usize);
                write_log(options, values, INFO_LOG, "");
                write_log(options, values, ERROR_LOG, compiled.as_ref().err().map_or("", |refusal| &refusal.log));
            }
        }
        let module =
            compiled.map_err(|LoadError { error, log }| error.report(format_args!("cannot load a module: {log}")))?;
        Ok(Driver::lock()?.load_module(device, module))
    })
}

/// Fills a log if the options ask for it, and replaces its size by the number of bytes written.
///
/// # Safety
/// The buffer of the log must be as large as the size given for it.
unsafe fn write_log(options: &[c_uint], values: &mut [*mut c_void], log: [c_uint; 2], text: &str) {
    if let [Some(buffer), Some(size)] = log.map(|wanted| options.iter().position(|&option| option == wanted)) {
        // SAFETY: the buffer has this size, an `unsigned int` that is stored in place of a pointer.
        let written = unsafe { write_string(values[buffer].cast(), values[size].addr() as c_uint as usize, text) };
        values[size] = std::ptr::without_provenance_mut(written);
    }
}

/// The module of a library, which here has the same handle.
#[unsafe(no_mangle)]
pub extern "C" fn cuLibraryGetModule(module: Out<Handle>, library: Handle) -> Status {
    produce("cuLibraryGetModule", module, || Driver::lock_current().map(|_| library))
}

/// Finds a kernel by name.
///
/// # Safety
/// `name` must be null or a NUL-terminated string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) -> Status {
    produce("cuModuleGetFunction", function, || {
        let (mut driver, _) = Driver::lock_current()?;
        if name.is_null() {
            return Err(Error::InvalidValue);
        }
        // SAFETY: the caller passes a NUL-terminated string.
        driver.function(module, unsafe { CStr::from_ptr(name) }.to_bytes())
    })
}

/// Runs the work of the library's device, then unloads it.
#[unsafe(no_mangle)]
pub extern "C" fn cuLibraryUnload(library: Handle) -> Status {
    call("cuLibraryUnload", || Driver::lock_current()?.0.unload_module(library))
}

/// Sets a kernel's limit of dynamic shared memory, or its preferred carveout, which is only a hint.
#[unsafe(no_mangle)]
pub extern "C" fn cuFuncSetAttribute(function: Handle, attribute: c_uint, value: c_int) -> Status {
    call("cuFuncSetAttribute", || match attribute {
        MAX_DYNAMIC_SHARED_SIZE_BYTES => Driver::lock()?.set_shared_limit(function, value),
        PREFERRED_SHARED_MEMORY_CARVEOUT if (-1..=100).contains(&value) => Ok(()),
        _ => Err(Error::InvalidValue),
    })
}

/// `CUDA_KERNEL_NODE_PARAMS_v1`, which holds the same as the arguments of [`cuLaunchKernel`].
#[repr(C)]
pub struct KernelParams {
    /// The kernel.
    pub function: Handle,
    /// The seven sizes, in the order of the C struct.
    pub geometry: Geometry,
    /// A pointer to each argument.
    pub arguments: *const *const c_void,
    /// The other way to pass arguments, which is not supported and must be null.
    pub extra: *const *const c_void,
}

impl KernelParams {
    /// Checks the launch and copies its arguments.
    ///
    /// # Safety
    /// `arguments` must be null or hold one pointer per parameter of the kernel, each null or valid for reading as many
    /// bytes as that parameter has.
    pub(super) unsafe fn prepare(&self, driver: &mut Driver, device: usize) -> Result<Launch> {
        if !self.extra.is_null() {
            return Err(Error::NotSupported.report("arguments must be passed in kernelParams, not in extra"));
        }
        driver.prepare_launch(device, self.function, self.geometry, |index, bytes| {
            // SAFETY: the array has an element for each parameter.
            let argument = (!self.arguments.is_null()).then(|| unsafe { self.arguments.add(index).read() });
            let argument = argument.filter(|argument| !argument.is_null()).ok_or(Error::InvalidValue)?;
            // SAFETY: the argument is as large as its parameter, and `bytes` is a new buffer of that size.
            unsafe { argument.cast::<u8>().copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
            Ok(())
        })
    }
}

/// Queues a launch, with the values that its arguments have now.
///
/// # Safety
/// `arguments` must point to one pointer per parameter of the kernel, each to a value of that parameter's size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    shared_bytes: c_uint,
    stream: Handle,
    arguments: *const *const c_void,
    extra: *const *const c_void,
) -> Status {
    call("cuLaunchKernel", || {
        let (mut driver, device) = Driver::lock_current()?;
        let geometry = Geometry { grid: [grid_x, grid_y, grid_z], block: [block_x, block_y, block_z], shared_bytes };
        // SAFETY: the caller's arguments match the kernel's parameters.
        let launch = unsafe { KernelParams { function, geometry, arguments, extra }.prepare(&mut driver, device) }?;
        driver.submit(device, stream, Work::Launch(Arc::new(launch)))
    })
}

/// `CUlaunchConfig`, with at most one attribute.
#[repr(C)]
pub struct LaunchConfig<'a> {
    geometry: Geometry,
    stream: Handle,
    attribute: Option<&'a LaunchAttribute>,
    attribute_count: c_uint,
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    id: c_uint,
    padding: c_uint,
    value: [c_int; 16],
}

/// Like [`cuLaunchKernel`]. The one attribute that it knows lets the kernel start early.
///
/// # Safety
/// `arguments` must point to one pointer per parameter of the kernel, each to a value of that parameter's size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernelEx(
    config: Option<&LaunchConfig>,
    function: Handle,
    arguments: *const *const c_void,
    extra: *const *const c_void,
) -> Status {
    const PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;
    // It counts as the plain launch that it otherwise is.
    call("cuLaunchKernel", || {
        let (mut driver, device) = Driver::lock_current()?;
        let &LaunchConfig { geometry, stream, attribute, attribute_count } = config.ok_or(Error::InvalidValue)?;
        let starts_early = match (attribute_count, attribute) {
            (0, _) => false,
            (1, Some(LaunchAttribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, value, .. })) => value[0] != 0,
            _ => return Err(Error::NotSupported.report("unsupported attributes of a launch")),
        };
        // SAFETY: the caller's arguments match the kernel's parameters.
        let launch = unsafe { KernelParams { function, geometry, arguments, extra }.prepare(&mut driver, device) }?;
        driver.submit(device, stream, Work::Launch(Arc::new(Launch { starts_early, ..launch })))
    })
}
