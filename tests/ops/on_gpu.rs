//! The table and its gradients on a GPU: eagerly, compiled, and loaded with dynamic sizes as each kind of GPU code.
//!
//! These need a GPU or the stand-in for its driver. `SHARE=2/16` takes the third of sixteen parts of the samples.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rayon::prelude::*;
use tracekiln::Gpu;
use tracekiln::prelude::*;

use crate::answers::{Values, agree, outcome};
use crate::common::reloaded;
use crate::gradients::{self, gradients};
use crate::samples::{self, Sample};
use crate::table::{self, Kind, Row, differences};

pub const GPU: Device = Device::Cuda(0);

/// The kinds of code that this GPU runs. Only Hopper runs both.
pub fn kinds() -> Vec<Gpu> {
    let x = Tensor::ones([1], DType::F32).to(GPU);
    let runs = |&gpu: &Gpu| {
        let saved = Compiler::new().gpus([gpu]).compile(|x: &Tensor| -x).aot_compile(&x).unwrap();
        reloaded(&saved).unwrap().call::<_, Tensor>(&x).is_ok()
    };
    let kinds: Vec<Gpu> = [Gpu::Sm80, Gpu::Sm90a].into_iter().filter(runs).collect();
    assert!(kinds.contains(&Gpu::Sm80));
    kinds
}

/// The items that the variable `SHARE` selects.
pub fn share_of<T>(items: impl Iterator<Item = T>) -> Vec<T> {
    let share = std::env::var("SHARE").unwrap_or("0/1".into());
    let (own, parts) = share.split_once('/').expect("SHARE is like 2/16");
    items.skip(own.parse().unwrap()).step_by(parts.parse().unwrap()).collect()
}

/// A GPU has a math library of its own, so an op that calls it has the CPU's bits in no form.
pub fn kind_on_gpu(row: &Row) -> Kind {
    if row.rust.contains("logcumsumexp") { Kind::Close } else { row.kind }
}

type Form = (String, Result<Vec<Tensor>>);

/// Calls the row on `inputs`, which are on the GPU, in each form.
fn forms(row: &Row, inputs: &[Tensor], kinds: &[Gpu]) -> Vec<Form> {
    let mut forms =
        vec![("eager mode".into(), (row.call)(inputs)), ("compiled".into(), compile(row.call).call(inputs))];
    let dynamic: Vec<Tensor> = inputs.iter().map(|input| input.mark_dynamic(..)).collect();
    for &gpu in kinds {
        let saved = Compiler::new().gpus([gpu]).compile(row.call).aot_compile(&dynamic);
        forms.push((format!("loaded for {gpu}"), saved.and_then(|saved| reloaded(&saved)?.call(inputs))));
    }
    forms
}

/// Runs `check` on each of the `samples` of each row, and returns how many there were.
fn for_each_sample(
    samples: impl Fn(&Row) -> Vec<Sample>,
    check: impl Fn(&Row, &[Tensor]) -> Result<(), String> + Sync,
) -> usize {
    let mut rows = table::rows();
    rows.extend(differences::all().into_iter().map(|difference| difference.ours));
    rows.retain(|row| row.rust.contains(&std::env::var("OPS").unwrap_or_default()));
    let cases = share_of(rows.iter().flat_map(|row| samples(row).into_iter().map(move |sample| (row, sample))));
    let failure = |(row, sample): &(&Row, Sample)| {
        let outcome = catch_unwind(AssertUnwindSafe(|| check(row, &sample.inputs)));
        let why = outcome.unwrap_or(Err("it panics".into())).err()?;
        Some(format!("{} of {}: {why}", row.rust, sample.text))
    };
    let failures: Vec<String> = cases.par_iter().filter_map(failure).collect();
    assert!(!cases.is_empty() && failures.is_empty(), "{} samples fail:\n{}", failures.len(), failures.join("\n"));
    cases.len()
}

#[test]
#[ignore = "needs a GPU"]
fn every_op_agrees_with_the_cpu() {
    let kinds = kinds();
    let check = |row: &Row, inputs: &[Tensor]| {
        let (expected, moved) = (outcome((row.call)(inputs)), inputs.to_vec().to(GPU));
        let mut devices = None;
        for (form, results) in forms(row, &moved, &kinds) {
            let own: Option<Vec<Device>> = results.as_ref().ok().map(|own| own.iter().map(Tensor::device).collect());
            let got = outcome(results);
            let is_right = match (kind_on_gpu(row), &got, &expected) {
                (Kind::Close, Ok(got), Ok(expected)) => agree(Some(got), Some(expected), Kind::Close),
                (_, Ok(got), Ok(expected)) => got == expected,
                (_, Err(got), Err(expected)) => got.kind() == expected.kind() || form != "eager mode",
                _ => false,
            };
            if !is_right {
                return Err(format!("{form} gives\n  {got:?}, and the CPU\n  {expected:?}"));
            }
            if got.is_ok() && *devices.get_or_insert(own.clone()) != own {
                return Err(format!("{form} puts its results on {own:?}, and eager mode on {devices:?}"));
            }
        }
        Ok(())
    };
    println!("{} samples agree, for {kinds:?}", for_each_sample(|row| samples::parse(&row.samples), check));
}

#[test]
#[ignore = "needs a GPU"]
fn every_gradient_agrees_with_the_cpu() {
    let kinds = kinds();
    let check = |row: &Row, inputs: &[Tensor]| {
        let (tracked, moved) = (inputs.to_vec().requires_grad(), inputs.to_vec().to(GPU).requires_grad());
        let expected = gradients((row.call)(&tracked), &tracked);
        for (form, results) in forms(row, &moved, &kinds) {
            let agrees = |(got, expected): &(&Result<Values>, &Result<Values>)| match (got, expected) {
                (Ok(got), Ok(expected)) => got.agrees_with(expected, Kind::Close),
                (_, expected) => expected.is_err(),
            };
            if let Some((got, expected)) = gradients(results, &moved).iter().zip(&expected).find(|pair| !agrees(pair)) {
                return Err(format!("{form} gives\n  {got:?}, and the CPU\n  {expected:?}"));
            }
        }
        Ok(())
    };
    println!("the gradients of {} samples agree, for {kinds:?}", for_each_sample(gradients::samples, check));
}
