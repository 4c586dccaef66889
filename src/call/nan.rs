//! Once the NaN check has found one, replays the graph in eager mode to find the op that made it.

use std::cell::RefCell;

use rustc_hash::FxHashSet;

use crate::base::{Array, Error, error};
use crate::eager::Interpreter;
use crate::graph::{Graph, Node, NodeNumber, Op, Token};

/// Follows the NaN in `holder` back to the op that made it of operands that had none. `finding` says how it was found.
#[cold]
pub(super) fn blame(graph: &Graph, holder: NodeNumber, finding: &str, inputs: &[Array], sizes: &[i64]) -> Error {
    let holders = RefCell::new(FxHashSet::default());
    let note = |node: &Node, results: &[Array]| {
        if results.iter().any(Array::has_nan) {
            holders.borrow_mut().insert(std::ptr::from_ref(node));
        }
    };
    let interpreter = Interpreter::new(graph, sizes).watched_by(&note);
    // A NaN may well make a later op fail. The replay is on the host, where eager mode needs no compiler.
    let inputs: Result<Vec<Array>, Error> = inputs.iter().map(Array::to_host).collect();
    drop(inputs.and_then(|inputs| interpreter.run(&graph.body, &inputs, &graph.body.outputs)));

    let (nodes, holders) = (graph.every_node(), holders.into_inner());
    let holds_nan = |(_, node): &(usize, &Node)| holders.contains(&std::ptr::from_ref(*node));
    let (mut block_start, mut node) = nodes[holder.index()];
    if !holds_nan(&(block_start, node)) {
        return error!(NotANumber, "{finding}, where eager mode has none; `verify` finds the op").at(&node.origin);
    }
    while let Some(operand) = node.inputs.iter().map(|input| nodes[block_start + input.index()]).find(holds_nan) {
        (block_start, node) = operand;
    }
    match node.op {
        Op::Input(input) if block_start == 0 => {
            let path = graph.signature.arguments.paths_of("args", &Token::Tensor).swap_remove(input as usize);
            error!(NotANumber, "{finding}, which came in with {path}")
        }
        Op::Input(_) => error!(NotANumber, "{finding}, which came into this block").at(&node.origin),
        Op::Constant(_) | Op::Literal(..) => {
            error!(NotANumber, "{finding}, which comes from a constant").at(&node.origin)
        }
        _ => error!(NotANumber, "{finding}, which `{}` made", node.op.name()).at(&node.origin),
    }
}
