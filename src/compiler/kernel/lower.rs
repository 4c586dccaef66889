//! Turns sweeps into a nest, by substituting each inlined node's op at the index where it is wanted.

use rustc_hash::FxHashMap;

use super::builder::Builder;
use super::loops::{self, Loops};
use super::{Access, Dialect, Effect, Inst, Nest, SCAN_BLOCK, Ty, Value};
use crate::base::{Expr, Result, Symbol, error};
use crate::compiler::fuse::index::{Index, along_axis, along_depth, flatten, through_view};
use crate::compiler::fuse::{Action, Storage, Sweep};
use crate::compiler::windows::adds_weighted_windows;
use crate::graph::{BinaryOp, Block, CompareOp, Node, NodeId, Op};

/// Returns the nest, and the node that each of its operands is. Only values that `is_kept` reach memory.
pub(in crate::compiler) fn lower(
    block: &Block,
    storage: &Storage,
    rows: &Expr,
    sweeps: &[Sweep],
    is_kept: impl Fn(NodeId) -> bool,
    dialect: Dialect,
) -> Result<(Nest, Vec<NodeId>)> {
    let loops = Loops::over(sweeps, rows);
    let is_stored = |id| storage.is_stored(id);
    let mut lowering = Lowering::new(block, &is_stored, dialect);
    let mut effects = Vec::new();
    for sweep in sweeps {
        let (index, dtype) = (loops.index(sweep, rows), block[sweep.value].ty.dtype);
        let value = match sweep.action {
            Action::Store => lowering.compute(sweep.value, &index),
            _ => lowering.value(sweep.value, &index),
        };
        let mut target = index;
        let effect = match &sweep.action {
            Action::Store | Action::Place { .. } => {
                target = sweep.target(block, target);
                if sweep.action == Action::Store {
                    lowering.fresh.insert(sweep.node, value);
                }
                if !is_kept(sweep.node) {
                    continue;
                }
                Effect::Store(lowering.access(sweep.node, &target), lowering.builder.storable(value, dtype))
            }
            Action::Scatter { axis, positions, combine } => {
                let position = lowering.value(*positions, &target);
                target[*axis] = lowering.position(position, &block[sweep.node].ty.shape[*axis]);
                let value = combine.map_or(value, |op| lowering.onto_own(op, sweep.node, &target, value));
                Effect::Store(lowering.access(sweep.node, &target), lowering.builder.storable(value, dtype))
            }
            Action::Scan { op, .. } if sweep.carries() => {
                let is_long = loops.lanes.range().1 > SCAN_BLOCK;
                let (running, carry) = lowering.builder.carry(*op, dtype, value, is_long);
                effects.push(carry);
                lowering.fresh.insert(sweep.node, running);
                if !is_kept(sweep.node) {
                    continue;
                }
                Effect::Store(lowering.access(sweep.node, &target), lowering.builder.storable(running, dtype))
            }
            Action::Scan { op, axis } => {
                let mut before = target.clone();
                before[*axis] = (&target[*axis] - 1).greater(&Expr::ZERO);
                let running = lowering.onto_own(*op, sweep.node, &before, value);
                let position = lowering.builder.push(Ty::I64, Inst::Index(target[*axis].clone()));
                let value = lowering.builder.when((position, CompareOp::Eq, 0), value, running);
                Effect::Store(lowering.access(sweep.node, &target), lowering.builder.storable(value, dtype))
            }
            Action::Fold { op, .. } => {
                let number = effects.iter().filter(|effect| matches!(effect, Effect::Fold { .. })).count();
                let partial = lowering.builder.push(Ty::of(dtype), Inst::Partial(number));
                let next = lowering.folded(&block[sweep.node], &target, partial);
                Effect::Fold {
                    number,
                    op: *op,
                    next,
                    result: Access { offset: loops.fold_offset(rows), ..lowering.access(sweep.node, &target) },
                }
            }
            Action::CheckIndex { size } => {
                let builder = &mut lowering.builder;
                let size = builder.push(Ty::I64, Inst::Index(size.clone()));
                let (from_zero, below) =
                    (builder.compare(CompareOp::Ge, value, 0), builder.compare(CompareOp::Lt, value, size));
                Effect::Require { holds: builder.and(from_zero, below), culprit: value }
            }
            Action::CheckDivisor => {
                let builder = &mut lowering.builder;
                Effect::Require {
                    holds: builder.compare(CompareOp::Ne, value, 0),
                    culprit: builder.constant(Ty::I64, 0),
                }
            }
        };
        effects.push(effect);
    }
    let Loops { middle, lanes, form, .. } = loops;
    let mut nest = Nest { middle, lanes, form, insts: lowering.builder.insts, effects };
    loops::refine(&mut nest, rows);
    if !loops::are_sound(&mut nest) {
        return Err(error!(Limit, "the index arithmetic of these views overflows").at(&block[sweeps[0].node].origin));
    }
    Ok((nest, lowering.operands))
}

/// Builds the straight-line code for one lane.
pub(in crate::compiler) struct Lowering<'a> {
    pub(super) block: &'a Block,
    /// Whether a node is loaded, and not computed.
    is_in_memory: &'a dyn Fn(NodeId) -> bool,
    pub(super) builder: Builder,
    pub(super) operands: Vec<NodeId>,
    values: FxHashMap<(NodeId, Index), Value>,
    /// What earlier sweeps of this nest computed. Later ones read it only at the same place.
    pub(super) fresh: FxHashMap<NodeId, Value>,
}

