//! The graph's elementwise ops on its nine dtypes, in the IR's five types.
//!
//! A narrow integer is held extended to 32 bits, and a half as the f32 of the same value. Each op brings
//! its result back into that form, by wrapping or by rounding.

use super::builder::Builder;
use super::{Access, Binary, Effect, Inst, Native, Shift, Ty, Unary, Value};
use crate::base::{DType, Scalar};
use crate::graph::CompareOp::{self, Eq, Ge, Gt, Lt, Ne};
use crate::graph::{BinaryOp, ReduceOp, UnaryOp};
use crate::program::MathFn;

impl Builder {
    pub fn literal(&mut self, dtype: DType, number: Scalar) -> Value {
        match number {
            Scalar::Bool(truth) => self.constant(Ty::Bool, -i64::from(truth)),
            Scalar::Int(number) => self.constant(Ty::of(dtype), number),
            Scalar::Float(bits) => self.constant(Ty::of(dtype), f64::from_bits(bits)),
        }
    }

    pub fn load(&mut self, access: Access) -> Value {
        let dtype = access.dtype;
        let raw = self.push(if dtype.size_in_bytes() < 4 { Ty::I32 } else { Ty::of(dtype) }, Inst::Load(access));
        match dtype {
            DType::Bool => self.compare(Gt, raw, 0),
            DType::F16 | DType::BF16 => self.widen_half(raw, dtype),
            _ => raw,
        }
    }

    /// What a store of `dtype` takes.
    pub fn storable(&mut self, value: Value, dtype: DType) -> Value {
        match dtype {
            DType::Bool => self.cast(value, DType::Bool, DType::U8),
            DType::F16 | DType::BF16 => self.narrow_half(value, dtype),
            _ => value,
        }
    }

    pub fn apply_unary(&mut self, op: UnaryOp, dtype: DType, x: Value) -> Value {
        let ty = self.ty(x);
        let result = match (op, ty) {
            (UnaryOp::Neg, Ty::F32 | Ty::F64) => return self.xor(x, self.sign_bit(x)),
            (UnaryOp::Abs, Ty::F32 | Ty::F64) => return self.magnitude(x),
            (UnaryOp::Neg, _) => self.mul(x, -1),
            (UnaryOp::Abs, _) => {
                let negated = self.mul(x, -1);
                self.binary(Binary::Max, x, negated)
            }
            (UnaryOp::Not, _) => self.not(x),
            (UnaryOp::Sqrt, _) => self.push(ty, Inst::Unary(Unary::Sqrt, x)),
            (UnaryOp::Floor, _) => self.push(ty, Inst::Unary(Unary::Floor, x)),
            (UnaryOp::Ceil, _) => self.push(ty, Inst::Unary(Unary::Ceil, x)),
            (UnaryOp::Trunc, _) => self.push(ty, Inst::Unary(Unary::Trunc, x)),
            (UnaryOp::Round, _) => self.push(ty, Inst::Unary(Unary::Round, x)),
            (UnaryOp::Exp, Ty::F32) => self.exp(x),
            (UnaryOp::Log, Ty::F32) => self.log(x),
            (UnaryOp::Tanh, Ty::F32) => self.tanh(x),
            (UnaryOp::Erf, Ty::F32) => self.erf(x),
            (UnaryOp::Sigmoid, Ty::F32) => self.sigmoid(x),
            (UnaryOp::Expm1, Ty::F32) => self.expm1(x),
            (UnaryOp::Log1p, Ty::F32) => self.log1p(x),
            (UnaryOp::Expm1, _) => self.function(MathFn::Expm1, &[x]),
            (UnaryOp::Log1p, _) => self.function(MathFn::Log1p, &[x]),
            (UnaryOp::Exp, _) => self.function(MathFn::Exp, &[x]),
            (UnaryOp::Log, _) => self.function(MathFn::Log, &[x]),
            (UnaryOp::Tanh, _) => self.function(MathFn::Tanh, &[x]),
            (UnaryOp::Erf, _) => self.function(MathFn::Erf, &[x]),
            (UnaryOp::Library(function), _) => self.function(MathFn::Library(function), &[x]),
            (UnaryOp::Sigmoid, _) => {
                let negated = self.xor(x, self.sign_bit(x));
                let decay = self.function(MathFn::Exp, &[negated]);
                let (one, denominator) = (self.constant(ty, 1.0), self.add(decay, 1.0));
                self.div(one, denominator)
            }
        };
        self.normalize(result, dtype)
    }

