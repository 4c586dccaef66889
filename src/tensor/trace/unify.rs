//! Turns guards of equality into equal expressions, so that the compiler sees one size where the trace
//! had two symbols, and a number where it fixed one.

use crate::base::{Condition, Expr, Symbol};
use crate::graph::{Graph, SizeSymbol};

/// The symbol and the value for which `expr` is zero, if it has one symbol and is linear in it.
pub(super) fn solve(expr: &Expr) -> Option<(usize, i64)> {
    let symbol @ Symbol::Size(id) = leading_symbol(expr)? else { return None };
    let (base, stride) = expr.affine_in(symbol)?;
    let (base, stride) = (base.as_const()?, stride.as_const()?);
    (base.checked_rem(stride)? == 0).then(|| (id as usize, -(base / stride)))
}

/// The two symbols of which `expr` is the difference, the earlier first.
fn difference(expr: &Expr) -> Option<(usize, usize)> {
    let first @ Symbol::Size(a) = leading_symbol(expr)? else { return None };
    let (rest, Expr::Const(1)) = expr.affine_in(first)? else { return None };
    let Symbol::Size(b) = (rest * -1).as_symbol()? else { return None };
    Some((a.min(b) as usize, a.max(b) as usize))
}

fn leading_symbol(expr: &Expr) -> Option<Symbol> {
    let mut leading = None;
    expr.any_symbol(|symbol| leading.replace(symbol).is_none());
    leading
}

#[derive(Clone, Copy)]
enum Fate {
    Kept,
    Fixed(i64),
    SameAs(usize),
}

pub(super) fn unify_sizes(graph: &mut Graph) {
    loop {
        let signature = &mut graph.signature;
        let mut symbols = signature.symbols.clone();
        let mut fates = vec![Fate::Kept; symbols.len()];
        for guard in &signature.guards {
            let Condition::Zero(expr) = &guard.condition else { continue };
            if let Some((id, value)) = solve(expr)
                && matches!(fates[id], Fate::Kept)
                && (symbols[id].min..=symbols[id].max).contains(&value)
            {
                fates[id] = Fate::Fixed(value);
            } else if let Some((kept, merged)) = difference(expr)
                && matches!((fates[kept], fates[merged]), (Fate::Kept, Fate::Kept))
            {
                fates[merged] = Fate::SameAs(kept);
                symbols[kept].min = symbols[kept].min.max(symbols[merged].min);
                symbols[kept].max = symbols[kept].max.min(symbols[merged].max);
            }
        }
        if fates.iter().all(|fate| matches!(fate, Fate::Kept)) {
            return signature.guards.retain(|guard| guard.condition.settled() != Some(true));
        }

        let mut kept: Vec<SizeSymbol> = Vec::new();
        let mut values: Vec<Expr> = Vec::new();
        for (symbol, fate) in symbols.into_iter().zip(fates) {
            values.push(match fate {
                Fate::Fixed(value) => Expr::Const(value),
                Fate::SameAs(earlier) => values[earlier].clone(),
                Fate::Kept => {
                    let size = Expr::size(kept.len() as u32, symbol.min, symbol.max);
                    kept.push(symbol);
                    size
                }
            });
        }
        let replacement = |symbol| if let Symbol::Size(id) = symbol { Some(values[id as usize].clone()) } else { None };
        signature.symbols = kept;
        signature.arguments.substitute(&replacement);
        signature.results.substitute(&replacement);
        signature.guards.iter_mut().for_each(|guard| guard.condition = guard.condition.substitute(&replacement));
        graph.body.substitute(&replacement);
    }
}
