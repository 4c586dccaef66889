//! A graph's code for GPUs, and what a call on one does around it: its inputs go there, and each result lands where
//! eager mode would have it.

use std::borrow::Cow;
use std::sync::{Arc, Mutex, PoisonError};

use smallvec::SmallVec;

use super::programs::{Decoder, Programs};
use crate::base::{Array, Device, Result};
use crate::graph::Graph;
use crate::program::cuda::{Gpu, Program};
#[cfg(feature = "cuda")]
use crate::runtime::cuda::{Context, Linked};
use crate::runtime::{Held, LaunchLog, NanScan};

/// Compiles an optimized graph for a kind of GPU.
pub(crate) type GpuCompiler = fn(&Graph, Gpu) -> Result<Program>;

#[derive(Default)]
pub(crate) struct GpuCode {
    programs: Programs<Gpu, Program>,
    /// What reads those of them that are encoded.
    decoder: Option<Decoder<Program>>,
    /// What makes code for a GPU that runs none of the programs.
    compiler: Option<GpuCompiler>,
    /// One for each GPU that has been used.
    #[cfg(feature = "cuda")]
    linked: Mutex<Vec<(usize, Arc<Linked>)>>,
    landing: Mutex<Option<Landing>>,
}

/// Which results stay on the GPU when these inputs come from there. Calls seldom differ in that.
struct Landing {
    inputs: SmallVec<[bool; 16]>,
    results: Arc<[bool]>,
}

impl GpuCode {
    /// # Safety
    /// The programs must be what the compiler made of the graph that this code is given with.
    pub unsafe fn new(programs: Programs<Gpu, Program>, compiler: Option<GpuCompiler>) -> GpuCode {
        GpuCode { programs, compiler, ..GpuCode::default() }
    }

    pub fn decoded_by(self, decoder: Option<Decoder<Program>>) -> GpuCode {
        GpuCode { decoder, ..self }
    }

    pub fn has_programs(&self) -> bool {
        !self.kinds().is_empty()
    }

    pub fn kinds(&self) -> Vec<Gpu> {
        self.programs.kinds()
    }

    /// The program to show or to count: one that has run here, or else the best.
    pub fn any_program(&self) -> Option<Arc<Program>> {
        #[cfg(feature = "cuda")]
        if let Some((_, linked)) = self.linked.lock().unwrap_or_else(PoisonError::into_inner).first() {
            return Some(linked.program().clone());
        }
        self.kinds().into_iter().rev().find_map(|kind| self.programs.get(kind, self.decoder))
    }

    /// The code for each kind of GPU, in order. A stored program that this version cannot decode is left out.
    pub fn programs_to_save(&self, decode: Decoder<Program>) -> Vec<Arc<Program>> {
        self.programs.decoded(decode)
    }

    /// Gives each of a call's `outputs` to `emit`, on `device` or on the host. `were_on_gpu` is of its inputs.
    pub(super) fn land(
        &self,
        graph: &Graph,
        device: Device,
        were_on_gpu: SmallVec<[bool; 16]>,
        outputs: Vec<Array>,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let stay = {
            let mut known = self.landing.lock().unwrap_or_else(PoisonError::into_inner);
            known.take_if(|landing| landing.inputs != were_on_gpu);
            let find = || Landing {
                results: graph.results_on_gpu(&|input| were_on_gpu[input]).into(),
                inputs: were_on_gpu.clone(),
            };
            known.get_or_insert_with(find).results.clone()
        };
        for (output, &stays) in outputs.into_iter().zip(&*stay) {
            let place = if stays { device } else { Device::Cpu };
            emit(if output.device() == place { output } else { place.receive(&output)? });
        }
        Ok(())
    }
}

