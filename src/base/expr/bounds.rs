//! What can be proved of an expression from the bounds of its variables.

use super::{Atom, Expr, Term};

impl Expr {
    /// Numbers between which the expression always lies.
    pub fn range(&self) -> (i64, i64) {
        let (low, high) = self.interval();
        let clamp = |bound: i128| bound.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        (clamp(low), clamp(high))
    }

    /// Writes `self` as the sum of two parts. The second takes as many terms as it can while it stays within `limit` of zero.
    #[cfg(feature = "compiler")]
    pub fn split_within(&self, limit: i64) -> (Expr, Expr) {
        let (mut far, mut near, mut room) = (Vec::new(), Vec::new(), limit.unsigned_abs());
        // The terms of the lowest degree are the likeliest to fit.
        for term in self.terms().iter().rev() {
            let (least, most) = Expr::sum(vec![term.clone()]).range();
            match room.checked_sub(least.unsigned_abs().max(most.unsigned_abs())) {
                Some(left) => {
                    room = left;
                    near.push(term.clone());
                }
                None => far.push(term.clone()),
            }
        }
        (Expr::sum(far), Expr::sum(near))
    }

    /// Whether `self >= 0` can be proved.
    pub fn is_non_negative(&self) -> bool {
        self.interval().0 >= 0 || self.in_sizes(Side::Low).is_some_and(|low| low.holds_from_the_minimum())
    }

    /// Whether `0 <= self < limit` can be proved.
    pub fn is_below(&self, limit: &Expr) -> bool {
        self.is_non_negative() && (limit - self - 1).is_non_negative()
    }

    /// Intervals lose the link between the two `n` in `m * n - n`. Counting each variable from its
    /// minimum lets such terms cancel first.
    fn holds_from_the_minimum(&self) -> bool {
        let shift = |atom: &Atom| match atom {
            Atom::Var { symbol, min, max } => Expr::atom(Atom::Var { symbol: *symbol, min: 0, max: max - *min }) + *min,
            _ => Expr::atom(atom.clone()),
        };
        let term = |term: &Term| term.factors.iter().fold(Expr::Const(term.coefficient), |p, atom| p * shift(atom));
        // Multiplying out doubles the terms for each factor.
        let affordable = || self.terms().iter().all(|term| term.factors.len() <= 6);
        self.interval().0 >= 0
            || affordable() && self.terms().iter().fold(Expr::ZERO, |sum, next| sum + term(next)).interval().0 >= 0
    }

    /// A bound of `self` in which only sizes remain.
    fn in_sizes(&self, side: Side) -> Option<Expr> {
        self.terms().iter().try_fold(Expr::ZERO, |sum, term| {
            let side = if term.coefficient < 0 { side.opposite() } else { side };
            let monotonic = term.factors.len() == 1 || term.factors.iter().all(|atom| atom.interval().0 >= 0);
            let mut product = Expr::Const(term.coefficient);
            for atom in &term.factors {
                product = product
                    * match (atom, side) {
                        _ if !atom.varies() => Expr::atom(atom.clone()),
                        _ if !monotonic => return None,
                        (Atom::Var { min, .. }, Side::Low) => Expr::Const(*min),
                        (Atom::Var { max, .. }, Side::High) => max.clone(),
                        (Atom::Div(a, b), _) if !b.any_atom(&mut Atom::varies) => a.in_sizes(side)?.div_floor(b),
                        _ => return None,
                    };
            }
            Some(sum + product)
        })
    }

    fn interval(&self) -> (i128, i128) {
        let terms = match self {
            Expr::Const(value) => return ((*value).into(), (*value).into()),
            Expr::Sum(terms) => terms,
        };
        terms.iter().fold((0, 0), |(low, high), term| {
            let coefficient = i128::from(term.coefficient);
            let (a, b) = term.factors.iter().fold((coefficient, coefficient), |(a, b), atom| {
                let (c, d) = atom.interval();
                let corners = [a.saturating_mul(c), a.saturating_mul(d), b.saturating_mul(c), b.saturating_mul(d)];
                (corners.into_iter().fold(i128::MAX, i128::min), corners.into_iter().fold(i128::MIN, i128::max))
            });
            // A bound that has saturated is no bound, and must stay so.
            let add = |x: i128, y: i128, open: i128| if x == open || y == open { open } else { x.saturating_add(y) };
            (add(low, a, i128::MIN), add(high, b, i128::MAX))
        })
    }
}

impl Atom {
    fn interval(&self) -> (i128, i128) {
        match self {
            Atom::Var { min, max, .. } => ((*min).into(), max.interval().1.max((*min).into())),
            Atom::Div(a, b) => {
                let ((low, high), (least, most)) = (a.interval(), b.interval());
                let (least, most) = (least.max(1), most.max(1));
                (low.div_euclid(least).min(low.div_euclid(most)), high.div_euclid(least).max(high.div_euclid(most)))
            }
            Atom::Min(a, b) | Atom::Max(a, b) => {
                let pick = if matches!(self, Atom::Min(..)) { i128::min } else { i128::max };
                let ((a_low, a_high), (b_low, b_high)) = (a.interval(), b.interval());
                (pick(a_low, b_low), pick(a_high, b_high))
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Side {
    Low,
    High,
}

impl Side {
    fn opposite(self) -> Side {
        match self {
            Side::Low => Side::High,
            Side::High => Side::Low,
        }
    }
}
