//! What a back end makes of a graph.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::gpu::GpuCode;
use super::nan;
use super::programs::{Decoder, Programs};
use super::settings::Settings;
use crate::base::{Array, DefaultFloatMode, Device, Error, Result, ensure, error};
use crate::graph::{Graph, NodeNumber, Signature, SymbolValues};
use crate::program::cpu::{Program, Target};
use crate::runtime::cpu::{Linked, Probes};
use crate::runtime::{Held, NanScan};
use crate::tensor::Tensor;

/// A graph that a [`Backend`](crate::backend::Backend) has made ready to run.
pub struct CompiledGraph {
    graph: Arc<Graph>,
    engine: Engine,
    /// The native code for each target, the one that runs here among them.
    programs: Programs<Target, Program>,
    gpu: GpuCode,
    /// Whether a call could use the memory of an input that nothing else holds.
    pub(super) may_reuse_inputs: bool,
    is_from_disk_cache: bool,
}

type Function = dyn Fn(&Inputs<'_>) -> Result<Vec<Tensor>> + Send + Sync;

/// What runs the graph on the host.
enum Engine {
    Cpu(Box<Linked>),
    /// A back end's own function.
    Function(Box<Function>),
    /// This machine runs none of the programs.
    Unavailable(Error),
}

/// The inputs of one call to a graph. They have passed its guards.
pub struct Inputs<'a> {
    signature: &'a Signature,
    tensors: Vec<Tensor>,
    /// The value of each symbol that the arguments give.
    sizes: &'a [i64],
    /// The value of every symbol. Running a node may set one.
    every_size: Mutex<SymbolValues>,
    /// Those of the call, for a back end that passes it on to another.
    settings: Settings,
}

impl<'a> Inputs<'a> {
    pub(super) fn new(signature: &'a Signature, held: &Held<'_>, sizes: &'a [i64], settings: Settings) -> Inputs<'a> {
        let tensors = held.iter().flatten().map(|array| Tensor::real(Array::clone(array))).collect();
        let every_size = Mutex::new(sizes.into());
        Inputs { signature, tensors, sizes: &sizes[..signature.symbols.len()], every_size, settings }
    }

    /// One dense tensor for each `input` node, in the order of their numbers.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The value of each symbolic size that the arguments give, in the order in which the graph prints them.
    pub fn sizes(&self) -> &'a [i64] {
        self.sizes
    }

    pub(crate) fn every_size(&self) -> MutexGuard<'_, SymbolValues> {
        self.every_size.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The data, if these are inputs for `graph`.
    pub(crate) fn arrays_for(&self, graph: &Graph) -> Result<Vec<Array>> {
        ensure!(*self.signature == graph.signature, Argument, "the inputs are those of another graph");
        self.tensors.iter().map(|tensor| tensor.clone().into_array()).collect()
    }
}

