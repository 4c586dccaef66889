//! Brings stored sizes into today's canonical form.
//!
//! A file has its sizes in the form that its writer's algebra gave them. The verifier and the compiler compare sizes by
//! their structure, so each is built again here from its parts, by the arithmetic that a trace would use today.

use rustc_hash::FxHashMap;

use super::sizes as v1;
use crate::base::{Atom, Expr, Result, Symbol, ensure};
use crate::graph::MAX_SIZE_PARTS;

/// Normalizes the sizes of one graph or program.
pub(crate) struct Normalizer {
    /// Each symbolic size that it has seen. A graph has few, and repeats them in every node.
    known: FxHashMap<v1::Expr, Expr>,
    /// The most atoms that a size may have, and the most terms that it may multiply out to.
    most_parts: usize,
}

impl Normalizer {
    /// A graph may come from anyone, so its sizes are held to the verifier's limit before any algebra is done on them.
    pub fn for_graph() -> Normalizer {
        Normalizer { known: FxHashMap::default(), most_parts: MAX_SIZE_PARTS }
    }

    /// A program is decoded only if it is trusted, and its sizes are products of the graph's.
    pub fn for_program() -> Normalizer {
        Normalizer { known: FxHashMap::default(), most_parts: usize::MAX }
    }

    pub(super) fn size(&mut self, stored: v1::Expr) -> Result<Expr> {
        if let v1::Expr::Const(value) = stored {
            return Ok(Expr::Const(value));
        }
        if let Some(known) = self.known.get(&stored) {
            return Ok(known.clone());
        }
        self.check_parts(atoms(&stored))?;
        let size = self.sum(&stored)?;
        self.known.insert(stored, size.clone());
        Ok(size)
    }

    fn sum(&self, stored: &v1::Expr) -> Result<Expr> {
        let terms = match stored {
            v1::Expr::Const(value) => return Ok(Expr::Const(*value)),
            v1::Expr::Sum(terms) => terms,
        };
        let mut sum = Expr::ZERO;
        for term in terms {
            let mut product = Expr::Const(term.coefficient);
            for factor in &term.factors {
                // An atom may simplify to a sum, and a product of sums grows exponentially.
                product = product * self.atom(factor)?;
                self.check_parts(product.terms().len())?;
            }
            sum = sum + product;
            self.check_parts(sum.weight())?;
        }
        Ok(sum)
    }

    fn atom(&self, stored: &v1::Atom) -> Result<Expr> {
        Ok(match stored {
            v1::Atom::Var { symbol, min, max } => {
                let symbol = match *symbol {
                    v1::Symbol::Size(id) => Symbol::Size(id),
                    v1::Symbol::Loop(id) => Symbol::Loop(id),
                    v1::Symbol::Loaded(id) => Symbol::Loaded(id),
                };
                Expr::variable(symbol, *min, self.sum(max)?)
            }
            v1::Atom::Div(a, b) => self.sum(a)?.div_floor(&self.sum(b)?),
            v1::Atom::Min(a, b) => self.sum(a)?.lesser(&self.sum(b)?),
            v1::Atom::Max(a, b) => self.sum(a)?.greater(&self.sum(b)?),
        })
    }

    fn check_parts(&self, parts: usize) -> Result<()> {
        ensure!(parts <= self.most_parts, Format, "invalid graph: a size has over {} parts", self.most_parts);
        Ok(())
    }
}

/// The number of atoms at any depth.
fn atoms(size: &v1::Expr) -> usize {
    let v1::Expr::Sum(terms) = size else { return 0 };
    let within = |atom: &v1::Atom| match atom {
        v1::Atom::Var { max, .. } => atoms(max),
        v1::Atom::Div(a, b) | v1::Atom::Min(a, b) | v1::Atom::Max(a, b) => atoms(a) + atoms(b),
    };
    terms.iter().flat_map(|term| &term.factors).map(|atom| 1 + within(atom)).sum()
}

/// A size as it is stored.
pub(super) fn store(size: &Expr) -> v1::Expr {
    let terms = match size {
        Expr::Const(value) => return v1::Expr::Const(*value),
        Expr::Sum(terms) => terms,
    };
    let atom = |atom: &Atom| match atom {
        Atom::Var { symbol, min, max } => {
            let symbol = match *symbol {
                Symbol::Size(id) => v1::Symbol::Size(id),
                Symbol::Loop(id) => v1::Symbol::Loop(id),
                Symbol::Loaded(id) => v1::Symbol::Loaded(id),
            };
            v1::Atom::Var { symbol, min: *min, max: store(max) }
        }
        Atom::Div(a, b) => v1::Atom::Div(store(a), store(b)),
        Atom::Min(a, b) => v1::Atom::Min(store(a), store(b)),
        Atom::Max(a, b) => v1::Atom::Max(store(a), store(b)),
    };
    let stored = terms
        .iter()
        .map(|term| v1::Term { factors: term.factors.iter().map(atom).collect(), coefficient: term.coefficient });
    v1::Expr::Sum(stored.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn n() -> v1::Atom {
        v1::Atom::Var { symbol: v1::Symbol::Size(0), min: 2, max: v1::Expr::Const(99) }
    }

    fn sum<const N: usize>(terms: [(i64, Vec<v1::Atom>); N]) -> v1::Expr {
        v1::Expr::Sum(terms.map(|(coefficient, factors)| v1::Term { factors, coefficient }).into())
    }

    #[test]
    fn a_size_from_a_weaker_algebra_gets_the_present_form() {
        // 1 + (4 * n + 6) // 2 + max(n, 1), with the constant first and nothing simplified.
        let half = v1::Atom::Div(sum([(4, vec![n()]), (6, vec![])]), v1::Expr::Const(2));
        let clamped = v1::Atom::Max(sum([(1, vec![n()])]), v1::Expr::Const(1));
        let stored = sum([(1, vec![]), (1, vec![half]), (1, vec![clamped])]);
        assert_eq!(Normalizer::for_graph().size(stored).unwrap(), Expr::size(0, 2, 99) * 3 + 4);
    }

    #[test]
    fn a_size_that_would_multiply_out_without_end_is_refused() {
        let plus_one = |id: u32| {
            let variable = v1::Atom::Var { symbol: v1::Symbol::Size(id), min: 2, max: v1::Expr::Const(99) };
            v1::Atom::Div(sum([(1, vec![variable]), (1, vec![])]), v1::Expr::Const(1))
        };
        let refusal = Normalizer::for_graph().size(sum([(1, (0..100).map(plus_one).collect())])).unwrap_err();
        assert!(refusal.to_string().contains("over 512 parts"), "{refusal}");
    }

    #[test]
    fn so_is_a_division_whose_quotient_would() {
        let variable = |id: u32| v1::Atom::Var { symbol: v1::Symbol::Size(id), min: 2, max: v1::Expr::Const(99) };
        let divisor = sum::<31>(std::array::from_fn(|id| (1, vec![variable(id as u32)])));
        let quotient = v1::Atom::Div(sum([(1, (0..16).map(|_| variable(0)).collect())]), divisor);
        let refusal = Normalizer::for_graph().size(sum([(1, vec![quotient])])).unwrap_err();
        assert!(refusal.to_string().contains("over 512 parts"), "{refusal}");
    }
}
