//! What follows from several conditions together, which the bounds of their variables alone do not show.
//!
//! Each product of atoms becomes one unknown, tied to the others by linear inequalities. A minimum, a maximum and a
//! `!=` each also leave a choice between two cases. Fourier-Motzkin elimination, with rounding since the unknowns are
//! integers, then looks for a contradiction in every case. Past its limits it forgets inequalities, and so proves less.
//!
//! No access to memory rests on this: whatever it proves, a call checks again.

use rustc_hash::FxHashMap;

use super::{Atom, Condition, Expr, Term};

const MOST_UNKNOWNS: usize = 48;
const MOST_INEQUALITIES: usize = 160;
/// How many eliminations one question may take.
const MOST_CASES: usize = 96;

impl Condition {
    /// Whether it is proved that no values satisfy all of `conditions`.
    pub fn contradict<'a>(conditions: impl IntoIterator<Item = &'a Condition>) -> bool {
        System::of(conditions).search(None).is_none()
    }
}

impl Expr {
    /// Numbers between which the expression lies where all of `conditions` hold, or `None` if they never do.
    pub fn range_given<'a>(&self, conditions: impl IntoIterator<Item = &'a Condition>) -> Option<(i64, i64)> {
        let mut system = System::of(conditions);
        let mut definition = system.inequality(self);
        let value = system.add_unknown();
        definition.add(value, -1);
        system.inequalities.extend([definition.negated(), definition]);

        let ((low, high), (least, most)) = (system.search(Some(value))?, self.range());
        let within = |bound: i128| bound.clamp(least.into(), most.into()) as i64;
        Some((within(low), within(high)))
    }
}

/// `constant + coefficients[0] * x0 + coefficients[1] * x1 + .. >= 0`. Coefficients past the last are zero.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Inequality {
    coefficients: Vec<i128>,
    constant: i128,
}

/// The least and the greatest value of an unknown.
type Range = (i128, i128);

#[derive(Default)]
struct System {
    /// The number of the unknown that stands for each product of atoms.
    unknowns: FxHashMap<Vec<Atom>, usize>,
    unknown_count: usize,
    inequalities: Vec<Inequality>,
    /// One of each pair holds.
    choices: Vec<[Inequality; 2]>,
}

