//! Stores each constant weight in the panels that the GEMM reads.
//!
//! The packed weight is an ordinary constant of shape `[panels, depth, PANEL]`, and the old one becomes a
//! view of it. So it is stored once whatever else reads it, and nothing downstream needs to be told.

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::base::{Array, Buffer, DType, Element, Expr, Result, inverse_order, with_element};
use crate::eager::evaluate;
use crate::graph::{Block, ConstantId, Graph, Node, NodeId, Op, Shape, Type};
use crate::runtime::PANEL;

struct Packed {
    panels: Array,
    columns: usize,
    /// The views that lead from the weight as a matrix back to the constant that it was.
    undo: Vec<(Op, Shape)>,
}

/// Returns whether anything was packed.
pub(super) fn pack_weights(graph: &mut Graph) -> Result<bool> {
    let mut packed: FxHashMap<NodeId, Packed> = FxHashMap::default();
    for (_, node) in graph.body.iter() {
        if node.op == Op::Contract
            && node.ty.dtype == DType::F32
            && node.ty.rank() == 2
            && let Some((constant, views)) = weight_of(&graph.body, node.inputs[1])
            && !packed.contains_key(&constant)
        {
            packed.extend(pack(graph, constant, &views)?.map(|weight| (constant, weight)));
        }
    }
    let changed = !packed.is_empty();
    graph.body = graph.body.rewrite(|block, id, node| {
        let Some(weight) = packed.remove(&id) else { return Some(block.push(node)) };
        let (op, ty) = (Op::Constant(ConstantId::new(graph.constants.len())), Type::of(&weight.panels));
        graph.constants.push(weight.panels.clone());
        let panels = block.push(Node { op, ty, ..node });
        let views = unpack(&weight).into_iter().chain(weight.undo);
        Some(views.fold(panels, |input, (op, shape)| block.push_view(op, input, shape)))
    });
    Ok(changed)
}

/// The constant that `matrix` rearranges, and the views that do it, in order.
fn weight_of(block: &Block, mut matrix: NodeId) -> Option<(NodeId, Vec<&Node>)> {
    let mut views = Vec::new();
    let mut widened = false;
    loop {
        let node = &block[matrix];
        match node.op {
            Op::Constant(_) => return Some((matrix, views)),
            Op::Permute(_) | Op::Reshape(_) if node.ty.shape.iter().all(|size| size.as_const().is_some()) => {
                views.insert(0, node)
            }
            Op::Cast(_) if !widened && block[node.inputs[0]].ty.dtype.widened() == DType::F32 => widened = true,
            _ => return None,
        }
        matrix = node.inputs[0];
    }
}

fn pack(graph: &Graph, constant: NodeId, views: &[&Node]) -> Result<Option<Packed>> {
    let Op::Constant(id) = graph.body[constant].op else { unreachable!("`weight_of` ends at a constant") };
    let stored = &graph.constants[id.index()];
    let in_panels = matches!(stored.shape(), [_, _, PANEL])
        && views.first().is_some_and(|view| view.op == Op::Permute(vec![1, 0, 2]));
    if in_panels || stored.len() == 0 {
        return Ok(None);
    }
    let matrix = views.iter().try_fold(stored.clone(), |value, view| evaluate(&view.op, &[&value], &view.ty, &[]))?;
    let columns = matrix.shape()[1];
    // Padding would more than double a weight this narrow.
    if columns < PANEL / 2 {
        return Ok(None);
    }
    let undo = views.iter().rev().map(|view| {
        let before = graph.body[view.inputs[0]].ty.shape.clone();
        match &view.op {
            Op::Permute(order) => (Op::Permute(inverse_order(order)), before),
            _ => (Op::Reshape(before.clone()), before),
        }
    });
    let panels = with_element!(matrix.dtype(), T => to_panels::<T>(&matrix))?;
    Ok(Some(Packed { panels, columns, undo: undo.collect() }))
}

fn to_panels<T: Element>(matrix: &Array) -> Result<Array> {
    let view = matrix.view::<T>().into_dimensionality::<ndarray::Ix2>().expect("a weight is a matrix");
    let (depth, columns) = view.dim();
    let shape = smallvec![columns.div_ceil(PANEL), depth, PANEL];
    let count = columns.next_multiple_of(PANEL) * depth;
    // SAFETY: the loops below write each of the `count` elements, once.
    unsafe {
        let buffer = Buffer::long_lived(count * size_of::<T>())?;
        let mut out = buffer.as_ptr().cast::<T>();
        for first in (0..columns).step_by(PANEL) {
            for row in 0..depth {
                for column in first..first + PANEL {
                    out.write(view.get((row, column)).copied().unwrap_or(crate::base::Scalar::Int(0).to()));
                    out = out.add(1);
                }
            }
        }
        Ok(Array::from_buffer(T::DTYPE, shape, buffer))
    }
}

/// The views that read the panels as the plain matrix.
fn unpack(weight: &Packed) -> [(Op, Shape); 3] {
    let &[panels, depth, _] = weight.panels.shape() else { unreachable!("panels have three axes") };
    let shape = |sizes: &[usize]| -> Shape { sizes.iter().map(|&size| size.into()).collect() };
    let padded = shape(&[depth, panels * PANEL]);
    [
        (Op::Permute(vec![1, 0, 2]), shape(&[depth, panels, PANEL])),
        (Op::Reshape(padded.clone()), padded),
        (
            Op::Slice { axis: 1, start: Expr::ZERO, len: weight.columns.into(), step: 1 },
            shape(&[depth, weight.columns]),
        ),
    ]
}
