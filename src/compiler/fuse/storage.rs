//! Decides, from the outputs back to the inputs, which values are stored. The rest are inlined where they are used,
//! which is all that fusion is.
//!
//! A value is stored if it must be (an output, a reduction, a matrix), or if inlining it would compute an element
//! twice. So is one whose indices would be too hard, or that would be transposed term by term.

use rustc_hash::FxHashSet;

use super::index::{Index, counters, maps_indices, through_view};
use super::widened::Widened;
use crate::base::{DType, Expr, Scalar, Symbol};
use crate::graph::{BinaryOp, Block, Node, NodeId, Op};

/// The most nodes inlined into one loop. It bounds register pressure, compile time and recursion.
pub(crate) const MOST_INLINED: usize = 96;
/// The most views, or steps of scalar arithmetic, that are repeated rather than stored.
const MOST_REPEATED: usize = 12;
/// The most that the steps of inlined views multiply to, which keeps their offsets far from overflow.
const GREATEST_STRIDE: u64 = 1 << 24;
/// An unrolled reduction may have so many operands for each term that its device allows.
const OPERANDS_OF_A_TERM: usize = 8;

/// What fusion must be told of a device.
pub(crate) trait Device {
    /// Whether a half is widened again by each of its users, sooner than be stored at twice the size.
    fn widens_for_free(&self) -> bool;

    /// Whether a contraction is written out as straight-line code.
    fn unrolls(&self, _block: &Block, _contraction: NodeId) -> bool {
        false
    }

    /// Whether the source of a scatter may be inlined in it.
    fn computes_what_it_scatters(&self) -> bool {
        false
    }

    /// Values that it would have stored, if they are needed at all.
    fn worth_storing(&self, _block: &Block) -> Vec<NodeId> {
        Vec::new()
    }

    /// Whether it writes each element of this scatter as a plain store would, and so computes that on the spot.
    fn places(&self, _block: &Block, _scatter: &Node) -> bool {
        false
    }

    /// Whether a loop reads an operand across its rows by way of a copy, which padding rules out.
    fn transposes_by_tiles(&self) -> bool {
        false
    }

    /// How many terms a reduction across the lanes may have, and still be written out.
    fn deepest_unrolled(&self) -> usize;

    /// The two values in which the device reads the operands of `contraction`. They may lie behind views.
    fn matrices(&mut self, block: &Block, contraction: NodeId) -> [NodeId; 2];
}

/// What has been decided for the nodes of one block.
pub(crate) struct Storage {
    stored: Vec<bool>,
    /// Short reductions and contractions that are written out as straight-line code. They add in the order of their loop.
    unrolled: FxHashSet<NodeId>,
}

impl Storage {
    pub fn decide(block: &Block, device: &mut dyn Device) -> Storage {
        let mut decider = Decider {
            block,
            stored: vec![false; block.nodes.len()],
            demands: vec![Demand::default(); block.nodes.len()],
            inlined_into: vec![0; block.nodes.len()],
            users: block.users(),
            is_free: free_values(block, device),
            device,
        };
        for &output in &block.outputs {
            decider.store(behind_reshapes(block, output));
        }
        block.effects().for_each(|effect| decider.store(effect));
        let wanted: FxHashSet<NodeId> = decider.device.worth_storing(block).into_iter().collect();
        // Going backwards, every user of a node has been decided before the node is.
        for (id, _) in block.iter().rev() {
            decider.decide(id, wanted.contains(&id));
        }
        let unrolled = block.iter().map(|(id, _)| id).filter(|&id| decider.can_unroll(id)).collect();
        Storage { stored: decider.stored, unrolled }
    }

    pub fn is_stored(&self, id: NodeId) -> bool {
        self.stored[id.index()]
    }

    pub(super) fn is_unrolled(&self, id: NodeId) -> bool {
        self.unrolled.contains(&id)
    }
}

