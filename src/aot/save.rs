//! From functions to a file.

use std::sync::Arc;

use super::Artifact;
use crate::artifact::format;
use crate::artifact::format::GlobalValue;
use crate::artifact::format::manifest::{FunctionEntry, HiddenInputEntry, NATIVE, VariantEntry};
use crate::artifact::{Encoder, File};
use crate::base::{Array, Error, Expr, Result, ensure, error};
use crate::call::Executable;
use crate::graph::{Pattern, TensorSpec, Type};
use crate::tensor::{Cell, Linkage};

/// Gives `write` the file, which borrows the weights instead of copying them.
pub(super) fn encode(artifact: &Artifact, write: impl FnOnce(File<'_>) -> Result<()>) -> Result<()> {
    ensure!(!artifact.functions.is_empty(), Argument, "the artifact has no function");
    let executables = artifact.functions.values().flat_map(|function| function.executables());
    let hidden = hidden_inputs(executables.flat_map(|own| own.globals.reads.iter().chain(&own.globals.writes)))?;

    let mut encoder = Encoder::default();
    let mut functions = Vec::new();
    for (name, function) in &artifact.functions {
        let mut variants = Vec::new();
        for variant in function.variants.iter() {
            let entry = encode_variant(&mut encoder, &variant.executable, &variant.backend, &hidden);
            let entry = entry.map_err(|error| error.about(format_args!("{name:?}")))?;
            variants.push(VariantEntry { model_inputs: variant.model_inputs.clone(), ..entry });
        }
        functions.push(FunctionEntry { name: name.clone(), variants });
    }
    let hidden_inputs = hidden.iter().map(|input| input.encode(&mut encoder)).collect::<Result<_>>()?;
    encoder.files(&artifact.files);
    write(encoder.finish(functions, hidden_inputs)?)
}

fn encode_variant<'a>(
    encoder: &mut Encoder<'a>,
    executable: &'a Executable,
    backend: &str,
    hidden: &[HiddenInput],
) -> Result<VariantEntry> {
    let programs = executable.compiled.programs_to_save(format::decode_program);
    let for_gpus = executable.compiled.gpu_code().programs_to_save(format::decode_gpu_program);
    // A back end that ends in native code is not needed again.
    let own_backend = if executable.compiled.is_native() { NATIVE } else { backend };
    let mut entry = encoder.variant(
        executable.compiled.graph(),
        own_backend,
        programs.iter().map(Arc::as_ref),
        for_gpus.iter().map(Arc::as_ref),
    )?;

    let number =
        |cell: &Arc<Cell>| hidden.iter().position(|input| Arc::ptr_eq(&input.cell, cell)).expect("all were gathered");
    entry.reads = executable.globals.reads.iter().map(number).collect();
    entry.writes = executable.globals.writes.iter().map(number).collect();
    if let Some(half) = executable.backward() {
        entry.backward = Some(Box::new(encode_variant(encoder, half, backend, hidden)?));
    }
    Ok(entry)
}

/// A global or an external, as it is at this moment.
struct HiddenInput {
    cell: Arc<Cell>,
    value: GlobalValue,
    tensors: Vec<Array>,
}

fn hidden_inputs<'a>(cells: impl Iterator<Item = &'a Arc<Cell>>) -> Result<Vec<HiddenInput>> {
    let mut inputs: Vec<HiddenInput> = Vec::new();
    for cell in cells {
        match inputs.iter().find(|input| (&input.cell.name, input.cell.linkage) == (&cell.name, cell.linkage)) {
            Some(namesake) => {
                ensure!(Arc::ptr_eq(&namesake.cell, cell), Link, "two different values are both called {}", cell.label);
            }
            None => {
                let unsavable = |cause: Error| error!(Link, "{} cannot be saved: {cause}", cell.label);
                inputs.push(HiddenInput::read(cell).map_err(unsavable)?);
            }
        }
    }
    Ok(inputs)
}

impl HiddenInput {
    fn read(cell: &Arc<Cell>) -> Result<HiddenInput> {
        let value = cell.load();
        value.check()?;
        let tensors = value.leaves.tensors.iter().map(|tensor| match cell.linkage {
            Linkage::Global => tensor.host_array()?.to_dense(),
            Linkage::External => Ok(tensor.array()?.into_owned()),
        });
        let dims = value.leaves.dims.iter().filter_map(|dim| dim.known()).collect();
        Ok(HiddenInput {
            cell: cell.clone(),
            value: GlobalValue { tokens: value.tokens.clone(), dims },
            tensors: tensors.collect::<Result<_>>()?,
        })
    }

    fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> Result<HiddenInputEntry> {
        let holds = Pattern {
            tokens: self.value.tokens.clone(),
            tensors: self.tensors.iter().map(|array| TensorSpec::plain(Type::of(array))).collect(),
            dims: self.value.dims.iter().copied().map(Expr::Const).collect(),
        };
        let mut entry = HiddenInputEntry {
            name: self.cell.name.clone(),
            linkage: self.cell.linkage.into(),
            holds: holds.show(&[]),
            value: None,
            tensors: Vec::new(),
        };
        if self.cell.linkage == Linkage::Global {
            entry.value = Some(encoder.global(&self.value)?);
            entry.tensors = self.tensors.iter().map(|array| encoder.weight(array)).collect();
        }
        Ok(entry)
    }
}
