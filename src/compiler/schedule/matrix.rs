//! Finds a contraction's operands as strided or packed matrices inside stored values.

use super::index::{Index, flatten, through_view, unflatten};
use crate::base::{DType, Expr, Symbol};
use crate::graph::{Block, NodeId, Op};
use crate::runtime::PANEL;
use crate::runtime::program::MatrixLayout;

const BATCH: Symbol = Symbol::Loop(0);
const DOWN: Symbol = Symbol::Loop(1);
const ACROSS: Symbol = Symbol::Loop(2);
const WITHIN_PANEL: Symbol = Symbol::Loop(3);

/// An operand behind more views than this is copied.
const MOST_VIEWS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Left,
    Right,
}

#[derive(Clone)]
pub(crate) struct Matrix {
    pub value: NodeId,
    /// In terms of loop variable 0, the position in the batch.
    pub offset: Expr,
    pub layout: MatrixLayout<Expr>,
}

impl Matrix {
    /// The operand inside what it views, if the GEMM can read it there, and otherwise stored itself.
    pub(super) fn of(block: &Block, operand: NodeId, side: Side) -> Matrix {
        let (batch, matrix) = block[operand].ty.shape.split_at(block[operand].ty.rank() - 2);
        let position = Expr::index(BATCH, &Expr::product(batch));
        let locate = |column: Expr| {
            let mut index = unflatten(&position, batch);
            index.extend([Expr::index(DOWN, &matrix[0]), column]);
            behind_views(block, operand, index, side)
        };
        let strided = || {
            let (value, offset) = locate(Expr::index(ACROSS, &matrix[1]))?;
            let (offset, row) = stride_of(&offset, DOWN)?;
            let (offset, column) = stride_of(&offset, ACROSS)?;
            Some(Matrix { value, offset, layout: MatrixLayout::Strided { row, column } })
        };
        let packed = || {
            let (panels, width) = ((&matrix[1] + (PANEL as i64 - 1)).div_floor(&PANEL.into()), Expr::from(PANEL));
            let (value, offset) = locate(Expr::index(ACROSS, &panels) * &width + Expr::index(WITHIN_PANEL, &width))?;
            let (offset, row) = stride_of(&offset, DOWN)?;
            let (offset, stride) = stride_of(&offset, ACROSS)?;
            let (offset, column) = stride_of(&offset, WITHIN_PANEL)?;
            // The GEMM reads the last panel whole, so it must be there.
            let end = &offset + (panels - 1) * &stride + &matrix[0] * &width;
            let whole = stride.is_non_negative() && (block[value].ty.count() - end).is_non_negative();
            (side == Side::Right && row == width && column == Expr::ONE && whole).then_some(Matrix {
                value,
                offset,
                layout: MatrixLayout::Panels { stride },
            })
        };
        packed().or_else(strided).unwrap_or_else(|| Matrix {
            value: operand,
            offset: position * Expr::product(matrix),
            layout: MatrixLayout::Strided { row: matrix[1].clone(), column: Expr::ONE },
        })
    }
}

/// The value that `id` views, and the offset of `index` in it. The GEMM widens halves on the right itself.
fn behind_views(block: &Block, mut id: NodeId, mut index: Index, side: Side) -> Option<(NodeId, Expr)> {
    for _ in 0..MOST_VIEWS {
        let node = &block[id];
        let widens = |input: NodeId| node.ty.dtype == DType::F32 && block[input].ty.dtype.widened() == DType::F32;
        match node.op {
            Op::Cast(_) if side == Side::Right && widens(node.inputs[0]) => {}
            _ if index.iter().any(|position| position.division_depth() > 2) => return None,
            _ if node.op.is_view() => index = through_view(block, node, &index),
            _ => return Some((id, flatten(&index, &node.ty.shape))),
        }
        id = node.inputs[0];
    }
    None
}

/// Splits off a loop whose stride is the same throughout the call.
fn stride_of(offset: &Expr, variable: Symbol) -> Option<(Expr, Expr)> {
    offset.affine_in(variable).filter(|(_, stride)| !stride.any_symbol(|symbol| !matches!(symbol, Symbol::Size(_))))
}
