//! The ambient trace: while a thread has one, primitives are recorded instead of evaluated.

mod sizes;
mod unify;

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;
use sizes::TraceSizes;

use super::apply::{OriginScope, current_origin};
use super::tree::{Flat, Leaves};
use super::{Dim, Tensor, Value};
use crate::base::{Array, Error, Expr, MAX_ELEMENTS, Origin, Result, Symbol, bail, ensure, error, inverse_order};
use crate::eager::Interpreter;
use crate::graph::{
    Block, ConstantId, Graph, Node, NodeId, Op, Pattern, Signature, SizeSymbol, TensorSpec, Token, Type,
};

/// The most nodes that one graph may have.
const MAX_NODES: usize = 1 << 22;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TraceId(u64);

/// A node of a trace, as a tensor holds it.
pub(crate) struct Traced {
    trace: TraceId,
    node: NodeId,
    pub ty: Type,
    origin: Origin,
}

impl Traced {
    pub fn check_alive(&self) -> Result<()> {
        ensure!(
            with_trace(|trace| trace.id) == Some(self.trace),
            Trace,
            "a traced tensor, made by {}, is used outside its trace; return it from the closure or keep it in a \
             &mut argument, and use it only on the thread that traces",
            self.origin
        );
        Ok(())
    }
}

struct Trace {
    id: TraceId,
    sizes: TraceSizes,
    arguments: Pattern,
    block: Block,
    constants: Vec<Array>,
    /// Each captured tensor's node, by the address and type of its data. `constants` keeps the address taken.
    captured: FxHashMap<(usize, Type), NodeId>,
    /// The first mistake that had no tensor to travel in.
    deferred: Option<Error>,
}

