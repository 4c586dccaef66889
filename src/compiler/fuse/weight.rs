//! Finds the constants that products multiply by, so that a device can hold them in a layout of its own.

use smallvec::smallvec;

use crate::base::{DType, Expr, PANEL, Sizes};
use crate::graph::{Block, ConstantId, Node, NodeId, Op, Shape, View};

/// Padding would more than double a weight with fewer columns, in panels.
const FEWEST_COLUMNS: usize = PANEL / 2;
/// A longer way from a product to its constant is not followed, which keeps the search linear.
const MOST_VIEWS: usize = 32;

/// The right-hand matrix of a product, as views of a constant.
pub(crate) struct Weight {
    pub constant: ConstantId,
    /// None of them changes nothing, or follows another of its kind.
    pub views: Vec<View>,
}

impl Weight {
    /// The weight of `product`, if that is a product of `f32` whose matrices on the right are all one rearranged
    /// constant, and the constant is worth packing.
    pub fn of(block: &Block, product: &Node) -> Option<Weight> {
        Weight::of_any_dtype(block, product).filter(|_| product.ty.dtype == DType::F32)
    }

    /// Likewise for a product of any dtype. One of `i32` may have a constant of bytes.
    pub fn of_any_dtype(block: &Block, product: &Node) -> Option<Weight> {
        if !matches!(product.op, Op::Contract(_)) {
            return None;
        }
        let mut node = &block[product.inputs[1]];
        let [.., Expr::Const(rows @ 1..), Expr::Const(columns)] = node.ty.shape[..] else { return None };
        let matrix: Sizes = smallvec![rows as usize, columns as usize];
        if matches!(node.op, Op::Broadcast(_)) {
            node = &block[node.inputs[0]];
        }
        let shape = node.ty.sizes_at(&[])?;
        let is_one_matrix = shape.ends_with(&matrix) && shape.iter().rev().skip(2).all(|&size| size == 1);
        if !is_one_matrix || matrix[1] < FEWEST_COLUMNS {
            return None;
        }
        Weight::rearranged(block, node, matrix)
    }

    /// The weight whose matrix has the elements of `node` and this shape, if that node only rearranges a constant.
    pub fn rearranged(block: &Block, node: &Node, matrix: Sizes) -> Option<Weight> {
        Weight::behind(block, node, View::Reshape(matrix))
    }

    /// The weight of which `product` reads a part, with the first row and the first column of that part. Such a product
    /// is no reason to pack a weight, but can read one that is packed for another.
    pub fn sliced_by(block: &Block, product: &Node) -> Option<(Weight, [usize; 2])> {
        if !matches!(product.op, Op::Contract(_)) || product.ty.dtype != DType::F32 || product.ty.rank() != 2 {
            return None;
        }
        // Axis `i` of the product's operand is axis `order[i]` of `node`.
        let (mut node, mut order, mut corner) = (&block[product.inputs[1]], [0, 1], [0, 0]);
        for _ in 0..MOST_VIEWS {
            match node.op {
                Op::Permute(ref own) => order = order.map(|axis| own[axis]),
                Op::Slice { axis, start: Expr::Const(start), step: 1, .. } => corner[order[axis]] += start as usize,
                Op::Cast(_) if only_widens(block, node) => {}
                _ => return Some((Weight::behind(block, node, View::Permute(order.into()))?, corner)),
            }
            node = &block[node.inputs[0]];
        }
        None
    }

    /// The fewest views that lead from the constant, which has this `shape`, to the transpose of its matrix.
    pub fn views_to_transpose(&self, shape: &[usize]) -> Vec<View> {
        simplified(shape, self.views.iter().cloned().chain([View::Permute(vec![1, 0])]))
    }

    /// The weight whose matrix is the view `last` of `node`, if that node only rearranges a constant.
    fn behind<'b>(block: &'b Block, mut node: &'b Node, last: View) -> Option<Weight> {
        // From the matrix down to the constant.
        let mut views = vec![last];
        for _ in 0..MOST_VIEWS {
            match &node.op {
                Op::Constant(constant) => {
                    let views = simplified(&node.ty.sizes_at(&[])?, views.into_iter().rev());
                    return Some(Weight { constant: *constant, views });
                }
                Op::Permute(order) => views.push(View::Permute(order.clone())),
                Op::Reshape(_) => views.push(View::Reshape(node.ty.sizes_at(&[])?)),
                Op::Cast(_) if only_widens(block, node) => {}
                _ => return None,
            }
            node = &block[node.inputs[0]];
        }
        None
    }
}

/// Whether a product that reads panels does this `cast` itself.
fn only_widens(block: &Block, cast: &Node) -> bool {
    match block[cast.inputs[0]].ty.dtype {
        DType::U8 | DType::I8 => cast.ty.dtype == DType::I32,
        source => source.widened() == DType::F32 && cast.ty.dtype == DType::F32,
    }
}

/// The fewest views that do to a value of this `shape` what the `given` ones do in turn. Views on both sides of a cast
/// may cancel, which the passes do not see.
fn simplified(shape: &[usize], given: impl Iterator<Item = View>) -> Vec<View> {
    let mut views: Vec<View> = Vec::new();
    for mut view in given {
        match (views.last(), &mut view) {
            (Some(View::Reshape(_)), View::Reshape(_)) => drop(views.pop()),
            (Some(View::Permute(first)), View::Permute(order)) => {
                *order = order.iter().map(|&axis| first[axis]).collect();
                views.pop();
            }
            _ => {}
        }
        let changes_nothing = match &view {
            View::Permute(order) => order.is_sorted(),
            View::Reshape(new) => *new == views.iter().fold(Sizes::from(shape), |shape, view| view.shape_of(&shape)),
        };
        if !changes_nothing {
            views.push(view);
        }
    }
    views
}

/// Adds the `views` of `value`, whose shape is static, and returns the last.
pub(crate) fn push_views(block: &mut Block, mut value: NodeId, views: &[View]) -> NodeId {
    for view in views {
        let before = block[value].ty.sizes_at(&[]).expect("a constant's shape is static");
        let shape: Shape = view.shape_of(&before).into_iter().map(Expr::from).collect();
        let op = match view {
            View::Permute(order) => Op::Permute(order.clone()),
            View::Reshape(_) => Op::Reshape(shape.clone()),
        };
        value = block.push_view(op, value, shape);
    }
    value
}
