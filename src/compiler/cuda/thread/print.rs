//! The thread IR as PTX. It holds numbers and the compiler's own names, and no text of the user's.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use super::{Label, Operand, Statement, Thread, Ty, Value};
use crate::base::intern;
use crate::program::MathFn;
use crate::program::cuda::{ENTRY, Gpu};

/// The declaration and the prefix of each bank of registers.
const BANKS: [(&str, &str); 3] = [("pred", "%p"), ("b32", "%r"), ("b64", "%d")];

pub(super) fn bank(ty: Ty) -> usize {
    match ty {
        Ty::Bool => 0,
        Ty::I32 | Ty::F32 => 1,
        Ty::I64 | Ty::F64 => 2,
    }
}

/// A function of the math library.
pub(in crate::compiler::cuda) struct Function {
    thread: Thread,
    arity: usize,
}

impl Function {
    /// The function that gives what `body` makes of its arguments, all of which have the type `ty` of 64 bits.
    pub fn new<const ARITY: usize>(ty: Ty, body: impl FnOnce(&mut Thread, [Value; ARITY]) -> Value) -> Function {
        let mut thread = Thread::default();
        let arguments = std::array::from_fn(|number| {
            thread.pure(ty, 1, ("mov.b64".into(), vec![Operand::Text(format!("%argument{number}"))]))[0]
        });
        let result = body(&mut thread, arguments).as_bits();
        thread.emit("mov.b64", vec![Operand::Text("%result".into()), Operand::Value(result)]);
        Function { thread, arity: ARITY }
    }
}

impl Thread {
    /// A module with this as its one kernel, for blocks of so many `threads`. It has the functions that it calls,
    /// which `define` gives.
    pub fn into_module(self, gpu: Gpu, parameters: usize, threads: i64, define: fn(MathFn) -> Function) -> String {
        let (mut functions, mut tables, mut defined) = (String::new(), self.tables.clone(), Vec::new());
        self.write_callees(define, &mut defined, &mut tables, &mut functions);

        let mut text = gpu.ptx_header();
        text += ".extern .shared .align 1024 .b8 shared[];\n";
        for (name, words) in tables {
            let words: Vec<String> = words.iter().map(|word| format!("{word:#x}")).collect();
            let _ = writeln!(text, ".const .align 8 .b64 {name}[{}] = {{{}}};", words.len(), words.join(", "));
        }
        let words = (0..parameters).map(|number| format!(".param .u64 p{number}"));
        let maps = (0..self.tensor_maps).map(|number| format!(".param .align 64 .b8 m{number}[128]"));
        let parameters: Vec<String> = words.chain(maps).collect();
        let _ = writeln!(text, "{functions}.visible .entry {ENTRY}({})", parameters.join(", "));
        let _ = writeln!(text, ".maxntid {threads}, 1, 1");
        if let Some(blocks) = self.resident_blocks {
            let _ = writeln!(text, ".minnctapersm {blocks}");
        }
        let _ = writeln!(text, "{self}");
        text
    }

    /// PTX wants each function before its callers.
    fn write_callees(
        &self,
        define: fn(MathFn) -> Function,
        defined: &mut Vec<MathFn>,
        tables: &mut BTreeMap<&'static str, &'static [u64]>,
        text: &mut String,
    ) {
        for &callee in &self.callees {
            let known = defined.len();
            if intern(defined, callee) < known {
                continue;
            }
            let Function { thread, arity } = define(callee);
            thread.write_callees(define, defined, tables, text);
            tables.extend(&thread.tables);
            let arguments: Vec<String> = (0..arity).map(|number| format!(".reg .b64 %argument{number}")).collect();
            let _ =
                writeln!(text, ".func (.reg .b64 %result) math_{}({})\n{thread}", callee.name(), arguments.join(", "));
        }
    }
}

impl fmt::Display for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{{")?;
        for ((ty, prefix), count) in BANKS.iter().zip(self.registers).filter(|(_, count)| *count > 0) {
            writeln!(f, "  .reg .{ty} {prefix}<{count}>;")?;
        }
        for statement in self.prologue.iter().chain(&self.statements) {
            match statement {
                Statement::Label(label) => writeln!(f, "{label}:")?,
                Statement::Instruction { guard, opcode, operands } => {
                    f.write_str("  ")?;
                    guard.iter().try_for_each(|guard| write!(f, "@{guard} "))?;
                    f.write_str(opcode)?;
                    for (position, operand) in operands.iter().enumerate() {
                        write!(f, "{}{operand}", if position == 0 { " " } else { ", " })?;
                    }
                    writeln!(f, ";")?;
                }
            }
        }
        write!(f, "  ret;\n}}")
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Operand::Value(value) => value.fmt(f),
            Operand::Vector(values) => {
                write!(f, "{{{}}}", values.iter().map(Value::to_string).collect::<Vec<_>>().join(", "))
            }
            Operand::Address(base, 0) => write!(f, "[{base}]"),
            Operand::Address(base, offset) => write!(f, "[{base}+{offset}]"),
            Operand::Text(text) => f.write_str(text),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Value::Register(ty, number) => write!(f, "{}{number}", BANKS[bank(ty)].1),
            Value::Immediate(Ty::F32, bits) => write!(f, "0f{bits:08X}"),
            Value::Immediate(Ty::F64, bits) => write!(f, "0d{bits:016X}"),
            Value::Immediate(Ty::Bool | Ty::I32, bits) => write!(f, "{}", bits as i32),
            // The least integer has no literal in decimal, since its magnitude would be negated.
            Value::Immediate(Ty::I64, bits) if bits as i64 == i64::MIN => write!(f, "{bits:#x}"),
            Value::Immediate(Ty::I64, bits) => write!(f, "{}", bits as i64),
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "$L{}", self.0)
    }
}