impl System {
    fn of<'a>(conditions: impl IntoIterator<Item = &'a Condition>) -> System {
        let mut system = System::default();
        for condition in conditions {
            let expr = condition.expr();
            match condition {
                Condition::NonNegative(_) => system.assume([expr.clone()]),
                Condition::Zero(_) => system.assume([expr.clone(), expr * -1]),
                Condition::NonZero(_) => system.assume_either(expr - 1, expr * -1 - 1),
            }
        }
        system
    }

    /// Notes that none of `exprs` is negative. One with a saturated coefficient says nothing.
    fn assume(&mut self, exprs: impl IntoIterator<Item = Expr>) {
        for expr in exprs.into_iter().filter(|expr| !is_saturated(expr)) {
            let inequality = self.inequality(&expr);
            self.inequalities.push(inequality);
        }
    }

    /// Notes that at least one of the two is not negative.
    fn assume_either(&mut self, first: Expr, second: Expr) {
        if !is_saturated(&first) && !is_saturated(&second) {
            let choice = [self.inequality(&first), self.inequality(&second)];
            self.choices.push(choice);
        }
    }

    /// `expr >= 0`.
    fn inequality(&mut self, expr: &Expr) -> Inequality {
        let mut inequality = Inequality::default();
        for Term { factors, coefficient } in expr.terms().iter() {
            if factors.is_empty() {
                inequality.constant = (*coefficient).into();
            } else {
                inequality.add(self.unknown(factors), (*coefficient).into());
            }
        }
        inequality
    }

    fn add_unknown(&mut self) -> usize {
        self.unknown_count += 1;
        self.unknown_count - 1
    }

    /// The unknown that stands for the product of `factors`. What ties a new one to the others is noted with it.
    fn unknown(&mut self, factors: &[Atom]) -> usize {
        if let Some(&known) = self.unknowns.get(factors) {
            return known;
        }
        let unknown = self.add_unknown();
        self.unknowns.insert(factors.to_vec(), unknown);
        if self.unknown_count > MOST_UNKNOWNS {
            return unknown;
        }

        let product_of = |factors: &[Atom]| Expr::sum(vec![Term { factors: factors.to_vec(), coefficient: 1 }]);
        let own = product_of(factors);
        match factors {
            [Atom::Var { min, max, .. }] => self.assume([&own - *min, max - &own]),
            [Atom::Div(dividend, divisor)] => {
                let remainder = dividend - &own * divisor;
                self.assume([divisor - 1 - &remainder, remainder]);
                if divisor.as_const().is_none() {
                    self.assume(distances_to_bounds(&own));
                }
            }
            [Atom::Min(a, b)] => {
                self.assume([a - &own, b - &own]);
                self.assume_either(&own - a, &own - b);
            }
            [Atom::Max(a, b)] => {
                self.assume([&own - a, &own - b]);
                self.assume_either(a - &own, b - &own);
            }
            // McCormick's envelope: the product of two factors' distances to their bounds is not negative.
            _ => {
                let (first, rest) = (product_of(&factors[..1]), product_of(&factors[1..]));
                for distance in distances_to_bounds(&first) {
                    self.assume(distances_to_bounds(&rest).map(|other| &distance * other));
                }
            }
        }
        unknown
    }

    /// The range of the unknown `wanted` over all cases, or `None` if each has a contradiction.
    fn search(self, wanted: Option<usize>) -> Option<Range> {
        let mut hull: Option<Range> = None;
        // Each case that is still open, with how many of the choices it has made.
        let mut cases = vec![(self.inequalities, 0)];
        let mut tried = 0;
        while let Some((inequalities, made)) = cases.pop() {
            tried += 1;
            let Some((low, high)) = eliminate(inequalities.clone(), wanted) else { continue };
            if hull.is_some_and(|(least, most)| least <= low && high <= most) {
                continue;
            }
            match self.choices.get(made) {
                Some(choice) if tried < MOST_CASES => {
                    let case =
                        |taken: &Inequality| ([&inequalities[..], std::slice::from_ref(taken)].concat(), made + 1);
                    cases.extend(choice.iter().map(case));
                }
                _ if wanted.is_none() => return Some((low, high)),
                _ => hull = Some(hull.map_or((low, high), |(least, most)| (least.min(low), most.max(high)))),
            }
        }
        hull
    }
}

fn is_saturated(expr: &Expr) -> bool {
    expr.terms().iter().any(|term| term.coefficient.unsigned_abs() >= 1 << 62)
}

/// How far `expr` is above its least value and below its greatest, for those of the two that are of a useful size.
fn distances_to_bounds(expr: &Expr) -> impl Iterator<Item = Expr> + use<> {
    let ((least, most), is_useful) = (expr.range(), |bound: i64| bound.unsigned_abs() < 1 << 30);
    let (above, below) = (is_useful(least).then(|| expr - least), is_useful(most).then(|| expr * -1 + most));
    above.into_iter().chain(below)
}

/// Eliminates every unknown but `kept`, and returns the range that is left to that one. `None` is a contradiction.
fn eliminate(mut inequalities: Vec<Inequality>, kept: Option<usize>) -> Option<Range> {
    loop {
        inequalities.iter_mut().for_each(Inequality::reduce);
        if inequalities.iter().any(|own| own.coefficients.is_empty() && own.constant < 0) {
            return None;
        }
        // Of those that differ only in their constants, the tightest sorts first.
        inequalities.retain(|own| !own.coefficients.is_empty());
        inequalities.sort_unstable();
        inequalities.dedup_by(|later, first| later.coefficients == first.coefficients);
        inequalities.truncate(MOST_INEQUALITIES);

        let Some(unknown) = easiest_unknown(&inequalities, kept) else { break };
        let (bounds, others): (Vec<_>, Vec<_>) = inequalities.into_iter().partition(|own| own.of(unknown) != 0);
        let (from_below, from_above): (Vec<_>, Vec<_>) = bounds.into_iter().partition(|own| own.of(unknown) > 0);
        inequalities = others;
        for lower in &from_below {
            inequalities.extend(from_above.iter().filter_map(|upper| lower.cancelled_with(upper, unknown)));
        }
    }

    // Each that is left bounds the kept unknown, with a coefficient of 1 or -1.
    let (mut low, mut high) = (i128::MIN, i128::MAX);
    for own in &inequalities {
        if own.coefficients.last() > Some(&0) {
            low = -own.constant;
        } else {
            high = own.constant;
        }
    }
    (low <= high).then_some((low, high))
}

