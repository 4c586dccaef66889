//! The thread IR: what one thread of a GPU does, as typed registers and PTX's own instructions.
//!
//! A [`Thread`] is built once, in order. Each [`Value`] is assigned once, and equal pure instructions share one, so an
//! emitter may ask for the same thing twice and keep no table of its own. What changes in a loop is a [`Variable`].

mod arithmetic;
mod collective;
mod control;
mod hopper;
mod memory;
mod print;

use std::collections::BTreeMap;
use std::mem::take;

pub(super) use control::Flow;
pub(super) use hopper::{Factor, SharedFactor};
pub(super) use memory::{Address, Space};
pub(super) use print::Function;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub(super) use crate::compiler::kernel::Ty;
use crate::program::MathFn;

/// The threads that run each instruction together.
pub(super) const WARP: i64 = 32;

/// Registers hold bits, so a register of 32 or 64 of them may be read as either type of that width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    Register(Ty, u32),
    /// Its bits. Those of a true `Bool` are 1.
    Immediate(Ty, u64),
}

/// A register that is assigned more than once.
#[derive(Clone, Copy)]
pub(super) struct Variable(Value);

/// A value, or a number that takes the type of the value beside it.
pub(super) trait IntoValue: Copy {
    fn into_value(self, ty: Ty) -> Value;
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Operand {
    Value(Value),
    Vector(SmallVec<[Value; 4]>),
    Address(Value, i64),
    /// A label, a parameter, a special register, or the rest of a call.
    Text(String),
}

enum Statement {
    Instruction { guard: Option<Value>, opcode: String, operands: Vec<Operand> },
    Label(Label),
}

#[derive(Clone, Copy)]
struct Label(u32);

/// An instruction whose results depend on nothing but its operands.
type Pure = (String, Vec<Operand>);

/// The body of a kernel, or of a function that kernels call.
#[derive(Default)]
pub(super) struct Thread {
    /// What runs before all the other statements, however late it was asked for.
    prologue: Vec<Statement>,
    statements: Vec<Statement>,
    /// How many there are of predicates, of 32 bits and of 64.
    registers: [u32; 3],
    labels: u32,
    /// The results of the pure instructions that run on every way to the end of the statements.
    known: FxHashMap<Pure, SmallVec<[Value; 4]>>,
    /// For each open branch or loop, what it has added to `known`.
    scopes: Vec<Vec<Pure>>,
    /// The two registers of which each integer product was made.
    factors: FxHashMap<Value, [Value; 2]>,
    /// The register and the constant of which each integer sum with a constant was made.
    addends: FxHashMap<Value, (Value, i64)>,
    /// The word of which each high half was taken.
    high_halves: FxHashMap<Value, Value>,
    callees: Vec<MathFn>,
    /// How many tensor maps follow its other parameters.
    tensor_maps: usize,
    /// How many of its blocks must fit on a multiprocessor, if that is to limit its registers.
    resident_blocks: Option<i64>,
    tables: BTreeMap<&'static str, &'static [u64]>,
}

impl Value {
    pub const TRUE: Value = Value::Immediate(Ty::Bool, 1);
    pub const FALSE: Value = Value::Immediate(Ty::Bool, 0);

    pub fn of(ty: Ty, number: impl IntoValue) -> Value {
        number.into_value(ty)
    }

    pub fn ty(self) -> Ty {
        let (Value::Register(ty, _) | Value::Immediate(ty, _)) = self;
        ty
    }

    /// The same bits, as another type of their width.
    pub fn bitcast(self, ty: Ty) -> Value {
        debug_assert_eq!(self.ty().is_64_bit(), ty.is_64_bit());
        match self {
            Value::Register(_, number) => Value::Register(ty, number),
            Value::Immediate(_, bits) => Value::Immediate(ty, bits),
        }
    }

