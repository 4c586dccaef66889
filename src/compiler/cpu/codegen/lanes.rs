//! A nest's straight-line code in Cranelift IR, for one lane or for four. A bool is a mask of 32 bits.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::types::{F32, F64, I8X16, I32, I32X4, I64, I64X2};
use cranelift_codegen::ir::{self, Endianness, InstBuilder, MemFlagsData};
use cranelift_frontend::FunctionBuilder;
use rustc_hash::FxHashMap;

use super::Imports;
use super::routine::signature;
use super::strip::{PARTIALS, Stream, Strip};
use crate::base::{Atom, DType, Expr, Symbol};
use crate::compiler::cpu::vectors::is_scalar;
use crate::compiler::kernel::{Access, Binary, Effect, Form, Inst, Shift, Ty, Unary, Value};
use crate::graph::{CompareOp, ReduceOp};
use crate::program::cpu::{Frame, Import, Target};

pub(super) const VECTOR_LANES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lanes {
    One,
    Four,
}

impl Lanes {
    fn of(self, ty: Ty) -> ir::Type {
        if self == Lanes::One {
            clif_type(ty)
        } else {
            clif_type(ty).by(VECTOR_LANES as u32).expect("a lane has 32 bits")
        }
    }
}

pub(super) fn clif_type(ty: Ty) -> ir::Type {
    match ty {
        Ty::Bool | Ty::I32 => I32,
        Ty::I64 => I64,
        Ty::F32 => F32,
        Ty::F64 => F64,
    }
}

/// Tensors are aligned to an element, not to a vector.
fn tensor_memory() -> MemFlagsData {
    MemFlagsData::new().with_notrap()
}

/// The frame and its tables never change, so loads from them may leave loops.
fn table_memory() -> MemFlagsData {
    MemFlagsData::trusted().with_readonly().with_can_move()
}

/// Each IR value's Cranelift value, where it has one.
pub(super) type Values = Vec<Option<ir::Value>>;

pub(super) struct Emitter<'a, 'f> {
    pub builder: FunctionBuilder<'f>,
    strip: &'a Strip<'a>,
    fuses: bool,
    frame: ir::Value,
    imports: &'a mut Imports,
    /// The loop counters.
    pub symbols: FxHashMap<Symbol, ir::Value>,
    pub values: Values,
    /// The address of each fold's partial results.
    pub partials: Vec<ir::Value>,
    /// For each access that steps evenly: the address of lane 0, and the step in bytes.
    walks: FxHashMap<&'a Access, (ir::Value, ir::Value)>,
}

impl<'a, 'f> Emitter<'a, 'f> {
    pub fn new(
        builder: FunctionBuilder<'f>,
        strip: &'a Strip<'a>,
        target: Target,
        frame: ir::Value,
        imports: &'a mut Imports,
    ) -> Self {
        Emitter {
            builder,
            strip,
            fuses: target != Target::X86_64V2,
            frame,
            imports,
            symbols: FxHashMap::default(),
            values: Values::new(),
            partials: Vec::new(),
            walks: FxHashMap::default(),
        }
    }

    pub fn int(&mut self, value: i64) -> ir::Value {
        self.builder.ins().iconst(I64, value)
    }

    pub fn field(&mut self, offset: usize) -> ir::Value {
        self.builder.ins().load(I64, table_memory(), self.frame, offset as i32)
    }

    /// Entry `number` of the table that a field of the frame points to.
    fn entry(&mut self, table: usize, number: usize) -> ir::Value {
        let table = self.field(table);
        self.builder.ins().load(I64, table_memory(), table, (number * size_of::<u64>()) as i32)
    }

    pub fn index(&mut self, expr: &Expr) -> ir::Value {
        let mut sum = self.int(0);
        for term in expr.terms().iter() {
            let mut product = self.int(term.coefficient);
            for atom in &term.factors {
                let factor = self.atom(atom);
                product = self.builder.ins().imul(product, factor);
            }
            sum = self.builder.ins().iadd(sum, product);
        }
        sum
    }

