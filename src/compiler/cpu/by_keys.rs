//! The gradients of attention's keys and values, with no scores in memory.
//!
//! Each is a product by the transpose of something that has a row for each query. A kernel would have to store that
//! whole. But it is an elementwise function of products of small matrices, and so is its transpose, with the same bits:
//! `f(a @ b).T` is `f(b.T @ a.T)`. Computed in that form, it has a row for each key, and exists for one block at a time.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::matrix::transpose_of;
use super::rearranged::{reshaped, transposed};
use crate::base::Expr;
use crate::compiler::typical::dwarfs_its_operands;
use crate::graph::{Block, Node, NodeId, Op, Shape, Type};

/// The longest way from the scores to a product that is followed.
const DEEPEST: usize = 16;

/// The transposes that have been made so far, so that the two gradients share theirs.
#[derive(Default)]
pub(super) struct ByKeys {
    /// For a node and a number of matrices: its transpose as `[matrices, columns, rows]`, if it comes of scores.
    turned: FxHashMap<(NodeId, Expr), Option<NodeId>>,
}

impl ByKeys {
    /// Gives `product` another left operand, if it is such a gradient.
    pub fn turn_left(&mut self, block: &mut Block, product: &mut Node) {
        let Some(by_queries) = transpose_of(block, product.inputs[0]).filter(|_| product.origin.is_backward()) else {
            return;
        };
        let [batch @ .., queries, keys] = &block[by_queries].ty.shape[..] else { unreachable!("it is matrices") };
        let shape = smallvec![Expr::product(batch), queries.clone(), keys.clone()];
        if let Some(turned) = self.of_scores(block, by_queries, &shape, DEEPEST) {
            product.inputs[0] = reshaped(block, turned, block[product.inputs[0]].ty.shape.clone());
        }
    }

    /// The transpose of `id` when it is given this `shape`, if it comes of scores.
    fn of_scores(&mut self, block: &mut Block, id: NodeId, shape: &Shape, depth: usize) -> Option<NodeId> {
        let (key, depth) = ((id, shape[0].clone()), depth.checked_sub(1)?);
        if let Some(&known) = self.turned.get(&key) {
            return known;
        }
        let node = block[id].clone();
        let ty = Type { dtype: node.ty.dtype, shape: [0, 2, 1].into_iter().map(|axis| shape[axis].clone()).collect() };
        let as_matrices = |block: &mut Block, id: NodeId, [down, across]: [&Expr; 2]| {
            let matrices = reshaped(block, id, smallvec![shape[0].clone(), down.clone(), across.clone()]);
            transposed(block, matrices)
        };
        let turned = match node.op {
            _ if node.ty.shape.last() != shape.last() => None,
            Op::Reshape(_) => self.of_scores(block, node.inputs[0], shape, depth),
            Op::Contract(_) if dwarfs_its_operands(block, &node) && node.ty.shape[node.ty.rank() - 2] == shape[1] => {
                let width = block[node.inputs[0]].ty.shape[node.ty.rank() - 1].clone();
                let left = as_matrices(block, node.inputs[1], [&width, &shape[2]]);
                let right = as_matrices(block, node.inputs[0], [&shape[1], &width]);
                Some(block.push(Node { inputs: smallvec![left, right], ty, ..node }))
            }
            _ if node.op.is_elementwise() => {
                let turned: SmallVec<[_; 3]> =
                    node.inputs.iter().map(|&own| self.of_scores(block, own, shape, depth)).collect();
                turned.iter().any(Option::is_some).then(|| {
                    let or_view = |(turned, &own): (&Option<NodeId>, &NodeId)| {
                        turned.unwrap_or_else(|| as_matrices(block, own, [&shape[1], &shape[2]]))
                    };
                    let inputs = turned.iter().zip(&node.inputs).map(or_view).collect();
                    block.push(Node { inputs, ty, ..node.clone() })
                })
            }
            _ => None,
        };
        *self.turned.entry(key).insert_entry(turned).get()
    }
}
