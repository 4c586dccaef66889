//! The native back end: the compiler, with the disk cache in front of it.

use std::fmt::Display;
use std::sync::Arc;

use super::{Backend, CompiledGraph, DiskCache, GPU_COMPILER, dump};
use crate::artifact::format;
use crate::artifact::format::manifest::NATIVE;
use crate::base::{Device, Result, error};
use crate::call::{GpuCode, Programs};
use crate::compiler::{cpu, optimize};
use crate::graph::Graph;
use crate::program::cpu::Target;
use crate::program::cuda::Gpu;
use crate::runtime::cpu::Linked;

/// Fuses the graph and compiles it to machine code. A [`Compiler`](crate::Compiler) uses it unless it is given another.
#[derive(Clone, Debug)]
pub struct Native {
    /// Empty for the host.
    pub(crate) targets: Vec<Target>,
    /// With none, code for a GPU is made when a call first needs it.
    pub(crate) gpus: Vec<Gpu>,
    pub(crate) cache: Option<DiskCache>,
}

/// The [`Native`] back end, for this machine and with no disk cache, for a back end of your own to wrap.
pub fn native() -> Native {
    Native { targets: Vec::new(), gpus: Vec::new(), cache: None }
}

/// What encodes a kind of program, and what decodes it.
type Codec<Program> = (fn(&Program) -> Result<Vec<u8>>, fn(&[u8]) -> Result<Program>);

impl Native {
    /// The same back end, for only the code with which calls of `graph` run here.
    pub(crate) fn for_this_machine(&self, graph: &Graph) -> Result<Native> {
        let (targets, gpus) = match graph.signature.home {
            Device::Cpu => (vec![self.local_target()?], Vec::new()),
            gpu => (Vec::new(), vec![gpu.best_of(&self.gpus)?]),
        };
        Ok(Native { targets, gpus, cache: self.cache.clone() })
    }

    fn local_target(&self) -> Result<Target> {
        if self.targets.is_empty() { Target::host() } else { Target::best_of(self.targets.iter().copied()) }
    }

    /// The program for `target` from the cache, or else from `compile`. Returns whether it came from the cache.
    fn cached<Program>(
        &self,
        graph: &Graph,
        target: impl Display,
        (encode, decode): Codec<Program>,
        compile: impl FnOnce() -> Result<Program>,
    ) -> Result<(Arc<Program>, bool)> {
        let entry = self.cache.as_ref().and_then(|cache| cache.entry(graph, target));
        if let Some(program) = entry.as_ref().and_then(|entry| entry.read(decode)) {
            return Ok((Arc::new(program), true));
        }
        let program = compile()?;
        entry.iter().for_each(|entry| entry.write(encode(&program)));
        Ok((Arc::new(program), false))
    }

    /// Returns whether it all came from the cache.
    fn gpu_code(&self, graph: &Graph) -> Result<(GpuCode, bool)> {
        let (mut programs, mut from_disk_cache) = (Programs::default(), true);
        for &gpu in &self.gpus {
            let compile = GPU_COMPILER.ok_or_else(|| error!(Target, "code for {gpu} needs the feature `cuda`"))?;
            let (program, hit) = self.cached(
                graph,
                gpu,
                (format::encode_gpu_program, |bytes| format::decode_gpu_program(bytes, format::VERSION)),
                || compile(graph, gpu),
            )?;
            if hit {
                dump::gpu_code(graph, &program);
            }
            programs.insert(gpu, program);
            from_disk_cache &= hit;
        }
        // SAFETY: the programs are the compiler's for this graph, from just now or by way of the user's private cache.
        Ok((unsafe { GpuCode::new(programs, GPU_COMPILER) }, from_disk_cache))
    }
}

#[cfg(feature = "cuda")]
pub(super) fn compile_for_gpu(graph: &Graph, gpu: Gpu) -> Result<crate::program::cuda::Program> {
    crate::compiler::cuda::compile(graph, gpu).inspect(|program| dump::gpu_code(graph, program))
}

impl Backend for Native {
    fn name(&self) -> &str {
        NATIVE
    }

    fn compile(&self, graph: &Graph) -> Result<CompiledGraph> {
        let is_for_host = graph.signature.home == Device::Cpu;
        let graph = Arc::new(if is_for_host { cpu::prepare(graph)? } else { optimize(graph)? });
        dump::optimized(&graph);
        let (gpu_code, mut from_disk_cache) = self.gpu_code(&graph)?;
        if !is_for_host {
            return Ok(
                CompiledGraph::for_gpu_alone(graph, from_disk_cache && gpu_code.has_programs()).with_gpu_code(gpu_code)
            );
        }

        let mut programs = Vec::new();
        for target in if self.targets.is_empty() { vec![Target::host()?] } else { self.targets.clone() } {
            let decode = |bytes: &[u8]| format::decode_program(bytes, format::VERSION);
            let (program, hit) =
                self.cached(&graph, target, (format::encode_program, decode), || cpu::compile(&graph, target))?;
            dump::code(&graph, target)?;
            programs.push(program);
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
        Ok(CompiledGraph::compiled(graph, programs, linked, from_disk_cache).with_gpu_code(gpu_code))
    }
}
