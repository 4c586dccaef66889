//! Graph breaks. When the closure needs a value, the graph so far is ended and run, and a new one begins
//! whose inputs are the traced tensors that the closure still holds.
//!
//! The first graph returns what is carried over, as a list of tensors and a list of the symbols' values,
//! and then the operand of the break. The next takes what is carried, then any result of the break.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::dependence::{Dependence, dependence};
use super::session::{Segment, describe_results};
use super::{Suspension, TRACE, Trace, defer, in_trace, inputs, is_compiling};
use crate::base::{Array, Device, Origin, Result, bail, ensure, error};
use crate::graph::{NodeId, Op, Pattern, Placement, Token};
use crate::tensor::apply::{OriginScope, current_origin};
use crate::tensor::tape::{self, Recording};
use crate::tensor::tree::Snapshot;
use crate::tensor::{Dim, Tensor};

/// A function that must run on real values, from its arguments to its results.
pub(crate) type UntracedCall = Arc<dyn Fn(&Snapshot) -> Result<Snapshot> + Send + Sync>;

/// What happens between two graphs.
#[derive(Clone)]
pub(crate) enum Break {
    /// The closure reads a tensor. What follows holds only for the same value.
    Read(Origin),
    /// What follows takes the function's results as the tree of this name.
    Call(UntracedCall, String),
    /// The closure asks about a size that depends on data. What follows has it as an argument, and guards the answer.
    Size(Origin),
}

