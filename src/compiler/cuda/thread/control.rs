//! Variables, branches, loops and calls.

use super::arithmetic::bits;
use super::{IntoValue, Label, Operand, Statement, Thread, Ty, Value, Variable};
use crate::graph::CompareOp;
use crate::program::MathFn;

impl Thread {
    pub fn variable(&mut self, initial: Value) -> Variable {
        let variable = Variable(self.register(initial.ty()));
        self.set(variable, initial);
        variable
    }

    /// What it holds now. The copy costs nothing once registers are allocated.
    pub fn get(&mut self, variable: Variable) -> Value {
        let copy = Variable(self.register(variable.0.ty()));
        self.set(copy, variable.0);
        copy.0
    }

    pub fn set(&mut self, variable: Variable, value: Value) {
        let value = self.as_operand(value.as_bits());
        self.emit(format!("mov.{}", bits(value.ty())), vec![Operand::Value(variable.0), Operand::Value(value)]);
    }

    /// Adds `a * b` to a float, with one rounding.
    pub fn accumulate(&mut self, sum: Variable, a: Value, b: Value) {
        debug_assert_eq!(sum.0.ty(), Ty::F32);
        self.emit("fma.rn.f32", [sum.0, a, b, sum.0].map(Operand::Value).into());
    }

    /// Ends the kernel for the threads in which `holds`.
    pub fn exit_if(&mut self, holds: Value) {
        self.emit_if(holds, "ret", Vec::new());
    }

    /// Calls a function of the math library, whose result has the type of its arguments.
    pub fn call(&mut self, function: MathFn, arguments: &[Value]) -> Value {
        crate::base::intern(&mut self.callees, function);
        let arguments: Vec<String> = arguments.iter().map(|&own| self.in_register(own).to_string()).collect();
        let result = self.register(if function == MathFn::Powi { Ty::I64 } else { Ty::F64 });
        self.emit(
            "call",
            vec![Operand::Text(format!("({result}), math_{}, ({})", function.name(), arguments.join(", ")))],
        );
        result
    }

    /// For the instructions that take no immediates.
    pub(super) fn in_register(&mut self, value: Value) -> Value {
        match value {
            Value::Register(..) => value,
            Value::Immediate(ty, _) => self.compute(ty, format!("mov.{}", bits(ty)), &[value.as_bits()]),
        }
    }

    fn label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels)
    }

    fn branch_unless(&mut self, holds: Value, target: Label) {
        let fails = self.not(holds);
        self.emit_if(fails, "bra", vec![Operand::Text(target.to_string())]);
    }
}

impl AsMut<Thread> for Thread {
    fn as_mut(&mut self) -> &mut Thread {
        self
    }
}

/// Branches and loops, for a thread or for whatever is building one. Only variables carry anything out of them.
pub(in crate::compiler::cuda) trait Flow: AsMut<Thread> + Sized {
    /// Runs `body` where `holds`.
    fn when(&mut self, holds: Value, body: impl FnOnce(&mut Self)) {
        match holds {
            Value::TRUE => body(self),
            Value::FALSE => {}
            _ => {
                let end = self.as_mut().label();
                self.as_mut().branch_unless(holds, end);
                scoped(self, body);
                self.as_mut().statements.push(Statement::Label(end));
            }
        }
    }

    /// Runs `body` once, and again for as long as it returns true.
    fn repeat(&mut self, body: impl FnOnce(&mut Self) -> Value) {
        let start = self.as_mut().label();
        self.as_mut().statements.push(Statement::Label(start));
        scoped(self, |own| {
            let carries_on = body(own);
            own.as_mut().emit_if(carries_on, "bra", vec![Operand::Text(start.to_string())]);
        });
    }

    /// Runs `body` for `start`, `start + step` and so on, while that is below `end`.
    fn for_each(&mut self, start: Value, end: Value, step: impl IntoValue, body: impl FnOnce(&mut Self, Value)) {
        let (counter, enters) = (self.as_mut().variable(start), self.as_mut().compare(CompareOp::Lt, start, end));
        self.when(enters, |own| {
            own.repeat(|own| {
                let position = own.as_mut().get(counter);
                body(own, position);
                let thread = own.as_mut();
                let next = thread.add(position, step);
                thread.set(counter, next);
                thread.compare(CompareOp::Lt, next, end)
            });
        });
    }
}

impl<T: AsMut<Thread>> Flow for T {}

/// What `body` computes is not known after it, since it may not have run.
fn scoped<T: AsMut<Thread>>(builder: &mut T, body: impl FnOnce(&mut T)) {
    builder.as_mut().scopes.push(Vec::new());
    body(builder);
    let thread = builder.as_mut();
    for instruction in thread.scopes.pop().expect("the scope is open") {
        thread.known.remove(&instruction);
    }
}
