//! Writes a block in the terms that a GPU's kernels have.
//!
//! The result is for the scheduler alone, and bends three of the graph's rules. A product's operands may be halves. A
//! reduction may leave its axis with several parts, for a second one to fold. A sort may have a second operand, in
//! which it works.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::attention::is_head;
use crate::base::{DType, Expr, Sizes};
use crate::compiler::fuse::{Spelled, Weight, push_views, sum_of_products};
use crate::compiler::typical::typical;
use crate::graph::{Block, Graph, Node, NodeId, Op, Precision, Type, View};
use crate::program::cuda::SORTED_RUN;

/// For each constant, the views in which kernels read it. A weight has its depth contiguous, which suits both the
/// tensor cores and a product with a vector. That of a linear layer is so already.
pub(super) fn layouts(graph: &Graph) -> Vec<Vec<View>> {
    let mut layouts = vec![None; graph.constants.len()];
    graph.body.each_block(&mut |block| {
        for weight in block.nodes.iter().filter_map(|node| Weight::of(block, node)) {
            let number = weight.constant.index();
            layouts[number].get_or_insert_with(|| weight.views_to_transpose(graph.constants[number].shape()));
        }
    });
    layouts.into_iter().map(Option::unwrap_or_default).collect()
}

pub(super) struct Spelling {
    pub spelled: Spelled,
    /// Each `Op::Check`. Its users read its operand instead, so nothing else leads to it.
    pub refusals: Vec<NodeId>,
}

pub(super) fn spell_out(given: &Block, layouts: &[Vec<View>]) -> Spelling {
    // For each node that is a widened half, or a view of one, the same values as halves.
    let mut halves: FxHashMap<NodeId, NodeId> = FxHashMap::default();
    let (mut refusals, scores) = (Vec::new(), possible_scores(given));
    let spelled = Spelled::new(given, |block, id, mut node| match node.op {
        Op::Constant(constant) => push_laid_out(block, node, &layouts[constant.index()]),
        Op::Contract(_) if node.ty.dtype != DType::F32 => sum_of_products(block, node),
        Op::Contract(precision) => {
            for operand in &mut node.inputs {
                *operand = halves.get(operand).copied().unwrap_or(*operand);
                if precision == Precision::Bf16 && block[*operand].ty.dtype != DType::BF16 {
                    *operand = push_rounded(block, *operand);
                }
            }
            block.push(node)
        }
        // Attention is found by its folds, so those stay whole.
        Op::Reduce { axis, .. } if !(axis + 1 == node.ty.rank() && scores.contains(&given[id].inputs[0])) => {
            push_reduction(block, node, axis)
        }
        Op::Sort { .. } => push_sort(block, node),
        Op::Check(_) => {
            let values = node.inputs[0];
            refusals.push(block.push(node));
            values
        }
        _ => {
            let half = as_half(block, &node, &halves);
            let id = block.push(node);
            halves.extend(half.map(|half| (id, half)));
            id
        }
    });
    Spelling { spelled, refusals }
}

/// The nodes that come, element by element, from a product whose depth could be a head of attention.
fn possible_scores(block: &Block) -> FxHashSet<NodeId> {
    let mut scores = FxHashSet::default();
    for (id, node) in block.iter() {
        let is_score = match node.op {
            Op::Contract(_) => block[node.inputs[0]].ty.shape.last().is_some_and(is_head),
            Op::Reshape(_) => scores.contains(&node.inputs[0]),
            _ => node.op.is_elementwise() && node.inputs.iter().any(|input| scores.contains(input)),
        };
        scores.extend(is_score.then_some(id));
    }
    scores
}

/// A node with the values of `node` as halves, if it only widens and rearranges halves.
fn as_half(block: &mut Block, node: &Node, halves: &FxHashMap<NodeId, NodeId>) -> Option<NodeId> {
    let operand = *node.inputs.first()?;
    if node.op == Op::Cast(DType::F32) {
        return matches!(block[operand].ty.dtype, DType::F16 | DType::BF16).then_some(operand);
    }
    let half = *halves.get(&operand)?;
    let dtype = block[half].ty.dtype;
    let keeps_values = node.op.is_view() || matches!(node.op, Op::Pad { fill, .. } if fill.cast(dtype) == fill);
    keeps_values
        .then(|| block.push(Node { inputs: smallvec![half], ty: Type { dtype, ..node.ty.clone() }, ..node.clone() }))
}

/// Rounds to bf16 behind any views, so that each element is rounded and stored once.
fn push_rounded(block: &mut Block, id: NodeId) -> NodeId {
    let mut views = Vec::new();
    let mut source = id;
    while block[source].op.is_view() {
        views.push(source);
        source = block[source].inputs[0];
    }
    let on_halves = |block: &mut Block, op, input, like: NodeId| {
        let Node { ty, origin, .. } = block[like].clone();
        block.push(Node { op, inputs: smallvec![input], ty: Type { dtype: DType::BF16, ..ty }, origin })
    };
    let rounded = on_halves(block, Op::Cast(DType::BF16), source, source);
    views.into_iter().rev().fold(rounded, |input, view| on_halves(block, block[view].op.clone(), input, view))
}

/// Adds a constant as views of the array in which it is laid out.
fn push_laid_out(block: &mut Block, constant: Node, layout: &[View]) -> NodeId {
    let shape = constant.ty.sizes_at(&[]).expect("a constant's shape is static");
    let held: Sizes = layout.iter().fold(shape.clone(), |shape, view| view.shape_of(&shape));
    let ty = Type { dtype: constant.ty.dtype, shape: held.into_iter().map(Expr::from).collect() };
    let held = block.push(Node { ty, ..constant });
    push_views(block, held, &View::undoing(layout, &shape))
}

/// A long fold with few results would leave most of the chip idle, so blocks first fold parts of it.
fn push_reduction(block: &mut Block, mut node: Node, axis: usize) -> NodeId {
    /// The elements that a part has at least, and the results that fill the chip, along rows and across them.
    const ALONG: (i64, i64) = (16384, 512);
    const ACROSS: (i64, i64) = (256, 65536);
    let depth = &block[node.inputs[0]].ty.shape[axis];
    let is_along = Expr::product(&node.ty.shape[axis..]) == Expr::ONE;
    let (shortest, enough) = if is_along { ALONG } else { ACROSS };
    // Rows that may be many keep their one kernel, which is what softmax and the norms need.
    let results = if is_along { node.ty.count().range().1 } else { typical(&node.ty.count()) as i64 };
    let most_parts = (enough / results.max(1)).min(512);
    if most_parts < 8 || depth.range().1 < 4 * shortest {
        return block.push(node);
    }
    let mut partial = node.clone();
    partial.ty.shape[axis] =
        depth.div_floor(&Expr::Const(shortest)).lesser(&Expr::Const(most_parts)).greater(&Expr::ONE);
    node.inputs[0] = block.push(partial);
    block.push(node)
}

/// A row that is longer than one run is merged back and forth between two lists of positions.
fn push_sort(block: &mut Block, mut node: Node) -> NodeId {
    let keys = &block[node.inputs[0]].ty;
    if keys.shape.last().is_some_and(|len| len.range().1 > SORTED_RUN as i64) {
        let ty = Type { dtype: DType::I64, shape: smallvec![Expr::Const(2), keys.count()] };
        let lists = block.push(Node { ty, ..node.clone() });
        node.inputs.push(lists);
    }
    block.push(node)
}