    pub fn apply_binary(&mut self, op: BinaryOp, dtype: DType, a: Value, b: Value) -> Value {
        let result = match op {
            BinaryOp::Add => self.add(a, b),
            BinaryOp::Sub => self.sub(a, b),
            BinaryOp::Mul => self.mul(a, b),
            BinaryOp::Div => self.div(a, b),
            BinaryOp::FloorDiv => self.divide_integers(a, b).0,
            BinaryOp::Remainder if dtype.is_float() => self.float_remainder(a, b),
            BinaryOp::Remainder => self.divide_integers(a, b).1,
            BinaryOp::Pow => self.function(if dtype.is_float() { MathFn::Pow } else { MathFn::Powi }, &[a, b]),
            BinaryOp::Fmod => self.function(MathFn::Fmod, &[a, b]),
            BinaryOp::Atan2 => self.function(MathFn::Atan2, &[a, b]),
            BinaryOp::Hypot => self.function(MathFn::Hypot, &[a, b]),
            BinaryOp::LogAddExp => self.function(MathFn::LogAddExp, &[a, b]),
            BinaryOp::ShiftLeft => self.shift_by(Shift::Left, a, b),
            BinaryOp::ShiftRight => self.shift_by(Shift::Arithmetic, a, b),
            // The rest give one of their operands, or bits of them.
            BinaryOp::Minimum => return self.extreme(Binary::Min, a, b),
            BinaryOp::Maximum => return self.extreme(Binary::Max, a, b),
            BinaryOp::And => return self.and(a, b),
            BinaryOp::Or => return self.or(a, b),
            BinaryOp::Xor => return self.xor(a, b),
        };
        self.normalize(result, dtype)
    }

    /// The running `op` of `x` along the lanes, and the effect that hands it on. Threads may share one that `is_long`.
    pub fn carry(&mut self, op: BinaryOp, dtype: DType, x: Value, is_long: bool) -> (Value, Effect) {
        let initial = self.literal(dtype, op.left_identity(dtype).expect("an op that is carried has one"));
        let initial = self.bits_of(initial).expect("a literal is a constant");
        let before = self.push(self.ty(x), Inst::Partial(0));
        let next = match op {
            // Each lane waits for the last, and the library's code has the shorter chain of steps.
            BinaryOp::LogAddExp if dtype == DType::F64 => self.call(MathFn::LogAddExp, &[before, x]),
            _ => self.apply_binary(op, dtype, before, x),
        };
        let total = (op == BinaryOp::Add && dtype.is_float() && dtype.widened() == dtype).then(|| {
            let earlier_groups = self.push(self.ty(x), Inst::Partial(1));
            self.add(earlier_groups, next)
        });
        // A product by blocks could overflow where the whole does not.
        let of_blocks = match op {
            BinaryOp::Add if Ty::of(dtype).dtype() == dtype => Some(ReduceOp::Sum),
            BinaryOp::Minimum => Some(ReduceOp::Min),
            BinaryOp::Maximum => Some(ReduceOp::Max),
            _ => None,
        };
        let in_block = total.unwrap_or(next);
        let by_blocks = of_blocks.filter(|_| is_long).map(|of_blocks| {
            let earlier_blocks = self.push(self.ty(x), Inst::Partial(2));
            (of_blocks, self.apply_binary(op, dtype, earlier_blocks, in_block))
        });
        (by_blocks.map_or(in_block, |(_, running)| running), Effect::Carry { initial, next, total, by_blocks })
    }

    pub fn apply_compare(&mut self, op: CompareOp, dtype: DType, a: Value, b: Value) -> Value {
        let [a, b] = [a, b].map(|x| if dtype == DType::Bool { self.cast(x, dtype, DType::I32) } else { x });
        self.compare(op, a, b)
    }

    pub fn cast(&mut self, x: Value, from: DType, to: DType) -> Value {
        let ty = Ty::of(to);
        match (from, to.integer_range()) {
            _ if from == to => x,
            (DType::Bool, _) => {
                let [zero, one] = [0, 1].map(|number| self.literal(to, Scalar::Int(number).cast(to)));
                self.select(x, one, zero)
            }
            // All bits clear are zero in every type.
            _ if to == DType::Bool => self.compare(Ne, x, 0),
            (_, Some((least, greatest))) if from.is_float() => {
                let truncated = self.convert(x, ty);
                let low = self.when((x, Lt, least as f64), least, truncated);
                let saturated = self.when((x, Ge, greatest as f64), greatest, low);
                let nan = self.is_nan(x);
                self.select(nan, 0, saturated)
            }
            _ => {
                let converted = self.convert(x, ty);
                self.normalize(converted, to)
            }
        }
    }

    fn normalize(&mut self, x: Value, dtype: DType) -> Value {
        match dtype {
            DType::U8 => self.and(x, 0xff),
            DType::I8 => {
                let high = self.shift(Shift::Left, x, 24);
                self.shift(Shift::Arithmetic, high, 24)
            }
            DType::F16 | DType::BF16 => {
                let bits = self.narrow_half(x, dtype);
                self.widen_half(bits, dtype)
            }
            DType::Bool | DType::I32 | DType::I64 | DType::F32 | DType::F64 => x,
        }
    }

    /// `Min` and `Max` give their second operand if either is NaN, which leaves the first to see to.
    fn extreme(&mut self, op: Binary, a: Value, b: Value) -> Value {
        let picked = self.binary(op, a, b);
        if !self.ty(a).is_float() {
            return picked;
        }
        let nan = self.is_nan(a);
        self.select(nan, a, picked)
    }

