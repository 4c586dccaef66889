//! Makes a large sample for a row of the op table, by multiplying some of the sizes in a small one.

use std::collections::BTreeSet;

use tracekiln::prelude::*;

use crate::samples::{Sample, parse};
use crate::table::Row;

/// What the largest operand or result should have.
const ELEMENTS: f64 = (1 << 20) as f64;
/// Floats are drawn from the first of these on which the op has finite results.
pub const RANGES: [[f64; 2]; 3] = [[-3.0, 3.0], [0.05, 0.95], [1.05, 3.0]];

/// Of all the row's samples, it takes one in which the most sizes can grow. A row has none if its call fixes
/// them all, or if it takes no floats.
pub fn sample(row: &Row, dtype: DType) -> Option<Sample> {
    let as_dtype = |text: &str| {
        let plain = text.replace(['^', '!', '~'], "");
        ["T[", "F[", "f32[", "f64["].iter().fold(plain, |text, name| text.replace(name, &format!("{dtype}[")))
    };
    let texts: Vec<String> = row.samples.split(';').map(str::trim).map(as_dtype).collect();
    let mut choices: Vec<(&String, Vec<usize>)> = Vec::new();
    for text in
        texts.iter().filter(|text| text.contains(&dtype.to_string()) && shapes(text).flatten().all(|size| size > 0))
    {
        // A convolution's kernel stays as it is.
        let is_convolution = row.torch.to_lowercase().contains("conv");
        let kernels: Vec<usize> =
            shapes(text).skip(1).flat_map(|shape| shape.into_iter().skip(2)).filter(|_| is_convolution).collect();
        let sizes: BTreeSet<usize> =
            shapes(text).flatten().filter(|size| *size > 1 && !kernels.contains(size)).collect();
        let subset = |bits: usize| {
            sizes.iter().enumerate().filter(|(at, _)| bits >> at & 1 == 1).map(|(_, size)| *size).collect()
        };
        choices.extend((1..1 << sizes.len()).rev().map(|bits| (text, subset(bits))));
    }
    // A bag's rows show in no operand or result, so the table keeps its width.
    if row.torch.contains("embedding_bag") {
        choices.retain(|(text, grown)| shapes(text).nth(1).is_some_and(|table| !grown.contains(&table[1])));
    }
    let share = |text: &str, grown: &[usize]| {
        let first = shapes(text).next().unwrap_or_default();
        (first.iter().all(|size| *size == 1 || grown.contains(size)), grown.len())
    };
    choices.sort_by_key(|(text, grown)| std::cmp::Reverse((text.starts_with(&dtype.to_string()), share(text, grown))));
    choices.into_iter().find_map(|(text, grown)| enlarged(row, text, &grown))
}

fn enlarged(row: &Row, text: &str, grown: &[usize]) -> Option<Sample> {
    let outputs = |factor: usize, range: [f64; 2]| {
        let inputs = filled(&scaled(text, grown, factor), range).inputs;
        let outputs = (row.call)(&inputs).ok().filter(|outputs| outputs.iter().all(|y| y.check().is_ok()))?;
        Some((inputs, outputs))
    };
    let is_finite = |y: &Tensor| y.isfinite().all(..).item::<bool>().unwrap_or(false);
    let has_finite_results =
        |range: &[f64; 2]| outputs(2, *range).is_some_and(|(_, outputs)| outputs.iter().all(is_finite));
    let range = RANGES.into_iter().find(has_finite_results).unwrap_or(RANGES[0]);
    let largest = |factor: usize| {
        let (inputs, outputs) = outputs(factor, range)?;
        inputs.iter().chain(&outputs).map(|x| x.dims().iter().product::<usize>()).max().map(|count| count as f64)
    };
    let (small, large) = (largest(3)?, largest(6)?);
    // Suppression compares each pair of boxes, and the layer of attention each pair of its narrow tokens.
    let is_quadratic = ["nms", "nn.MultiheadAttention"].iter().any(|name| row.torch.contains(name));
    let elements = if is_quadratic { 16.0 * ELEMENTS.sqrt() } else { ELEMENTS };
    let power = (large / small).log2().round();
    (power >= 1.0)
        .then(|| filled(&scaled(text, grown, (6.0 * (elements / large).powf(1.0 / power)).round() as usize), range))
}

/// The sample, with its floats drawn from `range` unless it says what they are.
pub fn filled(text: &str, [least, most]: [f64; 2]) -> Sample {
    let Some(mut sample) = parse(text).pop() else { unreachable!("a text is a sample") };
    for ((x, own), seed) in sample.inputs.iter_mut().zip(text.split_whitespace()).zip(0..) {
        if x.dtype().is_float() && own.ends_with([']', '+']) {
            let least = if own.ends_with('+') { least.max(0.05) } else { least };
            *x = Tensor::rand(x.shape(), x.dtype(), seed) * (most - least) + least;
        }
    }
    sample
}

fn shapes(text: &str) -> impl Iterator<Item = Vec<usize>> {
    let sizes = |own: &str| own.split(['[', ']']).nth(1).unwrap_or("").split(',').flat_map(str::parse).collect();
    text.split_whitespace().map(sizes)
}

/// Multiplies the sizes that are `grown`, in shapes and in the limits of indices.
fn scaled(text: &str, grown: &[usize], factor: usize) -> String {
    let scale = |size: usize| if grown.contains(&size) { size * factor } else { size }.to_string();
    let tensor = |(own, shape): (&str, Vec<usize>)| {
        let (dtype, filling) = (own.split('[').next().unwrap_or(""), own.split(']').nth(1).unwrap_or(""));
        let limit = filling.strip_prefix('<').and_then(|limit| limit.parse().ok());
        let filling = limit.map_or(filling.into(), |limit| format!("<{}", scale(limit)));
        format!("{dtype}[{}]{filling}", shape.into_iter().map(scale).collect::<Vec<_>>().join(","))
    };
    text.split_whitespace().zip(shapes(text)).map(tensor).collect::<Vec<_>>().join(" ")
}
