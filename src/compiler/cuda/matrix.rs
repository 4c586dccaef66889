//! Finds a contraction's operands inside stored values. Any map of indices will do, so the windows of a convolution are
//! read in the image itself.

use super::chunks::{CHUNK_BYTES, LANE, aligned_run, dividing, in_chunks};
use crate::base::{DType, Expr, Scalar, Symbol};
use crate::compiler::fuse::index::{Index, behind_views, flatten, index_behind_views, unflatten};
use crate::compiler::fuse::{Widened, behind_reshapes};
use crate::graph::{Block, Node, NodeId, Op, Precision};

/// The position in the batch, along the rows of a left operand or the columns of a right one, and along the depth.
pub(super) const BATCH: Symbol = Symbol::Loop(3);
pub(super) const OUTER: Symbol = Symbol::Loop(4);
pub(super) const DEPTH: Symbol = Symbol::Loop(5);

/// An operand that is padded more often than a volume is, is copied.
const MOST_PADS: usize = 3;

/// A batch of operands. Left and right ones look alike: each has an outer axis and the depth.
#[derive(Clone)]
pub(super) struct Matrix {
    pub value: NodeId,
    pub dtype: DType,
    pub outer: Expr,
    pub depth: Expr,
    /// In terms of [`BATCH`], [`OUTER`] and [`DEPTH`].
    pub offset: Expr,
    /// An element is zero, and its offset means nothing, where any of these is negative. They are the margins of a padded
    /// image.
    pub margins: Vec<Expr>,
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

    /// Its row among those, in terms of [`BATCH`] and [`OUTER`].
    pub fn row(&self) -> Expr {
        Expr::index(BATCH, &self.batch) * &self.left.outer + Expr::index(OUTER, &self.left.outer)
    }

    pub fn has_margins(&self) -> bool {
        !self.left.margins.is_empty() || !self.right.margins.is_empty()
    }

    pub fn flops(&self) -> Expr {
        self.rows() * &self.right.outer * &self.left.depth * 2
    }
}

impl Matrix {
    /// Its size along [`OUTER`] or [`DEPTH`].
    pub fn size(&self, axis: Symbol) -> &Expr {
        if axis == DEPTH { &self.depth } else { &self.outer }
    }

    /// An expression in its positions, with `axis` counted in chunks of this `width`.
    pub fn chunked(&self, expr: &Expr, axis: Symbol, width: i64) -> Expr {
        expr.substitute(&|symbol| (symbol == axis).then(|| in_chunks(axis, self.size(axis), width)))
    }

    /// The `most` elements along an `axis` that make chunks which are whole and contiguous, and lie across no margin's end.
    pub fn widest_chunk(&self, axis: Symbol, most: i64) -> i64 {
        let is_whole = |&width: &i64| {
            aligned_run(&self.chunked(&self.offset, axis, width), width) == width
                && !self.margins.iter().any(|margin| self.chunked(margin, axis, width).mentions(LANE))
        };
        let widths = std::iter::successors(Some(dividing(self.size(axis), most)), |width| Some(width / 2));
        widths.take_while(|&width| width > 1).find(is_whole).unwrap_or(1)
    }

    /// The axis along which it is best read, and the widest chunk there.
    pub fn best_chunks(&self, most: i64) -> (Symbol, i64) {
        let is_contiguous = |axis| matches!(self.offset.affine_in(axis), Some((_, Expr::ONE)));
        let choices = [OUTER, DEPTH].map(|axis| (axis, self.widest_chunk(axis, most)));
        choices.into_iter().max_by_key(|&(axis, width)| (width, is_contiguous(axis))).expect("there are two axes")
    }

    /// Whether it can be read by the widest accesses.
    pub fn has_full_chunks(&self) -> bool {
        let most = CHUNK_BYTES / self.dtype.size_in_bytes() as i64;
        self.best_chunks(most).1 == most
    }

