//! Packs each constant weight in the panels that the GEMM reads. The graph's nodes stay as they are.
//!
//! The panels replace the plain constant, and whatever else reads it does so through views of them. So a tied embedding
//! is held once.

use std::collections::BTreeMap;

use smallvec::smallvec;

use super::shared_panels;
use crate::base::observe::stage;
use crate::base::{DType, Expr, PANEL, Panels, Result, Sizes};
use crate::graph::{Block, Constant, ConstantId, Graph, Node, NodeId, Op, Packed, Shape, Type, View};

/// Padding would more than double a weight with fewer columns.
const FEWEST_COLUMNS: usize = PANEL / 2;
/// A longer way from a product to its constant is not followed, which keeps the search linear.
const MOST_VIEWS: usize = 32;

/// The right-hand matrix of a product, as views of a constant.
pub(super) struct Weight {
    pub constant: ConstantId,
    /// None of them changes nothing, or follows another of its kind.
    pub views: Vec<View>,
}

/// Packs each constant that a product multiplies by, for the first such product. Every other constant ends up dense.
pub(super) fn pack_weights(mut graph: Graph) -> Result<Graph> {
    let _stage = stage!("pack");
    let mut wanted: BTreeMap<ConstantId, Vec<View>> = BTreeMap::new();
    graph.body.each_block(&mut |block| {
        for Weight { constant, views } in block.nodes.iter().filter_map(|node| Weight::of(block, node)) {
            wanted.entry(constant).or_insert(views);
        }
    });

    let (mut to_pack, mut matrices) = (Vec::new(), Vec::new());
    for (number, constant) in graph.constants.iter_mut().enumerate() {
        let views = wanted.remove(&ConstantId::new(number));
        // A graph that was loaded has its weights packed already.
        if constant.as_packed().map(Packed::views) == views.as_deref() {
            continue;
        }
        let value = constant.value()?;
        match views {
            None => *constant = Constant::Dense(value.to_dense()?),
            Some(views) => {
                let shape = Sizes::from(value.shape());
                matrices.push(View::apply_all(&views, value)?);
                to_pack.push((constant, shape, views));
            }
        }
    }
    for ((constant, shape, views), panels) in to_pack.into_iter().zip(shared_panels::of(&matrices)?) {
        *constant = Constant::Packed(Packed::new(shape, views, panels));
    }
    Ok(graph)
}

impl Weight {
    /// The weight of `product`, if that is a product for the GEMM whose matrices on the right are all one rearranged
    /// constant, and the constant is worth packing.
    pub fn of(block: &Block, product: &Node) -> Option<Weight> {
        if !matches!(product.op, Op::Contract(_)) || product.ty.dtype != DType::F32 {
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
                Op::Cast(DType::F32) if Panels::accept(block[node.inputs[0]].ty.dtype) => {}
                _ => return Some((Weight::behind(block, node, View::Permute(order.into()))?, corner)),
            }
            node = &block[node.inputs[0]];
        }
        None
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
                // The GEMM widens halves itself.
                Op::Cast(DType::F32) if Panels::accept(block[node.inputs[0]].ty.dtype) => {}
                _ => return None,
            }
            node = &block[node.inputs[0]];
        }
        None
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

/// The nodes that stand for a packed constant.
pub(super) struct Unpacked {
    /// The constant as it is stored.
    pub panels: NodeId,
    /// The view of that which has the constant's own type.
    pub value: NodeId,
}

/// Adds the node `constant`, which is `packed`, to `block` as views of its panels.
pub(super) fn push_unpacked(block: &mut Block, constant: Node, packed: &Packed) -> Unpacked {
    let stored = packed.panels();
    let (rows, columns) = (stored.rows(), stored.columns());
    let panels = block.push(Node { ty: Type::of(stored.array()), ..constant });

    let padded_matrix = smallvec![rows, columns.next_multiple_of(PANEL)];
    let to_padded = [View::Permute(stored.row_major_order().into()), View::Reshape(padded_matrix)];
    let mut value = push_views(block, panels, &to_padded);
    if !columns.is_multiple_of(PANEL) {
        let without_padding = Op::Slice { axis: 1, start: Expr::ZERO, len: columns.into(), step: 1 };
        value = block.push_view(without_padding, value, smallvec![rows.into(), columns.into()]);
    }
    Unpacked { panels, value: push_views(block, value, &packed.views_back()) }
}

fn push_views(block: &mut Block, mut value: NodeId, views: &[View]) -> NodeId {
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
