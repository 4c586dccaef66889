//! NVIDIA's driver, which is loaded when a GPU is first asked for.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ops::Deref;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::Library;

use crate::base::{Error, Result, ensure, error};
use crate::program::cuda::Gpu;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// One of the driver's own objects.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(super) struct Handle(*mut c_void);

// SAFETY: only the driver looks behind a handle, and it takes them from any thread.
unsafe impl Send for Handle {}
// SAFETY: likewise.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Handle = Handle(null_mut());
}

/// A `CUresult`.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Status(c_int);

impl Status {
    const SUCCESS: Status = Status(0);
    pub const OUT_OF_MEMORY: Status = Status(2);
    const NO_DEVICE: Status = Status(100);
}

/// A `CUDA_KERNEL_NODE_PARAMS_v1`.
#[repr(C)]
pub(super) struct KernelNode {
    pub function: Handle,
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub parameters: *mut *mut c_void,
    pub extra: *mut *mut c_void,
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// A `CUlaunchAttribute`: its number, a word of padding, and its value.
#[repr(C, align(8))]
pub(super) struct LaunchAttribute([c_uint; 2], [c_int; 16]);

impl LaunchAttribute {
    /// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, allowed.
    pub const EARLY_START: LaunchAttribute = LaunchAttribute([6, 0], [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
}

/// A `CUgraphEdgeData`: the port that it leaves, the one that it enters, its type, and padding.
#[repr(C)]
pub(super) struct Edge([u8; 8]);

impl Edge {
    /// From the programmatic port, and of the programmatic type.
    pub const EARLY_START: Edge = Edge([1, 0, 1, 0, 0, 0, 0, 0]);
}

/// A `CUtensorMap`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(128))]
pub(super) struct EncodedMap([u64; 16]);

macro_rules! functions {
    ($(#[$doc:meta])* $table:ident: $($field:ident = $name:literal($($argument:ty),*);)*) => {
        $(#[$doc])*
        pub(super) struct $table {
            $(pub $field: unsafe extern "system" fn($($argument),*) -> Status,)*
        }

        impl $table {
            /// # Safety
            /// None of them may be called once `library` is gone.
            unsafe fn bind(library: &Library) -> Result<$table> {
                // SAFETY: each type is the function's own in cuda.h, and the library lives as long as the pointers.
                Ok($table { $($field: unsafe { symbol(library, $name)? },)* })
            }
        }
    };
}

pub(super) struct Driver {
    functions: Functions,
    for_hopper: Option<HopperFunctions>,
    /// The version of CUDA that it supports, as a major and a minor number.
    pub version: (i32, i32),
    _library: Library,
}

impl Deref for Driver {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

functions! {
    /// What only code for `sm_90a` needs, and older drivers lack.
    HopperFunctions:
    launch = "cuLaunchKernelEx"(*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void);
    add_edges = "cuGraphAddDependencies_v2"(Handle, *const Handle, *const Handle, *const Edge, usize);
    encode_tensor_map = "cuTensorMapEncodeTiled"(
        *mut EncodedMap, c_int, u32, u64, *const u64, *const u64, *const u32, *const u32, c_int, c_int, c_int, c_int
    );
}

functions! {
    /// The driver's functions, by the names of their first versions that take 64-bit addresses.
    Functions:
    init = "cuInit"(c_uint);
    error_name = "cuGetErrorName"(Status, *mut *const c_char);
    device_count = "cuDeviceGetCount"(*mut c_int);
    device = "cuDeviceGet"(*mut c_int, c_int);
    device_name = "cuDeviceGetName"(*mut c_char, c_int, c_int);
    device_attribute = "cuDeviceGetAttribute"(*mut c_int, c_int, c_int);
    retain_primary_context = "cuDevicePrimaryCtxRetain"(*mut Handle, c_int);
    push_context = "cuCtxPushCurrent_v2"(Handle);
    pop_context = "cuCtxPopCurrent_v2"(*mut Handle);
    create_stream = "cuStreamCreate"(*mut Handle, c_uint);
    wait_for_stream = "cuStreamSynchronize"(Handle);
    allocate = "cuMemAlloc_v2"(*mut u64, usize);
    free = "cuMemFree_v2"(u64);
    memory_info = "cuMemGetInfo_v2"(*mut usize, *mut usize);
    allocate_pinned = "cuMemHostAlloc"(*mut *mut u8, usize, c_uint);
    free_pinned = "cuMemFreeHost"(*mut u8);
    copy_to_device = "cuMemcpyHtoDAsync_v2"(u64, *const u8, usize, Handle);
    copy_to_host = "cuMemcpyDtoHAsync_v2"(*mut u8, u64, usize, Handle);
    copy_on_device = "cuMemcpyDtoDAsync_v2"(u64, u64, usize, Handle);
    fill = "cuMemsetD8Async"(u64, u8, usize, Handle);
    create_event = "cuEventCreate"(*mut Handle, c_uint);
    record_event = "cuEventRecord"(Handle, Handle);
    wait_for_event = "cuEventSynchronize"(Handle);
    time_between = "cuEventElapsedTime"(*mut f32, Handle, Handle);
    destroy_event = "cuEventDestroy_v2"(Handle);
    load_library = "cuLibraryLoadData"(
        *mut Handle, *const c_char, *mut c_int, *mut *mut c_void, c_uint, *mut c_int, *mut *mut c_void, c_uint
    );
    module = "cuLibraryGetModule"(*mut Handle, Handle);
    function = "cuModuleGetFunction"(*mut Handle, Handle, *const c_char);
    unload_library = "cuLibraryUnload"(Handle);
    set_function_attribute = "cuFuncSetAttribute"(Handle, c_int, c_int);
    launch = "cuLaunchKernel"(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void
    );
    create_graph = "cuGraphCreate"(*mut Handle, c_uint);
    add_kernel_node = "cuGraphAddKernelNode"(*mut Handle, Handle, *const Handle, usize, *const KernelNode);
    instantiate_graph = "cuGraphInstantiateWithFlags"(*mut Handle, Handle, u64);
    set_kernel_node = "cuGraphExecKernelNodeSetParams"(Handle, Handle, *const KernelNode);
    launch_graph = "cuGraphLaunch"(Handle, Handle);
    destroy_instance = "cuGraphExecDestroy"(Handle);
    destroy_graph = "cuGraphDestroy"(Handle);
}

/// # Safety
/// `Function` must be the type of the function called `name`, and must not be called once `library` is gone.
unsafe fn symbol<Function: Copy>(library: &Library, name: &str) -> Result<Function> {
    // SAFETY: the type is the function's own.
    let found = unsafe { library.get::<Function>(name) };
    found.map(|function| *function).map_err(|_| error!(Device, "the NVIDIA driver has no {name}; install a newer one"))
}

impl Driver {
    /// The driver, started. A failure is final for the process, as it is in the driver itself.
    pub fn get() -> Result<&'static Driver> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Driver::start).as_ref().map_err(Error::clone)
    }

    fn start() -> Result<Driver> {
        // SAFETY: loading NVIDIA's library runs nothing that has conditions.
        let library = unsafe { Library::new(LIBRARY) }.map_err(|cause| {
            let cause = std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string);
            error!(Device, "the NVIDIA driver cannot be loaded ({cause}); install it, or in a container pass it in")
        })?;
        let mut number = 0;
        // SAFETY: this is the function's type, and it writes one integer. If it fails, the version stays 0.
        let _ = unsafe {
            symbol::<unsafe extern "system" fn(*mut c_int) -> Status>(&library, "cuDriverGetVersion")?(&mut number)
        };
        let (version, oldest) = ((number / 1000, number % 1000 / 10), Gpu::Sm80.oldest_driver());
        ensure!(
            version >= oldest,
            Device,
            "the NVIDIA driver is for CUDA {}.{}; install one for CUDA {}.{} or later",
            version.0,
            version.1,
            oldest.0,
            oldest.1
        );

        // SAFETY: the functions are kept together with their library.
        let (functions, for_hopper) = unsafe {
            let for_hopper = (version >= Gpu::Sm90a.oldest_driver()).then(|| HopperFunctions::bind(&library));
            (Functions::bind(&library)?, for_hopper.transpose()?)
        };
        let driver = Driver { functions, for_hopper, version, _library: library };
        // SAFETY: it takes only flags, which must be 0.
        let status = unsafe { (driver.init)(0) };
        ensure!(status != Status::NO_DEVICE, Device, "the NVIDIA driver finds no GPU; see CUDA_VISIBLE_DEVICES");
        driver.check(status, "start")?;
        Ok(driver)
    }

    /// The functions that code for `sm_90a` needs.
    pub fn for_hopper(&self) -> Result<&HopperFunctions> {
        self.for_hopper.as_ref().ok_or_else(|| error!(Device, "the NVIDIA driver is too old for this code"))
    }

    /// An error unless `status` is a success. `action` is what was tried.
    #[inline]
    pub fn check(&self, status: Status, action: &str) -> Result<()> {
        if status == Status::SUCCESS { Ok(()) } else { Err(self.failure(status, action)) }
    }

    #[cold]
    fn failure(&self, status: Status, action: &str) -> Error {
        if status == Status::OUT_OF_MEMORY {
            return error!(
                Limit,
                "the GPU has no room to {action}; drop tensors that are on it, or end other programs"
            );
        }
        let mut name = null();
        // SAFETY: it writes null, or the address of a string that lives as long as the library.
        let name = unsafe {
            let _ = (self.error_name)(status, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        error!(Device, "the NVIDIA driver failed to {action}: {} ({})", name.to_string_lossy(), status.0)
    }
}
