//! A sweep: one pass over a shape that computes a value at each index, and does one thing with it.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::index::{
    COLUMN, Index, ROW, along_axis, along_depth, flatten, maps_indices, through_reshape, through_view, unflatten,
};
use super::storage::{Storage, literal_behind_views};
use crate::base::{DType, Expr, PANEL, Symbol};
use crate::graph::{BinaryOp, Block, NodeId, Op, ReduceOp, Shape};

#[derive(Clone)]
pub(crate) struct Sweep {
    /// The node that this sweep stores, or whose operand it checks.
    pub node: NodeId,
    /// The node that is evaluated at each index.
    pub value: NodeId,
    pub shape: Shape,
    pub action: Action,
    /// If it goes through its source in that one's order: the reshapes and permutes that lead from `value` to what is
    /// stored.
    pub views: Vec<NodeId>,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Action {
    /// Stores it at the same index.
    Store,
    /// Stores it further on by `corner`: one part of a concatenation. Before `axis`, it has all of the whole's sizes.
    Place {
        axis: usize,
        corner: Index,
    },
    Fold {
        op: ReduceOp,
        axis: usize,
    },
    /// Stores it at the position along `axis` that the node `positions` holds.
    Scatter {
        axis: usize,
        positions: NodeId,
        combine: Option<BinaryOp>,
    },
    /// Stores `op` of it and of what was stored before it along `axis`.
    Scan {
        op: BinaryOp,
        axis: usize,
    },
    /// Fails unless it lies in `0..size`.
    CheckIndex {
        size: Expr,
    },
    /// Fails if it is zero.
    CheckDivisor,
}

impl Action {
    pub fn is_check(&self) -> bool {
        matches!(self, Action::CheckIndex { .. } | Action::CheckDivisor)
    }
}

/// An element of a stored value.
pub(crate) struct Read {
    pub value: NodeId,
    /// In terms of [`ROW`] and [`COLUMN`].
    pub offset: Expr,
}

/// What a sweep touches.
#[derive(Default)]
pub(crate) struct Footprint {
    pub reads: Vec<Read>,
    /// The nodes that it computes.
    pub computed: Vec<NodeId>,
}

impl Sweep {
    /// Over the shape of `value`.
    pub fn new(block: &Block, node: NodeId, value: NodeId, action: Action) -> Sweep {
        Sweep { node, value, shape: block[value].ty.shape.clone(), action, views: Vec::new() }
    }

    /// The same stores in the order of the value that it only rearranges, if rows then stay whole.
    #[cfg(feature = "cuda")]
    pub fn in_order_of_source(&self, block: &Block, storage: &Storage) -> Option<Sweep> {
        let (mut value, mut views) = (self.value, Vec::new());
        while matches!(block[value].op, Op::Reshape(_) | Op::Permute(_))
            && (value == self.node || !storage.is_stored(value))
        {
            views.insert(0, value);
            value = block[value].inputs[0];
        }
        let (shape, whole) = (&block[value].ty.shape, &block[self.node].ty.shape);
        let action = match &self.action {
            Action::Store if !views.is_empty() => Action::Store,
            Action::Place { corner, .. } => Action::Place { axis: shape.len(), corner: corner.clone() },
            _ => return None,
        };
        let sweep = Sweep { views, ..Sweep::new(block, self.node, value, action) };
        let offset = flatten(&sweep.target(block, super::index::counters(shape)), whole);
        let (_, step) = offset.affine_in(Symbol::Loop(shape.len().checked_sub(1)? as u32))?;
        (step == Expr::ONE && block[self.value].ty.shape == self.shape).then_some(sweep)
    }

    /// Whether what it computes at an index is its node's element at that index.
    #[cfg(feature = "cuda")]
    pub fn is_in_place(&self) -> bool {
        self.views.is_empty() && !matches!(self.action, Action::Place { .. })
    }

    /// Where it stores the element at its own `index`.
    pub fn target(&self, block: &Block, mut index: Index) -> Index {
        for view in self.views.iter().map(|&view| &block[view]) {
            index = match &view.op {
                Op::Permute(order) => order.iter().map(|&axis| index[axis].clone()).collect(),
                _ => through_reshape(&index, &block[view.inputs[0]].ty.shape, &view.ty.shape),
            };
        }
        match &self.action {
            Action::Place { corner, .. } => index.iter().zip(corner).map(|(at, start)| at + start).collect(),
            _ => index,
        }
    }

