//! Random graphs give the same results eagerly, compiled for fixed sizes, and loaded from an artifact with
//! dynamic sizes, at each vector width that this machine runs. Their buffers end at a protected page.

mod from_table;
mod generate;
#[cfg(feature = "cuda")]
mod on_gpu;
mod sizes;
mod steps;
mod whole_ranges;

use std::io::Write;

use generate::Family;
pub use generate::Program;
use tracekiln::Target;
use tracekiln::prelude::*;

use crate::gradients::loss;
use crate::protected::protected;

/// The bits of each element, with every NaN alike.
fn bits(tensor: &Tensor) -> Result<Vec<u64>> {
    if !tensor.dtype().is_float() {
        return Ok(tensor.cast(DType::I64).to_vec::<i64>()?.into_iter().map(|x| x as u64).collect());
    }
    Ok(tensor
        .cast(DType::F64)
        .to_vec::<f64>()?
        .into_iter()
        .map(|x| if x.is_nan() { u64::MAX } else { x.to_bits() })
        .collect())
}

fn agree(got: &[Tensor], expected: &[Tensor], family: Family) -> Result<(), String> {
    assert_eq!(got.len(), expected.len());
    for (number, (got, expected)) in got.iter().zip(expected).enumerate() {
        let same = (got.dtype(), got.dims()) == (expected.dtype(), expected.dims())
            && match family {
                Family::Exact => bits(got).unwrap() == bits(expected).unwrap(),
                Family::Smooth => got.allclose(expected, 1e-4, 1e-4).unwrap(),
            };
        if !same {
            return Err(format!("output {number} is\n{got}\nand not\n{expected}"));
        }
    }
    Ok(())
}

fn check(
    program: &Program,
    target: Target,
    path: &std::path::Path,
    fixed_cases: &[usize],
    expected: &[(Vec<Tensor>, Vec<Tensor>)],
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let function = Compiler::new().targets([target]).compile(|inputs: &[Tensor]| program.run(inputs));
    function.aot_compile(&program.fake_inputs())?.save(path)?;
    // SAFETY: this test wrote the file.
    let loaded = unsafe { tracekiln::load(path) }?;
    for (number, (case, (inputs, expected))) in program.cases.iter().zip(expected).enumerate() {
        let dynamic: Vec<Tensor> = protected(|| loaded.call(inputs))?;
        agree(&dynamic, expected, program.family).map_err(|why| format!("loaded, at {case:?}: {why}"))?;
        if fixed_cases.contains(&number) {
            function.call(inputs)?;
            let fixed = protected(|| function.call(inputs))?;
            agree(&fixed, &dynamic, Family::Exact)
                .map_err(|why| format!("compiled against loaded, at {case:?}: {why}"))?;
        }
    }
    // At the least sizes, where guards are likeliest to refuse, it has an answer if eager mode has one.
    for case in [[0, 0], [0, 2], [1, 0], [1, 1], [1, 3], [2, 1]] {
        let inputs = program.inputs_for(case);
        let Ok(expected) = program.run_checking_all(&inputs) else { continue };
        let got: Vec<Tensor> = protected(|| loaded.call(&inputs)).map_err(|why| format!("at {case:?}: {why}"))?;
        if program.family == Family::Exact {
            agree(&got, &expected, Family::Exact).map_err(|why| format!("loaded, at {case:?}: {why}"))?;
        }
    }
    Ok(())
}

