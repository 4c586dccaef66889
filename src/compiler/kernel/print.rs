//! A nest as text. Loop counters are `i0` for the row, `i1` for the lane, and so on. Operands are `a0`, `a1`, ...

use std::fmt;

use super::{Access, Effect, Form, Inst, Nest, Ty, Value};

impl fmt::Display for Nest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "for each row i0")?;
        (3..).zip(&self.middle).try_for_each(|(number, extent)| write!(f, ", i{number} < {extent}"))?;
        write!(f, ", lane i1 < {}", self.lanes)?;
        match &self.form {
            Form::Map => writeln!(f, ":"),
            Form::Ordered => writeln!(f, ", in order:"),
            Form::Flat => writeln!(f, ", running on through the rows:"),
            Form::Scan => writeln!(f, ", scanning the lanes:"),
            Form::FoldAlong => writeln!(f, ", folding the lanes:"),
            Form::FoldAcross { depth } => writeln!(f, ", folding i2 < {depth}:"),
        }?;
        for (number, (ty, inst)) in self.insts.iter().enumerate() {
            writeln!(f, "  v{number}: {} = {}", name(ty), show(*ty, inst))?;
        }
        self.effects.iter().try_for_each(|effect| match effect {
            Effect::Store(access, value) => writeln!(f, "  {access} = {value}"),
            Effect::Fold { number, op, next, result } => {
                writeln!(f, "  partial {number} = {next}, whose {} goes to {result}", name(op))
            }
            Effect::Require { holds, culprit } => writeln!(f, "  fail with {culprit} unless {holds}"),
            Effect::Carry { next, total: None, .. } => writeln!(f, "  partial 0 = {next}"),
            Effect::Carry { next, total: Some(total), .. } => {
                writeln!(f, "  partial 0 = {next}, and after each group partial 1 = {total}")
            }
            Effect::Doubt(value) => writeln!(f, "  doubt {value}"),
        })
    }
}

fn name(variant: &impl fmt::Debug) -> String {
    format!("{variant:?}").to_ascii_lowercase()
}

fn show(ty: Ty, inst: &Inst) -> String {
    let op = match inst {
        Inst::Const(bits) => {
            return match ty {
                Ty::F32 => format!("{:?}", f32::from_bits(*bits as u32)),
                Ty::F64 => format!("{:?}", f64::from_bits(*bits)),
                Ty::Bool | Ty::I32 => (*bits as i32).to_string(),
                Ty::I64 => (*bits as i64).to_string(),
            };
        }
        Inst::Index(index) => return index.to_string(),
        Inst::Load(access) => return access.to_string(),
        Inst::Partial(number) => return format!("partial {number}"),
        Inst::Scale { value, exponent, spelled_out } => return format!("scale {value}, {exponent}, or {spelled_out}"),
        Inst::Shift(shift, value, by) => return format!("shift({}) {value}, {by}", name(shift)),
        Inst::Unary(op, _) => name(op),
        Inst::Native(op, _) => name(op),
        Inst::Binary(op, ..) => name(op),
        Inst::Compare(op, ..) => name(op),
        Inst::Select(..) => "select".into(),
        Inst::MulAdd(..) => "mul_add".into(),
        Inst::Convert(_) => "convert".into(),
        Inst::Bitcast(_) => "bitcast".into(),
        Inst::Call(import, _) => format!("call {}", import.name()),
        Inst::Patch { function, .. } => format!("patch with {}", function.name()),
    };
    format!("{op} {}", inst.operands(true).iter().map(Value::to_string).collect::<Vec<_>>().join(", "))
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a{}.{}[{}]", self.operand, self.dtype, self.offset)
    }
}
