//! [`Emitter`]: one variant of a kernel as it is being written, with its parameters and its index arithmetic.

use std::ops::{Deref, DerefMut};

use super::ways::Pick;
use crate::base::{Atom, DType, Expr, Result, Symbol, intern};
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::kernels::{Kernel, Kind};
use crate::compiler::cuda::math;
use crate::compiler::cuda::thread::{Address, Flow, Space, Thread, Ty, Value};
use crate::compiler::fuse::index::unflatten;
use crate::compiler::fuse::{Storage, Sweep};
use crate::compiler::kernel::{Body, Effect, Lowering, Value as BodyValue};
use crate::compiler::plan::MemoryPlan;
use crate::compiler::typical::typical;
use crate::graph::{Block, CompareOp, NodeId, Op};
use crate::program::Place;
use crate::program::cuda::{Gpu, Module, Parameter, TensorMap};

/// What is known of a kernel before any of its code is written.
#[derive(Clone, Copy)]
pub(in crate::compiler::cuda) struct Context<'a> {
    pub gpu: Gpu,
    pub block: &'a Block,
    pub storage: &'a Storage,
    pub memory: &'a MemoryPlan,
    pub kernel: &'a Kernel,
    /// Its number in the program, and what autotuning has chosen for any kernel of that.
    pub number: usize,
    pub picks: &'a [Pick],
    /// The value that a prologue leaves in shared memory.
    pub staged: Option<NodeId>,
    /// Whether it starts at the end of its work, where the kernel before it has left the cache.
    pub goes_backwards: bool,
}

/// Where in shared memory a staged value starts. Folds meet in the room before it.
pub(super) const STAGED_START: i64 = 4096;

/// A [`Variant`](crate::program::cuda::Variant) whose sizes and module have no numbers yet.
pub(in crate::compiler::cuda) struct Emitted {
    pub when: Option<Expr>,
    pub module: Module,
    pub blocks: Expr,
    pub parameters: Vec<Parameter>,
    pub tensor_maps: Vec<TensorMap<Expr>>,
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
                || matches!(&self.kernel.kind, Kind::Attention(own) | Kind::KeyParts(own) if own.inner.contains(&id))
        };
        let is_in_memory = |id| self.storage.is_stored(id) && !is_own(id);
        let mut lowering = Lowering::new(self.block, &is_in_memory, self.dialect());
        given.iter().enumerate().for_each(|(number, &node)| lowering.give(number, node));
        let (stores, results) = build(&mut lowering);
        lowering.finish(stores, results)
    }

    /// The body that does the stores among `sweeps`, which have so many `rows`, at this row and column.
    pub fn lower_stores(
        self,
        given: &[NodeId],
        sweeps: &[&Sweep],
        rows: &Expr,
        [row, column]: [&Expr; 2],
    ) -> Result<Body> {
        self.lower(given, |lowering| {
            let mut stores = Vec::new();
            for sweep in sweeps.iter().filter(|sweep| self.is_kept(sweep.node)) {
                let index = sweep.index_at(rows, row, column);
                let value = lowering.value(sweep.value, &index);
                stores.push(lowering.store(sweep.node, &sweep.target(self.block, index), value));
            }
            (stores, Vec::new())
        })
    }

    /// The body that stores those of `values` that are kept. Each has one element for each row.
    pub fn lower_row_values(self, given: &[NodeId], values: impl Iterator<Item = NodeId>, row: &Expr) -> Result<Body> {
        self.lower(given, |lowering| {
            let store = |node: NodeId| {
                let index = unflatten(row, &self.block[node].ty.shape);
                let value = lowering.value(node, &index);
                lowering.store(node, &index, value)
            };
            (values.filter(|&node| self.is_kept(node)).map(store).collect(), Vec::new())
        })
    }

    /// Whether a value reaches memory.
    pub fn is_kept(self, value: NodeId) -> bool {
        self.memory.place(value).is_some() || self.staged == Some(value)
    }

    /// The types of the values that the kernel writes to memory.
    pub fn written_dtypes(self) -> impl Iterator<Item = DType> {
        let kept = self.kernel.writes.iter().filter(move |&&value| self.is_kept(value));
        kept.map(move |&value| self.block[value].ty.dtype)
    }

    /// Whether a value is one of the graph's constants.
    pub fn is_constant(self, value: NodeId) -> bool {
        matches!(self.memory.place(value), Some(Place::Constant(_)))
    }

    /// How many neighbouring elements a thread should take, for accesses of 16 bytes to most of the large values in
    /// memory. Long code is not repeated so often.
    pub fn best_width(self) -> i64 {
        const MOST_NODES: usize = 512;
        let in_memory = self.kernel.reads.iter().chain(&self.kernel.writes).filter(|&&value| self.is_kept(value));
        let types = in_memory.map(|&value| &self.block[value].ty);
        let largest = types.clone().map(|ty| typical(&ty.count())).fold(0.0, f64::max);
        let large = types.filter(|ty| 16.0 * typical(&ty.count()) >= largest);
        let mut sizes: Vec<usize> = large.map(|ty| ty.dtype.size_in_bytes()).collect();
        sizes.sort_unstable();
        let (usual, affordable) =
            (sizes.get(sizes.len() / 4).unwrap_or(&4), MOST_NODES / self.kernel.computed.len().max(1));
        1 << (16 / usual.max(&2)).min(affordable.max(1)).ilog2()
    }

    /// Likewise in a kernel of so many elements. If they are few, and the code is long or padding keeps its accesses apart,
    /// each has a thread.
    pub fn width_for(self, count: &Expr) -> i64 {
        const FEW: i64 = 1 << 16;
        const LONG: usize = 48;
        let computed = &self.kernel.computed;
        let is_slow =
            computed.len() > LONG || computed.iter().any(|&node| matches!(self.block[node].op, Op::Pad { .. }));
        if is_slow && count.range().1 <= FEW { 1 } else { self.best_width() }
    }

    /// Whether its kernels start while those ahead of them still run.
    pub fn starts_early(self) -> bool {
        self.gpu == Gpu::Sm90a
    }
}

