//! Rewrites a nest in the instructions that a target's vectors have. No result changes.
//!
//! An index that depends on the lane becomes arithmetic on the lane's number. An `I64` whose bounds fit is worked in 32
//! bits, where a register holds twice as many.

use rustc_hash::FxHashMap;

use super::vector::Vectors;
use crate::base::{Atom, Expr, Symbol};
use crate::compiler::kernel::{Binary, Builder, Effect, Inst, LANE, Nest, Shift, Ty, Unary, Value};
use crate::graph::CompareOp;

/// The least and the greatest that an `I64` can be.
type Bounds = (i64, i64);

const UNBOUNDED: Bounds = (i64::MIN, i64::MAX);
/// Integers within this size are exact in `f64`, and [`Builder::convert_whole`] takes them.
const WHOLE: i64 = (1 << 51) - 1;

pub(super) fn legalize(nest: &Nest, vectors: Vectors) -> Nest {
    let mut legalizer = Legalizer { vectors, ..Legalizer::default() };
    let mut renamed: Vec<Value> = Vec::with_capacity(nest.insts.len());
    for (ty, inst) in &nest.insts {
        let inst = inst.renamed(&|value| renamed[value.index()]);
        renamed.push(legalizer.inst(*ty, inst));
    }
    let effects: Vec<Effect> = nest.effects.iter().map(|own| own.renamed(&|value| renamed[value.index()])).collect();
    let Nest { middle, lanes, form, .. } = nest;
    Nest { middle: middle.clone(), lanes: lanes.clone(), form: form.clone(), insts: legalizer.builder.insts, effects }
}

/// Whether a legalized instruction has vector code. A load has it if its lanes are contiguous, which this does not ask.
pub(super) fn has_vector_code(nest: &Nest, value: Value, vectors: Vectors) -> bool {
    let ty = nest.ty(value);
    match nest.inst(value) {
        Inst::Call(..) | Inst::Patch { .. } => false,
        Inst::Index(index) => index.as_symbol() == Some(LANE),
        Inst::Binary(Binary::Div, ..) => ty.is_float(),
        Inst::Binary(Binary::Shift(shift), ..) => match vectors {
            Vectors::Narrow => false,
            Vectors::Avx2 => (ty, *shift) != (Ty::I64, Shift::Arithmetic),
            Vectors::Avx512 => true,
        },
        Inst::Convert(from) => match (nest.ty(*from), ty) {
            (Ty::I64, Ty::F32 | Ty::F64) | (Ty::F32 | Ty::F64, Ty::I64) => vectors == Vectors::Avx512,
            _ => true,
        },
        _ => true,
    }
}

#[derive(Default)]
struct Legalizer {
    vectors: Vectors,
    builder: Builder,
    bounds: FxHashMap<Value, Bounds>,
    /// The low 32 bits of each `I64` for which they have been wanted.
    lows: FxHashMap<Value, Value>,
}

impl Legalizer {
    fn inst(&mut self, ty: Ty, inst: Inst) -> Value {
        let bounds = if ty == Ty::I64 { self.bounds_of(&inst) } else { UNBOUNDED };
        let is_complete = self.vectors == Vectors::Avx512;
        let value = match (ty, inst) {
            (_, Inst::Index(index)) if depends_on_lane(&index) && has_small_dividends(&index) => self.index(&index),
            // What is left of a margin's test in the interior.
            (_, Inst::Index(Expr::Const(number))) => self.builder.constant(ty, number),
            (_, Inst::Compare(CompareOp::Eq, a, b)) if a == b && !self.builder.ty(a).is_float() => {
                self.builder.constant(ty, -1)
            }
            (_, Inst::Select(holds, a, b)) if let Some(bits) = self.builder.bits_of(holds) => {
                if bits == 0 {
                    b
                } else {
                    a
                }
            }
            (_, Inst::Compare(op, a, b)) if self.fits(a) && self.fits(b) => {
                let (a, b) = (self.low(a), self.low(b));
                self.builder.push(ty, Inst::Compare(op, a, b))
            }
            (_, Inst::Convert(x)) => self.convert(x, ty),
            (Ty::I32, Inst::Binary(Binary::Div, a, b)) => self.quotient(a, b, Unary::Trunc),
            (Ty::I64, Inst::Binary(Binary::Div, a, b)) if self.is_whole(a) && self.is_whole(b) => {
                self.quotient(a, b, Unary::Trunc)
            }
            (Ty::I64, Inst::Binary(op @ (Binary::Mul | Binary::Min | Binary::Max), a, b))
                if is_within(bounds, i32::MAX.into()) && (op == Binary::Mul || self.fits(a) && self.fits(b)) =>
            {
                let (a, b) = (self.low(a), self.low(b));
                let narrow = self.builder.binary(op, a, b);
                self.builder.convert(narrow, ty)
            }
            (Ty::I64, Inst::Binary(op @ (Binary::Min | Binary::Max), a, b)) if !is_complete => {
                self.builder.when((a, if op == Binary::Min { CompareOp::Lt } else { CompareOp::Gt }, b), a, b)
            }
            (Ty::I64, Inst::Shift(Shift::Arithmetic, x, by)) if !is_complete => {
                let (shifted, sign) = (self.builder.shift(Shift::Logical, x, by), 1i64 << (63 - by));
                let flipped = self.builder.xor(shifted, sign);
                self.builder.sub(flipped, sign)
            }
            (_, inst) => self.builder.push(ty, inst),
        };
        self.bound(value, bounds)
    }