    /// Where each matrix starts, and the stride of its lines, if it is a plain matrix whose lines run `along` this axis
    /// and start at multiples of 16 bytes.
    pub fn as_strided(&self, along: Symbol) -> Option<(Expr, Expr)> {
        let (rest, Expr::ONE) = self.offset.affine_in(along)? else { return None };
        let (origin, stride) = rest.affine_in(other_axis(along))?;
        let unit = Expr::Const(CHUNK_BYTES / self.dtype.size_in_bytes() as i64);
        let is_plain = self.quantized.is_none() && self.margins.is_empty() && stride.has_only_sizes();
        let is_aligned = stride.range().0 > 0 && [&origin, &stride].iter().all(|own| own.div_exact(&unit).is_some());
        (is_plain && is_aligned).then_some((origin, stride))
    }

    pub fn is_strided(&self) -> bool {
        [DEPTH, OUTER].into_iter().any(|along| self.as_strided(along).is_some())
    }

    pub fn of(block: &Block, operand: NodeId, is_right: bool) -> Matrix {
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
                margins: Vec::new(),
                quantized: Some(Quantized { widened, index }),
            };
        }
        let within = |(value, offset, margins): (NodeId, Expr, Vec<Expr>)| {
            let (dtype, outer, depth) = (block[value].ty.dtype, outer.clone(), depth.clone());
            Matrix { value, dtype, outer, depth, offset, margins, quantized: None }
        };
        let viewed = behind_views(block, operand, index.clone(), false).filter(|(_, offset)| offset.is_well_formed());
        let (value, offset) = viewed.unwrap_or_else(|| (operand, flatten(&index, shape)));
        let viewed = within((value, offset, Vec::new()));
        if matches!(block[value].op, Op::Pad { .. }) {
            // Padding costs a few instructions for each access, which only the widest can afford.
            return behind_margins(block, operand, index).map(within).filter(Matrix::has_full_chunks).unwrap_or(viewed);
        }
        // The kernel that computes the elements can as well write them in the order that makes a plain matrix.
        let permuted = behind_reshapes(block, operand);
        let is_computed = block[value].op.is_elementwise() && block[value].ty.count() == block[permuted].ty.count();
        if is_computed && keeps_rows_whole(&block[permuted]) && !viewed.is_strided() {
            let dense = within((permuted, flatten(&index, shape), Vec::new()));
            return if dense.is_strided() { dense } else { viewed };
        }
        viewed
    }
}

/// The axis of a matrix that is not `axis`.
pub(super) fn other_axis(axis: Symbol) -> Symbol {
    if axis == DEPTH { OUTER } else { DEPTH }
}

/// Whether the node is a permute that leaves a long last axis where it is.
fn keeps_rows_whole(node: &Node) -> bool {
    matches!(&node.op, Op::Permute(order) if order.last() == Some(&(order.len() - 1)))
        && node.ty.shape.last() != Some(&Expr::ONE)
}

/// The value that `id` views and pads with zeros, the offset of `index` in it, and what is negative in the padding.
fn behind_margins(block: &Block, id: NodeId, index: Index) -> Option<(NodeId, Expr, Vec<Expr>)> {
    let (mut found, mut margins) = (index_behind_views(block, id, index, false)?, Vec::new());
    for _ in 0..MOST_PADS {
        let node = &block[found.0];
        let Op::Pad { axis, ref before, fill, .. } = node.op else { break };
        let (source, mut index) = (node.inputs[0], found.1.clone());
        if fill != Scalar::float(0.0) || block[source].ty.count().range().0 == 0 {
            break;
        }
        index[axis] = &index[axis] - before;
        let ends = [index[axis].clone(), &block[source].ty.shape[axis] - 1 - &index[axis]];
        let Some(further) = index_behind_views(block, source, index, false) else { break };
        margins.extend(ends.into_iter().filter(|end| !end.is_non_negative()));
        found = further;
    }
    let offset = flatten(&found.1, &block[found.0].ty.shape);
    (offset.is_well_formed() && margins.iter().all(Expr::is_well_formed)).then_some((found.0, offset, margins))
}
