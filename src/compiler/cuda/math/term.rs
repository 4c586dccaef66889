//! Values of the thread IR with operators, so that a formula reads as one.

use std::cell::RefCell;
use std::{mem, ops};

use crate::compiler::cuda::thread::{Flow, Function, IntoValue, Space, Thread, Ty, Value, Variable};
use crate::graph::CompareOp;
use crate::program::MathFn;

/// An `F64`, an `I64` or a `Bool`, and the thread to which operations on it are added. Each operator rounds once.
#[derive(Clone, Copy)]
pub(super) struct Term<'t> {
    thread: &'t RefCell<Thread>,
    value: Value,
}

/// [`Function::new`], for a `body` of terms.
pub(super) fn function<const ARITY: usize>(ty: Ty, body: impl FnOnce([Term; ARITY]) -> Term) -> Function {
    Function::new(ty, |thread, arguments| {
        let cell = RefCell::default();
        lend(thread, &cell, || body(arguments.map(|value| Term { thread: &cell, value })).value)
    })
}

/// Keeps `thread` in `cell`, where terms find it, while `body` runs.
fn lend<T>(thread: &mut Thread, cell: &RefCell<Thread>, body: impl FnOnce() -> T) -> T {
    cell.replace(mem::take(thread));
    let result = body();
    *thread = cell.take();
    result
}

impl IntoValue for Term<'_> {
    fn into_value(self, ty: Ty) -> Value {
        self.value.into_value(ty)
    }
}

macro_rules! methods {
    ($($name:ident($($operand:ident),*) = $method:ident($($setting:expr)?);)*) => {$(
        pub fn $name(self, $($operand: impl IntoValue),*) -> Self {
            self.build(|thread| thread.$method($($setting,)? self.value, $($operand),*))
        }
    )*};
}

impl<'t> Term<'t> {
    methods! {
        mul_add(factor, term) = mul_add();
        min(other) = min();
        max(other) = max();
        sqrt() = sqrt();
        round_ties_even() = round("rni");
        trunc() = round("rzi");
        shift_right_signed(amount) = shift_right_signed();
        eq(other) = compare(CompareOp::Eq);
        ne(other) = compare(CompareOp::Ne);
        lt(other) = compare(CompareOp::Lt);
        le(other) = compare(CompareOp::Le);
        gt(other) = compare(CompareOp::Gt);
        ge(other) = compare(CompareOp::Ge);
    }

    /// A constant of this one's type.
    pub fn constant(self, number: impl IntoValue) -> Self {
        self.with(number.into_value(self.value.ty()))
    }

    pub fn convert(self, ty: Ty) -> Self {
        self.build(|thread| thread.convert(self.value, ty))
    }

    pub fn bitcast(self, ty: Ty) -> Self {
        self.with(self.value.bitcast(ty))
    }

    pub fn abs(self) -> Self {
        self.build(|thread| thread.compute(Ty::F64, "abs.f64", &[self.value]))
    }

    /// The high word of the product of unsigned integers.
    pub fn mul_high(self, other: Self) -> Self {
        self.build(|thread| thread.compute(Ty::I64, "mul.hi.u64", &[self.value, other.value]))
    }

    /// Compares integers as unsigned.
    pub fn below(self, other: Self) -> Self {
        self.build(|thread| thread.compute(Ty::Bool, "setp.lt.u64", &[self.value, other.value]))
    }

    /// The word of a table at this index.
    pub fn look_up(self, name: &'static str, words: &'static [u64]) -> Self {
        let address = self * 8 + self.build(|thread| thread.table(name, words));
        self.build(|thread| thread.load_one(Space::Constant.at(address.value), Ty::I64))
    }

    /// Calls a function of the library, with this as the first argument.
    pub fn call(self, function: MathFn, others: &[Self]) -> Self {
        let arguments: Vec<Value> = [self].iter().chain(others).map(|argument| argument.value).collect();
        self.build(|thread| thread.call(function, &arguments))
    }

    /// This, but `other` where `holds`. Both are computed.
    pub fn except(self, holds: Self, other: impl IntoValue) -> Self {
        self.build(|thread| thread.select(holds.value, other, self.value))
    }

    /// The floats of `then` where this holds, and those of `otherwise` elsewhere. Only one of the two runs.
    pub fn branch<const N: usize>(
        self,
        then: impl FnOnce() -> [Self; N],
        otherwise: impl FnOnce() -> [Self; N],
    ) -> [Self; N] {
        let results = [self.with(Value::of(Ty::F64, 0.0)); N].map(Term::variable);
        self.when(|| self.set(results, then()));
        (!self).when(|| self.set(results, otherwise()));
        self.get(results)
    }

    /// Replaces `state` with its `step` for as long as it `carries_on`.
    pub fn iterate<const N: usize>(
        state: [Self; N],
        carries_on: impl Fn([Self; N]) -> Self,
        step: impl FnOnce([Self; N]) -> [Self; N],
    ) -> [Self; N] {
        let (variables, enters) = (state.map(Term::variable), carries_on(state));
        let body = || {
            let next = step(enters.get(variables));
            enters.set(variables, next);
            carries_on(next).value
        };
        enters.when(|| enters.nest(|thread| thread.repeat(|thread| lend(thread, enters.thread, body))));
        enters.get(variables)
    }

    fn when(self, body: impl FnOnce()) {
        self.nest(|thread| thread.when(self.value, |thread| lend(thread, self.thread, body)));
    }

    /// Takes the thread out of its cell for `statement`, which lends it back for its own body.
    fn nest(self, statement: impl FnOnce(&mut Thread)) {
        let mut thread = self.thread.take();
        statement(&mut thread);
        self.thread.replace(thread);
    }

    fn variable(self) -> Variable {
        self.thread.borrow_mut().variable(self.value)
    }

    fn get<const N: usize>(self, variables: [Variable; N]) -> [Self; N] {
        variables.map(|variable| self.build(|thread| thread.get(variable)))
    }

    fn set<const N: usize>(self, variables: [Variable; N], values: [Self; N]) {
        for (variable, new) in variables.into_iter().zip(values) {
            self.thread.borrow_mut().set(variable, new.value);
        }
    }

    fn build(self, instruction: impl FnOnce(&mut Thread) -> Value) -> Self {
        self.with(instruction(&mut self.thread.borrow_mut()))
    }

    fn with(self, value: Value) -> Self {
        Term { value, ..self }
    }
}

macro_rules! operators {
    ($($trait:ident $name:ident = $method:ident $(, also for $left:ty)?;)*) => {$(
        impl<Right: IntoValue> ops::$trait<Right> for Term<'_> {
            type Output = Self;

            fn $name(self, right: Right) -> Self {
                self.build(|thread| thread.$method(self.value, right))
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
    Add add = add, also for f64;
    Sub sub = sub, also for f64;
    Mul mul = mul, also for f64;
    Div div = div, also for f64;
    BitAnd bitand = and;
    BitOr bitor = or;
    BitXor bitxor = xor;
    Shl shl = shift_left;
    Shr shr = shift_right;
}

impl ops::Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        match self.value.ty() {
            Ty::F64 => self.build(|thread| thread.compute(Ty::F64, "neg.f64", &[self.value])),
            _ => self.constant(0) - self,
        }
    }
}

impl ops::Not for Term<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.build(|thread| thread.not(self.value))
    }
}
