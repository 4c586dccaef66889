//! `inspect` for an .onnx or a .pt2 file: the names that `import` and `run` take. It compiles nothing.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::amount;
use super::inspect::show;
use super::listing::{Described, Listing};
use crate::base::Result;
use crate::graph::SizeSymbol;
use crate::import::Model;

#[derive(Serialize)]
struct Summary<'a> {
    inputs: Vec<Described>,
    outputs: Vec<&'a str>,
    dynamic_sizes: Vec<Size<'a>>,
    weights: usize,
    weight_bytes: usize,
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
    let inputs = interface.inputs.iter().map(|input| Described {
        name: input.name.clone(),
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
        let (mut lines, escaped) = (Listing::default(), |text: &String| text.escape_debug().to_string());
        lines.add("weights ", format_args!("{}, of {}", self.weights, amount(self.weight_bytes)));
        let shown = |Described { name, dtype, shape }: &Described| {
            let shape = shape.as_ref().map(|shape| shape.iter().map(escaped).collect());
            Described { name: escaped(name), dtype: *dtype, shape }
        };
        lines.add_tensors("input   ", &self.inputs.iter().map(shown).collect::<Vec<_>>());
        for &Size { name, min, max } in &self.dynamic_sizes {
            let [min, max] = [min, max].map(|end| end.try_into().unwrap_or(i64::MAX));
            lines.add("size    ", format_args!("{}", SizeSymbol { name: name.into(), min, max }));
        }
        lines.add_each("output  ", self.outputs.iter().map(|name| (name.escape_debug().to_string(), String::new())));
        lines.fmt(f)
    }
}
