//! Finds a contraction's operands as strided or packed matrices inside stored values.

use crate::base::{DType, Expr, Symbol};
use crate::compiler::fuse::index::{Index, flatten, through_view, unflatten};
use crate::graph::{Block, Node, NodeId, Op};
use crate::program::cpu::PANEL;
use crate::program::cpu::{Axis, LeftLayout, RightLayout};

const BATCH: Symbol = Symbol::Loop(0);
const DOWN: Symbol = Symbol::Loop(1);
const ACROSS: Symbol = Symbol::Loop(2);
const WITHIN_PANEL: Symbol = Symbol::Loop(3);
const WITHIN_PAIR: Symbol = Symbol::Loop(4);

/// An operand behind more views than this is copied.
const MOST_VIEWS: usize = 16;

#[derive(Clone)]
pub(super) struct Matrix<Layout> {
    pub value: NodeId,
    /// In terms of loop variable 0, the position in the batch.
    pub offset: Expr,
    pub layout: Layout,
}

/// Each is found inside what it views, if the GEMM can read it there, and is otherwise stored itself.
#[derive(Clone)]
pub(super) struct Operands {
    pub left: Matrix<LeftLayout<Expr>>,
    pub right: Matrix<RightLayout<Expr>>,
}

impl Operands {
    pub(super) fn of(block: &Block, contraction: &Node) -> Operands {
        Operands { left: left(block, contraction.inputs[0]), right: right(block, contraction.inputs[1]) }
    }

    pub fn values(&self) -> [NodeId; 2] {
        [self.left.value, self.right.value]
    }
}

impl Matrix<LeftLayout<Expr>> {
    /// Where `row` starts, counted through the whole batch of matrices that have `matrix_rows` each.
    pub(super) fn start_of(&self, row: &Expr, matrix_rows: &Expr) -> Expr {
        let batch = row.div_floor(matrix_rows);
        let start = self.offset.substitute(&|symbol| (symbol == BATCH).then(|| batch.clone()));
        let sizes: Vec<Expr> = self.layout.rows.iter().map(|axis| axis.count.clone()).collect();
        let index = unflatten(&(row - batch * matrix_rows), &sizes);
        index.iter().zip(&self.layout.rows).fold(start, |start, (position, axis)| start + position * &axis.stride)
    }
}

/// The position in the batch, the batch's shape, and the matrix's.
fn parts(block: &Block, operand: NodeId) -> (Expr, &[Expr], &[Expr]) {
    let (batch, matrix) = block[operand].ty.shape.split_at(block[operand].ty.rank() - 2);
    (Expr::index(BATCH, &Expr::product(batch)), batch, matrix)
}

/// Where the operand is a reshape that joins axes, each of them may have a stride of its own. So the windows of a
/// convolution are read in the image itself.
fn left(block: &Block, operand: NodeId) -> Matrix<LeftLayout<Expr>> {
    let (position, batch, matrix) = parts(block, operand);
    let in_axes = |id: NodeId, batch: &[Expr], rows: &[Expr], depth: &[Expr]| {
        let counters = || (1..).map(Symbol::Loop).zip(rows.iter().chain(depth));
        let mut index = unflatten(&position, batch);
        index.extend(counters().map(|(symbol, size)| Expr::index(symbol, size)));
        let (value, mut offset) = behind_views(block, id, index, false)?;
        let mut axes = Vec::new();
        for (symbol, size) in counters() {
            let (rest, stride) = stride_of(&offset, symbol)?;
            axes.push(Axis { count: size.clone(), stride });
            offset = rest;
        }
        let (rows, depth) = axes.split_at(rows.len());
        Some(Matrix { value, offset, layout: LeftLayout { rows: joined(rows), depth: joined(depth) } })
    };
    let unjoined = || {
        let source = Some(&block[operand]).filter(|node| matches!(node.op, Op::Reshape(_)))?.inputs[0];
        let (rest, depth) = split_off_product(&block[source].ty.shape, &matrix[1])?;
        let (own_batch, rows) = split_off_product(rest, &matrix[0])?;
        (Expr::product(own_batch) == Expr::product(batch)).then(|| in_axes(source, own_batch, rows, depth))?
    };
    unjoined().or_else(|| in_axes(operand, batch, &matrix[..1], &matrix[1..])).unwrap_or_else(|| {
        let axis = |count: &Expr, stride: Expr| vec![Axis { count: count.clone(), stride }];
        let layout = LeftLayout { rows: axis(&matrix[0], matrix[1].clone()), depth: axis(&matrix[1], Expr::ONE) };
        Matrix { value: operand, offset: &position * Expr::product(matrix), layout }
    })
}