/// What the users of a value ask of it.
#[derive(Clone, Default)]
struct Demand {
    usage: Usage,
    /// The longest chain of inlined views between it and a loop. Each use repeats their index arithmetic.
    views_above: usize,
    /// The greatest product of the steps of those views.
    stride_above: u64,
    /// Whether a large lookup, or an inlined broadcast or window, reads it, directly or through reshapes and pads.
    is_reread: bool,
    /// The index with the deepest divisions at which it is read, unless no reshape lies above it.
    hardest_index: Option<Index>,
}

/// How often each element of a value would be computed if the value were inlined.
#[derive(Clone, Copy, Default, PartialEq)]
enum Usage {
    #[default]
    Never,
    /// At most once. Two uses are the same one only if they agree in every field, and so read the same element.
    Once {
        /// The stored value in whose loop it would be computed.
        root: NodeId,
        /// The concatenation and its operand, if that value is one, which has a loop for each.
        part: Option<(NodeId, usize)>,
        /// The view that is nearest to the value on the way there.
        view: Option<NodeId>,
    },
    Repeatedly,
}

/// The state of the walk. Each table has an entry for each node.
struct Decider<'a> {
    block: &'a Block,
    device: &'a mut dyn Device,
    /// A user that needs a value in memory sets this before the value's own turn.
    stored: Vec<bool>,
    demands: Vec<Demand>,
    /// For a stored value, how many operands its loop has taken in so far.
    inlined_into: Vec<usize>,
    users: Vec<usize>,
    /// Whether the value costs next to nothing to compute again.
    is_free: Vec<bool>,
}

