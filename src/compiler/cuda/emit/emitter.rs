//! [`Emitter`]: one variant of a kernel as it is being written, with its parameters and its index arithmetic.

use std::ops::{Deref, DerefMut};

use crate::base::{Atom, DType, Expr, Result, Symbol};
use crate::compiler::cuda::kernels::{Kernel, Kind};
use crate::compiler::cuda::math;
use crate::compiler::cuda::thread::{Address, Space, Thread, Ty, Value};
use crate::compiler::fuse::index::{ROW, unflatten};
use crate::compiler::fuse::{Action, Storage, Sweep};
use crate::compiler::kernel::{Body, Dialect, Effect, Lowering, Value as BodyValue};
use crate::compiler::plan::MemoryPlan;
use crate::graph::{Block, CompareOp, NodeId};
use crate::program::cuda::{Gpu, Module, Parameter};

/// What is known of a kernel before any of its code is written.
#[derive(Clone, Copy)]
pub(in crate::compiler::cuda) struct Context<'a> {
    pub gpu: Gpu,
    pub block: &'a Block,
    pub storage: &'a Storage,
    pub memory: &'a MemoryPlan,
    pub kernel: &'a Kernel,
}

/// A [`Variant`](crate::program::cuda::Variant) whose sizes and module have no numbers yet.
pub(in crate::compiler::cuda) struct Emitted {
    pub when: Option<Expr>,
    pub module: Module,
    pub blocks: Expr,
    pub parameters: Vec<Parameter>,
    pub layout: String,
}

/// How a variant is launched.
pub(super) struct Launch {
    pub blocks: Expr,
    pub threads: i64,
    pub shared_bytes: i64,
    pub layout: String,
}

impl<'a> Context<'a> {
    /// Builds a body, to which the nodes `given` are passed in that order.
    pub fn lower(
        self,
        given: &[NodeId],
        build: impl FnOnce(&mut Lowering<'_>) -> (Vec<Effect>, Vec<BodyValue>),
    ) -> Result<Body> {
        let is_own = |id| {
            self.kernel.writes.contains(&id)
                || matches!(&self.kernel.kind, Kind::Attention(own) if own.inner.contains(&id))
        };
        let is_in_memory = |id| self.storage.is_stored(id) && !is_own(id);
        let mut lowering = Lowering::new(self.block, &is_in_memory, self.dialect());
        given.iter().enumerate().for_each(|(number, &node)| lowering.give(number, node));
        let (stores, results) = build(&mut lowering);
        lowering.finish(stores, results)
    }

    /// The body that does the stores among `sweeps`, in the row that `ROW` counts and at `column`.
    pub fn lower_stores(self, given: &[NodeId], sweeps: &[&Sweep], rows: &Expr, column: &Expr) -> Result<Body> {
        self.lower(given, |lowering| {
            let mut stores = Vec::new();
            for sweep in sweeps.iter().filter(|sweep| self.is_kept(sweep.node)) {
                let mut index = sweep.index(rows, column);
                let value = lowering.value(sweep.value, &index);
                if let Action::Place { corner, .. } = &sweep.action {
                    index = index.iter().zip(corner).map(|(at, start)| at + start).collect();
                }
                stores.push(lowering.store(sweep.node, &index, value));
            }
            (stores, Vec::new())
        })
    }

    /// The body that stores those of `values` that are kept. Each has one element for each of so many `rows`.
    pub fn lower_row_values(self, given: &[NodeId], values: impl Iterator<Item = NodeId>, rows: &Expr) -> Result<Body> {
        self.lower(given, |lowering| {
            let store = |node: NodeId| {
                let index = unflatten(&Expr::index(ROW, rows), &self.block[node].ty.shape);
                let value = lowering.value(node, &index);
                lowering.store(node, &index, value)
            };
            (values.filter(|&node| self.is_kept(node)).map(store).collect(), Vec::new())
        })
    }

    /// Whether a value reaches memory.
    pub fn is_kept(self, value: NodeId) -> bool {
        self.memory.place(value).is_some()
    }

    pub fn dialect(self) -> Dialect {
        let mut kept = self.kernel.writes.iter().filter(|&&value| self.is_kept(value)).peekable();
        let is_half = |&value: &NodeId| matches!(self.block[value].ty.dtype, DType::F16 | DType::BF16);
        if kept.peek().is_some() && kept.all(is_half) { Dialect::NativeForHalves } else { Dialect::Native }
    }

    /// How many neighbouring elements a thread should take, for accesses of 16 bytes. Long code is not repeated so
    /// often.
    pub fn best_width(self) -> i64 {
        const MOST_NODES: usize = 512;
        let in_memory = self.kernel.reads.iter().chain(&self.kernel.writes).filter(|&&value| self.is_kept(value));
        let narrowest = in_memory.map(|&value| self.block[value].ty.dtype.size_in_bytes()).min().unwrap_or(4);
        let affordable = (MOST_NODES / self.kernel.computed.len().max(1)).max(1);
        1 << (16 / narrowest.max(2)).min(affordable).ilog2()
    }
}

pub(super) struct Emitter<'a> {
    pub context: Context<'a>,
    thread: Thread,
    /// Each with its value.
    parameters: Vec<(Parameter, Value)>,
}

