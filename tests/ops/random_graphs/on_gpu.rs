//! The random graphs on a GPU, against eager mode on the CPU.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rayon::prelude::*;
use tracekiln::Gpu;
use tracekiln::prelude::*;

use super::from_table::ROWS;
use super::generate::{Family, Program};
use super::{agree, check_gradients, seeds};
use crate::common::reloaded;
use crate::on_gpu::{GPU, kind_on_gpu, kinds, share_of};

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// One artifact for each kind of GPU serves every case. The seeds take turns at the forms that compile more.
fn check(seed: u64, program: &Program, kinds: &[Gpu]) -> Result<(), Failure> {
    let inputs = program.cases.iter().map(|&case| program.inputs_for(case));
    let cases: Vec<_> = inputs.map(|inputs| (inputs.clone(), program.run(&inputs).unwrap())).collect();
    let judge = |got: Result<Vec<Tensor>>, expected: &[Tensor]| -> Result<(), Failure> {
        let got = got?.to(Device::Cpu);
        got.iter().try_for_each(Tensor::check)?;
        Ok(agree(&got, expected, program.family)?)
    };
    for &gpu in kinds {
        let function = Compiler::new().gpus([gpu]).compile(|inputs: &[Tensor]| program.run(inputs));
        let loaded = reloaded(&function.aot_compile(&program.fake_inputs())?)?;
        // The third call of the last case replays a CUDA graph.
        for number in [0, 1, 2, 2, 2] {
            let (case, (inputs, expected)) = (program.cases[number], &cases[number]);
            judge(loaded.call(&inputs.to(GPU)), expected).map_err(|why| format!("for {gpu}, at {case:?}: {why}"))?;
        }
        for case in [[0, 0], [0, 2], [1, 0], [1, 1], [1, 3], [2, 1]] {
            let inputs = program.inputs_for(case);
            let Ok(expected) = program.run_checking_all(&inputs) else { continue };
            let got = loaded.call(&inputs.to(GPU));
            let outcome =
                if program.family == Family::Exact { judge(got, &expected) } else { got.map(drop).map_err(Into::into) };
            outcome.map_err(|why| format!("for {gpu}, at {case:?}: {why}"))?;
        }
    }
    let compiler = Compiler::new().gpus([kinds[(seed / 12) as usize % kinds.len()]]);
    let (case, (inputs, expected)) = (program.cases[seed as usize % 3], &cases[seed as usize % 3]);
    match seed % 4 {
        0 => {
            let got = compiler.compile(|inputs: &[Tensor]| program.run(inputs)).call(&inputs.to(GPU));
            Ok(judge(got, expected).map_err(|why| format!("compiled, at {case:?}: {why}"))?)
        }
        1 if program.family == Family::Smooth => check_gradients(program, &cases, &compiler, GPU),
        _ => Ok(()),
    }
}

/// `SEEDS=0..5000 cargo test --all-features --test ops random_graphs::on_gpu -- --ignored --nocapture`
#[test]
#[ignore = "needs a GPU"]
fn a_sweep() {
    let (seeds, kinds) = (share_of(seeds()), kinds());
    // A program may pass the last bit of an exact op to one that jumps. A few such ops are exact only on the CPU.
    let is_comparable =
        |(_, program): &(u64, Program)| program.rows().all(|row| kind_on_gpu(&ROWS[row].0) == ROWS[row].0.kind);
    let programs = seeds.into_par_iter().map(|seed| (seed, Program::generate(seed))).filter(is_comparable);
    let fails = |seed: u64, program: Program| {
        let outcome = catch_unwind(AssertUnwindSafe(|| check(seed, &program, &kinds)));
        let Err(why) = outcome.unwrap_or(Err("it panics".into())) else { return false };
        let graph = compile(|inputs: &[Tensor]| program.run(inputs)).trace(&program.fake_inputs());
        println!("seed {seed}: {why}\n{}", graph.map(|graph| format!("{graph:#}")).unwrap_or_default());
        true
    };
    let outcomes: Vec<(u64, bool)> = programs.map(|(seed, program)| (seed, fails(seed, program))).collect();
    let failed: Vec<u64> = outcomes.iter().filter(|(_, fails)| *fails).map(|(seed, _)| *seed).collect();
    assert!(!outcomes.is_empty() && failed.is_empty(), "the seeds {failed:?} fail");
    println!("{} graphs agree, for {kinds:?}", outcomes.len());
}
