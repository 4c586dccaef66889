//! Writes a block in the terms that a GPU's kernels have.
//!
//! The result is for the scheduler alone, and bends three of the graph's rules. A product's operands may be halves. A
//! reduction may leave its axis with several parts, for a second one to fold. A sort may have a second operand, in
//! which it works.

mod products;
mod split;

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use self::products::Products;
use super::attention::is_head;
use super::gradient::{Gradient, keeps_places};
use crate::base::{DType, Expr, Origin, Scalar, Sizes};
use crate::compiler::fuse::{Spelled, Weight, literal_behind_views, push_views, sum_of_products};
use crate::compiler::typical::typical;
use crate::graph::{BinaryOp, Block, CompareOp, Graph, Node, NodeId, Op, Shape, Type, View};
use crate::program::cuda::{Gpu, SORTED_RUN};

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
    pub gradients: Vec<Gradient>,
}

pub(super) fn spell_out(given: &Block, layouts: &[Vec<View>], gpu: Gpu) -> Spelling {
    let (mut refusals, scores) = (Vec::new(), possible_scores(given));
    let mut products = Products::new(given, &scores, gpu);
    let spelled = Spelled::new(given, |block, id, node| match node.op {
        Op::Constant(constant) => push_laid_out(block, node, &layouts[constant.index()]),
        Op::Contract(_) if node.ty.dtype != DType::F32 => sum_of_products(block, node),
        Op::Contract(_) => products.push(block, id, node),
        // Attention is found by its folds, so those stay whole.
        Op::Reduce { axis, .. } if !(axis + 1 == node.ty.rank() && scores.contains_key(&given[id].inputs[0])) => {
            push_reduction(block, node, axis)
        }
        Op::Concat { axis } if is_small_pair(block, &node) => push_selection(block, node, axis),
        Op::Scatter { axis, combine } if is_one_hot(block, &node, axis) => push_one_hot(block, node, axis, combine),
        Op::Gather { axis } if takes_one_of_many(block, &node, axis) => push_lookup(block, &node, node.inputs[0], 0),
        Op::Sort { .. } => push_sort(block, node),
        Op::Check(_) => {
            let values = node.inputs[0];
            refusals.push(block.push(node));
            values
        }
        _ => products.push_other(block, node),
    });
    Spelling { spelled, refusals, gradients: products.gradients }
}

/// Whether a gather takes one element from each of some long lines, as a loss does.
fn takes_one_of_many(block: &Block, gather: &Node, axis: usize) -> bool {
    const LONG: f64 = 64.0;
    let source = &block[gather.inputs[0]].ty.shape;
    has_one_of_each_line(&gather.ty.shape, source, axis) && typical(&source[axis]) >= LONG
}

/// Whether a `shape` has one element for each line along an `axis` of the `whole`.
fn has_one_of_each_line(shape: &Shape, whole: &Shape, axis: usize) -> bool {
    let mut lines = whole.clone();
    lines[axis] = Expr::ONE;
    *shape == lines
}

/// What adds the nodes that stand for one of this `origin`.
fn pusher<'a>(block: &'a mut Block, origin: &'a Origin) -> impl FnMut(Op, &[NodeId], DType, &[Expr]) -> NodeId + 'a {
    |op, inputs, dtype, shape| {
        block.push(Node { op, inputs: inputs.into(), ty: Type { dtype, shape: shape.into() }, origin: origin.clone() })
    }
}

/// Adds such a `gather` from `source`. It goes before the last few elementwise ops, which then need not be stored whole.
fn push_lookup(block: &mut Block, gather: &Node, source: NodeId, depth: usize) -> NodeId {
    const DEEPEST: usize = 3;
    let node = block[source].clone();
    let ty = Type { dtype: node.ty.dtype, shape: gather.ty.shape.clone() };
    // An op on integers may have a check, which must see every element.
    if depth == DEEPEST || !node.op.is_elementwise() || !node.ty.dtype.is_float() {
        return block.push(Node { inputs: smallvec![source, gather.inputs[1]], ty, ..gather.clone() });
    }
    let inputs = node.inputs.iter().map(|&input| push_lookup(block, gather, input, depth + 1)).collect();
    block.push(Node { inputs, ty, ..node })
}

/// Whether a scatter changes one element in each line of a base that is one number, as the gradient of a loss does.
fn is_one_hot(block: &Block, scatter: &Node, axis: usize) -> bool {
    literal_behind_views(block, scatter.inputs[0]).is_some()
        && has_one_of_each_line(&block[scatter.inputs[1]].ty.shape, &scatter.ty.shape, axis)
        && scatter.ty.shape[axis].range().0 > 0
}

