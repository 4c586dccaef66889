//! Tracing and compiling for an example, with no call.

use super::compiler::Purpose;
use super::threads::away_from_other_jobs;
use super::{Compiled, Signature, record};
use crate::aot::AotFunction;
use crate::base::{Device, Error, Origin, Result, ensure};
use crate::graph::Graph;
use crate::program::cuda::Gpu;
use crate::tensor::trace::{Segment, SizePolicy, is_compiling};
use crate::tensor::tree::Snapshot;

impl<S: Signature> Compiled<'_, S> {
    /// Compiles for arguments like `example`, into a function that can be saved. The example's tensors may be
    /// [fake](crate::Tensor::fake), with dynamic sizes. A real tensor fixes the sizes that it has not
    /// [marked](crate::Tensor::mark_dynamic). The function runs wherever the arguments of a call are, and an example on
    /// a GPU gives it [code for GPUs](crate::Compiler::gpus).
    ///
    /// # Errors
    /// The first mistake that the closure makes, with its line. `GraphBreak` if it reads a traced tensor, `Trace` if it
    /// fixes a dynamic size or branches on one, and `Guard` if no call could pass its guards.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let f = compile(|x: &Tensor| x.softmax(-1)).aot_compile(&Tensor::fake((Dim::dynamic("n", 1..), 4), DType::F32))?;
    /// let y: Tensor = f.call(&Tensor::zeros([1, 4], DType::F32))?;
    /// assert_eq!(y.to_vec::<f32>()?, [0.25; 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn aot_compile(&self, example: S::Arguments<'_>) -> Result<AotFunction> {
        let origin = Origin::here("aot_compile");
        let build = || {
            let (mut segment, device) = self.trace_example(&example, SizePolicy::default(), &origin)?;
            let is_for_every_gpu = device != Device::Cpu && self.compiler.gpus.is_empty();
            let compiler = if is_for_every_gpu { &self.compiler.clone().gpus(Gpu::ALL) } else { &self.compiler };
            // The calls in which a size of 1 is broadcast to a dynamic one get a slower variant of their own.
            let stretching =
                segment.could_stretch.then(|| self.trace_example(&example, SizePolicy::stretching(), &origin));
            let stretching = stretching.and_then(Result::ok).map(|(segment, _)| segment);
            if stretching.is_some() {
                let signature = &mut segment.graph.signature;
                (signature.narrowings, signature.is_fast_path) = (Vec::new(), true);
            }
            let mut executable = compiler.build(segment, Purpose::Save)?;
            if let Some(settings) = &self.compiler.autotune {
                ensure!(!is_compiling(), Trace, "autotuning runs the function, which cannot be done inside a trace");
                settings.tune(&mut executable, &Snapshot::of_arguments(&example), device)?;
            }
            let function = AotFunction::new(executable, self.compiler.backend_name());
            let Some(segment) = stretching else { return Ok(function) };
            Ok(function.or(AotFunction::new(compiler.build(segment, Purpose::Save)?, self.compiler.backend_name())))
        };
        build().map_err(|error: Error| error.at(&origin))
    }

    /// The graph that the closure records for arguments like `example`, before any pass. If its results require
    /// gradients, it goes on to compute them.
    #[track_caller]
    pub fn trace(&self, example: S::Arguments<'_>) -> Result<Graph> {
        let origin = Origin::here("trace");
        self.trace_example(&example, SizePolicy::default(), &origin)
            .map(|(segment, _)| segment.graph)
            .map_err(|error| error.at(&origin))
    }

    /// The graph for arguments on any device, and the device on which the example would run.
    fn trace_example(
        &self,
        example: &S::Arguments<'_>,
        policy: SizePolicy,
        origin: &Origin,
    ) -> Result<(Segment, Device)> {
        let example = Snapshot::of_arguments(example);
        let (mut segment, _) = away_from_other_jobs(&self.variants, || {
            record::trace(&*self.function, &example, policy.clone(), None, origin)
        })?;
        let device = segment.graph.signature.home;
        segment.graph.unpin_devices(segment.moves_to_gpu);
        Ok((segment, device))
    }
}
