//! Views as maps of indices.

use crate::base::{DType, Expr, Symbol};
use crate::graph::{BinaryOp, Block, Node, NodeId, Op, Shape};

/// The loop over a kernel's rows.
pub(crate) const ROW: Symbol = Symbol::Loop(0);
/// The loop along a row.
pub(crate) const COLUMN: Symbol = Symbol::Loop(1);

/// One position for each axis.
pub(crate) type Index = Shape;

/// The index at which loop `i` counts through axis `i`.
pub(crate) fn counters(shape: &[Expr]) -> Index {
    (0..).zip(shape).map(|(axis, size)| Expr::index(Symbol::Loop(axis), size)).collect()
}

/// The row-major offset of `index`.
pub(crate) fn flatten(index: &[Expr], shape: &[Expr]) -> Expr {
    index.iter().zip(shape).fold(Expr::ZERO, |offset, (position, size)| offset * size + position)
}

/// The index at a row-major offset. Flattening it again gives `offset` itself, since its terms telescope.
pub(crate) fn unflatten(offset: &Expr, shape: &[Expr]) -> Index {
    let mut index = Index::new();
    let mut outer = Expr::ZERO;
    for axis in 0..shape.len() {
        // Axes of size 1 in front would divide by the whole size, which only bounds could show to be 0.
        let leading_one = outer == Expr::ZERO && shape[..=axis].iter().all(|size| *size == Expr::ONE);
        let through = if leading_one { Expr::ZERO } else { offset.div_floor(&Expr::product(&shape[axis + 1..])) };
        index.push(&through - outer * &shape[axis]);
        outer = through;
    }
    index
}

/// The index of each operand that an unrolled reduction folds into its element `index`.
pub(crate) fn along_axis(block: &Block, node: &Node, axis: usize, index: &Index) -> impl Iterator<Item = Index> {
    let depth = block[node.inputs[0]].ty.shape[axis].as_const().expect("only a fixed depth is unrolled");
    (0..depth).map(move |position| {
        let mut found = index.clone();
        found[axis] = Expr::Const(position);
        found
    })
}

/// Where in its operand the view finds its element `index`. The margin of a pad finds the nearest edge.
pub(crate) fn through_view(block: &Block, view: &Node, index: &[Expr]) -> Index {
    let source = &block[view.inputs[0]].ty.shape;
    let mut found = Index::from(index);
    match &view.op {
        Op::Reshape(shape) => return through_reshape(index, shape, source),
        Op::Permute(order) => {
            for (&axis, position) in order.iter().zip(index) {
                found[axis] = position.clone();
            }
        }
        Op::Broadcast(_) => {
            for (position, size) in found.iter_mut().zip(source) {
                if *size == Expr::ONE {
                    *position = Expr::ZERO;
                }
            }
        }
        Op::Slice { axis, start, step, .. } => found[*axis] = start + &index[*axis] * *step,
        Op::Window { axis, step, dilation, .. } => {
            let within = found.remove(axis + 1);
            found[*axis] = &index[*axis] * *step + within * *dilation;
        }
        Op::Pad { axis, before, .. } => {
            found[*axis] = (&index[*axis] - before).greater(&Expr::ZERO).lesser(&(&source[*axis] - 1))
        }
        _ => unreachable!("the node is a view"),
    }
    found
}

/// Runs of axes with equal products are mapped apart, so an axis that the reshape leaves alone keeps its index.
pub(super) fn through_reshape(index: &[Expr], shape: &[Expr], source: &[Expr]) -> Index {
    let mut found = Index::new();
    let mut start = 0;
    for end in 1..=shape.len() {
        let (count, rest) = (Expr::product(&shape[start..end]), &source[found.len()..]);
        if let Some(taken) = (0..=rest.len()).find(|&taken| Expr::product(&rest[..taken]) == count) {
            found.extend(unflatten(&flatten(&index[start..end], &shape[start..end]), &rest[..taken]));
            start = end;
        }
    }
    found.extend(unflatten(&flatten(&index[start..], &shape[start..]), &source[found.len()..]));
    found
}

/// Whether [`through_view`] knows the op.
pub(crate) fn maps_indices(op: &Op) -> bool {
    op.is_view() || matches!(op, Op::Pad { .. })
}

