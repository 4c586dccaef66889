//! Rewrites a file with code for other targets. It links nothing, so it needs no external, custom op or back end.

use std::collections::BTreeSet;
use std::path::Path;

use super::contents::Contents;
use super::manifest::{Index, VariantEntry};
use super::save::{Encoder, PRODUCER};
use crate::base::{Buffer, Result, write_atomically};
use crate::compiler;
use crate::graph::Graph;
use crate::runtime::Target;
use crate::runtime::program::ABI;

/// `starting` is told of each function and target. Only native variants get code, and they lose their tunings.
pub(crate) fn retarget(
    file: &Buffer,
    targets: &BTreeSet<Target>,
    output: &Path,
    starting: &dyn Fn(&str, Target),
) -> Result<()> {
    let (mut manifest, mut contents) = Contents::open(file)?;
    let (mut graphs, mut values) = (Vec::new(), Vec::new());
    for entry in manifest.functions.iter().flat_map(|function| &function.variants).flat_map(VariantEntry::halves) {
        let graph = contents.graph(entry)?;
        graphs.push(if entry.backend == "native" { graph.optimized()? } else { graph });
    }
    for entry in &manifest.hidden_inputs {
        let value = entry.value.as_ref().map(|value| contents.section(value)).transpose()?;
        values.push((value, contents.weights(&entry.tensors)?));
    }

    let (mut encoder, mut builtins, mut built) = (Encoder::default(), BTreeSet::new(), BTreeSet::new());
    let mut graphs = graphs.iter();
    let mut rebuild = |name: &str, entry: &mut VariantEntry| -> Result<()> {
        let graph: &Graph = graphs.next().expect("each half has its graph");
        builtins.extend(graph.builtins().into_iter().map(String::from));
        entry.programs.clear();
        for &target in targets.iter().filter(|_| entry.backend == "native") {
            starting(name, target);
            let program = compiler::compile(graph, target)?;
            entry.programs.push(encoder.program(&program)?);
            builtins.extend(program.imports);
            built.insert(target);
        }
        entry.graph = encoder.writer.add(graph.encode()?);
        entry.constants = graph.constants.iter().map(|constant| encoder.weight(constant)).collect();
        Ok(())
    };
    for function in &mut manifest.functions {
        for variant in &mut function.variants {
            rebuild(&function.name, variant)?;
            variant.backward.iter_mut().try_for_each(|half| rebuild(&function.name, half))?;
        }
    }
    for (entry, (value, tensors)) in manifest.hidden_inputs.iter_mut().zip(&values) {
        entry.value = value.as_ref().map(|value| encoder.writer.add(value.bytes()));
        entry.tensors = tensors.iter().map(|tensor| encoder.weight(tensor)).collect();
    }
    let manifest = Index {
        producer: PRODUCER.into(),
        abi: ABI,
        targets: built.into_iter().collect(),
        builtins: builtins.into_iter().collect(),
        weights: encoder.weights,
        ..manifest
    };
    let file = encoder.writer.finish(manifest.to_string())?;
    write_atomically(output, |out| file.write_to(out))
}
