//! Packs each constant weight in the panels that the GEMM reads. The graph's nodes stay as they are.
//!
//! The panels replace the plain constant, and whatever else reads it does so through views of them. So a tied embedding
//! is held once.

use std::collections::BTreeMap;

use super::depthwise::Depthwise;
use super::{quantized, shared_panels};
use crate::base::observe::stage;
use crate::base::{Expr, Result, Sizes};
use crate::compiler::fuse::{Weight, push_views};
use crate::graph::{Block, Constant, ConstantId, Graph, Node, NodeId, Op, Packed, Type, View};

/// Packs each constant that a product multiplies by, for the first such product. Every other constant ends up dense.
pub(super) fn pack_weights(mut graph: Graph) -> Result<Graph> {
    let _stage = stage!("pack");
    graph.fetch_constants()?;
    let mut wanted: BTreeMap<ConstantId, Vec<View>> = BTreeMap::new();
    graph.body.each_block(&mut |block| {
        for Weight { constant, views } in block.nodes.iter().filter_map(|node| weight_of(block, node)) {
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

/// The weight that is worth packing for `node`, if it has one.
pub(super) fn weight_of(block: &Block, node: &Node) -> Option<Weight> {
    Weight::of(block, node)
        .or_else(|| quantized::weight_of_bytes(block, node))
        .or_else(|| Depthwise::of(block, node)?.weight(block))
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
    let panels = block.push(Node { ty: Type::of(stored.array()), ..constant });

    let to_padded = [View::Permute(stored.row_major_order().into()), View::Reshape(stored.padded()[..].into())];
    let mut value = push_views(block, panels, &to_padded);
    for (axis, len) in [stored.rows(), stored.columns()].into_iter().enumerate() {
        if len != stored.padded()[axis] {
            let mut shape = block[value].ty.shape.clone();
            shape[axis] = len.into();
            value = block.push_view(Op::Slice { axis, start: Expr::ZERO, len: len.into(), step: 1 }, value, shape);
        }
    }
    Unpacked { panels, value: push_views(block, value, &packed.views_back()) }
}
