//! Rewrites a file with code for other targets. It links nothing, so it needs no external, custom op or back end.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use crate::artifact::format::manifest::VariantEntry;
use crate::artifact::{Contents, Encoder};
use crate::base::{Buffer, Result, write_atomically};
use crate::compiler::{cpu, cuda};
use crate::program::cpu::Target;
use crate::program::cuda::Gpu;

/// `starting` is told of each function and target. Only native variants get code, and they lose their tunings.
/// Without `targets` or `gpus`, the file keeps those that it has.
pub(crate) fn retarget(
    file: &Buffer,
    targets: Option<Vec<Target>>,
    gpus: Option<Vec<Gpu>>,
    output: &Path,
    starting: &dyn Fn(&str, &dyn Display),
) -> Result<()> {
    // The encoder borrows the weights, so all is read before anything is added.
    let (mut manifest, mut contents) = Contents::open(file)?;
    let (targets, gpus) = (or_stored(targets, &manifest.targets), or_stored(gpus, &manifest.targets));
    let mut graphs = Vec::new();
    for entry in manifest.halves() {
        let graph = contents.graph(entry)?;
        graphs.push(if entry.is_native() { cpu::prepare(&graph)? } else { graph });
    }
    let globals = manifest.hidden_inputs.iter().map(|entry| contents.global(entry)).collect::<Result<Vec<_>>>()?;
    let files = contents.files(&manifest)?;

    let mut encoder = Encoder::default();
    encoder.files(&files);
    let mut graphs = graphs.iter();
    let mut rebuild = |name: &str, entry: &mut VariantEntry| -> Result<()> {
        let graph = graphs.next().expect("each half has its graph");
        let (mut programs, mut for_gpus) = (Vec::new(), Vec::new());
        if entry.is_native() {
            for &target in &targets {
                starting(name, &target);
                programs.push(cpu::compile(graph, target)?);
            }
            for &gpu in &gpus {
                starting(name, &gpu);
                for_gpus.push(cuda::compile(graph, gpu)?);
            }
        }
        let rebuilt = encoder.variant(graph, &entry.backend, &programs, &for_gpus)?;
        *entry = VariantEntry {
            reads: entry.reads.clone(),
            writes: entry.writes.clone(),
            backward: entry.backward.take(),
            model_inputs: entry.model_inputs.take(),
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

fn or_stored<T: Ord + FromStr>(given: Option<Vec<T>>, stored: &[String]) -> BTreeSet<T> {
    given.map_or_else(|| stored.iter().filter_map(|name| name.parse().ok()).collect(), BTreeSet::from_iter)
}
