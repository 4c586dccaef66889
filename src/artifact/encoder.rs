//! Gathers the sections of a file, and makes the manifest's entries for them.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::container::{File, Writer};
use super::format::manifest::{
    FunctionEntry, HiddenInputEntry, Index, PackedEntry, ProgramEntry, Section, VariantEntry, WeightEntry,
};
use super::format::{self, ABI, GlobalValue, VERSION};
use crate::base::{Array, Buffer, DType, Result};
use crate::graph::Graph;
use crate::program::cpu::{Program, Target};
use crate::program::cuda::{self, Gpu};

const PRODUCER: &str = concat!("tracekiln ", env!("CARGO_PKG_VERSION"));

/// A file that is being made. It borrows the weights instead of copying them.
#[derive(Default)]
pub(crate) struct Encoder<'a> {
    writer: Writer<'a>,
    weights: Vec<WeightEntry>,
    /// The number of each weight, by its section's offset, its dtype and its shape.
    weight_numbers: FxHashMap<(usize, DType, Vec<usize>), usize>,
    targets: BTreeSet<Target>,
    gpus: BTreeSet<Gpu>,
    /// Read off the graphs and the code as they are added, so that none can be forgotten.
    builtins: BTreeSet<String>,
    files: BTreeMap<String, Section>,
}

impl<'a> Encoder<'a> {
    /// Adds a graph with its constants and programs. The entry has no hidden inputs and no backward half yet.
    pub fn variant<'p>(
        &mut self,
        graph: &'a Graph,
        backend: &str,
        programs: impl IntoIterator<Item = &'p Program>,
        gpu_programs: impl IntoIterator<Item = &'p cuda::Program>,
    ) -> Result<VariantEntry> {
        // What loading would refuse is refused now.
        let encoded = format::encode_graph(graph)?;
        format::decode_graph(&encoded, graph.constants.clone(), VERSION)?;
        self.builtins.extend(graph.builtins().into_iter().map(String::from));

        let (signature, names) = (&graph.signature, graph.signature.symbol_names());
        let constants = graph.constants.iter().enumerate();
        let packed = constants.filter_map(|(number, constant)| Some(PackedEntry::new(number, constant.as_packed()?)));
        let mut programs = programs.into_iter().map(|program| self.program(program)).collect::<Result<Vec<_>>>()?;
        for program in gpu_programs {
            programs.push(self.gpu_program(program)?);
        }
        Ok(VariantEntry {
            arguments: signature.arguments.show(&names),
            results: signature.results.show(&names),
            guards: signature.show_guards(),
            backend: backend.into(),
            programs,
            graph: self.writer.add(encoded),
            constants: graph.constants.iter().map(|constant| self.weight(constant.stored())).collect(),
            packed: packed.collect(),
            reads: Vec::new(),
            writes: Vec::new(),
            backward: None,
            model_inputs: None,
        })
    }

    /// Adds a dense array, unless the file has an equal one, and returns its number.
    pub fn weight(&mut self, array: &'a Array) -> usize {
        let section = self.writer.add(array.bytes());
        *self.weight_numbers.entry((section.offset, array.dtype(), array.shape().to_vec())).or_insert_with(|| {
            self.weights.push(WeightEntry::new(array, section));
            self.weights.len() - 1
        })
    }

    pub fn global(&mut self, value: &GlobalValue) -> Result<Section> {
        Ok(self.writer.add(format::encode_global(value)?))
    }

    pub fn files(&mut self, files: &'a BTreeMap<String, Buffer>) {
        self.files.extend(files.iter().map(|(name, bytes)| (name.clone(), self.writer.add(bytes.bytes()))));
    }

    pub fn finish(self, functions: Vec<FunctionEntry>, hidden_inputs: Vec<HiddenInputEntry>) -> Result<File<'a>> {
        let manifest = Index {
            producer: PRODUCER.into(),
            abi: ABI,
            targets: self.targets.iter().map(Target::to_string).chain(self.gpus.iter().map(Gpu::to_string)).collect(),
            builtins: self.builtins.into_iter().collect(),
            functions,
            hidden_inputs,
            weights: self.weights,
            files: self.files,
        };
        manifest.check_limits()?;
        self.writer.finish(manifest.to_string())
    }

    fn gpu_program(&mut self, program: &cuda::Program) -> Result<ProgramEntry> {
        let encoded = format::encode_gpu_program(program)?;
        format::decode_gpu_program(&encoded, VERSION)?;
        self.gpus.insert(program.code.gpu);
        Ok(ProgramEntry { target: program.code.gpu.to_string(), section: self.writer.add(encoded) })
    }

    fn program(&mut self, program: &Program) -> Result<ProgramEntry> {
        let encoded = format::encode_program(program)?;
        // Some limits show only in decoding.
        format::decode_program(&encoded, VERSION)?;
        self.targets.insert(program.code.target);
        self.builtins.extend(program.code.imports.iter().map(|import| import.name().to_string()));
        Ok(ProgramEntry { target: program.code.target.to_string(), section: self.writer.add(encoded) })
    }
}