    fn bound(&mut self, value: Value, (least, most): Bounds) -> Value {
        if self.builder.ty(value) == Ty::I64 {
            let known = self.bounds.entry(value).or_insert(UNBOUNDED);
            *known = (known.0.max(least), known.1.min(most));
        }
        value
    }

    fn bounds(&self, value: Value) -> Bounds {
        self.bounds.get(&value).copied().unwrap_or(UNBOUNDED)
    }

    /// Whether it is an `I64` that an `I32` can hold.
    fn fits(&self, value: Value) -> bool {
        is_within(self.bounds(value), i32::MAX.into())
    }

    fn is_whole(&self, value: Value) -> bool {
        is_within(self.bounds(value), WHOLE)
    }

    fn bounds_of(&self, inst: &Inst) -> Bounds {
        match *inst {
            Inst::Const(bits) => (bits as i64, bits as i64),
            Inst::Index(ref index) => index.range(),
            Inst::Convert(x) if self.builder.ty(x) == Ty::I32 => (i32::MIN.into(), i32::MAX.into()),
            Inst::Select(_, a, b) => {
                let (a, b) = (self.bounds(a), self.bounds(b));
                (a.0.min(b.0), a.1.max(b.1))
            }
            Inst::Shift(Shift::Arithmetic, x, by) => (self.bounds(x).0 >> by, self.bounds(x).1 >> by),
            Inst::Binary(op, a, b) => {
                let (a, b) = (self.bounds(a), self.bounds(b));
                let at_corners = |f: fn(i64, i64) -> Option<i64>| {
                    let mut corners = [f(a.0, b.0), f(a.0, b.1), f(a.1, b.0), f(a.1, b.1)].into_iter();
                    let widen =
                        |(least, most): Bounds, corner: Option<i64>| Some((least.min(corner?), most.max(corner?)));
                    corners.try_fold((i64::MAX, i64::MIN), widen).unwrap_or(UNBOUNDED)
                };
                match op {
                    Binary::Add => at_corners(i64::checked_add),
                    Binary::Sub => at_corners(i64::checked_sub),
                    Binary::Mul => at_corners(i64::checked_mul),
                    Binary::Min => (a.0.min(b.0), a.1.min(b.1)),
                    Binary::Max => (a.0.max(b.0), a.1.max(b.1)),
                    Binary::And if b.0 >= 0 => (0, b.1),
                    _ => UNBOUNDED,
                }
            }
            _ => UNBOUNDED,
        }
    }

    /// The low 32 bits of an `I64`. Sums, products and selections need only those of their operands.
    fn low(&mut self, value: Value) -> Value {
        if let Some(&low) = self.lows.get(&value) {
            return low;
        }
        let low = match self.builder.insts[value.index()].1.clone() {
            Inst::Const(bits) => self.builder.constant(Ty::I32, bits as i64),
            Inst::Index(index) => self.builder.push(Ty::I32, Inst::Index(index)),
            Inst::Convert(x) if self.builder.ty(x) == Ty::I32 => x,
            Inst::Binary(op @ (Binary::Add | Binary::Sub | Binary::Mul), a, b) if self.fits(a) && self.fits(b) => {
                let (a, b) = (self.low(a), self.low(b));
                self.builder.binary(op, a, b)
            }
            Inst::Select(holds, a, b) if self.fits(value) => {
                let (a, b) = (self.low(a), self.low(b));
                self.builder.select(holds, a, b)
            }
            _ => self.builder.convert(value, Ty::I32),
        };
        self.lows.insert(value, low);
        low
    }