impl Break {
    pub fn is_same(&self, other: &Break) -> bool {
        match (self, other) {
            (Break::Read(_), Break::Read(_)) | (Break::Size(_), Break::Size(_)) => true,
            (Break::Call(a, _), Break::Call(b, _)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

impl std::fmt::Display for Break {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Break::Read(origin) => write!(f, "{origin} reads a traced tensor"),
            Break::Size(origin) => write!(f, "{origin} needs the value of a size that depends on data"),
            Break::Call(_, name) => write!(f, "{name} is worked out between two graphs"),
        }
    }
}

/// The JIT's side of a break.
pub(crate) trait Runner {
    /// Compiles and runs the segment. Returns the value that was read or the function's results, and the values of the
    /// symbols that are carried over.
    fn run(&mut self, segment: Segment, then: Break) -> Result<(Snapshot, Vec<Dim>)>;
}

/// The value of a live traced tensor.
pub(in crate::tensor) fn read(tensor: &Tensor) -> Result<Array> {
    match dependence(tensor) {
        Dependence::Constant(value) => value,
        Dependence::Sizes(_) | Dependence::Data => {
            let way_out = "branch with `cond`, loop with `while_loop`, or return the tensor and read it after the call";
            let value =
                cross(&Snapshot::of(tensor), Break::Read(current_origin()), "reading a traced tensor", way_out)?;
            value.restore::<Tensor>().into_array()
        }
    }
}

/// Runs the graph so far, after which each size that depends on data has a value in the example. `act` is why.
pub(super) fn learn_sizes(act: &str) -> Result<()> {
    let way_out = "put it in a tensor, with Tensor::full, and branch with `cond`";
    cross(&Snapshot::of(&()), Break::Size(current_origin()), act, way_out).map(drop)
}

/// Has `function` run on the real values of `arguments`, and returns what stands for its results.
pub(crate) fn call_untraced(function: UntracedCall, arguments: &Snapshot) -> Result<Snapshot> {
    let act = "calling an untraced function";
    // The function may read or set any global. So it must see none stale, and each is read again after it.
    let unstored =
        in_trace(|trace| trace.globals.iter().find(|global| global.written).map(|global| global.cell.label.clone()));
    if let Some(label) = unstored {
        let error = error!(GraphBreak, "{act} after setting {label} cannot be compiled").at(&current_origin());
        defer(error.clone());
        return Err(error);
    }
    in_trace(|trace| trace.globals.clear());
    let way_out = "register it as a custom op, with Builtin::register";
    let name = format!("the result of {}", current_origin());
    let results = cross(arguments, Break::Call(function, name.clone()), act, way_out)?;
    let results = inputs::enter_named(name, &results)?;
    Ok(if tape::is_recording() {
        results
    } else {
        results.with_tensors(results.leaves.tensors.iter().map(Tensor::detach))
    })
}

/// Whether this thread can read the elements of `tensor` now, if need be by breaking the graph.
pub(crate) fn can_read(tensor: &Tensor) -> bool {
    !is_compiling()
        || in_trace(|trace| trace.runner.is_some() && trace.depth() == 0)
        || matches!(dependence(tensor), Dependence::Constant(_))
}

fn cross(operand: &Snapshot, then: Break, act: &str, way_out: &str) -> Result<Snapshot> {
    let crossing = || {
        match in_trace(|trace| (trace.runner.is_some(), trace.depth())) {
            (false, _) => bail!(GraphBreak, "{act} breaks the graph, which must be whole here; {way_out}"),
            (true, 1..) => bail!(GraphBreak, "{act} would break the graph inside a branch or a loop; {way_out}"),
            (true, 0) => {}
        }
        // A function has one backward half, which cannot reach across a break.
        let crosses_a_tape = in_trace(|trace| !trace.tracked_inputs.is_empty())
            || matches!(then, Break::Call(..)) && tape::any_linked(&operand.leaves.tensors);
        ensure!(
            !crosses_a_tape,
            GraphBreak,
            "{act} would break the graph between a tensor and its gradient; {way_out}"
        );
        let _as_in_a_warm_call = Recording::set(in_trace(|trace| trace.caller_records));
        let (pattern, nodes) = describe_results(operand)?;
        let segment = in_trace(|trace| trace.cut(pattern, nodes))?;
        let (mut suspended, _scope) = (Suspension(TRACE.take()), OriginScope::set(None));
        let trace = suspended.0.as_mut().expect("this thread was tracing");
        let (answer, sizes) = trace.runner.as_mut().expect("there is a runner").run(segment, then)?;
        trace.sizes.resume_with(sizes.into_iter().map(Dim::known));
        Ok(answer)
    };
    // The closure may ignore the error, but the trace cannot be trusted after it.
    crossing().map_err(|error| error.at(&current_origin())).inspect_err(|error| defer(error.clone()))
}

impl Trace {
    fn cut(&mut self, operand: Pattern, operand_nodes: Vec<NodeId>) -> Result<Segment> {
        self.handles.retain(|handle| handle.strong_count() > 0);
        let mut held: BTreeMap<NodeId, Vec<_>> = BTreeMap::new();
        self.handles
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|handle| held.entry(NodeId(handle.load(Relaxed))).or_default().push(handle));

        let mut carried = Pattern { tokens: vec![Token::Tuple(2)], ..Pattern::default() };
        carried.push_tensors(held.keys().map(|&node| self.frames[0].block[node].ty.clone()));
        let devices: Vec<Device> = held.keys().map(|node| self.frames[0].devices[node.index()]).collect();
        carried.tensors.iter_mut().zip(&devices).for_each(|(spec, &device)| spec.placement = Placement::On(device));
        carried.push_symbols(self.sizes.carried().into_iter().map(|id| (id, &self.sizes.symbols[id].symbol)));
        let results = Pattern {
            tokens: [carried.tokens.clone(), operand.tokens].concat(),
            tensors: [carried.tensors.clone(), operand.tensors].concat(),
            dims: [carried.dims.clone(), operand.dims].concat(),
        };
        let segment = self.seal(results, held.keys().copied().chain(operand_nodes).collect())?;

        for ((number, handles), (spec, device)) in (0..).zip(held.values()).zip(carried.tensors.iter().zip(devices)) {
            self.use_device(device)?;
            let input = self.frames[0].push_on(device, Op::Input(number), &[], spec.ty.clone());
            handles.iter().for_each(|handle| handle.store(input.0, Relaxed));
        }
        self.draft.arguments = carried;
        Ok(segment)
    }
}
