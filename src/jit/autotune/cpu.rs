//! Tunes the CPU's program. Its choices are no part of its code, so one program serves every trial.

use std::sync::Arc;

use super::{Times, Tuner, clear_winner};
use crate::base::{Result, bail};
use crate::call::{Executable, Settings};
use crate::compiler::cpu;
use crate::program::cpu::{Choice, MOST_PANELS, Program, Sharing, Tuning};
use crate::runtime::cpu::{Linked, Team, Timer};

/// Replaces the program that runs here by a tuned one.
pub(super) fn tune(tuner: &mut Tuner<'_>, executable: &mut Executable) -> Result<()> {
    let running = executable.compiled.running_program().map_err(|error| error.about("autotuning runs the code"))?;
    let Some(untuned) = running.cloned() else { bail!(Argument, "only the native back end can be autotuned") };
    let (candidates, threads, mut found) = (candidates(), Team::size(), Vec::new());
    // A kernel is known by its number and its rows.
    let tunings = |times: &Times<(usize, usize)>| -> Vec<(usize, Tuning)> {
        let tuning = |(&(kernel, rows), times): (_, &Vec<_>)| {
            (kernel, Tuning { rows, threads, choice: fastest(&candidates, times) })
        };
        times.iter().map(tuning).collect()
    };
    for point in 0..tuner.points() {
        let call = tuner.call_at(executable, point)?;
        let trial = |number: usize| {
            let timer = Arc::new(Timer::for_trial(candidates[number]));
            call.run(executable, &Settings { timer: Some(timer.clone()), ..Settings::default() })?;
            Ok(timer.take_timings().into_iter().map(|timing| ((timing.kernel, timing.rows), timing.duration)).collect())
        };
        let improved =
            |times: &Times<_>| tunings(times).iter().filter(|(_, own)| own.choice != Choice::default()).count();
        found.extend(tunings(&tuner.search(&call, candidates.len(), trial, improved)?));
    }

    let (tuned, graph) = (Arc::new(with_tunings(&untuned, &found)), executable.compiled.graph().clone());
    // SAFETY: the code is the compiler's, and no tuning changes what it may touch.
    let linked = unsafe { Linked::link(graph, tuned.clone(), cpu::place(&tuned)?)? };
    executable.compiled.replace_program(linked);
    Ok(())
}

/// A kernel keeps its tunings, those that change nothing too, if any of them changes something.
fn with_tunings(untuned: &Program, found: &[(usize, Tuning)]) -> Program {
    let mut tuned = untuned.clone();
    let mut kernels = tuned.plan.launches_mut();
    for &(number, tuning) in found {
        kernels[number].tunings.push(tuning);
    }
    for kernel in kernels {
        if kernel.tunings.iter().all(|tuning| tuning.choice == Choice::default()) {
            kernel.tunings.clear();
        }
    }
    tuned
}

/// The rules' own choice comes first. Tiles and splits are tried apart, and the best of each are then taken together.
fn candidates() -> Vec<Choice> {
    let rules = Choice::default();
    let split = |(sharing, doublings)| Choice { sharing: Some(sharing), doublings, ..rules };
    let by_blocks = (-2..=2).map(|doublings| (Sharing::ByBlocks, doublings));
    let splits =
        by_blocks.chain([(Sharing::ByStage, -1), (Sharing::ByStage, 0), (Sharing::ByStage, 1), (Sharing::Alone, 0)]);
    let tiles = (1..=MOST_PANELS as u8).map(|panels| Choice { panels: Some(panels), ..rules });
    [rules].into_iter().chain(splits.map(split)).chain(tiles).collect()
}

/// `times` has a row for each round, with the seconds that each of `candidates` took.
fn fastest(candidates: &[Choice], times: &[Vec<f64>]) -> Choice {
    let best = |is_tile: bool| {
        let among = (1..candidates.len()).filter(|&number| candidates[number].panels.is_some() == is_tile);
        clear_winner(times, among).map(|number| candidates[number]).unwrap_or_default()
    };
    Choice { panels: best(true).panels, ..best(false) }
}

#[cfg(test)]
mod tests {
    use super::super::FEWEST_ROUNDS;
    use super::*;

    fn rounds(count: usize, time: impl Fn(usize, Choice) -> f64) -> Choice {
        let all = candidates();
        let times: Vec<Vec<f64>> =
            (0..count).map(|round| all.iter().map(|&choice| time(round, choice)).collect()).collect();
        fastest(&all, &times)
    }

    #[test]
    fn the_best_split_and_the_best_tile_are_joined() {
        let time =
            |_, choice: Choice| 10.0 - f64::from(choice.doublings) - f64::from(u8::from(choice.panels == Some(2)));
        assert_eq!(rounds(5, time), Choice { doublings: 2, sharing: Some(Sharing::ByBlocks), panels: Some(2) });
        assert_eq!(rounds(FEWEST_ROUNDS - 1, time), Choice::default());
    }

    #[test]
    fn a_choice_that_wins_only_now_and_then_is_not_taken() {
        let time = |round: usize, choice: Choice| if choice.doublings == 1 { [0.5, 1.1][round % 2] } else { 1.0 };
        assert_eq!(rounds(9, time), Choice::default());
    }
}
