//! The tape: how each tensor that requires gradients was made. It is the same in eager mode and in a trace, where
//! the values that it keeps are traced ones.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::{SmallVec, smallvec};

use super::apply::current_origin;
use super::{Tensor, Value, op};
use crate::base::{Device, Error, Origin, Result, ensure};
use crate::graph::{BinaryOp, Op, ReduceOp, Type, UnaryOp};

/// One result of a step.
#[derive(Clone)]
pub(crate) struct Link {
    pub step: Arc<Step>,
    pub result: usize,
}

pub(crate) struct Step {
    /// Greater than that of every step that it uses.
    pub serial: u64,
    pub rule: Rule,
    pub operands: SmallVec<[Operand; 2]>,
    pub results: SmallVec<[Kept; 1]>,
    pub origin: Origin,
}

pub(crate) struct Operand {
    /// Where its gradient goes, if it wants one.
    pub link: Option<Link>,
    pub kept: Kept,
}

/// A type, with the value if the step's derivative needs it. The value has no link, so only steps hold steps.
pub(crate) struct Kept {
    pub ty: Type,
    /// Where the value is, and so where its gradient goes.
    pub device: Device,
    pub value: Option<Tensor>,
}

/// A gradient on its way back.
#[derive(Clone)]
pub(crate) struct Gradient {
    pub value: Tensor,
    pub presence: Presence,
    /// Whether the value is zero in a call that does not have the gradient. Otherwise it may be anything, NaN too.
    pub is_masked: bool,
}

/// The calls in which the loss reaches a tensor. Only in a trace can that differ from call to call.
#[derive(Clone)]
pub(crate) enum Presence {
    Never,
    /// Those in which this bool of rank 0 is true.
    When(Tensor),
    Always,
}

/// From the gradient of each result to that of each operand. `None` is an operand that none of them reaches.
pub(crate) type Pullback = Box<dyn Fn(Vec<Gradient>, &mut dyn Totals) -> Result<Vec<Option<Gradient>>> + Send + Sync>;

/// The gradients that have reached a step's operands before it.
pub(crate) trait Totals {
    /// Takes an operand's total, which the step must then return with its own gradient added.
    fn take(&mut self, operand: usize) -> Option<Gradient>;
}

pub(crate) enum Rule {
    /// A tensor whose gradient is wanted. It has an operand if it had a tape of its own.
    Leaf,
    /// A leaf that stands for an argument, or for a loop's state or item, whose own tape a trace cannot see. That tape
    /// may lead to any step below `floor`.
    StandIn {
        floor: u64,
    },
    Primitive(Op),
    /// The custom op of this name.
    Custom(String),
    /// Code whose derivative was worked out beforehand. It has no second one.
    Opaque(Pullback),
}

static SERIAL: AtomicU64 = AtomicU64::new(1 << 62);
/// For leaves that belong to no trace and no block, whenever they are made: real tensors, and a function's inputs.
static OUTER_SERIAL: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(true) };
}

/// Steps that are made from now on have at least this serial.
pub(crate) fn next_serial() -> u64 {
    SERIAL.load(Relaxed)
}

pub(crate) fn is_recording() -> bool {
    RECORDING.get()
}

/// Turns this thread's recording on or off, until it is dropped.
pub(crate) struct Recording {
    pub before: bool,
}

impl Recording {
    pub fn set(on: bool) -> Recording {
        Recording { before: RECORDING.replace(on) }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        RECORDING.set(self.before);
    }
}

/// Runs `work` as if no tensor required gradients: `torch.no_grad`. It holds for this thread alone.
///
/// ```
/// use tracekiln::prelude::*;
///
/// let x = Tensor::scalar(2f32).requires_grad();
/// assert!(no_grad(|| x.square()).backward().is_err());
/// # Ok::<(), Error>(())
/// ```
pub fn no_grad<T>(work: impl FnOnce() -> T) -> T {
    let _off = Recording::set(false);
    work()
}

impl Link {
    pub fn ty(&self) -> &Type {
        &self.step.results[self.result].ty
    }

    pub fn device(&self) -> Device {
        self.step.results[self.result].device
    }

