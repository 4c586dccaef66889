//! Cuts the loop around a strip into runs, within which every address moves by a constant step.
//!
//! A kernel's rows count through several axes, so offsets divide the row's number. Along the last of those axes they do
//! not. So a routine divides once for each run, and one call of a wide loop can take all of a run's rows.

use crate::base::{Atom, Expr, Symbol};
use crate::compiler::kernel::{DEPTH, Form, Nest, ROW, middle_loop};

/// Counts the runs.
pub(super) const RUN: Symbol = Symbol::Loop(u32::MAX);

pub(super) struct Runs {
    /// The counter of the loop around the strip. With a period, it counts within a run.
    pub symbol: Symbol,
    /// The length of a whole run, unless the loop is one run.
    pub period: Option<Expr>,
}

impl Runs {
    /// Rewrites the offsets of `nest` in terms of its runs.
    pub fn cut(nest: &mut Nest) -> Runs {
        let symbol = match (&nest.form, nest.middle.len()) {
            (Form::FoldAcross { .. }, _) => DEPTH,
            (_, 0) => ROW,
            (_, count) => middle_loop(count - 1),
        };
        let (mut extent, mut divisors) = (None, Vec::new());
        for offset in nest.offsets() {
            offset.any_atom(&mut |atom| {
                match atom {
                    Atom::Var { symbol: own, max, .. } if *own == symbol => extent = Some(max + 1),
                    Atom::Div(dividend, divisor) if dividend.mentions(symbol) && !divisors.contains(divisor) => {
                        divisors.push(divisor.clone());
                    }
                    _ => {}
                }
                false
            });
        }
        for period in divisors {
            let Some(count) = extent.as_ref().and_then(|extent| extent.div_exact(&period)) else { continue };
            let position = Expr::index(RUN, &count) * &period + Expr::index(symbol, &period);
            let mut divides = |atom: &Atom| matches!(atom, Atom::Div(dividend, _) if dividend.mentions(symbol));
            let (mut cut, in_run) = (nest.clone(), |own| (own == symbol).then(|| position.clone()));
            let rewrite = |offset: &mut Expr| {
                *offset = offset.substitute(&in_run);
                !offset.any_atom(&mut divides) && offset.is_well_formed()
            };
            if cut.offsets().all(rewrite) {
                *nest = cut;
                return Runs { symbol, period: Some(period) };
            }
        }
        Runs { symbol, period: None }
    }
}