/// Splits `shape` before the last axes whose sizes multiply to `product`.
fn split_off_product<'a>(shape: &'a [Expr], product: &Expr) -> Option<(&'a [Expr], &'a [Expr])> {
    (0..=shape.len()).map(|at| shape.split_at(at)).find(|(_, last)| Expr::product(*last) == *product)
}

/// The fewest axes that step alike, and at least one.
fn joined(axes: &[Axis<Expr>]) -> Vec<Axis<Expr>> {
    let mut joined = vec![Axis { count: Expr::ONE, stride: Expr::ZERO }];
    for axis in axes.iter().filter(|axis| axis.count != Expr::ONE) {
        let outer = joined.pop_if(|outer| outer.count == Expr::ONE || outer.stride == &axis.count * &axis.stride);
        let count = outer.map_or(Expr::ONE, |outer| outer.count) * &axis.count;
        joined.push(Axis { count, stride: axis.stride.clone() });
    }
    joined
}

fn right(block: &Block, operand: NodeId) -> Matrix<RightLayout<Expr>> {
    let (position, batch, matrix) = parts(block, operand);
    let locate = |row: Expr, column: Expr| {
        let mut index = unflatten(&position, batch);
        index.extend([row, column]);
        let (value, offset) = behind_views(block, operand, index, true)?;
        let (offset, down) = stride_of(&offset, DOWN)?;
        let (offset, across) = stride_of(&offset, ACROSS)?;
        Some((value, offset, down, across))
    };
    let strided = || {
        let (value, offset, row, column) = locate(Expr::index(DOWN, &matrix[0]), Expr::index(ACROSS, &matrix[1]))?;
        Some(Matrix { value, offset, layout: RightLayout::Strided { row, column } })
    };
    // In panels whose rows are interleaved so many at a time.
    let packed = |together: i64| {
        let (panels, width) = ((&matrix[1] + (PANEL as i64 - 1)).div_floor(&PANEL.into()), Expr::from(PANEL));
        let groups = matrix[0].div_exact(&Expr::Const(together))?;
        let (value, offset, down, stride) = locate(
            Expr::index(DOWN, &groups) * together + Expr::index(WITHIN_PAIR, &Expr::Const(together)),
            Expr::index(ACROSS, &panels) * &width + Expr::index(WITHIN_PANEL, &width),
        )?;
        let (offset, column) = stride_of(&offset, WITHIN_PANEL)?;
        let (offset, within) = stride_of(&offset, WITHIN_PAIR)?;
        // The GEMM reads the last panel whole, so it must be there.
        let end = &offset + (panels - 1) * &stride + &matrix[0] * &width;
        let whole = stride.is_non_negative() && (block[value].ty.count() - end).is_non_negative();
        let in_order = (groups == Expr::ONE || down == width * together)
            && (column, within) == (Expr::Const(together), Expr::Const(together - 1));
        let layout = if together == 1 { RightLayout::Panels { stride } } else { RightLayout::Pairs { stride } };
        (in_order && whole).then_some(Matrix { value, offset, layout })
    };
    packed(1).or_else(|| packed(2)).or_else(strided).unwrap_or_else(|| Matrix {
        value: operand,
        offset: &position * Expr::product(matrix),
        layout: RightLayout::Strided { row: matrix[1].clone(), column: Expr::ONE },
    })
}

/// The value that `id` views, and the offset of `index` in it. On the right, the GEMM `widens` halves itself.
fn behind_views(block: &Block, mut id: NodeId, mut index: Index, widens: bool) -> Option<(NodeId, Expr)> {
    for _ in 0..MOST_VIEWS {
        let node = &block[id];
        let is_half = |input: NodeId| node.ty.dtype == DType::F32 && block[input].ty.dtype.widened() == DType::F32;
        match node.op {
            Op::Cast(_) if widens && is_half(node.inputs[0]) => {}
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