    fn atom(&mut self, atom: &Atom) -> ir::Value {
        let (a, b) = match atom {
            Atom::Var { symbol: Symbol::Size(id), .. } => return self.entry(offset_of!(Frame, symbols), *id as usize),
            Atom::Var { symbol: Symbol::Loaded(value), .. } => return self.value(Value(*value)),
            Atom::Var { symbol, .. } => return self.symbols[symbol],
            Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => (self.index(a), self.index(b)),
        };
        let one = self.int(1);
        let builder = &mut self.builder;
        match atom {
            Atom::Div(dividend, divisor) => {
                // A divisor is 0 only where nothing uses the result, but must not trap there.
                let b = if divisor.range().0 > 0 { b } else { builder.ins().smax(b, one) };
                if dividend.is_non_negative() {
                    return builder.ins().udiv(a, b);
                }
                // For a negative `a`, rounding down is `!(!a / b)`.
                let sign = builder.ins().sshr_imm_u(a, 63);
                let mirrored = builder.ins().bxor(a, sign);
                let quotient = builder.ins().udiv(mirrored, b);
                builder.ins().bxor(quotient, sign)
            }
            Atom::Min(..) => builder.ins().smin(a, b),
            _ => builder.ins().smax(a, b),
        }
    }

    pub fn element(&mut self, start: ir::Value, position: ir::Value, bytes: usize) -> ir::Value {
        let offset = self.builder.ins().imul_imm_s(position, bytes as i64);
        self.builder.ins().iadd(start, offset)
    }

    /// The address of `access`'s operand at `offset`.
    pub fn locate(&mut self, access: &Access, offset: &Expr) -> ir::Value {
        let (start, offset) = (self.entry(offset_of!(Frame, operands), access.operand), self.index(offset));
        self.element(start, offset, access.dtype.size_in_bytes())
    }

    pub fn address(&mut self, access: &Access, lane: ir::Value) -> ir::Value {
        let Some(&(start, step)) = self.walks.get(access) else { return self.locate(access, &access.offset) };
        let offset = self.builder.ins().imul(lane, step);
        self.builder.ins().iadd(start, offset)
    }

    /// Computes what all the lanes share.
    pub fn begin_strip(&mut self) {
        self.walks.clear();
        self.values = vec![None; self.strip.nest.insts.len()];
        let unused = self.int(0);
        for &value in &self.strip.uniform {
            self.values[value.index()] = Some(self.inst(value, Lanes::One, unused, unused));
        }
        for stream in self.strip.streams() {
            if let Stream::Operand(access) = stream
                && let Some((first, step)) = self.strip.stride(access)
            {
                let walk = (self.locate(access, &first), self.index(&(step * access.dtype.size_in_bytes() as i64)));
                self.walks.insert(access, walk);
            }
        }
    }

    pub fn splat_inputs(&mut self) -> Values {
        let mut vectors = self.values.clone();
        for &input in &self.strip.inputs {
            let (ty, scalar) = (Lanes::Four.of(self.strip.nest.ty(input)), self.value(input));
            vectors[input.index()] = Some(self.builder.ins().splat(ty, scalar));
        }
        vectors
    }

    /// Emits the body at `lane`, given its uniform `inputs`. `first` is the lane of each first partial result.
    pub fn lanes(&mut self, lanes: Lanes, lane: ir::Value, first: ir::Value, inputs: Values) {
        let uniform = std::mem::replace(&mut self.values, inputs);
        let position = self.builder.ins().isub(lane, first);
        for &value in &self.strip.varying {
            self.values[value.index()] = Some(self.inst(value, lanes, lane, position));
        }
        for effect in &self.strip.nest.effects {
            match effect {
                Effect::Store(access, value) => {
                    let address = self.address(access, lane);
                    self.store(access.dtype, self.value(*value), address, lanes);
                }
                Effect::Fold { number, next, .. } => {
                    let (address, next) =
                        (self.partial(*number, self.strip.nest.ty(*next), position), self.value(*next));
                    self.builder.ins().store(tensor_memory(), next, address, 0);
                }
                Effect::Require { holds, culprit } => self.require(self.value(*holds), self.value(*culprit)),
            }
        }
        self.values = uniform;
    }