/// The value of each loop variable, and of each index that has been loaded.
pub(super) type Bindings<'a> = &'a dyn Fn(Symbol) -> Value;

/// The type in which a size or an offset is worked. The margin lets a counter pass its end.
pub(super) fn index_type(size: &Expr) -> Ty {
    let (least, most) = size.range();
    if least > -(1 << 30) && most < 1 << 30 { Ty::I32 } else { Ty::I64 }
}

impl<'a> Emitter<'a> {
    pub fn new(context: Context<'a>) -> Emitter<'a> {
        Emitter { context, thread: Thread::default(), parameters: Vec::new() }
    }

    pub fn finish(self, Launch { blocks, threads, shared_bytes, layout }: Launch) -> Emitted {
        let ptx = self.thread.into_module(self.context.gpu, self.parameters.len(), threads, math::define);
        let module = Module { ptx, threads: threads as u32, shared_bytes: shared_bytes as u32 };
        let parameters = self.parameters.into_iter().map(|(parameter, _)| parameter).collect();
        Emitted { when: None, module, blocks, parameters, layout }
    }

    /// Its value, as an `I64`. All are fetched at the start, so that their waits overlap.
    pub fn parameter(&mut self, parameter: Parameter) -> Value {
        if let Some((_, value)) = self.parameters.iter().find(|(known, _)| *known == parameter) {
            return *value;
        }
        let number = self.parameters.len();
        let value = self.thread.at_start(|thread| {
            let word = thread.parameter(number);
            let (low_bit, half) = (thread.and(word, 1), thread.shift_right_signed(word, 1));
            let is_in_table = thread.compare(CompareOp::Ne, low_bit, 0);
            let entry = thread.sub(word, 1);
            thread.load_word_if(is_in_table, Space::Global.at(entry), half)
        });
        self.parameters.push((parameter, value));
        value
    }

    /// The address of the element at `offset` in a stored value.
    pub fn element(&mut self, value: NodeId, offset: Value) -> Address {
        let Context { block, memory, kernel, .. } = self.context;
        let start = self.parameter(Parameter::Address(memory.place(value).expect("the value is in memory")));
        let offset = self.convert(offset, Ty::I64);
        let address = self.mul_add(offset, block[value].ty.dtype.size_in_bytes() as i64, start);
        if kernel.writes.contains(&value) { Space::Global.at(address) } else { Space::ReadOnly.at(address) }
    }

    /// A size of the call, in the type `ty`.
    pub fn size(&mut self, size: &Expr, ty: Ty) -> Value {
        self.evaluate(size, ty, &|symbol| unreachable!("a size does not mention {symbol:?}"))
    }

    /// The number of this thread among all, where each block has so many `threads`. Those from `count` on end here.
    pub fn position_below(&mut self, count: &Expr, threads: i64) -> Value {
        let ty = index_type(count);
        let (block, thread) = (self.block_below(&super::covering(count, threads)), self.thread_number());
        let (block, thread) = (self.convert(block, ty), self.convert(thread, ty));
        let position = self.mul_add(block, threads, thread);
        let count = self.size(count, ty);
        let is_past = self.compare(CompareOp::Ge, position, count);
        self.exit_if(is_past);
        position
    }

    /// The number of this block. Those from `blocks` on end here.
    pub fn block_below(&mut self, blocks: &Expr) -> Value {
        let block = self.block_number();
        if blocks.as_const().is_none() {
            let blocks = self.size(blocks, Ty::I32);
            let is_past = self.compare(CompareOp::Ge, block, blocks);
            self.exit_if(is_past);
        }
        block
    }

    /// Whether `position` is below `size`, and the position itself or else the last one that is. So a thread with
    /// nothing to do can do a neighbour's work again, with no branch, and drop the result.
    pub fn clamp_below(&mut self, position: Value, size: &Expr) -> (Value, Value) {
        let size = self.size(size, position.ty());
        let last = self.sub(size, 1);
        (self.compare(CompareOp::Lt, position, size), self.min(position, last))
    }

    /// Like [`Emitter::clamp_below`], for positions that come in whole runs of this length.
    pub fn clamp_runs(&mut self, position: Value, size: &Expr, run: i64) -> (Value, Value) {
        if size.div_exact(&Expr::Const(run)).is_some() {
            (Value::TRUE, position)
        } else {
            self.clamp_below(position, size)
        }
    }

    /// The quotient and the remainder of `position` by a size.
    pub fn split(&mut self, position: Value, size: &Expr) -> (Value, Value) {
        let size = self.size(size, position.ty());
        self.div_rem(position, size)
    }

    /// An expression in the type `ty`. Sums and products wrap, so only the whole must fit.
    pub fn evaluate(&mut self, expr: &Expr, ty: Ty, bindings: Bindings<'_>) -> Value {
        // What is known now is added last, so that neighbouring lanes share the rest.
        let (mut sum, mut known) = (Value::of(ty, 0), 0i64);
        for term in expr.terms().iter() {
            let product = term.factors.iter().fold(Value::of(ty, term.coefficient), |product, atom| {
                let factor = self.atom(atom, ty, bindings);
                self.mul(product, factor)
            });
            match product.as_integer() {
                Some(number) => known = known.wrapping_add(number),
                None => sum = self.add(sum, product),
            }
        }
        self.add(sum, known)
    }

    fn atom(&mut self, atom: &Atom, ty: Ty, bindings: Bindings<'_>) -> Value {
        let value = match atom {
            Atom::Var { symbol: Symbol::Size(id), .. } => self.parameter(Parameter::Symbol(*id as usize)),
            Atom::Var { symbol: symbol @ Symbol::Loop(_), .. } => bindings(*symbol),
            // The work after a failed check runs all the same, and must stay in bounds.
            Atom::Var { symbol: symbol @ Symbol::Loaded(_), max, .. } => {
                let last = self.size(max, Ty::I64);
                self.compute(Ty::I64, "min.u64", &[bindings(*symbol), last])
            }
            Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                let own = if (index_type(a), index_type(b)) == (Ty::I32, Ty::I32) { Ty::I32 } else { Ty::I64 };
                let (x, y) = (self.evaluate(a, own, bindings), self.evaluate(b, own, bindings));
                match atom {
                    Atom::Min(..) => self.min(x, y),
                    Atom::Max(..) => self.max(x, y),
                    _ if a.range().0 >= 0 => self.quotient(x, y),
                    // Below zero, the quotient that rounds down is the complement of the complement's.
                    _ => {
                        let sign = self.shift_right_signed(x, if own == Ty::I32 { 31 } else { 63 });
                        let magnitude = self.xor(x, sign);
                        let quotient = self.quotient(magnitude, y);
                        self.xor(quotient, sign)
                    }
                }
            }
        };
        self.convert(value, ty)
    }
}

impl Deref for Emitter<'_> {
    type Target = Thread;

    fn deref(&self) -> &Thread {
        &self.thread
    }
}

impl DerefMut for Emitter<'_> {
    fn deref_mut(&mut self) -> &mut Thread {
        &mut self.thread
    }
}

impl AsMut<Thread> for Emitter<'_> {
    fn as_mut(&mut self) -> &mut Thread {
        &mut self.thread
    }
}
