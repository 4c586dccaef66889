//! Finds the products that the runtime has loops of integers for: by a matrix in blocks, and by constant bytes.

use super::matrix::{ACROSS, DOWN, Matrix, Method, right_index};
use crate::base::{DType, Expr, Symbol};
use crate::compiler::fuse::{Weight, Widened};
use crate::graph::{Block, Node, NodeId, Op, Precision};
use crate::program::cpu::{QuantizedMatrix, RightLayout, Signs};

/// The right-hand matrix of a `product`, if it is a rectangle of a matrix in blocks or of its transpose.
pub(super) fn find(block: &Block, product: &Node) -> Option<(Matrix<RightLayout<Expr>>, Method)> {
    let operand = product.inputs[1];
    let Widened { words, blocked, rounding } =
        Widened::behind(block, operand).filter(|_| product.ty.dtype == DType::F32)?;
    let (_, index) = Widened::at(block, operand, right_index(block, operand))?;
    let [.., depth, columns] = &block[operand].ty.shape[..] else { unreachable!("an operand is a matrix") };
    // Where a position starts, if it counts up with one loop and has nothing to do with the other.
    let start = |position: &Expr, (own, size): (Symbol, &Expr), other: Symbol| {
        let (start, stride) = position.affine_in(own).filter(|_| !position.mentions(other))?;
        (stride == Expr::ONE || size.range().1 <= 1).then_some(start)
    };
    let corner = |is_turned: bool| {
        let (rows, along) =
            if is_turned { ((DOWN, depth), (ACROSS, columns)) } else { ((ACROSS, columns), (DOWN, depth)) };
        Some((is_turned, start(&index[0], rows, along.0)? * blocked.depth as i64 + start(&index[1], along, rows.0)?))
    };
    let (is_turned, offset) = corner(false).or_else(|| corner(true))?;
    let (row, column) = if is_turned { (blocked.depth.into(), Expr::ONE) } else { (Expr::ONE, blocked.depth.into()) };
    let rounds = product.op == Op::Contract(Precision::Int8) && !is_turned;
    let method = Method::Quantized { matrix: QuantizedMatrix { blocked, is_turned, rounding }, rounds };
    Some((Matrix { value: words, offset, layout: RightLayout::Strided { row, column } }, method))
}

/// Whether the right operand of a `product` comes of a matrix in blocks.
pub(super) fn has_blocks(block: &Block, product: &Node) -> bool {
    Widened::behind(block, product.inputs[1]).is_some()
}

/// The signs of a product's operands, if it is one of `i32` and both are widened bytes.
pub(super) fn signs(block: &Block, product: &Node) -> Option<Signs> {
    let is_signed = |operand: NodeId| Some(source_of_bytes(block, operand)? == DType::I8);
    match product.op {
        Op::Contract(_) if product.ty.dtype == DType::I32 => {
            Some(Signs { left: is_signed(product.inputs[0])?, right: is_signed(product.inputs[1])? })
        }
        _ => None,
    }
}

/// The constant of such a product.
pub(super) fn weight_of_bytes(block: &Block, product: &Node) -> Option<Weight> {
    signs(block, product).and_then(|_| Weight::of_any_dtype(block, product))
}

/// The type of bytes that `id` is cast from, behind views and margins of zeros.
fn source_of_bytes(block: &Block, id: NodeId) -> Option<DType> {
    const MOST_STEPS: usize = 32;
    let keeps_range = |node: &Node| node.op.is_view() || matches!(node.op, Op::Pad { fill, .. } if !fill.to::<bool>());
    let steps = std::iter::successors(Some(&block[id]), |node| keeps_range(node).then(|| &block[node.inputs[0]]));
    let cast = steps.take(MOST_STEPS).last().filter(|node| node.op == Op::Cast(DType::I32))?;
    Some(block[cast.inputs[0]].ty.dtype).filter(|dtype| matches!(dtype, DType::U8 | DType::I8))
}
