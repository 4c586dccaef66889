//! Computes cheap values again, where keeping them would take much room.
//!
//! A training step holds most of its forward pass while it waits for the backward one. [`Cut`] decides what is worth
//! holding, both there and where a function is split into halves.

use smallvec::SmallVec;

use crate::base::DType;
use crate::compiler::typical::{dwarfs_its_operands, typical};
use crate::graph::{BinaryOp, Block, Graph, Node, NodeId, Op, UnaryOp};

/// The most that is spent on getting one element again, in simple operations.
const AFFORDABLE: usize = 32;
/// A reduction is saved without a thought if it takes this many times less room than its operand.
const NEGLIGIBLE: f64 = 8.0;
/// A block is left alone unless recomputing frees this share of the room.
const WORTHWHILE: f64 = 0.25;

/// What crosses from the earlier nodes of a block to the later ones.
pub(super) struct Cut {
    /// The earlier nodes that are kept, in order.
    pub saved: Vec<NodeId>,
    /// For each node, whether the later part has it: as its own, saved, or computed again.
    pub is_needed: Vec<bool>,
}

impl Cut {
    /// The later part computes `roots`. It can be handed the nodes that `are_early`, and those that `are_held` are kept
    /// whatever it does.
    pub fn choose(block: &Block, are_early: &[bool], are_held: &[bool], roots: &[NodeId]) -> Cut {
        let mut saves = giving_way_to_operands(block, are_early, are_held);
        give_way_to_saved(block, &mut saves, are_held, roots);
        take_over_from_operands(block, &mut saves, (are_early, are_held), roots);
        let is_needed = needed(block, &saves, roots);
        Cut {
            saved: block.iter().map(|(id, _)| id).filter(|id| is_needed[id.index()] && saves[id.index()]).collect(),
            is_needed,
        }
    }
}

/// Whether each node is saved if it is needed. A cheap one is not, if what it is made of takes no more room.
fn giving_way_to_operands(block: &Block, are_early: &[bool], are_held: &[bool]) -> Vec<bool> {
    /// What it takes to have a value in the later part.
    #[derive(Clone, Copy)]
    struct Price {
        /// The room of what is saved for it.
        bytes: f64,
        /// The cost of getting it from that.
        cost: usize,
    }

    let (mut prices, mut saves) = (Vec::<Price>::with_capacity(block.nodes.len()), Vec::new());
    for (id, node) in block.iter() {
        let distinct = node.inputs.iter().enumerate().filter(|(at, input)| node.inputs[..*at].last() != Some(input));
        let operands = Price {
            bytes: distinct.map(|(_, input)| prices[input.index()].bytes).sum(),
            cost: node.inputs.iter().map(|input| prices[input.index()].cost).max().unwrap_or(0),
        };
        let (price, is_saved) = if are_held[id.index()] {
            (Price { bytes: 0.0, cost: 0 }, true)
        } else if !are_early[id.index()] || node.op.is_view() || node.op.has_several_results() {
            (operands, false)
        } else {
            match cost(block, node).map(|own| own + operands.cost) {
                Some(cost @ ..=AFFORDABLE) if operands.bytes <= bytes(node) => (Price { cost, ..operands }, false),
                // The rest of a long chain is no cheaper, unless this node turns out to be needed.
                Some(cost) if cost > AFFORDABLE => (Price { bytes: bytes(node), cost }, true),
                _ => (Price { bytes: bytes(node), cost: 0 }, true),
            }
        };
        prices.push(price);
        saves.push(is_saved);
    }
    saves
}

/// Nor is a cheap node saved if it can be had from values that are saved anyway, whatever their size.
fn give_way_to_saved(block: &Block, saves: &mut [bool], are_held: &[bool], roots: &[NodeId]) {
    let is_needed = needed(block, saves, roots);
    let mut costs: Vec<Option<usize>> = Vec::with_capacity(block.nodes.len());
    for (id, node) in block.iter() {
        let dearest = node.inputs.iter().try_fold(0, |dearest: usize, input| Some(dearest.max(costs[input.index()]?)));
        let again = cost(block, node).zip(dearest).map(|(own, dearest)| own + dearest);
        let again = again.filter(|&cost| cost <= AFFORDABLE && !are_held[id.index()]);
        let is_small =
            matches!(node.op, Op::Reduce { .. }) && bytes(node) * NEGLIGIBLE <= bytes(&block[node.inputs[0]]);
        saves[id.index()] &= again.is_none();
        let is_at_hand = saves[id.index()] && (is_needed[id.index()] || is_small || are_held[id.index()]);
        costs.push(if is_at_hand { Some(0) } else { again });
    }
}

