//! Turns guards of equality into equal expressions, so that the compiler sees one size where the trace
//! had two symbols, and a number where it fixed one.

use crate::base::{Condition, Error, Expr, List, Result, Symbol, error};
use crate::graph::{Fate, Graph, Guard};

/// The symbol and the value for which `expr` is zero, if it has one symbol and is linear in it.
pub(super) fn solve(expr: &Expr) -> Option<(usize, i64)> {
    let symbol @ Symbol::Size(id) = leading_symbol(expr)? else { return None };
    let (base, stride) = expr.affine_in(symbol)?;
    let (base, stride) = (base.as_const()?, stride.as_const()?);
    (base.checked_rem(stride)? == 0).then(|| (id as usize, -(base / stride)))
}

/// The two symbols of which `expr` is the difference, the earlier first.
pub(super) fn difference(expr: &Expr) -> Option<(usize, usize)> {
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

/// Fails if that leaves a guard which no call could pass.
pub(super) fn unify_sizes(graph: &mut Graph) -> Result<()> {
    while let Some(fates) = merged(graph)? {
        graph.rearrange_sizes(fates);
    }
    graph.signature.guards.retain(|guard| guard.condition.settled() != Some(true));
    match graph.signature.guards.iter().find(|guard| guard.condition.settled() == Some(false)) {
        Some(guard) => Err(never_holds(graph, guard)),
        None => Ok(()),
    }
}

fn never_holds(graph: &Graph, guard: &Guard) -> Error {
    let ranges = List(&graph.signature.symbols);
    error!(Guard, "what it needs of sizes never holds together with the other guards, for {ranges}").at(&guard.origin)
}

/// The fates of the symbols, if a guard fixes any that an argument gives, or makes two of those equal.
fn merged(graph: &Graph) -> Result<Option<Vec<Fate>>> {
    let (mut fates, mut is_changed) = (graph.fates(), false);
    for guard in &graph.signature.guards {
        let Condition::Zero(expr) = &guard.condition else { continue };
        if let Some((id, value)) = solve(expr)
            && matches!(&fates[id], Fate::Given(symbol) if (symbol.min..=symbol.max).contains(&value))
        {
            (fates[id], is_changed) = (Fate::Fixed(value), true);
        } else if let Some((first, second)) = difference(expr)
            && let Ok([Fate::Given(kept), Fate::Given(merged)]) = fates.get_disjoint_mut([first, second])
        {
            (kept.min, kept.max) = (kept.min.max(merged.min), kept.max.min(merged.max));
            if kept.min > kept.max {
                return Err(never_holds(graph, guard));
            }
            (fates[second], is_changed) = (Fate::SameAs(first), true);
        }
    }
    Ok(is_changed.then_some(fates))
}
