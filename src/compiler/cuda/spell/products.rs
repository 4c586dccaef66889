//! Gives each product the operands that its kernel reads best.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::split::push_product;
use crate::base::{DType, Expr, Scalar};
use crate::compiler::cuda::attention::{Users, is_literal};
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::gradient::{Gradient, Weights, turned};
use crate::compiler::cuda::matrix::{DEPTH, Matrix};
use crate::compiler::fuse::literal_behind_views;
use crate::compiler::typical::if_long;
use crate::graph::{BinaryOp, Block, Node, NodeId, Op, Precision, ReduceOp, Type};
use crate::program::cuda::{Gpu, MATRIX_ALIGNMENT};

pub(super) struct Products<'a> {
    given: &'a Block,
    users: Users,
    gpu: Gpu,
    /// The given products that may be attention's own, and so must stay as they are.
    of_attention: FxHashSet<NodeId>,
    /// For each node that is a widened half, or a view of one, the same values as halves.
    halves: FxHashMap<NodeId, NodeId>,
    rounded: FxHashMap<(NodeId, DType), NodeId>,
    /// For each transpose that stands for a product, the product that it is the transpose of.
    transposes: FxHashMap<NodeId, NodeId>,
    /// In the order of their products.
    pub gradients: Vec<Gradient>,
}

