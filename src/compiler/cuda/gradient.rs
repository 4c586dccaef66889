//! The products of attention's backward pass.
//!
//! The gradients of the queries, the keys and the values each multiply a matrix as large as the scores. Its elements come
//! from the scores, and from the gradient of the weights, which is another product of the same shape. Each gradient gets a
//! copy of those for itself, turned so that the matrix is its left operand. One kernel can then compute them a block at a
//! time, as in the forward pass, with no atomic sums.

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::base::{DType, Expr};
use crate::compiler::fuse::{Sweep, Widened};
use crate::compiler::typical::dwarfs_its_operands;
use crate::graph::{Block, Node, NodeId, Op, Shape, Type, UnaryOp};

/// Registers hold a tile of each source, and the sums.
const WIDEST_HEAD: i64 = 128;
const MOST_SOURCES: usize = 2;
/// How far the search from a product to its sources goes.
const MOST_STEPS: usize = 64;

/// Such a product, with its own copy of all that leads to its left operand.
pub(super) struct Gradient {
    pub mixing: NodeId,
    pub sources: Vec<NodeId>,
    /// The copies, the sources among them.
    pub inner: Vec<NodeId>,
    /// The type of all the operands, if the tensor cores take them.
    pub halves: Option<DType>,
}

/// What leads to an operand of a product that is yet to be added to its block.
pub(super) struct Weights {
    /// Which operand it is, and whether that is the transpose of `last`.
    side: usize,
    is_transposed: bool,
    /// In order. The last is the matrix.
    inner: Vec<NodeId>,
}

fn is_head(size: &Expr) -> bool {
    matches!(size, Expr::Const(1..=WIDEST_HEAD))
}

impl Weights {
    pub fn of(block: &Block, product: &Node) -> Option<Weights> {
        let rank = product.ty.rank();
        let is_plain = |operand: NodeId| block.behind_views(operand).all(|id| Widened::behind(block, id).is_none());
        (0..2).filter(|_| product.origin.is_backward() && product.ty.count() != Expr::ZERO).find_map(|side| {
            let operand = product.inputs[side];
            let is_transposed = block[operand].op == Op::Permute(turned((0..rank).collect()));
            let last = if is_transposed { block[operand].inputs[0] } else { operand };
            let inner = leading_from_products(block, last, &block[last].ty.shape)?;
            let weights = Weights { side, is_transposed, inner };
            let fits = is_head(&product.ty.shape[rank - 1 - side])
                && weights.inner.iter().any(|&id| block[id].op == Op::Unary(UnaryOp::Exp))
                && weights.sources(block).count() <= MOST_SOURCES
                && weights.operands(block, product).chain([operand]).all(is_plain);
            fits.then_some(weights)
        })
    }

    pub fn sources(&self, block: &Block) -> impl Iterator<Item = NodeId> {
        self.inner.iter().copied().filter(|&id| matches!(block[id].op, Op::Contract(_)))
    }

    /// The operands of the sources, and the other one of the `product`.
    pub fn operands(&self, block: &Block, product: &Node) -> impl Iterator<Item = NodeId> {
        self.sources(block).flat_map(|id| block[id].inputs.iter().copied()).chain([product.inputs[1 - self.side]])
    }

    /// The first source, which has the scores.
    pub fn scoring(&self, block: &Block) -> NodeId {
        let exp = *self.inner.iter().find(|&&id| block[id].op == Op::Unary(UnaryOp::Exp)).expect("it has one");
        leading_from_products(block, exp, &block[self.inner[0]].ty.shape).map_or(self.inner[0], |nodes| nodes[0])
    }

