//! A nest's straight-line code in Cranelift IR, for one lane.

use std::mem::offset_of;

use cranelift_codegen::ir::types::I32;
use cranelift_codegen::ir::{self, InstBuilder, MemFlagsData};

use super::emitter::{Emitter, Flow, clif_type, signature, tensor_memory};
use super::scans::LATEST;
use super::strip::Strip;
use crate::base::DType;
use crate::compiler::kernel::{Effect, Form, Inst, Nest, Ty, Value};
use crate::program::MathFn;
use crate::program::cpu::{Frame, Import, PARTIAL_BYTES};

impl Emitter<'_> {
    /// Computes what all the lanes share.
    pub fn begin_strip(&mut self, strip: &Strip) {
        self.walks.clear();
        self.values = vec![None; strip.nest.insts.len()];
        let unused = self.int(0);
        for &value in &strip.uniform {
            self.values[value.index()] = Some(self.inst(&strip.nest, value, unused, unused));
        }
        for access in strip.accesses() {
            if let Some((first, step)) = strip.stride(access) {
                let walk = (self.locate(access, &first), self.index(&(step * access.dtype.size_in_bytes() as i64)));
                self.walks.insert(access.clone(), walk);
            }
        }
    }

    /// Emits the body at `lane`. `first` is the lane of each first partial result.
    pub fn one_lane(&mut self, strip: &Strip, lane: ir::Value, first: ir::Value) {
        let (nest, position) = (&strip.nest, self.length([first, lane]));
        for &value in &strip.varying {
            self.values[value.index()] = Some(self.inst(nest, value, lane, position));
        }
        for effect in &nest.effects {
            match *effect {
                Effect::Store(ref access, value) => {
                    let address = self.address(access, lane);
                    self.store(access.dtype, self.value(value), address);
                }
                Effect::Fold { number, next, .. } => {
                    let (address, next) = (self.partial(number, nest.ty(next), position), self.value(next));
                    self.builder.ins().store(tensor_memory(), next, address, 0);
                }
                Effect::Require { holds, culprit } => self.require(self.value(holds), self.value(culprit)),
                Effect::Carry { next, total, .. } => {
                    self.builder.def_var(self.carried[0], self.value(next));
                    self.builder.def_var(self.carried[LATEST], self.value(total.unwrap_or(next)));
                }
                Effect::Doubt(value) => self.add_doubt(self.value(value)),
            }
        }
    }

    pub fn add_doubt(&mut self, more: ir::Value) {
        let so_far = self.builder.use_var(self.doubt);
        let either = self.builder.ins().bor(so_far, more);
        self.builder.def_var(self.doubt, either);
    }

    /// The address of the partial result that the lane at `position` folds into.
    pub fn partial(&mut self, number: usize, ty: Ty, position: ir::Value) -> ir::Value {
        let bytes = clif_type(ty).bytes() as usize;
        let position = self.builder.ins().band_imm_u(position, (PARTIAL_BYTES / bytes - 1) as i64);
        self.element(self.partials[number], position, bytes)
    }

    fn require(&mut self, holds: ir::Value, culprit: ir::Value) {
        let builder = &mut self.builder;
        let (passed, failed) = (builder.create_block(), builder.create_block());
        builder.ins().brif(holds, passed, &[], failed, &[]);
        builder.set_cold_block(failed);
        builder.switch_to_block(failed);
        builder.ins().store(MemFlagsData::trusted(), culprit, self.frame, offset_of!(Frame, culprit) as i32);
        let failure = builder.ins().iconst(I32, 1);
        builder.ins().return_(&[failure]);
        builder.switch_to_block(passed);
    }

    fn inst(&mut self, nest: &Nest, value: Value, lane: ir::Value, position: ir::Value) -> ir::Value {
        let ty = nest.ty(value);
        let operands: Vec<ir::Value> = nest.inst(value).operands(false).into_iter().map(|v| self.value(v)).collect();
        match (nest.inst(value), &operands[..]) {
            (Inst::Const(bits), _) => self.constant(ty, *bits),
            (Inst::Index(expr), _) => {
                let index = self.index(expr);
                self.convert(index, Ty::I64, ty)
            }
            (Inst::Load(access), _) => {
                let address = self.address(access, lane);
                self.load(access.dtype, address)
            }
            (Inst::Partial(number), _) if nest.form == Form::Scan => self.builder.use_var(self.carried[*number]),
            (Inst::Partial(number), _) => {
                let address = self.partial(*number, ty, position);
                self.load(ty.dtype(), address)
            }
            (Inst::Unary(op, _), &[a]) => self.unary(*op, a),
            (Inst::Binary(op, ..), &[a, b]) => self.binary(*op, ty, a, b),
            (Inst::Compare(op, operand, _), &[a, b]) => {
                let holds = self.compare(*op, nest.ty(*operand), a, b);
                self.builder.ins().bmask(I32, holds)
            }
            (Inst::Select(..), &[holds, a, b]) => self.select(holds, a, b),
            (Inst::MulAdd(..), &[a, b, c]) => self.mul_add(a, b, c),
            (Inst::Shift(shift, _, by), &[a]) => self.shift(*shift, ty, a, *by),
            (Inst::Convert(operand), &[a]) => self.convert(a, nest.ty(*operand), ty),
            (Inst::Bitcast(_), &[a]) => self.bitcast(a, clif_type(ty)),
            (Inst::Scale { .. }, &[spelled_out]) => spelled_out,
            (Inst::Call(function, _), arguments) => self.call(*function, ty, arguments),
            (Inst::Patch { function, .. }, &[usual, irregular, ref arguments @ ..]) => {
                let result = self.builder.declare_var(clif_type(ty));
                self.builder.def_var(result, usual);
                self.when(irregular, |this| {
                    let wide: Vec<ir::Value> = arguments.iter().map(|&own| this.convert(own, ty, Ty::F64)).collect();
                    let exact = this.call(*function, Ty::F64, &wide);
                    let rounded = this.convert(exact, Ty::F64, ty);
                    this.builder.def_var(result, rounded);
                });
                self.builder.use_var(result)
            }
            (inst, _) => unreachable!("{inst:?} has other operands"),
        }
    }

    fn call(&mut self, function: MathFn, ty: Ty, arguments: &[ir::Value]) -> ir::Value {
        let address = self.import(Import::Math(function));
        let signature =
            self.builder.import_signature(signature(&vec![clif_type(ty); arguments.len()], &[clif_type(ty)]));
        let call = self.builder.ins().call_indirect(signature, address, arguments);
        self.builder.inst_results(call)[0]
    }

    pub fn convert(&mut self, a: ir::Value, from: Ty, to: Ty) -> ir::Value {
        let (ins, ty) = (self.builder.ins(), clif_type(to));
        match (from, to) {
            _ if from == to => a,
            (Ty::F32, Ty::F64) => ins.fpromote(ty, a),
            (Ty::F64, Ty::F32) => ins.fdemote(ty, a),
            (Ty::F32 | Ty::F64, _) => ins.fcvt_to_sint_sat(ty, a),
            (_, Ty::F32 | Ty::F64) => ins.fcvt_from_sint(ty, a),
            (_, Ty::I64) => ins.sextend(ty, a),
            (_, Ty::I32 | Ty::Bool) => ins.ireduce(ty, a),
        }
    }

    pub fn load(&mut self, dtype: DType, address: ir::Value) -> ir::Value {
        let (ins, flags) = (self.builder.ins(), tensor_memory());
        match dtype.size_in_bytes() {
            1 if dtype == DType::I8 => ins.sload8(I32, flags, address, 0),
            1 => ins.uload8(I32, flags, address, 0),
            2 => ins.uload16(I32, flags, address, 0),
            _ => ins.load(clif_type(Ty::of(dtype)), flags, address, 0),
        }
    }

    pub fn store(&mut self, dtype: DType, value: ir::Value, address: ir::Value) {
        let (ins, flags) = (self.builder.ins(), tensor_memory());
        match dtype.size_in_bytes() {
            1 => ins.istore8(flags, value, address, 0),
            2 => ins.istore16(flags, value, address, 0),
            _ => ins.store(flags, value, address, 0),
        };
    }
}
