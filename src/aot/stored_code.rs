//! Chooses the program of a file that will run here, and links it.

use std::sync::Arc;

use crate::artifact::Contents;
use crate::artifact::format::manifest::{Index, VariantEntry};
use crate::artifact::format::{self, ABI};
use crate::backend::GPU_COMPILER;
use crate::base::observe::log;
use crate::base::{Error, Result, ensure};
use crate::call::{CompiledGraph, Decoder, GpuCode, Programs};
use crate::graph::Graph;
use crate::program::cpu::Target;
use crate::runtime::cpu::{Code, Linked};

/// Why a variant cannot run its stored code, though the file is whole. Its graph can still be compiled.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unusable {
    #[error("its code is not to be run")]
    Untrusted,
    #[error("its code, from {producer}, is for ABI {abi}, not {ABI}")]
    OtherAbi { producer: String, abi: u32 },
    #[error(transparent)]
    OtherTargets(Error),
    #[error("its code for {target}, from {producer}, has what this version lacks: {cause}")]
    Unknown { producer: String, target: Target, cause: Error },
}

/// Links the program for the best target that this machine runs and this version can decode. No other is decoded. The
/// outer error is for a file that is damaged, or for a failure to link.
///
/// # Safety
/// The variant's programs must be what the compiler made of `graph`.
pub(super) unsafe fn link(
    manifest: &Index,
    entry: &VariantEntry,
    graph: &Arc<Graph>,
    contents: &mut Contents<'_>,
) -> Result<Result<CompiledGraph, Unusable>> {
    let producer = || manifest.producer.escape_debug().to_string();
    if manifest.abi != ABI {
        return Ok(Err(Unusable::OtherAbi { producer: producer(), abi: manifest.abi }));
    }
    if let Err(why) = Target::best_of(entry.targets()) {
        return Ok(Err(Unusable::OtherTargets(why)));
    }
    let mut stored = Vec::new();
    for program in &entry.programs {
        if let Some(target) = program.target() {
            stored.push((target, contents.section(&program.section)?));
        }
    }

    let mut first_refusal = None;
    for target in Target::supported().into_iter().rev() {
        let Some(position) = stored.iter().position(|(own, _)| *own == target) else { continue };
        let program = match format::decode_program(stored.remove(position).1.bytes(), contents.version) {
            Ok(program) => Arc::new(program),
            // Its checksum holds, so a later version wrote it as it is.
            Err(cause) => {
                first_refusal.get_or_insert(Unusable::Unknown { producer: producer(), target, cause });
                continue;
            }
        };
        ensure!(program.code.target == target, Format, "it has no code for {target}");
        let code = Code::map(&program.code.bytes)?;
        // SAFETY: the program is the compiler's for this graph, and the code is a copy of the program's.
        let linked = unsafe { Linked::link(graph.clone(), program, code)? };
        log!(Load, DEBUG, "taking the code for {target}");
        let mut others = Programs::default();
        for (target, bytes) in stored {
            others.insert_encoded(target, bytes, contents.version);
        }
        return Ok(Ok(CompiledGraph::loaded(linked, others)));
    }
    Ok(Err(first_refusal.expect("this machine runs one of the targets")))
}

/// The variant's programs for GPUs, which are decoded only when one is needed.
///
/// # Safety
/// They must be what the compiler made of the variant's graph.
pub(super) unsafe fn gpu_code(manifest: &Index, entry: &VariantEntry, contents: &mut Contents<'_>) -> Result<GpuCode> {
    let mut programs = Programs::default();
    for program in entry.programs.iter().filter(|_| manifest.abi == ABI) {
        if let Some(gpu) = program.gpu() {
            let bytes = contents.section(&program.section)?;
            programs.insert_encoded(gpu, bytes, contents.version);
        }
    }
    // A build that can neither run nor explain them then links their reader only if it saves.
    let decoder: Option<Decoder<_>> =
        if cfg!(any(feature = "cuda", feature = "compiler")) { Some(format::decode_gpu_program) } else { None };
    // SAFETY: the programs are the compiler's for this graph.
    Ok(unsafe { GpuCode::new(programs, GPU_COMPILER) }.decoded_by(decoder))
}
