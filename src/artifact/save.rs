//! From functions to a file.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Artifact;
use super::container::{File, Writer};

use super::link::StoredValue;
use super::manifest::{FunctionEntry, HiddenInputEntry, Index, ProgramEntry, VariantEntry, WeightEntry};
use crate::base::{Array, DType, Expr, Result, codec, ensure, error};
use crate::graph::{Graph, Pattern, TensorSpec, Token, Type};
use crate::runtime::program::ABI;
use crate::runtime::{Executable, Program};
use crate::tensor::{Cell, Linkage};

pub(super) const PRODUCER: &str = concat!("tracekiln ", env!("CARGO_PKG_VERSION"));

/// Gives `write` the file, which borrows the weights instead of copying them.
pub(super) fn encode(artifact: &Artifact, write: impl FnOnce(File<'_>) -> Result<()>) -> Result<()> {
    ensure!(!artifact.functions.is_empty(), Argument, "the artifact has no function");
    let variants = || artifact.functions.values().flat_map(|function| function.variants.iter());
    let hidden =
        hidden_inputs(variants().flat_map(|v| v.executable.globals.reads.iter().chain(&v.executable.globals.writes)))?;

    let mut encoder = Encoder { hidden: &hidden, ..Encoder::default() };
    let mut functions = Vec::new();
    for (name, function) in &artifact.functions {
        let variants = function
            .variants
            .iter()
            .map(|variant| encoder.variant(&variant.executable, &variant.backend))
            .collect::<Result<_>>();
        functions.push(FunctionEntry {
            name: name.clone(),
            variants: variants.map_err(|error| error.about(format_args!("{name:?}")))?,
        });
    }
    let hidden_inputs = hidden.iter().map(|input| encoder.hidden_input(input)).collect::<Result<_>>()?;
    let targets: BTreeSet<_> =
        variants().flat_map(|variant| &variant.executable.compiled.programs).map(|program| program.target).collect();
    let builtins: BTreeSet<_> = variants()
        .flat_map(|variant| std::iter::once(&variant.executable).chain(variant.executable.backward()))
        .flat_map(builtins)
        .collect();
    let manifest = Index {
        producer: PRODUCER.into(),
        abi: ABI,
        targets: targets.into_iter().collect(),
        builtins: builtins.into_iter().collect(),
        functions,
        hidden_inputs,
        weights: encoder.weights,
    };
    write(encoder.writer.finish(manifest.within_limits()?.to_string())?)
}

/// Read off the graph and the code, so that none can be forgotten.
fn builtins(executable: &Executable) -> Vec<String> {
    let compiled = &executable.compiled;
    let imports = compiled.programs.iter().flat_map(|program| &program.imports).map(String::as_str);
    compiled.graph.builtins().into_iter().chain(imports).map(String::from).collect()
}

/// A global or an external, as it is at this moment.
struct HiddenInput {
    cell: Arc<Cell>,
    tokens: Vec<Token<'static>>,
    dims: Vec<i64>,
    tensors: Vec<Array>,
}

fn hidden_inputs<'a>(cells: impl Iterator<Item = &'a Arc<Cell>>) -> Result<Vec<HiddenInput>> {
    let mut inputs: Vec<HiddenInput> = Vec::new();
    for cell in cells {
        if let Some(namesake) =
            inputs.iter().find(|input| (&input.cell.name, input.cell.linkage) == (&cell.name, cell.linkage))
        {
            ensure!(Arc::ptr_eq(&namesake.cell, cell), Link, "two different values are both called {}", cell.label);
            continue;
        }
        let value = cell.load();
        let unsavable = |cause: crate::base::Error| error!(Link, "{} cannot be saved: {cause}", cell.label);
        value.check().map_err(unsavable)?;
        let tensors = value.leaves.tensors.iter().map(|tensor| match cell.linkage {
            Linkage::Global => tensor.array()?.to_dense(),
            Linkage::External => Ok(tensor.array()?.into_owned()),
        });
        let (tokens, dims) = (value.tokens.clone(), value.leaves.dims.iter().filter_map(|dim| dim.known()).collect());
        inputs.push(HiddenInput {
            cell: cell.clone(),
            tokens,
            dims,
            tensors: tensors.collect::<Result<_>>().map_err(unsavable)?,
        });
    }
    Ok(inputs)
}

#[derive(Default)]
pub(super) struct Encoder<'a> {
    pub writer: Writer<'a>,
    pub weights: Vec<WeightEntry>,
    /// Each weight by its section's offset, its dtype and its shape.
    weight_numbers: FxHashMap<(usize, DType, Vec<usize>), usize>,
    hidden: &'a [HiddenInput],
}

impl<'a> Encoder<'a> {
    pub fn weight(&mut self, array: &'a Array) -> usize {
        let entry = WeightEntry {
            dtype: array.dtype(),
            shape: array.shape().to_vec(),
            section: self.writer.add(array.bytes()),
        };
        *self.weight_numbers.entry((entry.section.offset, entry.dtype, entry.shape.clone())).or_insert_with(|| {
            self.weights.push(entry);
            self.weights.len() - 1
        })
    }

    pub fn program(&mut self, program: &Program) -> Result<ProgramEntry> {
        let encoded = codec::encode(program)?;
        // Some limits show only in decoding.
        codec::decode::<Program>(&encoded)?;
        Ok(ProgramEntry { target: program.target, section: self.writer.add(encoded) })
    }

    fn variant(&mut self, executable: &'a Executable, backend: &str) -> Result<VariantEntry> {
        let (compiled, globals) = (&executable.compiled, &executable.globals);
        let (graph, signature) = (&*compiled.graph, executable.signature());
        // What loading would refuse is refused now.
        let encoded = graph.encode()?;
        Graph::decode(&encoded, graph.constants.clone())?;
        let names = signature.symbol_names();
        let number = |cell: &Arc<Cell>| {
            self.hidden.iter().position(|input| Arc::ptr_eq(&input.cell, cell)).expect("all were gathered")
        };
        let (reads, writes) = (globals.reads.iter().map(number).collect(), globals.writes.iter().map(number).collect());
        let mut programs = Vec::new();
        for program in &compiled.programs {
            programs.push(self.program(program)?);
        }
        Ok(VariantEntry {
            arguments: signature.arguments.show(&names),
            results: signature.results.show(&names),
            guards: signature.show_guards(),
            // A back end that ends in native code is not needed again.
            backend: if programs.is_empty() { backend } else { "native" }.into(),
            graph: self.writer.add(encoded),
            constants: graph.constants.iter().map(|constant| self.weight(constant)).collect(),
            reads,
            writes,
            programs,
            backward: executable.backward().map(|half| self.variant(half, backend).map(Box::new)).transpose()?,
        })
    }

    fn hidden_input(&mut self, input: &'a HiddenInput) -> Result<HiddenInputEntry> {
        let tensors = input.tensors.iter().map(|array| TensorSpec::plain(Type::of(array))).collect();
        let holds = Pattern {
            tokens: input.tokens.clone(),
            tensors,
            dims: input.dims.iter().copied().map(Expr::Const).collect(),
        }
        .show(&[]);
        let mut entry = HiddenInputEntry {
            name: input.cell.name.clone(),
            linkage: input.cell.linkage,
            holds,
            value: None,
            tensors: Vec::new(),
        };
        if entry.linkage == Linkage::Global {
            entry.value = Some(
                self.writer
                    .add(codec::encode(&StoredValue { tokens: input.tokens.clone(), dims: input.dims.clone() })?),
            );
            entry.tensors = input.tensors.iter().map(|array| self.weight(array)).collect();
        }
        Ok(entry)
    }
}
