//! What the way back through a loop does not do at each step: costly values that the way there can keep, and the
//! products for a weight's gradient, which are one product over all the steps.

use crate::base::{DType, Expr, Result};
use crate::graph::{BinaryOp, Block, NodeId, Op};
use crate::tensor::trace::Subgraph;
use crate::tensor::{Tensor, apply};

/// A longer way from a total to one of its products is not followed.
const DEEPEST: usize = 64;

/// The derivative of a loop's body.
pub(super) struct Step<'a> {
    block: &'a Block,
    /// For each node, whether it changes from step to step, and has a shape that holds outside the loop too.
    can_stack: Vec<bool>,
}

/// `left @ right` at each step, where all its `flags` are true. The `views` then lead to the weight.
pub(super) struct Term {
    left: NodeId,
    right: NodeId,
    flags: Vec<NodeId>,
    views: Vec<Op>,
}

impl Step<'_> {
    pub fn of(derivative: &Subgraph) -> Step<'_> {
        let block = &derivative.block;
        let inputs =
            block.nodes.iter().filter_map(|node| if let Op::Input(own) = node.op { Some(own + 1) } else { None });
        let parameters = inputs.max().unwrap_or(0) as usize - derivative.captures.len();
        let read_here: Vec<usize> = block.nodes.iter().filter_map(|node| node.op.size_read()).collect();
        let is_fixed = |size: &Expr| size.is_non_negative() && !size.size_ids().iter().any(|id| read_here.contains(id));
        let changes = block.reached_from(&|input| input < parameters);
        let can_stack =
            block.nodes.iter().zip(changes).map(|(node, changes)| changes && node.ty.shape.iter().all(is_fixed));
        Step { block, can_stack: can_stack.collect() }
    }

    /// Those of the `first` so many nodes, which are the body itself, that are worth keeping for the way back.
    pub fn costly(&self, first: usize) -> Vec<NodeId> {
        let is_kept = |id: NodeId| {
            let node = &self.block[id];
            let is_costly = match node.op {
                Op::Contract(_) | Op::Reduce { .. } | Op::Sort { .. } => true,
                // An inner loop's results hold all of its own steps. Nesting scans is the way to keep fewer.
                Op::Result(_) => !matches!(self.block[node.inputs[0]].op, Op::While(_)),
                _ => false,
            };
            is_costly && id.index() < first && self.can_stack[id.index()]
        };
        let mut kept: Vec<bool> = self.block.iter().map(|(id, _)| is_kept(id)).collect();
        self.pass_on(&mut kept, first);
        let needed = self.block.needed_but_for(&|id| kept[id.index()]);
        self.block.iter().map(|(id, _)| id).filter(|id| needed[id.index()] && kept[id.index()]).collect()
    }

    /// A value that is kept only to compute one other that is no larger gives way to that, as a product does to its sum
    /// with a bias.
    fn pass_on(&self, kept: &mut [bool], first: usize) {
        let (block, mut users) = (self.block, vec![0; kept.len()]);
        let needed = block.needed_but_for(&|id| kept[id.index()]);
        let computed: Vec<_> = block.iter().filter(|(id, _)| needed[id.index()] && !kept[id.index()]).collect();
        computed.iter().flat_map(|(_, node)| &node.inputs).chain(&block.outputs).for_each(|id| users[id.index()] += 1);
        for (id, node) in computed.into_iter().filter(|(id, _)| id.index() < first && self.can_stack[id.index()]) {
            let is_freed = |input: &NodeId| {
                kept[input.index()] && users[input.index()] == 1 && block[*input].ty.dtype == node.ty.dtype
            };
            let keeps_size = node.op.is_elementwise() || matches!(node.op, Op::Reshape(_));
            kept[id.index()] = keeps_size && node.inputs.iter().any(is_freed);
        }
    }

    /// The products that `next` adds to the `total` so far, if it adds nothing else.
    pub fn terms(&self, next: NodeId, total: NodeId) -> Option<Vec<Term>> {
        let (mut terms, mut totals) = (Vec::new(), 0);
        let mut pending = vec![(next, Vec::new(), Vec::new())];
        for _ in 0..DEEPEST {
            let Some((id, mut flags, mut views)) = pending.pop() else { break };
            let node = &self.block[id];
            match (&node.op, &node.inputs[..]) {
                _ if id == total && flags.is_empty() && views.is_empty() => totals += 1,
                _ if self.is_zero(id) => {}
                (Op::Binary(BinaryOp::Add), &[a, b]) => {
                    pending.extend([b, a].map(|own| (own, flags.clone(), views.clone())))
                }
                (Op::Select, &[flag, value, zero]) if self.is_zero(zero) => {
                    flags.push(self.repeated(flag)?);
                    pending.push((value, flags, views));
                }
                // The sum is rounded once, and not at each step.
                (Op::Cast(_), &[value]) => pending.push((value, flags, views)),
                (Op::Permute(_) | Op::Reshape(_), &[value]) if self.can_stack[id.index()] => {
                    views.insert(0, node.op.clone());
                    pending.push((value, flags, views));
                }
                _ => {
                    let [left, right] =
                        self.factors(id).filter(|both| both.iter().all(|own| self.can_stack[own.index()]))?;
                    terms.push(Term { left, right, flags, views });
                }
            }
        }
        (pending.is_empty() && totals == 1).then_some(terms)
    }

    /// The two matrices of a product, or the column and the row of an outer one.
    fn factors(&self, id: NodeId) -> Option<[NodeId; 2]> {
        let node = &self.block[id];
        let ([rows, columns], &[a, b]) = (&node.ty.shape[..], &node.inputs[..]) else { return None };
        let source = |id: NodeId| if let Op::Broadcast(_) = self.block[id].op { self.block[id].inputs[0] } else { id };
        // Sizes that a guard makes equal may still have different names here.
        let is_outer = |&[left, right]: &[NodeId; 2]| {
            let are_ones = |id: NodeId| [0, 1].map(|axis| self.block[id].ty.shape[axis] == Expr::ONE);
            are_ones(left) == [*rows == Expr::ONE, true] && are_ones(right) == [true, *columns == Expr::ONE]
        };
        match node.op {
            Op::Contract(_) => Some([a, b]),
            Op::Binary(BinaryOp::Mul) => [[a, b], [b, a]].map(|both| both.map(source)).into_iter().find(is_outer),
            _ => None,
        }
    }

    /// The number of which `id` has a copy in each element.
    fn repeated(&self, id: NodeId) -> Option<NodeId> {
        self.block.behind_views(id).last().filter(|&id| self.block[id].ty.rank() == 0)
    }

    fn is_zero(&self, id: NodeId) -> bool {
        self.repeated(id).is_some_and(|id| matches!(self.block[id].op, Op::Literal(_, number) if !number.to::<bool>()))
    }
}

impl Term {
    /// What it needs of each step.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        [self.left, self.right].into_iter().chain(self.flags.iter().copied())
    }

    /// One step's part of each factor, with the depth first, from the `values` of its nodes.
    pub fn factors(&self, values: &mut dyn Iterator<Item = Tensor>) -> (Tensor, Tensor) {
        let mut next = || values.next().expect("each node has a value");
        let both = (next().transpose(0, 1), next());
        // Both are masked, since 0 times NaN is NaN.
        self.flags.iter().map(|_| next()).fold(both, |(a, b), flag| (flag.where_cond(a, 0), flag.where_cond(b, 0)))
    }

    /// Its sum over all the steps, from their stacked factors.
    pub fn sum(&self, (left, right): &(Tensor, Tensor), dtype: DType) -> Result<Tensor> {
        let [left, right] = [left, right].map(|factor| factor.flatten(0, 1).cast(factor.dtype().widened()));
        let product = left.transpose(0, 1).matmul(&right).cast(dtype);
        self.views.iter().try_fold(product, |value, view| apply(view.clone(), &[&value]))
    }
}
