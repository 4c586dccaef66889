//! Shares a long depth among blocks, where a product has too few results to fill the chip. The parts are a batch of
//! products, which a fold then adds in a fixed order.

use smallvec::smallvec;

use super::push_reduction;
use crate::base::Expr;
use crate::compiler::cuda::chunks::{covering, dividing};
use crate::compiler::cuda::emit::vector_blocks;
use crate::compiler::cuda::matrix::Matrix;
use crate::graph::{Block, Node, NodeId, Op, ReduceOp, Shape, Type};
use crate::program::cuda::MATRIX_ALIGNMENT;

/// The side of a tile that keeps the tensor cores busy, and about as many of those as a large GPU takes at once.
const TILE: i64 = 128;
const ENOUGH_BLOCKS: i64 = 144;
/// With fewer parts, or shorter ones, the fold costs more than they save.
const FEWEST_PARTS: i64 = 4;
const SHORTEST_PART: i64 = 1024;

/// Has `push` add a product of `f32` or of halves, or its parts if that is faster.
pub(super) fn push_product(block: &mut Block, product: Node, push: impl FnOnce(&mut Block, Node) -> NodeId) -> NodeId {
    let Some(parts) = parts_for(block, &product) else { return push(block, product) };
    let rank = product.ty.rank();
    // The parts become the last axis of the batch.
    let mut in_parts = |operand: NodeId, depth_axis: usize| {
        let mut shape = block[operand].ty.shape.clone();
        shape[depth_axis] = shape[depth_axis].div_floor(&Expr::Const(parts));
        shape.insert(depth_axis, Expr::Const(parts));
        let cut = block.push_view(Op::Reshape(shape.clone()), operand, shape.clone());
        let mut order: Vec<usize> = (0..=rank).collect();
        order.swap(rank - 2, depth_axis);
        shape.swap(rank - 2, depth_axis);
        block.push_view(Op::Permute(order), cut, shape)
    };
    let inputs = smallvec![in_parts(product.inputs[0], rank - 1), in_parts(product.inputs[1], rank - 2)];
    let with_parts = |count: i64| {
        let mut shape: Shape = product.ty.shape.clone();
        shape.insert(rank - 2, Expr::Const(count));
        Type { dtype: product.ty.dtype, shape }
    };
    let partial = push(block, Node { inputs, ty: with_parts(parts), ..product.clone() });
    let (op, origin) = (Op::Reduce { op: ReduceOp::Sum, axis: rank - 2 }, product.origin.clone());
    let total = push_reduction(block, Node { op, inputs: smallvec![partial], ty: with_parts(1), origin }, rank - 2);
    block.push_view(Op::Reshape(product.ty.shape.clone()), total, product.ty.shape)
}

/// The most equal parts that are worth having, and that stay as well aligned as the whole depth.
fn parts_for(block: &Block, product: &Node) -> Option<i64> {
    let [left, right] = [0, 1].map(|side| Matrix::of(block, product.inputs[side], side == 1));
    let batch = Expr::product(&product.ty.shape[..product.ty.rank() - 2]);
    let tiles = || covering(&left.outer, TILE) * covering(&right.outer, TILE);
    let blocks = batch * vector_blocks(&left.outer, &right.outer).unwrap_or_else(tiles);
    let most = (ENOUGH_BLOCKS / blocks.range().1.max(1)).min(left.depth.range().0 / SHORTEST_PART);
    let unit = dividing(&left.depth, MATRIX_ALIGNMENT);
    let divides = |&parts: &i64| left.depth.div_exact(&Expr::Const(parts * unit)).is_some();
    (FEWEST_PARTS..=most).rev().find(divides).filter(|_| right.quantized.is_none())
}
