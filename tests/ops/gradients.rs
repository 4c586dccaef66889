//! The gradient of each op of the table: against PyTorch's in every form, and against finite differences.

use rayon::prelude::*;
use tracekiln::prelude::*;

use crate::answers::{Question, Values};
use crate::common::reloaded;
use crate::protected::protected;
use crate::samples::{self, Sample};
use crate::table::{self, Kind, Row};

/// The samples whose floats are ordinary numbers, of 32 bits or more. They have many ties.
pub fn samples(row: &Row) -> Vec<Sample> {
    let floats =
        |sample: &Sample| sample.inputs.iter().filter(|input| input.dtype().is_float()).cloned().collect::<Vec<_>>();
    let is_ordinary =
        |input: &Tensor| input.dtype().size_in_bytes() >= 4 && input.abs().lt(1e5).all(..).item().unwrap();
    let mut samples = samples::parse(&row.samples);
    samples.retain(|sample| !floats(sample).is_empty() && floats(sample).iter().all(is_ordinary));
    samples
}

/// A sum in which neighbouring elements count differently.
pub fn loss(outputs: &[Tensor]) -> Tensor {
    let counted = outputs.iter().enumerate().filter(|(_, output)| matches!(output.dtype(), DType::F32 | DType::F64));
    counted.fold(Tensor::scalar(0f64), |loss, (number, output)| {
        let weights = ((Tensor::arange(0, output.numel(), DType::I64) * 7 + number) % 5 - 1.5) / 2;
        loss + (output.flatten(0, -1) * weights.cast(output.dtype())).sum(..)
    })
}

/// The gradient of each input, or why there is none.
pub fn gradients(outputs: Result<Vec<Tensor>>, inputs: &[Tensor]) -> Vec<Result<Values>> {
    let gradients = outputs.and_then(|outputs| loss(&outputs).backward());
    inputs.iter().map(|input| Values::of(&gradients.clone()?.wrt(input))).collect()
}

fn against_pytorch(row: &Row, inputs: &[Tensor], expected: &[Values]) -> Result<(), String> {
    let judge = |form: &str, got: Vec<Result<Values>>| {
        let agrees = |(got, expected): &(&Result<Values>, &Values)| match got {
            _ if expected.is_none() => true,
            Ok(got) => got.agrees_with(expected, if row.kind == Kind::Random { row.kind } else { Kind::Close }),
            Err(_) => false,
        };
        let wrong = got.iter().zip(expected).find(|pair| !agrees(pair));
        wrong.map_or(Ok(()), |(got, expected)| {
            Err(format!("{form} gives\n  {got:?}, and PyTorch\n  Some({expected:?})"))
        })
    };
    let (tracked, function) = (inputs.to_vec().requires_grad(), compile(row.call));
    judge("eager mode", gradients((row.call)(&tracked), &tracked))?;
    judge("compiled", gradients(function.call(&tracked), &tracked))?;
    let dynamic: Vec<Tensor> = tracked.iter().map(|input| input.mark_dynamic(..)).collect();
    let loaded = function.aot_compile(&dynamic).and_then(|saved| reloaded(&saved));
    judge("loaded", protected(|| gradients(loaded.and_then(|loaded| loaded.call(&tracked)), &tracked)))?;
    Ok(())
}

