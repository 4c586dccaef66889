//! The math library in a lane of a CPU's vectors: inlined, with no branch and no loop.

use std::cell::{Cell, RefCell};

use super::float::WHOLE_ROUNDER;
use super::machine::{Formula, Machine, Operation, Slot};
use super::{for_f32, write};
use crate::base::LibraryFn;
use crate::compiler::kernel::builder::Builder;
use crate::compiler::kernel::{Binary, Dialect, Inst, Ty, Value};
use crate::program::MathFn;

impl Builder {
    /// `function` of floats or integers, in the type of its arguments.
    pub fn function(&mut self, function: MathFn, arguments: &[Value]) -> Value {
        if self.dialect.is_native() || function == MathFn::Powi {
            return self.call(function, arguments);
        }
        let lane = Lane { builder: RefCell::new(self), irregular: Cell::new(None) };
        let slots: Vec<Slot> = arguments.iter().map(|&argument| lane.slot(argument)).collect();
        let usual = value(lane.call(function, &slots));
        let Some(irregular) = lane.irregular.get() else { return usual };
        self.push(self.ty(usual), Inst::Patch { usual, irregular, function, arguments: arguments.into() })
    }

    /// Calls the library's function of f64 or of i64, and returns its result in the type of the arguments.
    pub fn call(&mut self, function: MathFn, arguments: &[Value]) -> Value {
        let own = self.ty(arguments[0]);
        let wide = if own.is_float() { Ty::F64 } else { Ty::I64 };
        let arguments = arguments.iter().map(|&argument| self.convert(argument, wide)).collect();
        let result = self.push(wide, Inst::Call(function, arguments));
        self.convert(result, own)
    }

    /// `Min` and `Max` give their second operand if either is NaN, which is wrong only if that one is.
    fn extreme_number(&mut self, op: Binary, a: Value, b: Value) -> Value {
        let picked = self.binary(op, a, b);
        if !self.ty(a).is_float() || self.bits_of(b).is_some() {
            return picked;
        }
        let nan = self.is_nan(b);
        self.select(nan, a, picked)
    }

    /// Few targets convert between `I64` and `F64` in vectors, and small whole numbers need only a sum.
    pub fn convert_whole(&mut self, x: Value, to: Ty) -> Value {
        let rounder_bits = WHOLE_ROUNDER.to_bits().cast_signed();
        match (self.ty(x), to) {
            (Ty::F64, Ty::I64) => {
                let sum = self.add(x, WHOLE_ROUNDER);
                let bits = self.bitcast(sum, to);
                self.sub(bits, rounder_bits)
            }
            (Ty::I64, Ty::F64) => {
                let bits = self.add(x, rounder_bits);
                let sum = self.bitcast(bits, to);
                self.sub(sum, WHOLE_ROUNDER)
            }
            _ => self.convert(x, to),
        }
    }
}

struct Lane<'b> {
    builder: RefCell<&'b mut Builder>,
    /// Where the formula so far has been left to the library.
    irregular: Cell<Option<Value>>,
}

fn value(slot: Slot) -> Value {
    Value::new(slot.number)
}

impl Lane<'_> {
    fn slot(&self, value: Value) -> Slot {
        Slot { number: value.index(), ty: self.builder.borrow().ty(value) }
    }

    fn build(&self, f: impl FnOnce(&mut Builder) -> Value) -> Slot {
        let built = f(&mut self.builder.borrow_mut());
        self.slot(built)
    }

    /// What `arm` gives. It leaves nothing to the library unless it `is_taken`.
    fn arm(&self, is_taken: Slot, arm: Formula<'_>) -> Vec<Slot> {
        let before = self.irregular.take();
        let results = arm(&[]);
        if let Some(within) = self.irregular.replace(before) {
            self.defer(self.build(|builder| builder.and(within, value(is_taken))));
        }
        results
    }

    fn select_each(&self, holds: Slot, then: Vec<Slot>, otherwise: &[Slot]) -> Vec<Slot> {
        then.into_iter().zip(otherwise).map(|(a, &b)| self.apply(Operation::Select, &[holds, a, b], a.ty)).collect()
    }
}

