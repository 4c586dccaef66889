//! Launches that a call has gathered, and what they need to go to the stream.

use std::sync::{Arc, OnceLock};

use rayon::prelude::*;
use smallvec::SmallVec;

use super::context::{Context, Current};
use super::helpers::with_helpers;
use super::memory::{address_of, release_unused};
use super::module::Loaded;
use crate::base::{ErrorKind, Result};
use crate::graph::Constant;
use crate::program::Place;
use crate::program::cuda::{ModuleId, Parameter, Program};

/// One launch of a batch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Launch {
    pub kernel: u32,
    pub variant: u32,
    pub blocks: u32,
    pub turn: u32,
}

/// Where a parameter's value comes from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// It is the same in every call.
    Fixed(u64),
    /// This entry of the call's table. That has the status, the alarm, the symbols, the slots, and then the held
    /// tensors.
    Table(usize),
    Turn,
}

/// The entries for the status and the alarm.
pub(super) const STATUS_ENTRIES: usize = 2;

/// The kernels of one program, ready to launch.
pub(super) struct Kernels {
    context: &'static Context,
    program: Arc<Program>,
    /// For each kernel, each of its variants.
    variants: Vec<Vec<Prepared>>,
    modules: Vec<OnceLock<Arc<Loaded>>>,
    pub table_len: usize,
}

pub(super) struct Prepared {
    module: ModuleId,
    pub sources: Vec<Source>,
    /// Whether its number of blocks depends on the call.
    pub is_dynamic: bool,
}

impl Kernels {
    /// The `constants` are on the GPU, and must stay alive. The graph has so many `symbols`.
    pub fn new(context: &'static Context, program: Arc<Program>, constants: &[Constant], symbols: usize) -> Kernels {
        let (first_slot, mut table_len) = (STATUS_ENTRIES + symbols, STATUS_ENTRIES);
        let mut source = |parameter: &Parameter| {
            let entry = match *parameter {
                Parameter::Address(Place::Constant(id)) => {
                    return Source::Fixed(address_of(constants[id.index()].stored().as_ptr()));
                }
                Parameter::Turn => return Source::Turn,
                Parameter::Status => 0,
                Parameter::Alarm => 1,
                Parameter::Symbol(id) => STATUS_ENTRIES + id,
                Parameter::Address(Place::Workspace(slot)) => first_slot + slot.index(),
                Parameter::Address(Place::Held(held)) => first_slot + program.workspace.len() + held.index(),
            };
            table_len = table_len.max(entry + 1);
            Source::Table(entry)
        };
        let mut variants = Vec::new();
        for kernel in program.kernels() {
            let prepared = kernel.variants.iter().map(|variant| Prepared {
                module: variant.module,
                sources: variant.parameters.iter().map(&mut source).collect(),
                is_dynamic: program.sizes[variant.blocks].as_const().is_none(),
            });
            variants.push(prepared.collect());
        }
        let modules = program.code.modules.iter().map(|_| OnceLock::new()).collect();
        Kernels { context, program, variants, modules, table_len }
    }

    pub fn prepared(&self, launch: Launch) -> &Prepared {
        &self.variants[launch.kernel as usize][launch.variant as usize]
    }

    /// Has the driver compile every module.
    pub fn load_all(&self) -> Result<()> {
        self.load((0..self.modules.len()).map(ModuleId::new))
    }

    /// Has the driver compile the modules that `launches` need.
    pub fn load_for(&self, launches: &[Launch]) -> Result<()> {
        self.load(launches.iter().map(|&launch| self.prepared(launch).module))
    }

    fn load(&self, wanted: impl Iterator<Item = ModuleId>) -> Result<()> {
        let mut missing: Vec<usize> =
            wanted.map(ModuleId::index).filter(|&id| self.modules[id].get().is_none()).collect();
        missing.sort_unstable();
        missing.dedup();
        let load = |&id: &usize| {
            let attempt = || Loaded::of(self.context, &self.program.code.modules[id]);
            let loaded = match attempt() {
                // The pool may be holding the room that the code needs.
                Err(error) if error.kind() == ErrorKind::Limit => {
                    release_unused(self.context).and_then(|()| attempt())?
                }
                outcome => outcome?,
            };
            self.modules[id].get_or_init(|| loaded);
            Ok(())
        };
        if missing.len() > 1 {
            with_helpers(|| missing.par_iter().try_for_each(load))
        } else {
            missing.iter().try_for_each(load)
        }
    }

    /// Its module, which must have been loaded, and its parameters. `entry` gives the word for an entry of the table.
    pub fn arguments(&self, launch: Launch, entry: impl Fn(usize) -> u64) -> (&Loaded, SmallVec<[u64; 16]>) {
        let prepared = self.prepared(launch);
        let words = prepared.sources.iter().map(|source| match *source {
            Source::Fixed(value) => value << 1,
            Source::Table(number) => entry(number),
            Source::Turn => u64::from(launch.turn) << 1,
        });
        (self.modules[prepared.module.index()].get().expect("the module is loaded"), words.collect())
    }

    /// Puts each of `launches` on the stream by itself.
    ///
    /// # Safety
    /// Their modules must be loaded, and `table` must have the values with which each is safe to run.
    pub unsafe fn launch_each(&self, gpu: &Current, launches: &[Launch], table: &[u64]) -> Result<()> {
        for &launch in launches {
            let (module, words) = self.arguments(launch, |entry| table[entry] << 1);
            // SAFETY: these are the kernel's parameters, with the call's values.
            unsafe { module.launch(gpu, launch.blocks, &words)? };
        }
        Ok(())
    }
}
