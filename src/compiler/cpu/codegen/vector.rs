//! A strip's body in operations on whole registers, which every width then renders one for one.
//!
//! A vector has as many lanes as a register has of 32 bits. So a 64-bit value takes two registers, its low half of the
//! lanes and its high half. A bool is a mask of either size, and changes size only where it must.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::strip::Strip;
use crate::compiler::kernel::{Access, Binary, Effect, Inst, Shift, Ty, Unary, Value};
use crate::graph::CompareOp;
use crate::program::cpu::Target;

/// A family of vector instructions.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Vectors {
    /// Cranelift's 128 bits.
    #[default]
    Narrow,
    Avx2,
    Avx512,
}

impl Vectors {
    pub fn of(target: Target) -> Vectors {
        match target {
            Target::X86_64V2 | Target::Aarch64 => Vectors::Narrow,
            Target::X86_64V3 => Vectors::Avx2,
            Target::X86_64V4 => Vectors::Avx512,
        }
    }

    pub fn lanes(self) -> usize {
        match self {
            Vectors::Narrow => 4,
            Vectors::Avx2 => 8,
            Vectors::Avx512 => 16,
        }
    }

    pub fn bytes(self) -> usize {
        self.lanes() * size_of::<f32>()
    }

    /// Whether there is an instruction for `Inst::Scale`.
    pub fn scales(self) -> bool {
        self == Vectors::Avx512
    }
}

/// A position in [`VectorBody::ops`].
pub(super) type OpId = usize;

/// Which of a 64-bit value's two registers. A 32-bit value has only number 0.
pub(super) type Half = usize;

/// Each gives one register, but for the last three, which are effects. A `Ty` is that of the operands.
pub(super) enum Op {
    /// A uniform value, in every lane.
    Splat(Value),
    /// The number of each lane.
    Lane(Ty, Half),
    Load(Access, Half),
    Partial(usize, Half),
    Unary(Unary, Ty, OpId),
    Binary(Binary, Ty, OpId, OpId),
    Compare(CompareOp, Ty, OpId, OpId),
    Select(Ty, OpId, OpId, OpId),
    /// Compares the first two operands, and selects between the others.
    Choose(CompareOp, Ty, [OpId; 4]),
    /// What is left of a comparison that has joined its selections.
    Nothing,
    MulAdd(Ty, OpId, OpId, OpId),
    Shift(Shift, Ty, OpId, u8),
    Scale(Ty, OpId, OpId),
    /// Between a float and the integer of its size.
    Convert(Ty, OpId),
    /// One half of the lanes, from the first type to the second.
    Widen(Ty, Ty, OpId, Half),
    /// Both halves, from the first type to the second.
    Narrow(Ty, Ty, OpId, OpId),
    Store(Access, Half, OpId),
    Fold(usize, Half, OpId),
    Doubt(OpId),
}

impl Op {
    pub fn operands(&self) -> SmallVec<[OpId; 4]> {
        match *self {
            Op::Splat(_) | Op::Lane(..) | Op::Load(..) | Op::Partial(..) | Op::Nothing => smallvec![],
            Op::Choose(_, _, operands) => operands.into(),
            Op::Unary(_, _, a) | Op::Shift(_, _, a, _) | Op::Convert(_, a) | Op::Widen(_, _, a, _) => smallvec![a],
            Op::Store(_, _, a) | Op::Fold(_, _, a) | Op::Doubt(a) => smallvec![a],
            Op::Binary(_, _, a, b) | Op::Compare(_, _, a, b) | Op::Scale(_, a, b) | Op::Narrow(_, _, a, b) => {
                smallvec![a, b]
            }
            Op::Select(_, a, b, c) | Op::MulAdd(_, a, b, c) => smallvec![a, b, c],
        }
    }

    pub fn is_effect(&self) -> bool {
        matches!(self, Op::Store(..) | Op::Fold(..) | Op::Doubt(_))
    }
}

pub(super) struct VectorBody {
    /// Effects come last.
    pub ops: Vec<Op>,
    /// Whether any value that varies has 64 bits.
    pub has_halves: bool,
}

impl VectorBody {
    /// All that varies in the strip must have vector code.
    pub fn of(strip: &Strip, vectors: Vectors) -> VectorBody {
        let mut splitter = Splitter { strip, vectors, ops: Vec::new(), registers: FxHashMap::default() };
        for &value in &strip.varying {
            let is_wide = splitter.is_wide(value);
            let registers = halves(is_wide).map(|half| splitter.compute(value, is_wide, half)).collect();
            splitter.registers.insert((value, is_wide), registers);
        }
        let mut effects = Vec::new();
        for effect in &strip.nest.effects {
            let (Effect::Store(_, value) | Effect::Fold { next: value, .. } | Effect::Doubt(value)) = *effect else {
                unreachable!("{effect:?} is scalar")
            };
            let is_wide = strip.nest.ty(value).is_64_bit();
            for half in halves(is_wide) {
                let register = splitter.register(value, is_wide, half);
                effects.push(match effect {
                    Effect::Store(access, _) => Op::Store(access.clone(), half, register),
                    Effect::Fold { number, .. } => Op::Fold(*number, half, register),
                    _ => Op::Doubt(register),
                });
            }
        }
        let stores_halves = effects.iter().any(|effect| matches!(effect, Op::Store(_, 1, _)));
        let has_halves = stores_halves || splitter.registers.keys().any(|&(_, is_wide)| is_wide);
        let mut ops = splitter.ops;
        ops.extend(effects);
        if vectors == Vectors::Avx512 {
            join_comparisons(&mut ops);
        }
        VectorBody { ops, has_halves }
    }
}

