//! Values with operators, so that a formula reads as one.

use std::ops;

use super::machine::{Machine, Operation, Slot};
use crate::compiler::kernel::{Shift, Ty, Unary};
use crate::graph::CompareOp;
use crate::program::MathFn;

/// A value, and the machine to which operations on it are added. Each operator rounds once.
#[derive(Clone, Copy)]
pub(super) struct Term<'t> {
    pub machine: &'t dyn Machine,
    pub slot: Slot,
}

/// A term, or a number that takes the type of the term beside it.
pub(super) trait IntoValue: Copy {
    fn into_slot(self, machine: &dyn Machine, ty: Ty) -> Slot;
}

impl IntoValue for Term<'_> {
    fn into_slot(self, _: &dyn Machine, ty: Ty) -> Slot {
        debug_assert_eq!(self.slot.ty, ty);
        self.slot
    }
}

impl IntoValue for f64 {
    fn into_slot(self, machine: &dyn Machine, ty: Ty) -> Slot {
        debug_assert!(ty.is_float());
        machine.constant(ty, if ty == Ty::F32 { (self as f32).to_bits().into() } else { self.to_bits() })
    }
}

/// Beside a float, an integer stands for its bits.
impl IntoValue for i64 {
    fn into_slot(self, machine: &dyn Machine, ty: Ty) -> Slot {
        machine.constant(ty, if ty.is_64_bit() { self as u64 } else { (self as u32).into() })
    }
}

/// Methods whose operands and result all have the type of `self`.
macro_rules! methods {
    ($($name:ident($($operand:ident),*) = $operation:expr;)*) => {$(
        pub fn $name(self, $($operand: impl IntoValue),*) -> Self {
            self.apply($operation, &[self.slot, $(self.constant($operand).slot),*], self.slot.ty)
        }
    )*};
}

macro_rules! comparisons {
    ($($name:ident = $op:ident),*) => {$(
        pub fn $name(self, other: impl IntoValue) -> Self {
            self.apply(Operation::Compare(CompareOp::$op), &[self.slot, self.constant(other).slot], Ty::Bool)
        }
    )*};
}

impl<'t> Term<'t> {
    methods! {
        mul_add(factor, term) = Operation::MulAdd;
        min(other) = Operation::Min;
        max(other) = Operation::Max;
        abs() = Operation::Abs;
        sqrt() = Operation::Unary(Unary::Sqrt);
        round_ties_even() = Operation::Unary(Unary::Round);
        trunc() = Operation::Unary(Unary::Trunc);
        scaled_as(exponent, spelled_out) = Operation::Scale;
        mul_high(other) = Operation::MulHigh;
    }

    comparisons!(eq = Eq, ne = Ne, lt = Lt, le = Le, gt = Gt, ge = Ge);

    /// A constant of this one's type.
    pub fn constant(self, number: impl IntoValue) -> Self {
        self.with(number.into_slot(self.machine, self.slot.ty))
    }

    /// Between `I64` and `F64`, only of whole numbers below `2^51` in size.
    pub fn convert(self, ty: Ty) -> Self {
        self.apply(Operation::Convert, &[self.slot], ty)
    }

    pub fn bitcast(self, ty: Ty) -> Self {
        self.apply(Operation::Bitcast, &[self.slot], ty)
    }

    pub fn shift_right_signed(self, amount: i64) -> Self {
        self.shift(Shift::Arithmetic, amount)
    }

    /// Compares integers as unsigned.
    pub fn below(self, other: Self) -> Self {
        self.apply(Operation::Below, &[self.slot, other.slot], Ty::Bool)
    }

    /// The word of a table at this index.
    pub fn look_up(self, name: &'static str, words: &'static [u64]) -> Self {
        self.apply(Operation::LookUp(name, words), &[self.slot], Ty::I64)
    }

    /// Another function of the library, with this as its first argument.
    pub fn call(self, function: MathFn, others: &[Self]) -> Self {
        let arguments: Vec<Slot> = [self].iter().chain(others).map(|argument| argument.slot).collect();
        self.with(self.machine.call(function, &arguments))
    }

