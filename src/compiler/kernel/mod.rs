//! The kernel IR: a loop nest around straight-line code for one lane. It says nothing of vector widths or
//! devices, and has none of the graph's narrow dtypes or transcendentals: lowering spells those out.

mod approximate;
mod body;
mod builder;
mod loops;
mod lower;
pub(super) mod math;
mod numeric;
mod print;
mod rename;
mod widen;

pub(super) use body::Body;
pub(super) use builder::Builder;
pub(super) use lower::{Lowering, lower};
use smallvec::{SmallVec, smallvec};

pub(super) use super::fuse::index::{COLUMN as LANE, ROW};
use crate::base::{DType, Expr, Symbol, id_type};
use crate::graph::{CompareOp, ReduceOp};
use crate::program::MathFn;

/// The loop that a nest of the form [`Form::FoldAcross`] folds.
pub(super) const DEPTH: Symbol = Symbol::Loop(2);

/// A running sum of floats adds so many lanes among themselves, and then each of those sums to the total before them.
/// So the groups need not wait for each other.
pub(super) const SCAN_GROUP: i64 = 8;
/// A long scan does likewise with so many lanes, so that threads can share it.
pub(super) const SCAN_BLOCK: i64 = 4096;

/// The loop whose extent is `Nest::middle[number]`.
pub(super) fn middle_loop(number: usize) -> Symbol {
    Symbol::Loop(3 + number as u32)
}

id_type! {
    /// A position in [`Nest::insts`]. An offset refers to one as `Symbol::Loaded`.
    Value
}

