//! Puts back together what exporters take apart, where the parts lose accuracy or speed that the whole keeps.

use rustc_hash::FxHashMap;

use super::graph::{Node, Slot};
use super::ops;

/// Where a product has the three inputs of the `DequantizeLinear` that gives its first operand, and those for its weight.
pub(super) const INPUT_PARTS: usize = 3;
pub(super) const WEIGHT_PARTS: usize = 6;

/// The position of the node that has each slot as its first result.
fn producers(nodes: &[Node]) -> FxHashMap<Slot, usize> {
    nodes.iter().enumerate().filter_map(|(position, node)| Some(((*node.outputs.first()?)?, position))).collect()
}

/// Gives each product, convolution and lookup of a dequantized weight the integers, scales and zero points behind its
/// operands too. The attributes of the weight's node come as `weight_axis` and `weight_block_size`.
pub(super) fn dequantized_operands(nodes: &mut [Node]) {
    let producers = producers(nodes);
    for user in 0..nodes.len() {
        let source_of = |input: usize| {
            let source = &nodes[*producers.get(nodes[user].inputs.get(input)?.as_ref()?)?];
            (source.operator.name == "DequantizeLinear").then_some(source)
        };
        let (input, weight) = match nodes[user].operator.name {
            "MatMul" | "Gemm" | "Conv" => (source_of(0), source_of(1)),
            "Gather" => (None, source_of(0)),
            _ => continue,
        };
        let Some(weight) = weight else { continue };
        let three = |node: Option<&Node>| [0, 1, 2].map(|number| *node?.inputs.get(number)?);
        let inputs = [Some(&nodes[user]), input, Some(weight)].map(three).concat();
        let renamed = weight.attributes.iter().filter_map(|(name, value)| match *name {
            "axis" => Some(("weight_axis", value.clone())),
            "block_size" => Some(("weight_block_size", value.clone())),
            _ => None,
        });
        let attributes: Vec<_> = renamed.collect();
        nodes[user].inputs = inputs;
        nodes[user].attributes.extend(attributes);
    }
}

/// Makes each `Log` of a `ReduceSum` of an `Exp` one `ReduceLogSumExp`. The other two stay for any other readers.
pub(super) fn log_sum_exps(nodes: &mut [Node]) {
    let producers = producers(nodes);
    for log in 0..nodes.len() {
        let before = |position: usize, name: &str| {
            let source = *producers.get(nodes[position].inputs.first()?.as_ref()?)?;
            (nodes[source].operator.name == name && !nodes[source].inputs.is_empty()).then_some(source)
        };
        if nodes[log].operator.name == "Log"
            && let Some(sum) = before(log, "ReduceSum")
            && let Some(exp) = before(sum, "Exp")
        {
            nodes[log].operator = ops::find("", "ReduceLogSumExp").expect("it is a standard operator");
            nodes[log].inputs = [&nodes[exp].inputs[..1], &nodes[sum].inputs[1..]].concat();
            nodes[log].attributes = nodes[sum].attributes.clone();
        }
    }
}