/// AVX-512 compares into a register of another kind, by which it can select. Making a vector of that takes a further
/// instruction, which repays itself only if more than two selections share it.
fn join_comparisons(ops: &mut [Op]) {
    let mut users: Vec<SmallVec<[OpId; 2]>> = vec![smallvec![]; ops.len()];
    for (id, op) in ops.iter().enumerate() {
        op.operands().into_iter().for_each(|operand| users[operand].push(id));
    }
    for (id, users) in users.into_iter().enumerate() {
        let Op::Compare(op, ty, a, b) = ops[id] else { continue };
        let choices = |user: OpId| match ops[user] {
            Op::Select(_, holds, then, otherwise) if holds == id && then != id && otherwise != id => {
                Some([then, otherwise])
            }
            _ => None,
        };
        if let Some(choices) =
            users.iter().map(|&user| choices(user)).collect::<Option<Vec<_>>>().filter(|_| users.len() <= 2)
        {
            users
                .into_iter()
                .zip(choices)
                .for_each(|(user, [then, otherwise])| ops[user] = Op::Choose(op, ty, [a, b, then, otherwise]));
            ops[id] = Op::Nothing;
        }
    }
}

fn halves(is_wide: bool) -> std::ops::Range<Half> {
    0..1 + usize::from(is_wide)
}

struct Splitter<'a> {
    strip: &'a Strip,
    vectors: Vectors,
    ops: Vec<Op>,
    /// The registers of a value, by whether they have lanes of 64 bits. A uniform value has one for all.
    registers: FxHashMap<(Value, bool), SmallVec<[OpId; 2]>>,
}

impl Splitter<'_> {
    /// Whether the value is computed in lanes of 64 bits. A bool is, if its operands are there already.
    fn is_wide(&self, value: Value) -> bool {
        let nest = &self.strip.nest;
        let is_at_hand = |own: &Value| !self.strip.varies(*own) || self.registers.contains_key(&(*own, true));
        match nest.inst(value) {
            _ if nest.ty(value) != Ty::Bool => nest.ty(value).is_64_bit(),
            Inst::Compare(_, operand, _) => nest.ty(*operand).is_64_bit(),
            Inst::Load(_) => false,
            inst => inst.operands(false).iter().all(is_at_hand),
        }
    }

    fn push(&mut self, op: Op) -> OpId {
        self.ops.push(op);
        self.ops.len() - 1
    }

    fn register(&mut self, value: Value, is_wide: bool, half: Half) -> OpId {
        let (is_wide, half) = if self.strip.varies(value) { (is_wide, half) } else { (false, 0) };
        if !self.registers.contains_key(&(value, is_wide)) {
            let registers = match self.registers.get(&(value, !is_wide)).cloned().as_deref() {
                None => smallvec![self.push(Op::Splat(value))],
                Some(&[mask]) => halves(true).map(|half| self.push(Op::Widen(Ty::I32, Ty::I64, mask, half))).collect(),
                Some(masks) => smallvec![self.push(Op::Narrow(Ty::I64, Ty::I32, masks[0], masks[1]))],
            };
            self.registers.insert((value, is_wide), registers);
        }
        self.registers[&(value, is_wide)][half]
    }

    fn compute(&mut self, value: Value, is_wide: bool, half: Half) -> OpId {
        let nest = &self.strip.nest;
        let (inst, ty) = (nest.inst(value), nest.ty(value));
        let ty = if ty != Ty::Bool {
            ty
        } else if is_wide {
            Ty::I64
        } else {
            Ty::I32
        };
        let op = match *inst {
            Inst::Index(_) => Op::Lane(ty, half),
            Inst::Load(ref access) => Op::Load(access.clone(), half),
            Inst::Partial(number) => Op::Partial(number, half),
            Inst::Convert(x) if nest.ty(x).is_64_bit() != is_wide => match is_wide {
                true => Op::Widen(nest.ty(x), ty, self.register(x, false, 0), half),
                false => Op::Narrow(nest.ty(x), ty, self.register(x, true, 0), self.register(x, true, 1)),
            },
            _ => {
                let operands = inst.operands(self.vectors.scales());
                let operands: Vec<OpId> = operands.into_iter().map(|x| self.register(x, is_wide, half)).collect();
                match (inst, &operands[..]) {
                    (Inst::Unary(op, _), &[a]) => Op::Unary(*op, ty, a),
                    (Inst::Binary(op, ..), &[a, b]) => Op::Binary(*op, ty, a, b),
                    (Inst::Compare(op, x, _), &[a, b]) => Op::Compare(*op, nest.ty(*x), a, b),
                    (Inst::Select(..), &[holds, a, b]) => Op::Select(ty, holds, a, b),
                    (Inst::MulAdd(..), &[a, b, c]) => Op::MulAdd(ty, a, b, c),
                    (Inst::Shift(shift, _, by), &[a]) => Op::Shift(*shift, ty, a, *by),
                    (Inst::Convert(x), &[a]) => Op::Convert(nest.ty(*x), a),
                    (Inst::Scale { .. }, &[a, exponent]) => Op::Scale(ty, a, exponent),
                    (Inst::Bitcast(_) | Inst::Scale { .. }, &[same]) => return same,
                    _ => unreachable!("{inst:?} is scalar"),
                }
            }
        };
        self.push(op)
    }
}
