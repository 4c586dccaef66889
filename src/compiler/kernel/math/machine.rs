//! [`Machine`]: what a formula needs of the code that it is written into.

use crate::compiler::kernel::{Shift, Ty, Unary};
use crate::graph::CompareOp;
use crate::program::MathFn;

/// A value, by the number that its machine has given it.
#[derive(Clone, Copy)]
pub(in crate::compiler) struct Slot {
    pub number: usize,
    pub ty: Ty,
}

/// Each rounds once. Its operands have one type, unless it says otherwise.
#[derive(Clone, Copy)]
pub(in crate::compiler) enum Operation {
    Add,
    Sub,
    Mul,
    Div,
    MulAdd,
    Neg,
    Abs,
    Unary(Unary),
    /// Of floats, it is NaN only if both are.
    Min,
    /// Of floats, it is NaN only if both are.
    Max,
    And,
    Or,
    Xor,
    Not,
    /// By an `I32`.
    Shift(Shift),
    Compare(CompareOp),
    /// The second operand where the first, a `Bool`, holds, and else the third.
    Select,
    /// Between `I64` and `F64`, only of whole numbers below `2^51` in size.
    Convert,
    Bitcast,
    /// The first operand times 2 to the second. A machine with no instruction for that gives the third, which is the same.
    Scale,
    /// The high word of the product of unsigned integers. Only what a machine may [defer](Machine::defer) uses it.
    MulHigh,
    /// Compares integers as unsigned. Only what a machine may defer uses it.
    Below,
    /// The word at an index of the table with this name. Only what a machine may defer uses it.
    LookUp(&'static str, &'static [u64]),
}

/// Code that is written only when it is asked for, from the values that it is given to those that it gives.
pub(in crate::compiler) type Formula<'a> = &'a mut dyn FnMut(&[Slot]) -> Vec<Slot>;

/// A GPU's thread, which can branch and loop, or a CPU's vector lane, which cannot, but has a library to fall back on.
pub(in crate::compiler) trait Machine {
    fn constant(&self, ty: Ty, bits: u64) -> Slot;

    /// The result has the type `ty`.
    fn apply(&self, operation: Operation, operands: &[Slot], ty: Ty) -> Slot;

    fn call(&self, function: MathFn, arguments: &[Slot]) -> Slot;

    /// What `then` gives where `holds`, and what `otherwise` gives elsewhere. Each gives `count` of `F64`.
    fn branch(&self, holds: Slot, count: usize, then: Formula<'_>, otherwise: Formula<'_>) -> Vec<Slot>;

    /// Replaces `state` with its `step` for as long as it `carries_on`. That is seldom more than `usual_steps` times.
    fn iterate(&self, state: &[Slot], usual_steps: usize, carries_on: Formula<'_>, step: Formula<'_>) -> Vec<Slot>;

    /// Leaves the whole function to a library where `holds`, if the machine has one. Returns whether it has.
    fn defer(&self, holds: Slot) -> bool;
}
