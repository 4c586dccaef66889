//! Finds attention: two products with a softmax between them, which one kernel can take a block of keys at a time.
//! The products of its [gradient](super::gradient) are taken in the same way.

use rustc_hash::FxHashSet;

use super::gradient::{Gradient, reached_from, upstream};
use super::key_parts::KeyParts;
use super::matrix::Product;
use crate::base::{DType, Expr, Scalar};
use crate::compiler::fuse::{Masking, behind_reshapes, is_control, literal_behind_views};
use crate::graph::{BinaryOp, Block, CompareOp, NodeId, Op, ReduceOp, UnaryOp};

pub(super) const QUERIES_OF_WARP: i64 = 16;
/// A warp keeps its rows of the result in registers, and shared memory has a block of keys and values.
const WIDEST_HEAD: i64 = 256;
const WIDEST_HEAD_OF_F32: i64 = 240;
/// How far a product is followed. Scores that take more nodes than this from theirs are stored.
const MOST_STEPS: usize = 32;

/// `mixing` multiplies weights that come, element by element, from products of the same shape, and never exist whole.
#[derive(Clone)]
pub(super) struct Attention {
    /// One product, or for a gradient perhaps two.
    pub sources: Vec<Product>,
    pub scores: NodeId,
    /// The queries of one head. With shared keys, the rows of a product are those of several heads.
    pub period: Expr,
    /// The selections by which `scores` hides some.
    pub masking: Masking,
    /// With none, the scores are the weights.
    pub softmax: Option<Softmax>,
    pub mixing: Product,
    /// The type to which the weights may be rounded, so that the tensor cores take all the products.
    pub halves: Option<DType>,
    /// The nodes from the sources to the weights. Nothing else uses them.
    pub inner: FxHashSet<NodeId>,
    /// Set if some calls share its keys among blocks.
    pub parts: Option<KeyParts>,
}

/// The weights are `exp(scores - peak)`.
#[derive(Clone)]
pub(super) struct Softmax {
    /// The greatest score of each row. Where it is minus infinity, 0 is subtracted instead.
    pub peak: NodeId,
    /// The sum of each row's weights.
    pub total: Option<NodeId>,
    /// Set if the scores are, before any is hidden, only their source times this factor.
    pub scale: Option<f64>,
}

/// For each node, those that use it and are needed.
pub(super) struct Users {
    users: Vec<Vec<NodeId>>,
    is_output: Vec<bool>,
}

impl Users {
    pub fn of(block: &Block, needed: &[bool]) -> Users {
        let mut users = vec![Vec::new(); block.nodes.len()];
        for (id, node) in block.iter().filter(|(id, _)| needed[id.index()]) {
            node.inputs.iter().for_each(|input| users[input.index()].push(id));
        }
        let mut is_output = vec![false; users.len()];
        block.outputs.iter().for_each(|output| is_output[output.index()] = true);
        Users { users, is_output }
    }

    /// All that use `id`, unless it is an output.
    pub fn all(&self, id: NodeId) -> Option<&[NodeId]> {
        (!self.is_output[id.index()]).then_some(&self.users[id.index()])
    }

    /// Whether elementwise ops and views lead from `id` to a cast to `dtype`, or from a forward pass to nothing but the
    /// backward one.
    pub fn round(&self, block: &Block, id: NodeId, dtype: DType) -> bool {
        let (mut seen, mut pending, mut is_only_for_gradients) = (FxHashSet::default(), vec![id], true);
        while let Some(id) = pending.pop() {
            if seen.len() >= MOST_STEPS {
                return false;
            }
            is_only_for_gradients &= !self.is_output[id.index()];
            for &user in &self.users[id.index()] {
                match &block[user].op {
                    op if *op == Op::Cast(dtype) => return true,
                    _ if block[user].origin.is_backward() && !block[id].origin.is_backward() => {}
                    op if op.is_elementwise() || op.is_view() => pending.extend(seen.insert(user).then_some(user)),
                    _ => is_only_for_gradients = false,
                }
            }
        }
        is_only_for_gradients
    }
}

