//! [`Case`]: a graph with data to run it on.

use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::backend::{Backend, CompiledGraph, Inputs, Native, compile_checked};
use crate::base::{Array, DType, Device, Result, ensure};
use crate::call::{Executable, Settings};
use crate::eager::Interpreter;
use crate::graph::{
    Block, Graph, Node, NodeId, Op, Pattern, Precision, Signature, SymbolValues, Token, Tracking, Type,
};
use crate::jit::{self, Compiled};
use crate::tensor::tape::Gradient;
use crate::tensor::tree::Snapshot;
use crate::tensor::{Bindings, Dim, Tensor};

/// Its graph takes a list of tensors and a list of sizes, returns a list of tensors, and has no dead node. Its data
/// is on the host, where eager mode is the reference. A back end runs it on the graph's home.
#[derive(Clone)]
pub(crate) struct Case {
    pub graph: Graph,
    pub inputs: Vec<Array>,
    /// The value of each symbol that the arguments give.
    pub sizes: Vec<i64>,
}

impl Case {
    /// What `body` needs of dense `inputs`, with the symbols, the guards and the constants of `graph`.
    pub fn new(graph: &Graph, body: &Block, inputs: &[Array], sizes: &[i64]) -> Case {
        let needed = body.needed();
        let (mut numbers, mut kept, mut types) = (FxHashMap::default(), Vec::new(), Vec::new());
        let body = body.rewrite(|block, id, mut node| {
            if let (true, Op::Input(number)) = (needed[id.index()], &mut node.op) {
                *number = *numbers.entry(*number).or_insert_with(|| {
                    kept.push(inputs[*number as usize].clone());
                    types.push(node.ty.clone());
                    kept.len() as u32 - 1
                });
            }
            needed[id.index()].then(|| block.push(node))
        });
        let (mut arguments, mut results) =
            (Pattern { tokens: vec![Token::Tuple(2)], ..Pattern::default() }, Pattern::default());
        arguments.push_tensors(types.into_iter());
        arguments.push_symbols(graph.signature.symbols.iter().enumerate());
        results.push_tensors(body.output_types().into_iter());
        let signature = Signature { arguments, results, ..graph.signature.clone() };
        Case { graph: Graph { signature, body, constants: graph.constants.clone() }, inputs: kept, sizes: sizes.into() }
    }

    pub(super) fn of_call(graph: &Graph, inputs: &Inputs<'_>) -> Result<Case> {
        let arrays = inputs.arrays_for(graph)?;
        let on_host = arrays.iter().map(Array::to_host).collect::<Result<Vec<_>>>()?;
        let mut case = Case::new(graph, &graph.body, &on_host, inputs.sizes());
        case.graph.fetch_constants()?;
        Ok(case.on(Device::shared_by(arrays.iter().map(Array::device))?.or(graph.signature.home)))
    }

    /// The same case, to be run on `device`.
    pub fn on(mut self, device: Device) -> Case {
        self.graph.signature.home = device;
        self
    }

    pub(super) fn device(&self) -> Device {
        self.graph.signature.home
    }

    pub(super) fn body(&self) -> &Block {
        &self.graph.body
    }

    pub(super) fn with_outputs(&self, outputs: Vec<NodeId>) -> Case {
        Case::new(&self.graph, &Block { nodes: self.body().nodes.clone(), outputs }, &self.inputs, &self.sizes)
    }

    pub(super) fn interpreter(&self) -> Interpreter<'_> {
        Interpreter::new(&self.graph, &self.graph.signature.values_for(&self.sizes))
    }

    /// The value of every symbol, with those that eager mode reads from data.
    pub(super) fn every_size(&self) -> SymbolValues {
        let interpreter = self.interpreter();
        // After a failure, the sizes that are left unread are those of nodes that no one gets to.
        drop(interpreter.run(self.body(), &self.inputs, &[]));
        interpreter.sizes()
    }

    pub(super) fn run_eagerly(&self) -> Result<Vec<Array>> {
        self.interpreter().run(self.body(), &self.inputs, &self.body().outputs)
    }

    /// With every float an `f64`, but for what custom ops take and give.
    pub(super) fn run_in_f64(&self) -> Result<Vec<Array>> {
        let mut body = self.body().clone();
        body.change_each_block(&mut |block| *block = widened(block));
        self.interpreter().run(&body, &self.inputs, &body.outputs)
    }

    pub(super) fn compile(&self, backend: &dyn Backend) -> Result<Executable> {
        Ok(Executable::new(compile_checked(backend, &self.graph)?, Bindings::default()))
    }

    pub(super) fn run(&self, executable: &Executable) -> Result<Vec<Array>> {
        let tensors: Vec<Tensor> = self.inputs.iter().cloned().map(Tensor::real).collect();
        let call = Snapshot::of(&(tensors, self.sizes.iter().copied().map(Dim::from).collect::<Vec<_>>()));
        executable.check_and_run(&call, &Settings::ambient())?.tensors.into_iter().map(Tensor::into_array).collect()
    }

    pub(super) fn run_with(&self, backend: &dyn Backend) -> Result<Vec<Array>> {
        self.run(&self.compile(backend)?)
    }

    /// The nodes that compute or view something, in blocks within blocks too.
    pub(super) fn ops(&self) -> usize {
        self.graph
            .every_node()
            .iter()
            .filter(|(_, node)| !node.op.is_source() && !matches!(node.op, Op::Result(_)))
            .count()
    }
}