    pub fn key(&self) -> (u64, usize) {
        (self.step.serial, self.result)
    }
}

/// Gradients.
impl Tensor {
    /// The same values, as a tensor whose gradient [`backward`](Tensor::backward) finds. It must hold floats.
    ///
    /// If this tensor was itself made from one that requires gradients, they still flow on to that. One that is
    /// [quantized](Tensor::quantize) is widened.
    #[must_use]
    #[track_caller]
    pub fn requires_grad(&self) -> Tensor {
        op("requires_grad", || {
            self.check()?;
            let dtype = self.dtype();
            ensure!(dtype.is_float(), Gradient, "{dtype} tensors have no gradient; cast to a float type first");
            if self.quantization().is_some() {
                return Ok(self.widened()?.requires_grad());
            }
            // A fake tensor has no type here, and only says that its argument will require gradients.
            let kept = || Kept { ty: self.ty().unwrap_or(Type::scalar(dtype)), device: self.device(), value: None };
            let operands = self.link().map(|link| Operand { link: Some(link.clone()), kept: kept() });
            let is_outer = operands.is_none() && matches!(self.value(), Value::Real(_));
            let step = Step::new(
                if is_outer { &OUTER_SERIAL } else { &SERIAL },
                Rule::Leaf,
                operands.into_iter().collect(),
                smallvec![kept()],
            );
            Ok(self.linked(Some(Link { step, result: 0 })))
        })
    }

    /// A traced float, as a leaf with [`Rule::StandIn`]. One that `is_input` lies outside every block.
    pub(crate) fn as_stand_in(&self, floor: u64, is_input: bool) -> Tensor {
        let Some(ty) = self.ty().ok().filter(|ty| ty.dtype.is_float()) else { return self.clone() };
        let serials = if is_input { &OUTER_SERIAL } else { &SERIAL };
        let step = Step::new(
            serials,
            Rule::StandIn { floor },
            SmallVec::new(),
            smallvec![Kept { ty, device: self.device(), value: None }],
        );
        self.linked(Some(Link { step, result: 0 }))
    }

    /// The same values, through which no gradient flows.
    #[must_use]
    pub fn detach(&self) -> Tensor {
        // A trace knows an argument that is returned as it came by its address, so there it must be another.
        if self.0.link.is_some() || matches!(self.value(), Value::Traced(_)) { self.linked(None) } else { self.clone() }
    }

    /// Where its gradient would go. Under `no_grad` that is nowhere.
    #[inline]
    pub(crate) fn link(&self) -> Option<&Link> {
        self.0.link.as_ref().filter(|_| RECORDING.get())
    }

    /// The link, whether or not this thread is recording.
    pub(crate) fn own_link(&self) -> Option<&Link> {
        self.0.link.as_ref()
    }

    /// These values, with the derivative of `formula`, which is the same function written another way. It serves
    /// where the best formula for a value has the wrong slope at a tie, or one that overflows.
    pub(crate) fn differentiated_as(self, formula: impl FnOnce() -> Tensor) -> Tensor {
        if self.link().is_none() {
            return self;
        }
        let other = formula();
        if other.check().is_ok() { self.linked(other.link().cloned()) } else { other }
    }
}

impl Step {
    pub fn is_leaf(&self) -> bool {
        matches!(self.rule, Rule::Leaf | Rule::StandIn { .. })
    }

    fn new(
        serials: &AtomicU64,
        rule: Rule,
        operands: SmallVec<[Operand; 2]>,
        results: SmallVec<[Kept; 1]>,
    ) -> Arc<Step> {
        Arc::new(Step { serial: serials.fetch_add(1, Relaxed), rule, operands, results, origin: current_origin() })
    }
}

/// A long tape is taken apart in a loop, since dropping each step from the next would overflow the stack.
impl Drop for Step {
    fn drop(&mut self) {
        let mut pending: Vec<Link> = self.operands.drain(..).filter_map(|operand| operand.link).collect();
        while let Some(link) = pending.pop() {
            if let Some(mut step) = Arc::into_inner(link.step) {
                pending.extend(step.operands.drain(..).filter_map(|operand| operand.link));
            }
        }
    }
}

