//! The interior of a nest that reads through padding: the rows and lanes in which no index is clamped.
//!
//! There every address steps evenly and no margin is selected, so a window over a padded image needs no padded copy.

use std::cell::RefCell;

use crate::base::{Atom, Expr, Symbol, Term};
use crate::compiler::kernel::{Form, LANE, Nest};

/// A nest's own code for its edges is slow, so it has an interior only if that can be at least this long.
const SHORTEST: i64 = 4;

/// Each condition is that an expression is not negative.
#[derive(Default)]
pub(super) struct Interior {
    /// Those that hold for a whole run, or not at all.
    pub fixed: Vec<Expr>,
    /// Those on the row, and those on the lane, each as `start + step * counter`.
    pub bounds: [Vec<(Expr, i64)>; 2],
}

impl Interior {
    /// Also gives the nest as it is there. `row` counts the loop around the strip.
    pub fn of(nest: &Nest, row: Symbol) -> Option<(Interior, Nest)> {
        if !matches!(nest.form, Form::Map | Form::FoldAcross { .. }) {
            return None;
        }
        let (interior, mut inner) = (RefCell::new(Interior::default()), nest.clone());
        for offset in inner.offsets().filter(|offset| !offset.is_polynomial()) {
            *offset = unclamped(offset, &|condition| interior.borrow_mut().assume(condition, row, &nest.lanes));
        }
        let interior = interior.into_inner();
        let is_useful = interior.bounds.iter().any(|bounds| !bounds.is_empty());
        (is_useful && inner.offsets().all(|offset| offset.is_well_formed())).then_some((interior, inner))
    }

    /// Takes the condition on, if it can.
    fn assume(&mut self, condition: Expr, row: Symbol, lanes: &Expr) -> bool {
        if condition.any_symbol(|symbol| matches!(symbol, Symbol::Loaded(_))) {
            return false;
        }
        let (axis, counter) = match [row, LANE].map(|counter| condition.mentions(counter)) {
            [false, false] => {
                keep_strictest(&mut self.fixed, condition, |own| own, |_| true);
                return true;
            }
            [true, false] => (0, row),
            [false, true] if lanes.range().1 >= SHORTEST => (1, LANE),
            _ => return false,
        };
        let Some((start, Expr::Const(step))) = condition.affine_in(counter) else { return false };
        keep_strictest(&mut self.bounds[axis], (start, step), |own| &own.0, |own| own.1 == step);
        true
    }
}

/// Adds a condition, unless one that is `alike` differs from it by a constant. Then the lesser of the two stays.
fn keep_strictest<T>(list: &mut Vec<T>, new: T, expr: impl Fn(&T) -> &Expr, is_alike: impl Fn(&T) -> bool) {
    let margins = list.iter_mut().filter(|own| is_alike(own));
    match margins.filter_map(|own| Some(((expr(&new) - expr(own)).as_const()?, own))).next() {
        Some((..0, own)) => *own = new,
        Some(_) => {}
        None => list.push(new),
    }
}

/// `expr`, with each minimum or maximum of a counter and a size as that counter, if `assume` takes the condition on.
fn unclamped(expr: &Expr, assume: &dyn Fn(Expr) -> bool) -> Expr {
    let counts = |own: &Expr| !own.has_only_sizes();
    let rebuild = |atom: &Atom| match atom {
        Atom::Var { .. } => Expr::from(atom.clone()),
        Atom::Div(a, b) => unclamped(a, assume).div_floor(b),
        Atom::Min(a, b) | Atom::Max(a, b) => {
            let (counter, limit) = if counts(a) { (unclamped(a, assume), b) } else { (unclamped(b, assume), a) };
            let is_least = matches!(atom, Atom::Min(..));
            if counts(&counter) && !counts(limit) && assume(if is_least { limit - &counter } else { &counter - limit })
            {
                counter
            } else if is_least {
                counter.lesser(limit)
            } else {
                counter.greater(limit)
            }
        }
    };
    let term =
        |term: &Term| term.factors.iter().fold(Expr::Const(term.coefficient), |product, atom| product * rebuild(atom));
    expr.terms().iter().fold(Expr::ZERO, |sum, next| sum + term(next))
}
