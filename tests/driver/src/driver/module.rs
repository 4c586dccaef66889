//! Modules, their functions, and the checks that a launch must pass.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::{Driver, Handle};
use crate::config::{CONFIG, DEFAULT_SHARED_LIMIT, Version};
use crate::machine::{Dim3, Image, Launch, volume};
use crate::memory::Place;
use crate::ptx::{self, Module, ParseError};
use crate::status::{Error, Result};

const GRID_LIMIT: Dim3 = [i32::MAX as u32, 65535, 65535];
const BLOCK_LIMIT: Dim3 = [1024, 1024, 64];
const THREAD_LIMIT: u64 = 1024;

/// Why a module cannot be loaded, with the text for the caller's error log.
pub struct LoadError {
    pub error: Error,
    pub log: String,
}

/// Parses a module and checks that the device and the driver can run it. This needs no lock.
pub fn compile(source: &[u8]) -> std::result::Result<Module, LoadError> {
    let refuse = |error, log| Err(LoadError { error, log });
    let Some(source) = str::from_utf8(source).ok().filter(|source| source.is_ascii()) else {
        return refuse(Error::InvalidPtx, "the module is not ASCII text".into());
    };
    if let Some(folder) = &CONFIG.dump
        && let Err(error) = dump(folder, source)
    {
        return refuse(Error::OperatingSystem, format!("cannot dump the module in {}: {error}", folder.display()));
    }
    let module = match ptx::parse(source) {
        Ok(module) => module,
        Err(ParseError { line, message }) => {
            return refuse(Error::InvalidPtx, format!("line {line} `{}`: {message}", ptx::source_line(source, line)));
        }
    };
    if module.isa > CONFIG.newest_isa() {
        let Version(major, minor) = module.isa;
        return refuse(Error::UnsupportedPtxVersion, format!("version {major}.{minor} is too new for the driver"));
    }
    if module.target > CONFIG.capability || module.exact_target && module.target != CONFIG.capability {
        let Version(major, minor) = CONFIG.capability;
        return refuse(Error::InvalidPtx, format!("the target does not run on compute capability {major}.{minor}"));
    }
    Ok(module)
}

fn dump(folder: &Path, source: &str) -> std::io::Result<()> {
    static WRITING: Mutex<()> = Mutex::new(());

    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    let path = folder.join(format!("{:016x}.ptx", hasher.finish()));
    let _writing = WRITING.lock();
    if path.exists() {
        return Ok(());
    }
    // Renaming keeps a process that is killed from leaving half a module.
    let partial = path.with_extension(format!("{}.partial", std::process::id()));
    std::fs::create_dir_all(folder)?;
    std::fs::write(&partial, source)?;
    std::fs::rename(partial, path)
}

/// A loaded module.
pub struct Loaded {
    image: Arc<Image>,
    /// The handle of each kernel.
    functions: Vec<Handle>,
}

/// A kernel of a loaded module.
pub struct Function {
    image: Arc<Image>,
    kernel: usize,
    shared_limit: u32,
}

/// The sizes of a launch.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Geometry {
    /// In blocks, along x, y and z.
    pub grid: Dim3,
    /// In threads, along x, y and z.
    pub block: Dim3,
    /// The dynamic shared memory of each block.
    pub shared_bytes: u32,
}

impl Driver {
    pub fn load_module(&mut self, device: usize, module: Module) -> Handle {
        let mut globals = Vec::new();
        for bytes in &module.globals {
            let address = self.memory.allocate(bytes.len(), Place::Variable(device));
            self.memory.upload(address, bytes).expect("the allocation fits the variable");
            globals.push(address);
        }
        let image = Arc::new(Image { module, device, globals });
        let function = |kernel| Function { image: image.clone(), kernel, shared_limit: DEFAULT_SHARED_LIMIT };
        let functions = (0..image.module.kernels.len()).map(|kernel| self.functions.insert(function(kernel))).collect();
        self.modules.insert(Loaded { image, functions })
    }

    /// Unloads a module after the work of its device has run.
    pub fn unload_module(&mut self, module: Handle) -> Result {
        let Loaded { image, functions } = self.modules.remove(module)?;
        let health = self.synchronize_device(image.device);
        for function in functions {
            self.functions.remove(function)?;
        }
        for &address in &image.globals {
            self.memory.free(address);
        }
        health
    }

    pub fn function(&mut self, module: Handle, name: &[u8]) -> Result<Handle> {
        let Loaded { image, functions } = self.modules.get(module)?;
        let index = image.module.kernels.iter().position(|kernel| kernel.name.as_bytes() == name);
        Ok(functions[index.ok_or(Error::NotFound)?])
    }

    /// Sets the most dynamic shared memory that a launch of `function` may ask for.
    pub fn set_shared_limit(&mut self, function: Handle, bytes: i32) -> Result {
        let function = self.functions.get(function)?;
        let bytes = u32::try_from(bytes).ok().filter(|&bytes| bytes <= CONFIG.shared_limit());
        function.shared_limit = bytes.ok_or(Error::InvalidValue)?;
        Ok(())
    }

    /// Checks a launch on the current `device`. `read_argument` fills in the bytes of the argument with a given index.
    pub fn prepare_launch(
        &mut self,
        device: usize,
        function: Handle,
        geometry: Geometry,
        mut read_argument: impl FnMut(usize, &mut [u8]) -> Result,
    ) -> Result<Launch> {
        let Function { image, kernel: index, shared_limit } = self.functions.get(function)?;
        let kernel = &image.module.kernels[*index];
        let refuse = |error: Error, why: &str| {
            Err(error.report(format_args!("cannot launch kernel {} with {geometry:?}: {why}", kernel.name)))
        };
        let Geometry { grid, block, shared_bytes } = geometry;
        let fits = |extents: Dim3, limit: Dim3| (0..3).all(|axis| (1..=limit[axis]).contains(&extents[axis]));
        if image.device != device {
            return refuse(Error::InvalidHandle, "its module does not belong to the current context");
        }
        if !fits(grid, GRID_LIMIT) || !fits(block, BLOCK_LIMIT) || volume(block) > THREAD_LIMIT {
            return refuse(Error::InvalidValue, "the grid or the block is empty or too large");
        }
        if kernel.max_threads.is_some_and(|limit| volume(block) > limit) {
            return refuse(Error::InvalidValue, "the block is larger than its .maxntid");
        }
        if shared_bytes > *shared_limit {
            return refuse(Error::InvalidValue, &format!("its limit of shared memory is {shared_limit} bytes"));
        }

        let mut parameters = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
        for (position, &Range { start, end }) in kernel.parameters.iter().enumerate() {
            read_argument(position, &mut parameters[start..end])?;
        }
        Ok(Launch { image: image.clone(), kernel: *index, grid, block, shared_bytes, parameters, starts_early: false })
    }
}