impl Machine for Lane<'_> {
    fn constant(&self, ty: Ty, bits: u64) -> Slot {
        self.build(|builder| builder.push(ty, Inst::Const(bits)))
    }

    fn apply(&self, operation: Operation, operands: &[Slot], ty: Ty) -> Slot {
        let [a, b, c] = [0, 1, 2].map(|number| value(operands[number.min(operands.len() - 1)]));
        self.build(|builder| match operation {
            Operation::Add => builder.add(a, b),
            Operation::Sub => builder.sub(a, b),
            Operation::Mul => builder.mul(a, b),
            Operation::Div => builder.div(a, b),
            Operation::MulAdd => builder.mul_add(a, b, c),
            Operation::Neg => builder.xor(a, builder.sign_bit(a)),
            Operation::Abs => builder.magnitude(a),
            Operation::Unary(op) => builder.push(ty, Inst::Unary(op, a)),
            Operation::Min => builder.extreme_number(Binary::Min, a, b),
            Operation::Max => builder.extreme_number(Binary::Max, a, b),
            Operation::And => builder.and(a, b),
            Operation::Or => builder.or(a, b),
            Operation::Xor => builder.xor(a, b),
            Operation::Not => builder.not(a),
            Operation::Shift(shift) => {
                builder.shift(shift, a, builder.bits_of(b).expect("only what is deferred shifts by a variable") as u8)
            }
            Operation::Compare(op) => builder.compare(op, a, b),
            Operation::Select => builder.select(a, b, c),
            Operation::Convert => builder.convert_whole(a, ty),
            Operation::Bitcast => builder.bitcast(a, ty),
            Operation::Scale => builder.scale_as(a, b, c),
            Operation::MulHigh | Operation::Below | Operation::LookUp(..) => unreachable!("their users are deferred"),
        })
    }

    fn call(&self, function: MathFn, arguments: &[Slot]) -> Slot {
        if arguments[0].ty == Ty::F64 {
            // Without fused multiply-add, spelling out double-double arithmetic is slower than the library's own code.
            if self.builder.borrow().dialect == Dialect::Unfused {
                let arguments: Vec<Value> = arguments.iter().copied().map(value).collect();
                return self.build(|builder| builder.call(function, &arguments));
            }
            return write(self, function, arguments);
        }
        let own: fn(&mut Builder, Value) -> Value = match function {
            MathFn::Exp => Builder::exp,
            MathFn::Log => Builder::log,
            MathFn::Log1p => Builder::log1p,
            MathFn::Library(LibraryFn::Exp2) => Builder::exp2,
            MathFn::Library(LibraryFn::Log2) => Builder::log2,
            MathFn::Library(LibraryFn::Log10) => Builder::log10,
            _ if let Some(definition) = for_f32(function) => return definition.apply(self, arguments),
            _ => {
                let widen = |&argument: &Slot| self.apply(Operation::Convert, &[argument], Ty::F64);
                let wide = self.call(function, &arguments.iter().map(widen).collect::<Vec<_>>());
                return self.apply(Operation::Convert, &[wide], Ty::F32);
            }
        };
        self.build(|builder| own(builder, value(arguments[0])))
    }

    fn branch(&self, holds: Slot, _: usize, then: Formula<'_>, otherwise: Formula<'_>) -> Vec<Slot> {
        let fails = self.apply(Operation::Not, &[holds], Ty::Bool);
        self.select_each(holds, self.arm(holds, then), &self.arm(fails, otherwise))
    }

    fn iterate(&self, state: &[Slot], usual_steps: usize, carries_on: Formula<'_>, step: Formula<'_>) -> Vec<Slot> {
        let mut state = state.to_vec();
        for _ in 0..usual_steps {
            state = self.select_each(carries_on(&state)[0], step(&state), &state);
        }
        self.defer(carries_on(&state)[0]);
        state
    }

    fn defer(&self, holds: Slot) -> bool {
        let either = |before| self.builder.borrow_mut().or(before, value(holds));
        self.irregular.set(Some(self.irregular.get().map_or(value(holds), either)));
        true
    }
}
