//! Cuts a graph that computes results and their gradients into a forward and a backward half.
//!
//! The backward half recomputes what is cheap, and the forward half saves the rest for it.

use smallvec::SmallVec;

use super::recompute::Cut;
use super::simplify::tidy;
use crate::base::{Result, ensure};
use crate::graph::{Block, DerivedSize, Fate, Graph, Node, NodeId, Op, Pattern, Placement, Signature, Token};
use crate::tensor::trace::Joint;

/// The forward half ends its results with a list of what it saves. The backward half takes that list, the values
/// of the symbols that the forward half was given or has read, and the gradient of each tracked result.
pub(crate) fn partition(mut graph: Graph, joint: Joint) -> Result<(Graph, Graph)> {
    tidy(&mut graph);
    let Graph { signature: mut forward, body, constants } = graph;
    let seeds = split_off(&mut forward.arguments, 1 + joint.seeds, joint.seeds);
    ensure!(
        seeds.tokens[0] == Token::List(joint.seeds),
        Gradient,
        "the derivative of a custom op may not read a global"
    );
    let mut gradients = split_off(&mut forward.results, joint.tokens, joint.gradients);
    // The walk back along the tape moves each to where its tensor is.
    gradients.tensors.iter_mut().for_each(|spec| spec.placement = Placement::WithCall);
    let (results, gradient_nodes) = body.outputs.split_at(forward.results.tensors.len());
    let first_seed = forward.arguments.tensors.len() as u32;
    let (forward_effects, backward_effects) = effects_of_halves(&body, first_seed);
    let (forward_roots, backward_roots) =
        ([results, &forward_effects].concat(), [gradient_nodes, &backward_effects].concat());
    let Cut { saved, is_needed: in_backward } = cut(&body, &forward_roots, &backward_roots, first_seed as usize);

    let saved_types = || saved.iter().map(|&id| body[id].ty.clone());
    let mut arguments = Pattern { tokens: vec![Token::Tuple(3)], ..Pattern::default() };
    arguments.push_tensors(saved_types());
    let read: Vec<usize> = forward_effects.iter().filter_map(|&id| body[id].op.size_read()).collect();
    let symbols: Vec<_> = forward.every_symbol().collect();
    arguments.push_symbols((0..forward.symbols.len()).chain(read.iter().copied()).map(|id| (id, symbols[id])));
    arguments.push_tensors(seeds.tensors.into_iter().map(|spec| spec.ty));
    let backward =
        Signature { arguments, results: gradients, narrowings: Vec::new(), is_fast_path: false, ..forward.clone() };
    forward.results.push_tensors(saved_types());
    forward.results.tensors[results.len()..].iter_mut().for_each(|spec| spec.placement = Placement::WithCall);

    let backward_body =
        part(&body, gradient_nodes.to_vec(), &in_backward, |id, node| match (saved.binary_search(&id), &node.op) {
            (Ok(number), _) => Some(number as u32),
            (_, Op::Input(number)) => Some(number - first_seed + saved.len() as u32),
            _ => None,
        });
    let outputs = [results, &saved].concat();
    let in_forward = body.needed_by(&[&outputs[..], &forward_effects].concat());
    let forward_body = part(&body, outputs, &in_forward, |_, _| None);
    let half = |signature, body| {
        let mut half = Graph { signature, body, constants: constants.clone() };
        tidy(&mut half);
        half
    };
    let mut backward = half(backward, backward_body);
    let mut fates = backward.fates();
    for id in read {
        if let Fate::Derived(DerivedSize { symbol, .. }) = &fates[id] {
            fates[id] = Fate::Given(symbol.clone());
        }
    }
    backward.rearrange_sizes(fates);
    Ok((half(forward, forward_body), backward))
}

/// The effects that each half has. The forward one has all until a size is read that depends on a seed. The backward
/// one has the rest, and every `Require`, since its nodes rely on those too.
fn effects_of_halves(body: &Block, first_seed: u32) -> (Vec<NodeId>, Vec<NodeId>) {
    let after_seed = body.reached_from(&|input| input >= first_seed as usize);
    let forward: Vec<NodeId> = body.effects().take_while(|id| !after_seed[id.index()]).collect();
    let is_backward =
        |&(position, id): &(usize, NodeId)| position >= forward.len() || body[id].op.size_read().is_none();
    let backward = body.effects().enumerate().filter(is_backward).map(|(_, id)| id).collect();
    (forward, backward)
}

fn split_off(pattern: &mut Pattern, tokens: usize, tensors: usize) -> Pattern {
    let (tokens, tensors) = (pattern.tokens.len() - tokens, pattern.tensors.len() - tensors);
    Pattern { tokens: pattern.tokens.split_off(tokens), tensors: pattern.tensors.split_off(tensors), dims: Vec::new() }
}

fn cut(body: &Block, results: &[NodeId], gradients: &[NodeId], inputs: usize) -> Cut {
    let mut in_forward = body.needed_by(results);
    for (id, node) in body.iter() {
        match node.op {
            // The loop or the call has run anyway.
            Op::Result(_) => in_forward[id.index()] = in_forward[node.inputs[0].index()],
            Op::Input(number) => in_forward[id.index()] = (number as usize) < inputs,
            // It has no value to save.
            Op::Require(_) => in_forward[id.index()] = false,
            _ => {}
        }
    }
    // The caller keeps its arguments anyway.
    let is_argument = |node: &Node| matches!(node.op, Op::Input(number) if (number as usize) < inputs);
    Cut::choose(body, &in_forward, &body.nodes.iter().map(is_argument).collect::<Vec<_>>(), gradients)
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
