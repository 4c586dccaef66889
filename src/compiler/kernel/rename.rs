//! Instructions and effects with other values as their operands.

use super::{Access, Effect, Inst, Value};
use crate::base::{Atom, Expr, Symbol};

type Renaming<'a> = &'a dyn Fn(Value) -> Value;

impl Inst {
    pub fn renamed(&self, new: Renaming<'_>) -> Inst {
        match *self {
            Inst::Const(_) | Inst::Partial(_) => self.clone(),
            Inst::Index(ref index) => Inst::Index(renamed(index, new)),
            Inst::Load(ref access) => Inst::Load(access.renamed(new)),
            Inst::Unary(op, a) => Inst::Unary(op, new(a)),
            Inst::Binary(op, a, b) => Inst::Binary(op, new(a), new(b)),
            Inst::Compare(op, a, b) => Inst::Compare(op, new(a), new(b)),
            Inst::Select(holds, a, b) => Inst::Select(new(holds), new(a), new(b)),
            Inst::MulAdd(a, b, c) => Inst::MulAdd(new(a), new(b), new(c)),
            Inst::Shift(shift, a, by) => Inst::Shift(shift, new(a), by),
            Inst::Convert(a) => Inst::Convert(new(a)),
            Inst::Bitcast(a) => Inst::Bitcast(new(a)),
            Inst::Scale { value, exponent, spelled_out } => {
                Inst::Scale { value: new(value), exponent: new(exponent), spelled_out: new(spelled_out) }
            }
            Inst::Call(function, ref arguments) => Inst::Call(function, arguments.iter().copied().map(new).collect()),
            Inst::Patch { usual, irregular, function, ref arguments } => {
                let arguments = arguments.iter().copied().map(new).collect();
                Inst::Patch { usual: new(usual), irregular: new(irregular), function, arguments }
            }
            Inst::Native(op, a) => Inst::Native(op, new(a)),
        }
    }
}

impl Effect {
    pub fn renamed(&self, new: Renaming<'_>) -> Effect {
        match *self {
            Effect::Store(ref access, value) => Effect::Store(access.renamed(new), new(value)),
            Effect::Fold { number, op, next, ref result } => {
                Effect::Fold { number, op, next: new(next), result: result.clone() }
            }
            Effect::Require { holds, culprit } => Effect::Require { holds: new(holds), culprit: new(culprit) },
            Effect::Carry { initial, next, total, by_blocks } => Effect::Carry {
                initial,
                next: new(next),
                total: total.map(new),
                by_blocks: by_blocks.map(|(op, running)| (op, new(running))),
            },
            Effect::Doubt(value) => Effect::Doubt(new(value)),
        }
    }
}

impl Access {
    fn renamed(&self, new: Renaming<'_>) -> Access {
        Access { offset: renamed(&self.offset, new), ..*self }
    }
}

fn renamed(offset: &Expr, new: Renaming<'_>) -> Expr {
    let mut loaded = Vec::new();
    offset.any_atom(&mut |atom| {
        if let Atom::Var { symbol: old @ Symbol::Loaded(value), min, max } = atom {
            loaded.push((*old, Expr::variable(Symbol::Loaded(new(Value(*value)).0), *min, max.clone())));
        }
        false
    });
    if loaded.is_empty() {
        return offset.clone();
    }
    // One value may index two axes, and then has the bounds of each. Any of them holds.
    offset.substitute(&|symbol| loaded.iter().find(|(old, _)| *old == symbol).map(|(_, new)| new.clone()))
}