impl Decider<'_> {
    fn store(&mut self, id: NodeId) {
        self.stored[id.index()] = true;
    }

    fn decide(&mut self, id: NodeId, is_wanted: bool) {
        let (node, demand) = (&self.block[id], std::mem::take(&mut self.demands[id.index()]));
        if !self.stored[id.index()] {
            if demand.usage == Usage::Never {
                return;
            }
            self.stored[id.index()] = is_wanted || self.is_worth_storing(id, &demand);
        }

        let first_inlinable = match node.op {
            Op::Contract(_) if !self.device.unrolls(self.block, id) => {
                for matrix in self.device.matrices(self.block, id) {
                    self.store(matrix);
                }
                node.inputs.len()
            }
            // A scatter takes over its base whole. Its source is stored before the base changes, unless it cannot read that.
            Op::Scatter { .. } => {
                let [base, source] = [0, 2].map(|at| behind_reshapes(self.block, node.inputs[at]));
                self.store(base);
                let is_placed = self.device.places(self.block, node) && !may_read(self.block, source, base);
                if !is_placed && (!self.device.computes_what_it_scatters() || source == base) {
                    self.store(node.inputs[2]);
                } else if !is_placed && !self.is_private(node.inputs[0]) {
                    self.store(source);
                }
                1
            }
            // It is then transposed once and in whole tiles, and not term by term.
            Op::Permute(_)
                if self.device.transposes_by_tiles()
                    && moves_last_axis(self.block, node)
                    && adds_shifted_terms(self.block, node.inputs[0]) =>
            {
                self.store(behind_reshapes(self.block, node.inputs[0]));
                0
            }
            Op::Widen(_) => {
                self.store(node.inputs[0]);
                1
            }
            _ if is_control(&node.op) => {
                for &operand in &node.inputs {
                    self.store(behind_reshapes(self.block, operand));
                }
                node.inputs.len()
            }
            _ => 0,
        };
        // A stored value has a loop of its own, so nothing that its users ask reaches its operands.
        let inherited = if self.stored[id.index()] { None } else { Some(&demand) };
        for position in first_inlinable..node.inputs.len() {
            self.demand_operand(id, position, inherited);
        }
    }

    /// Whether `id` is computed here, for a single user.
    fn is_private(&self, id: NodeId) -> bool {
        let node = &self.block[id];
        let is_new = literal_behind_views(self.block, id).is_some() || matches!(node.op, Op::Scatter { .. });
        is_new && self.users[id.index()] == 1 && !matches!(node.op, Op::Reshape(_))
    }

    fn is_worth_storing(&self, id: NodeId, demand: &Demand) -> bool {
        let node = &self.block[id];
        if let (Op::Concat { .. }, Usage::Once { root, part: Some((outer, position)), .. }) = (&node.op, demand.usage) {
            // As a part of another and nothing else, it is written straight into that.
            return self.block[outer].inputs[position] != id || self.inlined_into[root.index()] >= MOST_INLINED;
        }
        if exists_only_in_memory(&node.op) || demand.hardest_index.as_ref().is_some_and(|at| tangles(&node.op, at)) {
            return true;
        }
        if demand.stride_above > GREATEST_STRIDE && stride(&node.op) > 1 {
            return true;
        }
        if self.is_free[id.index()] {
            return false;
        }
        // A lookup widens only the rows that it takes.
        if matches!(node.op, Op::Widen(_) | Op::Cast(_)) && Widened::behind(self.block, id).is_some() {
            return demand.is_reread;
        }
        // Its user's loop would read it across its rows, and not just once.
        if demand.is_reread && moves_last_axis(self.block, node) {
            return true;
        }
        match demand.usage {
            Usage::Once { root, .. } => self.inlined_into[root.index()] >= MOST_INLINED,
            Usage::Never | Usage::Repeatedly => !maps_indices(&node.op) || demand.views_above >= MOST_REPEATED,
        }
    }

    /// Adds what `user` asks of its operand at `position`. If the user is inlined, it passes on an `inherited` demand.
    fn demand_operand(&mut self, user: NodeId, position: usize, inherited: Option<&Demand>) {
        let node = &self.block[user];
        let part = matches!(node.op, Op::Concat { .. }).then_some((user, position));
        let user_usage = match inherited.map(|demand| demand.usage) {
            Some(Usage::Once { root, view, .. }) if part.is_some() => Usage::Once { root, part, view },
            Some(usage) => usage,
            None => Usage::Once { root: user, part, view: None },
        };
        let usage = match user_usage {
            _ if reads_elements_again(node, position) => Usage::Repeatedly,
            Usage::Once { root, part, .. } if maps_indices(&node.op) => Usage::Once { root, part, view: Some(user) },
            usage => usage,
        };
        if let Usage::Once { root, .. } = usage {
            self.inlined_into[root.index()] += 1;
        }

        let demand = &mut self.demands[node.inputs[position].index()];
        demand.usage = if demand.usage == Usage::Never || demand.usage == usage { usage } else { Usage::Repeatedly };

        let user_stride = inherited.map_or(1, |demand| demand.stride_above);
        demand.stride_above = demand.stride_above.max(user_stride.saturating_mul(stride(&node.op)));

        let user_index = inherited.and_then(|demand| demand.hardest_index.as_ref());
        if let Some(index) = operand_index(self.block, node, position, user_index)
            && demand.hardest_index.as_ref().is_none_or(|known| division_depth(&index) >= division_depth(known))
        {
            demand.hardest_index = Some(index);
        }
        let is_dense_lookup = || (node.ty.count() - self.block[node.inputs[0]].ty.count()).is_non_negative();
        demand.is_reread |= matches!(node.op, Op::Gather { .. }) && position == 0 && is_dense_lookup();
        if let Some(inherited) = inherited {
            demand.is_reread |= match node.op {
                Op::Broadcast(_) | Op::Window { .. } => true,
                Op::Reshape(_) | Op::Pad { .. } => inherited.is_reread,
                _ => false,
            };
            if maps_indices(&node.op) {
                demand.views_above = demand.views_above.max(inherited.views_above + 1);
            }
        }
    }

    fn can_unroll(&self, id: NodeId) -> bool {
        let node = &self.block[id];
        let Op::Reduce { axis, .. } = node.op else {
            return matches!(node.op, Op::Contract(_)) && self.device.unrolls(self.block, id);
        };
        let (deepest, is_across_lanes) = (self.device.deepest_unrolled(), axis + 1 < node.ty.rank());
        let depth = self.block[node.inputs[0]].ty.shape[axis].as_const().map_or(0, |depth| depth as usize);
        is_across_lanes
            && (1..=deepest).contains(&depth)
            && depth * self.inlined_into[id.index()] <= deepest * OPERANDS_OF_A_TERM
    }
}