    fn convert(&mut self, x: Value, to: Ty) -> Value {
        let is_complete = self.vectors == Vectors::Avx512;
        match (self.builder.ty(x), to) {
            (Ty::I64, _) if to == Ty::I32 || self.fits(x) => {
                let low = self.low(x);
                self.builder.convert(low, to)
            }
            (Ty::I64, _) if !is_complete && self.is_whole(x) => {
                let exact = self.builder.convert_whole(x, Ty::F64);
                self.builder.convert(exact, to)
            }
            // Each half is exact, and their sum rounds once.
            (Ty::I64, Ty::F64) if !is_complete => {
                let high = self.inst(Ty::I64, Inst::Shift(Shift::Arithmetic, x, 32));
                let low = self.builder.and(x, i64::from(u32::MAX));
                let [high, low] = [high, low].map(|half| self.builder.convert_whole(half, Ty::F64));
                self.builder.mul_add(high, 2f64.powi(32), low)
            }
            (Ty::F64, Ty::I32) => {
                let whole = self.builder.push(Ty::F64, Inst::Unary(Unary::Trunc, x));
                let wide = self.builder.convert_whole(whole, Ty::I64);
                self.builder.convert(wide, to)
            }
            _ => self.builder.convert(x, to),
        }
    }

    /// No target divides integers in vectors. The quotient of two that `f64` holds never rounds up to a whole number.
    fn quotient(&mut self, a: Value, b: Value, rounding: Unary) -> Value {
        let [dividend, divisor] = [a, b].map(|x| self.convert(x, Ty::F64));
        let exact = self.builder.div(dividend, divisor);
        let rounded = self.builder.push(Ty::F64, Inst::Unary(rounding, exact));
        let wide = self.builder.convert_whole(rounded, Ty::I64);
        self.builder.convert(wide, self.builder.ty(a))
    }

    /// What is the same in every lane stays one `Index`.
    fn index(&mut self, index: &Expr) -> Value {
        if !depends_on_lane(index) || index.as_symbol() == Some(LANE) {
            let value = self.builder.push(Ty::I64, Inst::Index(index.clone()));
            return self.bound(value, index.range());
        }
        let (mut uniform, mut parts) = (Expr::ZERO, Vec::new());
        for term in index.terms().iter() {
            let (varying, rest): (Vec<&Atom>, Vec<&Atom>) =
                term.factors.iter().partition(|&atom| depends_on_lane(&atom.clone().into()));
            let scale =
                rest.into_iter().fold(Expr::Const(term.coefficient), |scale, atom| scale * Expr::from(atom.clone()));
            if varying.is_empty() {
                uniform = uniform + scale;
                continue;
            }
            let mut factors: Vec<Value> = varying.into_iter().map(|atom| self.atom(atom)).collect();
            factors.extend((scale != Expr::ONE).then(|| self.index(&scale)));
            parts.push(self.join(Binary::Mul, factors));
        }
        parts.extend((uniform != Expr::ZERO).then(|| self.index(&uniform)));
        let sum = self.join(Binary::Add, parts);
        self.bound(sum, index.range())
    }

    fn join(&mut self, op: Binary, values: Vec<Value>) -> Value {
        values.into_iter().reduce(|a, b| self.inst(Ty::I64, Inst::Binary(op, a, b))).expect("there is one that varies")
    }

    fn atom(&mut self, atom: &Atom) -> Value {
        let whole = Expr::from(atom.clone());
        let value = match atom {
            Atom::Var { symbol: Symbol::Loaded(value), .. } => return Value(*value),
            Atom::Var { .. } => self.index(&whole),
            Atom::Div(a, Expr::Const(power)) if power.count_ones() == 1 => {
                let dividend = self.index(a);
                self.inst(Ty::I64, Inst::Shift(Shift::Arithmetic, dividend, power.ilog2() as u8))
            }
            Atom::Div(a, b) => {
                let (a, b) = (self.index(a), self.index(b));
                self.quotient(a, b, Unary::Floor)
            }
            Atom::Min(a, b) | Atom::Max(a, b) => {
                let operands = vec![self.index(a), self.index(b)];
                self.join(if matches!(atom, Atom::Min(..)) { Binary::Min } else { Binary::Max }, operands)
            }
        };
        self.bound(value, whole.range())
    }
}

fn is_within((least, most): Bounds, size: i64) -> bool {
    -size - 1 <= least && most <= size
}

fn depends_on_lane(index: &Expr) -> bool {
    index.any_symbol(|symbol| symbol == LANE || matches!(symbol, Symbol::Loaded(_)))
}

fn has_small_dividends(index: &Expr) -> bool {
    !index.any_atom(&mut |atom| matches!(atom, Atom::Div(a, _) if depends_on_lane(a) && !is_within(a.range(), WHOLE)))
}