/// A value that is saved only to compute one other of the same size is better replaced by that.
fn take_over_from_operands(
    block: &Block,
    saves: &mut [bool],
    (are_early, are_held): (&[bool], &[bool]),
    roots: &[NodeId],
) {
    let is_needed = needed(block, saves, roots);
    let computed: Vec<_> = block.iter().filter(|(id, _)| is_needed[id.index()] && !saves[id.index()]).collect();
    let mut users = vec![0; block.nodes.len()];
    computed.iter().flat_map(|(_, node)| &node.inputs).chain(roots).for_each(|id| users[id.index()] += 1);
    // Whether each node is a saved value, or a reshape that is its only user.
    let mut takes_room: Vec<bool> =
        saves.iter().zip(are_held).map(|(&is_saved, &is_held)| is_saved && !is_held).collect();
    for (id, node) in computed.into_iter().filter(|(id, _)| are_early[id.index()]) {
        let is_freed = |input: &NodeId| {
            takes_room[input.index()] && users[input.index()] == 1 && bytes(&block[*input]) >= bytes(node)
        };
        if (node.op.is_elementwise() || matches!(node.op, Op::Reshape(_))) && node.inputs.iter().any(is_freed) {
            (takes_room[id.index()], saves[id.index()]) = (true, node.op.is_elementwise());
        }
    }
}

fn needed(block: &Block, saves: &[bool], roots: &[NodeId]) -> Vec<bool> {
    let mut needed = vec![false; block.nodes.len()];
    roots.iter().for_each(|id| needed[id.index()] = true);
    for (id, node) in block.iter().rev() {
        if needed[id.index()] && !saves[id.index()] {
            node.inputs.iter().for_each(|input| needed[input.index()] = true);
        }
    }
    needed
}

fn bytes(node: &Node) -> f64 {
    typical(&node.ty.bytes())
}

/// What an element costs to compute, if that is about as little as reading it.
fn cost(block: &Block, node: &Node) -> Option<usize> {
    match node.op {
        Op::Unary(UnaryOp::Library(_))
        | Op::Binary(BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Hypot | BinaryOp::LogAddExp) => None,
        // Random numbers are made of these, one element at a time.
        Op::Binary(_) if node.ty.dtype == DType::I64 => Some(4),
        _ if node.op.is_elementwise() => Some(1),
        Op::Widen(_) => Some(1),
        Op::Constant(_) | Op::Literal(..) | Op::Size(_) | Op::Iota(_) | Op::Pad { .. } => Some(0),
        _ if node.op.is_view() => Some(0),
        _ if dwarfs_its_operands(block, node) => Some(AFFORDABLE / 2),
        _ => None,
    }
}

/// Cuts each block where a backward pass begins, so a block that has none computes nothing twice. What is computed again
/// goes just before its first use after the cut.
///
/// This is the last pass, since merging common subexpressions would undo it.
pub(super) fn recompute(graph: &mut Graph) -> bool {
    let mut changed = false;
    graph.body.change_each_block(&mut |block| {
        if let Some((first_late, cut)) = worthwhile_cut(block) {
            (*block, changed) = (with_copies(block, first_late, &cut), true);
        }
    });
    changed
}