    /// The sweeps that fill a stored node. What comes from outside, or from a product, has none.
    pub fn filling(block: &Block, storage: &Storage, id: NodeId) -> Vec<Sweep> {
        let node = &block[id];
        let over = |value: NodeId, action| Sweep::new(block, id, value, action);
        match node.op {
            Op::Input(_) | Op::Constant(_) | Op::Result(_) => Vec::new(),
            Op::Contract(_) if !storage.is_unrolled(id) => Vec::new(),
            Op::Scatter { axis, combine } => {
                vec![over(node.inputs[2], Action::Scatter { axis, positions: node.inputs[1], combine })]
            }
            Op::Scan { op, axis } => vec![over(node.inputs[0], Action::Scan { op, axis })],
            Op::Reduce { op, axis } if !storage.is_unrolled(id) => {
                vec![over(node.inputs[0], Action::Fold { op, axis })]
            }
            Op::Concat { .. } => {
                let origin = node.ty.shape.iter().map(|_| Expr::ZERO).collect();
                let whole =
                    Sweep { action: Action::Place { axis: node.ty.rank(), corner: origin }, ..over(id, Action::Store) };
                let mut parts = whole.parts(block, storage);
                let outermost = parts.iter().map(Sweep::most_row_axes).min().unwrap_or(0);
                for part in &mut parts {
                    if let Action::Place { axis, .. } = &mut part.action {
                        *axis = outermost;
                    }
                }
                parts
            }
            _ => vec![over(id, Action::Store)],
        }
    }

    /// The sweeps that place each part of the concatenation which this one places. One within it that is not stored is
    /// taken apart too.
    fn parts(&self, block: &Block, storage: &Storage) -> Vec<Sweep> {
        let (&Op::Concat { axis }, Action::Place { axis: outer, corner }) = (&block[self.value].op, &self.action)
        else {
            return vec![self.clone()];
        };
        let (mut parts, mut corner) = (Vec::new(), corner.clone());
        for &value in &block[self.value].inputs {
            // The parts' other sizes may be equal only by a guard, and all must agree on the rows.
            let mut shape = self.shape.clone();
            shape[axis] = block[value].ty.shape[axis].clone();
            let action = Action::Place { axis: axis.min(*outer), corner: corner.clone() };
            corner[axis] = &corner[axis] + &shape[axis];
            let part = Sweep { shape, ..Sweep::new(block, self.node, value, action) };
            parts.extend(if storage.is_stored(value) { vec![part] } else { part.parts(block, storage) });
        }
        parts
    }

    /// The sweep that must pass before a node that can fail is computed. With the failure found beforehand,
    /// the node is pure, and fusing it under a slice cannot hide an error that eager mode reports.
    pub fn checking(block: &Block, id: NodeId) -> Option<Sweep> {
        let node = &block[id];
        let action = match node.op {
            Op::Gather { axis } | Op::Scatter { axis, .. } => {
                Action::CheckIndex { size: block[node.inputs[0]].ty.shape[axis].clone() }
            }
            Op::Binary(op) if op.divides_integers(node.ty.dtype) && !is_nonzero_literal(block, node.inputs[1]) => {
                Action::CheckDivisor
            }
            _ => return None,
        };
        Some(Sweep::new(block, id, node.inputs[1], action))
    }

    /// Whether it is a scan whose running value can stay in a register.
    pub fn carries(&self) -> bool {
        let Action::Scan { op, axis } = self.action else { return false };
        axis + 1 == self.shape.len() && op.left_identity(DType::F32).is_some()
    }

    /// The most leading axes that can count as rows.
    fn most_row_axes(&self) -> usize {
        match self.action {
            Action::Store => self.shape.len(),
            Action::Place { axis, .. }
            | Action::Fold { axis, .. }
            | Action::Scatter { axis, .. }
            | Action::Scan { axis, .. } => axis,
            Action::CheckIndex { .. } | Action::CheckDivisor => 0,
        }
    }