    /// Adds the `product` with its copies. `operand` gives each operand in the type in which it is multiplied, which is
    /// `halves` if that is set. The result is the transpose of the product if the matrix was its right operand.
    pub fn push(
        self,
        block: &mut Block,
        product: Node,
        halves: Option<DType>,
        mut operand: impl FnMut(&mut Block, NodeId) -> NodeId,
    ) -> (Gradient, bool) {
        let (last, is_right) = (self.inner[self.inner.len() - 1], self.side == 1);
        let (shape, turns) = (block[last].ty.shape.clone(), self.is_transposed != is_right);
        let own_shape: Shape = if turns { turned(shape.clone()) } else { shape.clone() };
        let turn_if = |block: &mut Block, holds: bool, id: NodeId| if holds { block.push_transposed(id) } else { id };

        // Whatever else the copies read comes first, so that nothing lies between them and their product.
        let mut copies: FxHashMap<NodeId, NodeId> = FxHashMap::default();
        let mut operands: FxHashMap<NodeId, [NodeId; 2]> = FxHashMap::default();
        for &id in &self.inner {
            let inputs = block[id].inputs.clone();
            if matches!(block[id].op, Op::Contract(_)) {
                let [left, right] = [0, 1].map(|side| operand(block, inputs[side]));
                operands.insert(
                    id,
                    if turns { [right, left].map(|own| block.push_transposed(own)) } else { [left, right] },
                );
                continue;
            }
            for input in inputs.into_iter().filter(|input| !self.inner.contains(input)) {
                let reshaped = block.push_view(Op::Reshape(shape.clone()), input, shape.clone());
                copies.insert(input, turn_if(block, turns, reshaped));
            }
        }
        let other = operand(block, product.inputs[1 - self.side]);
        let other = turn_if(block, is_right, other);

        let (mut sources, mut inner) = (Vec::new(), Vec::new());
        for &id in &self.inner {
            let node = block[id].clone();
            if let Op::Reshape(_) = node.op {
                copies.insert(id, copies[&node.inputs[0]]);
                continue;
            }
            let inputs = operands
                .get(&id)
                .map_or_else(|| node.inputs.iter().map(|input| copies[input]).collect(), |own| own[..].into());
            let copy = block.push(Node { inputs, ty: Type { dtype: node.ty.dtype, shape: own_shape.clone() }, ..node });
            copies.insert(id, copy);
            inner.push(copy);
            sources.extend(operands.contains_key(&id).then_some(copy));
        }
        let ty = Type {
            shape: if is_right { turned(product.ty.shape.clone()) } else { product.ty.shape.clone() },
            ..product.ty
        };
        let mixing = block.push(Node { inputs: smallvec![copies[&last], other], ty, ..product });
        (Gradient { mixing, sources, inner, halves }, is_right)
    }
}

/// The sizes or the axes of a transpose.
pub(super) fn turned<T, List: std::ops::DerefMut<Target = [T]>>(mut list: List) -> List {
    let rank = list.len();
    list.swap(rank - 2, rank - 1);
    list
}

/// Whether a kernel of attention can compute a node for the scores in hand. It cannot check a divisor.
pub(super) fn keeps_places(block: &Block, id: NodeId) -> bool {
    let op = &block[id].op;
    (op.is_elementwise() || matches!(op, Op::Reshape(_))) && Sweep::checking(block, id).is_none()
}

/// `last`, and the nodes from which it is computed element by element, in order. There are at most `most`.
pub(super) fn upstream(block: &Block, last: NodeId, most: usize) -> Vec<NodeId> {
    let (mut seen, mut pending) = (vec![last], vec![last]);
    while let Some(id) = pending.pop() {
        for &input in block[id].inputs.iter().filter(|_| keeps_places(block, id)) {
            if !seen.contains(&input) && seen.len() < most {
                seen.push(input);
                pending.push(input);
            }
        }
    }
    seen.sort_unstable();
    seen
}

/// The sources among the ordered `nodes`, and those that are computed from them element by element.
pub(super) fn reached_from(block: &Block, nodes: Vec<NodeId>, is_source: &dyn Fn(NodeId) -> bool) -> Vec<NodeId> {
    let mut reached = Vec::new();
    for id in nodes {
        if is_source(id) || keeps_places(block, id) && block[id].inputs.iter().any(|input| reached.contains(input)) {
            reached.push(id);
        }
    }
    reached
}

/// The nodes that lead, element by element, to `last` from products of this `shape` that could be scores. They are in
/// order, and start with such a product.
fn leading_from_products(block: &Block, last: NodeId, shape: &Shape) -> Option<Vec<NodeId>> {
    let is_source = |id: NodeId| {
        let node = &block[id];
        dwarfs_its_operands(block, node)
            && node.ty.dtype == DType::F32
            && node.ty.shape == *shape
            && block[node.inputs[0]].ty.shape.last().is_some_and(is_head)
    };
    let reached = reached_from(block, upstream(block, last, MOST_STEPS), &is_source);
    (reached.last() == Some(&last)).then_some(reached)
}
