//! One canonical integer expression for sizes, indices and guards.
//!
//! An [`Expr`] is a polynomial over [`Atom`]s with its terms sorted, so expressions that differ only by
//! the laws of `+` and `*` are equal. There is no remainder: `a % d` is `a - d * (a // d)`, which makes
//! the pieces of a split index cancel when it is joined again. Variables carry their own bounds, so an
//! expression needs no context to be simplified.

mod bounds;
mod condition;
mod divide;
mod print;
mod prove;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

pub(crate) use condition::Condition;
pub(crate) use print::List;

/// The name of a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Symbol {
    /// A size that changes from call to call.
    Size(u32),
    /// The counter of a loop.
    Loop(u32),
    /// An index that a kernel reads from a tensor.
    Loaded(u32),
}

impl Symbol {
    /// Its number, if it is a size.
    #[inline]
    pub fn size_id(self) -> Option<usize> {
        if let Symbol::Size(id) = self { Some(id as usize) } else { None }
    }
}

/// A factor that the polynomial does not look into.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Atom {
    Var {
        symbol: Symbol,
        min: i64,
        max: Expr,
    },
    /// Rounds down. The divisor is positive wherever the result matters.
    Div(Expr, Expr),
    Min(Expr, Expr),
    Max(Expr, Expr),
}

/// A coefficient times sorted factors.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Term {
    pub factors: Vec<Atom>,
    pub coefficient: i64,
}

/// An integer expression in canonical form. Coefficients saturate, and so end far above any legal size.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Expr {
    Const(i64),
    /// Terms with distinct factors, highest degree first. At least one is not constant.
    Sum(Arc<[Term]>),
}

impl Expr {
    pub const ZERO: Expr = Expr::Const(0);
    pub const ONE: Expr = Expr::Const(1);

    /// The size numbered `id`, which lies in `min..=max`.
    pub fn size(id: u32, min: i64, max: i64) -> Expr {
        Expr::variable(Symbol::Size(id), min, Expr::Const(max))
    }

    /// A variable in `min..=max`.
    pub fn variable(symbol: Symbol, min: i64, max: Expr) -> Expr {
        Expr::atom(Atom::Var { symbol, min, max })
    }

    /// A variable in `0..extent`.
    pub fn index(symbol: Symbol, extent: &Expr) -> Expr {
        match extent {
            Expr::Const(..=1) => Expr::ZERO,
            _ => Expr::variable(symbol, 0, extent - 1),
        }
    }

