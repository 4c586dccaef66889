//! The native back end: the compiler, with the disk cache in front of it.

use std::sync::Arc;

use super::{Backend, CompiledGraph, DiskCache, dump};
use crate::artifact::format::manifest::NATIVE;
use crate::base::Result;
use crate::compiler::cpu;
use crate::graph::Graph;
use crate::program::cpu::{Program, Target};
use crate::runtime::cpu::Linked;

/// Fuses the graph and compiles it to machine code. A [`Compiler`](crate::Compiler) uses it unless it is given another.
#[derive(Clone, Debug)]
pub struct Native {
    /// Empty for the host.
    pub(crate) targets: Vec<Target>,
    pub(crate) cache: Option<DiskCache>,
}

/// The [`Native`] back end, for this machine and with no disk cache, for a back end of your own to wrap.
pub fn native() -> Native {
    Native { targets: Vec::new(), cache: None }
}

impl Native {
    /// The same back end, for only the target whose code runs here.
    pub(crate) fn for_this_machine(&self) -> Result<Native> {
        Ok(Native { targets: vec![self.local_target()?], cache: self.cache.clone() })
    }

    fn local_target(&self) -> Result<Target> {
        if self.targets.is_empty() { Target::host() } else { Target::best_of(self.targets.iter().copied()) }
    }

    /// Returns whether the program came from the cache.
    fn program(&self, graph: &Graph, target: Target) -> Result<(Program, bool)> {
        let entry = self.cache.as_ref().and_then(|cache| cache.entry(graph, target));
        if let Some(program) = entry.as_ref().and_then(|entry| entry.read()) {
            return Ok((program, true));
        }
        let program = cpu::compile(graph, target)?;
        entry.iter().for_each(|entry| entry.write(&program));
        Ok((program, false))
    }
}

impl Backend for Native {
    fn name(&self) -> &str {
        NATIVE
    }

    fn compile(&self, graph: &Graph) -> Result<CompiledGraph> {
        let graph = Arc::new(cpu::prepare(graph)?);
        dump::optimized(&graph);
        let (mut programs, mut from_disk_cache) = (Vec::new(), true);
        for target in if self.targets.is_empty() { vec![Target::host()?] } else { self.targets.clone() } {
            let (program, hit) = self.program(&graph, target)?;
            dump::code(&graph, target)?;
            programs.push(Arc::new(program));
            from_disk_cache &= hit;
        }
        let linked = match self.local_target() {
            Ok(target) => {
                let program =
                    programs.iter().find(|program| program.code.target == target).expect("each target has its program");
                // SAFETY: the program is the compiler's, from just now or by way of the user's private cache.
                Ok(unsafe { Linked::link(graph.clone(), program.clone(), cpu::place(program)?)? })
            }
            // It can still be saved for other machines.
            Err(why) => Err(why),
        };
        Ok(CompiledGraph::compiled(graph, programs, linked, from_disk_cache))
    }
}
