//! A strip is a nest's innermost loop over a run of lanes. This finds what changes from lane to lane.

use crate::base::{DType, Expr};
use crate::compiler::kernel::{Access, Effect, Form, Inst, LANE, Nest, Ty, Value, loaded_in};
use crate::graph::ReduceOp;

pub(super) struct Strip {
    pub nest: Nest,
    /// Live values that are the same in every lane, in order.
    pub uniform: Vec<Value>,
    /// Live values that are not, in order.
    pub varying: Vec<Value>,
    varies: Vec<bool>,
}

impl Strip {
    /// `scales` is whether the target has an instruction for `Inst::Scale`.
    pub fn of(nest: Nest, scales: bool) -> Strip {
        // What the nest itself writes changes from lane to lane, even at one address.
        let reads_back = |inst: &Inst| {
            nest.form == Form::Ordered && matches!(inst, Inst::Load(access) if writes(&nest, access.operand))
        };
        let mut varies: Vec<bool> = Vec::with_capacity(nest.insts.len());
        for (_, inst) in &nest.insts {
            let by_lane =
                matches!(inst, Inst::Index(offset) | Inst::Load(Access { offset, .. }) if offset.mentions(LANE));
            let inherited = inst.operands(scales).iter().any(|operand| varies[operand.index()]);
            varies.push(by_lane || inherited || matches!(inst, Inst::Partial(_)) || reads_back(inst));
        }
        let mut live = vec![false; varies.len()];
        for value in nest.effects.iter().flat_map(Effect::operands) {
            live[value.index()] = true;
        }
        for (user, (_, inst)) in nest.insts.iter().enumerate().rev() {
            if live[user] {
                inst.operands(scales).iter().for_each(|value| live[value.index()] = true);
            }
        }
        let (varying, uniform) =
            (0..live.len()).filter(|&value| live[value]).map(Value::new).partition(|value| varies[value.index()]);
        Strip { nest, uniform, varying, varies }
    }

    pub fn varies(&self, value: Value) -> bool {
        self.varies[value.index()]
    }

    /// The offset of lane 0 and the step to the next, if both are the same for all lanes.
    pub fn stride(&self, access: &Access) -> Option<(Expr, Expr)> {
        let is_gathered = loaded_in(&access.offset).iter().any(|&value| self.varies(value));
        if is_gathered { None } else { access.offset.affine_in(LANE) }
    }

    /// Whether each lane's element is next in memory to the one before.
    pub fn is_contiguous(&self, access: &Access) -> bool {
        self.stride(access).is_some_and(|(_, step)| step == Expr::ONE)
    }

    /// What the lanes read and write.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        let loads = self.varying.iter().filter_map(|&value| match self.nest.inst(value) {
            Inst::Load(access) => Some(access),
            _ => None,
        });
        loads.chain(self.nest.effects.iter().filter_map(|effect| match effect {
            Effect::Store(access, _) => Some(access),
            _ => None,
        }))
    }

    /// Its accesses to the operands that it writes.
    pub fn written(&self) -> impl Iterator<Item = &Access> {
        self.accesses().filter(|access| writes(&self.nest, access.operand))
    }

    /// Whether its lanes may be done side by side: no two of them meet in what it writes.
    pub fn has_independent_lanes(&self) -> bool {
        self.written().all(|access| self.is_contiguous(access))
    }
}

fn writes(nest: &Nest, operand: usize) -> bool {
    nest.effects.iter().any(|effect| matches!(effect, Effect::Store(own, _) if own.operand == operand))
}

/// One of a nest's folds.
#[derive(Clone, Copy)]
pub(super) struct Fold<'a> {
    pub number: usize,
    pub op: ReduceOp,
    pub ty: Ty,
    pub result: &'a Access,
}

impl Fold<'_> {
    pub fn all_of(nest: &Nest) -> Vec<Fold<'_>> {
        let folds = nest.effects.iter().filter_map(|effect| match effect {
            Effect::Fold { number, op, next, result } => {
                Some(Fold { number: *number, op: *op, ty: nest.ty(*next), result })
            }
            _ => None,
        });
        folds.collect()
    }

    /// Sums of f32 blocks are added in f64, so that their error does not grow with their length.
    pub fn total_type(&self) -> Ty {
        if self.op == ReduceOp::Sum && self.ty == Ty::F32 { Ty::F64 } else { self.ty }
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