pub(super) struct Emitter<'a> {
    pub context: Context<'a>,
    thread: Thread,
    /// Each with its value.
    parameters: Vec<(Parameter, Value)>,
    tensor_maps: Vec<TensorMap<Expr>>,
    is_persistent: bool,
    /// Whether blocks beyond those that have work end at once.
    has_bound: bool,
    /// How many blocks belong to the kernels before this one in a bundle.
    first_block: Value,
    /// For a kernel that starts early: whether the code so far [waits](Emitter::await_inputs) for those ahead of it, and
    /// whether it must do so at its very start.
    has_waited: bool,
    waits_first: bool,
    pub successor: Successor,
}

/// When a kernel lets the next one start. Blocks that start early are placed wherever there is room just then, which may be
/// two on one multiprocessor and none on another. That costs little only if they mostly wait for memory.
#[derive(Clone, Copy)]
pub(super) enum Successor {
    /// So a chain of small kernels fetches its weights several links ahead.
    AtOnce,
    OnceItRuns,
    AtItsEnd,
}

impl Successor {
    /// Waits for the kernels ahead of this one.
    fn take_turn(self, thread: &mut Thread) {
        if let Successor::AtOnce = self {
            thread.allow_next_kernel();
        }
        thread.await_previous_kernel();
        if let Successor::OnceItRuns = self {
            thread.allow_next_kernel();
        }
    }
}

/// The value of each loop variable, and of each index that has been loaded.
pub(super) type Bindings<'a> = &'a dyn Fn(Symbol) -> Value;

/// How far from zero a number that is worked in 32 bits may be. The margin lets a counter pass its end.
pub(super) const MOST_NARROW: i64 = (1 << 30) - 1;

/// The type in which a size or an offset is worked.
pub(super) fn index_type(size: &Expr) -> Ty {
    let (least, most) = size.range();
    if least >= -MOST_NARROW && most <= MOST_NARROW { Ty::I32 } else { Ty::I64 }
}

