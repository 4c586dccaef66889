//! Tunes a GPU's program. Each choice is other code, so each trial has a program of its own, in which every kernel takes
//! its way of the same number.

use std::sync::Arc;

use super::{Times, Tuner, clear_winner};
use crate::base::{Result, ensure};
use crate::call::{Executable, Settings};
use crate::compiler::cuda::{MOST_WAYS, Pick, compile_tuned};
use crate::program::cuda::Kernel;
use crate::runtime::LaunchLog;
use crate::runtime::cuda::{Context, Linked};

/// Replaces the program that runs on the GPU of this `number` by a tuned one.
pub(super) fn tune(tuner: &mut Tuner<'_>, executable: &mut Executable, number: usize) -> Result<()> {
    ensure!(executable.compiled.is_native(), Argument, "only the native back end can be autotuned");
    let (graph, context) = (executable.compiled.graph().clone(), Context::get(number)?);
    let untuned = executable.compiled.gpu_code().linked(&graph, number)?;
    let link = |picks: &[Pick]| {
        let program = Arc::new(compile_tuned(&graph, untuned.program().code.gpu, picks)?);
        // SAFETY: the program is the compiler's for this graph, and of a kind that already runs on the GPU.
        unsafe { Linked::link(context, graph.clone(), program) }.map(Arc::new)
    };
    // The layers of a model have equal kernels, whose times are added up. The first of them stands for all.
    let kernels = untuned.program().kernels();
    let is_like =
        |a: &Kernel, b: &Kernel| a.variants.iter().map(|own| own.module).eq(b.variants.iter().map(|own| own.module));
    let first_like: Vec<usize> = kernels
        .iter()
        .map(|&kernel| kernels.iter().position(|&other| is_like(kernel, other)).expect("it is like itself"))
        .collect();

    let (mut trials, mut picks) = (vec![untuned.clone()], Vec::new());
    for point in 0..tuner.points() {
        let call = tuner.call_at(executable, point)?;
        // What the rules launch for each kernel. Their trial comes first, and a way that launches the same is not timed.
        let mut by_rules = vec![None; kernels.len()];
        let trial = |candidate: usize| {
            while trials.len() <= candidate {
                trials.push(link(&[Pick { kernel: None, way: trials.len() - 1, symbols: None }])?);
            }
            executable.compiled.gpu_code().switch_to(number, trials[candidate].clone());
            // The first call warms the caches, and has the driver compile what is new.
            let log = Arc::new(LaunchLog::default());
            call.run(executable, &Settings::default())?;
            call.run(executable, &Settings { gpu_log: Some(log.clone()), ..Settings::default() })?;
            let mut times = Vec::new();
            for launch in log.take() {
                let usual = by_rules[launch.kernel].get_or_insert_with(|| launch.description.clone());
                let is_new = candidate == 0 || *usual != launch.description;
                times.extend(is_new.then_some((first_like[launch.kernel], launch.duration)));
            }
            Ok(times)
        };
        let winners = |times: &Times<usize>| -> Vec<(usize, usize)> {
            let winner_for = |first: &usize| clear_winner(times.get(first)?, 1..=MOST_WAYS);
            first_like.iter().enumerate().filter_map(|(kernel, first)| Some((kernel, winner_for(first)? - 1))).collect()
        };
        let found = winners(&tuner.search(&call, 1 + MOST_WAYS, trial, |times| winners(times).len())?);
        picks.extend(found.into_iter().map(|(kernel, way)| Pick {
            kernel: Some(kernel),
            way,
            symbols: Some(call.symbols.clone()),
        }));
    }
    executable.compiled.replace_gpu_program(number, link(&picks)?);
    Ok(())
}
