//! Floor division, and the rules that make it vanish from indices.

use super::{Atom, Expr, Term};

/// A division leaves a remainder as it is, sooner than multiply out more terms than this in one step. By a divisor of
/// many terms, a quotient can grow exponentially.
const MOST_TERMS: usize = 256;

impl Expr {
    /// `self / divisor`, rounded down. The result means something only where `divisor` is positive.
    pub fn div_floor(&self, divisor: &Expr) -> Expr {
        match (self, divisor) {
            (_, Expr::Const(..=0)) => return Expr::ZERO,
            (_, Expr::Const(1)) => return self.clone(),
            (Expr::Const(a), Expr::Const(b)) => return Expr::Const(a.div_euclid(*b)),
            _ => {}
        }
        let (quotient, rest) = self.split(divisor);
        quotient + rest.divide_rest(divisor)
    }

    pub fn rem_floor(&self, divisor: &Expr) -> Expr {
        self - self.div_floor(divisor) * divisor
    }

    /// `self / divisor`, if it divides as a polynomial.
    pub fn div_exact(&self, divisor: &Expr) -> Option<Expr> {
        let (quotient, rest) = self.split(divisor);
        (rest == Expr::ZERO && *divisor != Expr::ZERO).then_some(quotient)
    }

    /// How deep divisions of indices lie within each other.
    pub fn division_depth(&self) -> usize {
        let depth = |atom: &Atom| match atom {
            Atom::Div(dividend, _) if atom.varies() => 1 + dividend.division_depth(),
            Atom::Min(a, b) | Atom::Max(a, b) => a.division_depth().max(b.division_depth()),
            _ => 0,
        };
        self.terms().iter().flat_map(|term| &term.factors).map(depth).max().unwrap_or(0)
    }

    /// Long division: `self` is `quotient * divisor + rest`.
    fn split(&self, divisor: &Expr) -> (Expr, Expr) {
        let (mut quotient, mut rest) = (Expr::ZERO, self.clone());
        let divisor_terms = divisor.terms();
        let Some(leading) = divisor_terms.first() else { return (quotient, rest) };
        // Each round trades terms for lower ones. The cap only guards against saturated coefficients.
        for _ in 0..16 {
            let part = Expr::sum(rest.terms().iter().filter_map(|term| term.over(leading)).collect());
            if part == Expr::ZERO || divisor_terms.len() > 1 && part.terms().len() * divisor_terms.len() > MOST_TERMS {
                break;
            }
            rest = rest - &part * divisor;
            quotient = quotient + part;
        }
        if let (Some(divisor @ 1..), Some(constant)) = (divisor.as_const(), rest.constant_term()) {
            let whole = constant.div_euclid(divisor);
            return (quotient + whole, rest - whole.saturating_mul(divisor));
        }
        (quotient, rest)
    }

    /// Divides an expression that holds no whole multiple of `divisor`.
    fn divide_rest(&self, divisor: &Expr) -> Expr {
        if *self == Expr::ZERO || self.is_below(divisor) {
            return Expr::ZERO;
        }
        if *self == Expr::Const(-1) {
            return self.clone();
        }
        if let Some(Atom::Div(inner, first)) = self.as_atom()
            && first.terms().len() * divisor.terms().len() <= MOST_TERMS
        {
            return inner.div_floor(&(first * divisor));
        }
        // (g * a + b) // (g * m) is a // m when 0 <= b < g.
        for factor in self.terms().iter().filter_map(|term| term.shared_with(divisor)) {
            let (coarse, fine) = self.split(&factor);
            if let Some(smaller) = divisor.div_exact(&factor)
                && (fine == Expr::ZERO || fine.is_below(&factor))
            {
                return coarse.div_floor(&smaller);
            }
        }
        Expr::atom(Atom::Div(self.clone(), divisor.clone()))
    }

    pub(super) fn constant_term(&self) -> Option<i64> {
        self.terms().last().filter(|term| term.factors.is_empty()).map(|term| term.coefficient)
    }
}

impl Term {
    /// `self / divisor`, if it divides.
    fn over(&self, divisor: &Term) -> Option<Term> {
        if self.coefficient.checked_rem(divisor.coefficient)? != 0 {
            return None;
        }
        let mut factors = self.factors.clone();
        for factor in &divisor.factors {
            factors.remove(factors.iter().position(|own| own == factor)?);
        }
        Some(Term { factors, coefficient: self.coefficient / divisor.coefficient })
    }

    /// The greatest factor, other than 1, that this term shares with a divisor of one term.
    fn shared_with(&self, divisor: &Expr) -> Option<Expr> {
        let divisor = divisor.terms();
        let [divisor] = &divisor[..] else { return None };
        let mut factors = divisor.factors.clone();
        factors.dedup();
        // The factor divides in its turn, so it must be positive whenever the divisor is.
        factors.retain(|atom| self.factors.contains(atom) && Expr::atom(atom.clone()).range().0 >= 0);
        let shared = Expr::sum(vec![Term { factors, coefficient: gcd(self.coefficient, divisor.coefficient) }]);
        (shared != Expr::ONE).then_some(shared)
    }
}

pub(super) fn gcd(a: i64, b: i64) -> i64 {
    let (mut a, mut b) = (a.unsigned_abs(), b.unsigned_abs());
    while b != 0 {
        (a, b) = (b, a % b);
    }
    i64::try_from(a).unwrap_or(1)
}