    fn value(&self, value: Value) -> ir::Value {
        self.values[value.index()].expect("a value is computed before it is used")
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

    fn inst(&mut self, value: Value, lanes: Lanes, lane: ir::Value, position: ir::Value) -> ir::Value {
        let nest = self.strip.nest;
        let ty = nest.ty(value);
        let operands: Vec<ir::Value> = nest.inst(value).operands(false).into_iter().map(|v| self.value(v)).collect();
        match (nest.inst(value), &operands[..]) {
            (Inst::Const(bits), _) => self.constant(ty, *bits),
            (Inst::Index(expr), _) => self.index(expr),
            (Inst::Load(access), _) => {
                let address = self.address(access, lane);
                self.load(access.dtype, ty, address, lanes)
            }
            (Inst::Partial(number), _) => {
                let address = self.partial(*number, ty, position);
                self.builder.ins().load(lanes.of(ty), tensor_memory(), address, 0)
            }
            (Inst::Unary(Unary::Sqrt, _), &[a]) => self.builder.ins().sqrt(a),
            (Inst::Unary(Unary::Floor, _), &[a]) => self.builder.ins().floor(a),
            (Inst::Unary(Unary::Ceil, _), &[a]) => self.builder.ins().ceil(a),
            (Inst::Unary(Unary::Trunc, _), &[a]) => self.builder.ins().trunc(a),
            (Inst::Unary(Unary::Round, _), &[a]) => self.builder.ins().nearest(a),
            (Inst::Binary(op, ..), &[a, b]) => self.binary(*op, ty, a, b),
            (Inst::Compare(op, operand, _), &[a, b]) => {
                let holds = self.compare(*op, nest.ty(*operand), a, b);
                if lanes == Lanes::One { self.builder.ins().bmask(I32, holds) } else { holds }
            }
            (Inst::Select(..), &[holds, a, b]) => self.select(holds, a, b),
            (Inst::MulAdd(..), &[a, b, c]) if self.fuses => self.builder.ins().fma(a, b, c),
            (Inst::MulAdd(..), &[a, b, c]) => {
                let product = self.builder.ins().fmul(a, b);
                self.builder.ins().fadd(product, c)
            }
            (Inst::Shift(shift, _, by), &[a]) => {
                let by = self.int((*by).into());
                self.binary(Binary::Shift(*shift), ty, a, by)
            }
            (Inst::Convert(operand), &[a]) => self.convert(a, nest.ty(*operand), ty, lanes),
            (Inst::Bitcast(_), &[a]) => self.bitcast(a, lanes.of(ty)),
            (Inst::Scale { .. }, &[spelled_out]) => spelled_out,
            (Inst::Call(import, _), arguments) => {
                let number = self.imports.id(Import::Math(*import)).index();
                let function = self.entry(offset_of!(Frame, imports), number);
                let signature =
                    self.builder.import_signature(signature(&vec![clif_type(ty); arguments.len()], &[clif_type(ty)]));
                let call = self.builder.ins().call_indirect(signature, function, arguments);
                self.builder.inst_results(call)[0]
            }
            (inst, _) => unreachable!("{inst:?} has other operands"),
        }
    }

    fn constant(&mut self, ty: Ty, bits: u64) -> ir::Value {
        match ty {
            Ty::F32 => self.builder.ins().f32const(Ieee32::with_bits(bits as u32)),
            Ty::F64 => self.builder.ins().f64const(Ieee64::with_bits(bits)),
            Ty::Bool | Ty::I32 | Ty::I64 => self.builder.ins().iconst(clif_type(ty), bits as i64),
        }
    }

    fn binary(&mut self, op: Binary, ty: Ty, a: ir::Value, b: ir::Value) -> ir::Value {
        if ty.is_float() && matches!(op, Binary::Min | Binary::Max) {
            // Cranelift knows this form as one instruction.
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

    fn compare(&mut self, op: CompareOp, ty: Ty, a: ir::Value, b: ir::Value) -> ir::Value {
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

    fn select(&mut self, holds: ir::Value, a: ir::Value, b: ir::Value) -> ir::Value {
        let ty = self.builder.func.dfg.value_type(a);
        if !ty.is_vector() {
            return self.builder.ins().select(holds, a, b);
        }
        let mask = self.bitcast(holds, ty);
        self.builder.ins().bitselect(mask, a, b)
    }

    fn bitcast(&mut self, a: ir::Value, ty: ir::Type) -> ir::Value {
        let flags = MemFlagsData::new().with_endianness(Endianness::Little);
        if self.builder.func.dfg.value_type(a) == ty { a } else { self.builder.ins().bitcast(ty, flags, a) }
    }

    pub fn convert(&mut self, a: ir::Value, from: Ty, to: Ty, lanes: Lanes) -> ir::Value {
        let (ins, ty) = (self.builder.ins(), lanes.of(to));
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

    fn load(&mut self, dtype: DType, ty: Ty, address: ir::Value, lanes: Lanes) -> ir::Value {
        let (ins, flags) = (self.builder.ins(), tensor_memory());
        match (dtype.size_in_bytes(), lanes) {
            (1, Lanes::One) if dtype == DType::I8 => ins.sload8(I32, flags, address, 0),
            (1, Lanes::One) => ins.uload8(I32, flags, address, 0),
            (2, Lanes::One) => ins.uload16(I32, flags, address, 0),
            (2, Lanes::Four) => ins.uload16x4(flags, address, 0),
            (1, Lanes::Four) => {
                let word = ins.load(I32, flags, address, 0);
                let vector = self.builder.ins().scalar_to_vector(I32X4, word);
                let bytes = self.bitcast(vector, I8X16);
                let mut widen = |v| {
                    if dtype == DType::I8 { self.builder.ins().swiden_low(v) } else { self.builder.ins().uwiden_low(v) }
                };
                let halves = widen(bytes);
                widen(halves)
            }
            // Cranelift would fold a load of floats into `cmpps`, which faults unless it is aligned. A bitcast stops
            // that.
            (_, Lanes::Four) => {
                let bits = ins.load(I32X4, flags, address, 0);
                self.bitcast(bits, lanes.of(ty))
            }
            _ => ins.load(lanes.of(ty), flags, address, 0),
        }
    }

    fn store(&mut self, dtype: DType, value: ir::Value, address: ir::Value, lanes: Lanes) {
        let flags = tensor_memory();
        match (dtype.size_in_bytes(), lanes) {
            (1, Lanes::One) => self.builder.ins().istore8(flags, value, address, 0),
            (2, Lanes::One) => self.builder.ins().istore16(flags, value, address, 0),
            (width @ (1 | 2), Lanes::Four) => {
                let packed = self.shuffle(value, |byte| byte / width % VECTOR_LANES * 4 + byte % width);
                let words = self.bitcast(packed, if width == 1 { I32X4 } else { I64X2 });
                let first = self.builder.ins().extractlane(words, 0);
                self.builder.ins().store(flags, first, address, 0)
            }
            _ => self.builder.ins().store(flags, value, address, 0),
        };
    }

    /// The vector whose byte `i` is byte `source(i)` of `vector`.
    fn shuffle(&mut self, vector: ir::Value, source: impl Fn(usize) -> usize) -> ir::Value {
        let (ty, bytes) = (self.builder.func.dfg.value_type(vector), self.bitcast(vector, I8X16));
        let order: Vec<u8> = (0..16).map(|byte| source(byte) as u8).collect();
        let order = self.builder.func.dfg.immediates.push(order.into());
        let shuffled = self.builder.ins().shuffle(bytes, bytes, order);
        self.bitcast(shuffled, ty)
    }
}

/// Folds. A type that has no vector code needs just one partial result along the lanes.
impl Emitter<'_, '_> {
    fn partial(&mut self, number: usize, ty: Ty, position: ir::Value) -> ir::Value {
        let position = match self.strip.nest.form {
            Form::FoldAlong => {
                self.builder.ins().band_imm_u(position, if is_scalar(ty) { 0 } else { PARTIALS as i64 - 1 })
            }
            _ => position,
        };
        self.element(self.partials[number], position, clif_type(ty).bytes() as usize)
    }

    pub fn identity(&mut self, op: ReduceOp, ty: Ty) -> ir::Value {
        self.constant(ty, super::strip::identity_bits(op, ty))
    }

    pub fn clear_partials(&mut self, number: usize, op: ReduceOp, ty: Ty) {
        let identity = self.identity(op, ty);
        let (value, count) = match is_scalar(ty) {
            true => (identity, 1),
            false => (self.builder.ins().splat(Lanes::Four.of(ty), identity), PARTIALS / VECTOR_LANES),
        };
        for vector in 0..count as i32 {
            self.builder.ins().store(tensor_memory(), value, self.partials[number], vector * 16);
        }
    }

    pub fn combine_partials(&mut self, number: usize, op: ReduceOp, ty: Ty) -> ir::Value {
        let start = self.partials[number];
        if is_scalar(ty) {
            return self.builder.ins().load(clif_type(ty), tensor_memory(), start, 0);
        }
        let load = |vector| self.builder.ins().load(Lanes::Four.of(ty), tensor_memory(), start, vector * 16);
        let mut vectors: Vec<ir::Value> = (0..(PARTIALS / VECTOR_LANES) as i32).map(load).collect();
        while vectors.len() > 1 {
            let upper = vectors.split_off(vectors.len() / 2);
            vectors = vectors.into_iter().zip(upper).map(|(a, b)| self.combine(op, ty, a, b)).collect();
        }
        let combined = [8, 4].into_iter().fold(vectors[0], |vector, distance| {
            let swapped = self.shuffle(vector, |byte| byte ^ distance);
            self.combine(op, ty, vector, swapped)
        });
        self.builder.ins().extractlane(combined, 0)
    }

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