    /// The rows that it would choose alone: as many as leave it a whole axis to run along.
    pub fn natural_rows(&self) -> Expr {
        let last_long_axis = self.shape.iter().rposition(|size| *size != Expr::ONE).unwrap_or(0);
        let axes = if self.action == Action::Store { last_long_axis } else { self.most_row_axes() };
        Expr::product(&self.shape[..axes])
    }

    /// How many leading axes make `rows` rows, if any do.
    pub fn row_axes(&self, rows: &Expr) -> Option<usize> {
        (0..=self.most_row_axes()).rev().find(|&axes| Expr::product(&self.shape[..axes]) == *rows)
    }

    /// The length of a row. The sweep must have `rows` rows.
    pub fn columns(&self, rows: &Expr) -> Expr {
        Expr::product(&self.shape[self.row_axes(rows).expect("the sweep has these rows")..])
    }

    /// The index in the row that [`ROW`] counts, at `column`.
    pub fn index(&self, rows: &Expr, column: &Expr) -> Index {
        self.index_at(rows, &Expr::index(ROW, rows), column)
    }

    /// The index at this `row` and `column`.
    pub fn index_at(&self, rows: &Expr, row: &Expr, column: &Expr) -> Index {
        let (outer, inner) = self.shape.split_at(self.row_axes(rows).expect("the sweep has these rows"));
        unflatten(row, outer).into_iter().chain(unflatten(column, inner)).collect()
    }

    /// What it touches at `ROW` and `COLUMN`.
    pub fn footprint(&self, block: &Block, storage: &Storage, rows: &Expr) -> Footprint {
        let mut footprint = Footprint::default();
        let mut pending = vec![(self.value, self.index(rows, &Expr::index(COLUMN, &self.columns(rows))))];
        if let Action::Scatter { positions, .. } = self.action {
            pending.push((positions, pending[0].1.clone()));
        }
        let mut seen = FxHashSet::default();
        while let Some((id, index)) = pending.pop() {
            let node = &block[id];
            if !seen.insert((id, index.clone())) {
                continue;
            }
            if storage.is_stored(id) && id != self.node {
                footprint.reads.push(Read { value: id, offset: flatten(&index, &node.ty.shape) });
                continue;
            }
            footprint.computed.push(id);
            match node.op {
                Op::Gather { axis } => {
                    let mut found = index.clone();
                    found[axis] = Expr::index(Symbol::Loaded(id.0), &block[node.inputs[0]].ty.shape[axis]);
                    pending.extend([(node.inputs[0], found), (node.inputs[1], index)]);
                }
                // The element's numbers all lie in the panel that has its row.
                Op::Widen(_) => {
                    let panel = index[0].div_floor(&PANEL.into());
                    pending.push((node.inputs[0], [panel, Expr::ZERO, Expr::ZERO, Expr::ZERO].into()));
                }
                Op::Reduce { axis, .. } => {
                    pending.extend(along_axis(block, node, axis, &index).map(|index| (node.inputs[0], index)))
                }
                Op::Contract(_) => pending
                    .extend(along_depth(block, node, &index).flat_map(|pair| node.inputs.iter().copied().zip(pair))),
                _ if maps_indices(&node.op) => pending.push((node.inputs[0], through_view(block, node, &index))),
                _ => pending.extend(node.inputs.iter().map(|&input| (input, index.clone()))),
            }
        }
        footprint
    }
}

fn is_nonzero_literal(block: &Block, id: NodeId) -> bool {
    literal_behind_views(block, id).is_some_and(|number| number.to())
}

/// The ops among `nodes` that compute something, in the graph's order, for people to read.
pub(crate) fn label(block: &Block, nodes: impl Iterator<Item = NodeId>, is_check: bool) -> String {
    let ops = nodes.collect::<BTreeSet<NodeId>>().into_iter().map(|id| &block[id].op);
    let computing = ops.filter(|op| !op.is_view() && !matches!(op, Op::Literal(..) | Op::Size(_)));
    let names = computing.map(Op::name).collect::<Vec<_>>().join(" ");
    if is_check {
        format!("check for {names}")
    } else if names.is_empty() {
        "copy".into()
    } else {
        names
    }
}
