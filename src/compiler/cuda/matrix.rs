//! Finds a contraction's operands inside stored values. Any map of indices will do, so the windows of a convolution are
//! read in the image itself.

use crate::base::{DType, Expr, Symbol};
use crate::compiler::fuse::Widened;
use crate::compiler::fuse::index::{Index, behind_views, flatten, unflatten};
use crate::graph::{Block, NodeId, Op, Precision};

/// The position in the batch, along the rows of a left operand or the columns of a right one, and along the depth.
pub(super) const BATCH: Symbol = Symbol::Loop(3);
pub(super) const OUTER: Symbol = Symbol::Loop(4);
pub(super) const DEPTH: Symbol = Symbol::Loop(5);

/// A batch of operands. Left and right ones look alike: each has an outer axis and the depth.
#[derive(Clone)]
pub(super) struct Matrix {
    pub value: NodeId,
    pub dtype: DType,
    pub outer: Expr,
    pub depth: Expr,
    /// In terms of [`BATCH`], [`OUTER`] and [`DEPTH`].
    pub offset: Expr,
    /// Set if the value is the words of a matrix in blocks. The offset then counts its widened elements.
    pub quantized: Option<Quantized>,
}

/// Where an operand lies in a matrix in blocks.
#[derive(Clone)]
pub(super) struct Quantized {
    pub widened: Widened,
    /// The row, and the position in it, in terms of [`BATCH`], [`OUTER`] and [`DEPTH`].
    pub index: Index,
}

#[derive(Clone)]
pub(super) struct Product {
    pub node: NodeId,
    pub batch: Expr,
    pub left: Matrix,
    pub right: Matrix,
    pub precision: Precision,
}

impl Product {
    pub fn of(block: &Block, node: NodeId) -> Product {
        let (Op::Contract(precision), shape) = (&block[node].op, &block[node].ty.shape) else {
            unreachable!("a product is a contraction")
        };
        let [left, right] = [0, 1].map(|side| Matrix::of(block, block[node].inputs[side], side == 1));
        Product { node, batch: Expr::product(&shape[..shape.len() - 2]), left, right, precision: *precision }
    }

    pub fn values(&self) -> [NodeId; 2] {
        [self.left.value, self.right.value]
    }

    /// The rows of all its matrices together.
    pub fn rows(&self) -> Expr {
        &self.batch * &self.left.outer
    }

    pub fn flops(&self) -> Expr {
        self.rows() * &self.right.outer * &self.left.depth * 2
    }
}

impl Matrix {
    fn of(block: &Block, operand: NodeId, is_right: bool) -> Matrix {
        let shape = &block[operand].ty.shape;
        let (batch, [first, second]) = shape.split_last_chunk().expect("an operand is a matrix");
        let (outer, depth) = if is_right { (second, first) } else { (first, second) };
        let mut index = unflatten(&Expr::index(BATCH, &Expr::product(batch)), batch);
        let positions = [Expr::index(OUTER, outer), Expr::index(DEPTH, depth)];
        index.extend(if is_right { [1, 0] } else { [0, 1] }.map(|axis| positions[axis].clone()));

        let (outer, depth) = (outer.clone(), depth.clone());
        let in_blocks = Widened::at(block, operand, index.clone()).filter(|_| is_right);
        if let Some((widened, index)) = in_blocks.filter(|(_, index)| index.iter().all(Expr::is_well_formed)) {
            let (dtype, offset) = (block[operand].ty.dtype, &index[0] * widened.blocked.depth as i64 + &index[1]);
            return Matrix {
                value: widened.words,
                dtype,
                outer,
                depth,
                offset,
                quantized: Some(Quantized { widened, index }),
            };
        }
        let in_viewed_value =
            behind_views(block, operand, index.clone(), false).filter(|(_, offset)| offset.is_well_formed());
        let (value, offset) = in_viewed_value.unwrap_or_else(|| (operand, flatten(&index, shape)));
        Matrix { value, dtype: block[value].ty.dtype, outer, depth, offset, quantized: None }
    }
}
