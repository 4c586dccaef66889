//! Computes cheap values again, where keeping them would take much room.
//!
//! A training step holds most of its forward pass while it waits for the backward one. [`Cut`] decides what is worth
//! holding, both there and where a function is split into halves.

use smallvec::SmallVec;

use crate::base::DType;
use crate::compiler::typical::typical;
use crate::graph::{BinaryOp, Block, Graph, Node, NodeId, Op, UnaryOp};

/// The most that is spent on getting one element again, in simple operations.
const AFFORDABLE: usize = 32;
/// A reduction is saved without a thought if it takes this many times less room than its operand.
const NEGLIGIBLE: f64 = 8.0;
/// A block is left alone unless it holds this many values at once, and recomputing frees this share of their room.
const MANY_VALUES: usize = 12;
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
        Op::Constant(_) | Op::Literal(..) | Op::Size(_) | Op::Iota(_) | Op::Pad { .. } => Some(0),
        _ if node.op.is_view() => Some(0),
        // The scores of attention, which dwarf the queries and the keys.
        Op::Contract(_) if node.ty.rank() > 2 => (node.inputs.iter().map(|&input| bytes(&block[input])).sum::<f64>()
            <= bytes(node))
        .then_some(AFFORDABLE / 2),
        _ => None,
    }
}

/// Cuts each block where it holds the most. What is computed again goes just before its first use after that.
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
    let last_uses = last_uses(block);
    let (Live { bytes: before, values }, first_late) = fullest_point(block, &last_uses, &are_held);
    if values < MANY_VALUES || lasting_bytes(block, &last_uses, &are_held, first_late) < before * WORTHWHILE {
        return None;
    }
    // The results of one op stay together, since they cannot be had again without it.
    let is_early = |(id, node): (NodeId, &Node)| {
        if matches!(node.op, Op::Result(_)) { node.inputs[0] } else { id }.index() < first_late
    };
    let roots: Vec<NodeId> = (first_late..block.nodes.len()).map(NodeId::new).collect();
    let are_early: Vec<bool> = block.iter().map(is_early).collect();
    are_held.iter_mut().zip(&are_early).for_each(|(is_held, is_early)| *is_held &= is_early);
    let cut = Cut::choose(block, &are_early, &are_held, &roots);
    let after: f64 = cut.saved.iter().filter(|id| !are_held[id.index()]).map(|&id| bytes(&block[id])).sum();
    (after <= before * (1.0 - WORTHWHILE)).then_some((first_late, cut))
}

/// Values that are in memory at one time.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Live {
    bytes: f64,
    values: usize,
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

/// The room of the values from before `first_late` that outlast the next product. The others, such as those inside the
/// softmax of attention, are likely to share its kernel and never to exist whole, so computing them again frees nothing.
fn lasting_bytes(block: &Block, last_uses: &[usize], are_held: &[bool], first_late: usize) -> f64 {
    let next_product = block.iter().skip(first_late).find(|(_, node)| matches!(node.op, Op::Contract(_)));
    let until = next_product.map_or(first_late, |(id, _)| id.index() + 1);
    let lasts =
        |(id, node): &(NodeId, &Node)| !are_held[id.index()] && !node.op.is_view() && last_uses[id.index()] >= until;
    block.iter().take(first_late).filter(lasts).map(|(_, node)| bytes(node)).sum()
}

/// The most that the block keeps at once besides what `are_held` anyway, and the first node after that point.
fn fullest_point(block: &Block, last_uses: &[usize], are_held: &[bool]) -> (Live, usize) {
    let mut freed_by = vec![Live::default(); block.nodes.len()];
    let (mut live, mut fullest, mut first_late) = (Live::default(), Live::default(), 0);
    for (id, node) in block.iter() {
        let size = bytes(node);
        if !are_held[id.index()] && !node.op.is_view() && size > 0.0 {
            for total in [&mut live, &mut freed_by[last_uses[id.index()]]] {
                total.bytes += size;
                total.values += 1;
            }
        }
        live.bytes -= freed_by[id.index()].bytes;
        live.values -= freed_by[id.index()].values;
        if live > fullest {
            (fullest, first_late) = (live, id.index() + 1);
        }
    }
    (fullest, first_late)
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