fn worthwhile_cut(block: &Block) -> Option<(usize, Cut)> {
    let mut are_held: Vec<bool> =
        block.nodes.iter().map(|node| matches!(node.op, Op::Input(_) | Op::Constant(_))).collect();
    block.outputs.iter().for_each(|output| are_held[output.index()] = true);
    let (first_late, before) = fullest_turn(block, &are_held)?;
    // The results of one op stay together, since they cannot be had again without it.
    let is_early = |(id, node): (NodeId, &Node)| {
        if matches!(node.op, Op::Result(_)) { node.inputs[0] } else { id }.index() < first_late
    };
    let roots: Vec<NodeId> = (first_late..block.nodes.len()).map(NodeId::new).collect();
    let are_early: Vec<bool> = block.iter().map(is_early).collect();
    are_held.iter_mut().zip(&are_early).for_each(|(is_held, is_early)| *is_held &= is_early);
    let cut = Cut::choose(block, &are_early, &are_held, &roots);
    let after: f64 = cut.saved.iter().filter(|id| !are_held[id.index()]).map(|&id| bytes(&block[id])).sum();
    (after < before * (1.0 - WORTHWHILE)).then_some((first_late, cut))
}

/// The position of each node's last user. A view keeps what it views, and takes no room of its own.
fn last_uses(block: &Block) -> Vec<usize> {
    let mut last_uses: Vec<usize> = (0..block.nodes.len()).collect();
    for (id, node) in block.iter().rev() {
        let until = if node.op.is_view() { last_uses[id.index()] } else { id.index() };
        for input in &node.inputs {
            last_uses[input.index()] = last_uses[input.index()].max(until);
        }
    }
    last_uses
}

/// Of the nodes with which a backward pass begins, the one at which the block keeps the most besides what `are_held`
/// anyway, and the room of that.
fn fullest_turn(block: &Block, are_held: &[bool]) -> Option<(usize, f64)> {
    let (last_uses, mut freed_by) = (last_uses(block), vec![0.0; block.nodes.len()]);
    let (mut live, mut was_backward, mut fullest) = (0.0, false, None::<(usize, f64)>);
    for (id, node) in block.iter() {
        // A view may have the origin of what it views, and a source that of its first user.
        if !node.op.is_view() && !node.op.is_source() {
            if node.origin.is_backward() && !was_backward && fullest.is_none_or(|(_, most)| live > most) {
                fullest = Some((id.index(), live));
            }
            was_backward = node.origin.is_backward();
        }
        if !are_held[id.index()] && !node.op.is_view() {
            live += bytes(node);
            freed_by[last_uses[id.index()]] += bytes(node);
        }
        live -= freed_by[id.index()];
    }
    fullest
}

fn with_copies(original: &Block, first_late: usize, cut: &Cut) -> Block {
    let mut block = Block { nodes: original.nodes[..first_late].to_vec(), outputs: Vec::new() };
    // What the later part knows each node as, once it has it.
    let mut late: Vec<Option<NodeId>> = vec![None; original.nodes.len()];
    let is_product = |node: &Node| matches!(node.op, Op::Contract(_));
    let is_kept = |id: &NodeId| original[*id].op.has_several_results() || cut.saved.binary_search(id).is_ok();
    (0..first_late).map(NodeId::new).filter(is_kept).for_each(|id| late[id.index()] = Some(id));
    // Copies that are cheaper to make again than to store. Those that come of a product are not.
    let (mut passing, mut are_dear) = (Vec::<NodeId>::new(), vec![false; first_late]);
    for root in (first_late..original.nodes.len()).map(NodeId::new) {
        let mut pending = vec![root];
        while let Some(&id) = pending.last() {
            let node = &original[id];
            match node.inputs.iter().map(|input| late[input.index()]).collect::<Option<SmallVec<_>>>() {
                None => pending.extend(node.inputs.iter().rev().filter(|input| late[input.index()].is_none())),
                Some(inputs) => {
                    late[id.index()].get_or_insert_with(|| block.push(Node { inputs, ..node.clone() }));
                    if id.index() < first_late {
                        are_dear[id.index()] =
                            is_product(node) || node.inputs.iter().any(|input| are_dear[input.index()]);
                        passing.extend((!are_dear[id.index()]).then_some(id));
                    }
                    pending.pop();
                }
            }
        }
        // What follows a product is in another loop, which would have to fetch a shared copy from memory.
        if is_product(&original[root]) {
            passing.drain(..).for_each(|id| late[id.index()] = None);
        }
    }
    let output =
        |&id: &NodeId| if id.index() < first_late { id } else { late[id.index()].expect("every later node is a root") };
    block.outputs = original.outputs.iter().map(output).collect();
    block
}