thread_local! {
    static TRACE: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

fn with_trace<T>(f: impl FnOnce(&mut Trace) -> T) -> Option<T> {
    TRACE.with_borrow_mut(|trace| trace.as_mut().map(f))
}

#[inline]
pub(crate) fn is_active() -> bool {
    TRACE.with_borrow(Option::is_some)
}

pub(super) fn with_sizes<T>(f: impl FnOnce(&mut TraceSizes) -> T) -> Option<T> {
    with_trace(|trace| f(&mut trace.sizes))
}

/// Makes the trace, if there is one, fail with `error` when it ends.
pub(super) fn defer(error: Error) {
    with_trace(|trace| trace.deferred = trace.deferred.take().or(Some(error)));
}

pub(super) fn record(op: Op, operands: &[&Tensor], ty: Type) -> Result<Tensor> {
    let recorded = with_trace(|trace| {
        ensure!(trace.block.nodes.len() < MAX_NODES, Limit, "a graph has at most {MAX_NODES} nodes");
        let inputs = operands.iter().map(|operand| trace.node_of(operand)).collect::<Result<_>>()?;
        let node = trace.block.push(Node { op, inputs, ty, origin: current_origin() });
        Ok(trace.tensor_of(node))
    });
    recorded.expect("the caller has checked for a trace")
}

/// The value of a live traced tensor, if it is the same in every call.
pub(super) fn read(traced: &Traced) -> Result<Array> {
    let value = with_trace(|trace| {
        let needed = trace.block.needed_by(&[traced.node]);
        let symbolic = |size: &Expr| size.as_const().is_none();
        let changes = trace.block.iter().filter(|(id, _)| needed[id.index()]).any(|(_, node)| match &node.op {
            Op::Input(_) => true,
            Op::Size(size) | Op::Slice { start: size, .. } if symbolic(size) => true,
            _ => node.ty.shape.iter().any(symbolic),
        });
        if changes {
            let error = error!(GraphBreak, "the value of a traced tensor is not known until the function is called");
            return Err(trace.deferred.get_or_insert(error.at(&current_origin())).clone());
        }
        let interpreter = Interpreter { constants: &trace.constants, sizes: &[] };
        Ok(interpreter.run(&trace.block, &[], &[traced.node])?.remove(0))
    });
    value.expect("the caller has checked that the tensor is alive")
}

impl Trace {
    fn tensor_of(&self, node: NodeId) -> Tensor {
        let Node { ty, origin, .. } = self.block[node].clone();
        Tensor::new(Value::Traced(Box::new(Traced { trace: self.id, node, ty, origin })))
    }

    /// The node of a tensor that has a type here.
    fn node_of(&mut self, tensor: &Tensor) -> Result<NodeId> {
        match tensor.value() {
            Value::Traced(traced) => Ok(traced.node),
            Value::Real(array) => self.capture(array),
            Value::Fake { .. } | Value::Failed(_) => unreachable!("they have no type"),
        }
    }

    /// A transposed tensor is captured as the tensor that it views, so that both share one constant.
    fn capture(&mut self, array: &Array) -> Result<NodeId> {
        let order = array.storage_order().filter(|_| !array.is_dense());
        let stored = order.as_ref().map_or_else(|| array.to_dense(), |order| Ok(array.permute(order)))?;
        let ty = Type::of(&stored);
        let node = *self.captured.entry((stored.as_ptr().addr(), ty.clone())).or_insert_with(|| {
            let op = Op::Constant(ConstantId::new(self.constants.len()));
            self.constants.push(stored);
            self.block.push(Node { op, inputs: Default::default(), ty, origin: current_origin() })
        });
        Ok(self.restore_order(node, &TensorSpec { ty: Type::of(array), order }))
    }

    fn restore_order(&mut self, stored: NodeId, spec: &TensorSpec) -> NodeId {
        let Some(order) = &spec.order else { return stored };
        let (op, inputs) = (Op::Permute(inverse_order(order)), [stored].into_iter().collect());
        self.block.push(Node { op, inputs, ty: spec.ty.clone(), origin: current_origin() })
    }

    fn fresh_symbol(&mut self, example: i64) -> Expr {
        let min = if example < 0 { -MAX_ELEMENTS } else { 0 };
        let symbol = SizeSymbol { name: format!("s{}", self.sizes.symbols.len()), min, max: MAX_ELEMENTS };
        self.sizes.add_symbol(symbol, Some(example))
    }

    fn describe(&mut self, example: &Tensor, is_dynamic: impl Fn(usize) -> bool) -> Result<TensorSpec> {
        let (dtype, shape, order) = match example.value() {
            Value::Real(array) => {
                let sizes = array.shape().iter().enumerate();
                let shape =
                    sizes.map(|(axis, &n)| if is_dynamic(axis) { self.fresh_symbol(n as i64) } else { n.into() });
                (array.dtype(), shape.collect(), array.storage_order().filter(|_| !array.is_dense()))
            }
            Value::Fake { dtype, dims } => {
                (*dtype, dims.iter().map(|dim| self.sizes.adopt(&dim.declared()?)).collect::<Result<_>>()?, None)
            }
            Value::Traced(traced) => bail!(Trace, "a traced tensor, made by {}, cannot be an example", traced.origin),
            Value::Failed(error) => return Err(error.clone()),
        };
        Ok(TensorSpec { ty: Type { dtype, shape }, order })
    }

    /// Makes the graph's inputs, and returns the tensors that stand for the example's.
    fn enter(&mut self, example: &Flat<'_>, is_dynamic: &dyn Fn(usize, usize) -> bool) -> Result<Vec<Tensor>> {
        self.arguments.tokens = example.tokens.iter().map(Token::to_static).collect();
        let mut tensors = Vec::new();
        for (number, tensor) in example.tensors.iter().enumerate() {
            let spec = self.describe(tensor, |axis| is_dynamic(number, axis))?;
            let (op, origin) = (Op::Input(number as u32), current_origin());
            let stored = self.block.push(Node { op, inputs: Default::default(), ty: spec.stored(), origin });
            let node = self.restore_order(stored, &spec);
            tensors.push(self.tensor_of(node));
            self.arguments.tensors.push(spec);
        }
        for dim in &example.dims {
            let size = match dim.declared()? {
                Expr::Const(value) => {
                    ensure!(
                        value.unsigned_abs() <= MAX_ELEMENTS as u64,
                        Limit,
                        "the Dim {value} passes the limit of 2^48"
                    );
                    self.fresh_symbol(value)
                }
                declared => self.sizes.adopt(&declared)?,
            };
            self.arguments.dims.push(size);
        }
        for (id, symbol) in self.sizes.symbols.iter().enumerate() {
            let alone = self.arguments.sizes().any(|size| size.as_symbol() == Some(Symbol::Size(id as u32)));
            ensure!(
                alone,
                Argument,
                "no size among the arguments is {:?} alone, so a call could not give it",
                symbol.name
            );
        }
        Ok(tensors)
    }
}

/// This thread's trace, for as long as it lasts.
pub(crate) struct Session {
    /// A trace that was in progress, and that carries on afterwards.
    outer: Option<Trace>,
    origin: Origin,
    _scope: OriginScope,
}

impl Session {
    /// Starts to trace a call like `example`, and returns what to pass to the closure. Axis `a` of the
    /// example's tensor `t` is symbolic if `is_dynamic(t, a)`.
    pub fn begin(
        example: &Flat<'_>,
        is_dynamic: &dyn Fn(usize, usize) -> bool,
        origin: &Origin,
    ) -> Result<(Session, Leaves)> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = TraceId(NEXT.fetch_add(1, Ordering::Relaxed));
        let (arguments, block, constants, captured) = Default::default();
        let mut trace = Trace { id, sizes: TraceSizes::new(id), arguments, block, constants, captured, deferred: None };
        let tensors = {
            let _scope = OriginScope::set(Some(origin.clone()));
            trace.enter(example, is_dynamic)?
        };
        let dims = trace.arguments.dims.clone();
        let session =
            Session { outer: TRACE.replace(Some(trace)), origin: origin.clone(), _scope: OriginScope::set(None) };
        Ok((session, Leaves { tensors: tensors.into(), dims: dims.into_iter().map(Dim::of).collect() }))
    }

    /// The first mistake of the trace that no tensor carries.
    pub fn deferred(&self) -> Result<()> {
        with_trace(|trace| trace.deferred.clone()).flatten().map_or(Ok(()), Err)
    }

    /// Ends the trace with `results` as the graph's.
    pub fn finish(self, results: &Flat<'_>) -> Result<Graph> {
        self.deferred()?;
        let _scope = OriginScope::set(Some(self.origin.clone()));
        let specs = results.tensors.iter().map(|tensor| Ok(TensorSpec { ty: tensor.ty()?, order: None }));
        let pattern = Pattern {
            tokens: results.tokens.iter().map(Token::to_static).collect(),
            tensors: specs.collect::<Result<_>>()?,
            dims: results.dims.iter().map(|dim| dim.expr()).collect::<Result<_>>()?,
        };
        let mut trace = TRACE.take().expect("the session holds the trace");
        trace.block.outputs = results.tensors.iter().map(|tensor| trace.node_of(tensor)).collect::<Result<_>>()?;

        let TraceSizes { symbols, guards, .. } = trace.sizes;
        let signature = Signature { symbols, arguments: trace.arguments, guards, results: pattern };
        let mut graph = Graph { signature, body: trace.block, constants: trace.constants };
        unify::unify_sizes(&mut graph);
        Ok(graph)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        TRACE.set(self.outer.take());
    }
}
