//! Finds a contraction's operands as strided matrices inside stored values.

use crate::base::{Expr, PANEL, Panels, Symbol};
use crate::compiler::fuse::index::{Index, behind_views, unflatten};
use crate::graph::{Block, NodeId, Op};
use crate::program::cpu::{Axis, LeftLayout, QuantizedMatrix, RightLayout, Signs, Slide, WinogradTile};

const BATCH: Symbol = Symbol::Loop(0);
pub(super) const DOWN: Symbol = Symbol::Loop(1);
pub(super) const ACROSS: Symbol = Symbol::Loop(2);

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
    pub method: Method,
}

/// Which of the runtime's routines computes a product.
#[derive(Clone)]
pub(super) enum Method {
    Gemm,
    Winograd(WinogradTile),
    /// The left operand is images, over which windows slide down and across.
    Depthwise(Box<[Slide<Expr>; 2]>),
    /// Likewise, with their channels first.
    Planes(Box<[Slide<Expr>; 2]>),
    /// The right operand is stored in blocks. The left one is rounded to 8 bits if it `rounds`.
    Quantized {
        matrix: QuantizedMatrix,
        rounds: bool,
    },
    /// Both operands are bytes, and the right one is packed.
    Bytes(Signs),
}

impl Method {
    pub fn is_gemm(&self) -> bool {
        matches!(self, Method::Gemm)
    }

    /// Whether a row of the product reads the pixels around its own too.
    pub fn reads_other_rows(&self) -> bool {
        matches!(self, Method::Winograd(_) | Method::Depthwise(_) | Method::Planes(_))
    }
}

impl Operands {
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

impl Matrix<RightLayout<Expr>> {
    /// So many `rows` of a packed weight, from a corner on, unless they would start inside a panel or split a pair. The
    /// `panels` are the node `value`. Every product of a batch reads the same matrix.
    pub fn in_panels(
        value: NodeId,
        panels: &Panels,
        [first_row, first_column]: [usize; 2],
        rows: &Expr,
    ) -> Option<Self> {
        if !panels.array().dtype().is_float() {
            // Bytes are read only whole, and in words of four.
            let stride = Expr::from(panels.padded()[0] / 4 * PANEL);
            return Some(Matrix { value, offset: Expr::ZERO, layout: RightLayout::Panels { stride } });
        }
        let splits_pair = !first_row.is_multiple_of(2) || rows.div_exact(&Expr::Const(2)).is_none();
        if !first_column.is_multiple_of(PANEL) || panels.has_pairs() && splits_pair {
            return None;
        }
        let stride = Expr::from(panels.rows() * PANEL);
        let layout = if panels.has_pairs() { RightLayout::Pairs { stride } } else { RightLayout::Panels { stride } };
        Some(Matrix { value, offset: (first_column * panels.rows() + first_row * PANEL).into(), layout })
    }
}

/// The position in the batch, the batch's shape, and the matrix's.
fn parts(block: &Block, operand: NodeId) -> (Expr, &[Expr], &[Expr]) {
    let (batch, matrix) = block[operand].ty.shape.split_at(block[operand].ty.rank() - 2);
    (Expr::index(BATCH, &Expr::product(batch)), batch, matrix)
}

/// Where the operand is a reshape that joins axes, each of them may have a stride of its own. So the windows of a
/// convolution are read in the image itself.
pub(super) fn find_left(block: &Block, operand: NodeId) -> Matrix<LeftLayout<Expr>> {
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
    let turned = || {
        let source = transpose_of(block, operand).filter(|&source| matches!(block[source].op, Op::Reshape(_)))?;
        let Matrix { value, offset, layout: LeftLayout { rows, depth } } = find_left(block, source);
        (value != source).then_some(Matrix { value, offset, layout: LeftLayout { rows: depth, depth: rows } })
    };
    unjoined().or_else(turned).or_else(|| in_axes(operand, batch, &matrix[..1], &matrix[1..])).unwrap_or_else(|| {
        let axis = |count: &Expr, stride: Expr| vec![Axis { count: count.clone(), stride }];
        let layout = LeftLayout { rows: axis(&matrix[0], matrix[1].clone()), depth: axis(&matrix[1], Expr::ONE) };
        Matrix { value: operand, offset: &position * Expr::product(matrix), layout }
    })
}

/// The node of which `id` swaps just the last two axes.
pub(super) fn transpose_of(block: &Block, id: NodeId) -> Option<NodeId> {
    let Op::Permute(order) = &block[id].op else { return None };
    let first = order.len().checked_sub(2)?;
    order.iter().copied().eq((0..first).chain([first + 1, first])).then(|| block[id].inputs[0])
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

/// The index in a right-hand operand, in terms of the position in the batch, [`DOWN`] and [`ACROSS`].
pub(super) fn right_index(block: &Block, operand: NodeId) -> Index {
    let (position, batch, matrix) = parts(block, operand);
    unflatten(&position, batch)
        .into_iter()
        .chain([Expr::index(DOWN, &matrix[0]), Expr::index(ACROSS, &matrix[1])])
        .collect()
}

pub(super) fn find_right(block: &Block, operand: NodeId) -> Matrix<RightLayout<Expr>> {
    let (position, _, matrix) = parts(block, operand);
    let layout = |row: Expr, column: Expr| {
        // A dense matrix that is one panel wide needs no packing.
        let width = Expr::from(PANEL);
        if matrix[1] == width && row == width && column == Expr::ONE {
            RightLayout::Panels { stride: Expr::ZERO }
        } else {
            RightLayout::Strided { row, column }
        }
    };
    let in_viewed_value = || {
        let (value, offset) = behind_views(block, operand, right_index(block, operand), true)?;
        let (offset, row) = stride_of(&offset, DOWN)?;
        let (offset, column) = stride_of(&offset, ACROSS)?;
        Some(Matrix { value, offset, layout: layout(row, column) })
    };
    in_viewed_value().unwrap_or_else(|| Matrix {
        value: operand,
        offset: &position * Expr::product(matrix),
        layout: layout(matrix[1].clone(), Expr::ONE),
    })
}

/// Splits off a loop whose stride is the same throughout the call.
fn stride_of(offset: &Expr, variable: Symbol) -> Option<(Expr, Expr)> {
    offset.affine_in(variable).filter(|(_, stride)| stride.has_only_sizes())
}
