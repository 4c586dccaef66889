//! The ambient trace: while a thread has one, primitives are recorded instead of evaluated.

mod breaks;
mod coverage;
mod dependence;
mod derived;
mod devices;
mod inputs;
mod nested;
mod questions;
mod session;
mod sizes;
mod unify;

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

pub(super) use breaks::read;
pub(crate) use breaks::{Break, Runner, UntracedCall, call_untraced, can_read};
pub(crate) use dependence::{Dependence, dependence};
pub(crate) use derived::{keep_count_small, keep_small, named_as_length, read_size};
pub(super) use devices::{Mover, relabel};
pub(crate) use inputs::SizePolicy;
pub(super) use inputs::{external, undoing_writes_on_error};
pub(crate) use inputs::{read_global, write_global};
pub(crate) use nested::{Captures, Nested, Subgraph, record_several};
pub(crate) use questions::Ambient;
use rustc_hash::FxHashMap;
pub(crate) use session::{Joint, Segment, Session};
use sizes::TraceSizes;

use super::apply::current_origin;
use super::declared::Declared;
use super::tape::Link;
use super::{Cell, Inner, Tensor, Value};
use crate::base::{Array, Device, Error, Expr, Origin, Result, ensure, error, inverse_order};
use crate::graph::{
    Block, Constant, ConstantId, MAX_NODES, Node, NodeId, Op, Pattern, TensorSpec, Type, View, check_intricacy,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TraceId(u64);

/// A node of a trace, as a tensor holds it.
#[derive(Clone)]
pub(crate) struct Traced {
    trace: TraceId,
    frame: FrameId,
    /// A graph break points it at an input of the next graph.
    node: Arc<AtomicU32>,
    pub ty: Type,
    pub device: Device,
    origin: Origin,
}

impl Traced {
    pub fn check_alive(&self) -> Result<()> {
        let origin = &self.origin;
        match with_trace(|trace| (trace.id == self.trace, trace.frames.iter().any(|frame| frame.id == self.frame))) {
            Some((true, true)) => Ok(()),
            Some((true, false)) => crate::base::bail!(
                Trace,
                "a traced tensor, made by {origin}, is used outside its branch or loop; return it from that closure"
            ),
            _ => crate::base::bail!(
                Trace,
                "a traced tensor, made by {origin}, is used after its trace or on another thread; return it from the \
                 closure or keep it in a &mut argument, and leave threads to the compiled code"
            ),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct FrameId(u32);

/// A block that is being recorded.
#[derive(Clone, Default)]
struct Frame {
    id: FrameId,
    block: Block,
    /// Where eager mode would have each of its nodes.
    devices: Vec<Device>,
    /// The nodes of a nested block's own inputs.
    parameters: Vec<NodeId>,
    /// The nodes of the enclosing block that this one uses, and the inputs that stand for them.
    captures: Vec<NodeId>,
    lifted: FxHashMap<NodeId, NodeId>,
    constants: FxHashMap<ConstantId, NodeId>,
    sizes_read: derived::SizesRead,
    /// Whether it is a branch that only a test of sizes chooses.
    is_under_size_test: bool,
}

/// What belongs to the graph in hand, and starts afresh after a break.
#[derive(Default)]
struct Draft {
    arguments: Pattern,
    globals_read: Vec<Arc<Cell>>,
    constants: Vec<Constant>,
    constant_ids: FxHashMap<ConstantKey, ConstantId>,
    /// The GPU that any of its tensors is on.
    home: Device,
    /// Whether a tensor is moved to that GPU.
    moves_to_gpu: bool,
}

/// What tells one constant of a trace from another.
#[derive(PartialEq, Eq, Hash)]
struct ConstantKey {
    /// Where its data is. The draft holds the constant, which keeps the address taken.
    address: usize,
    ty: Type,
    /// A weight and its transpose may be packed in the same panels.
    packed_through: Option<Vec<View>>,
}

struct Trace {
    id: TraceId,
    sizes: TraceSizes,
    policy: SizePolicy,
    /// Whether two declared sizes have been required to be equal, where one that is 1 could have been repeated.
    could_stretch: bool,
    /// The declared size that an op last wanted to be one number, and that number.
    pinned: Option<(usize, i64)>,
    /// Why each branch that some sizes may choose would always fail.
    misfits: Vec<String>,
    /// The function's own block, then each nested one that is open.
    frames: Vec<Frame>,
    frames_made: u32,
    draft: Draft,
    globals: Vec<inputs::TracedGlobal>,
    /// What runs the graph so far when a value is read. Without one, a read is an error.
    runner: Option<Box<dyn Runner>>,
    /// Every tensor of the function's own block, so that a break can find those that are still held.
    handles: Vec<Weak<AtomicU32>>,
    /// The first mistake that had no tensor to travel in.
    deferred: Option<Error>,
    /// Whether the call was made outside `no_grad`. The closure always is.
    caller_records: bool,
    /// The number and the leaf of each input that requires gradients.
    tracked_inputs: Vec<(u32, Link)>,
    /// The tensor that the closure got for each input of the graph in hand.
    given: Vec<(u32, Weak<Inner>)>,
    /// Steps of the tape with a lower serial lie outside the trace.
    floor: u64,
}

thread_local! {
    static TRACE: RefCell<Option<Box<Trace>>> = const { RefCell::new(None) };
}

fn with_trace<T>(f: impl FnOnce(&mut Trace) -> T) -> Option<T> {
    if cfg!(feature = "compiler") { TRACE.with_borrow_mut(|trace| trace.as_deref_mut().map(f)) } else { None }
}

/// For callers that have checked that there is a trace.
fn in_trace<T>(f: impl FnOnce(&mut Trace) -> T) -> T {
    with_trace(f).expect("this thread is tracing")
}

/// A constant of another graph, as a tensor. In a trace a packed one stays packed, so that both graphs share it.
pub(crate) fn captured(constant: &Constant) -> Result<Tensor> {
    let traced = constant.as_packed().and_then(|_| {
        with_trace(|trace| {
            let node = trace.constant(constant.clone());
            trace.tensor_of(trace.depth(), node)
        })
    });
    traced.map_or_else(|| constant.value().map(Tensor::real), Ok)
}

/// Sets the thread's trace aside until it is dropped.
struct Suspension(Option<Box<Trace>>);

impl Drop for Suspension {
    fn drop(&mut self) {
        TRACE.set(self.0.take());
    }
}

/// Runs `work` in eager mode, even if this thread is tracing.
pub(crate) fn suspended<T>(work: impl FnOnce() -> T) -> T {
    let _trace = Suspension(TRACE.take());
    work()
}

/// Whether this thread is tracing a closure for `compile`. It is false in eager mode, and so in a custom op's
/// body, in an [`untraced`](crate::untraced) function, and past the recompile limit.
#[inline]
pub fn is_compiling() -> bool {
    // Without the compiler no trace ever starts, and saying so lets the linker drop all that only a trace needs.
    cfg!(feature = "compiler") && TRACE.with_borrow(Option::is_some)
}

/// What a `Dim` keeps of a size of this thread's trace.
pub(super) fn handle_of(size: Expr) -> (TraceId, usize) {
    in_trace(|trace| (trace.id, trace.sizes.handles.intern(size)))
}

/// Undoes [`handle_of`].
pub(super) fn resolve(id: TraceId, handle: usize) -> Result<Expr> {
    let size = with_trace(|trace| {
        let size = (trace.id == id).then(|| trace.sizes.handles[handle].clone())?;
        Some(trace.check_in_scope(&size).map(|()| size))
    });
    let outside = || Err(error!(Trace, "a traced size is used outside its trace; return it from the closure"));
    size.flatten().unwrap_or_else(outside)
}

/// A declared size in terms of this thread's trace, if its arguments have brought in each declaration.
pub(super) fn translate(declared: &Declared) -> Option<Expr> {
    with_trace(|trace| trace.sizes.translate(declared))?
}

/// Makes the trace, if there is one, fail with `error` when it ends.
pub(crate) fn defer(error: Error) {
    with_trace(|trace| trace.deferred = trace.deferred.take().or(Some(error)));
}

/// Adds a node for `op`, whose rule gives `ty` for operands of these `types`.
pub(super) fn record(op: Op, operands: &[&Tensor], types: &[&Type], mut ty: Type) -> Result<Tensor> {
    in_trace(|trace| {
        trace.keep_type_small(&op, types, &mut ty);
        check_intricacy(&ty.shape)?;
        let inputs = operands.iter().map(|operand| trace.node_of(operand)).collect::<Result<Vec<_>>>()?;
        let (depth, block) = (trace.depth(), &trace.frames[trace.depth()].block);
        ensure!(block.nodes.len() < MAX_NODES, Limit, "a graph has at most {MAX_NODES} nodes");
        let node = trace.frames[depth].push(op, &inputs, ty);
        Ok(trace.tensor_of(depth, node))
    })
}

impl Frame {
    /// Adds a node, on the device of its inputs.
    fn push(&mut self, op: Op, inputs: &[NodeId], ty: Type) -> NodeId {
        let device = inputs.iter().fold(Device::Cpu, |device, input| device.or(self.devices[input.index()]));
        self.push_on(device, op, inputs, ty)
    }

    fn push_on(&mut self, device: Device, op: Op, inputs: &[NodeId], ty: Type) -> NodeId {
        self.devices.push(device);
        self.block.push(Node { op, inputs: inputs.into(), ty, origin: current_origin() })
    }

    /// Views a value that is stored in `spec`'s order as the tensor that `spec` describes.
    fn restore_order(&mut self, stored: NodeId, spec: &TensorSpec) -> NodeId {
        spec.order
            .as_ref()
            .map_or(stored, |order| self.push(Op::Permute(inverse_order(order)), &[stored], spec.ty.clone()))
    }
}

impl Trace {
    fn depth(&self) -> usize {
        self.frames.len() - 1
    }

    /// Eager mode has no such limit, so this is a graph break, and the JIT runs the call eagerly.
    fn check_in_scope(&mut self, size: &Expr) -> Result<()> {
        if self.sizes.is_in_scope(size) {
            return Ok(());
        }
        let error = error!(
            GraphBreak,
            "the size {} depends on data, and leaves the branch or the loop that found it; pad to a size that is \
             known outside, and return the length as a tensor",
            self.sizes.show(size)
        );
        Err(self.deferred.get_or_insert(error.at(&current_origin())).clone())
    }

    fn tensor_of(&mut self, depth: usize, id: NodeId) -> Tensor {
        let (frame, node) = (&self.frames[depth], Arc::new(AtomicU32::new(id.0)));
        if depth == 0 && self.runner.is_some() {
            self.handles.push(Arc::downgrade(&node));
        }
        let (ty, origin) = (frame.block[id].ty.clone(), frame.block[id].origin.clone());
        let device = frame.devices[id.index()];
        Tensor::new(Value::Traced(Box::new(Traced { trace: self.id, frame: frame.id, node, ty, device, origin })))
    }

    /// The innermost block's node for a tensor that has a type here.
    fn node_of(&mut self, tensor: &Tensor) -> Result<NodeId> {
        if let Some(cell) = &tensor.0.external {
            let input = self.external(cell)?;
            return self.node_of(&input);
        }
        match tensor.value() {
            Value::Traced(traced) => {
                let home = self.frames.iter().position(|frame| frame.id == traced.frame).expect("the tensor is alive");
                Ok((home + 1..self.frames.len())
                    .fold(NodeId(traced.node.load(Relaxed)), |node, depth| self.lift(node, depth)))
            }
            Value::Real(array) => self.capture(array),
            Value::Quantized(quantized) => {
                let words = self.node_of(&quantized.words)?;
                let frame = self.frames.last_mut().expect("the function has a block");
                Ok(quantized.steps().into_iter().fold(words, |node, (op, ty)| frame.push(op, &[node], ty)))
            }
            Value::Fake { .. } | Value::Failed(_) => unreachable!("they have no type"),
        }
    }

    /// A transposed tensor is captured as the tensor that it views, so that both share one constant.
    fn capture(&mut self, array: &Array) -> Result<NodeId> {
        let order = array.storage_order().filter(|_| !array.is_dense());
        let stored = order.as_ref().map_or_else(|| array.to_dense(), |order| Ok(array.permute(order)))?;
        self.use_device(array.device())?;
        let node = self.constant(Constant::Dense(stored));
        let frame = self.frames.last_mut().expect("the function has a block");
        Ok(frame.restore_order(node, &TensorSpec { order, ..TensorSpec::plain(Type::of(array)) }))
    }

    /// The innermost block's node for a constant.
    fn constant(&mut self, constant: Constant) -> NodeId {
        let (ty, device, draft) = (constant.ty(), constant.stored().device(), &mut self.draft);
        let key = ConstantKey {
            address: constant.stored().as_ptr().addr(),
            ty: ty.clone(),
            packed_through: constant.as_packed().map(|packed| packed.views().to_vec()),
        };
        let id = *draft.constant_ids.entry(key).or_insert_with(|| {
            draft.constants.push(constant);
            ConstantId::new(draft.constants.len() - 1)
        });
        let frame = self.frames.last_mut().expect("the function has a block");
        let node =
            frame.constants.get(&id).copied().unwrap_or_else(|| frame.push_on(device, Op::Constant(id), &[], ty));
        frame.constants.insert(id, node);
        node
    }
}
