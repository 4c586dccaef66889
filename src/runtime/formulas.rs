//! [`Formulas`]: the sizes of one phase, laid out so that a call works out each of their parts once.
//!
//! The sizes of a program repeat each other. The conditions by which a GPU's kernels choose their variants count the same
//! tiles over and over, which would add microseconds to each call.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::base::{Atom, Expr, MAX_ELEMENTS, Result, checked_product, ensure, error};
use crate::program::{Phase, SizeTable};

/// The position of a step, and of its value.
type StepId = usize;

/// Each refers only to those before it.
enum Step {
    Symbol(Option<usize>),
    /// Each term is a coefficient and its factors.
    Sum(Vec<(i64, SmallVec<[StepId; 2]>)>),
    Div(StepId, StepId),
    Min(StepId, StepId),
    Max(StepId, StepId),
}

impl Step {
    /// As [`Expr::evaluate_at`] has it.
    #[inline]
    fn value(&self, known: &[i64], symbols: &[i64]) -> Option<i64> {
        match *self {
            Step::Symbol(id) => symbols.get(id?).copied(),
            Step::Sum(ref terms) => terms.iter().try_fold(0i64, |sum, (coefficient, factors)| {
                sum.checked_add(checked_product(*coefficient, factors.iter().map(|&factor| Some(known[factor])))?)
            }),
            Step::Div(a, b) => Some(known[a].checked_div_euclid(known[b]).unwrap_or(0)),
            Step::Min(a, b) => Some(known[a].min(known[b])),
            Step::Max(a, b) => Some(known[a].max(known[b])),
        }
    }
}

pub(super) struct Formulas {
    steps: Vec<Step>,
    /// The step that gives each of the phase's sizes.
    results: Vec<StepId>,
}

impl Formulas {
    pub fn of(table: &SizeTable, phase: &Phase) -> Formulas {
        let mut builder = Builder::default();
        let results = phase.sizes.iter().map(|&size| builder.sum(&table[size])).collect();
        Formulas { steps: builder.steps, results }
    }

    /// Puts the value of each size of their `phase` in `values`, given those of the graph's symbols.
    pub fn evaluate(&self, phase: &Phase, symbols: &[i64], values: &mut [i64]) -> Result<()> {
        let mut known: SmallVec<[i64; 128]> = SmallVec::with_capacity(self.steps.len());
        for step in &self.steps {
            let value = step.value(&known, symbols);
            known.push(value.ok_or_else(|| error!(Limit, "a size overflows when the dynamic sizes are {symbols:?}"))?);
        }
        for (size, &step) in phase.sizes.iter().zip(&self.results) {
            values[size.index()] = known[step];
        }
        let within = phase.spans.iter().all(|span| values[span.index()] <= MAX_ELEMENTS);
        ensure!(within, Limit, "a tensor passes the limit of 2^48 elements when the dynamic sizes are {symbols:?}");
        let defined = phase.divisors.iter().all(|divisor| values[divisor.index()] > 0);
        ensure!(defined, DivisionByZero, "a divisor is not positive when the dynamic sizes are {symbols:?}");
        Ok(())
    }
}

#[derive(Default)]
struct Builder<'a> {
    steps: Vec<Step>,
    sums: FxHashMap<&'a Expr, StepId>,
    atoms: FxHashMap<&'a Atom, StepId>,
}

impl<'a> Builder<'a> {
    fn sum(&mut self, expr: &'a Expr) -> StepId {
        if let Some(&step) = self.sums.get(expr) {
            return step;
        }
        let terms = match expr {
            Expr::Const(value) => vec![(*value, SmallVec::new())],
            Expr::Sum(terms) => terms
                .iter()
                .map(|term| (term.coefficient, term.factors.iter().map(|atom| self.atom(atom)).collect()))
                .collect(),
        };
        let step = self.push(Step::Sum(terms));
        self.sums.insert(expr, step);
        step
    }

    fn atom(&mut self, atom: &'a Atom) -> StepId {
        if let Some(&step) = self.atoms.get(atom) {
            return step;
        }
        let step = match atom {
            Atom::Var { symbol, .. } => Step::Symbol(symbol.size_id()),
            Atom::Div(a, b) => Step::Div(self.sum(a), self.sum(b)),
            Atom::Min(a, b) => Step::Min(self.sum(a), self.sum(b)),
            Atom::Max(a, b) => Step::Max(self.sum(a), self.sum(b)),
        };
        let step = self.push(step);
        self.atoms.insert(atom, step);
        step
    }

    fn push(&mut self, step: Step) -> StepId {
        self.steps.push(step);
        self.steps.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::program::SizeId;

    #[test]
    fn they_give_what_their_expressions_do() {
        let (mut rng, mut overflows) = (SmallRng::seed_from_u64(0), 0);
        for _ in 0..500 {
            let mut expressions = vec![Expr::size(0, 0, i64::MAX), Expr::size(1, 0, i64::MAX), Expr::Const(7)];
            for _ in 0..8 {
                let [a, b] = [(); 2].map(|()| &expressions[rng.random_range(0..expressions.len())]);
                let made = [a - b, a * b, a.div_floor(&b.greater(&Expr::ONE)), a.lesser(b), a.greater(b)];
                expressions.push(made[rng.random_range(0..made.len())].clone());
            }
            let phase = Phase { sizes: (0..expressions.len()).map(SizeId::new).collect(), ..Phase::default() };
            let symbols = [(); 2].map(|()| [0, 1, 5, 300, 1 << 40][rng.random_range(0..5)]);
            let expected: Option<Vec<i64>> = expressions.iter().map(|own| own.evaluate_at(&symbols)).collect();
            let (mut values, table) = (vec![0; expressions.len()], SizeTable { expressions, phases: Vec::new() });
            let outcome = Formulas::of(&table, &phase).evaluate(&phase, &symbols, &mut values);
            overflows += usize::from(expected.is_none());
            assert_eq!(outcome.ok().map(|()| values), expected, "{table:?} at {symbols:?}");
        }
        assert!((10..250).contains(&overflows), "{overflows}");
    }
}