    pub fn product<'a>(factors: impl IntoIterator<Item = &'a Expr>) -> Expr {
        factors.into_iter().fold(Expr::ONE, |product, factor| product * factor)
    }

    pub fn as_const(&self) -> Option<i64> {
        match self {
            Expr::Const(value) => Some(*value),
            Expr::Sum(_) => None,
        }
    }

    /// The variable that this expression is, if it is nothing more.
    pub fn as_symbol(&self) -> Option<Symbol> {
        match self.as_atom()? {
            Atom::Var { symbol, .. } => Some(*symbol),
            _ => None,
        }
    }

    /// The size `n` of which this is `a * n + b` with `a` positive: its number, `a` and `b`. An argument with such a
    /// size gives `n` its value.
    #[inline]
    pub fn as_multiple(&self) -> Option<(usize, i64, i64)> {
        let Expr::Sum(terms) = self else { return None };
        let (Term { factors, coefficient }, offset) = match &terms[..] {
            [term] => (term, 0),
            [term, constant] if constant.factors.is_empty() => (term, constant.coefficient),
            _ => return None,
        };
        let [Atom::Var { symbol: Symbol::Size(id), .. }] = factors[..] else { return None };
        (*coefficient > 0).then_some((id as usize, *coefficient, offset))
    }

    /// The number of that size, and the value with which this comes closest to `actual` from below.
    #[inline]
    pub fn solve_for(&self, actual: i64) -> Option<(usize, i64)> {
        let (id, factor, offset) = self.as_multiple()?;
        Some((
            id,
            if factor == 1 { actual.saturating_sub(offset) } else { actual.saturating_sub(offset).div_euclid(factor) },
        ))
    }

    pub fn terms(&self) -> Cow<'_, [Term]> {
        match self {
            Expr::Const(0) => Cow::Borrowed(&[]),
            Expr::Const(value) => Cow::Owned(vec![Term { factors: Vec::new(), coefficient: *value }]),
            Expr::Sum(terms) => Cow::Borrowed(terms),
        }
    }

    pub fn lesser(&self, other: &Expr) -> Expr {
        self.choose(other, Atom::Min, |least, _| least)
    }

    pub fn greater(&self, other: &Expr) -> Expr {
        self.choose(other, Atom::Max, |_, most| most)
    }

    /// Like [`Expr::greater`] with zero. `max(max(a, 0) - 2, 0)` is `max(a - 2, 0)`, so a chain of crops stays one
    /// clamp.
    pub fn at_least_zero(&self) -> Expr {
        if let (1, rest, offset) = self.factored()
            && let Some(Atom::Max(Expr::Const(least), inner)) = rest.as_atom()
            && least.saturating_add(offset) <= 0
        {
            return (inner + offset).greater(&Expr::ZERO);
        }
        self.greater(&Expr::ZERO)
    }

    /// Whether `wanted` accepts any atom, at any depth. The bounds of variables are not searched.
    pub fn any_atom(&self, wanted: &mut dyn FnMut(&Atom) -> bool) -> bool {
        let Expr::Sum(terms) = self else { return false };
        terms.iter().flat_map(|term| &term.factors).any(|atom| atom.any(wanted))
    }

    /// Whether `wanted` accepts any variable.
    pub fn any_symbol(&self, mut wanted: impl FnMut(Symbol) -> bool) -> bool {
        self.any_atom(&mut |atom| matches!(atom, Atom::Var { symbol, .. } if wanted(*symbol)))
    }

    /// Whether it mentions no loop's counter and no loaded value, and so is the same throughout a launch.
    #[cfg(feature = "compiler")]
    pub fn has_only_sizes(&self) -> bool {
        !self.any_symbol(|symbol| symbol.size_id().is_none())
    }

    pub fn mentions(&self, symbol: Symbol) -> bool {
        self.any_symbol(|found| found == symbol)
    }

    /// The numbers of the sizes that it mentions.
    pub fn size_ids(&self) -> BTreeSet<usize> {
        let mut ids = BTreeSet::new();
        self.any_symbol(|symbol| {
            ids.extend(symbol.size_id());
            false
        });
        ids
    }

    /// Whether all its atoms are variables.
    pub fn is_polynomial(&self) -> bool {
        !self.any_atom(&mut |atom| !matches!(atom, Atom::Var { .. }))
    }

    /// Writes it as `factor * rest + offset`, with the greatest factor and no constant term in the rest.
    pub fn factored(&self) -> (i64, Expr, i64) {
        let offset = self.constant_term().unwrap_or(0);
        let mut terms: Vec<Term> = self.terms().iter().filter(|term| !term.factors.is_empty()).cloned().collect();
        let factor = terms.iter().fold(0, |common, term| divide::gcd(common, term.coefficient));
        terms.iter_mut().for_each(|term| term.coefficient /= factor);
        (factor, Expr::sum(terms), offset)
    }

    /// The greatest magnitude of a coefficient, at any depth.
    pub fn greatest_number(&self) -> u64 {
        let within = |atom: &Atom| match atom {
            Atom::Var { .. } => 0,
            Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => a.greatest_number().max(b.greatest_number()),
        };
        let of_term = |term: &Term| term.factors.iter().map(within).fold(term.coefficient.unsigned_abs(), u64::max);
        self.terms().iter().map(of_term).max().unwrap_or(0)
    }

    /// The number of atoms at any depth, and one more for a constant term.
    pub fn weight(&self) -> usize {
        let mut atoms = 0;
        self.any_atom(&mut |_| {
            atoms += 1;
            false
        });
        atoms + self.terms().iter().filter(|term| term.factors.is_empty()).count()
    }

    /// Whether it is in the form that the constructors give, with no coefficient near saturation.
    pub fn is_well_formed(&self) -> bool {
        let Expr::Sum(terms) = self else { return true };
        let sound = |atom: &Atom| match atom {
            Atom::Var { max, .. } => max.is_well_formed(),
            Atom::Div(a, b) => {
                a.is_well_formed() && b.is_well_formed() && b.as_const().is_none_or(|divisor| divisor > 1)
            }
            Atom::Min(a, b) | Atom::Max(a, b) => a.is_well_formed() && b.is_well_formed(),
        };
        let sound = |term: &Term| {
            term.coefficient.unsigned_abs() < 1 << 62 && term.factors.is_sorted() && term.factors.iter().all(sound)
        };
        terms.iter().all(sound) && Expr::sum(terms.to_vec()) == *self
    }

    /// Replaces the variables for which `replacement` has an expression, and simplifies.
    pub fn substitute(&self, replacement: &dyn Fn(Symbol) -> Option<Expr>) -> Expr {
        let Expr::Sum(terms) = self else { return self.clone() };
        let rebuild = |atom: &Atom| {
            let (a, b, combine): (_, _, fn(&Expr, &Expr) -> Expr) = match atom {
                Atom::Var { symbol, .. } => return replacement(*symbol).unwrap_or_else(|| Expr::atom(atom.clone())),
                Atom::Div(a, b) => (a, b, Expr::div_floor),
                Atom::Min(a, b) => (a, b, Expr::lesser),
                Atom::Max(a, b) => (a, b, Expr::greater),
            };
            // Simplifying is what takes the time, and would find nothing new in an atom that has not changed.
            let (first, second) = (a.substitute(replacement), b.substitute(replacement));
            if (&first, &second) == (a, b) { Expr::atom(atom.clone()) } else { combine(&first, &second) }
        };
        let term = |term: &Term| term.factors.iter().fold(Expr::Const(term.coefficient), |p, atom| p * rebuild(atom));
        terms.iter().fold(Expr::ZERO, |sum, next| sum + term(next))
    }

    /// Writes `self` as `base + stride * symbol`, where neither part mentions `symbol`.
    pub fn affine_in(&self, symbol: Symbol) -> Option<(Expr, Expr)> {
        let (mut base, mut stride) = (Vec::new(), Vec::new());
        for mut term in self.terms().into_owned() {
            match term.factors.iter().position(|atom| matches!(atom, Atom::Var { symbol: s, .. } if *s == symbol)) {
                Some(position) => {
                    term.factors.remove(position);
                    stride.push(term);
                }
                None => base.push(term),
            }
        }
        let (base, stride) = (Expr::sum(base), Expr::sum(stride));
        (!base.mentions(symbol) && !stride.mentions(symbol)).then_some((base, stride))
    }

    /// The value, or `None` on overflow or where `value_of` has none. Dividing by zero gives zero.
    #[inline]
    pub fn evaluate(&self, value_of: &impl Fn(Symbol) -> Option<i64>) -> Option<i64> {
        match self {
            Expr::Const(value) => Some(*value),
            Expr::Sum(terms) => terms.iter().try_fold(0i64, |sum, term| sum.checked_add(term.evaluate(value_of)?)),
        }
    }

    /// The value when size `i` is `sizes[i]`.
    #[inline]
    pub fn evaluate_at(&self, sizes: &[i64]) -> Option<i64> {
        self.evaluate(&|symbol| sizes.get(symbol.size_id()?).copied())
    }

    fn atom(atom: Atom) -> Expr {
        Expr::Sum(Arc::new([Term { factors: vec![atom], coefficient: 1 }]))
    }

    fn as_atom(&self) -> Option<&Atom> {
        let Expr::Sum(terms) = self else { return None };
        match &terms[..] {
            [Term { factors, coefficient: 1 }] if factors.len() == 1 => factors.first(),
            _ => None,
        }
    }

    /// The canonical sum of `terms`, each of which has sorted factors.
    fn sum(mut terms: Vec<Term>) -> Expr {
        terms.sort_unstable_by(|a, b| b.factors.len().cmp(&a.factors.len()).then_with(|| a.factors.cmp(&b.factors)));
        terms.dedup_by(|next, kept| {
            let alike = next.factors == kept.factors;
            if alike {
                kept.coefficient = kept.coefficient.saturating_add(next.coefficient);
            }
            alike
        });
        terms.retain(|term| term.coefficient != 0);
        match terms.first() {
            None => Expr::ZERO,
            Some(first) if first.factors.is_empty() => Expr::Const(first.coefficient),
            Some(_) => Expr::Sum(terms.into()),
        }
    }

    /// Applies `pick` to the two in ascending order if that is known, and builds `unknown` if not.
    fn choose(&self, other: &Expr, unknown: fn(Expr, Expr) -> Atom, pick: fn(Expr, Expr) -> Expr) -> Expr {
        let (a, b) = (self.clone(), other.clone());
        if (&b - &a).is_non_negative() {
            pick(a, b)
        } else if (&a - &b).is_non_negative() {
            pick(b, a)
        } else {
            Expr::atom(if a < b { unknown(a, b) } else { unknown(b, a) })
        }
    }

    fn plus(&self, other: &Expr) -> Expr {
        match (self, other) {
            (Expr::Const(a), Expr::Const(b)) => Expr::Const(a.saturating_add(*b)),
            (Expr::Const(0), kept) | (kept, Expr::Const(0)) => kept.clone(),
            _ => Expr::sum([self.terms(), other.terms()].concat()),
        }
    }

    fn minus(&self, other: &Expr) -> Expr {
        self.plus(&other.times(&Expr::Const(-1)))
    }

    fn times(&self, other: &Expr) -> Expr {
        match (self, other) {
            (Expr::Const(a), Expr::Const(b)) => Expr::Const(a.saturating_mul(*b)),
            (Expr::Const(1), kept) | (kept, Expr::Const(1)) => kept.clone(),
            _ => {
                let (left, right) = (self.terms(), other.terms());
                Expr::sum(left.iter().flat_map(|a| right.iter().map(|b| a.times(b))).collect())
            }
        }
    }
}

