//! Arithmetic, logic, comparisons and conversions. Integers that are known now are folded.

use super::{IntoValue, Thread, Ty, Value};
use crate::compiler::kernel::Unary;
use crate::graph::CompareOp;

/// The suffix for arithmetic of this type.
pub(super) fn signed(ty: Ty) -> &'static str {
    match ty {
        Ty::Bool => "pred",
        Ty::I32 => "s32",
        Ty::I64 => "s64",
        Ty::F32 => "f32",
        Ty::F64 => "f64",
    }
}

fn unsigned(ty: Ty) -> &'static str {
    if ty.is_64_bit() { "u64" } else { "u32" }
}

/// The suffix for moves and logic of this type.
pub(super) fn bits(ty: Ty) -> &'static str {
    match ty {
        Ty::Bool => "pred",
        Ty::I32 | Ty::F32 => "b32",
        Ty::I64 | Ty::F64 => "b64",
    }
}

/// Floats name their rounding. Without it the driver may fuse a product with a sum, which changes their bits.
fn rounded(name: &str, ty: Ty) -> String {
    format!("{name}{}.{}", if ty.is_float() { ".rn" } else { "" }, signed(ty))
}

impl Thread {
    pub fn add(&mut self, a: Value, b: impl IntoValue) -> Value {
        let (ty, b) = (a.ty(), b.into_value(a.ty()));
        match (a.as_integer(), b.as_integer()) {
            (Some(a), Some(b)) => Value::of(ty, a.wrapping_add(b)),
            (Some(0), _) => b,
            (_, Some(0)) => a,
            (None, Some(constant)) => {
                let (sum, (register, earlier)) =
                    (self.compute(ty, rounded("add", ty), &[a, b]), self.split_constant(a));
                self.addends.insert(sum, (register, earlier.wrapping_add(constant)));
                sum
            }
            _ => self.compute(ty, rounded("add", ty), &[a, b]),
        }
    }

    /// An integer as a value and a small constant that has been added to that. An access takes the latter for free.
    pub fn split_constant(&self, value: Value) -> (Value, i64) {
        const SMALL: u64 = 1 << 20;
        self.addends.get(&value).copied().filter(|(_, constant)| constant.unsigned_abs() < SMALL).unwrap_or((value, 0))
    }

    pub fn sub(&mut self, a: Value, b: impl IntoValue) -> Value {
        let (ty, b) = (a.ty(), b.into_value(a.ty()));
        match b.as_integer() {
            Some(b) => self.add(a, b.wrapping_neg()),
            None => self.compute(ty, rounded("sub", ty), &[a, b]),
        }
    }

    /// A constant multiplies one factor of an integer product, and never the product. The assemblers of CUDA 12.9 and
    /// 13.0 move it there themselves, and may then take a multiple of that factor by another constant, which they have
    /// made for another sum: `2 * n + 4 * (n * q)` after `n + 4 * (n * p)` becomes `2 * (n + 4 * n * q)`.
    pub fn mul(&mut self, a: Value, b: impl IntoValue) -> Value {
        let (ty, b) = (a.ty(), b.into_value(a.ty()));
        match (a.as_integer(), b.as_integer()) {
            _ if ty.is_float() => self.compute(ty, rounded("mul", ty), &[a, b]),
            (Some(a), Some(b)) => Value::of(ty, a.wrapping_mul(b)),
            (Some(_), None) => self.mul(b, a),
            (None, Some(0)) => b,
            (None, Some(1)) => a,
            (None, Some(_)) if let Some(&[first, second]) = self.factors.get(&a) => {
                let scaled = self.mul(second, b);
                self.mul(first, scaled)
            }
            (None, constant) => {
                let product = self.compute(ty, rounded("mul.lo", ty), &[a, b]);
                if constant.is_none() {
                    self.factors.insert(product, [a, b]);
                }
                product
            }
        }
    }

    /// An integer times a constant, as an `I64`. A product of 32 bits wraps, so no assembler can move the constant into it.
    pub fn mul_wide(&mut self, a: Value, b: i64) -> Value {
        if matches!(a, Value::Register(..)) && a.ty() == Ty::I32 && (2..=i32::MAX.into()).contains(&b) {
            return self.compute(Ty::I64, "mul.wide.s32", &[a, Value::of(Ty::I32, b)]);
        }
        let wide = self.convert(a, Ty::I64);
        self.mul(wide, b)
    }

    /// `a * b + c`. Floats are rounded once.
    pub fn mul_add(&mut self, a: Value, b: impl IntoValue, c: impl IntoValue) -> Value {
        let ty = a.ty();
        if ty.is_float() {
            return self.compute(ty, rounded("fma", ty), &[a, b.into_value(ty), c.into_value(ty)]);
        }
        let product = self.mul(a, b);
        self.add(product, c)
    }