impl<'a> Lowering<'a> {
    pub fn new(block: &'a Block, is_in_memory: &'a dyn Fn(NodeId) -> bool, dialect: Dialect) -> Lowering<'a> {
        let (values, fresh) = (FxHashMap::default(), FxHashMap::default());
        Lowering { block, is_in_memory, builder: Builder::new(dialect), operands: Vec::new(), values, fresh }
    }

    pub(super) fn access(&mut self, id: NodeId, index: &[Expr]) -> Access {
        let operand = crate::base::intern(&mut self.operands, id);
        let ty = &self.block[id].ty;
        Access { operand, dtype: ty.dtype, offset: flatten(index, &ty.shape) }
    }

    /// Fusion limits how much is inlined, and so how deep this goes.
    pub fn value(&mut self, id: NodeId, index: &Index) -> Value {
        if let Some(&value) = self.fresh.get(&id).or_else(|| self.values.get(&(id, index.clone()))) {
            return value;
        }
        let value = if (self.is_in_memory)(id) {
            let access = self.access(id, index);
            self.builder.load(access)
        } else {
            self.compute(id, index)
        };
        self.values.insert((id, index.clone()), value);
        value
    }

    fn compute(&mut self, id: NodeId, index: &Index) -> Value {
        let block = self.block;
        let node = &block[id];
        match node.op {
            Op::Gather { axis } => {
                let (position, mut found) = (self.value(node.inputs[1], index), index.clone());
                found[axis] = self.position(position, &block[node.inputs[0]].ty.shape[axis]);
                return self.value(node.inputs[0], &found);
            }
            Op::Pad { axis, ref before, fill, .. } => {
                let found = through_view(block, node, index);
                let (value, builder) = (self.value(node.inputs[0], &found), &mut self.builder);
                let outside = builder.push(Ty::I64, Inst::Index(&index[axis] - before - &found[axis]));
                let fill = builder.literal(node.ty.dtype, fill);
                return builder.when((outside, CompareOp::Eq, 0), value, fill);
            }
            Op::Reduce { op, axis } => {
                let identity = self.builder.literal(node.ty.dtype, op.identity(node.ty.dtype));
                return along_axis(block, node, axis, index)
                    .fold(identity, |partial, index| self.folded(node, &index, partial));
            }
            Op::Contract(_) => {
                let zero = self.builder.constant(Ty::of(node.ty.dtype), 0);
                return along_depth(block, node, index).fold(zero, |sum, [left, right]| {
                    let (a, b) = (self.value(node.inputs[0], &left), self.value(node.inputs[1], &right));
                    if node.ty.dtype.is_float() {
                        return self.builder.mul_add(a, b, sum);
                    }
                    let product = self.builder.mul(a, b);
                    self.builder.add(product, sum)
                });
            }
            Op::Widen(blocked) => return self.widened(node.inputs[0], blocked, index),
            _ if node.op.is_view() => return self.value(node.inputs[0], &through_view(block, node, index)),
            _ => {}
        }
        let operands: Vec<Value> = node.inputs.iter().map(|&input| self.value(input, index)).collect();
        let dtype = node.inputs.first().map_or(node.ty.dtype, |&input| block[input].ty.dtype);
        let builder = &mut self.builder;
        match (&node.op, &operands[..]) {
            (Op::Literal(_, number), []) => builder.literal(dtype, *number),
            (Op::Size(size), []) => builder.push(Ty::I64, Inst::Index(size.clone())),
            (Op::Iota(_), []) => builder.push(Ty::I64, Inst::Index(index[0].clone())),
            (Op::Unary(op), &[x]) => builder.apply_unary(*op, dtype, x),
            (Op::Binary(op), &[a, b]) => builder.apply_binary(*op, dtype, a, b),
            (Op::Compare(op), &[a, b]) => builder.apply_compare(*op, dtype, a, b),
            (Op::Select, &[holds, a, b]) => builder.select(holds, a, b),
            (Op::Cast(to), &[x]) => builder.cast(x, dtype, *to),
            (op, _) => unreachable!("{op:?} is always stored"),
        }
    }

    /// What a `fold` makes of its `partial` result, and of its operand at `index`.
    fn folded(&mut self, fold: &Node, index: &Index, partial: Value) -> Value {
        let (Op::Reduce { op, .. }, operand) = (&fold.op, fold.inputs[0]) else { unreachable!("it is a fold") };
        if !self.builder.dialect.is_native() && adds_weighted_windows(self.block, fold) && !(self.is_in_memory)(operand)
        {
            let [a, b] = [0, 1].map(|at| self.value(self.block[operand].inputs[at], index));
            return self.builder.mul_add(a, b, partial);
        }
        let value = self.value(operand, index);
        self.builder.apply_binary(op.combiner(), fold.ty.dtype, value, partial)
    }

    /// An index on an axis of `size`, which a check has let pass. One that only counts is a formula, so that its lanes
    /// may be seen to be neighbours. A GPU runs on past a failed check, and so needs a value that it can clamp.
    fn position(&self, position: Value, size: &Expr) -> Expr {
        match &self.builder.insts[position.index()].1 {
            Inst::Index(counted) if !self.builder.dialect.is_native() && counted.is_below(size) => counted.clone(),
            _ => Expr::index(Symbol::Loaded(position.0), size),
        }
    }

    /// `op` of what the node being written holds at `index`, and of `value`.
    pub fn onto_own(&mut self, op: BinaryOp, id: NodeId, index: &[Expr], value: Value) -> Value {
        let access = self.access(id, index);
        let (dtype, held) = (access.dtype, self.builder.load(access));
        self.builder.apply_binary(op, dtype, held, value)
    }
}
