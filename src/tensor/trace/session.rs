//! The start and the end of a trace.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::breaks::Runner;
use super::sizes::{TraceSizes, TraceSymbol};
use super::{Draft, Frame, SizePolicy, Suspension, TRACE, Trace, TraceId, coverage, in_trace, inputs, unify};
use crate::base::{Origin, Result};
use crate::graph::{Block, DerivedSize, Fate, Graph, NodeId, Op, Pattern, Placement, Signature, Type};
use crate::tensor::apply::OriginScope;
use crate::tensor::tape::{Link, Recording, next_serial};
use crate::tensor::tree::{Flat, Leaves, Snapshot};
use crate::tensor::{Bindings, Tensor};

/// A graph with its globals: a whole function, or the part of one between two graph breaks.
pub(crate) struct Segment {
    pub graph: Graph,
    pub globals: Bindings,
    /// Set if the graph goes on to compute gradients.
    pub joint: Option<Joint>,
    /// The tensors that require gradients, but that the closure captured as constants.
    pub captured: Vec<Link>,
    /// Whether a trace that [stretches declared sizes](SizePolicy::stretching) would serve more calls.
    pub could_stretch: bool,
    /// Whether it moves a tensor to a GPU.
    pub moves_to_gpu: bool,
}

/// A graph whose last argument is a list with the gradient of each tracked result, and whose last results are those of
/// its inputs. Each comes with flags, if some calls may not have it.
#[derive(Clone, Copy)]
pub(crate) struct Joint {
    /// The tensors in that list.
    pub seeds: usize,
    /// The tokens and the tensors in those last results.
    pub tokens: usize,
    pub gradients: usize,
}

/// This thread's trace, for as long as it lasts. One that was in progress carries on afterwards.
pub(crate) struct Session {
    origin: Origin,
    _recording: Recording,
    _outer: Suspension,
    _scope: OriginScope,
}

impl Session {
    /// Starts to trace a call like `example`, and returns the leaves to pass to the closure.
    pub fn begin(
        example: &Flat<'_>,
        policy: SizePolicy,
        runner: Option<Box<dyn Runner>>,
        origin: &Origin,
    ) -> Result<(Session, Leaves)> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = TraceId(NEXT.fetch_add(1, Relaxed));
        let recording = Recording::set(true);
        let caller_records = recording.before;
        let trace = Trace {
            id,
            sizes: TraceSizes::default(),
            policy,
            could_stretch: false,
            pinned: None,
            misfits: Vec::new(),
            frames: vec![Frame::default()],
            frames_made: 0,
            draft: Draft::default(),
            globals: Vec::new(),
            runner,
            handles: Vec::new(),
            deferred: None,
            caller_records,
            tracked_inputs: Vec::new(),
            given: Vec::new(),
            floor: next_serial(),
        };
        let session = Session {
            origin: origin.clone(),
            _recording: recording,
            _outer: Suspension(TRACE.replace(Some(Box::new(trace)))),
            _scope: OriginScope::set(None),
        };
        let _scope = OriginScope::set(Some(origin.clone()));
        Ok((session, inputs::enter(example)?))
    }

    /// The first mistake of the trace that no tensor carries.
    pub fn deferred(&self) -> Result<()> {
        in_trace(|trace| trace.deferred.clone()).map_or(Ok(()), Err)
    }

    /// Adds the globals that the closure has set to its `results`.
    pub fn gather(&self, mut results: Snapshot) -> Snapshot {
        for global in in_trace(|trace| trace.globals.clone()).into_iter().filter(|global| global.written) {
            results.append(global.value.named(global.cell.label.clone()));
        }
        results
    }

    /// The number and the leaf of each input that requires gradients.
    pub fn tracked_inputs(&self) -> Vec<(u32, Link)> {
        in_trace(|trace| trace.tracked_inputs.clone())
    }

    /// Steps of the tape with a lower serial lie outside the trace, or are the leaves of its inputs.
    pub fn floor(&self) -> u64 {
        in_trace(|trace| trace.floor)
    }

    /// For each of `results` that is an input just as the closure got it, that input's number.
    pub fn unchanged_inputs(&self, results: &[Tensor]) -> Vec<Option<u32>> {
        let numbers: FxHashMap<_, u32> =
            in_trace(|trace| trace.given.iter().map(|(number, tensor)| (tensor.as_ptr(), *number)).collect());
        results.iter().map(|result| numbers.get(&Arc::as_ptr(&result.0)).copied()).collect()
    }

    /// Adds a last argument: a list of tensors.
    pub fn more_inputs(&self, types: Vec<Type>) -> Vec<Tensor> {
        in_trace(|trace| {
            let first = trace.draft.arguments.tensors.len() as u32;
            trace.draft.arguments.push_tensors(types.iter().cloned());
            let input = |(number, ty)| {
                let node = trace.frames[0].push(Op::Input(number), &[], ty);
                trace.tensor_of(0, node)
            };
            (first..).zip(types).map(input).collect()
        })
    }

    /// Ends the trace with what was [gathered](Session::gather) as the graph's results.
    pub fn finish(self, results: &Snapshot) -> Result<(Segment, SizePolicy)> {
        self.deferred()?;
        let _scope = OriginScope::set(Some(self.origin.clone()));
        let (pattern, outputs) = describe_results(results)?;
        in_trace(|trace| {
            let mut segment = trace.seal(pattern, outputs)?;
            segment.globals.writes =
                trace.globals.iter().filter(|global| global.written).map(|global| global.cell.clone()).collect();
            Ok((segment, std::mem::take(&mut trace.policy)))
        })
    }
}

