//! Comparisons of expressions, in a form that makes equal comparisons equal.

use super::divide::gcd;
use super::{Expr, Symbol};

/// A statement about sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Condition {
    Zero(Expr),
    NonZero(Expr),
    NonNegative(Expr),
}

impl Condition {
    pub fn equal(a: &Expr, b: &Expr) -> Condition {
        let difference = a - b;
        let Expr::Sum(terms) = &difference else { return Condition::Zero(difference) };
        let common = terms.iter().fold(0, |common, term| gcd(common, term.coefficient));
        let unit = Expr::Const(common * terms[0].coefficient.signum());
        Condition::Zero(difference.div_exact(&unit).unwrap_or(difference))
    }

    pub fn at_most(a: &Expr, b: &Expr) -> Condition {
        Condition::NonNegative(b - a)
    }

    pub fn negated(&self) -> Condition {
        match self {
            Condition::Zero(expr) => Condition::NonZero(expr.clone()),
            Condition::NonZero(expr) => Condition::Zero(expr.clone()),
            Condition::NonNegative(expr) => Condition::NonNegative(expr * -1 - 1),
        }
    }

    pub fn expr(&self) -> &Expr {
        let (Condition::Zero(expr) | Condition::NonZero(expr) | Condition::NonNegative(expr)) = self;
        expr
    }

    /// The truth of the condition, if the bounds of its variables settle it.
    pub fn settled(&self) -> Option<bool> {
        if let Some(value) = self.expr().as_const() {
            return Some(self.holds_for(value));
        }
        let expr = self.expr();
        if (expr * -1 - 1).is_non_negative() {
            Some(self.holds_for(-1))
        } else if (expr - 1).is_non_negative() {
            Some(self.holds_for(1))
        } else if !expr.is_non_negative() {
            None
        } else if matches!(self, Condition::NonNegative(_)) || (expr * -1).is_non_negative() {
            Some(self.holds_for(0))
        } else {
            None
        }
    }

    /// Whether it holds when size `i` is `sizes[i]`.
    #[inline]
    pub fn holds_at(&self, sizes: &[i64]) -> bool {
        self.expr().evaluate_at(sizes).is_some_and(|value| self.holds_for(value))
    }

    /// The truth of the condition when its expression has `value`.
    pub fn holds_for(&self, value: i64) -> bool {
        match self {
            Condition::Zero(_) => value == 0,
            Condition::NonZero(_) => value != 0,
            Condition::NonNegative(_) => value >= 0,
        }
    }

    pub fn substitute(&self, replacement: &dyn Fn(Symbol) -> Option<Expr>) -> Condition {
        let expr = self.expr().substitute(replacement);
        match self {
            Condition::Zero(_) => Condition::equal(&expr, &Expr::ZERO),
            Condition::NonZero(_) => Condition::equal(&expr, &Expr::ZERO).negated(),
            Condition::NonNegative(_) => Condition::NonNegative(expr),
        }
    }
}
