//! Vector code in Cranelift IR, which has registers of 128 bits.

use cranelift_codegen::ir::types::{F64X2, I8X16, I32, I32X4, I64X2};
use cranelift_codegen::ir::{self, InstBuilder};

use super::emitter::{Emitter, Flow, Span, clif_type, tensor_memory};
use super::strip::{Fold, Strip, identity_bits};
use super::vector::{Half, Op, VectorBody, Vectors};
use crate::base::DType;
use crate::compiler::kernel::{LANE, Ty};
use crate::program::cpu::PARTIAL_BYTES;

pub(super) const BYTES: usize = 16;

fn vector_type(ty: Ty) -> ir::Type {
    clif_type(ty).by(BYTES as u32 / clif_type(ty).bytes()).expect("Cranelift has vectors of 128 bits")
}

impl Emitter<'_> {
    /// Emits `body` for `lanes`, which are whole vectors.
    pub fn narrow_loop(&mut self, strip: &Strip, body: &VectorBody, lanes: Span) {
        let splat = |op: &Op| match *op {
            Op::Splat(value) => {
                let scalar = self.value(value);
                Some(self.builder.ins().splat(vector_type(strip.nest.ty(value)), scalar))
            }
            _ => None,
        };
        let mut registers: Vec<Option<ir::Value>> = body.ops.iter().map(splat).collect();
        let folds = Fold::all_of(&strip.nest);
        self.bind(LANE, lanes, Vectors::Narrow.lanes() as i64, |this, lane| {
            let position = this.length([lanes[0], lane]);
            for (id, op) in body.ops.iter().enumerate().filter(|(_, op)| !matches!(op, Op::Splat(_))) {
                let operands: Vec<ir::Value> = op.operands().iter().filter_map(|&operand| registers[operand]).collect();
                let partial = |this: &mut Self, number: usize| this.partial(number, folds[number].ty, position);
                match *op {
                    Op::Load(ref access, half) => {
                        let address = this.address(access, lane);
                        registers[id] = Some(this.load_vector(access.dtype, address, half));
                    }
                    Op::Partial(number, half) => {
                        let address = partial(this, number);
                        registers[id] = Some(this.load_vector(DType::I32, address, half));
                    }
                    Op::Store(ref access, half, _) => {
                        let address = this.address(access, lane);
                        this.store_vector(access.dtype, operands[0], address, half);
                    }
                    Op::Fold(number, half, _) => {
                        let address = partial(this, number);
                        this.store_vector(DType::I32, operands[0], address, half);
                    }
                    Op::Doubt(_) => {
                        let any = this.builder.ins().vany_true(operands[0]);
                        let any = this.builder.ins().uextend(I32, any);
                        this.add_doubt(any);
                    }
                    _ => registers[id] = Some(this.operation(op, &operands, lane)),
                }
            }
        });
    }

    /// A register holds bits, so each operand is first given the type that `op` reads.
    fn operation(&mut self, op: &Op, operands: &[ir::Value], lane: ir::Value) -> ir::Value {
        let (Op::Lane(ty, _)
        | Op::Unary(_, ty, _)
        | Op::Binary(_, ty, ..)
        | Op::Compare(_, ty, ..)
        | Op::Select(ty, ..)
        | Op::MulAdd(ty, ..)
        | Op::Shift(_, ty, ..)
        | Op::Convert(ty, _)
        | Op::Widen(ty, ..)
        | Op::Narrow(ty, ..)) = *op
        else {
            unreachable!("it touches memory, or is of another width")
        };
        let operands: Vec<ir::Value> = operands.iter().map(|&own| self.bitcast(own, vector_type(ty))).collect();
        match (op, &operands[..]) {
            (Op::Lane(_, half), _) => {
                let numbers: Vec<u8> = match ty {
                    Ty::I32 => (0..4u32).flat_map(u32::to_le_bytes).collect(),
                    _ => (0..2).flat_map(|number| (2 * *half as u64 + number).to_le_bytes()).collect(),
                };
                let numbers = self.builder.func.dfg.constants.insert(numbers.into());
                let (numbers, first) =
                    (self.builder.ins().vconst(vector_type(ty), numbers), self.convert(lane, Ty::I64, ty));
                let first = self.builder.ins().splat(vector_type(ty), first);
                self.builder.ins().iadd(first, numbers)
            }
            (Op::Unary(op, ..), &[a]) => self.unary(*op, a),
            (Op::Binary(op, ..), &[a, b]) => self.binary(*op, ty, a, b),
            (Op::Compare(op, ..), &[a, b]) => self.compare(*op, ty, a, b),
            (Op::Select(..), &[holds, a, b]) => self.select(holds, a, b),
            (Op::MulAdd(..), &[a, b, c]) => self.mul_add(a, b, c),
            (Op::Shift(shift, _, _, by), &[a]) => self.shift(*shift, ty, a, *by),
            (Op::Convert(Ty::F32, _), &[a]) => self.builder.ins().fcvt_to_sint_sat(I32X4, a),
            (Op::Convert(..), &[a]) => self.builder.ins().fcvt_from_sint(vector_type(Ty::F32), a),
            (Op::Widen(_, to, _, half), &[a]) => {
                let a = if *half == 0 { a } else { self.shuffle([a, a], |byte| byte ^ 8) };
                if ty == Ty::F32 {
                    return self.builder.ins().fvpromote_low(a);
                }
                let wide = self.builder.ins().swiden_low(a);
                if *to == Ty::F64 { self.builder.ins().fcvt_from_sint(F64X2, wide) } else { wide }
            }
            (Op::Narrow(Ty::F64, ..), &[low, high]) => {
                let halves = [low, high].map(|half| self.builder.ins().fvdemote(half));
                self.shuffle(halves, |byte| byte % 8 + byte / 8 * BYTES)
            }
            (Op::Narrow(..), &[low, high]) => self.shuffle([low, high], |byte| byte % 4 + byte / 4 * 8),
            _ => unreachable!("it has other operands"),
        }
    }

    /// Cranelift would fold a load of floats into `cmpps`, which faults unless it is aligned. So all are loaded as bits.
    pub fn load_vector(&mut self, dtype: DType, address: ir::Value, half: Half) -> ir::Value {
        let (ins, flags) = (self.builder.ins(), tensor_memory());
        match dtype.size_in_bytes() {
            1 => {
                let word = ins.load(I32, flags, address, 0);
                let vector = self.builder.ins().scalar_to_vector(I32X4, word);
                let bytes = self.bitcast(vector, I8X16);
                let mut widen = |v| {
                    if dtype == DType::I8 { self.builder.ins().swiden_low(v) } else { self.builder.ins().uwiden_low(v) }
                };
                let halves = widen(bytes);
                widen(halves)
            }
            2 => ins.uload16x4(flags, address, 0),
            _ => ins.load(I32X4, flags, address, (half * BYTES) as i32),
        }
    }

    pub fn store_vector(&mut self, dtype: DType, value: ir::Value, address: ir::Value, half: Half) {
        let value = match dtype.size_in_bytes() {
            width @ (1 | 2) => {
                let packed = self.shuffle([value, value], |byte| byte / width % 4 * 4 + byte % width);
                let words = self.bitcast(packed, if width == 1 { I32X4 } else { I64X2 });
                self.builder.ins().extractlane(words, 0)
            }
            _ => value,
        };
        self.builder.ins().store(tensor_memory(), value, address, (half * BYTES) as i32);
    }

    /// The vector whose byte `i` is byte `source(i)` of the two, one after the other.
    pub fn shuffle(&mut self, vectors: [ir::Value; 2], source: impl Fn(usize) -> usize) -> ir::Value {
        let ty = self.builder.func.dfg.value_type(vectors[0]);
        let [first, second] = vectors.map(|vector| self.bitcast(vector, I8X16));
        let order: Vec<u8> = (0..BYTES).map(|byte| source(byte) as u8).collect();
        let order = self.builder.func.dfg.immediates.push(order.into());
        let shuffled = self.builder.ins().shuffle(first, second, order);
        self.bitcast(shuffled, ty)
    }

    pub fn clear_partials(&mut self, fold: &Fold<'_>) {
        let identity = self.constant(fold.ty, identity_bits(fold.op, fold.ty));
        let identities = self.builder.ins().splat(vector_type(fold.ty), identity);
        for vector in 0..PARTIAL_BYTES / BYTES {
            self.store_vector(DType::I32, identities, self.partials[fold.number], vector);
        }
    }

    pub fn combine_partials(&mut self, &Fold { number, op, ty, .. }: &Fold<'_>) -> ir::Value {
        let load = |vector| {
            let bits = self.load_vector(DType::I32, self.partials[number], vector);
            self.bitcast(bits, vector_type(ty))
        };
        let mut vectors: Vec<ir::Value> = (0..PARTIAL_BYTES / BYTES).map(load).collect();
        while vectors.len() > 1 {
            let upper = vectors.split_off(vectors.len() / 2);
            vectors = vectors.into_iter().zip(upper).map(|(a, b)| self.combine(op, ty, a, b)).collect();
        }
        let distances = [8, 4].into_iter().filter(|&distance| distance >= clif_type(ty).bytes() as usize);
        let combined = distances.fold(vectors[0], |vector, distance| {
            let swapped = self.shuffle([vector, vector], |byte| byte ^ distance);
            self.combine(op, ty, vector, swapped)
        });
        self.builder.ins().extractlane(combined, 0)
    }

    /// Where the whole multiples of `unit`, a power of two, end in `span`.
    pub fn end_of_whole(&mut self, span: Span, unit: usize) -> ir::Value {
        let count = self.length(span);
        let whole = self.builder.ins().band_imm_s(count, -(unit as i64));
        self.builder.ins().iadd(span[0], whole)
    }
}