    /// The number, if it is an integer that is known now.
    pub fn as_integer(self) -> Option<i64> {
        match self {
            Value::Immediate(Ty::I32, bits) => Some((bits as i32).into()),
            Value::Immediate(Ty::I64, bits) => Some(bits as i64),
            _ => None,
        }
    }
}

impl IntoValue for Value {
    fn into_value(self, ty: Ty) -> Value {
        debug_assert_eq!(self.ty(), ty);
        self
    }
}

impl IntoValue for f64 {
    fn into_value(self, ty: Ty) -> Value {
        debug_assert!(ty.is_float());
        Value::Immediate(ty, if ty == Ty::F32 { (self as f32).to_bits().into() } else { self.to_bits() })
    }
}

/// Beside a float, an integer stands for its bits.
impl IntoValue for i64 {
    fn into_value(self, ty: Ty) -> Value {
        match ty {
            Ty::Bool => Value::Immediate(ty, (self != 0).into()),
            Ty::I32 | Ty::F32 => Value::Immediate(ty, (self as u32).into()),
            Ty::I64 | Ty::F64 => Value::Immediate(ty, self as u64),
        }
    }
}

impl Thread {
    /// A register that nothing has assigned yet.
    pub fn register(&mut self, ty: Ty) -> Value {
        let count = &mut self.registers[print::bank(ty)];
        *count += 1;
        Value::Register(ty, *count - 1)
    }

    /// The result of an instruction that depends only on `operands`.
    pub fn compute(&mut self, ty: Ty, opcode: impl Into<String>, operands: &[Value]) -> Value {
        let operands = operands.iter().map(|&operand| Operand::Value(self.as_operand(operand))).collect();
        self.pure(ty, 1, (opcode.into(), operands))[0]
    }

    /// Adds what `build` does to the start of the kernel. It must use no value that it has not made itself.
    pub fn at_start<T>(&mut self, build: impl FnOnce(&mut Thread) -> T) -> T {
        let (statements, known, scopes) = (take(&mut self.statements), take(&mut self.known), take(&mut self.scopes));
        let value = build(self);
        self.prologue.append(&mut self.statements);
        (self.statements, self.known, self.scopes) = (statements, known, scopes);
        value
    }

    /// Has the assembler use as many registers as let so many `blocks` share a multiprocessor, and no more.
    pub fn plan_for_resident(&mut self, blocks: i64) {
        self.resident_blocks = Some(blocks);
    }

    /// PTX has no immediate predicates.
    fn as_operand(&mut self, value: Value) -> Value {
        match value {
            Value::Immediate(Ty::Bool, bits) => {
                self.compute(Ty::Bool, "setp.ne.s32", &[Value::Immediate(Ty::I32, bits), Value::of(Ty::I32, 0)])
            }
            _ => value,
        }
    }

    fn pure(&mut self, ty: Ty, count: usize, instruction: Pure) -> SmallVec<[Value; 4]> {
        if let Some(results) = self.known.get(&instruction) {
            return results.iter().map(|result| result.bitcast(ty)).collect();
        }
        let results: SmallVec<[Value; 4]> = (0..count).map(|_| self.register(ty)).collect();
        let (opcode, operands) = instruction.clone();
        self.emit(opcode, [Operand::list(&results)].into_iter().chain(operands).collect());
        if let Some(scope) = self.scopes.last_mut() {
            scope.push(instruction.clone());
        }
        self.known.insert(instruction, results.clone());
        results
    }

    fn emit(&mut self, opcode: impl Into<String>, operands: Vec<Operand>) {
        self.emit_if(Value::TRUE, opcode, operands);
    }

    fn emit_if(&mut self, holds: Value, opcode: impl Into<String>, operands: Vec<Operand>) {
        if holds != Value::FALSE {
            let guard = (holds != Value::TRUE).then_some(holds);
            self.statements.push(Statement::Instruction { guard, opcode: opcode.into(), operands });
        }
    }
}

impl Operand {
    /// One value, or several as a vector.
    fn list(values: &[Value]) -> Operand {
        if let [only] = values { Operand::Value(*only) } else { Operand::Vector(values.into()) }
    }
}