    /// The quotient rounded down, and its remainder. A zero divisor has been refused before this runs.
    fn divide_integers(&mut self, a: Value, b: Value) -> (Value, Value) {
        let (by_minus_one, by_zero) = (self.compare(Eq, b, -1), self.compare(Eq, b, 0));
        let would_trap = self.or(by_minus_one, by_zero);
        let divisor = self.select(would_trap, 1, b);
        let (truncated, negated) = (self.div(a, divisor), self.mul(a, -1));
        let quotient = self.select(by_minus_one, negated, truncated);
        let product = self.mul(quotient, b);
        let rest = self.sub(a, product);
        let rounded_up = self.against_divisor(rest, b);
        let (lower, wrapped) = (self.sub(quotient, 1), self.add(rest, b));
        (self.select(rounded_up, lower, quotient), self.select(rounded_up, wrapped, rest))
    }

    fn float_remainder(&mut self, a: Value, b: Value) -> Value {
        let rest = self.function(MathFn::Fmod, &[a, b]);
        let (wrong_side, wrapped) = (self.against_divisor(rest, b), self.add(rest, b));
        self.select(wrong_side, wrapped, rest)
    }

    /// Whether a remainder is not zero, and has not the divisor's sign.
    fn against_divisor(&mut self, rest: Value, divisor: Value) -> Value {
        let (rest_negative, divisor_negative) = (self.compare(Lt, rest, 0), self.compare(Lt, divisor, 0));
        let (differ, nonzero) = (self.xor(rest_negative, divisor_negative), self.compare(Ne, rest, 0));
        self.and(differ, nonzero)
    }

    fn shift_by(&mut self, shift: Shift, a: Value, amount: Value) -> Value {
        let width: u8 = if self.ty(a).is_64_bit() { 64 } else { 32 };
        if let Some(amount) = self.bits_of(amount).filter(|&amount| amount < width.into()) {
            return self.shift(shift, a, amount as u8);
        }
        let shifted = self.binary(Binary::Shift(shift), a, amount);
        let emptied = if shift == Shift::Left { self.constant(self.ty(a), 0) } else { self.shift(shift, a, width - 1) };
        let excess = self.and(amount, -i64::from(width));
        self.when((excess, Eq, 0), shifted, emptied)
    }

    pub(super) fn widen_half(&mut self, bits: Value, dtype: DType) -> Value {
        let high = self.shift(Shift::Left, bits, 16);
        let high = self.bitcast(high, Ty::F32);
        let value = if dtype == DType::BF16 {
            high
        } else if self.dialect.is_native() {
            self.push(Ty::F32, Inst::Native(Native::WidenF16, bits))
        } else {
            // Multiplying corrects the exponent's bias, for subnormals too.
            let magnitude = self.and(bits, 0x7fff);
            let aligned = self.shift(Shift::Left, magnitude, 13);
            let aligned = self.bitcast(aligned, Ty::F32);
            let (finite, special) = (self.mul(aligned, 2f64.powi(112)), self.or(aligned, f64::INFINITY));
            let magnitude = self.when((magnitude, Gt, 0x7bff), special, finite);
            self.with_sign_of(magnitude, high)
        };
        self.half_bits.insert((value, dtype), bits);
        value
    }

    /// The bits of the nearest half, ties to even.
    fn narrow_half(&mut self, x: Value, dtype: DType) -> Value {
        if let Some(&bits) = self.half_bits.get(&(x, dtype)) {
            return bits;
        }
        if self.dialect.is_native() {
            return self.push(Ty::I32, Inst::Native(Native::Narrow(dtype), x));
        }
        let (bits, nan) = (self.bitcast(x, Ty::I32), self.is_nan(x));
        if dtype == DType::BF16 {
            let rounded = self.drop_bits(bits, 16);
            return self.select(nan, 0x7fc0, rounded);
        }
        let magnitude = self.magnitude(x);
        let magnitude_bits = self.bitcast(magnitude, Ty::I32);
        let rebiased = self.sub(magnitude_bits, 112 << 23);
        let normal = self.drop_bits(rebiased, 13);
        // An ULP of 0.5 is the least subnormal half, so the addition does the rounding.
        let lifted = self.add(magnitude, 0.5);
        let lifted = self.bitcast(lifted, Ty::I32);
        let subnormal = self.sub(lifted, i64::from(0.5f32.to_bits()));
        let finite = self.when((magnitude, Lt, 2f64.powi(-14)), subnormal, normal);
        let number = self.when((magnitude, Ge, 65536.0), 0x7c00, finite);
        let unsigned = self.select(nan, 0x7e00, number);
        let high = self.shift(Shift::Logical, bits, 16);
        let sign = self.and(high, 0x8000);
        self.or(unsigned, sign)
    }

    /// Shifts right, rounding to nearest with ties to even.
    fn drop_bits(&mut self, bits: Value, count: u8) -> Value {
        let kept = self.shift(Shift::Logical, bits, count);
        let odd = self.and(kept, 1);
        let biased = self.add(bits, (1 << (count - 1)) - 1);
        let biased = self.add(biased, odd);
        self.shift(Shift::Logical, biased, count)
    }
}