impl Attention {
    /// The attention that ends in `mixing`.
    pub fn ending_in(block: &Block, users: &Users, mixing: NodeId) -> Option<Attention> {
        let mut inner = FxHashSet::default();
        let mut operand_of = |mut id: NodeId, wanted: Op| loop {
            inner.insert(id);
            match &block[id].op {
                op if *op == wanted => break Some(id),
                Op::Reshape(_) | Op::Cast(DType::BF16) if wanted == Op::Unary(UnaryOp::Exp) => id = block[id].inputs[0],
                _ => break None,
            }
        };
        let weights = operand_of(block[mixing].inputs[0], Op::Unary(UnaryOp::Exp))?;
        let shifted = operand_of(block[weights].inputs[0], Op::Binary(BinaryOp::Sub))?;
        let (scores, shift) = (block[shifted].inputs[0], block[shifted].inputs[1]);
        let peak = guarded_peak(block, shift).filter(|&peak| folds_rows(block, peak, ReduceOp::Max, scores))?;
        let scoring = lead_from_product(block, scores, &mut inner)?;

        // Reshapes that a fold puts around its operand are passed through with it.
        let mut total = None;
        let mut pending: Vec<NodeId> = inner.iter().copied().collect();
        while let Some(id) = pending.pop() {
            for &user in users.all(id)? {
                if folds_rows(block, user, ReduceOp::Sum, weights) && total.is_none_or(|known| known == user) {
                    total = Some(user);
                } else if matches!(block[user].op, Op::Reshape(_)) && inner.insert(user) {
                    pending.push(user);
                } else if !inner.contains(&user) && user != peak && (user != mixing || block[user].inputs[1] == id) {
                    return None;
                }
            }
        }

        // What uses the folds before the second product waits for the kernel, and must be plain loops to do so.
        let mut between = block.nodes[scoring.index() + 1..mixing.index()].iter();
        let is_plain =
            !between.any(|node| is_control(&node.op) || matches!(node.op, Op::Contract(_) | Op::Scatter { .. }));
        let (scoring, mixing) = (Product::of(block, scoring), Product::of(block, mixing));
        let dtype = scoring.left.dtype;
        let are_halves = dtype != DType::F32
            && [&scoring.right, &mixing.right].iter().all(|other| other.dtype == dtype)
            && (mixing.left.dtype == dtype || users.round(block, mixing.node, dtype));
        let is_head = |size: &Expr| is_head(size) && (are_halves || size.range().1 <= WIDEST_HEAD_OF_F32);
        let fits = (&scoring.batch, &scoring.left.outer) == (&mixing.batch, &mixing.left.outer)
            && scoring.right.outer == mixing.left.depth
            && block[scores].ty.shape.last() == Some(&mixing.left.depth)
            && block[scores].ty.count() != Expr::ZERO
            && total.is_none_or(|total| total < mixing.node)
            && !depends_on(block, block[mixing.node].inputs[1], peak)
            && [&scoring, &mixing].iter().all(|product| product.right.quantized.is_none())
            && is_head(&scoring.left.depth)
            && is_head(&mixing.right.outer);
        let halves = are_halves.then_some(dtype);
        let masking = masking(block, scores, &inner);
        let softmax = Some(Softmax { peak, total, scale: scale(block, masking.unmasked, scoring.node) });
        let (sources, period) =
            (vec![scoring], block[scores].ty.shape.iter().rev().nth(1).cloned().unwrap_or(Expr::ONE));
        (is_plain && fits).then_some(Attention {
            sources,
            scores,
            period,
            masking,
            softmax,
            mixing,
            halves,
            inner,
            parts: None,
        })
    }

    pub fn of_gradient(block: &Block, Gradient { mixing, sources, inner, halves }: Gradient) -> Attention {
        let (scores, mixing) = (block[mixing].inputs[0], Product::of(block, mixing));
        // A finite factor leaves a zero as it is, but for its sign.
        let is_finite = |id: NodeId| literal_behind_views(block, id).is_some_and(|own| own.to::<f64>().is_finite());
        let selected = match (&block[scores].op, &block[scores].inputs[..]) {
            (Op::Binary(BinaryOp::Mul), &[scaled, scale]) if is_finite(scale) => scaled,
            _ => scores,
        };
        let mut masking = Masking::of(block, selected, 0.0, &|_| false);
        // The softmax has hidden the same scores on the way.
        for earlier in inner.iter().map(|&id| Masking::of(block, id, f64::NEG_INFINITY, &|_| false)) {
            if earlier.is_exact && earlier.limits.iter().all(|limit| masking.limits.contains(limit)) {
                masking.masks.extend(earlier.masks);
            }
        }
        let (sources, period) =
            (sources.into_iter().map(|id| Product::of(block, id)).collect(), mixing.left.outer.clone());
        Attention {
            sources,
            scores,
            period,
            masking,
            softmax: None,
            mixing,
            halves,
            inner: inner.into_iter().collect(),
            parts: None,
        }
    }