/// Adds such a scatter as a selection, which can be inlined.
fn push_one_hot(block: &mut Block, scatter: Node, axis: usize, combine: Option<BinaryOp>) -> NodeId {
    let Node { inputs, ty, origin, .. } = scatter;
    let (size, lines) = (&ty.shape[axis], block[inputs[1]].ty.shape.clone());
    let mut push = pusher(block, &origin);
    let mut along_axis: Shape = smallvec![Expr::ONE; ty.rank()];
    along_axis[axis] = size.clone();
    let counter = push(Op::Iota(size.clone()), &[], DType::I64, std::slice::from_ref(size));
    let counter = push(Op::Reshape(along_axis.clone()), &[counter], DType::I64, &along_axis);
    let counter = push(Op::Broadcast(ty.shape.clone()), &[counter], DType::I64, &ty.shape);
    // Looking each position up among all gives the same one, and keeps the scatter's check of it.
    let checked = push(Op::Gather { axis }, &[counter, inputs[1]], DType::I64, &lines);
    let positions = push(Op::Broadcast(ty.shape.clone()), &[checked], DType::I64, &ty.shape);
    let is_target = push(Op::Compare(CompareOp::Eq), &[counter, positions], DType::Bool, &ty.shape);
    let source = push(Op::Broadcast(ty.shape.clone()), &[inputs[2]], ty.dtype, &ty.shape);
    let changed = combine.map_or(source, |op| push(Op::Binary(op), &[inputs[0], source], ty.dtype, &ty.shape));
    push(Op::Select, &[is_target, changed, inputs[0]], ty.dtype, &ty.shape)
}

/// The nodes that come, element by element, from a product whose depth could be a head of attention. Each has that product.
fn possible_scores(block: &Block) -> FxHashMap<NodeId, NodeId> {
    let mut scores = FxHashMap::default();
    for (id, node) in block.iter() {
        let product = match node.op {
            Op::Contract(_) => block[node.inputs[0]].ty.shape.last().is_some_and(is_head).then_some(id),
            _ if keeps_places(block, id) => node.inputs.iter().filter_map(|input| scores.get(input).copied()).max(),
            _ => None,
        };
        scores.extend(product.map(|product| (id, product)));
    }
    scores
}

/// Adds a constant as views of the array in which it is laid out.
fn push_laid_out(block: &mut Block, constant: Node, layout: &[View]) -> NodeId {
    let shape = constant.ty.sizes_at(&[]).expect("a constant's shape is static");
    let held: Sizes = layout.iter().fold(shape.clone(), |shape, view| view.shape_of(&shape));
    let ty = Type { dtype: constant.ty.dtype, shape: held.into_iter().map(Expr::from).collect() };
    let held = block.push(Node { ty, ..constant });
    push_views(block, held, &View::undoing(layout, &shape))
}

/// Whether a concatenation has two parts, and so few elements that a launch of its own would take longer than computing
/// both parts for each of them. A rotary embedding of one token is such a pair.
fn is_small_pair(block: &Block, concat: &Node) -> bool {
    const MOST_ELEMENTS: i64 = 1 << 15;
    let is_small = |count: Expr| matches!(count, Expr::Const(1..=MOST_ELEMENTS));
    concat.inputs.len() == 2
        && is_small(concat.ty.count())
        && concat.inputs.iter().all(|&part| is_small(block[part].ty.count()))
}

/// Adds a concatenation of two parts as a selection between them, which can be inlined.
fn push_selection(block: &mut Block, concat: Node, axis: usize) -> NodeId {
    let Node { inputs, ty, origin, .. } = concat;
    let [first, second] = [0, 1].map(|part| block[inputs[part]].ty.shape[axis].clone());
    let mut push = pusher(block, &origin);
    let (ones, fill) = (vec![Expr::ONE; ty.rank()], Scalar::Int(0).cast(ty.dtype));
    let truth = push(Op::Literal(DType::Bool, Scalar::Bool(true)), &[], DType::Bool, &[]);
    let truth = push(Op::Reshape(ones[..].into()), &[truth], DType::Bool, &ones);
    let mut shape = ty.shape.clone();
    shape[axis] = first.clone();
    let truth = push(Op::Broadcast(shape.clone()), &[truth], DType::Bool, &shape);
    let after_first = |fill| Op::Pad { axis, before: Expr::ZERO, after: second.clone(), fill };
    let is_first = push(after_first(Scalar::Bool(false)), &[truth], DType::Bool, &ty.shape);
    let low = push(after_first(fill), &inputs[..1], ty.dtype, &ty.shape);
    let high = push(Op::Pad { axis, before: first, after: Expr::ZERO, fill }, &inputs[1..], ty.dtype, &ty.shape);
    push(Op::Select, &[is_first, low, high], ty.dtype, &ty.shape)
}

/// A long fold with few results would leave most of the chip idle, so blocks first fold parts of it.
fn push_reduction(block: &mut Block, mut node: Node, axis: usize) -> NodeId {
    /// The elements that a part has at least, and the results that fill the chip, along rows and across them.
    const ALONG: (i64, i64) = (16384, 512);
    const ACROSS: (i64, i64) = (64, 1 << 17);
    let depth = &block[node.inputs[0]].ty.shape[axis];
    let is_along = Expr::product(&node.ty.shape[axis..]) == Expr::ONE;
    let (shortest, enough) = if is_along { ALONG } else { ACROSS };
    // Rows that may be many keep their one kernel, which is what softmax and the norms need.
    let results = if is_along { node.ty.count().range().1 } else { typical(&node.ty.count()) as i64 };
    let most_parts = (enough / results.max(1)).min(512);
    if most_parts < 8 || depth.range().1 < if is_along { 4 } else { 16 } * shortest {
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
