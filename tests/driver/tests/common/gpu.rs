//! A thin client of the driver API, loaded by name as a real program would load it.

use std::ffi::{CString, OsStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};

use libloading::Library;

/// Any opaque pointer of the API.
pub type Handle = *mut c_void;

/// Calls a driver function, given each argument with its C type, and returns the status.
macro_rules! cu {
    ($gpu:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let function = $gpu.symbol::<unsafe extern "C" fn($($type),*) -> std::ffi::c_uint>(stringify!($name));
        // SAFETY: each use spells out the types of `cuda.h` and passes pointers that are valid for the call.
        unsafe { function($($argument),*) }
    }};
}

/// A driver, with the context of device 0 current and a stream in it.
pub struct Gpu {
    library: &'static Library,
    pub stream: Handle,
}

/// The sizes of a one-dimensional launch: blocks, threads per block, and bytes of shared memory.
#[derive(Clone, Copy)]
pub struct Shape(pub u32, pub u32, pub u32);

impl Gpu {
    pub fn open(path: impl AsRef<OsStr>) -> Self {
        // SAFETY: a CUDA driver has no initializers with preconditions, and it is never unloaded.
        let library = Box::leak(Box::new(unsafe { Library::new(path) }.expect("the driver loads")));
        let mut gpu = Self { library, stream: null_mut() };
        assert_eq!(cu!(gpu, cuInit(0 => c_uint)), 0);
        gpu.enter(0);
        gpu
    }

    /// The function `name` as a pointer of type `F`.
    pub fn symbol<F: Copy>(&self, name: &str) -> F {
        // SAFETY: callers name the function's true type, and the library outlives the pointer.
        *unsafe { self.library.get::<F>(name.as_bytes()) }.expect("the driver exports the function")
    }

    /// Pushes the context of a device and switches to a new stream in it.
    pub fn enter(&mut self, device: c_int) {
        let mut context = null_mut();
        assert_eq!(cu!(self, cuDevicePrimaryCtxRetain(&mut context => *mut Handle, device => c_int)), 0);
        assert_eq!(cu!(self, cuCtxPushCurrent_v2(context => Handle)), 0);
        assert_eq!(cu!(self, cuStreamCreate(&mut self.stream => *mut Handle, 1 => c_uint)), 0);
    }

    pub fn name(&self) -> String {
        let mut name = [0u8; 256];
        assert_eq!(cu!(self, cuDeviceGetName(name.as_mut_ptr() => *mut u8, 256 => c_int, 0 => c_int)), 0);
        String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned()
    }

    pub fn allocate(&self, bytes: usize) -> u64 {
        let mut address = 0;
        assert_eq!(cu!(self, cuMemAlloc_v2(&mut address => *mut u64, bytes => usize)), 0);
        address
    }

    pub fn upload(&self, words: &[u32]) -> u64 {
        let (bytes, from) = (size_of_val(words), words.as_ptr());
        let to = self.allocate(bytes);
        let stream = self.stream;
        assert_eq!(cu!(self, cuMemcpyHtoDAsync_v2(to => u64, from => *const u32, bytes => usize, stream => Handle)), 0);
        to
    }

    pub fn download(&self, from: u64, count: usize) -> Result<Vec<u32>, c_uint> {
        let mut words = vec![0; count];
        let (to, bytes, stream) = (words.as_mut_ptr(), 4 * count, self.stream);
        check(cu!(self, cuMemcpyDtoHAsync_v2(to => *mut u32, from => u64, bytes => usize, stream => Handle)))?;
        check(self.synchronize()).map(|()| words)
    }

    pub fn synchronize(&self) -> c_uint {
        cu!(self, cuStreamSynchronize(self.stream => Handle))
    }

    /// Loads a module and returns its kernel `test`, or the status and the error log.
    pub fn load(&self, ptx: &str) -> Result<Handle, (c_uint, String)> {
        let ptx = CString::new(ptx).expect("the text has no NUL");
        let ([mut library, mut module, mut function], mut log) = ([null_mut(); 3], [0u8; 512]);
        let (options, mut values) = ([5, 6], [log.as_mut_ptr().expose_provenance(), log.len()]);
        let mut status = cu!(self, cuLibraryLoadData(
            &mut library => *mut Handle, ptx.as_ptr() => *const c_char,
            options.as_ptr() => *const c_uint, values.as_mut_ptr() => *mut usize, 2 => c_uint,
            null() => *const c_uint, null_mut() => *mut usize, 0 => c_uint
        ));
        if status == 0 {
            status = cu!(self, cuLibraryGetModule(&mut module => *mut Handle, library => Handle));
        }
        if status != 0 {
            return Err((status, String::from_utf8_lossy(&log[..values[1]]).into_owned()));
        }
        let name = c"test".as_ptr();
        let status =
            cu!(self, cuModuleGetFunction(&mut function => *mut Handle, module => Handle, name => *const c_char));
        assert_eq!(status, 0);
        Ok(function)
    }

    /// Launches a kernel that was made by [`kernel`].
    pub fn launch(&self, function: Handle, Shape(blocks, threads, shared): Shape, input: u64, output: u64) -> c_uint {
        let arguments = [&raw const input, &raw const output];
        cu!(self, cuLaunchKernel(
            function => Handle, blocks => c_uint, 1 => c_uint, 1 => c_uint, threads => c_uint, 1 => c_uint, 1 => c_uint,
            shared => c_uint, self.stream => Handle, arguments.as_ptr() => *const *const u64, null() => *const c_void
        ))
    }

    /// Runs a module on `input` and returns `count` words of output.
    pub fn run(&self, ptx: &str, shape: Shape, input: &[u32], count: usize) -> Result<Vec<u32>, c_uint> {
        let function = self.load(ptx).unwrap_or_else(|(status, log)| panic!("status {status}: {log}\n{ptx}"));
        let output = self.allocate(4 * count);
        check(self.launch(function, shape, self.upload(input), output))?;
        self.download(output, count)
    }
}

fn check(status: c_uint) -> Result<(), c_uint> {
    if status == 0 { Ok(()) } else { Err(status) }
}

/// A module of `declarations` and a kernel `test(input, output)` that runs `body` with these registers set:
///
/// - `%t` is the thread's index in its block and `%i` its index in the grid;
/// - `%in`, `%out` and `%sh` are the addresses of the input, the output and shared memory;
/// - `%my_in` and `%my_out` are those of word `%i`, and `%my_sh` that of word `%t`.
pub fn kernel(declarations: &str, body: &str) -> String {
    format!(
        ".version 7.1
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 shared[];
{declarations}
.visible .entry test(.param .u64 p0, .param .align 8 .b8 blob[8]) .maxntid 256, 1, 1 {{
    .reg .pred %p<4>;
    .reg .b16 %h<4>;
    .reg .b32 %r<16>, %t, %i, %sh, %my_sh;
    .reg .b64 %d<4>, %in, %out, %my_in, %my_out;
    ld.param.u64 %in, [p0];
    mov.u64 %d0, blob;
    ld.param.u64 %out, [%d0];
    cvta.to.global.u64 %out, %out;
    mov.u32 %t, %tid.x;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mad.lo.u32 %i, %r0, %r1, %t;
    mov.u32 %sh, shared;
    mad.lo.u32 %my_sh, %t, 4, %sh;
    mad.wide.u32 %my_in, %i, 4, %in;
    mad.wide.u32 %my_out, %i, 4, %out;
    {body}
    ret;
}}
"
    )
}
