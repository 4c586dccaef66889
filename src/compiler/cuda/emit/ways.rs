//! Chooses among the ways to run a kernel: by rules, or as autotuning has found best.

use super::emitter::{Context, Emitted};
use crate::base::{Expr, Result};

/// No kernel has more ways.
pub(crate) const MOST_WAYS: usize = 12;

/// One way to run a kernel. Each condition holds where it is not negative.
pub(super) struct Way<T> {
    /// Where it gives the right result, and where among those the rules prefer it to any later way.
    pub serves: Expr,
    pub suits: Expr,
    pub method: T,
}

impl<T> Way<T> {
    /// One that serves any sizes.
    pub fn new(suits: Expr, method: T) -> Way<T> {
        Way { serves: Expr::ZERO, suits, method }
    }

    /// One that only autotuning takes.
    pub fn spare(method: T) -> Way<T> {
        Way::new(Expr::Const(-1), method)
    }
}

/// A way that is to be taken, where it serves, whatever the rules say.
#[derive(Clone)]
pub(crate) struct Pick {
    /// The kernel's number, or none for all.
    pub kernel: Option<usize>,
    pub way: usize,
    /// The sizes at which it was timed. It holds within a factor of two of their work, or with none, everywhere.
    pub symbols: Option<Vec<i64>>,
}

/// Emits each of the `ways` that some call may take. At any sizes, one of them must serve and suit.
pub(super) fn choose<T>(
    context: Context<'_>,
    ways: &[Way<T>],
    emit: impl Fn(&T) -> Result<Emitted>,
) -> Result<Vec<Emitted>> {
    debug_assert!(ways.len() <= MOST_WAYS);
    let picks = context.picks.iter().filter(|pick| pick.kernel.is_none_or(|kernel| kernel == context.number));
    let picked = picks.filter_map(|pick| Some((ways.get(pick.way)?, is_near(context, pick.symbols.as_deref())?)));
    let mut variants = Vec::new();
    for (way, is_wanted) in picked.chain(ways.iter().map(|way| (way, way.suits.clone()))) {
        let when = all([way.serves.clone(), is_wanted]);
        match when.range() {
            (0.., _) => {
                variants.push(emit(&way.method)?);
                return Ok(variants);
            }
            (_, 0..) => variants.push(Emitted { when: Some(when), ..emit(&way.method)? }),
            _ => {}
        }
    }
    unreachable!("the last way that is no spare takes all that are left")
}

/// Where the kernel's values have about as many elements as at these `symbols`, unless that depends on data.
fn is_near(context: Context<'_>, symbols: Option<&[i64]>) -> Option<Expr> {
    let Some(symbols) = symbols else { return Some(Expr::ZERO) };
    let counts =
        context.kernel.writes.iter().chain(&context.kernel.reads).map(|&value| context.block[value].ty.count());
    let work = counts.filter(|count| count.as_const().is_none()).fold(Expr::ZERO, |sum, count| sum + count);
    let timed = work.evaluate_at(symbols)?;
    Some(all([&work * 2 - timed, Expr::Const(2 * timed) - &work]))
}

/// What is negative where any of the `conditions` is.
pub(super) fn all(conditions: impl IntoIterator<Item = Expr>) -> Expr {
    let open = conditions.into_iter().filter(|condition| !condition.is_non_negative());
    open.reduce(|a, b| a.lesser(&b)).unwrap_or(Expr::ZERO)
}
