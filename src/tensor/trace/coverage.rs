//! Finds out how much of its declared ranges a function serves, by trying its guards on sizes.

use std::collections::BTreeSet;

use super::sizes::{TraceSizes, TraceSymbol};
use crate::base::{List, Result, error};
use crate::graph::Guard;

/// Every combination of the declared sizes is tried if there are no more than this.
const MOST_COMBINATIONS: usize = 1 << 12;
/// Otherwise so many are, with each size at its greatest or within `NEAR` of its least.
const SAMPLES: usize = 1 << 8;
const NEAR: i64 = 40;
/// A size with no bound of its own is not tried at its greatest, where only the limit of all sizes would show.
const GREATEST_TRIED: i64 = 1 << 32;

/// Describes each of `guards` that refuses declared sizes. One that turns out to refuse none is marked as implied.
///
/// # Errors
/// If the guards refuse every call.
pub(super) fn narrowings(sizes: &TraceSizes, guards: &mut [Guard]) -> Result<Vec<String>> {
    let mut guards: Vec<&mut Guard> = guards.iter_mut().filter(|guard| !guard.is_implied).collect();
    let mentioned = given_behind(sizes, guards.iter().flat_map(|guard| guard.condition.expr().size_ids()));
    let declared: Vec<usize> = mentioned.iter().copied().filter(|&id| sizes.symbols[id].is_declared()).collect();
    if declared.is_empty() {
        return Ok(Vec::new());
    }
    let trials = Trials::over(&sizes.symbols, declared);
    let is_exhaustive = trials.combinations.is_some() && trials.declared.len() == mentioned.len();

    // For each guard, the first trial that it refuses, and whether it is ever the first guard to refuse one.
    let (mut refused, mut is_needed) = (vec![None; guards.len()], vec![false; guards.len()]);
    let mut accepts_any = false;
    for trial in 0..trials.combinations.unwrap_or(SAMPLES) {
        let values = trials.values(trial);
        let failed: Vec<usize> = (0..guards.len()).filter(|&own| !guards[own].condition.holds_at(&values)).collect();
        match failed.first() {
            Some(&first) => is_needed[first] = true,
            None => accepts_any = true,
        }
        failed.into_iter().for_each(|guard| refused[guard] = refused[guard].or(Some(trial)));
    }

    let names = sizes.names();
    if is_exhaustive && !accepts_any {
        let last = &guards[is_needed.iter().rposition(|&own| own).expect("some guard has refused")];
        let ranges = List(trials.declared.iter().map(|&id| &sizes.symbols[id].symbol));
        let condition = last.condition.show(&names);
        return Err(error!(Guard, "it needs {condition}, which with the guards before it never holds for {ranges}")
            .at(&last.origin));
    }
    let mut narrowings = Vec::new();
    for ((guard, refused), is_needed) in guards.iter_mut().zip(refused).zip(is_needed) {
        guard.is_implied = is_exhaustive && !is_needed;
        if let (false, Some(trial)) = (guard.is_implied, refused) {
            let values = trials.values(trial);
            let example = List(trials.declared.iter().map(|&id| format!("{} = {}", names[id], values[id])));
            narrowings.push(format!(
                "{} needs {}, and so refuses {example}",
                guard.origin,
                guard.condition.show(&names)
            ));
        }
    }
    Ok(narrowings)
}

/// The symbols that arguments give, and that those numbered `ids` are or depend on.
fn given_behind(sizes: &TraceSizes, ids: impl Iterator<Item = usize>) -> Vec<usize> {
    let (mut pending, mut given): (BTreeSet<usize>, _) = (ids.collect(), Vec::new());
    while let Some(id) = pending.pop_last() {
        match &sizes.symbols[id].formula {
            Some(formula) => pending.extend(formula.size_ids()),
            None => given.insert(0, id),
        }
    }
    given
}

/// Numbered choices of values for some declared symbols.
struct Trials<'a> {
    symbols: &'a [TraceSymbol],
    declared: Vec<usize>,
    /// How many choices there are, if they are few enough to try all.
    combinations: Option<usize>,
}

impl<'a> Trials<'a> {
    fn over(symbols: &'a [TraceSymbol], declared: Vec<usize>) -> Trials<'a> {
        let counts = declared.iter().map(|&id| (symbols[id].symbol.max - symbols[id].symbol.min + 1) as usize);
        let combinations = Some(counts.fold(1, usize::saturating_mul)).filter(|&all| all <= MOST_COMBINATIONS);
        Trials { symbols, declared, combinations }
    }

    /// The value of every symbol in one trial.
    fn values(&self, trial: usize) -> Vec<i64> {
        let (mut values, mut digits) = (Vec::with_capacity(self.symbols.len()), trial as i64);
        for (id, TraceSymbol { symbol, example, formula, .. }) in self.symbols.iter().enumerate() {
            let count = symbol.max - symbol.min + 1;
            values.push(match formula {
                Some(formula) => formula.evaluate_at(&values).unwrap_or(symbol.min),
                None if !self.declared.contains(&id) => example.unwrap_or(symbol.min),
                None if self.combinations.is_some() => {
                    let digit = digits % count;
                    digits /= count;
                    symbol.min + digit
                }
                None if trial == 0 => symbol.min,
                None => match xxhash_rust::xxh3::xxh3_64_with_seed(&id.to_le_bytes(), trial as u64) {
                    hash if hash % 4 == 0 && symbol.max <= GREATEST_TRIED => symbol.max,
                    hash => symbol.min + (hash >> 32) as i64 % count.min(NEAR),
                },
            });
        }
        values
    }
}
