//! The start and the end of a trace.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::breaks::Runner;
use super::sizes::TraceSizes;
use super::{Frame, SizeHistory, Suspension, TRACE, Trace, TraceId, in_trace, inputs, unify};
use crate::base::{Origin, Result};
use crate::graph::{Block, Graph, NodeId, Pattern, Signature};
use crate::tensor::Bindings;
use crate::tensor::apply::OriginScope;
use crate::tensor::tree::{Flat, Leaves, Snapshot};

/// A graph with its globals: a whole function, or the part of one between two graph breaks.
pub(crate) struct Segment {
    pub graph: Graph,
    pub globals: Bindings,
}

/// This thread's trace, for as long as it lasts. One that was in progress carries on afterwards.
pub(crate) struct Session {
    origin: Origin,
    _outer: Suspension,
    _scope: OriginScope,
}

impl Session {
    /// Starts to trace a call like `example`, and returns the leaves to pass to the closure.
    pub fn begin(
        example: &Flat<'_>,
        history: SizeHistory,
        runner: Option<Box<dyn Runner>>,
        origin: &Origin,
    ) -> Result<(Session, Leaves)> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = TraceId(NEXT.fetch_add(1, Relaxed));
        let (frames_made, draft, globals, handles, deferred) = Default::default();
        let (sizes, frames) = (TraceSizes::new(id), vec![Frame::default()]);
        let trace = Trace { id, sizes, history, frames, frames_made, draft, globals, runner, handles, deferred };
        let session = Session {
            origin: origin.clone(),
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

    /// Ends the trace with `results`, and the globals that it set, as the graph's.
    pub fn finish(self, mut results: Snapshot) -> Result<(Segment, SizeHistory)> {
        self.deferred()?;
        let _scope = OriginScope::set(Some(self.origin.clone()));
        let mut writes = Vec::new();
        for global in in_trace(|trace| std::mem::take(&mut trace.globals)).into_iter().filter(|global| global.written) {
            results.append(global.value.named(global.cell.label.clone()));
            writes.push(global.cell);
        }
        let (pattern, outputs) = describe_results(&results)?;
        in_trace(|trace| {
            let mut segment = trace.seal(pattern, outputs);
            segment.globals.writes = writes;
            Ok((segment, std::mem::take(&mut trace.history)))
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
    pub(super) fn seal(&mut self, results: Pattern, outputs: Vec<NodeId>) -> Segment {
        let (draft, Frame { block, .. }) = (std::mem::take(&mut self.draft), std::mem::take(&mut self.frames[0]));
        let (symbols, guards) = (self.sizes.symbols.clone(), self.sizes.guards.clone());
        let signature = Signature { symbols, arguments: draft.arguments, guards, results };
        let mut graph = Graph { signature, body: Block { outputs, ..block }, constants: draft.constants };
        unify::unify_sizes(&mut graph);
        Segment { graph, globals: Bindings { reads: draft.globals_read, writes: Vec::new() } }
    }
}