impl Atom {
    fn any(&self, wanted: &mut dyn FnMut(&Atom) -> bool) -> bool {
        wanted(self)
            || match self {
                Atom::Var { .. } => false,
                Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => a.any_atom(wanted) || b.any_atom(wanted),
            }
    }

    /// Whether the atom changes within one call.
    fn varies(&self) -> bool {
        self.any(&mut |atom| matches!(atom, Atom::Var { symbol: Symbol::Loop(_) | Symbol::Loaded(_), .. }))
    }
}

impl Term {
    fn times(&self, other: &Term) -> Term {
        let mut factors = self.factors.clone();
        for factor in &other.factors {
            factors.insert(factors.partition_point(|own| own <= factor), factor.clone());
        }
        Term { factors, coefficient: self.coefficient.saturating_mul(other.coefficient) }
    }

    fn evaluate(&self, value_of: &impl Fn(Symbol) -> Option<i64>) -> Option<i64> {
        let value = |atom: &Atom| {
            Some(match atom {
                Atom::Var { symbol, .. } => value_of(*symbol)?,
                Atom::Div(a, b) => a.evaluate(value_of)?.checked_div_euclid(b.evaluate(value_of)?).unwrap_or(0),
                Atom::Min(a, b) => a.evaluate(value_of)?.min(b.evaluate(value_of)?),
                Atom::Max(a, b) => a.evaluate(value_of)?.max(b.evaluate(value_of)?),
            })
        };
        checked_product(self.coefficient, self.factors.iter().map(value))
    }
}

