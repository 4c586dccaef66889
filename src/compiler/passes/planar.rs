//! Leaves an image with its channels first, where an op would only turn it and turn it back.
//!
//! Pools and resizes are written with the channels last, which is how a network holds them. One
//! that stands alone between its two permutes is moved outside them, and then runs along the image's lines.

use smallvec::smallvec;

use crate::base::{Expr, PANEL, inverse_order};
use crate::compiler::typical::typical;
use crate::compiler::windows::adds_weighted_windows;
use crate::graph::{Block, Graph, Node, NodeId, Op, Shape, Type};

/// How often an element may be looked up along a line.
const MOST_LOOKUPS: f64 = 2.0;

/// Returns whether anything was moved.
pub(super) fn keep_planes(graph: &mut Graph) -> bool {
    let mut moved = false;
    graph.body.change_each_block(&mut |original| {
        let moves = between_permutes(original);
        if moves.contains(&true) {
            moved = true;
            *original = original.rewrite(|block, id, node| {
                Some(if moves[id.index()] { in_planes(block, node) } else { block.push(node) })
            });
        }
    });
    moved
}

/// The order that takes the channels from the second axis to the last.
fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

fn is_permute(node: &Node, order: impl Fn(usize) -> Vec<usize>) -> bool {
    matches!(&node.op, Op::Permute(own) if own.len() >= 3 && *own == order(own.len()))
}

fn channels_first(rank: usize) -> Vec<usize> {
    inverse_order(&channels_last(rank))
}

/// For each node, whether it comes of images that were turned, and all that is made of them is turned back.
fn between_permutes(block: &Block) -> Vec<bool> {
    // Many channels of short lines fill the vectors better as they are.
    let is_entry = |node: &Node| {
        is_permute(node, channels_last)
            && matches!(&node.ty.shape[..], [.., line, channels] if typical(line) >= typical(channels).min(PANEL as f64))
    };
    let (mut is_inside, mut is_image) = (Vec::with_capacity(block.nodes.len()), Vec::<bool>::new());
    for node in &block.nodes {
        let is_repeated = |input: &NodeId| matches!(block[*input].op, Op::Broadcast(_));
        let inside = node.inputs.iter().any(|input| is_image[input.index()])
            && node.inputs.iter().all(|input| is_image[input.index()] || is_repeated(input))
            && keeps_channels_apart(block, node);
        is_inside.push(inside);
        is_image.push(inside || is_entry(node));
    }

    let mut stays = vec![false; block.nodes.len()];
    block.outputs.iter().for_each(|output| stays[output.index()] = true);
    for (id, node) in block.iter().rev() {
        if if is_inside[id.index()] { stays[id.index()] } else { !is_permute(node, channels_first) } {
            node.inputs.iter().for_each(|input| stays[input.index()] = true);
        }
    }
    for (id, node) in block.iter() {
        stays[id.index()] |= node.inputs.iter().any(|input| is_inside[input.index()] && stays[input.index()]);
    }
    is_inside.into_iter().zip(stays).map(|(is_inside, stays)| is_inside && !stays).collect()
}

/// Whether the node leaves the first and the last axis alone, and would be no slower with the two side by side.
fn keeps_channels_apart(block: &Block, node: &Node) -> bool {
    let (shape, source) = (&node.ty.shape, &block[node.inputs[0]].ty.shape);
    if shape.len() < 3 || (shape.first(), shape.last()) != (source.first(), source.last()) {
        return false;
    }
    let last = source.len() - 1;
    match &node.op {
        // A depthwise convolution keeps the form in which it is recognized, whichever way its image lies.
        Op::Reduce { .. } if adds_weighted_windows(block, node) => false,
        // Along a line, a lookup takes one element at a time. With many taps that costs more than both turns.
        &Op::Gather { axis } if axis + 1 == last && typical(&shape[last]) >= PANEL as f64 => {
            typical(&shape[axis]) <= MOST_LOOKUPS * typical(&source[axis])
        }
        Op::Reshape(_) | Op::Broadcast(_) => true,
        Op::Permute(order) => (order[0], order[last]) == (0, last),
        Op::Slice { axis, .. } | Op::Window { axis, .. } | Op::Pad { axis, .. } => (1..last).contains(axis),
        Op::Reduce { axis, .. } | Op::Gather { axis } => (1..last).contains(axis),
        op => op.is_elementwise(),
    }
}

fn in_planes(block: &mut Block, node: Node) -> NodeId {
    let turned =
        |shape: &Shape| -> Shape { channels_first(shape.len()).into_iter().map(|at| shape[at].clone()).collect() };
    let mut inner = Node { ty: Type { shape: turned(&node.ty.shape), ..node.ty }, ..node.clone() };
    for input in &mut inner.inputs {
        let shape = turned(&block[*input].ty.shape);
        *input = block.push_view(Op::Permute(channels_first(shape.len())), *input, shape);
    }
    match &mut inner.op {
        Op::Reshape(shape) | Op::Broadcast(shape) => *shape = turned(shape),
        Op::Permute(order) => {
            *order = [0, 1].into_iter().chain(order[1..order.len() - 1].iter().map(|at| at + 1)).collect()
        }
        Op::Slice { axis, .. } | Op::Window { axis, .. } | Op::Pad { axis, .. } => *axis += 1,
        Op::Reduce { axis, .. } | Op::Gather { axis } => *axis += 1,
        _ => {}
    }
    let shape = inner.ty.shape.clone();
    let result = if matches!(inner.op, Op::Reduce { axis, .. } if axis + 1 == shape.len()) {
        // A fold of the last axis would add in another order.
        let longer: Shape = block[inner.inputs[0]].ty.shape.iter().cloned().chain([Expr::ONE]).collect();
        inner.inputs[0] = block.push_view(Op::Reshape(longer.clone()), inner.inputs[0], longer);
        inner.ty.shape.push(Expr::ONE);
        let folded = block.push(inner);
        block.push_view(Op::Reshape(shape.clone()), folded, shape)
    } else {
        block.push(inner)
    };
    block.push(Node { op: Op::Permute(channels_last(node.ty.rank())), inputs: smallvec![result], ..node })
}
