//! Cuts a graph that computes results and their gradients into a forward and a backward half.
//!
//! The backward half recomputes what is cheap, and the forward half saves the rest for it. A value is cheap if it is
//! a view or simple arithmetic, and what it is made of takes no more room than it does.

use smallvec::SmallVec;

use super::passes::tidy;
use crate::base::{Result, ensure};
use crate::graph::{BinaryOp, Block, Graph, Node, NodeId, Op, Pattern, Signature, Token, UnaryOp};
use crate::tensor::trace::Joint;

/// What a dynamic size counts as, when the room that values take is compared.
const TYPICAL_SIZE: i64 = 64;

/// The forward half ends its results with a list of what it saves. The backward half takes that list, the values
/// of the symbols, and the gradient of each tracked result.
pub(crate) fn partition(mut graph: Graph, joint: Joint) -> Result<(Graph, Graph)> {
    tidy(&mut graph);
    let Graph { signature: mut forward, body, constants } = graph;
    let seeds = split_off(&mut forward.arguments, 1 + joint.seeds, joint.seeds);
    ensure!(
        seeds.tokens[0] == Token::List(joint.seeds),
        Gradient,
        "the derivative of a custom op may not read a global"
    );
    let gradients = split_off(&mut forward.results, joint.tokens, joint.gradients);
    let (results, gradient_nodes) = body.outputs.split_at(forward.results.tensors.len());
    let (saved, in_backward) = choose_saved(&body, results, gradient_nodes, forward.arguments.tensors.len());

    let saved_types = || saved.iter().map(|&id| body[id].ty.clone());
    let mut arguments = Pattern { tokens: vec![Token::Tuple(3)], ..Pattern::default() };
    arguments.push_tensors(saved_types());
    arguments.push_symbols(&forward.symbols);
    arguments.push_tensors(seeds.tensors.into_iter().map(|spec| spec.ty));
    let backward = Signature { arguments, results: gradients, ..forward.clone() };
    forward.results.push_tensors(saved_types());

    let first_seed = forward.arguments.tensors.len() as u32;
    let backward_body =
        part(&body, gradient_nodes.to_vec(), &in_backward, |id, node| match (saved.binary_search(&id), &node.op) {
            (Ok(number), _) => Some(number as u32),
            (_, Op::Input(number)) => Some(number - first_seed + saved.len() as u32),
            _ => None,
        });
    let outputs = [results, &saved].concat();
    let forward_body = part(&body, outputs.clone(), &body.needed_by(&outputs), |_, _| None);
    let half = |signature, body| {
        let mut half = Graph { signature, body, constants: constants.clone() };
        tidy(&mut half);
        half
    };
    Ok((half(forward, forward_body), half(backward, backward_body)))
}

fn split_off(pattern: &mut Pattern, tokens: usize, tensors: usize) -> Pattern {
    let (tokens, tensors) = (pattern.tokens.len() - tokens, pattern.tensors.len() - tensors);
    Pattern { tokens: pattern.tokens.split_off(tokens), tensors: pattern.tensors.split_off(tensors), dims: Vec::new() }
}

/// The nodes to save, in order, and whether the backward half has each node.
fn choose_saved(body: &Block, results: &[NodeId], gradients: &[NodeId], inputs: usize) -> (Vec<NodeId>, Vec<bool>) {
    let in_forward = body.needed_by(results);
    // For each node, the bytes that having it on the way back would keep alive, and whether they are its own.
    let mut plans: Vec<(f64, bool)> = Vec::with_capacity(body.nodes.len());
    for (id, node) in body.iter() {
        let own = node.ty.bytes().evaluate(&|_| Some(TYPICAL_SIZE)).map_or(f64::INFINITY, |bytes| bytes as f64);
        let distinct = node.inputs.iter().enumerate().filter(|(at, input)| node.inputs[..*at].last() != Some(input));
        let of_operands: f64 = distinct.map(|(_, input)| plans[input.index()].0).sum();
        plans.push(match node.op {
            // The caller keeps its arguments anyway.
            Op::Input(number) => (0.0, (number as usize) < inputs),
            // The loop or the call has run anyway.
            Op::Result(_) if in_forward[node.inputs[0].index()] => (own, true),
            _ if !in_forward[id.index()] || node.op.is_view() || node.op.has_several_results() => (of_operands, false),
            _ if is_cheap(&node.op) && of_operands <= own.max(0.0) => (of_operands, false),
            _ => (own, true),
        });
    }
    let mut needed = vec![false; body.nodes.len()];
    gradients.iter().for_each(|id| needed[id.index()] = true);
    for (id, node) in body.iter().rev() {
        if needed[id.index()] && !plans[id.index()].1 {
            node.inputs.iter().for_each(|input| needed[input.index()] = true);
        }
    }
    (body.iter().map(|(id, _)| id).filter(|id| needed[id.index()] && plans[id.index()].1).collect(), needed)
}

/// Whether computing it again costs about as little as reading it.
fn is_cheap(op: &Op) -> bool {
    match op {
        Op::Unary(UnaryOp::Library(_))
        | Op::Binary(BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Hypot | BinaryOp::LogAddExp) => false,
        _ => {
            op.is_elementwise()
                || matches!(op, Op::Constant(_) | Op::Literal(..) | Op::Size(_) | Op::Iota(_) | Op::Pad { .. })
        }
    }
}

/// The nodes that are `kept`. Those for which `as_input` has a number become that input.
fn part(body: &Block, outputs: Vec<NodeId>, kept: &[bool], as_input: impl Fn(NodeId, &Node) -> Option<u32>) -> Block {
    let mut cut = Block { nodes: body.nodes.clone(), outputs };
    for (id, node) in body.iter().filter(|(id, _)| kept[id.index()]) {
        if let Some(number) = as_input(id, node) {
            cut.nodes[id.index()] = Node { op: Op::Input(number), inputs: SmallVec::new(), ..node.clone() };
        }
    }
    cut.rewrite(|block, id, node| kept[id.index()].then(|| block.push(node)))
}