impl<'a> Products<'a> {
    pub fn new(given: &'a Block, scores: &FxHashMap<NodeId, NodeId>, gpu: Gpu) -> Products<'a> {
        Products {
            given,
            users: Users::of(given, &given.needed()),
            gpu,
            of_attention: products_of_attention(given, scores),
            halves: FxHashMap::default(),
            rounded: FxHashMap::default(),
            transposes: FxHashMap::default(),
            gradients: Vec::new(),
        }
    }

    /// Adds a `product` of `f32`, which was the given block's `original`.
    pub fn push(&mut self, block: &mut Block, original: NodeId, mut product: Node) -> NodeId {
        let rounding = (product.op == Op::Contract(Precision::Bf16)).then_some(DType::BF16);
        // The left operand of an earlier gradient is never stored, so that product cannot be computed again.
        let is_gradient = |id: NodeId| self.gradients.binary_search_by_key(&id, |own| own.mixing).is_ok();
        if let Some(weights) = Weights::of(block, &product).filter(|own| !own.sources(block).any(is_gradient)) {
            let dtype = block[block[weights.scoring(block)].inputs[0]].ty.dtype;
            let is_on_halves = dtype != DType::F32
                && self.users.round(self.given, original, dtype)
                && weights.operands(block, &product).all(|id| self.may_round(block, id, dtype));
            let halves = rounding.or(is_on_halves.then_some(dtype));
            let (gradient, is_turned) =
                weights.push(block, product, halves, |block, id| self.operand(block, id, halves));
            let mixing = gradient.mixing;
            self.gradients.push(gradient);
            return if is_turned { self.push_transpose(block, mixing) } else { mixing };
        }

        product.inputs = product.inputs.iter().map(|&id| self.operand(block, id, rounding)).collect();
        if self.of_attention.contains(&original) {
            return block.push(product);
        }
        // The gradient of a weight is read transposed. As the product of the transposes, it is written in order.
        let is_turned = product.origin.is_backward() && self.is_only_transposed(original);
        if is_turned {
            product.inputs = product.inputs.iter().rev().map(|&id| block.push_transposed(id)).collect();
            product.ty.shape = turned(product.ty.shape);
        }
        let id = push_product(block, product, |block, mut product| {
            if self.gpu == Gpu::Sm90a {
                align_operands(block, &mut product);
            }
            block.push(product)
        });
        if is_turned { self.push_transpose(block, id) } else { id }
    }

    /// Adds a node that needs no spelling, and notes what products need to know of it.
    pub fn push_other(&mut self, block: &mut Block, node: Node) -> NodeId {
        // `scaled_dot_product_attention` multiplies a result of `f16` by 1, and so its gradient too. That must not hide
        // that the gradient is of halves.
        if node.op == Op::Binary(BinaryOp::Mul) && node.origin.is_backward() && is_literal(block, node.inputs[1], 1.0) {
            return node.inputs[0];
        }
        // A cast goes before such a transpose, where it is the product's epilogue.
        if let (Op::Cast(DType::F16 | DType::BF16), Some(&source)) =
            (&node.op, node.inputs.first().and_then(|own| self.transposes.get(own)))
        {
            let ty = Type { shape: block[source].ty.shape.clone(), ..node.ty };
            let cast = block.push(Node { inputs: smallvec![source], ty, ..node });
            return block.push_transposed(cast);
        }
        let half = as_half(block, &node, &self.halves);
        let id = block.push(node);
        self.halves.extend(half.map(|half| (id, half)));
        id
    }

    fn push_transpose(&mut self, block: &mut Block, product: NodeId) -> NodeId {
        let transpose = block.push_transposed(product);
        self.transposes.insert(transpose, product);
        transpose
    }

    /// An operand as halves if it only widens them, or if it is to be rounded to a type.
    fn operand(&mut self, block: &mut Block, id: NodeId, rounding: Option<DType>) -> NodeId {
        let id = self.halves.get(&id).copied().unwrap_or(id);
        match rounding {
            Some(dtype) if block[id].ty.dtype != dtype => push_rounded(block, id, dtype, &mut self.rounded),
            _ => id,
        }
    }

    /// Whether an operand of attention's gradient may be taken as halves of this type. It may if that changes nothing. A
    /// gradient may also be rounded to `bf16`, as the result will be, but not to `f16`, whose range it may be outside of.
    fn may_round(&self, block: &Block, id: NodeId, dtype: DType) -> bool {
        block[self.halves.get(&id).copied().unwrap_or(id)].ty.dtype == dtype
            || literal_behind_views(block, id).is_some_and(|number| number.cast(dtype) == number)
            || dtype == DType::BF16 && block.behind_views(id).all(|id| block[id].origin.is_backward())
    }

    /// Whether nothing but a transpose uses a node of the given block, perhaps after a cast.
    fn is_only_transposed(&self, id: NodeId) -> bool {
        let Some(&[user]) = self.users.all(id) else { return false };
        match &self.given[user].op {
            Op::Cast(_) => matches!(self.given[id].op, Op::Contract(_)) && self.is_only_transposed(user),
            op => *op == Op::Permute(turned((0..self.given[id].ty.rank()).collect())),
        }
    }
}

/// The products of which `scores` have a peak taken, and those that multiply such scores.
fn products_of_attention(block: &Block, scores: &FxHashMap<NodeId, NodeId>) -> FxHashSet<NodeId> {
    let mut products = FxHashSet::default();
    for (id, node) in block.iter() {
        let source = node.inputs.first().and_then(|operand| scores.get(operand).copied());
        match node.op {
            Op::Reduce { op: ReduceOp::Max, axis } if axis + 1 == node.ty.rank() => products.extend(source),
            Op::Contract(_) if source.is_some_and(|source| products.contains(&source)) => products.extend([id]),
            _ => {}
        }
    }
    products
}

/// Has a large product of halves read a padded copy of each operand whose lines are not aligned, such as the windows of an
/// image of three channels. Read where they are, an element at a time, they would take many times as long.
fn align_operands(block: &mut Block, product: &mut Node) {
    const FEWEST_READERS: f64 = 32.0;
    const FEWEST_MULTIPLICATIONS: f64 = (1 << 26) as f64;
    let matrices = [0, 1].map(|side| Matrix::of(block, product.inputs[side], side == 1));
    let are_halves = matrices.iter().all(|own| own.dtype.size_in_bytes() == 2 && own.quantized.is_none());
    let (depth, is_never_empty) =
        (&matrices[0].depth, matrices[0].depth.range().0 > 0 && product.ty.count().range().0 > 0);
    let is_large = if_long(&product.ty.count()) * if_long(depth) >= FEWEST_MULTIPLICATIONS
        && matrices.iter().all(|own| if_long(&own.outer) >= FEWEST_READERS);
    if !(are_halves && is_large && is_never_empty) {
        return;
    }
    for (side, matrix) in matrices.iter().enumerate().filter(|(_, own)| !own.is_strided() && !own.has_full_chunks()) {
        let (operand, rank) = (&mut product.inputs[side], product.ty.rank());
        // The copy's lines run the way that the operand's own do.
        let is_turned = (matrix.best_chunks(MATRIX_ALIGNMENT).0 == DEPTH) == (side == 1);
        let turn = |block: &mut Block, id: NodeId| if is_turned { block.push_transposed(id) } else { id };
        let lines = turn(block, *operand);
        let (axis, shape) = (rank - 1, block[lines].ty.shape.clone());
        let mut padded_shape = shape.clone();
        padded_shape[axis] = covering(&shape[axis], MATRIX_ALIGNMENT) * MATRIX_ALIGNMENT;
        let pad =
            Op::Pad { axis, before: Expr::ZERO, after: &padded_shape[axis] - &shape[axis], fill: Scalar::float(0.0) };
        let padded = block.push_view(pad, lines, padded_shape);
        let cut =
            block.push_view(Op::Slice { axis, start: Expr::ZERO, len: shape[axis].clone(), step: 1 }, padded, shape);
        *operand = turn(block, cut);
    }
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

/// Rounds to `dtype` behind any views, so that each element is rounded and stored once. `rounded` has what has been.
fn push_rounded(
    block: &mut Block,
    id: NodeId,
    dtype: DType,
    rounded: &mut FxHashMap<(NodeId, DType), NodeId>,
) -> NodeId {
    let mut views = Vec::new();
    let mut source = id;
    while block[source].op.is_view() {
        views.push(source);
        source = block[source].inputs[0];
    }
    let on_halves = |block: &mut Block, op, input, like: NodeId| {
        let Node { ty, origin, .. } = block[like].clone();
        block.push(Node { op, inputs: smallvec![input], ty: Type { dtype, ..ty }, origin })
    };
    let rounded = *rounded.entry((source, dtype)).or_insert_with(|| on_halves(block, Op::Cast(dtype), source, source));
    views.into_iter().rev().fold(rounded, |input, view| on_halves(block, block[view].op.clone(), input, view))
}
