//! The driver's error codes, and the reports that go with them.

use std::ffi::CStr;
use std::fmt::Display;
use std::io::Write;

macro_rules! errors {
    ($($variant:ident = $code:literal, $name:literal;)+) => {
        /// A `CUresult` other than success.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Error {
            $($variant = $code,)+
        }

        /// The name in `cuda.h` of a `CUresult` that the stand-in can return.
        pub fn name(code: u32) -> Option<&'static CStr> {
            match code {
                0 => Some(c"CUDA_SUCCESS"),
                $($code => Some($name),)+
                _ => None,
            }
        }
    };
}

errors! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX";
    UnsupportedPtxVersion = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION";
    OperatingSystem = 304, c"CUDA_ERROR_OPERATING_SYSTEM";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND";
    NotReady = 600, c"CUDA_ERROR_NOT_READY";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS";
    IllegalInstruction = 715, c"CUDA_ERROR_ILLEGAL_INSTRUCTION";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED";
}

impl Error {
    /// Explains the error in one line on stderr, and returns it.
    pub fn report(self, message: impl Display) -> Self {
        // One write keeps the line whole among other threads' output. If it fails, the code still tells the caller.
        let _ = std::io::stderr().write_all(format!("CUDA stand-in: {message}\n").as_bytes());
        self
    }
}

/// The outcome of a driver call.
pub type Result<T = ()> = std::result::Result<T, Error>;
