//! What compiling a graph writes to the logs and to the debug folder.

use std::fs;

use super::{Backend, CompiledGraph, compile_checked};
use crate::artifact::format;
use crate::base::observe::{folder, is_logged, log};
use crate::base::{Error, Result};
use crate::checkpoint::save_safetensors;
use crate::compiler::cpu;
use crate::graph::Graph;
use crate::program::cpu::Target;
use crate::program::cuda;
use crate::tensor::Tensor;

/// The graph as it was traced, and its constants by their numbers, for the tools to read.
pub(crate) const GRAPH: &str = "graph.bin";
pub(crate) const CONSTANTS: &str = "constants.safetensors";

/// The graph is written before the back end sees it, so that it outlives a crash.
pub(crate) fn compile_observed(backend: &dyn Backend, graph: &Graph) -> Result<CompiledGraph> {
    folder::for_graph(|| {
        let guards = || [vec![graph.signature.show()], graph.signature.show_guards()].concat().join("\n  ");
        log!(Graph, DEBUG, "as traced:\n{graph}");
        log!(Guards, DEBUG, "{}", guards());
        folder::write_text("graph.txt", || format!("{graph}\n"));
        folder::write_text("guards.txt", || guards() + "\n");
        folder::write(GRAPH, |path| {
            fs::write(path, format::encode_graph(graph)?).map_err(|cause| Error::io("write", path, cause))
        });
        folder::write(CONSTANTS, |path| {
            let mut named = Vec::new();
            for (number, constant) in graph.constants.iter().enumerate() {
                named.push((number.to_string(), Tensor::real(constant.value()?.to_host()?)));
            }
            save_safetensors(path, named)
        });
        compile_checked(backend, graph)
    })
}

pub(super) fn optimized(graph: &Graph) {
    log!(Graph, DEBUG, "after the passes:\n{graph}");
    folder::write_text("optimized.txt", || format!("{graph}\n"));
}

/// It compiles the graph again, so that an ordinary compile keeps nothing for it, and the disk cache hides nothing.
pub(super) fn code(graph: &Graph, target: Target) -> Result<()> {
    if folder::is_open() || is_logged!(Schedule) || is_logged!(OutputCode) {
        let listing = cpu::list(graph, target)?;
        let disassembly = || listing.show_routines(|routine| &routine.disassembly);
        log!(Schedule, DEBUG, "for {target}:\n{}", listing.show_schedule(graph));
        log!(OutputCode, DEBUG, "for {target}:\n{}", disassembly());
        folder::write_text("schedule.txt", || listing.show_schedule(graph));
        folder::write_text("kernels.ir", || listing.show_routines(|routine| &routine.kernel_ir));
        folder::write_text(&format!("{target}.clif"), || listing.show_routines(|routine| &routine.cranelift_ir));
        folder::write_text(&format!("{target}.s"), disassembly);
    }
    Ok(())
}

pub(super) fn gpu_code(graph: &Graph, program: &cuda::Program) {
    let gpu = program.code.gpu;
    log!(Schedule, DEBUG, "for {gpu}:\n{}", program.show_schedule(graph));
    log!(OutputCode, DEBUG, "for {gpu}:\n{}", program.show_modules());
    folder::write_text(&format!("{gpu}.schedule.txt"), || program.show_schedule(graph));
    folder::write_text(&format!("{gpu}.ptx"), || program.show_modules());
}
