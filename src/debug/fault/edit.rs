//! Ways to make a case smaller. Each gives candidates, which may or may not keep its fault.

use std::collections::BTreeSet;
use std::ops::Range;

use super::case::Case;
use crate::base::{Array, Condition, Expr, Result};
use crate::graph::{Block, Constant, ConstantId, Facts, Fate, Graph, Node, NodeId, Op, Type, infer};

/// What each node gives in eager mode. An op with several results has none of its own.
pub(super) struct Values(Vec<Option<Array>>);

impl Values {
    pub fn of(case: &Case) -> Result<Values> {
        let body = case.body();
        let single: Vec<NodeId> = body.iter().filter(|(_, n)| !n.op.has_several_results()).map(|(id, _)| id).collect();
        let mut values = vec![None; body.nodes.len()];
        for (id, value) in single.iter().zip(case.interpreter().run(body, &case.inputs, &single)?) {
            values[id.index()] = Some(value);
        }
        Ok(Values(values))
    }

    fn dense(&self, id: NodeId) -> Option<Array> {
        self.0[id.index()].as_ref()?.to_dense().ok()
    }
}

impl Case {
    /// Whether the graph is well formed, and its guards hold.
    pub(super) fn is_valid(&self) -> bool {
        let signature = &self.graph.signature;
        let sizes = signature.values_for(&self.sizes);
        !self.body().outputs.is_empty()
            && self.graph.verify().is_ok()
            && signature.guards.iter().all(|guard| guard.condition.holds_at(&sizes))
    }

    pub(super) fn without_outputs(&self, dropped: Range<usize>) -> Case {
        let mut outputs = self.body().outputs.clone();
        outputs.drain(dropped);
        self.with_outputs(outputs)
    }

    /// Every node but the inputs.
    pub(super) fn removable(&self) -> Vec<NodeId> {
        self.body().iter().filter(|(_, node)| !matches!(node.op, Op::Input(_))).map(|(id, _)| id).collect()
    }

    /// The nodes become inputs. What only they used is dropped in the first candidate, and an output in the second.
    pub(super) fn without_nodes(&self, values: &Values, removed: &[NodeId]) -> Vec<Case> {
        let (mut body, mut inputs) = (self.body().clone(), self.inputs.clone());
        let is_removed = |id: NodeId| {
            let node = &self.body()[id];
            removed.contains(&id) || matches!(node.op, Op::Result(_)) && removed.contains(&node.inputs[0])
        };
        body.outputs.retain(|&id| !is_removed(id));
        let mut orphans = BTreeSet::new();
        for (id, node) in self.body().iter().filter(|(id, _)| is_removed(*id)) {
            orphans.extend(node.inputs.iter().copied().filter(|&input| !is_removed(input)));
            if let Some(value) = values.dense(id) {
                body.nodes[id.index()] =
                    Node { op: Op::Input(inputs.len() as u32), inputs: Default::default(), ..node.clone() };
                inputs.push(value);
            }
        }
        let mut candidates = vec![Case::new(&self.graph, &body, &inputs, &self.sizes)];
        let needed = body.needed();
        orphans.retain(|&id| !needed[id.index()] && !body[id].op.is_source() && !body[id].op.has_several_results());
        if !orphans.is_empty() {
            body.outputs.extend(orphans);
            candidates.push(Case::new(&self.graph, &body, &inputs, &self.sizes));
        }
        // One that could not be copied is still there.
        candidates.retain(|candidate| candidate.removable().len() < self.removable().len());
        candidates
    }

    /// Each branch, and each loop's first step, alone.
    pub(super) fn inner_blocks(&self, values: &Values) -> Vec<Case> {
        let blocks = self.body().nodes.iter().flat_map(|node| node.op.blocks().iter().map(move |block| (node, block)));
        let alone = |(node, block): (&Node, &std::sync::Arc<Block>)| {
            let inputs = node.inputs[1..].iter().map(|&id| values.dense(id)).collect::<Option<Vec<_>>>()?;
            Some(Case::new(&self.graph, block, &inputs, &self.sizes))
        };
        blocks.filter_map(alone).collect()
    }

    /// With each dynamic size fixed at its value.
    pub(super) fn with_static_sizes(&self) -> Case {
        let (mut graph, values) = (self.graph.clone(), self.every_size());
        let mut fates = graph.fates();
        for id in self.graph.sizes_given_and_read() {
            fates[id] = Fate::Fixed(values[id]);
        }
        graph.rearrange_sizes(fates);
        graph.signature.guards.clear();
        graph.body = graph.body.rewrite(|block, _, node| (!node.op.is_effect()).then(|| block.push(node)));
        Case::new(&graph, &graph.body, &self.inputs, &[])
    }