/// The unknown whose elimination adds the fewest inequalities. First come those that lose nothing of being an integer,
/// because all their lower bounds or all their upper ones have a coefficient of 1.
fn easiest_unknown(inequalities: &[Inequality], kept: Option<usize>) -> Option<usize> {
    #[derive(Clone, Copy, Default)]
    struct Bounds {
        count: isize,
        has_multiple: bool,
    }

    let unknowns = inequalities.iter().map(|own| own.coefficients.len()).max()?;
    let mut bounds = vec![[Bounds::default(); 2]; unknowns];
    for inequality in inequalities {
        for (unknown, &coefficient) in inequality.coefficients.iter().enumerate().filter(|(_, own)| **own != 0) {
            let side = &mut bounds[unknown][usize::from(coefficient < 0)];
            side.count += 1;
            side.has_multiple |= coefficient.abs() > 1;
        }
    }
    let is_left = |&unknown: &usize| Some(unknown) != kept && bounds[unknown].iter().any(|side| side.count > 0);
    (0..unknowns).filter(is_left).min_by_key(|&unknown| {
        let [lower, upper] = bounds[unknown];
        (lower.has_multiple && upper.has_multiple, lower.count * upper.count - lower.count - upper.count)
    })
}

impl Inequality {
    /// The coefficient of an unknown.
    fn of(&self, unknown: usize) -> i128 {
        self.coefficients.get(unknown).copied().unwrap_or(0)
    }

    fn add(&mut self, unknown: usize, coefficient: i128) {
        self.coefficients.resize(self.coefficients.len().max(unknown + 1), 0);
        self.coefficients[unknown] += coefficient;
    }

    /// With `<=` for its `>=`.
    fn negated(&self) -> Inequality {
        Inequality { coefficients: self.coefficients.iter().map(|own| -own).collect(), constant: -self.constant }
    }

    /// Divides by what the coefficients have in common. The unknowns are integers, so the constant is rounded down.
    fn reduce(&mut self) {
        while self.coefficients.pop_if(|last| *last == 0).is_some() {}
        let mut common = 0;
        for coefficient in &self.coefficients {
            let mut other = coefficient.abs();
            while other != 0 {
                (common, other) = (other, common % other);
            }
            if common == 1 {
                return;
            }
        }
        if common > 1 {
            self.coefficients.iter_mut().for_each(|own| *own /= common);
            self.constant = self.constant.div_euclid(common);
        }
    }

    /// The sum of multiples of this lower bound of `unknown` and an `upper` one, in which it cancels. `None` on
    /// overflow.
    fn cancelled_with(&self, upper: &Inequality, unknown: usize) -> Option<Inequality> {
        let (own_factor, upper_factor) = (-upper.of(unknown), self.of(unknown));
        let sum = |own: i128, other: i128| {
            let sum = own.checked_mul(own_factor)?.checked_add(other.checked_mul(upper_factor)?)?;
            (sum != i128::MIN).then_some(sum)
        };
        let unknowns = 0..self.coefficients.len().max(upper.coefficients.len());
        Some(Inequality {
            coefficients: unknowns.map(|unknown| sum(self.of(unknown), upper.of(unknown))).collect::<Option<_>>()?,
            constant: sum(self.constant, upper.constant)?,
        })
    }
}