/// The gradients of a smooth program, from one artifact for all its cases, and from a step that computes them itself.
fn check_gradients(
    program: &Program,
    cases: &[(Vec<Tensor>, Vec<Tensor>)],
    compiler: &Compiler,
    device: Device,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let of = |outputs: Vec<Tensor>, inputs: &Vec<Tensor>| {
        // Every input counts a little, so that each has a gradient.
        let gradients = loss(&[outputs, inputs.clone()].concat()).backward()?.wrt(inputs);
        gradients.iter().try_for_each(Tensor::check).map(|()| gradients)
    };
    let eagerly = |inputs: &[Tensor]| {
        let tracked = inputs.to_vec().requires_grad();
        of(program.run(&tracked)?, &tracked)
    };
    let halves = compiler
        .compile(|inputs: &[Tensor]| program.run(inputs))
        .aot_compile(&program.fake_inputs().requires_grad())?;
    for (number, (inputs, _)) in cases.iter().enumerate() {
        let (expected, inputs) = (eagerly(inputs)?, &inputs.to(device));
        let tracked = inputs.requires_grad();
        let by_halves = || of(halves.call(&tracked)?, &tracked);
        // A GPU keeps the programs of its eager ops, which would use up the protected pages.
        let mut forms = vec![if device == Device::Cpu { protected(by_halves) } else { by_halves() }?];
        forms.extend((number == 1).then(|| compiler.compile(eagerly).call(inputs)).transpose()?);
        for (got, expected) in forms.iter().flat_map(|form| form.iter().zip(&expected)) {
            let scale = expected.flatten(0, -1).abs().pad([1, 0], 1).amax(0).cast(DType::F64).item::<f64>()?;
            if scale < 1e3 && !got.to(Device::Cpu).allclose(expected, 0.0, 1e-3 * scale)? {
                return Err(format!("at {:?}, a gradient is\n{got}\nand not\n{expected}", program.cases[number]).into());
            }
        }
    }
    Ok(())
}

/// Returns how often each row of the table was used. The seeds take turns at the targets, since the table itself runs
/// each row on all of them. Unless it is `thorough`, they also take turns at the cases that are compiled for their own
/// sizes, and at gradients.
fn sweep(seeds: std::ops::Range<u64>, thorough: bool) -> Vec<usize> {
    let (folder, targets) = (tempfile::tempdir().unwrap(), Target::supported());
    // An odd number of threads, whatever the machine has, makes the splits uneven.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    let (mut uses, mut failed) = (vec![0; from_table::ROWS.len()], Vec::new());
    for seed in seeds {
        // After a signal, this is all that says which one it was.
        print!("\r{seed} ");
        let _ = std::io::stdout().flush();
        let program = Program::generate(seed);
        program.rows().for_each(|row| uses[row] += 1);
        let inputs = program.cases.iter().map(|&case| protected(|| program.inputs_for(case)));
        let expected: Vec<_> = inputs.map(|inputs| (inputs.clone(), program.run(&inputs).unwrap())).collect();
        // The row that a seed tries is its remainder, so the turns go by its quotient too.
        let turn = seed as usize + seed as usize / uses.len();
        let target = targets[turn % targets.len()];
        let fixed_cases = if thorough { &[0, 1][..] } else { &[0, 1][turn / targets.len() % 2..][..1] };
        let check = || pool.install(|| check(&program, target, &folder.path().join("f.kiln"), fixed_cases, &expected));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check)).unwrap_or(Err("it panics".into()));
        let failure = outcome.err().map(|why| format!("seed {seed} on {target}: {why}"));
        let has_gradients = program.family == Family::Smooth && (thorough || (turn / 4).is_multiple_of(4));
        let failure = failure.or_else(|| {
            has_gradients.then(|| {
                pool.install(|| check_gradients(&program, &expected, &Compiler::new(), Device::Cpu))
                    .err()
                    .map(|why| format!("seed {seed}: {why}"))
            })?
        });
        if let Some(failure) = failure {
            let graph = compile(|inputs: &[Tensor]| program.run(inputs)).trace(&program.fake_inputs());
            println!("\n{failure}\n{}", graph.map(|graph| format!("{graph:#}")).unwrap_or_default());
            failed.push(seed);
        }
    }
    assert!(failed.is_empty(), "the seeds {failed:?} fail");
    uses
}

#[test]
fn a_quick_share() {
    sweep(0..from_table::ROWS.len() as u64 / 2, true);
}

#[test]
fn another_quick_share() {
    sweep(from_table::ROWS.len() as u64 / 2..from_table::ROWS.len() as u64, true);
}

/// The range that the variable `SEEDS` names.
pub fn seeds() -> std::ops::Range<u64> {
    crate::common::seeds(0..20000)
}

/// `SEEDS=0..200000 cargo test --release --test ops long_sweep -- --ignored --nocapture`
#[test]
#[ignore = "takes many minutes"]
fn a_long_sweep() {
    let seeds = seeds();
    let (uses, row) =
        sweep(seeds.clone(), false).into_iter().zip(&*from_table::ROWS).min_by_key(|(uses, _)| *uses).unwrap();
    println!("the rarest row is used {uses} times: {}", row.0.rust);
    assert!(uses > 0 || seeds.end - seeds.start < 10_000);
}