/// The value of a term, or `None` on overflow or where a factor has none.
#[inline]
pub(crate) fn checked_product(coefficient: i64, mut factors: impl Iterator<Item = Option<i64>>) -> Option<i64> {
    // A product that has overflowed so far may yet meet a zero.
    let product = factors.try_fold(Some(coefficient), |product, factor| {
        factor.map(|factor| if factor == 0 { Some(0) } else { product?.checked_mul(factor) })
    });
    product.flatten()
}

impl From<Atom> for Expr {
    fn from(atom: Atom) -> Expr {
        Expr::atom(atom)
    }
}

impl From<usize> for Expr {
    fn from(value: usize) -> Expr {
        Expr::Const(i64::try_from(value).unwrap_or(i64::MAX))
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident, $inner:ident) => {
        operator!($trait, $method, $inner, Expr);
        operator!($trait, $method, $inner, &Expr);
    };
    ($trait:ident, $method:ident, $inner:ident, $left:ty) => {
        impl std::ops::$trait<&Expr> for $left {
            type Output = Expr;
            fn $method(self, other: &Expr) -> Expr {
                self.$inner(other)
            }
        }

        impl std::ops::$trait<Expr> for $left {
            type Output = Expr;
            fn $method(self, other: Expr) -> Expr {
                self.$inner(&other)
            }
        }

        impl std::ops::$trait<i64> for $left {
            type Output = Expr;
            fn $method(self, other: i64) -> Expr {
                self.$inner(&Expr::Const(other))
            }
        }
    };
}

operator!(Add, add, plus);
operator!(Sub, sub, minus);
operator!(Mul, mul, times);
