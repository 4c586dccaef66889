//! Places freshly compiled code in this process, with `cranelift-jit`.

use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{Module, ModuleError, default_libcall_names};

use super::{CODE_ALIGNMENT, isa_of};
use crate::base::observe::stage;
use crate::base::{Result, error};
use crate::program::cpu::Program;
use crate::runtime::cpu::Code;

/// A module leaks its memory unless it is told to free it.
struct Owner(Option<JITModule>);

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(module) = self.0.take() {
            // SAFETY: the `Code` that owns this is the only way to the module's code, and it is being dropped.
            unsafe { module.free_memory() };
        }
    }
}

pub(crate) fn place(program: &Program) -> Result<Code> {
    if program.code.bytes.is_empty() {
        // SAFETY: there is no routine to run.
        return Ok(unsafe { Code::placed(std::ptr::null(), ()) });
    }
    let _stage = stage!("place");
    let mut owner = Owner(None);
    let module =
        owner.0.insert(JITModule::new(JITBuilder::with_isa(isa_of(program.code.target)?, default_libcall_names())));
    let refused =
        |cause: ModuleError| error!(Limit, "cannot place {} bytes of code: {cause}", program.code.bytes.len());
    let id = module.declare_anonymous_function(&module.make_signature()).map_err(refused)?;
    module.define_function_bytes(id, CODE_ALIGNMENT as u64, &program.code.bytes, &[]).map_err(refused)?;
    module.finalize_definitions().map_err(refused)?;
    let start = module.get_finalized_function(id);
    // SAFETY: the module has made the code executable, and keeps it until `owner` is dropped.
    Ok(unsafe { Code::placed(start, owner) })
}