/// First and second derivatives in `f64`, at a point that has been moved off every tie.
fn against_differences(row: &Row, inputs: &[Tensor], expected: &[Values]) -> Result<usize, String> {
    const STEP: f64 = 1e-6;
    let moved = |(seed, x): (usize, &Tensor)| match x.dtype().is_float() {
        true => x.cast(DType::F64) + (Tensor::rand(x.shape(), DType::F64, seed) + 0.1) * 0.05,
        false => x.clone(),
    };
    let (point, mut compared): (Vec<Tensor>, _) = (inputs.iter().enumerate().map(moved).collect(), 0);
    for operand in (0..inputs.len()).filter(|&operand| !expected[operand].is_none()) {
        let direction = point[operand].randn_like(99);
        // The loss, and its slope along the direction, so far along it.
        let at = |distance: f64| -> Result<(Tensor, Tensor, Tensor)> {
            let mut inputs = point.clone();
            inputs[operand] = (&point[operand] + &direction * distance).requires_grad();
            let outputs: Vec<Tensor> =
                (row.call)(&inputs)?.into_iter().filter(|output| output.dtype() == DType::F64).collect();
            let loss = loss(&outputs);
            let slope = (loss.backward_with_graph()?.wrt(&inputs[operand]) * &direction).sum(..);
            slope.check().map(|()| (inputs.swap_remove(operand), loss, slope))
        };
        let Ok([(leaf, _, slope), ahead, behind]) = (|| Ok::<_, Error>([at(0.0)?, at(STEP)?, at(-STEP)?]))() else {
            continue;
        };
        let curvature =
            slope.backward().and_then(|gradients| (gradients.wrt(&leaf) * &direction).sum(..).item::<f64>());
        let number = |x: &Tensor| x.item::<f64>().unwrap();
        let [first, second] =
            [(ahead.1, behind.1), (ahead.2, behind.2)].map(|(a, b)| (number(&a) - number(&b)) / (2.0 * STEP));
        // A slope that is constant has no tape, and that of `digamma` no derivative.
        let curvature = curvature.unwrap_or(if row.rust.contains("digamma") { second } else { 0.0 });
        for (order, got, measured) in [(1, number(&slope), first), (2, curvature, second)] {
            if first.is_finite() && measured.is_finite() {
                compared += 1;
                if got.is_nan() || (got - measured).abs() > 1e-5 * (1.0 + measured.abs() + first.abs()) {
                    return Err(format!(
                        "derivative {order} for operand {operand} is {got}, but differences give {measured}"
                    ));
                }
            }
        }
    }
    Ok(compared)
}

/// `OPS=conv` checks only the rows whose call has that text.
fn for_each_sample<T: Send>(
    check: impl Fn(&Row, &[Tensor], &[Values]) -> Result<T, String> + Sync,
    skipped: &[&str],
) -> Vec<T> {
    let mut rows = table::rows();
    rows.retain(|row| {
        row.rust.contains(&std::env::var("OPS").unwrap_or_default())
            && !skipped.iter().any(|text| row.rust.contains(text))
    });
    let of_row = |row: &Row| -> Vec<Result<T, String>> {
        let cases = samples(row).into_iter().zip(Question::of_gradients(row).answers());
        let cases = cases.filter_map(|(sample, expected)| Some((sample, expected.as_ref()?)));
        let outcome = |(sample, expected): (Sample, &Vec<Values>)| {
            check(row, &sample.inputs, expected).map_err(|why| format!("{} of {}: {why}", row.rust, sample.text))
        };
        cases.filter(|(_, expected)| !expected.iter().all(Values::is_none)).map(outcome).collect()
    };
    let outcomes: Vec<_> = rows.par_iter().flat_map(of_row).collect();
    let failures: Vec<&str> =
        outcomes.iter().filter_map(|outcome| outcome.as_ref().err().map(String::as_str)).collect();
    assert!(failures.is_empty(), "{} samples fail:\n{}", failures.len(), failures.join("\n"));
    outcomes.into_iter().flatten().collect()
}

#[test]
fn every_gradient_agrees_with_pytorch() {
    // For a factor that gives no whole size, PyTorch's gradient is not that of its own result. Differences check these.
    let samples = for_each_sample(against_pytorch, &["scale_factor(1.1)", "scale_factor(2.1)"]).len();
    assert!(samples > 1000 || std::env::var_os("OPS").is_some(), "only {samples} samples have gradients");
}

#[test]
fn every_gradient_agrees_with_finite_differences() {
    // As in PyTorch, a write that a later one replaces still gets a gradient, and running statistics and a row
    // for padding get none.
    // Beside 1e9, a difference has no digits left.
    let skipped = ["x.scatter(1, i, y)", "layer.running_mean", "padding_idx", "-1e9"];
    let compared: usize = for_each_sample(against_differences, &skipped).into_iter().sum();
    assert!(compared > 2000 || std::env::var_os("OPS").is_some(), "only {compared} derivatives were compared");
}