    /// This, but `other` where `holds`. Both are computed.
    pub fn except(self, holds: Self, other: impl IntoValue) -> Self {
        self.apply(Operation::Select, &[holds.slot, self.constant(other).slot, self.slot], self.slot.ty)
    }

    /// The floats of `then` where this holds, and those of `otherwise` elsewhere. A GPU runs only one of the two.
    pub fn branch<const N: usize>(
        self,
        mut then: impl FnMut() -> [Self; N],
        mut otherwise: impl FnMut() -> [Self; N],
    ) -> [Self; N] {
        self.terms(&self.machine.branch(self.slot, N, &mut |_| slots(then()), &mut |_| slots(otherwise())))
    }

    /// [`branch`](Term::branch), for a case that is costly and seldom met. A CPU leaves it to its library.
    pub fn rarely<const N: usize>(
        self,
        then: impl FnMut() -> [Self; N],
        mut otherwise: impl FnMut() -> [Self; N],
    ) -> [Self; N] {
        if self.machine.defer(self.slot) { otherwise() } else { self.branch(then, otherwise) }
    }

    /// Replaces `state` with its `step` for as long as it `carries_on`. A CPU leaves to its library what takes more
    /// than the `usual_steps`.
    pub fn iterate<const N: usize>(
        state: [Self; N],
        usual_steps: usize,
        carries_on: impl Fn([Self; N]) -> Self,
        step: impl Fn([Self; N]) -> [Self; N],
    ) -> [Self; N] {
        let any = state[0];
        let mut carries_on = |state: &[Slot]| slots([carries_on(any.terms(state))]);
        let mut step = |state: &[Slot]| slots(step(any.terms(state)));
        any.terms(&any.machine.iterate(&slots(state), usual_steps, &mut carries_on, &mut step))
    }

    fn shift(self, shift: Shift, amount: impl IntoValue) -> Self {
        self.apply(Operation::Shift(shift), &[self.slot, amount.into_slot(self.machine, Ty::I32)], self.slot.ty)
    }

    fn apply(self, operation: Operation, operands: &[Slot], ty: Ty) -> Self {
        self.with(self.machine.apply(operation, operands, ty))
    }

    fn terms<const N: usize>(self, slots: &[Slot]) -> [Self; N] {
        std::array::from_fn(|number| self.with(slots[number]))
    }

    fn with(self, slot: Slot) -> Self {
        Term { slot, ..self }
    }
}

fn slots<const N: usize>(terms: [Term<'_>; N]) -> Vec<Slot> {
    terms.map(|term| term.slot).into()
}

macro_rules! operators {
    ($($trait:ident $name:ident = $operation:ident $(, also for $left:ty)?;)*) => {$(
        impl<Right: IntoValue> ops::$trait<Right> for Term<'_> {
            type Output = Self;

            fn $name(self, right: Right) -> Self {
                self.apply(Operation::$operation, &[self.slot, self.constant(right).slot], self.slot.ty)
            }
        }

        $(impl<'t> ops::$trait<Term<'t>> for $left {
            type Output = Term<'t>;

            fn $name(self, right: Term<'t>) -> Term<'t> {
                ops::$trait::$name(right.constant(self), right)
            }
        })?
    )*};
}

operators! {
    Add add = Add, also for f64;
    Sub sub = Sub, also for f64;
    Mul mul = Mul, also for f64;
    Div div = Div, also for f64;
    BitAnd bitand = And;
    BitOr bitor = Or;
    BitXor bitxor = Xor;
}

impl<Amount: IntoValue> ops::Shl<Amount> for Term<'_> {
    type Output = Self;

    fn shl(self, amount: Amount) -> Self {
        self.shift(Shift::Left, amount)
    }
}

/// Shifts zeros in.
impl<Amount: IntoValue> ops::Shr<Amount> for Term<'_> {
    type Output = Self;

    fn shr(self, amount: Amount) -> Self {
        self.shift(Shift::Logical, amount)
    }
}

impl ops::Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        if self.slot.ty.is_float() {
            self.apply(Operation::Neg, &[self.slot], self.slot.ty)
        } else {
            self.constant(0) - self
        }
    }
}

impl ops::Not for Term<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.apply(Operation::Not, &[self.slot], self.slot.ty)
    }
}
