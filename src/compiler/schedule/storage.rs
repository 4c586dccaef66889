//! Decides, from the outputs back to the inputs, which values are stored. The rest are inlined where they
//! are used, which is all that fusion is.
//!
//! A value is stored if it must be (an output, a reduction, a matrix), or if inlining it would compute an
//! element twice.

use rustc_hash::{FxHashMap, FxHashSet};

use super::index::{Index, maps_indices, through_view};
use super::matrix::Operands;
use crate::base::{Expr, Symbol};
use crate::graph::{Block, Node, NodeId, Op};

/// The most nodes inlined into one loop. It bounds register pressure, compile time and recursion.
pub(super) const MOST_INLINED: usize = 96;
/// The most views, or steps of scalar arithmetic, that are repeated rather than stored.
const MOST_REPEATED: usize = 12;

/// A reduction across the lanes is unrolled up to this depth, which is that of a window of 5 by 5.
const DEEPEST_UNROLLED: i64 = 25;

pub(crate) struct Storage {
    stored: Vec<bool>,
    /// Short reductions that are written out as straight-line code. They add in the order of their loop.
    unrolled: FxHashSet<NodeId>,
    pub(super) matrices: FxHashMap<NodeId, Operands>,
}

/// How a value's users read it.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Never,
    /// Each element at most once: by one part of one stored value, and through one last view.
    Once {
        stage: NodeId,
        part: usize,
        view: Option<NodeId>,
    },
    Repeatedly,
}

impl Storage {
    pub fn is_stored(&self, id: NodeId) -> bool {
        self.stored[id.index()]
    }

    pub(super) fn is_unrolled(&self, id: NodeId) -> bool {
        self.unrolled.contains(&id)
    }

    pub(super) fn decide(block: &Block) -> Storage {
        let count = block.nodes.len();
        let mut storage =
            Storage { stored: vec![false; count], unrolled: FxHashSet::default(), matrices: FxHashMap::default() };
        let (mut uses, mut repeats, mut inlined) = (vec![Use::Never; count], vec![0; count], vec![0; count]);
        let free = free_values(block);
        let mut broadcast = vec![false; count];
        // The most intricate index at which each value is read so far.
        let mut wanted_at: Vec<Option<Index>> = vec![None; count];
        block.outputs.iter().for_each(|&output| storage.stored[behind_reshapes(block, output).index()] = true);

        for (id, node) in block.iter().rev() {
            let used = uses[id.index()];
            if used == Use::Never && !storage.is_stored(id) {
                continue;
            }
            let stored = storage.is_stored(id)
                || match used {
                    _ if is_anchor(&node.op) => true,
                    _ if wanted_at[id.index()].as_ref().is_some_and(|index| tangles(&node.op, index)) => true,
                    _ if free[id.index()] => false,
                    // It is small beside its user, whose loop it would make scalar.
                    _ if broadcast[id.index()] && moves_last_axis(block, node) => true,
                    Use::Once { stage, .. } => inlined[stage.index()] >= MOST_INLINED || leaves_wide_lanes(block, node),
                    _ => !maps_indices(&node.op) || repeats[id.index()] >= MOST_REPEATED,
                };
            storage.stored[id.index()] = stored;
            if matches!(node.op, Op::Contract(_)) {
                let matrices = Operands::of(block, node);
                matrices.values().iter().for_each(|value| storage.stored[value.index()] = true);
                storage.matrices.insert(id, matrices);
                continue;
            }
            // Control steps pass whole tensors. So does a scatter's base, and its source is stored before the base
            // changes.
            let (whole, stepwise) = match node.op {
                Op::Scatter { .. } => (&node.inputs[..1], &node.inputs[2..]),
                _ if is_control(&node.op) => (&node.inputs[..], &[][..]),
                _ => (&[][..], &[][..]),
            };
            let roots = whole.iter().map(|&input| behind_reshapes(block, input));
            roots.chain(stepwise.iter().copied()).for_each(|input| storage.stored[input.index()] = true);
            let index = wanted_at[id.index()].take().filter(|_| !stored);
            for (part, &input) in node.inputs.iter().enumerate().skip(whole.len()) {
                let (found, known) = (operand_index(block, node, part, index.as_ref()), &mut wanted_at[input.index()]);
                *known = [known.take(), found]
                    .into_iter()
                    .flatten()
                    .max_by_key(|index| index.iter().map(Expr::division_depth).max());
                let own_part = if matches!(node.op, Op::Concat { .. }) { part } else { 0 };
                let through =
                    match (&node.op, if stored { Use::Once { stage: id, part: own_part, view: None } } else { used }) {
                        // Indices and divisors are read once more by the check that runs before their op.
                        (Op::Gather { .. } | Op::Scatter { .. }, _) => Use::Repeatedly,
                        (Op::Broadcast(_) | Op::Window { .. }, _) => Use::Repeatedly,
                        (Op::Binary(op), _) if part == 1 && op.divides_integers(node.ty.dtype) => Use::Repeatedly,
                        (op, Use::Once { stage, part, .. }) if maps_indices(op) => {
                            Use::Once { stage, part, view: Some(id) }
                        }
                        (_, through) => through,
                    };
                let known = &mut uses[input.index()];
                *known = if *known == Use::Never || *known == through { through } else { Use::Repeatedly };
                if let Use::Once { stage, .. } = through {
                    inlined[stage.index()] += 1;
                }
                broadcast[input.index()] |= !stored
                    && (matches!(node.op, Op::Broadcast(_))
                        || broadcast[id.index()] && matches!(node.op, Op::Reshape(_)));
                if !stored && maps_indices(&node.op) {
                    repeats[input.index()] = repeats[input.index()].max(repeats[id.index()] + 1);
                }
            }
        }
        for (id, node) in block.iter() {
            if let Op::Reduce { axis, .. } = node.op
                && axis + 1 < node.ty.rank()
                && let Some(depth @ 1..=DEEPEST_UNROLLED) = block[node.inputs[0]].ty.shape[axis].as_const()
                && depth as usize * inlined[id.index()] <= 2 * MOST_INLINED
            {
                storage.unrolled.insert(id);
            }
        }
        storage
    }
}

