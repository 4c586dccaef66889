//! Builds a nest's straight-line code, giving equal instructions one value.

use rustc_hash::FxHashMap;

use super::{Binary, Dialect, Inst, Shift, Ty, Value};
use crate::graph::CompareOp;

#[derive(Default)]
pub(in crate::compiler) struct Builder {
    pub dialect: Dialect,
    pub insts: Vec<(Ty, Inst)>,
    known: FxHashMap<(Ty, Inst), Value>,
    /// The 16 bits that each rounded half came from, so that storing it does not round it again.
    pub half_bits: FxHashMap<(Value, crate::base::DType), Value>,
}

/// A value, or a number that takes the type of the value beside it.
pub(in crate::compiler) trait Operand: Copy {
    fn into_value(self, builder: &mut Builder, ty: Ty) -> Value;
}

impl Operand for Value {
    fn into_value(self, _: &mut Builder, _: Ty) -> Value {
        self
    }
}

impl Operand for f64 {
    fn into_value(self, builder: &mut Builder, ty: Ty) -> Value {
        debug_assert!(ty.is_float());
        builder.push(ty, Inst::Const(if ty == Ty::F32 { (self as f32).to_bits().into() } else { self.to_bits() }))
    }
}

/// Beside a float, an integer stands for its bits.
impl Operand for i64 {
    fn into_value(self, builder: &mut Builder, ty: Ty) -> Value {
        builder.push(ty, Inst::Const(if ty.is_64_bit() { self as u64 } else { (self as u32).into() }))
    }
}

macro_rules! binary_methods {
    ($($name:ident $op:ident),*) => {$(
        pub fn $name(&mut self, a: Value, b: impl Operand) -> Value {
            self.binary(Binary::$op, a, b)
        }
    )*};
}

impl Builder {
    pub fn new(dialect: Dialect) -> Builder {
        Builder { dialect, ..Builder::default() }
    }

    pub fn push(&mut self, ty: Ty, inst: Inst) -> Value {
        *self.known.entry((ty, inst)).or_insert_with_key(|inst| {
            self.insts.push(inst.clone());
            Value::new(self.insts.len() - 1)
        })
    }

    pub fn ty(&self, value: Value) -> Ty {
        self.insts[value.index()].0
    }

    pub fn constant(&mut self, ty: Ty, number: impl Operand) -> Value {
        number.into_value(self, ty)
    }

    pub fn bits_of(&self, value: Value) -> Option<u64> {
        if let Inst::Const(bits) = self.insts[value.index()].1 { Some(bits) } else { None }
    }

    pub fn binary(&mut self, op: Binary, a: Value, b: impl Operand) -> Value {
        let b = b.into_value(self, self.ty(a));
        self.push(self.ty(a), Inst::Binary(op, a, b))
    }

    binary_methods!(add Add, sub Sub, mul Mul, div Div, and And, or Or, xor Xor);

    /// `x` within `least..=most`. NaN stays NaN.
    pub fn clamp(&mut self, x: Value, least: f64, most: f64) -> Value {
        let (least, most) = (self.constant(self.ty(x), least), self.constant(self.ty(x), most));
        let x = self.binary(Binary::Max, least, x);
        self.binary(Binary::Min, most, x)
    }

    pub fn mul_add(&mut self, a: Value, b: impl Operand, c: impl Operand) -> Value {
        let ty = self.ty(a);
        let (b, c) = (b.into_value(self, ty), c.into_value(self, ty));
        self.push(ty, Inst::MulAdd(a, b, c))
    }

    pub fn shift(&mut self, shift: Shift, a: Value, by: u8) -> Value {
        self.push(self.ty(a), Inst::Shift(shift, a, by))
    }

    pub fn not(&mut self, a: Value) -> Value {
        self.xor(a, -1)
    }

    pub fn compare(&mut self, op: CompareOp, a: Value, b: impl Operand) -> Value {
        let b = b.into_value(self, self.ty(a));
        let (op, a, b, negated) = match op {
            _ if self.ty(a).is_float() => (op, a, b, false),
            CompareOp::Eq | CompareOp::Ne => (CompareOp::Eq, a, b, op == CompareOp::Ne),
            CompareOp::Gt | CompareOp::Le => (CompareOp::Gt, a, b, op == CompareOp::Le),
            CompareOp::Lt | CompareOp::Ge => (CompareOp::Gt, b, a, op == CompareOp::Ge),
        };
        let holds = self.push(Ty::Bool, Inst::Compare(op, a, b));
        if negated { self.not(holds) } else { holds }
    }

    pub fn is_nan(&mut self, a: Value) -> Value {
        self.compare(CompareOp::Ne, a, a)
    }

    pub fn select(&mut self, holds: Value, a: impl Operand, b: Value) -> Value {
        let a = a.into_value(self, self.ty(b));
        let inst = match self.insts[holds.index()].1 {
            Inst::Compare(op @ (CompareOp::Lt | CompareOp::Gt), x, y)
                if self.ty(x).is_float() && ([x, y] == [a, b] || [y, x] == [a, b]) =>
            {
                Inst::Binary(if (op == CompareOp::Lt) == (x == a) { Binary::Min } else { Binary::Max }, a, b)
            }
            Inst::Binary(Binary::Xor, fails, all) if self.bits_of(all) == Some(u32::MAX.into()) => {
                Inst::Select(fails, b, a)
            }
            _ => Inst::Select(holds, a, b),
        };
        self.push(self.ty(b), inst)
    }

    /// `then` where `a op b`, else `otherwise`.
    pub fn when(
        &mut self,
        (a, op, b): (Value, CompareOp, impl Operand),
        then: impl Operand,
        otherwise: Value,
    ) -> Value {
        let holds = self.compare(op, a, b);
        self.select(holds, then, otherwise)
    }

    /// [`Inst::Scale`], of a `value` below 2. Intel's instruction takes 200 cycles to underflow, even all the way to 0,
    /// as each masked score of attention would. So it is given 0 there.
    pub fn scale_as(&mut self, value: Value, exponent: Value, spelled_out: Value) -> Value {
        let vanishing = if self.ty(value) == Ty::F32 { -151.0 } else { -1076.0 };
        let value = self.when((exponent, CompareOp::Le, vanishing), 0.0, value);
        self.push(self.ty(value), Inst::Scale { value, exponent, spelled_out })
    }

    pub fn convert(&mut self, a: Value, ty: Ty) -> Value {
        if self.ty(a) == ty { a } else { self.push(ty, Inst::Convert(a)) }
    }

    pub fn bitcast(&mut self, a: Value, ty: Ty) -> Value {
        self.push(ty, Inst::Bitcast(a))
    }

    /// The sign bit of the float `a`'s type.
    pub fn sign_bit(&self, a: Value) -> i64 {
        if self.ty(a) == Ty::F32 { 1 << 31 } else { i64::MIN }
    }

    pub fn magnitude(&mut self, a: Value) -> Value {
        self.and(a, !self.sign_bit(a))
    }

    /// The positive float `magnitude` with the sign of `a`.
    pub fn with_sign_of(&mut self, magnitude: Value, a: Value) -> Value {
        let sign = self.and(a, self.sign_bit(a));
        self.or(magnitude, sign)
    }
}