    /// The first source. Any other has the same batch, rows and columns.
    pub fn scoring(&self) -> &Product {
        &self.sources[0]
    }

    /// The peak and then the total, as far as it has them.
    pub fn folds(&self) -> Vec<NodeId> {
        self.softmax.iter().flat_map(|own| [own.peak].into_iter().chain(own.total)).collect()
    }

    pub fn flops(&self) -> Expr {
        self.sources.iter().fold(self.mixing.flops(), |sum, source| sum + source.flops())
    }
}

/// The selections at the end of `scores`, unless any of them looks at a value that is `inner`.
fn masking(block: &Block, scores: NodeId, inner: &FxHashSet<NodeId>) -> Masking {
    let masking = Masking::of(block, scores, f64::NEG_INFINITY, &|_| false);
    let is_blind = |id: NodeId| block[id].op != Op::Select || !inner.contains(&block[id].inputs[0]);
    if inner.contains(&masking.unmasked) && inner.iter().all(|&id| id <= masking.unmasked || is_blind(id)) {
        masking
    } else {
        Masking::none(scores)
    }
}

/// The number by which `scaled` multiplies `product`, if that keeps the order of scores and makes none overflow.
fn scale(block: &Block, scaled: NodeId, product: NodeId) -> Option<f64> {
    let (Op::Binary(BinaryOp::Mul), &[operand, factor]) = (&block[scaled].op, &block[scaled].inputs[..]) else {
        return None;
    };
    let factor = literal_behind_views(block, factor)?.to::<f64>();
    (behind_reshapes(block, operand) == product && (f64::from(f32::EPSILON)..=1.0).contains(&factor)).then_some(factor)
}

/// Whether the kernel can take heads of this width.
pub(super) fn is_head(size: &Expr) -> bool {
    matches!(size, Expr::Const(1..=WIDEST_HEAD))
}

/// Whether the node `id` is computed from `source`.
fn depends_on(block: &Block, id: NodeId, source: NodeId) -> bool {
    let mut reached = FxHashSet::from_iter([source]);
    for (later, node) in block.iter().take(id.index() + 1).skip(source.index() + 1) {
        if node.inputs.iter().any(|input| reached.contains(input)) {
            reached.insert(later);
        }
    }
    reached.contains(&id)
}

/// The `peak` of which `shift` is `where(peak == -inf, 0, peak)`, repeated along each row.
fn guarded_peak(block: &Block, shift: NodeId) -> Option<NodeId> {
    let (Op::Broadcast(_), &[guarded]) = (&block[shift].op, &block[shift].inputs[..]) else { return None };
    let (Op::Select, &[is_lowest, zero, peak]) = (&block[guarded].op, &block[guarded].inputs[..]) else { return None };
    let (Op::Compare(CompareOp::Eq), &[compared, lowest]) = (&block[is_lowest].op, &block[is_lowest].inputs[..]) else {
        return None;
    };
    let fits = compared == peak && is_literal(block, zero, 0.0) && is_literal(block, lowest, f64::NEG_INFINITY);
    (fits && matches!(block[peak].op, Op::Reduce { .. })).then_some(peak)
}

/// Whether each element of `id` is this `number`, as an `f32`.
pub(super) fn is_literal(block: &Block, id: NodeId, number: f64) -> bool {
    block[id].ty.dtype == DType::F32 && literal_behind_views(block, id) == Some(Scalar::float(number))
}

/// Whether `fold` is `op` over the last axis of `operand`.
fn folds_rows(block: &Block, fold: NodeId, op: ReduceOp, operand: NodeId) -> bool {
    let (node, shape) = (&block[fold], &block[operand].ty.shape);
    node.op == Op::Reduce { op, axis: shape.len().saturating_sub(1) }
        && node.ty.shape.last() == Some(&Expr::ONE)
        && behind_reshapes(block, node.inputs[0]) == behind_reshapes(block, operand)
        && block[node.inputs[0]].ty.shape == *shape
}

/// The last product from which `scores` is computed element by element. The nodes on the way are added to `inner`.
fn lead_from_product(block: &Block, scores: NodeId, inner: &mut FxHashSet<NodeId>) -> Option<NodeId> {
    let seen = upstream(block, scores, MOST_STEPS);
    let product = *seen.iter().rfind(|&&id| matches!(block[id].op, Op::Contract(_)))?;
    let reached = reached_from(block, seen, &|id| id == product);
    inner.extend(&reached);
    reached.contains(&scores).then_some(product)
}
