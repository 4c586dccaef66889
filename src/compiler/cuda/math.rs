//! The math library as functions of the thread IR, which kernels call.

use std::cell::RefCell;
use std::mem::take;

use super::thread::{Flow, Function, Space, Thread, Ty, Value, Variable};
use crate::compiler::kernel::Shift;
use crate::compiler::kernel::math::{self, Formula, Machine, Operation, Slot};
use crate::program::MathFn;

pub(super) fn define(name: MathFn) -> Function {
    match name {
        MathFn::Powi => function::<2>(name, Ty::I64),
        MathFn::Pow | MathFn::Fmod | MathFn::Atan2 | MathFn::Hypot | MathFn::LogAddExp => function::<2>(name, Ty::F64),
        _ => function::<1>(name, Ty::F64),
    }
}

fn function<const ARITY: usize>(name: MathFn, ty: Ty) -> Function {
    Function::new::<ARITY>(ty, |thread, arguments| {
        let writer = Writer::default();
        writer.lend(thread, || writer.value(math::write(&writer, name, &arguments.map(|own| writer.slot(own)))))
    })
}

/// Writes a formula into a thread.
#[derive(Default)]
struct Writer {
    thread: RefCell<Thread>,
    /// The value of each slot.
    values: RefCell<Vec<Value>>,
}

impl Writer {
    /// Keeps `thread`, where the formula finds it, while `body` runs.
    fn lend<T>(&self, thread: &mut Thread, body: impl FnOnce() -> T) -> T {
        self.thread.replace(take(thread));
        let result = body();
        *thread = self.thread.take();
        result
    }

    /// Gives the thread to `statement`, which lends it back for its own body.
    fn nest(&self, statement: impl FnOnce(&mut Thread)) {
        let mut thread = self.thread.take();
        statement(&mut thread);
        self.thread.replace(thread);
    }

    fn when(&self, holds: Slot, body: impl FnOnce()) {
        self.nest(|thread| thread.when(self.value(holds), |thread| self.lend(thread, body)));
    }

    fn slot(&self, value: Value) -> Slot {
        let mut values = self.values.borrow_mut();
        values.push(value);
        Slot { number: values.len() - 1, ty: value.ty() }
    }

    fn value(&self, slot: Slot) -> Value {
        self.values.borrow()[slot.number]
    }

    fn variable(&self, initial: Value) -> Variable {
        self.thread.borrow_mut().variable(initial)
    }

    fn get(&self, variables: &[Variable]) -> Vec<Slot> {
        variables.iter().map(|&variable| self.slot(self.thread.borrow_mut().get(variable))).collect()
    }

    fn set(&self, variables: &[Variable], slots: &[Slot]) {
        for (&variable, &new) in variables.iter().zip(slots) {
            self.thread.borrow_mut().set(variable, self.value(new));
        }
    }
}

impl Machine for Writer {
    fn constant(&self, ty: Ty, bits: u64) -> Slot {
        self.slot(Value::of(ty, bits.cast_signed()))
    }

    fn apply(&self, operation: Operation, operands: &[Slot], ty: Ty) -> Slot {
        let [a, b, c] = [0, 1, 2].map(|number| self.value(operands[number.min(operands.len() - 1)]));
        let mut thread = self.thread.borrow_mut();
        self.slot(match operation {
            Operation::Add => thread.add(a, b),
            Operation::Sub => thread.sub(a, b),
            Operation::Mul => thread.mul(a, b),
            Operation::Div => thread.div(a, b),
            Operation::MulAdd => thread.mul_add(a, b, c),
            Operation::Neg => thread.compute(ty, "neg.f64", &[a]),
            Operation::Abs => thread.compute(ty, "abs.f64", &[a]),
            Operation::Unary(op) => thread.unary(op, a),
            Operation::Min => thread.min(a, b),
            Operation::Max => thread.max(a, b),
            Operation::And => thread.and(a, b),
            Operation::Or => thread.or(a, b),
            Operation::Xor => thread.xor(a, b),
            Operation::Not => thread.not(a),
            Operation::Shift(Shift::Left) => thread.shift_left(a, b),
            Operation::Shift(Shift::Logical) => thread.shift_right(a, b),
            Operation::Shift(Shift::Arithmetic) => thread.shift_right_signed(a, b),
            Operation::Compare(op) => thread.compare(op, a, b),
            Operation::Select => thread.select(a, b, c),
            Operation::Convert => thread.convert(a, ty),
            Operation::Bitcast => a.bitcast(ty),
            Operation::Scale => c,
            Operation::MulHigh => thread.compute(ty, "mul.hi.u64", &[a, b]),
            Operation::Below => thread.compute(ty, "setp.lt.u64", &[a, b]),
            Operation::LookUp(name, words) => {
                let (offset, table) = (thread.mul(a, 8), thread.table(name, words));
                let address = thread.add(offset, table);
                thread.load_one(Space::Constant.at(address), ty)
            }
        })
    }

    fn call(&self, function: MathFn, arguments: &[Slot]) -> Slot {
        let arguments: Vec<Value> = arguments.iter().map(|&argument| self.value(argument)).collect();
        self.slot(self.thread.borrow_mut().call(function, &arguments))
    }

    fn branch(&self, holds: Slot, count: usize, then: Formula<'_>, otherwise: Formula<'_>) -> Vec<Slot> {
        let results: Vec<Variable> = (0..count).map(|_| self.variable(Value::of(Ty::F64, 0.0))).collect();
        self.when(holds, || self.set(&results, &then(&[])));
        self.when(self.apply(Operation::Not, &[holds], Ty::Bool), || self.set(&results, &otherwise(&[])));
        self.get(&results)
    }

    fn iterate(&self, state: &[Slot], _: usize, carries_on: Formula<'_>, step: Formula<'_>) -> Vec<Slot> {
        let variables: Vec<Variable> = state.iter().map(|&initial| self.variable(self.value(initial))).collect();
        let enters = carries_on(state)[0];
        let body = || {
            let next = step(&self.get(&variables));
            self.set(&variables, &next);
            self.value(carries_on(&next)[0])
        };
        self.when(enters, || self.nest(|thread| thread.repeat(|thread| self.lend(thread, body))));
        self.get(&variables)
    }

    fn defer(&self, _: Slot) -> bool {
        false
    }
}