impl CompiledGraph {
    /// `run` computes the outputs of `graph`, which an artifact will store. They are checked at each call.
    pub fn new(
        graph: Graph,
        run: impl Fn(&Graph, &Inputs<'_>) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> CompiledGraph {
        let graph = Arc::new(graph);
        let own = graph.clone();
        CompiledGraph::with_engine(graph, Engine::Function(Box::new(move |inputs| run(&own, inputs))))
    }

    /// Computes the outputs, for a back end that wraps another.
    pub fn run(&self, inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
        let mut held = inputs.arrays_for(&self.graph)?.into_iter().map(|array| Some(Cow::Owned(array))).collect();
        let mut outputs = Vec::new();
        let emit = &mut |array| outputs.push(Tensor::real(array));
        let mut sizes = inputs.every_size().clone();
        // SAFETY: the inputs are dense, and have passed the guards of an equal signature.
        unsafe { self.execute(&mut held, &mut sizes, &inputs.settings, emit)? };
        *inputs.every_size() = sizes;
        Ok(outputs)
    }

    fn with_engine(graph: Arc<Graph>, engine: Engine) -> CompiledGraph {
        let may_reuse_inputs = matches!(&engine, Engine::Cpu(linked) if linked.program().plan.may_reuse_inputs());
        let (programs, gpu) = (Programs::default(), GpuCode::default());
        CompiledGraph { graph, engine, programs, gpu, may_reuse_inputs, is_from_disk_cache: false }
    }

    /// The same, with code for GPUs.
    pub(crate) fn with_gpu_code(self, gpu: GpuCode) -> CompiledGraph {
        // A GPU's plan takes over and releases the same tensors as the CPU's, if there is one to ask.
        let may_reuse_inputs = self.may_reuse_inputs || matches!(self.engine, Engine::Unavailable(_));
        CompiledGraph { gpu, may_reuse_inputs, ..self }
    }

    pub(crate) fn gpu_code(&self) -> &GpuCode {
        &self.gpu
    }

    /// Whether it is the compiler's, and not a back end's own function.
    pub(crate) fn is_native(&self) -> bool {
        !matches!(self.engine, Engine::Function(_)) || self.gpu.has_programs()
    }

    /// Fresh `programs` for `graph`, with the one that is `linked` to run here, or the reason why none is.
    pub(crate) fn compiled(
        graph: Arc<Graph>,
        programs: Vec<Arc<Program>>,
        linked: Result<Linked>,
        is_from_disk_cache: bool,
    ) -> CompiledGraph {
        let engine = linked.map_or_else(Engine::Unavailable, |linked| Engine::Cpu(Box::new(linked)));
        let mut compiled = CompiledGraph { is_from_disk_cache, ..CompiledGraph::with_engine(graph, engine) };
        programs.into_iter().for_each(|program| compiled.programs.insert(program.code.target, program));
        compiled
    }

    /// For a graph whose calls all run on a GPU. It has no code yet.
    pub(crate) fn for_gpu_alone(graph: Arc<Graph>, is_from_disk_cache: bool) -> CompiledGraph {
        let why = error!(Target, "the function runs on {}, and has no code for a CPU", graph.signature.home);
        CompiledGraph::compiled(graph, Vec::new(), Err(why), is_from_disk_cache)
    }

    /// A stored program that is `linked` to run here, with the `others` that were stored beside it.
    pub(crate) fn loaded(linked: Linked, mut others: Programs<Target, Program>) -> CompiledGraph {
        others.insert(linked.program().code.target, linked.program().clone());
        let (graph, engine) = (linked.graph().clone(), Engine::Cpu(Box::new(linked)));
        CompiledGraph { programs: others, ..CompiledGraph::with_engine(graph, engine) }
    }

    #[inline]
    pub(crate) fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    /// The program that calls run. `None` if a back end's own function runs them, and an error if nothing can.
    pub(crate) fn running_program(&self) -> Result<Option<&Arc<Program>>> {
        match &self.engine {
            Engine::Cpu(linked) => Ok(Some(linked.program())),
            Engine::Function(_) => Ok(None),
            Engine::Unavailable(why) => Err(why.clone()),
        }
    }

    /// The program to show or to count: the one that runs here, or else any.
    pub(crate) fn any_program(&self) -> Option<&Arc<Program>> {
        self.running_program().unwrap_or(self.programs.first_ready())
    }

    /// The code for each target, in order. A stored program that this version cannot decode is left out.
    pub(crate) fn programs_to_save(&self, decode: Decoder<Program>) -> Vec<Arc<Program>> {
        self.programs.decoded(decode)
    }

    /// Makes calls run `linked`, which also replaces the program for its target.
    pub(crate) fn replace_program(&mut self, linked: Linked) {
        assert!(Arc::ptr_eq(linked.graph(), &self.graph));
        self.programs.insert(linked.program().code.target, linked.program().clone());
        self.engine = Engine::Cpu(Box::new(linked));
    }

    /// Likewise on the GPU of this `number`.
    #[cfg(all(feature = "compiler", feature = "cuda"))]
    pub(crate) fn replace_gpu_program(&mut self, number: usize, linked: Arc<crate::runtime::cuda::Linked>) {
        self.gpu.replace(number, linked);
    }

    pub(crate) fn is_from_disk_cache(&self) -> bool {
        self.is_from_disk_cache
    }

    /// Runs the graph on the inputs in `held`, and gives each output to `emit`. The sizes that it reads from data are
    /// left in `sizes`.
    ///
    /// # Safety
    /// The inputs must be dense, and pass the graph's guards with `sizes` as the values of its symbols.
    #[inline]
    pub(super) unsafe fn execute(
        &self,
        held: &mut Held<'_>,
        sizes: &mut [i64],
        settings: &Settings,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let _mode = DefaultFloatMode::set();
        // SAFETY: the inputs are dense and pass the guards.
        unsafe {
            if settings.check_nan {
                self.execute_checking_nan(held, sizes, settings, emit)
            } else {
                self.dispatch(held, sizes, settings, None, emit)
            }
        }
    }

    /// # Safety
    /// The inputs must be dense, and pass the graph's guards with `sizes` as the values of its symbols.
    #[cold]
    unsafe fn execute_checking_nan(
        &self,
        held: &Held<'_>,
        sizes: &mut [i64],
        settings: &Settings,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let nodes = self.graph.every_node();
        let (scan, mut outputs) = (NanScan::new(&nodes), Vec::new());
        // With a second holder, the inputs stay as they are: for the replay, and for a caller whose state they are.
        let mut shared = held.clone();
        // SAFETY: these are the same inputs, which pass the guards, and the scan is for this graph.
        let outcome = unsafe { self.dispatch(&mut shared, sizes, settings, Some(&scan), &mut |own| outputs.push(own)) };

        let (finding, holder) = if let Some(found) = scan.found() {
            (format!("{} is the first to store a NaN", found.launch), found.node)
        } else {
            outcome?;
            let Some(output) = outputs.iter().position(Array::has_nan) else {
                outputs.into_iter().for_each(emit);
                return Ok(());
            };
            (format!("output {output} holds a NaN"), NodeNumber::new(self.graph.body.outputs[output].index()))
        };
        let inputs: Vec<Array> = held.iter().flatten().map(|array| Array::clone(array)).collect();
        Err(nan::blame(&self.graph, holder, &finding, &inputs, sizes))
    }

    /// # Safety
    /// The inputs must be dense, and pass the graph's guards with `sizes` as the values of its symbols. A NaN scan must
    /// be for this graph.
    #[inline]
    unsafe fn dispatch(
        &self,
        held: &mut Held<'_>,
        sizes: &mut [i64],
        settings: &Settings,
        nan_scan: Option<&NanScan<'_>>,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let device = Device::shared_by(held.iter().flatten().map(|input| input.device()))?;
        if let Device::Cuda(number) = device.or(self.graph.signature.home) {
            #[cfg(not(feature = "cuda"))]
            return Device::Cuda(number).check();
            #[cfg(feature = "cuda")]
            // SAFETY: the inputs are dense and pass the guards, and the scan is for this graph.
            return unsafe { self.run_on_gpu(number, held, sizes, settings, nan_scan, emit) };
        }
        match &self.engine {
            Engine::Cpu(linked) => {
                let probes = Probes { timer: settings.timer.as_deref(), nan_scan };
                // SAFETY: the program was linked for this graph, whose guards the inputs pass.
                unsafe { linked.run(held, sizes, probes, emit) }
            }
            Engine::Function(function) => {
                let inputs = Inputs::new(&self.graph.signature, held, sizes, settings.clone());
                let found = self.call_function(function, &inputs, emit)?;
                sizes.copy_from_slice(&found);
                Ok(())
            }
            Engine::Unavailable(error) => Err(error.clone()),
        }
    }

    /// # Safety
    /// As for [`CompiledGraph::dispatch`].
    #[cfg(feature = "cuda")]
    #[inline(never)]
    unsafe fn run_on_gpu(
        &self,
        number: usize,
        held: &mut Held<'_>,
        sizes: &mut [i64],
        settings: &Settings,
        nan_scan: Option<&NanScan<'_>>,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let were_on_gpu = held.iter().flatten().map(|input| input.device() != Device::Cpu).collect();
        let mut outputs = Vec::new();
        if let (Engine::Function(function), false) = (&self.engine, self.gpu.has_programs()) {
            let mut inputs = Inputs::new(&self.graph.signature, held, sizes, settings.clone());
            // With no argument there, nothing would take the back end's ops to the GPU.
            if inputs.tensors.iter().all(|input| input.device() == Device::Cpu) {
                inputs.tensors.iter_mut().for_each(|input| *input = input.to(Device::Cuda(number)));
            }
            let found = self.call_function(function, &inputs, &mut |output| outputs.push(output))?;
            sizes.copy_from_slice(&found);
        } else {
            // SAFETY: the code is for this graph, whose guards the inputs pass.
            outputs =
                unsafe { self.gpu.run(&self.graph, number, held, sizes, (settings.gpu_log.as_deref(), nan_scan))? };
        }
        self.gpu.land(&self.graph, Device::Cuda(number), were_on_gpu, outputs, emit)
    }

    /// Nothing that a back end's own function returns is trusted to have the promised types. This returns the value of
    /// each symbol after it.
    fn call_function(
        &self,
        function: &Function,
        inputs: &Inputs<'_>,
        emit: &mut dyn FnMut(Array),
    ) -> Result<SymbolValues> {
        let (signature, outputs) = (&self.graph.signature, function(inputs)?);
        let (promised, sizes) = (&signature.results.tensors, inputs.every_size().clone());
        ensure!(
            outputs.len() == promised.len(),
            Compile,
            "the back end gave {} outputs, not {}",
            outputs.len(),
            promised.len()
        );
        for (output, spec) in outputs.into_iter().zip(promised) {
            let array = output.into_array()?;
            let fits = array.dtype() == spec.ty.dtype
                && spec.ty.sizes_at(&sizes).is_some_and(|shape| shape[..] == *array.shape());
            ensure!(
                fits,
                Compile,
                "the back end gave {}{:?} for an output of type {}",
                array.dtype(),
                array.shape(),
                spec.ty.show(&signature.symbol_names())
            );
            emit(array);
        }
        Ok(sizes)
    }
}

impl fmt::Debug for CompiledGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompiledGraph").finish_non_exhaustive()
    }
}

impl fmt::Debug for Inputs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inputs").field("tensors", &self.tensors).field("sizes", &self.sizes).finish()
    }
}
