//! What a back end makes of a graph.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::Program;
use super::linked::{Held, Linked};
use super::nan::{self, Watch};
use crate::base::{Array, Error, Result, ensure};
use crate::graph::{Graph, Signature};
use crate::tensor::Tensor;

/// A graph that a [`Backend`](crate::backend::Backend) has made ready to run.
pub struct CompiledGraph {
    pub(crate) graph: Arc<Graph>,
    pub(crate) engine: Engine,
    /// The native code for each target, to be saved.
    pub(crate) programs: Vec<Arc<Program>>,
    pub(crate) from_disk_cache: bool,
}

type Function = dyn Fn(&Inputs<'_>) -> Result<Vec<Tensor>> + Send + Sync;

pub(crate) enum Engine {
    Native(Box<Linked>),
    Function(Box<Function>),
    /// This machine runs none of the programs.
    Unavailable(Error),
}

/// The inputs of one call to a graph. They have passed its guards.
pub struct Inputs<'a> {
    signature: &'a Signature,
    tensors: Vec<Tensor>,
    sizes: &'a [i64],
}

impl<'a> Inputs<'a> {
    pub(super) fn new(signature: &'a Signature, held: &Held<'_>, sizes: &'a [i64]) -> Inputs<'a> {
        let tensors = held.iter().flatten().map(|array| Tensor::real(Array::clone(array))).collect();
        Inputs { signature, tensors, sizes }
    }

    /// One dense tensor for each `input` node, in the order of their numbers.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The value of each symbolic size, in the order in which the graph prints them.
    pub fn sizes(&self) -> &'a [i64] {
        self.sizes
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
        CompiledGraph::with_engine(graph, Engine::Function(Box::new(move |inputs| run(&own, inputs))), Vec::new())
    }

    /// Computes the outputs, for a back end that wraps another.
    pub fn run(&self, inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
        let mut held = inputs.arrays_for(&self.graph)?.into_iter().map(|array| Some(Cow::Owned(array))).collect();
        let mut outputs = Vec::new();
        // SAFETY: the inputs have passed the guards of an equal signature.
        unsafe { self.execute(&mut held, inputs.sizes, &mut |array| outputs.push(Tensor::real(array)))? };
        Ok(outputs)
    }

    pub(crate) fn with_engine(graph: Arc<Graph>, engine: Engine, programs: Vec<Arc<Program>>) -> CompiledGraph {
        CompiledGraph { graph, engine, programs, from_disk_cache: false }
    }

    /// Gives each output to `emit`.
    ///
    /// # Safety
    /// `held` must be dense inputs that pass the graph's guards, with `sizes` as their symbols' values.
    #[inline]
    pub(super) unsafe fn execute(&self, held: &mut Held<'_>, sizes: &[i64], emit: &mut dyn FnMut(Array)) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if nan::is_checked() {
                self.execute_checking(held, sizes, emit)
            } else {
                self.execute_watched(held, sizes, None, emit)
            }
        }
    }

    /// # Safety
    /// As for `execute`.
    #[inline]
    pub(super) unsafe fn execute_watched(
        &self,
        held: &mut Held<'_>,
        sizes: &[i64],
        watch: Option<&Watch<'_>>,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        match &self.engine {
            // SAFETY: the caller's promise.
            Engine::Native(native) => unsafe { native.run(held, sizes, watch, emit) },
            Engine::Function(function) => self.call(function, held, sizes, emit),
            Engine::Unavailable(error) => Err(error.clone()),
        }
    }

    fn call(&self, function: &Function, held: &Held<'_>, sizes: &[i64], emit: &mut dyn FnMut(Array)) -> Result<()> {
        let signature = &self.graph.signature;
        let (outputs, promised) = (function(&Inputs::new(signature, held, sizes))?, &signature.results.tensors);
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
                && spec.ty.sizes_at(sizes).is_some_and(|shape| shape[..] == *array.shape());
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
        Ok(())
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
