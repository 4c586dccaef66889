//! Gradients where an operand has zeros, NaN or infinities. That is where a zero meets an infinite slope.

use rayon::prelude::*;
use tracekiln::prelude::*;

use crate::answers::{Question, Values, outcome};
use crate::common::reloaded;
use crate::gradients::{self, gradients};
use crate::samples::Sample;
use crate::table::differences::{AT_EDGES, EdgeDifference};
use crate::table::{self, Kind, Row};

/// Each edge, and how far apart the elements are that take it.
const EDGES: [(f64, i64); 5] = [(0.0, 1), (0.0, 3), (f64::NAN, 7), (f64::INFINITY, 7), (f64::NEG_INFINITY, 7)];

/// The row's first sample that has gradients, with each edge in each float operand, and in all of them.
pub fn samples(row: &Row) -> Vec<Sample> {
    let succeeds = |sample: &Sample| outcome((row.call)(&sample.inputs)).is_ok();
    let is_filled = |sample: &Sample| sample.inputs.iter().any(|x| x.dtype().is_float() && x.numel() > 2);
    let base = gradients::samples(row).into_iter().filter(is_filled).find(succeeds);
    // Differences alone check the first two. Folding a variance of 0 gives numbers whose rounding passes the tolerance.
    let is_left_out = ["scale_factor(1.1)", "scale_factor(2.1)", "fold_batch_norm"].map(|text| row.rust.contains(text));
    let Some(base) = base.filter(|_| row.kind != Kind::Random && !is_left_out.contains(&true)) else {
        return Vec::new();
    };
    let floats: Vec<usize> = (0..base.inputs.len()).filter(|&number| base.inputs[number].dtype().is_float()).collect();
    let groups = floats.chunks(1).chain((floats.len() > 1).then_some(&floats[..]));
    let with_edge = |operands: &[usize], edge: f64, every: i64| {
        let mut inputs = base.inputs.clone();
        for &operand in operands {
            let x = &inputs[operand];
            let chosen = (Tensor::arange(0, x.numel(), DType::I64) % every).eq(0).reshape(x.shape());
            inputs[operand] = x.masked_fill(&chosen, edge);
        }
        Sample { text: format!("{} with {edge} at one in {every} of operands {operands:?}", base.text), inputs }
    };
    // PyTorch crashes on the gradient at a point that is not finite.
    let has_points = row.rust.contains("grid_sample") || row.rust.contains("roi_align");
    let edges = if has_points { &EDGES[..2] } else { &EDGES };
    groups.flat_map(|operands| edges.iter().map(move |&(edge, every)| with_edge(operands, edge, every))).collect()
}

/// Each sample that differs from PyTorch in some form, and how.
fn differences_of(row: &Row) -> Vec<(Sample, String)> {
    let (samples, function) = (samples(row), compile(row.call));
    let Some(first) = samples.first() else { return Vec::new() };
    let dynamic: Vec<Tensor> = first.inputs.requires_grad().iter().map(|input| input.mark_dynamic(..)).collect();
    let loaded = reloaded(&function.aot_compile(&dynamic).unwrap()).unwrap();
    let difference = |(sample, expected): (Sample, &Option<Vec<Values>>)| {
        let (tracked, expected) = (sample.inputs.requires_grad(), expected.as_ref()?);
        let forms = [
            ("eager mode", (row.call)(&tracked)),
            ("compiled", function.call(&tracked)),
            ("loaded", loaded.call(&tracked)),
        ];
        let how = forms.into_iter().find_map(|(form, outputs)| {
            let agrees = |(got, expected): &(Result<Values>, &Values)| {
                expected.is_none()
                    || got
                        .as_ref()
                        .is_ok_and(|got| got.nan_if_infinite().agrees_with(&expected.nan_if_infinite(), Kind::Close))
            };
            let (got, expected) = gradients(outputs, &tracked).into_iter().zip(expected).find(|pair| !agrees(pair))?;
            Some(format!("{form} gives\n  {got:?}, and PyTorch\n  Some({expected:?})"))
        });
        Some((sample, how?))
    };
    samples.into_iter().zip(Question::at_edges(row).answers()).filter_map(difference).collect()
}

/// `OPS=conv` checks only the rows whose call has that text.
#[test]
fn every_gradient_at_an_edge_is_pytorchs_or_a_stated_difference() {
    let (mut rows, filter) = (table::rows(), std::env::var("OPS").unwrap_or_default());
    rows.retain(|row| row.rust.contains(&filter));
    let found: Vec<_> = rows.par_iter().map(|row| (row, differences_of(row))).collect();
    let (mut failures, mut unused) = (Vec::new(), AT_EDGES.iter().map(|stated| stated.text).collect::<Vec<_>>());
    for (row, differences) in found {
        for (sample, how) in differences {
            let covers = |stated: &&EdgeDifference| {
                stated.calls.iter().any(|call| row.rust.contains(call))
                    && stated.edges.iter().any(|edge| sample.text.contains(&format!("with {edge} at")))
            };
            match AT_EDGES.iter().find(covers) {
                Some(stated) => unused.retain(|text| *text != stated.text),
                None => failures.push(format!("{} of {}: {how}", row.rust, sample.text)),
            }
        }
    }
    assert!(failures.is_empty(), "{} samples fail:\n{}", failures.len(), failures.join("\n"));
    assert!(unused.is_empty() || !filter.is_empty(), "PyTorch agrees: {unused:?}");
}
