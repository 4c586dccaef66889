//! The rule of each operator, in the public ops. Each file has a table, which also says what its rules understand: a
//! node with any other attribute or input is refused as the file is read.

mod attention;
mod control;
mod create;
mod dequantized;
mod detection;
mod elementwise;
mod fused_attention;
mod index;
mod integer;
mod normalize;
mod products;
mod quantized;
mod recurrent;
mod reduce;
mod resize;
mod sequence;
mod shape;
mod signal;
mod windows;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::call::Call;
use super::value::Value;
use crate::base::Result;
use crate::tensor::Tensor;

/// The domain of ONNX Runtime's own operators.
const CONTRIB: &str = "com.microsoft";
/// As the number of inputs of an operator that takes a list.
const ANY: usize = usize::MAX;

pub(super) struct Operator {
    domain: &'static str,
    pub name: &'static str,
    pub most_inputs: usize,
    /// Their names, with spaces between them.
    pub attributes: &'static str,
    rule: Rule,
}

enum Rule {
    One(fn(&Call<'_>) -> Result<Tensor>),
    /// It may give more results than the node has outputs.
    Several(fn(&Call<'_>) -> Result<Vec<Value>>),
}

/// The call of a function that the file defines.
pub(super) static FUNCTION: Operator =
    several("function", ANY, "body", |call| call.frame.run(call.get("body")?, call.inputs.to_vec()));

const fn one(
    name: &'static str,
    most_inputs: usize,
    attributes: &'static str,
    rule: fn(&Call<'_>) -> Result<Tensor>,
) -> Operator {
    Operator { domain: "", name, most_inputs, attributes, rule: Rule::One(rule) }
}

const fn several(
    name: &'static str,
    most_inputs: usize,
    attributes: &'static str,
    rule: fn(&Call<'_>) -> Result<Vec<Value>>,
) -> Operator {
    Operator { domain: "", name, most_inputs, attributes, rule: Rule::Several(rule) }
}

impl Operator {
    const fn contrib(self) -> Operator {
        Operator { domain: CONTRIB, ..self }
    }

    pub fn apply(&self, call: &Call<'_>) -> Result<Vec<Value>> {
        match self.rule {
            Rule::One(rule) => Ok(vec![rule(call)?.into()]),
            Rule::Several(rule) => rule(call),
        }
    }

    /// The input whose element type the first result has, if the rule does not set that itself.
    pub fn typed_like(&self) -> Option<usize> {
        match self.name {
            "Where" => Some(1),
            "OneHot" => Some(2),
            "ArgMax" | "ArgMin" | "BitCast" | "Cast" | "CastLike" | "DequantizeLinear" | "EyeLike" | "function"
            | "NonZero" | "Scan" | "Shape" | "Size" => None,
            _ => Some(0),
        }
    }
}

fn all() -> impl Iterator<Item = &'static Operator> {
    let tables = [
        attention::OPERATORS,
        control::OPERATORS,
        create::OPERATORS,
        detection::OPERATORS,
        elementwise::OPERATORS,
        fused_attention::OPERATORS,
        index::OPERATORS,
        normalize::OPERATORS,
        products::OPERATORS,
        quantized::OPERATORS,
        recurrent::OPERATORS,
        reduce::OPERATORS,
        resize::OPERATORS,
        sequence::OPERATORS,
        shape::OPERATORS,
        signal::OPERATORS,
        windows::OPERATORS,
    ];
    tables.into_iter().flatten()
}

pub(super) fn find(domain: &str, name: &str) -> Option<&'static Operator> {
    static BY_NAME: LazyLock<FxHashMap<(&str, &str), &Operator>> =
        LazyLock::new(|| all().map(|operator| ((operator.domain, operator.name), operator)).collect());
    BY_NAME.get(&(domain, name)).copied()
}

fn values(tensors: impl IntoIterator<Item = Tensor>) -> Result<Vec<Value>> {
    Ok(tensors.into_iter().map(Value::Tensor).collect())
}

/// `f` of `x` in `f32` if it is a half, rounded once at the end. Unlike the method of this name, it leaves integers
/// as they are, since ONNX's results have their operands' type.
fn in_working_precision(x: &Tensor, f: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    Ok(f(x.cast(x.dtype().widened()))?.cast(x.dtype()))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_manual_lists_each_operator() {
        let manual = include_str!("../../../../docs/importing.md");
        for (domain, heading) in [("", "### Standard operators"), (super::CONTRIB, "### ONNX Runtime's operators")] {
            let list = manual.split(heading).nth(1).and_then(|section| section.trim().split("\n\n").next()).unwrap();
            let listed: BTreeSet<&str> = list.split([',', '.', ' ', '\n']).filter(|name| !name.is_empty()).collect();
            assert_eq!(listed, super::all().filter(|own| own.domain == domain).map(|own| own.name).collect());
        }
    }
}
