//! The random graphs on a GPU, against eager mode on the CPU.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rayon::prelude::*;
use tracekiln::Gpu;
use tracekiln::prelude::*;

use super::generate::{Family, Program};
use super::{agree, check_gradients, seeds};
use crate::common::reloaded;
use crate::on_gpu::{GPU, kinds, share_of};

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
    let fails = |&seed: &u64| {
        let program = Program::generate(seed);
        let outcome = catch_unwind(AssertUnwindSafe(|| check(seed, &program, &kinds)));
        let Err(why) = outcome.unwrap_or(Err("it panics".into())) else { return false };
        let graph = compile(|inputs: &[Tensor]| program.run(inputs)).trace(&program.fake_inputs());
        println!("seed {seed}: {why}\n{}", graph.map(|graph| format!("{graph:#}")).unwrap_or_default());
        true
    };
    let failed: Vec<u64> = seeds.par_iter().copied().filter(fails).collect();
    assert!(!seeds.is_empty() && failed.is_empty(), "the seeds {failed:?} fail");
    println!("{} graphs agree, for {kinds:?}", seeds.len());
}
