//! `inspect` for an .onnx or a .pt2 file: the names that `import` and `run` take. It compiles nothing.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::amount;
use super::inspect::show;
use crate::base::{DType, List, Result};
use crate::import::Model;

#[derive(Serialize)]
struct Summary<'a> {
    inputs: Vec<Input<'a>>,
    outputs: Vec<&'a str>,
    dynamic_sizes: Vec<Size<'a>>,
    weights: usize,
    weight_bytes: usize,
}

#[derive(Serialize)]
struct Input<'a> {
    name: &'a str,
    dtype: DType,
    shape: Option<Vec<String>>,
}

#[derive(Serialize)]
struct Size<'a> {
    name: &'a str,
    min: usize,
    max: usize,
}

pub(super) fn inspect(path: &Path, as_json: bool) -> Result<()> {
    let model = Model::open(path)?;
    let (interface, weights) = (model.interface(), model.weights().values());
    let inputs = interface.inputs.iter().map(|input| Input {
        name: &input.name,
        dtype: input.dtype,
        shape: input.shape.as_ref().map(|shape| shape.iter().map(ToString::to_string).collect()),
    });
    let sizes = model.size_names().into_iter().map(|name| {
        let (min, max) = interface.range_of(name).into_inner();
        Size { name, min, max }
    });
    let summary = Summary {
        inputs: inputs.collect(),
        outputs: model.output_names(),
        dynamic_sizes: sizes.collect(),
        weights: weights.len(),
        weight_bytes: weights.filter_map(|weight| Some(weight.as_constant()?.unrepeated().byte_len())).sum(),
    };
    show(summary, as_json)
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "weights {}, of {}", self.weights, amount(self.weight_bytes))?;
        for Input { name, dtype, shape } in &self.inputs {
            let shape = shape.as_ref().map(|shape| List(shape.iter().map(|size| size.escape_debug())).to_string());
            write!(f, "\ninput   {}: {dtype}{}", name.escape_debug(), shape.unwrap_or(", of any shape".into()))?;
        }
        for Size { name, min, max } in &self.dynamic_sizes {
            write!(f, "\nsize    {} in {min}..={max}", name.escape_debug())?;
        }
        self.outputs.iter().try_for_each(|name| write!(f, "\noutput  {}", name.escape_debug()))
    }
}
