//! A strip is a nest's innermost loop over a run of lanes. This finds what changes from lane to lane, and
//! whether vectors can compute it.

use crate::base::{DType, Expr};
use crate::compiler::cpu::vectors::is_scalar;
use crate::compiler::kernel::{Access, Binary, Effect, Form, Inst, LANE, Nest, Ty, Value, loaded_in};
use crate::graph::ReduceOp;

/// A fold along the lanes keeps this many partial results: lane `i` goes to number `i % PARTIALS`, and they
/// are then combined in halves. Every width does so, and so gives the same bits.
pub(super) const PARTIALS: usize = 32;

pub(super) struct Strip<'a> {
    pub nest: &'a Nest,
    /// Live values that are the same in every lane, in order.
    pub uniform: Vec<Value>,
    /// Live values that are not, in order.
    pub varying: Vec<Value>,
    /// The uniform values that varying ones, or effects, use.
    pub inputs: Vec<Value>,
    varies: Vec<bool>,
}

/// Memory that a vector loop walks in step with the lanes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stream<'a> {
    Operand(&'a Access),
    Partials(usize),
}

impl<'a> Strip<'a> {
    /// `scales` is whether the target has an instruction for `Inst::Scale`.
    pub fn of(nest: &'a Nest, scales: bool) -> Strip<'a> {
        // What the nest itself writes changes from lane to lane, even at one address.
        let written = |operand: usize| {
            nest.effects.iter().any(|effect| matches!(effect, Effect::Store(own, _) if own.operand == operand))
        };
        let reads_back =
            |inst: &Inst| nest.form == Form::Ordered && matches!(inst, Inst::Load(access) if written(access.operand));
        let mut varies: Vec<bool> = Vec::with_capacity(nest.insts.len());
        for (_, inst) in &nest.insts {
            let by_lane =
                matches!(inst, Inst::Index(offset) | Inst::Load(Access { offset, .. }) if offset.mentions(LANE));
            let inherited = inst.operands(scales).iter().any(|operand| varies[operand.index()]);
            varies.push(by_lane || inherited || matches!(inst, Inst::Partial(_)) || reads_back(inst));
        }
        let (mut live, mut is_input) = (vec![false; varies.len()], vec![false; varies.len()]);
        for value in nest.effects.iter().flat_map(Effect::operands) {
            (live[value.index()], is_input[value.index()]) = (true, true);
        }
        for (user, (_, inst)) in nest.insts.iter().enumerate().rev() {
            if !live[user] {
                continue;
            }
            for value in inst.operands(scales) {
                live[value.index()] = true;
                is_input[value.index()] |= varies[user];
            }
        }
        let (varying, uniform): (Vec<Value>, Vec<Value>) =
            (0..live.len()).filter(|&value| live[value]).map(Value::new).partition(|value| varies[value.index()]);
        // An input that no vector can hold is an index, which ends up in a stream's address.
        let inputs =
            uniform.iter().copied().filter(|&value| is_input[value.index()] && !is_scalar(nest.ty(value))).collect();
        Strip { nest, uniform, varying, inputs, varies }
    }

    pub fn varies(&self, value: Value) -> bool {
        self.varies[value.index()]
    }

    /// The offset of lane 0 and the step to the next, if both are the same for all lanes.
    pub fn stride(&self, access: &Access) -> Option<(Expr, Expr)> {
        let is_gathered = loaded_in(&access.offset).iter().any(|&value| self.varies(value));
        if is_gathered { None } else { access.offset.affine_in(LANE) }
    }

    /// What the lanes read and write, each once.
    pub fn streams(&self) -> Vec<Stream<'a>> {
        let loads = self.varying.iter().filter_map(|&value| match self.nest.inst(value) {
            Inst::Load(access) => Some(Stream::Operand(access)),
            _ => None,
        });
        let stores = self.nest.effects.iter().filter_map(|effect| match effect {
            Effect::Store(access, _) => Some(Stream::Operand(access)),
            Effect::Fold { number, .. } => Some(Stream::Partials(*number)),
            Effect::Require { .. } => None,
        });
        loads.chain(stores).collect()
    }

    /// Whether every value has vector code, and each lane is next in memory to the one before. That keeps an ordered
    /// nest right too: where its lanes could meet, their position along its axis varies, and a position has 64 bits.
    pub fn is_vectorizable(&self) -> bool {
        let nest = self.nest;
        let has_vectors = |value: &Value| !is_scalar(nest.ty(*value));
        let has_instruction = |value: &Value| match nest.inst(*value) {
            Inst::Binary(Binary::Div, ..) => nest.ty(*value) == Ty::F32,
            Inst::Binary(Binary::Shift(_), ..) => false,
            Inst::Load(_) => true,
            inst => inst.operands(false).iter().all(has_vectors),
        };
        let fits = |effect: &Effect| match effect {
            Effect::Store(_, value) | Effect::Fold { next: value, .. } => has_vectors(value),
            Effect::Require { .. } => false,
        };
        let contiguous = |stream: &Stream<'_>| match stream {
            Stream::Operand(access) => self.stride(access).is_some_and(|(_, step)| step == Expr::ONE),
            Stream::Partials(_) => true,
        };
        let long_enough = nest.form == Form::Flat || nest.lanes.range().1 >= 4;
        long_enough
            && self.varying.iter().all(|value| has_vectors(value) && has_instruction(value))
            && nest.effects.iter().all(fits)
            && self.streams().iter().all(contiguous)
    }
}

/// The bits with which a fold's partial results start.
pub(super) fn identity_bits(op: ReduceOp, ty: Ty) -> u64 {
    match ty {
        Ty::Bool | Ty::I32 => (op.identity(DType::I32).to::<i32>() as u32).into(),
        Ty::I64 => op.identity(DType::I64).to::<i64>() as u64,
        Ty::F32 => op.identity(DType::F32).to::<f32>().to_bits().into(),
        Ty::F64 => op.identity(DType::F64).to::<f64>().to_bits(),
    }
}