/// Whether the op is a step of the plan, which takes and gives whole tensors.
pub(super) fn is_control(op: &Op) -> bool {
    op.has_several_results() || matches!(op, Op::Sort { .. })
}

/// The index at which `node` reads an operand, given its own if it is inlined. `None` is one with no division.
fn operand_index(block: &Block, node: &Node, part: usize, index: Option<&Index>) -> Option<Index> {
    let plain = || (0..).zip(&node.ty.shape).map(|(axis, size)| Expr::index(Symbol::Loop(axis), size)).collect();
    let mut found = match node.op {
        Op::Reshape(_) => return Some(through_view(block, node, &index.cloned().unwrap_or_else(plain))),
        _ if maps_indices(&node.op) => return Some(through_view(block, node, index?)),
        _ => index?.clone(),
    };
    if let (Op::Gather { axis }, 0) = (&node.op, part) {
        found[*axis] = Expr::index(Symbol::Loaded(0), &block[node.inputs[0]].ty.shape[*axis]);
    }
    Some(found)
}

/// A reshape's divisions cancel when the index is flattened again, unless a view in between moves the axes. Each
/// time that happens the offset doubles in length and its coefficients multiply, so it may happen only once.
fn tangles(op: &Op, index: &Index) -> bool {
    maps_indices(op) && !matches!(op, Op::Reshape(_)) && index.iter().any(|position| position.division_depth() > 1)
}

/// Whether it is a permute, after which neighbours in the last long axis are not neighbours in memory.
fn moves_last_axis(block: &Block, node: &Node) -> bool {
    let last_long_axis = |node: &Node| node.ty.shape.iter().rposition(|size| *size != Expr::ONE);
    let Op::Permute(order) = &node.op else { return false };
    last_long_axis(node).map(|axis| order[axis]) != last_long_axis(&block[node.inputs[0]])
}

/// A reshape of a stored value is the same bytes.
pub(crate) fn behind_reshapes(block: &Block, mut id: NodeId) -> NodeId {
    while let Op::Reshape(_) = block[id].op {
        id = block[id].inputs[0];
    }
    id
}

/// Whether the op's result exists only in memory.
fn is_anchor(op: &Op) -> bool {
    match op {
        Op::Input(_) | Op::Constant(_) | Op::Concat { .. } | Op::Reduce { .. } | Op::Contract(_) => true,
        Op::Scan { .. } | Op::Sort { .. } | Op::Scatter { .. } => true,
        Op::Cond(_) | Op::While(_) | Op::Call { .. } | Op::Result(_) => true,
        Op::Literal(..) | Op::Size(_) | Op::Iota(_) | Op::Gather { .. } => false,
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) => false,
        Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice { .. } => false,
        Op::Window { .. } | Op::Pad { .. } => false,
    }
}

/// 64-bit lanes make a whole loop scalar. Storing the first narrow value keeps them out of its users' loops.
fn leaves_wide_lanes(block: &Block, node: &Node) -> bool {
    let wide = |node: &Node| node.ty.dtype.size_in_bytes() == 8;
    node.op.is_elementwise() && !wide(node) && wide(&block[node.inputs[0]])
}

/// Values that cost next to nothing to compute again: counters, arithmetic on numbers and sizes, and a
/// weight that is widened as it is loaded.
fn free_values(block: &Block) -> Vec<bool> {
    // The steps that make each value that is the same in every element.
    let mut steps: Vec<Option<usize>> = Vec::with_capacity(block.nodes.len());
    let mut free = Vec::with_capacity(block.nodes.len());
    for (_, node) in block.iter() {
        let derived = node.op.is_view() || node.op.is_elementwise() || matches!(node.op, Op::Literal(..) | Op::Size(_));
        let total = node.inputs.iter().try_fold(1, |total, input| Some(total + steps[input.index()]?));
        steps.push(total.filter(|&total| derived && total <= 2 * MOST_REPEATED));
        let loads =
            matches!(node.op, Op::Cast(_)) && matches!(block[node.inputs[0]].op, Op::Input(_) | Op::Constant(_));
        free.push(
            steps[free.len()].is_some() || matches!(node.op, Op::Iota(_)) || loads && !leaves_wide_lanes(block, node),
        );
    }
    free
}
