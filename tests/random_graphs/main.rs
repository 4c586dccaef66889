//! Random graphs give the same results eagerly, compiled for fixed sizes, and loaded from an artifact with
//! dynamic sizes, at each vector width that this machine runs.

mod generate;

use generate::{Family, Program};
use tracekiln::Target;
use tracekiln::prelude::*;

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
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let function = Compiler::new().targets([target]).compile(|inputs: &[Tensor]| program.run(inputs));
    function.aot_compile(&program.fake_inputs())?.save(path)?;
    // SAFETY: this test wrote the file.
    let loaded = unsafe { tracekiln::load(path) }?;
    for (number, &case) in program.cases.iter().enumerate() {
        let inputs = program.inputs_for(case);
        let dynamic: Vec<Tensor> = loaded.call(&inputs)?;
        agree(&dynamic, &program.run(&inputs), program.family).map_err(|why| format!("loaded, at {case:?}: {why}"))?;
        if number < 2 {
            let fixed: Vec<Tensor> = function.aot_compile(&inputs)?.call(&inputs)?;
            agree(&fixed, &dynamic, Family::Exact)
                .map_err(|why| format!("fixed against dynamic, at {case:?}: {why}"))?;
            agree(&function.call(&inputs)?, &dynamic, Family::Exact)
                .map_err(|why| format!("JIT, at {case:?}: {why}"))?;
        }
    }
    Ok(())
}

fn sweep(seeds: std::ops::Range<u64>) {
    let folder = tempfile::tempdir().unwrap();
    // An odd number of threads, whatever the machine has, makes the splits uneven.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    for seed in seeds {
        let program = Program::generate(seed);
        for target in Target::supported() {
            if let Err(why) = pool.install(|| check(&program, target, &folder.path().join("f.kiln"))) {
                let graph =
                    compile(|inputs: &[Tensor]| program.run(inputs)).trace(&program.inputs_for(program.cases[0]));
                panic!("seed {seed} on {target}: {why}\n{:#}", graph.unwrap());
            }
        }
    }
}

#[test]
fn a_quick_share() {
    sweep(0..150);
}

#[test]
fn another_quick_share() {
    sweep(150..300);
}

/// `SEEDS=1000..50000 cargo test --release --test random_graphs -- --ignored`
#[test]
#[ignore = "takes many minutes"]
fn a_long_sweep() {
    let seeds = std::env::var("SEEDS").unwrap_or("1000..20000".into());
    let (first, end) = seeds.split_once("..").expect("SEEDS is a range");
    sweep(first.parse().unwrap()..end.parse().unwrap());
}
