//! Steps that are rows of the op table, on operands that are made to fit one of the row's samples.

use std::sync::LazyLock;

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use tracekiln::prelude::*;

use super::generate::Family;
use super::steps::{resized, with_rank};
use crate::samples::{self, Sample};
use crate::table::{self, Row};

/// Every row, with the samples that it accepts. First use must not be inside a trace.
pub static ROWS: LazyLock<Vec<(Row, Vec<Sample>)>> = LazyLock::new(|| {
    let accepted = |row: Row| {
        let mut samples = samples::parse(&row.samples);
        samples.retain(|sample| {
            (row.call)(&sample.inputs).is_ok_and(|outputs| outputs.iter().all(|output| output.check().is_ok()))
        });
        (!samples.is_empty()).then_some((row, samples))
    };
    table::rows().into_iter().filter_map(accepted).collect()
});

/// One result of row `number`. Its operands are made of `sources`, or are the sample's own.
pub fn step(rng: &mut SmallRng, number: usize, family: Family, sources: [&Tensor; 2]) -> Result<Tensor> {
    let (row, samples) = &ROWS[number];
    let (sample, freedom) = (samples.choose(rng).unwrap(), *[0.0, 0.5, 1.0].choose(rng).unwrap());
    let has_floats = sample.inputs.iter().any(|input| input.dtype().is_float());
    let operand = |(position, template): (usize, &Tensor)| {
        // An error in the last bit of a half would pass any tolerance.
        let is_half = matches!(template.dtype(), DType::F16 | DType::BF16);
        let template = if is_half && family == Family::Smooth { template.cast(DType::F32) } else { template.clone() };
        let is_index = has_floats && !template.dtype().is_float();
        if rng.random_bool(if is_index {
            0.8
        } else if position > 0 {
            0.4
        } else {
            0.05
        }) {
            return template;
        }
        let fitted = with_rank(rng, sources[position % 2], template.rank());
        let fixed = (0..template.rank()).filter(|_| !rng.random_bool(freedom));
        let fitted = fixed.fold(fitted, |x, axis| resized(&x, axis, template.dims()[axis])).cast(template.dtype());
        if is_index && fitted.dtype() != DType::Bool { fitted % 2 } else { fitted }
    };
    let operands: Vec<Tensor> = sample.inputs.iter().enumerate().map(operand).collect();
    let (outputs, which) = ((row.call)(&operands)?, rng.random_range(0..60));
    outputs.iter().try_for_each(Tensor::check)?;
    Ok(outputs.get(which % outputs.len().max(1)).unwrap_or(&operands[0]).clone())
}