/// Loops over `ROW`, the middle loops and `LANE`, from the outside in. Equal nests are compiled once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Nest {
    pub middle: Vec<Expr>,
    pub lanes: Expr,
    pub form: Form,
    pub insts: Vec<(Ty, Inst)>,
    /// What each lane does once its values are computed.
    pub effects: Vec<Effect>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Form {
    Map,
    /// A map whose stores may meet, or be read back, so that a row must be done in order.
    Ordered,
    /// A map in which `LANE` runs on through the rows, so that short rows still make long loops.
    Flat,
    /// A map in which each lane is given what the one before it [carries](Effect::Carry).
    Scan,
    /// Its folds combine all the lanes.
    FoldAlong,
    /// Its folds combine each lane with itself, over `DEPTH`.
    FoldAcross {
        depth: Expr,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Ty {
    Bool,
    I32,
    I64,
    F32,
    F64,
}

/// An element of one of the nest's operands. Elements under 32 bits are loaded as `I32`: halves as their bits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Access {
    pub operand: usize,
    pub dtype: DType,
    pub offset: Expr,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Inst {
    Const(u64),
    Index(Expr),
    Load(Access),
    /// What the fold of this number has combined so far. In a [`Body`], the value of this number that it is given.
    Partial(usize),
    Unary(Unary, Value),
    Binary(Binary, Value, Value),
    /// Integers have only `Eq` and `Gt`.
    Compare(CompareOp, Value, Value),
    Select(Value, Value, Value),
    /// `a * b + c`, fused where the target can.
    MulAdd(Value, Value, Value),
    Shift(Shift, Value, u8),
    /// Between number types. A float becomes an integer by truncation, and only if it is in range.
    Convert(Value),
    Bitcast(Value),
    /// `value * 2^exponent`. A target with no instruction for it takes `spelled_out`, which has the same bits.
    Scale {
        value: Value,
        exponent: Value,
        spelled_out: Value,
    },
    Call(MathFn, SmallVec<[Value; 2]>),
    /// `usual`, but where `irregular` it is the library's `function`, worked in `f64`. Such lanes are rare.
    Patch {
        usual: Value,
        irregular: Value,
        function: MathFn,
        arguments: SmallVec<[Value; 2]>,
    },
    Native(Native, Value),
}

/// Which instructions a target has, besides those that all have.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Dialect {
    #[default]
    Portable,
    /// Its `MulAdd` rounds twice.
    Unfused,
    /// It has each [`Native`] instruction.
    Native,
    /// Likewise, and its results will be rounded to halves, so `exp` may be a little further off. `erf` may be a fraction
    /// of a half's ULP off, if nothing before the rounding can enlarge that.
    NativeForHalves { has_rough_erf: bool },
}

impl Dialect {
    pub fn is_native(self) -> bool {
        self == Dialect::Native || self.is_for_halves()
    }

    pub fn is_for_halves(self) -> bool {
        matches!(self, Dialect::NativeForHalves { .. })
    }
}

/// What a GPU does in one instruction, and a CPU spells out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Native {
    /// The bits of the nearest half of this dtype.
    Narrow(DType),
    /// The value of the bits of an `f16`.
    WidenF16,
    /// `2^x`, within 2 ULP.
    Exp2,
    /// Likewise, but 0 where that is subnormal.
    NormalExp2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Unary {
    Sqrt,
    Floor,
    Ceil,
    Trunc,
    Round,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers truncate, and need a divisor other than 0 and -1.
    Div,
    /// `if a < b { a } else { b }`.
    Min,
    /// `if a > b { a } else { b }`.
    Max,
    /// The three bitwise ops work on every type.
    And,
    Or,
    Xor,
    /// By less than the width.
    Shift(Shift),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shift {
    Left,
    Logical,
    Arithmetic,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Effect {
    Store(Access, Value),
    /// `next` is the fold's new partial result. The whole result goes to `result` when its loop ends.
    Fold {
        number: usize,
        op: ReduceOp,
        next: Value,
        result: Access,
    },
    /// Ends the nest with a failure, and reports `culprit`, unless `holds`.
    Require {
        holds: Value,
        culprit: Value,
    },
    /// `Partial(0)` is the `next` of the lane before, and at first has the bits `initial`. With a `total`, it starts
    /// again after every [`SCAN_GROUP`] lanes, and `Partial(1)` is then the last of those lanes' `total`.
    ///
    /// With `by_blocks`, both start again after every [`SCAN_BLOCK`] lanes, and
    /// `Partial(2)` is that op of the blocks before. The value is what the lane makes of it.
    Carry {
        initial: u64,
        next: Value,
        total: Option<Value>,
        by_blocks: Option<(ReduceOp, Value)>,
    },
    /// Notes whether this holds in any lane, so that scalar code can see to those.
    Doubt(Value),
}

impl Ty {
    pub fn is_float(self) -> bool {
        matches!(self, Ty::F32 | Ty::F64)
    }

    pub fn is_64_bit(self) -> bool {
        matches!(self, Ty::I64 | Ty::F64)
    }

    /// The dtype that holds it as it is. A bool is held as its mask.
    pub fn dtype(self) -> DType {
        match self {
            Ty::Bool | Ty::I32 => DType::I32,
            Ty::I64 => DType::I64,
            Ty::F32 => DType::F32,
            Ty::F64 => DType::F64,
        }
    }

    /// The type in which values of `dtype` are worked.
    pub fn of(dtype: DType) -> Ty {
        match dtype {
            DType::Bool => Ty::Bool,
            DType::U8 | DType::I8 | DType::I32 => Ty::I32,
            DType::I64 => Ty::I64,
            DType::F16 | DType::BF16 | DType::F32 => Ty::F32,
            DType::F64 => Ty::F64,
        }
    }
}

impl Inst {
    /// The values that it needs, on a target that has an instruction for `Scale` or has not.
    pub fn operands(&self, scales: bool) -> SmallVec<[Value; 3]> {
        match self {
            Inst::Const(_) | Inst::Partial(_) => smallvec![],
            Inst::Index(offset) | Inst::Load(Access { offset, .. }) => loaded_in(offset),
            Inst::Unary(_, a) | Inst::Shift(_, a, _) | Inst::Convert(a) | Inst::Bitcast(a) | Inst::Native(_, a) => {
                smallvec![*a]
            }
            Inst::Binary(_, a, b) | Inst::Compare(_, a, b) => smallvec![*a, *b],
            Inst::Select(a, b, c) | Inst::MulAdd(a, b, c) => smallvec![*a, *b, *c],
            Inst::Scale { value, exponent, .. } if scales => smallvec![*value, *exponent],
            Inst::Scale { spelled_out, .. } => smallvec![*spelled_out],
            Inst::Call(_, arguments) => arguments[..].into(),
            Inst::Patch { usual, irregular, arguments, .. } => [&[*usual, *irregular], &arguments[..]].concat().into(),
        }
    }
}

impl Effect {
    pub fn operands(&self) -> SmallVec<[Value; 3]> {
        match self {
            Effect::Store(access, value) => loaded_in(&access.offset).into_iter().chain([*value]).collect(),
            Effect::Fold { next, .. } => smallvec![*next],
            Effect::Require { holds, culprit } => smallvec![*holds, *culprit],
            Effect::Carry { next, total, by_blocks, .. } => {
                total.iter().copied().chain([*next]).chain(by_blocks.map(|(_, running)| running)).collect()
            }
            Effect::Doubt(value) => smallvec![*value],
        }
    }
}

/// The values that an offset refers to.
pub(super) fn loaded_in(offset: &Expr) -> SmallVec<[Value; 3]> {
    let mut values = SmallVec::new();
    offset.any_symbol(|symbol| {
        values.extend(if let Symbol::Loaded(value) = symbol { Some(Value(value)) } else { None });
        false
    });
    values
}

impl Nest {
    pub fn ty(&self, value: Value) -> Ty {
        self.insts[value.index()].0
    }

    pub fn inst(&self, value: Value) -> &Inst {
        &self.insts[value.index()].1
    }

    /// Every offset and index in it.
    pub fn offsets(&mut self) -> impl Iterator<Item = &mut Expr> {
        let read = self.insts.iter_mut().filter_map(|(_, inst)| match inst {
            Inst::Index(offset) | Inst::Load(Access { offset, .. }) => Some(offset),
            _ => None,
        });
        read.chain(self.effects.iter_mut().filter_map(|effect| match effect {
            Effect::Store(access, _) | Effect::Fold { result: access, .. } => Some(&mut access.offset),
            Effect::Require { .. } | Effect::Carry { .. } | Effect::Doubt(_) => None,
        }))
    }

    pub fn substitute(&mut self, replacement: &dyn Fn(Symbol) -> Option<Expr>) {
        self.offsets().for_each(|offset| *offset = offset.substitute(replacement));
    }
}