    /// With a lesser value for a dynamic size.
    pub(super) fn with_symbol(&self, symbol: usize, value: i64, end: End) -> Option<Case> {
        let mut sizes = self.sizes.clone();
        sizes[symbol] = Some(value).filter(|&value| value >= self.graph.signature.symbols[symbol].min)?;
        let values = self.graph.signature.values_for(&sizes);
        let specs = self.graph.signature.arguments.tensors.iter().zip(&self.inputs);
        let inputs =
            specs.map(|(spec, input)| cropped(input, &spec.ty.sizes_at(&values)?, end)).collect::<Option<_>>()?;
        Some(Case { graph: self.graph.clone(), inputs, sizes })
    }

    /// The static sizes of its inputs and constants, and of what it broadcasts or counts to.
    pub(super) fn static_sizes(&self) -> BTreeSet<i64> {
        let free = self.body().nodes.iter().filter(|node| node.op.is_source() || matches!(node.op, Op::Broadcast(_)));
        free.flat_map(|node| &node.ty.shape).filter_map(Expr::as_const).collect()
    }

    /// With `to` for each size that is `from`, and the rest made to fit.
    pub(super) fn resized(&self, from: i64, to: i64, end: End) -> Option<Case> {
        let new = |size: &Expr| if *size == Expr::Const(from) { Expr::Const(to) } else { size.clone() };
        let (mut body, mut inputs, mut constants) = (Block::default(), self.inputs.clone(), Vec::new());
        for original in &self.body().nodes {
            let (mut node, operands) = (original.clone(), original.inputs.iter().map(|&id| &body[id].ty));
            let operands: Vec<&Type> = operands.collect();
            node.ty.shape = node.ty.shape.iter().map(new).collect();
            match &mut node.op {
                Op::Input(number) => {
                    inputs[*number as usize] = cropped(
                        &inputs[*number as usize],
                        &node.ty.sizes_at(&self.graph.signature.values_for(&self.sizes))?,
                        end,
                    )?;
                }
                Op::Constant(id) => {
                    let value = self.graph.constants[id.index()].value().ok()?;
                    constants.push(Constant::Dense(cropped(&value, &node.ty.sizes_at(&[])?, end)?));
                    *id = ConstantId::new(constants.len() - 1);
                }
                op if op.has_several_results() => return None,
                op => {
                    refit(op, &operands, &new);
                    node.ty = infer(op, &operands, &mut Proved).ok()?;
                }
            }
            body.push(node);
        }
        body.outputs.clone_from(&self.body().outputs);
        Some(Case::new(&Graph { constants, ..self.graph.clone() }, &body, &inputs, &self.sizes))
    }
}

/// The end of each axis that is kept.
#[derive(Clone, Copy)]
pub(super) enum End {
    First,
    Last,
}

fn cropped(array: &Array, shape: &[usize], end: End) -> Option<Array> {
    let crop = |array: Array, (axis, &size): (usize, &usize)| {
        let spare = array.shape()[axis].checked_sub(size)?;
        Some(array.slice(axis, if let End::Last = end { spare as isize } else { 0 }, size, 1))
    };
    shape.iter().enumerate().try_fold(array.clone(), crop)?.to_dense().ok()
}

/// Changes the sizes that `op` holds, towards what its operands now allow.
fn refit(op: &mut Op, operands: &[&Type], new: &dyn Fn(&Expr) -> Expr) {
    match op {
        Op::Iota(size) | Op::Sort { count: size, .. } => *size = new(size),
        Op::Broadcast(shape) => {
            let fitted = |(size, own): (&Expr, &Expr)| if *own == Expr::ONE { new(size) } else { own.clone() };
            *shape = shape.iter().zip(&operands[0].shape).map(fitted).collect();
        }
        Op::Reshape(shape) => {
            *shape = shape.iter().map(new).collect();
            // The longest axis takes up the difference.
            if let Some(axis) = (0..shape.len()).max_by_key(|&axis| shape[axis].as_const())
                && Expr::product(&*shape) != operands[0].count()
            {
                shape[axis] = Expr::ONE;
                shape[axis] = operands[0].count().div_floor(&Expr::product(&*shape).greater(&Expr::ONE));
            }
        }
        Op::Slice { axis, start, len, step } => {
            let last = &operands[0].shape[*axis] - 1;
            *start = start.lesser(&last).greater(&Expr::ZERO);
            let room = if *step > 0 { &last - &*start } else { start.clone() };
            *len = new(len).lesser(&(room.div_floor(&Expr::Const(step.abs())) + 1));
        }
        Op::Window { axis, count, size, step, dilation } => {
            let room = &operands[0].shape[*axis] - (&*size - 1) * *dilation - 1;
            *count = count.lesser(&(room.div_floor(&Expr::Const(*step)) + 1));
        }
        _ => {}
    }
}

/// Knows only what the bounds of sizes prove.
struct Proved;

impl Facts for Proved {
    fn require(&mut self, condition: Condition) -> bool {
        condition.settled() == Some(true)
    }

    fn show(&self, size: &Expr) -> String {
        size.to_string()
    }
}