/// Whether the op is a step of the plan, which takes and gives whole tensors.
pub(crate) fn is_control(op: &Op) -> bool {
    op.has_several_results() || matches!(op, Op::Sort { .. } | Op::Search { .. } | Op::Check(_))
}

/// A reshape of a stored value is the same bytes.
pub(crate) fn behind_reshapes(block: &Block, mut id: NodeId) -> NodeId {
    while let Op::Reshape(_) = block[id].op {
        id = block[id].inputs[0];
    }
    id
}

/// The number that every element of `id` is, if that shows within a few views.
pub(crate) fn literal_behind_views(block: &Block, id: NodeId) -> Option<Scalar> {
    let source = block.behind_views(id).take(MOST_REPEATED).last()?;
    if let Op::Literal(_, number) = block[source].op { Some(number) } else { None }
}

/// Whether computing `id` might read `value`, however much is inlined.
fn may_read(block: &Block, id: NodeId, value: NodeId) -> bool {
    let (mut pending, mut seen) = (vec![id], FxHashSet::default());
    while let Some(id) = pending.pop() {
        if id == value || seen.len() > 2 * MOST_INLINED {
            return true;
        }
        if !exists_only_in_memory(&block[id].op) && seen.insert(id) {
            pending.extend(&block[id].inputs);
        }
    }
    false
}

fn exists_only_in_memory(op: &Op) -> bool {
    match op {
        Op::Input(_) | Op::Constant(_) | Op::Concat { .. } | Op::Reduce { .. } | Op::Contract(_) => true,
        Op::Scan { .. } | Op::Sort { .. } | Op::Search { .. } | Op::Scatter { .. } | Op::Check(_) => true,
        Op::Cond(_) | Op::While(_) | Op::Call { .. } | Op::Result(_) | Op::ReadSize(_) | Op::Require(_) => true,
        Op::Literal(..) | Op::Size(_) | Op::Iota(_) | Op::Gather { .. } | Op::Widen(_) => false,
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) => false,
        Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice { .. } => false,
        Op::Window { .. } | Op::Pad { .. } => false,
    }
}

/// Whether `node` may read an element of its operand at `position` more than once. Indices and integer divisors are
/// read once more by the check that runs before their op.
fn reads_elements_again(node: &Node, position: usize) -> bool {
    match node.op {
        Op::Broadcast(_) | Op::Window { .. } | Op::Gather { .. } | Op::Contract(_) => true,
        // Along its last axis a scatter takes one element at a time, and its source is better computed in vectors.
        Op::Scatter { axis, .. } => position == 1 || axis + 1 == node.ty.rank(),
        Op::Binary(op) => position == 1 && op.divides_integers(node.ty.dtype),
        _ => false,
    }
}

/// The index at which `node` reads its operand at `position`, given the `index` at which it is read itself. `None`
/// stands for a plain index, which has no division.
fn operand_index(block: &Block, node: &Node, position: usize, index: Option<&Index>) -> Option<Index> {
    let plain = || counters(&node.ty.shape);
    match node.op {
        Op::Contract(_) => None,
        Op::Reshape(_) => Some(through_view(block, node, &index.cloned().unwrap_or_else(plain))),
        _ if maps_indices(&node.op) => Some(through_view(block, node, index?)),
        Op::Gather { axis } if position == 0 => {
            let mut found = index?.clone();
            found[axis] = Expr::index(Symbol::Loaded(0), &block[node.inputs[0]].ty.shape[axis]);
            Some(found)
        }
        _ => index.cloned(),
    }
}

/// By how much the op multiplies an index.
fn stride(op: &Op) -> u64 {
    match *op {
        Op::Slice { step, .. } => step.unsigned_abs(),
        Op::Window { step, dilation, .. } => step.max(dilation).unsigned_abs(),
        _ => 1,
    }
}

fn division_depth(index: &Index) -> usize {
    index.iter().map(Expr::division_depth).max().unwrap_or(0)
}

