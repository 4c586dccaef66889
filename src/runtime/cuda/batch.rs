//! Launches that a call has gathered, and what they need to go to the stream.

use std::sync::{Arc, OnceLock};

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::arguments::Arguments;
use super::context::{Context, Current};
use super::helpers::with_helpers;
use super::memory::{address_of, release_unused};
use super::module::Loaded;
use crate::base::{ErrorKind, Result, intern};
use crate::graph::Constant;
use crate::program::cuda::{ModuleId, Parameter, Program, TensorMap};
use crate::program::{Place, SizeId};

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
    /// This entry of the call's table. That starts with the status and the alarm.
    Table(usize),
    Turn,
}

/// What a call must put in an entry of its table.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Entry {
    Symbol(usize),
    Address(Place),
    Size(SizeId),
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
    /// The entries of the table that are symbols.
    pub symbols: Vec<usize>,
}

pub(super) struct Prepared {
    module: ModuleId,
    words: Vec<Source>,
    /// Each with the sources of its address, its length, its lines and its stride.
    tensor_maps: Vec<([Source; 4], TensorMap<SizeId>)>,
    /// The entries of the table that it reads, each with its number.
    pub entries: Vec<(usize, Entry)>,
    /// Whether its number of blocks depends on the call.
    pub is_dynamic: bool,
    /// The most blocks that are worth launching.
    pub most_blocks: u32,
}

impl Prepared {
    /// Whether it has values that differ between two tables: in a tensor map, or as words for entries that are `fixed`.
    pub fn differs(&self, [first, second]: [&[u64]; 2], fixed: &[usize]) -> bool {
        let words = self.words.iter().filter(|word| matches!(word, Source::Table(entry) if fixed.contains(entry)));
        let mut sources = self.tensor_maps.iter().flat_map(|(sources, _)| sources).chain(words);
        sources.any(|source| matches!(*source, Source::Table(entry) if first[entry] != second[entry]))
    }
}

/// Numbers the entries of a program's table.
struct TableBuilder<'a> {
    program: &'a Program,
    constants: &'a [Constant],
    numbers: FxHashMap<Entry, usize>,
    /// Those of the variant in hand.
    entries: Vec<(usize, Entry)>,
}

impl TableBuilder<'_> {
    fn source(&mut self, entry: Entry) -> Source {
        match entry {
            Entry::Address(Place::Constant(id)) => {
                return Source::Fixed(address_of(self.constants[id.index()].stored().as_ptr()));
            }
            Entry::Size(size) => {
                if let Some(value) = self.program.sizes[size].as_const() {
                    return Source::Fixed(value as u64);
                }
            }
            _ => {}
        }
        let next = STATUS_ENTRIES + self.numbers.len();
        let number = *self.numbers.entry(entry).or_insert(next);
        intern(&mut self.entries, (number, entry));
        Source::Table(number)
    }

    fn word(&mut self, parameter: Parameter) -> Source {
        match parameter {
            Parameter::Turn => Source::Turn,
            Parameter::Status => Source::Table(0),
            Parameter::Alarm => Source::Table(1),
            Parameter::Symbol(id) => self.source(Entry::Symbol(id)),
            Parameter::Address(place) => self.source(Entry::Address(place)),
        }
    }

    fn tensor_map(&mut self, map: &TensorMap<SizeId>) -> ([Source; 4], TensorMap<SizeId>) {
        let [length, lines, stride] = [map.length, map.lines, map.stride].map(|size| self.source(Entry::Size(size)));
        ([self.source(Entry::Address(map.place)), length, lines, stride], map.clone())
    }
}

impl Kernels {
    /// The `constants` are on the GPU, and must stay alive.
    pub fn new(context: &'static Context, program: Arc<Program>, constants: &[Constant]) -> Kernels {
        let mut table =
            TableBuilder { program: &program, constants, numbers: FxHashMap::default(), entries: Vec::new() };
        let mut variants = Vec::new();
        for kernel in program.kernels() {
            let prepared = kernel.variants.iter().map(|variant| Prepared {
                module: variant.module,
                words: variant.parameters.iter().map(|&parameter| table.word(parameter)).collect(),
                tensor_maps: variant.tensor_maps.iter().map(|map| table.tensor_map(map)).collect(),
                entries: std::mem::take(&mut table.entries),
                is_dynamic: program.sizes[variant.blocks].as_const().is_none(),
                most_blocks: if program.code.modules[variant.module.index()].is_persistent {
                    context.multiprocessors
                } else {
                    i32::MAX as u32
                },
            });
            variants.push(prepared.collect());
        }
        let (modules, table_len) =
            (program.code.modules.iter().map(|_| OnceLock::new()).collect(), STATUS_ENTRIES + table.numbers.len());
        let symbols = table.numbers.iter().filter(|(entry, _)| matches!(entry, Entry::Symbol(_)));
        let symbols = symbols.map(|(_, &number)| number).collect();
        Kernels { context, program, variants, modules, table_len, symbols }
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

    /// Its module, which must have been loaded.
    pub fn module(&self, launch: Launch) -> &Loaded {
        self.modules[self.prepared(launch).module.index()].get().expect("the module is loaded")
    }

    /// Its arguments, in a call that has this `table`. A word refers to an entry's copy on the GPU if that has an `address`.
    pub fn arguments(
        &self,
        gpu: &Current,
        launch: Launch,
        table: &[u64],
        address: impl Fn(usize) -> Option<u64>,
    ) -> Result<Arguments> {
        let prepared = self.prepared(launch);
        let value = |source: Source| match source {
            Source::Fixed(value) => value,
            Source::Table(entry) => table[entry],
            Source::Turn => launch.turn.into(),
        };
        let mut arguments = Arguments::of_words(prepared.words.iter().map(|&source| match source {
            Source::Table(entry) if let Some(address) = address(entry) => address + 1,
            _ => value(source) << 1,
        }));
        for (sources, map) in &prepared.tensor_maps {
            arguments.add_tensor_map(gpu, map, sources.map(value))?;
        }
        Ok(arguments)
    }

    /// Puts each of `launches` on the stream by itself.
    ///
    /// # Safety
    /// Their modules must be loaded, and `table` must have the values with which each is safe to run.
    pub unsafe fn launch_each(&self, gpu: &Current, launches: &[Launch], table: &[u64]) -> Result<()> {
        for &launch in launches {
            let arguments = self.arguments(gpu, launch, table, |_| None)?;
            // SAFETY: these are the kernel's parameters, with the call's values.
            unsafe { self.module(launch).launch(gpu, launch.blocks, &arguments)? };
        }
        Ok(())
    }
}