/// The offset of the element at [`ROW`] and [`COLUMN`].
pub(crate) fn same_place(rows: &Expr, columns: &Expr) -> Expr {
    Expr::index(ROW, rows) * columns + Expr::index(COLUMN, columns)
}

/// An operand behind more views than this is copied.
pub(super) const MOST_VIEWS: usize = 16;

/// The value that `id` views, and the offset of `index` in it. A reader that `widens` halves itself looks
/// behind that cast too.
pub(crate) fn behind_views(block: &Block, id: NodeId, index: Index, widens: bool) -> Option<(NodeId, Expr)> {
    let (value, index) = index_behind_views(block, id, index, widens)?;
    Some((value, flatten(&index, &block[value].ty.shape)))
}

/// Like [`behind_views`], with the index in that value.
pub(crate) fn index_behind_views(
    block: &Block,
    mut id: NodeId,
    mut index: Index,
    widens: bool,
) -> Option<(NodeId, Index)> {
    for _ in 0..MOST_VIEWS {
        let node = &block[id];
        let is_half = |input: NodeId| node.ty.dtype == DType::F32 && block[input].ty.dtype.widened() == DType::F32;
        match node.op {
            Op::Cast(_) if widens && is_half(node.inputs[0]) => {}
            _ if index.iter().any(|position| position.division_depth() > 2) => return None,
            _ if node.op.is_view() => index = through_view(block, node, &index),
            _ => return Some((id, index)),
        }
        id = node.inputs[0];
    }
    None
}

/// The element of `id` at `index` as a formula, if it is a short sum or product of positions and sizes.
pub(crate) fn counted(block: &Block, id: NodeId, index: Index) -> Option<Expr> {
    /// No step of a formula may come near to where an `i64` wraps.
    const GREATEST: i64 = 1 << 61;
    const DEEPEST: usize = 4;
    fn within(block: &Block, id: NodeId, index: Index, depth: usize) -> Option<Expr> {
        let (id, offset) = behind_views(block, id, index, false).filter(|_| block[id].ty.dtype == DType::I64)?;
        let node = &block[id];
        let operand =
            |at: usize| within(block, node.inputs[at], unflatten(&offset, &node.ty.shape), depth.checked_sub(1)?);
        let formula = match &node.op {
            Op::Iota(_) => offset,
            Op::Size(size) => size.clone(),
            Op::Literal(_, number) => Expr::Const(number.to()),
            Op::Binary(BinaryOp::Add) => operand(0)? + operand(1)?,
            Op::Binary(BinaryOp::Sub) => operand(0)? - operand(1)?,
            Op::Binary(BinaryOp::Mul) => operand(0)? * operand(1)?,
            _ => return None,
        };
        let (least, most) = formula.range();
        (formula.is_well_formed() && -GREATEST < least && most < GREATEST).then_some(formula)
    }
    within(block, id, index, DEEPEST)
}

/// The first position and the step, if a gather or a scatter along `axis` has positions that only count, and that are
/// known to be in bounds.
pub(crate) fn counted_positions(block: &Block, node: &Node, axis: usize) -> Option<(Expr, Expr)> {
    let shape = &block[node.inputs[1]].ty.shape;
    let (counter, position) = behind_views(block, node.inputs[1], counters(shape), false)?;
    let Op::Iota(count) = &block[counter].op else { return None };
    let (start, step) =
        if shape[axis] == Expr::ONE { (position, Expr::ONE) } else { position.affine_in(Symbol::Loop(axis as u32))? };
    let is_inside = (&block[node.inputs[0]].ty.shape[axis] - count).is_non_negative();
    (is_inside && start.has_only_sizes() && step.has_only_sizes()).then_some((start, step))
}

/// The indices of the two operands whose products an unrolled contraction adds up in its element `index`.
pub(crate) fn along_depth(block: &Block, node: &Node, index: &Index) -> impl Iterator<Item = [Index; 2]> {
    let last = index.len() - 1;
    let depth = block[node.inputs[0]].ty.shape[last].as_const().expect("only a fixed depth is unrolled");
    (0..depth).map(move |position| {
        [last, last - 1].map(|axis| {
            let mut found = index.clone();
            found[axis] = Expr::Const(position);
            found
        })
    })
}
