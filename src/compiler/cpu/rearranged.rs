//! Products whose operands are rearranged, so that less is read or copied. No sum changes its order.

use smallvec::smallvec;

use super::matrix::{find_left, find_right, transpose_of};
use crate::base::{Expr, Symbol, inverse_order};
use crate::compiler::fuse::index::{behind_views, counters};
use crate::compiler::typical::typical;
use crate::graph::{Block, Node, NodeId, Op, Shape, Type};

/// With so few rows, a product takes as long as reading its right-hand matrix does.
const FEW_ROWS: i64 = 16;
/// So few columns leave half of a panel's lanes idle, or more.
const FEW_COLUMNS: i64 = 8;
/// So many neighbours fill the lanes of a tile.
const LONG_RUN: f64 = 32.0;

/// Adds the product, in the form that suits its operands.
pub(super) fn push(block: &mut Block, product: Node) -> NodeId {
    let shared = shared_axes(block, &product);
    if !shared.is_empty() {
        return with_rows_joined(block, product, &shared);
    }
    if let Some(runs) = runs_of_narrow(block, &product) {
        return with_runs_as_columns(block, product, runs);
    }
    // The GEMM reads windows in their image only on the left, and a convolution's weight gradient has them on the right.
    let right = product.inputs[1];
    let [left_size, right_size] = [0, 1].map(|at| typical(&block[product.inputs[at]].ty.count()));
    if right_size > left_size
        && block[right].op.is_view()
        && find_right(block, right).value == right
        && product.origin.is_backward()
    {
        let turned = transposed(block, right);
        if find_left(block, turned).value != turned {
            let (left, mut shape) = (transposed(block, product.inputs[0]), product.ty.shape.clone());
            shape.swap(product.ty.rank() - 2, product.ty.rank() - 1);
            let turned =
                block.push(Node { inputs: smallvec![turned, left], ty: Type { shape, ..product.ty }, ..product });
            return transposed(block, turned);
        }
    }
    block.push(product)
}

/// Adds a view of `id` with its last two axes swapped, or returns what it is such a view of.
pub(super) fn transposed(block: &mut Block, id: NodeId) -> NodeId {
    transpose_of(block, id).unwrap_or_else(|| block.push_transposed(id))
}

pub(super) fn permuted(block: &mut Block, id: NodeId, order: Vec<usize>) -> NodeId {
    let shape = order.iter().map(|&axis| block[id].ty.shape[axis].clone()).collect();
    block.push_view(Op::Permute(order), id, shape)
}

pub(super) fn reshaped(block: &mut Block, id: NodeId, shape: Shape) -> NodeId {
    if block[id].ty.shape == shape { id } else { block.push_view(Op::Reshape(shape.clone()), id, shape) }
}

/// The axes of the batch along which a product of few rows repeats its right-hand matrix, as beams do their keys.
fn shared_axes(block: &Block, product: &Node) -> Vec<usize> {
    let (shape, rank) = (&block[product.inputs[1]].ty.shape, product.ty.rank());
    let offset = behind_views(block, product.inputs[1], counters(shape), true).map(|(_, offset)| offset);
    let Some(offset) = offset.filter(|_| product.ty.shape[rank - 2].range().1 <= FEW_ROWS) else { return Vec::new() };
    let is_shared = |&axis: &usize| {
        shape[axis] != Expr::ONE && shape[axis].range().0 >= 1 && !offset.mentions(Symbol::Loop(axis as u32))
    };
    (0..rank - 2).filter(is_shared).collect()
}

/// Makes all the rows that meet one matrix one product.
fn with_rows_joined(block: &mut Block, product: Node, shared: &[usize]) -> NodeId {
    let rank = product.ty.rank();
    let own = (0..rank - 2).filter(|axis| !shared.contains(axis));
    let order: Vec<usize> = own.chain(shared.iter().copied()).chain([rank - 2, rank - 1]).collect();
    let in_order: Shape = order.iter().map(|&axis| product.ty.shape[axis].clone()).collect();
    let (batch, rows) = in_order[..rank - 1].split_at(rank - 2 - shared.len());
    let (rows, depth, columns) =
        (Expr::product(rows), block[product.inputs[0]].ty.shape[rank - 1].clone(), &in_order[rank - 1]);
    let matrices = |down: &Expr, across: &Expr| -> Shape { [batch, &[down.clone(), across.clone()]].concat().into() };

    let left = permuted(block, product.inputs[0], order.clone());
    let mut right = product.inputs[1];
    for &axis in shared {
        let mut shape = block[right].ty.shape.clone();
        shape[axis] = Expr::ONE;
        right = block.push_view(Op::Slice { axis, start: Expr::ZERO, len: Expr::ONE, step: 1 }, right, shape);
    }
    let inputs =
        smallvec![reshaped(block, left, matrices(&rows, &depth)), reshaped(block, right, matrices(&depth, columns))];
    let joined = block.push(Node { inputs, ty: Type { shape: matrices(&rows, columns), ..product.ty }, ..product });
    let apart = reshaped(block, joined, in_order);
    permuted(block, apart, inverse_order(&order))
}

/// If a product has few columns, and its left operand's rows lie side by side in long runs: their number and length.
fn runs_of_narrow(block: &Block, product: &Node) -> Option<[Expr; 2]> {
    let [_, columns] = &product.ty.shape[..] else { return None };
    if columns.range().1 > FEW_COLUMNS {
        return None;
    }
    let layout = find_left(block, product.inputs[0]).layout;
    let (run, outer) = layout.rows.split_last()?;
    let is_suited = run.stride == Expr::ONE && typical(&run.count) >= LONG_RUN && layout.depth.len() == 1;
    is_suited.then(|| [outer.iter().fold(Expr::ONE, |count, axis| count * &axis.count), run.count.clone()])
}

/// Computes the transpose of each run's part of the product.
fn with_runs_as_columns(block: &mut Block, product: Node, [runs, len]: [Expr; 2]) -> NodeId {
    let [depth, columns] = [0, 1].map(|axis| block[product.inputs[1]].ty.shape[axis].clone());
    let in_runs = reshaped(block, product.inputs[0], smallvec![runs.clone(), len.clone(), depth.clone()]);
    let left = transposed(block, product.inputs[1]);
    let left = reshaped(block, left, smallvec![Expr::ONE, columns.clone(), depth.clone()]);
    let repeated: Shape = smallvec![runs.clone(), columns.clone(), depth];
    let inputs =
        smallvec![block.push_view(Op::Broadcast(repeated.clone()), left, repeated), transposed(block, in_runs)];
    let (shape, ty) = (product.ty.shape.clone(), Type { shape: smallvec![runs, columns, len], ..product.ty });
    let turned = block.push(Node { inputs, ty, ..product });
    let result = transposed(block, turned);
    reshaped(block, result, shape)
}