fn widened(original: &Block) -> Block {
    let cast = |block: &mut Block, id: NodeId, dtype: DType| {
        let Node { ty, origin, .. } = block[id].clone();
        block.push(Node { op: Op::Cast(dtype), inputs: smallvec![id], ty: Type { dtype, ..ty }, origin })
    };
    original.rewrite(|block, id, mut node| {
        match &mut node.op {
            Op::Call { .. } => {
                let dtypes = original[id].inputs.iter().map(|&input| original[input].ty.dtype);
                node.inputs.iter_mut().zip(dtypes).for_each(|(input, dtype)| *input = cast(block, *input, dtype));
            }
            _ if !node.ty.dtype.is_float() => {}
            Op::Input(_) | Op::Constant(_) | Op::Result(_) | Op::Widen(_) => {
                let narrow = block.push(node);
                return Some(cast(block, narrow, DType::F64));
            }
            op => {
                match op {
                    Op::Literal(dtype, _) | Op::Cast(dtype) => *dtype = DType::F64,
                    Op::Contract(precision) => *precision = Precision::Full,
                    _ => {}
                }
                node.ty.dtype = DType::F64;
            }
        }
        Some(block.push(node))
    })
}

/// The gradient with which a backward half is tried. Ones would cancel in a softmax or a norm.
fn seed_like(result: &Tensor) -> Tensor {
    Tensor::randn(result.dims(), result.dtype(), 0)
}

/// A back end that replays each graph eagerly, and keeps each run as a case.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<Case>>>);

impl Backend for Recorder {
    fn name(&self) -> &str {
        "recorder"
    }

    fn compile(&self, graph: &Graph) -> Result<CompiledGraph> {
        let cases = self.0.clone();
        Ok(CompiledGraph::new(graph.clone(), move |graph, inputs| {
            cases.lock().unwrap_or_else(PoisonError::into_inner).push(Case::of_call(graph, inputs)?);
            graph.run(inputs)
        }))
    }
}

/// Each graph that `call` runs, as it was traced, with its backward half. Then what replaying them gave.
pub(super) fn traced_cases<S: jit::Signature>(
    function: &Compiled<'_, S>,
    call: &Snapshot,
) -> Result<(Vec<Case>, Snapshot)> {
    let recorder = Recorder::default();
    let results = function.rehearse(call, Some(function.compiler.clone().backend(recorder.clone())))?;
    let tracked = results.leaves.tensors.iter().filter(|result| result.link().is_some());
    if let Some(total) = tracked.map(|result| (result * seed_like(result)).sum(..)).reduce(|a, b| a + b) {
        total.backward()?;
    }
    let cases = std::mem::take(&mut *recorder.0.lock().unwrap_or_else(PoisonError::into_inner));
    ensure!(!cases.is_empty(), GraphBreak, "this call runs eagerly, so it has no compiled code; `explain` says why");
    Ok((cases, results))
}

/// Runs the code that a variant already has for a case.
type RunStored<'a> = &'a dyn Fn() -> Result<Vec<Array>>;

/// Gives `visit` the variant's graph for `call`, then its backward half.
pub(super) fn each_stored_case(
    executable: &Executable,
    call: &Snapshot,
    visit: &mut dyn FnMut(Case, RunStored<'_>) -> Result<()>,
) -> Result<()> {
    let graph = executable.compiled.graph();
    let case = executable.with_inputs(call, |inputs| {
        let case = Case::of_call(graph, inputs)?;
        visit(case.clone(), &|| {
            executable.compiled.run(inputs)?.iter().map(|output| Ok(output.host_array()?.into_owned())).collect()
        })?;
        Ok(case)
    })?;
    let Some(half) = executable.backward() else { return Ok(()) };
    let mut results: Vec<Tensor> =
        case.run_eagerly()?.into_iter().map(|result| Tensor::real(result).to(case.device())).collect();
    let saved = results.split_off(results.len() - executable.saved_results());
    let tracked =
        results.iter().zip(&graph.signature.results.tensors).filter(|(_, spec)| spec.tracking == Tracking::On);
    let seeds = tracked.map(|(result, _)| Gradient::always(seed_like(result).to(case.device()))).collect();
    each_stored_case(
        half,
        &half.backward_call(&saved, &executable.sizes_for_backward(&case.every_size()), seeds),
        visit,
    )
}

/// The back end that compiles as the variant's own code was compiled, if that is native.
pub(super) fn native_like(executable: &Executable) -> Option<Native> {
    let compiled = Some(&executable.compiled).filter(|compiled| compiled.is_native())?;
    let targets = compiled.running_program().into_iter().flatten().map(|program| program.code.target).collect();
    Some(Native { targets, gpus: compiled.gpu_code().kinds(), cache: None })
}
