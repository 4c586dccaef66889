//! Cranelift's instructions for the operations that scalars and vectors have alike. A bool is a mask.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::{self, Endianness, InstBuilder, MemFlagsData};

use super::emitter::{Emitter, clif_type};
use crate::compiler::kernel::{Binary, Shift, Ty, Unary};
use crate::graph::{CompareOp, ReduceOp};

impl Emitter<'_> {
    pub fn constant(&mut self, ty: Ty, bits: u64) -> ir::Value {
        match ty {
            Ty::F32 => self.builder.ins().f32const(Ieee32::with_bits(bits as u32)),
            Ty::F64 => self.builder.ins().f64const(Ieee64::with_bits(bits)),
            Ty::Bool | Ty::I32 | Ty::I64 => self.builder.ins().iconst(clif_type(ty), bits as i64),
        }
    }

    pub fn binary(&mut self, op: Binary, ty: Ty, a: ir::Value, b: ir::Value) -> ir::Value {
        if (ty.is_float() || ty == Ty::I64) && matches!(op, Binary::Min | Binary::Max) {
            // For floats, Cranelift knows this form as one instruction.
            let (lesser, greater) = if op == Binary::Min { (a, b) } else { (b, a) };
            let holds = self.compare(CompareOp::Lt, ty, lesser, greater);
            return self.select(holds, a, b);
        }
        let ins = self.builder.ins();
        match (op, ty.is_float()) {
            (Binary::Add, true) => ins.fadd(a, b),
            (Binary::Sub, true) => ins.fsub(a, b),
            (Binary::Mul, true) => ins.fmul(a, b),
            (Binary::Div, true) => ins.fdiv(a, b),
            (Binary::Add, false) => ins.iadd(a, b),
            (Binary::Sub, false) => ins.isub(a, b),
            (Binary::Mul, false) => ins.imul(a, b),
            (Binary::Div, false) => ins.sdiv(a, b),
            (Binary::Min, _) => ins.smin(a, b),
            (Binary::Max, _) => ins.smax(a, b),
            (Binary::And, _) => ins.band(a, b),
            (Binary::Or, _) => ins.bor(a, b),
            (Binary::Xor, _) => ins.bxor(a, b),
            (Binary::Shift(Shift::Left), _) => ins.ishl(a, b),
            (Binary::Shift(Shift::Logical), _) => ins.ushr(a, b),
            (Binary::Shift(Shift::Arithmetic), _) => ins.sshr(a, b),
        }
    }

    pub fn compare(&mut self, op: CompareOp, ty: Ty, a: ir::Value, b: ir::Value) -> ir::Value {
        let (float, integer) = match op {
            CompareOp::Eq => (FloatCC::Equal, IntCC::Equal),
            CompareOp::Ne => (FloatCC::NotEqual, IntCC::NotEqual),
            CompareOp::Lt => (FloatCC::LessThan, IntCC::SignedLessThan),
            CompareOp::Le => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
            CompareOp::Gt => (FloatCC::GreaterThan, IntCC::SignedGreaterThan),
            CompareOp::Ge => (FloatCC::GreaterThanOrEqual, IntCC::SignedGreaterThanOrEqual),
        };
        if ty.is_float() { self.builder.ins().fcmp(float, a, b) } else { self.builder.ins().icmp(integer, a, b) }
    }

    pub fn select(&mut self, holds: ir::Value, a: ir::Value, b: ir::Value) -> ir::Value {
        let ty = self.builder.func.dfg.value_type(a);
        if !ty.is_vector() {
            return self.builder.ins().select(holds, a, b);
        }
        let mask = self.bitcast(holds, ty);
        self.builder.ins().bitselect(mask, a, b)
    }

    pub fn bitcast(&mut self, a: ir::Value, ty: ir::Type) -> ir::Value {
        let flags = MemFlagsData::new().with_endianness(Endianness::Little);
        if self.builder.func.dfg.value_type(a) == ty { a } else { self.builder.ins().bitcast(ty, flags, a) }
    }

    pub fn unary(&mut self, op: Unary, a: ir::Value) -> ir::Value {
        let ins = self.builder.ins();
        match op {
            Unary::Sqrt => ins.sqrt(a),
            Unary::Floor => ins.floor(a),
            Unary::Ceil => ins.ceil(a),
            Unary::Trunc => ins.trunc(a),
            Unary::Round => ins.nearest(a),
        }
    }

    pub fn mul_add(&mut self, a: ir::Value, b: ir::Value, c: ir::Value) -> ir::Value {
        if self.fuses {
            return self.builder.ins().fma(a, b, c);
        }
        let product = self.builder.ins().fmul(a, b);
        self.builder.ins().fadd(product, c)
    }

    pub fn shift(&mut self, shift: Shift, ty: Ty, a: ir::Value, by: u8) -> ir::Value {
        let by = self.int(by.into());
        self.binary(Binary::Shift(shift), ty, a, by)
    }

    /// Joins two partial results of a fold.
    pub fn combine(&mut self, op: ReduceOp, ty: Ty, a: ir::Value, b: ir::Value) -> ir::Value {
        let picked = match op {
            ReduceOp::Sum => return self.binary(Binary::Add, ty, a, b),
            ReduceOp::Prod => return self.binary(Binary::Mul, ty, a, b),
            ReduceOp::Min => self.binary(Binary::Min, ty, a, b),
            ReduceOp::Max => self.binary(Binary::Max, ty, a, b),
        };
        if !ty.is_float() {
            return picked;
        }
        let nan = self.compare(CompareOp::Ne, ty, a, a);
        self.select(nan, a, picked)
    }
}