/// Whether a gradient would flow to any of `tensors`.
#[inline]
pub(crate) fn any_linked<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    tensors.into_iter().any(|tensor| tensor.link().is_some())
}

/// Puts an op on the tape, and links its float results to it.
pub(crate) fn record(rule: Rule, operands: &[&Tensor], results: &mut [Tensor]) -> Result<()> {
    let (keeps_operand, keeps_result) = match &rule {
        Rule::Primitive(op) => needs(op),
        _ => (ALL, true),
    };
    let kept = |tensor: &Tensor, keeps: bool| {
        Ok(Kept { ty: tensor.ty()?, device: tensor.device(), value: keeps.then(|| tensor.detach()) })
    };
    let operand =
        |(number, x): (usize, &&Tensor)| Ok(Operand { link: x.link().cloned(), kept: kept(x, keeps_operand(number))? });
    let operands = operands.iter().enumerate().map(operand).collect::<Result<_>>()?;
    let kept = results.iter().map(|result| kept(result, keeps_result)).collect::<Result<_>>()?;
    link_floats(Step::new(&SERIAL, rule, operands, kept), results);
    Ok(())
}

/// Gives `result` the derivative of `op` applied to `operands`. Its value may have come from other views of them.
pub(crate) fn record_as(op: Op, operands: &[&Tensor], mut result: Tensor) -> Result<Tensor> {
    if result.dtype().is_float() && any_linked(operands.iter().copied()) {
        record(Rule::Primitive(op), operands, std::slice::from_mut(&mut result))?;
    }
    Ok(result)
}

/// Links the floats among `results` to a step whose gradients `pullback` finds, one for each of `links`.
pub(crate) fn record_opaque(links: Vec<Link>, results: &mut [Tensor], pullback: Pullback) -> Result<()> {
    if !links.is_empty() {
        let operands = links.into_iter().map(|link| Operand {
            kept: Kept { ty: link.ty().clone(), device: link.device(), value: None },
            link: Some(link),
        });
        let kept = results
            .iter()
            .map(|result| Ok(Kept { ty: result.ty()?, device: result.device(), value: None }))
            .collect::<Result<_>>()?;
        link_floats(Step::new(&SERIAL, Rule::Opaque(pullback), operands.collect(), kept), results);
    }
    Ok(())
}

/// Makes each gradient that would flow from `results` to `links` carry `error`.
pub(crate) fn record_refusal(links: Vec<Link>, results: &mut [Tensor], error: Error) -> Result<()> {
    record_opaque(links, results, Box::new(move |_, _| Err(error.clone())))
}

fn link_floats(step: Arc<Step>, results: &mut [Tensor]) {
    for (result, tensor) in results.iter_mut().enumerate().filter(|(_, tensor)| tensor.dtype().is_float()) {
        *tensor = tensor.linked(Some(Link { step: step.clone(), result }));
    }
}

const ALL: fn(usize) -> bool = |_| true;

/// Which operands a primitive's derivative reads, and whether it reads the result. The rest can be freed.
fn needs(op: &Op) -> (fn(usize) -> bool, bool) {
    match op {
        Op::Select => (|operand| operand == 0, false),
        Op::Gather { .. } | Op::Scatter { combine: None | Some(BinaryOp::Add), .. } => (|operand| operand == 1, false),
        Op::Contract(_) | Op::Binary(BinaryOp::Mul) => (ALL, false),
        Op::Unary(UnaryOp::Exp | UnaryOp::Tanh | UnaryOp::Sigmoid | UnaryOp::Sqrt) => (|_| false, true),
        Op::Unary(UnaryOp::Neg) | Op::Binary(BinaryOp::Add | BinaryOp::Sub) | Op::Cast(_) => (|_| false, false),
        Op::Reduce { op: ReduceOp::Sum, .. } | Op::Scan { op: BinaryOp::Add, .. } => (|_| false, false),
        _ if op.is_view() || matches!(op, Op::Pad { .. } | Op::Concat { .. } | Op::Check(_)) => (|_| false, false),
        _ => (ALL, true),
    }
}