/// The pattern of a tree that leaves the graph, and the node of each of its tensors.
pub(super) fn describe_results(results: &Snapshot) -> Result<(Pattern, Vec<NodeId>)> {
    let Leaves { tensors, dims } = &results.leaves;
    Pattern::check_whole(&results.tokens, tensors.len(), dims.len())?;
    let pattern = results.pattern()?;
    Ok((pattern, in_trace(|trace| tensors.iter().map(|tensor| trace.node_of(tensor)).collect::<Result<_>>())?))
}

impl Trace {
    /// Takes what has been recorded as a graph. The symbols and their guards stay, for the next.
    pub(super) fn seal(&mut self, mut results: Pattern, outputs: Vec<NodeId>) -> Result<Segment> {
        let (draft, Frame { block, devices, .. }) =
            (std::mem::take(&mut self.draft), std::mem::take(&mut self.frames[0]));
        self.given.clear();
        for (spec, output) in results.tensors.iter_mut().zip(&outputs) {
            spec.placement = Placement::On(devices[output.index()]);
        }
        let mut guards = self.sizes.guards();
        let narrowings = [coverage::narrowings(&self.sizes, &mut guards)?, std::mem::take(&mut self.misfits)].concat();
        let signature = Signature {
            arguments: draft.arguments,
            guards,
            narrowings,
            results,
            home: draft.home,
            ..Signature::default()
        };
        let mut graph = Graph { signature, body: Block { outputs, ..block }, constants: draft.constants };
        graph.rearrange_sizes(self.sizes.symbols.iter().map(fate).collect());
        unify::unify_sizes(&mut graph)?;
        Ok(Segment {
            graph,
            globals: Bindings { reads: draft.globals_read, writes: Vec::new() },
            joint: None,
            captured: Vec::new(),
            could_stretch: self.could_stretch,
            moves_to_gpu: draft.moves_to_gpu,
        })
    }
}

/// What a symbol of the trace is to its graph.
fn fate(own: &TraceSymbol) -> Fate {
    let symbol = own.symbol.clone();
    if own.is_given() {
        Fate::Given(symbol)
    } else {
        Fate::Derived(DerivedSize { symbol, formula: own.formula.clone().filter(|_| own.read_in.is_none()) })
    }
}
