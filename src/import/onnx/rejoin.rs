//! Puts back together what exporters take apart, where the parts lose accuracy that the whole keeps.

use rustc_hash::FxHashMap;

use super::graph::{Node, Slot};
use super::ops;

/// Makes each `Log` of a `ReduceSum` of an `Exp` one `ReduceLogSumExp`. The other two stay for any other readers.
pub(super) fn log_sum_exps(nodes: &mut [Node]) {
    let results = nodes.iter().enumerate().filter_map(|(position, node)| Some(((*node.outputs.first()?)?, position)));
    let producers: FxHashMap<Slot, usize> = results.collect();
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