    /// Integers truncate.
    pub fn div(&mut self, a: Value, b: impl IntoValue) -> Value {
        self.compute(a.ty(), rounded("div", a.ty()), &[a, b.into_value(a.ty())])
    }

    /// The quotient of integers, of which the first is not negative and the second is positive.
    pub fn quotient(&mut self, a: Value, b: impl IntoValue) -> Value {
        let (ty, b) = (a.ty(), b.into_value(a.ty()));
        match (a.as_integer(), b.as_integer()) {
            (Some(a), Some(b @ 1..)) => Value::of(ty, a / b),
            (_, Some(b @ 1..)) if b.count_ones() == 1 => self.shift_right(a, i64::from(b.ilog2())),
            // Granlund and Montgomery's multiplier. It fits the type, since the dividend leaves a bit to spare.
            (_, Some(b @ 1..)) => {
                let (width, log) = (if ty.is_64_bit() { 64 } else { 32 }, b.ilog2());
                let multiplier = (1u128 << (width + log)).div_ceil(b as u128) as i64;
                let high = self.compute(ty, format!("mul.hi.{}", unsigned(ty)), &[a, Value::of(ty, multiplier)]);
                self.shift_right(high, i64::from(log))
            }
            _ => self.compute(ty, format!("div.{}", unsigned(ty)), &[a, b]),
        }
    }

    /// The [`quotient`](Thread::quotient), and the remainder.
    pub fn div_rem(&mut self, a: Value, b: impl IntoValue) -> (Value, Value) {
        let quotient = self.quotient(a, b);
        let whole = self.mul(quotient, b);
        (quotient, self.sub(a, whole))
    }

    /// Of floats, it is NaN only if both are.
    pub fn min(&mut self, a: Value, b: impl IntoValue) -> Value {
        self.compute(a.ty(), format!("min.{}", signed(a.ty())), &[a, b.into_value(a.ty())])
    }

    /// Of floats, it is NaN only if both are.
    pub fn max(&mut self, a: Value, b: impl IntoValue) -> Value {
        self.compute(a.ty(), format!("max.{}", signed(a.ty())), &[a, b.into_value(a.ty())])
    }

    pub fn sqrt(&mut self, a: Value) -> Value {
        self.compute(a.ty(), rounded("sqrt", a.ty()), &[a])
    }

    /// A float rounded to a whole number, in one of PTX's ways: `rni`, `rzi`, `rmi` or `rpi`.
    pub fn round(&mut self, mode: &str, a: Value) -> Value {
        self.compute(a.ty(), format!("cvt.{mode}.{0}.{0}", signed(a.ty())), &[a])
    }

    pub fn unary(&mut self, op: Unary, a: Value) -> Value {
        match op {
            Unary::Sqrt => self.sqrt(a),
            Unary::Floor => self.round("rmi", a),
            Unary::Ceil => self.round("rpi", a),
            Unary::Trunc => self.round("rzi", a),
            Unary::Round => self.round("rni", a),
        }
    }

    pub fn and(&mut self, a: Value, b: impl IntoValue) -> Value {
        match (a, b.into_value(a.ty())) {
            (Value::TRUE, other) | (other, Value::TRUE) => other,
            (Value::FALSE, _) | (_, Value::FALSE) => Value::FALSE,
            (a, b) => self.logic("and", a, b),
        }
    }

    pub fn or(&mut self, a: Value, b: impl IntoValue) -> Value {
        self.logic("or", a, b.into_value(a.ty()))
    }

    pub fn xor(&mut self, a: Value, b: impl IntoValue) -> Value {
        match (a, b.into_value(a.ty())) {
            (other, Value::TRUE) => self.not(other),
            (a, b) => self.logic("xor", a, b),
        }
    }

    pub fn not(&mut self, a: Value) -> Value {
        match a {
            Value::Immediate(Ty::Bool, truth) => Value::Immediate(Ty::Bool, truth ^ 1),
            _ => self.compute(a.ty(), format!("not.{}", bits(a.ty())), &[a]),
        }
    }

    /// The upper 16 bits of a word.
    pub fn high_half(&mut self, word: Value) -> Value {
        let half = self.shift_right(word, 16);
        self.high_halves.insert(half, word);
        half
    }

    /// A word with `half` in its upper 16 bits. The assembler does not see that two shifts by 16 are one mask.
    pub fn as_high_half(&mut self, half: Value) -> Value {
        match self.high_halves.get(&half) {
            Some(&word) => self.and(word, -1 << 16),
            None => self.shift_left(half, 16),
        }
    }

