//! From a graph to kernels: which values are stored, and which of them are computed together.

mod group;
pub(super) mod index;
mod matrix;
mod obstacle;
mod storage;
mod sweep;

pub(super) use matrix::Operands;
pub(crate) use obstacle::Separation;
use rustc_hash::FxHashMap;
use smallvec::smallvec;
pub(super) use storage::{Storage, behind_reshapes};
pub(super) use sweep::{Action, Sweep};

use crate::base::observe::stage;
use crate::base::{DType, Expr};
use crate::graph::{BinaryOp, Block, Node, NodeId, Op, ReduceOp, Shape, Type};

pub(super) struct Schedule {
    /// The block that the kernels speak of.
    pub block: Block,
    /// For each of its nodes, the one that it was made of in the block that was given.
    pub originals: Vec<NodeId>,
    pub storage: Storage,
    /// In the order in which they run.
    pub kernels: Vec<Kernel>,
    /// The elements that each value has in a row of the kernel that stores it.
    pub row_lengths: FxHashMap<NodeId, Expr>,
    pub separations: Vec<Separation<NodeId>>,
}

/// Stages over the same rows, each of which reads only its own row of the earlier ones.
pub(super) struct Kernel {
    pub rows: Expr,
    /// The rows of each left-hand matrix, if the kernel has products.
    pub period: Option<Expr>,
    pub stages: Vec<Stage>,
}

pub(super) enum Stage {
    Sweeps(Sweeps),
    Product(Product),
    /// A kernel's only stage, which is no code but a step of the plan.
    Control(Control),
}

/// An op that takes and gives whole tensors: one with several results, a sort, or a scatter taking over its base.
pub(super) struct Control {
    pub node: NodeId,
    pub operands: Vec<NodeId>,
    /// The stored value behind each operand.
    reads: Vec<NodeId>,
    /// Each result that is used, with its number.
    pub results: Vec<(usize, NodeId)>,
}

/// Sweeps that share one loop nest.
pub(super) struct Sweeps {
    pub sweeps: Vec<Sweep>,
    /// The stored values that they read, at offsets in terms of `ROW` and `COLUMN`.
    pub reads: Vec<(NodeId, Expr)>,
    pub computed: Vec<NodeId>,
    /// Whether it works on 64-bit lanes.
    scalar: bool,
}

pub(super) struct Product {
    pub node: NodeId,
    pub operands: Operands,
}

impl Schedule {
    /// Whether the node only helps to spell out a product, whose elements are those of the sum and the reshape after it.
    pub fn is_helper(&self, id: NodeId) -> bool {
        self.originals.get(id.index() + 2) == Some(&self.originals[id.index()])
    }
}

impl Sweeps {
    /// Whether they read `value`, which has these rows and columns, only at the element in hand.
    pub fn read_in_place(&self, value: NodeId, rows: &Expr, columns: &Expr) -> bool {
        let here = index::same_place(rows, columns);
        self.reads.iter().all(|(id, offset)| *id != value || *offset == here)
    }
}

impl Stage {
    pub fn reads(&self) -> Vec<NodeId> {
        match self {
            Stage::Sweeps(nest) => nest.reads.iter().map(|(id, _)| *id).collect(),
            Stage::Product(product) => product.operands.values().into(),
            Stage::Control(control) => control.reads.clone(),
        }
    }

    /// The nodes that it computes or checks.
    pub fn nodes(&self) -> Vec<NodeId> {
        match self {
            Stage::Sweeps(nest) => nest.computed.iter().copied().chain(nest.sweeps.iter().map(|s| s.node)).collect(),
            Stage::Product(Product { node, .. }) | Stage::Control(Control { node, .. }) => vec![*node],
        }
    }

    pub fn writes(&self) -> Vec<NodeId> {
        match self {
            Stage::Sweeps(nest) => {
                nest.sweeps.iter().filter(|sweep| !sweep.action.is_check()).map(|sweep| sweep.node).collect()
            }
            Stage::Product(product) => vec![product.node],
            Stage::Control(control) => control.results.iter().map(|(_, id)| *id).collect(),
        }
    }
}

pub(super) fn schedule(block: &Block) -> Schedule {
    let _stage = stage!("schedule");
    let mut originals = Vec::new();
    let block = block.rewrite(|block, original, node| {
        let is_reduction = matches!(node.op, Op::Contract(_)) && node.ty.dtype != DType::F32;
        let id = if is_reduction { sum_of_products(block, node) } else { block.push(node) };
        originals.resize(block.nodes.len(), original);
        Some(id)
    });
    let storage = Storage::decide(&block);
    let (kernels, row_lengths, separations) = group::group(&block, &storage);
    Schedule { block, originals, storage, kernels, row_lengths, separations }
}

/// The GEMM is for f32. Any other contraction is a reduction over `[.., m, k, n]`.
fn sum_of_products(block: &mut Block, node: Node) -> NodeId {
    let axis = node.ty.rank() - 1;
    let mut whole = block[node.inputs[0]].ty.shape.clone();
    whole.push(node.ty.shape[axis].clone());
    let with_one_at = |axis: usize| -> Shape {
        let mut shape = whole.clone();
        shape[axis] = Expr::ONE;
        shape
    };
    let inputs = [(node.inputs[0], axis + 1), (node.inputs[1], axis - 1)].map(|(operand, missing)| {
        let aligned = block.push_view(Op::Reshape(with_one_at(missing)), operand, with_one_at(missing));
        block.push_view(Op::Broadcast(whole.clone()), aligned, whole.clone())
    });
    let ty = Type { dtype: node.ty.dtype, shape: whole.clone() };
    let products = block.push(Node {
        op: Op::Binary(BinaryOp::Mul),
        inputs: smallvec![inputs[0], inputs[1]],
        ty,
        origin: node.origin,
    });
    let sums = block.push_view(Op::Reduce { op: ReduceOp::Sum, axis }, products, with_one_at(axis));
    block.push_view(Op::Reshape(node.ty.shape.clone()), sums, node.ty.shape)
}