impl<'a> Emitter<'a> {
    pub fn new(context: Context<'a>) -> Emitter<'a> {
        let (thread, parameters, tensor_maps) = (Thread::default(), Vec::new(), Vec::new());
        Emitter {
            context,
            thread,
            parameters,
            tensor_maps,
            is_persistent: false,
            has_bound: false,
            first_block: Value::of(Ty::I32, 0),
            has_waited: false,
            waits_first: false,
            successor: Successor::AtOnce,
        }
    }

    pub fn finish(mut self, Launch { blocks, threads, shared_bytes, layout }: Launch) -> Emitted {
        debug_assert!(self.has_bound || self.is_persistent || blocks.as_const().is_some(), "a graph may add blocks");
        let starts_early = self.context.starts_early();
        if starts_early && (self.waits_first || !self.has_waited) {
            self.thread.at_start(|thread| Successor::AtOnce.take_turn(thread));
        }
        let Emitter { context, thread, parameters, tensor_maps, is_persistent, .. } = self;
        let ptx = thread.into_module(context.gpu, parameters.len(), threads, math::define);
        let module =
            Module { ptx, threads: threads as u32, shared_bytes: shared_bytes as u32, is_persistent, starts_early };
        let parameters = parameters.into_iter().map(|(parameter, _)| parameter).collect();
        Emitted { when: None, module, blocks, parameters, tensor_maps, layout }
    }

    /// Marks the end of what may run beside the kernels ahead of this one. Every thread that goes on must pass it. It
    /// does nothing if anything but constants has been touched by now, since the kernel then waits at its start.
    pub fn await_inputs(&mut self) {
        if self.context.starts_early() && !self.has_waited && !self.waits_first {
            self.successor.take_turn(&mut self.thread);
        }
        self.has_waited = true;
    }

    /// Asks the cache for the address that `locate` gives, which must load nothing. The kernel need not wait first for that.
    pub fn prefetch_input(&mut self, locate: impl FnOnce(&mut Self) -> Address) {
        let waits_first = self.waits_first;
        let address = locate(self);
        self.waits_first = waits_first;
        self.prefetch(address);
    }

    /// Has `write` add the code of a `kernel` that is part of this one.
    pub fn within<T>(&mut self, kernel: &'a Kernel, write: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.context.kernel, kernel);
        let result = write(self);
        self.context.kernel = outer;
        result
    }

    /// Has `write` add a member of a bundle, whose blocks start at `first`.
    pub fn member(
        &mut self,
        kernel: &'a Kernel,
        first: &Expr,
        write: impl FnOnce(&mut Self) -> Result<Launch>,
    ) -> Result<Launch> {
        (self.first_block, self.has_waited, self.context.staged) = (self.size(first, Ty::I32), false, None);
        let launch = self.within(kernel, write);
        self.waits_first |= !self.has_waited;
        self.exit_if(Value::TRUE);
        launch
    }

    /// Gives `visit` the number of each of so many `units` of work that falls to this block, and how many it has had
    /// before. With several `sharers` in the block, it visits only those of `sharer`. This makes the kernel persistent.
    pub fn for_each_unit(&mut self, units: &Expr, sharers: (Value, i64), visit: impl FnOnce(&mut Self, Value, Value)) {
        let blocks = self.block_count();
        self.for_each_unit_among(blocks, units, sharers, visit);
    }

    /// Likewise, but only the first so many `blocks` take any.
    pub fn for_each_unit_among(
        &mut self,
        blocks: Value,
        units: &Expr,
        (sharer, sharers): (Value, i64),
        visit: impl FnOnce(&mut Self, Value, Value),
    ) {
        self.is_persistent = true;
        let (block, count) = (self.block_number(), self.size(units, Ty::I32));
        let takes_part = self.compare(CompareOp::Lt, block, blocks);
        let end = self.select(takes_part, count, Value::of(Ty::I32, 0));
        let (first, step, count) =
            (self.mul_add(sharer, blocks, block), self.mul(blocks, sharers), self.variable(sharer));
        self.for_each(first, end, step, |e, unit| {
            let (before, unit) = (e.get(count), e.in_own_direction(unit, units));
            visit(e, unit, before);
            let after = e.add(before, sharers);
            e.set(count, after);
        });
    }

    /// The address of a tensor map, which becomes a parameter.
    pub fn map(&mut self, map: TensorMap<Expr>) -> Value {
        let number = intern(&mut self.tensor_maps, map);
        self.tensor_map(number)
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
        let Context { block, memory, kernel, staged, .. } = self.context;
        let dtype = block[value].ty.dtype;
        if staged == Some(value) {
            let start = Space::Shared.at(self.shared_memory()).plus(STAGED_START);
            return self.after_elements(start, dtype, offset);
        }
        let start = self.parameter(Parameter::Address(memory.place(value).expect("the value is in memory")));
        let is_constant = self.context.is_constant(value);
        self.waits_first |= !self.has_waited && !is_constant;
        let space = match kernel.writes.contains(&value) {
            true => Space::Global,
            false if self.context.starts_early() && !is_constant => Space::InOrder,
            false => Space::ReadOnly,
        };
        self.after_elements(space.at(start), dtype, offset)
    }

    /// The address that is `count` elements after `start`.
    pub fn after_elements(&mut self, start: Address, dtype: DType, count: Value) -> Address {
        let (bytes, (count, further)) = (dtype.size_in_bytes() as i64, self.split_constant(count));
        let distance = if start.space == Space::Shared {
            let count = self.convert(count, Ty::I32);
            self.mul(count, bytes)
        } else {
            self.mul_wide(count, bytes)
        };
        Address { base: self.add(distance, start.base), ..start }.plus(further * bytes)
    }

    /// A size of the call, in the type `ty`.
    pub fn size(&mut self, size: &Expr, ty: Ty) -> Value {
        self.evaluate(size, ty, &|symbol| unreachable!("a size does not mention {symbol:?}"))
    }

    /// The number of this thread among all, where each block has so many `threads`. Those from `count` on end here.
    pub fn position_below(&mut self, count: &Expr, threads: i64) -> Value {
        let ty = index_type(count);
        let (block, thread) = (self.block_below(&covering(count, threads)), self.thread_number());
        let (block, thread) = (self.convert(block, ty), self.convert(thread, ty));
        let position = self.mul_add(block, threads, thread);
        let count = self.size(count, ty);
        let is_past = self.compare(CompareOp::Ge, position, count);
        self.exit_if(is_past);
        position
    }

    /// The number of this block. Those from `blocks` on end here.
    pub fn block_below(&mut self, blocks: &Expr) -> Value {
        let (block, first) = (self.block_number(), self.first_block);
        let block = self.sub(block, first);
        if blocks.as_const().is_none() {
            let blocks = self.size(blocks, Ty::I32);
            let is_past = self.compare(CompareOp::Ge, block, blocks);
            self.exit_if(is_past);
            self.has_bound = true;
        }
        self.in_own_direction(block, blocks)
    }

    fn in_own_direction(&mut self, number: Value, count: &Expr) -> Value {
        // So few run at once, in whatever order.
        const FEW: i64 = 512;
        if !self.context.goes_backwards || count.range().1 < FEW {
            return number;
        }
        let last = self.size(&(count - 1), Ty::I32);
        self.sub(last, number)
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
            if let [Atom::Var { symbol: symbol @ Symbol::Loop(_), .. }] = term.factors[..]
                && let (counter @ Value::Register(..), constant) = self.split_constant(bindings(symbol))
            {
                let product = if ty == Ty::I64 {
                    self.mul_wide(counter, term.coefficient)
                } else {
                    let counter = self.convert(counter, ty);
                    self.mul(counter, term.coefficient)
                };
                (sum, known) = (self.add(sum, product), known.wrapping_add(constant.wrapping_mul(term.coefficient)));
                continue;
            }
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
