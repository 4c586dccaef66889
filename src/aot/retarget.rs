//! Rewrites a file with code for other targets. It links nothing, so it needs no external, custom op or back end.

use std::collections::BTreeSet;
use std::path::Path;

use crate::artifact::format::manifest::VariantEntry;
use crate::artifact::{Contents, Encoder};
use crate::base::{Buffer, Result, write_atomically};
use crate::compiler::cpu;
use crate::program::cpu::Target;

/// `starting` is told of each function and target. Only native variants get code, and they lose their tunings.
pub(crate) fn retarget(
    file: &Buffer,
    targets: &BTreeSet<Target>,
    output: &Path,
    starting: &dyn Fn(&str, Target),
) -> Result<()> {
    // The encoder borrows the weights, so all is read before anything is added.
    let (mut manifest, mut contents) = Contents::open(file)?;
    let mut graphs = Vec::new();
    for entry in manifest.halves() {
        let graph = contents.graph(entry)?;
        graphs.push(if entry.is_native() { cpu::prepare(&graph)? } else { graph });
    }
    let globals = manifest.hidden_inputs.iter().map(|entry| contents.global(entry)).collect::<Result<Vec<_>>>()?;

    let mut encoder = Encoder::default();
    let mut graphs = graphs.iter();
    let mut rebuild = |name: &str, entry: &mut VariantEntry| -> Result<()> {
        let graph = graphs.next().expect("each half has its graph");
        let mut programs = Vec::new();
        if entry.is_native() {
            for &target in targets {
                starting(name, target);
                programs.push(cpu::compile(graph, target)?);
            }
        }
        let rebuilt = encoder.variant(graph, &entry.backend, &programs)?;
        *entry = VariantEntry {
            reads: entry.reads.clone(),
            writes: entry.writes.clone(),
            backward: entry.backward.take(),
            ..rebuilt
        };
        Ok(())
    };
    for function in &mut manifest.functions {
        for variant in &mut function.variants {
            rebuild(&function.name, variant)?;
            if let Some(half) = &mut variant.backward {
                rebuild(&function.name, half)?;
            }
        }
    }
    for (entry, global) in manifest.hidden_inputs.iter_mut().zip(&globals) {
        if let Some((value, tensors)) = global {
            entry.value = Some(encoder.global(value)?);
            entry.tensors = tensors.iter().map(|tensor| encoder.weight(tensor)).collect();
        }
    }
    let file = encoder.finish(manifest.functions, manifest.hidden_inputs)?;
    write_atomically(output, |out| file.write_to(out))
}