#[cfg(feature = "cuda")]
impl GpuCode {
    /// The code that runs on the GPU of this `number`, with the graph's constants uploaded.
    pub fn linked(&self, graph: &Arc<Graph>, number: usize) -> Result<Arc<Linked>> {
        let known = || self.linked.lock().unwrap_or_else(PoisonError::into_inner);
        let find = |known: &[(usize, Arc<Linked>)]| Some(known.iter().find(|(own, _)| *own == number)?.1.clone());
        if let Some(linked) = find(&known()) {
            return Ok(linked);
        }
        // No lock is held meanwhile, since rayon may run another call on this thread while it waits for a copy.
        let context = Context::get(number)?;
        // SAFETY: each program is the compiler's for this graph, and this one is of a kind that the GPU runs.
        let linked = Arc::new(unsafe { Linked::link(context, graph.clone(), self.program_for(graph, context)?)? });
        let mut known = known();
        Ok(find(&known).unwrap_or_else(|| {
            known.push((number, linked.clone()));
            linked
        }))
    }

    /// Makes calls on the GPU of this `number` run `linked`, which must be for the same graph.
    #[cfg(feature = "compiler")]
    pub fn switch_to(&self, number: usize, linked: Arc<Linked>) {
        let mut known = self.linked.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|(own, _)| *own != number);
        known.push((number, linked));
    }

    /// Likewise, and makes its program the one that is saved for its kind of GPU.
    #[cfg(feature = "compiler")]
    pub(super) fn replace(&mut self, number: usize, linked: Arc<Linked>) {
        self.programs.insert(linked.program().code.gpu, linked.program().clone());
        self.switch_to(number, linked);
    }

    /// Links it, and has the driver compile every kernel.
    pub fn warm(&self, graph: &Arc<Graph>, number: usize) -> Result<()> {
        self.linked(graph, number)?.warm()
    }

    fn program_for(&self, graph: &Graph, context: &Context) -> Result<Arc<Program>> {
        use crate::base::observe::log;
        if let Some(program) = context.kinds().find_map(|kind| self.programs.get(kind, self.decoder)) {
            return Ok(program);
        }
        let (device, name, kind) = (context.device(), context.name(), context.best_kind());
        let Some(compile) = self.compiler else {
            crate::base::bail!(
                Target,
                "the function has no code for {device} ({name}); save it with `Compiler::gpus` and {kind}, run \
                 `tracekiln retarget --gpus {kind}`, or enable the `compiler` feature"
            );
        };
        log!(Load, INFO, "compiling from the graph for {kind}, since it has no code for {device} ({name})");
        compile(graph, kind).map(Arc::new)
    }

    /// Starts the graph on `device`, and returns its outputs there. An input that it has not used up is left in `held`.
    ///
    /// # Safety
    /// The inputs must be dense, and pass the guards of `graph` with `sizes` as the values of its symbols. A NaN scan
    /// must be for that graph.
    pub(super) unsafe fn run(
        &self,
        graph: &Arc<Graph>,
        number: usize,
        held: &mut Held<'_>,
        sizes: &mut [i64],
        probes: (Option<&LaunchLog>, Option<&NanScan<'_>>),
    ) -> Result<Vec<Array>> {
        let (linked, device) = (self.linked(graph, number)?, Device::Cuda(number));
        let mut inputs = Held::new();
        for input in held.iter().flatten() {
            let is_usable = input.device() == device && input.is_aligned();
            inputs.push(if is_usable { None } else { Some(Cow::Owned(device.receive(input)?.into_aligned()?)) });
        }
        // The plan gets the caller's own references where it can use them, so that it can update state in place.
        let lent: SmallVec<[usize; 16]> = (0..inputs.len()).filter(|&number| inputs[number].is_none()).collect();
        lent.iter().for_each(|&number| inputs[number] = held[number].take());

        let mut outputs = Vec::with_capacity(graph.body.outputs.len());
        // SAFETY: the inputs are on the GPU and aligned, and have the types that passed the guards.
        let outcome = unsafe { linked.run(&mut inputs, sizes, probes, &mut |output| outputs.push(output)) };
        lent.iter().for_each(|&number| held[number] = inputs[number].take());
        outcome.map(|()| outputs)
    }
}

#[cfg(not(feature = "cuda"))]
impl GpuCode {
    pub fn warm(&self, _: &Arc<Graph>, number: usize) -> Result<()> {
        Device::Cuda(number).check()
    }
}