    fn logic(&mut self, name: &str, a: Value, b: Value) -> Value {
        let operands = [a, b].map(Value::as_bits);
        self.compute(a.ty(), format!("{name}.{}", bits(a.ty())), &operands)
    }

    /// An amount is an `I32`. One of the width or more shifts everything out.
    pub fn shift_left(&mut self, a: Value, by: impl IntoValue) -> Value {
        match by.into_value(Ty::I32).as_integer() {
            Some(by @ 0..32) if self.factors.contains_key(&a) => self.mul(a, 1i64 << by),
            _ => self.shift(format!("shl.{}", bits(a.ty())), a, by),
        }
    }

    /// Shifts zeros in.
    pub fn shift_right(&mut self, a: Value, by: impl IntoValue) -> Value {
        self.shift(format!("shr.{}", unsigned(a.ty())), a, by)
    }

    /// Shifts the sign in.
    pub fn shift_right_signed(&mut self, a: Value, by: impl IntoValue) -> Value {
        self.shift(format!("shr.{}", signed(a.ty())), a, by)
    }

    fn shift(&mut self, opcode: String, a: Value, by: impl IntoValue) -> Value {
        let by = by.into_value(Ty::I32);
        if by.as_integer() == Some(0) { a } else { self.compute(a.ty(), opcode, &[a, by]) }
    }

    /// Integers are signed. Of floats, only `Ne` holds for NaN.
    pub fn compare(&mut self, op: CompareOp, a: Value, b: impl IntoValue) -> Value {
        let (ty, b) = (a.ty(), b.into_value(a.ty()));
        let (name, holds): (_, fn(&i64, &i64) -> bool) = match op {
            CompareOp::Eq => ("eq", i64::eq),
            CompareOp::Ne => (if ty.is_float() { "neu" } else { "ne" }, i64::ne),
            CompareOp::Lt => ("lt", i64::lt),
            CompareOp::Le => ("le", i64::le),
            CompareOp::Gt => ("gt", i64::gt),
            CompareOp::Ge => ("ge", i64::ge),
        };
        match a.as_integer().zip(b.as_integer()) {
            Some((a, b)) => Value::of(Ty::Bool, i64::from(holds(&a, &b))),
            None => self.compute(Ty::Bool, format!("setp.{name}.{}", signed(ty)), &[a, b]),
        }
    }

    pub fn select(&mut self, holds: Value, a: impl IntoValue, b: Value) -> Value {
        let (ty, a) = (b.ty(), a.into_value(b.ty()));
        match (holds, ty) {
            (Value::TRUE, _) => a,
            (Value::FALSE, _) => b,
            (_, Ty::Bool) => {
                let fails = self.not(holds);
                let (first, second) = (self.and(holds, a), self.and(fails, b));
                self.or(first, second)
            }
            _ => self.compute(ty, format!("selp.{}", signed(ty)), &[a, b, holds]),
        }
    }

    /// Between number types. Integers are signed, and a float becomes one by truncating and saturating.
    pub fn convert(&mut self, a: Value, ty: Ty) -> Value {
        let rounding = match (a.ty(), ty) {
            (from, to) if from == to => return a,
            (Ty::I32 | Ty::I64, Ty::I32 | Ty::I64) if let Some(number) = a.as_integer() => {
                return Value::of(ty, number);
            }
            (Ty::I32 | Ty::I64, Ty::I32 | Ty::I64) | (Ty::F32, Ty::F64) => "",
            (_, Ty::F32 | Ty::F64) => ".rn",
            _ => ".rzi",
        };
        self.compute(ty, format!("cvt{rounding}.{}.{}", signed(ty), signed(a.ty())), &[a])
    }
}

impl Value {
    /// The same bits, as an integer if they are a float's.
    pub fn as_bits(self) -> Value {
        match self.ty() {
            Ty::F32 => self.bitcast(Ty::I32),
            Ty::F64 => self.bitcast(Ty::I64),
            Ty::Bool | Ty::I32 | Ty::I64 => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_constant_multiplies_a_factor_and_never_a_product() {
        let mut thread = Thread::default();
        let [a, b] = [(); 2].map(|()| thread.register(Ty::I32));
        let (product, scaled) = (thread.mul(a, b), thread.mul(b, 4));
        let expected = thread.mul(a, scaled);
        assert_eq!(thread.mul(product, 4), expected);
        assert_eq!(thread.mul(Value::of(Ty::I32, 4), product), expected);
        assert_eq!(thread.shift_left(product, 2), expected);
    }
}