/// A reshape's divisions cancel when the index is flattened again, unless a view in between moves the axes. Each time
/// that happens the offset doubles in length and its coefficients multiply, so it may happen only once.
fn tangles(op: &Op, index: &Index) -> bool {
    maps_indices(op) && !matches!(op, Op::Reshape(_)) && division_depth(index) > 1
}

/// Whether it is a permute, after which neighbours in the last long axis are not neighbours in memory.
fn moves_last_axis(block: &Block, node: &Node) -> bool {
    let last_long_axis = |node: &Node| node.ty.shape.iter().rposition(|size| *size != Expr::ONE);
    let Op::Permute(order) = &node.op else { return false };
    last_long_axis(node).map(|axis| order[axis]) != last_long_axis(&block[node.inputs[0]])
}

/// Whether `id` comes, in a few cheap steps, of a sum with a padded term, as a transposed convolution does.
fn adds_shifted_terms(block: &Block, id: NodeId) -> bool {
    let is_cheap = |node: &Node| {
        node.op.is_elementwise() || matches!(node.op, Op::Reshape(_) | Op::Slice { .. } | Op::Concat { .. })
    };
    let steps = std::iter::successors(Some(&block[id]), |node| is_cheap(node).then(|| &block[node.inputs[0]]));
    let is_padded = |term: &NodeId| matches!(block[*term].op, Op::Pad { .. });
    steps.take(MOST_REPEATED).any(|node| node.op == Op::Binary(BinaryOp::Add) && node.inputs.iter().any(is_padded))
}

/// For each node, whether it costs next to nothing to compute again: a counter, arithmetic on numbers and sizes, or an
/// input or a weight that is cast as it is loaded.
fn free_values(block: &Block, device: &dyn Device) -> Vec<bool> {
    // For a value that is the same in every element, the steps that make it.
    let mut uniform_steps: Vec<Option<usize>> = Vec::with_capacity(block.nodes.len());
    // For a sum or a comparison of counters and such values, the steps that make it.
    let mut counting_steps: Vec<Option<usize>> = Vec::with_capacity(block.nodes.len());
    let mut is_free = Vec::with_capacity(block.nodes.len());
    for node in &block.nodes {
        let keeps_uniform =
            node.op.is_view() || node.op.is_elementwise() || matches!(node.op, Op::Literal(..) | Op::Size(_));
        let steps = node.inputs.iter().try_fold(1, |steps, input| Some(steps + uniform_steps[input.index()]?));
        let steps = steps.filter(|&steps| keeps_uniform && steps <= 2 * MOST_REPEATED);
        uniform_steps.push(steps);

        let keeps_counting = match node.op {
            Op::Iota(_) | Op::Compare(_) | Op::Binary(BinaryOp::Add | BinaryOp::Sub) => !node.ty.dtype.is_float(),
            _ => node.ty.dtype == DType::Bool && node.op.is_elementwise() || node.op.is_view(),
        };
        let counting = node.inputs.iter().try_fold(1, |steps, input| Some(steps + counting_steps[input.index()]?));
        let counting = counting.filter(|&steps| keeps_counting && steps <= 2 * MOST_REPEATED);
        counting_steps.push(counting.or(steps));
        // A comparison of positions is made again by each of its users, sooner than be stored as a mask.
        let is_mask = counting.is_some();

        let is_cast_on_load = matches!(node.op, Op::Cast(_))
            && (matches!(block[node.inputs[0]].op, Op::Input(_) | Op::Constant(_))
                || device.widens_for_free() && block[node.inputs[0]].ty.dtype.widened() == node.ty.dtype);
        // `Sum::lose_signs_of_zeros` adds 0 to a gradient, which must not make one of halves be stored widened.
        let is_cast_plus_number = node.op == Op::Binary(BinaryOp::Add)
            && device.widens_for_free()
            && matches!(block[node.inputs[0]].op, Op::Cast(_))
            && is_free[node.inputs[0].index()]
            && uniform_steps[node.inputs[1].index()].is_some();
        is_free.push(
            steps.is_some() || is_cast_plus_number || is_mask || matches!(node.op, Op::Iota(_)) || is_cast_on_load,
        );
    }
    is_free
}
