//! Stores each constant weight in the panels that the GEMM reads.
//!
//! The packed weight is an ordinary constant of shape `[panels, depth, PANEL]`, and the old one becomes a
//! view of it. So it is stored once whatever else reads it, and nothing downstream needs to be told. One of bf16 has the
//! shape `[panels, depth / 2, PANEL, 2]`, since a pair widens with a shift and a mask, or is multiplied as it is.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::base::{Array, Buffer, DType, Element, Expr, LINE, Result, Sizes, inverse_order, with_element};
use crate::eager::evaluate;
use crate::graph::{Block, ConstantId, Graph, Node, NodeId, Op, Shape, Type};
use crate::program::cpu::PANEL;

struct Packed {
    panels: Array,
    columns: usize,
    /// The views that lead from the weight as a matrix back to the constant that it was.
    undo: Vec<(Op, Shape)>,
}

/// Returns whether anything was packed.
pub(super) fn pack_weights(graph: &mut Graph) -> Result<bool> {
    let mut weights: BTreeMap<ConstantId, (&Block, Vec<&Node>)> = BTreeMap::new();
    graph.body.each_block(&mut |block| {
        let products = block
            .nodes
            .iter()
            .filter(|node| matches!(node.op, Op::Contract(_)) && node.ty.dtype == DType::F32 && node.ty.rank() == 2);
        for (constant, views) in products.filter_map(|product| weight_of(block, product.inputs[1])) {
            weights.entry(constant).or_insert((block, views));
        }
    });
    let mut matrices = Vec::new();
    for (id, (block, views)) in weights {
        matrices.extend(
            as_matrix(&graph.constants[id.index()], &views)?.map(|matrix| (id, matrix, undoing(block, &views))),
        );
    }
    // In one buffer even small weights lie on huge pages, and what is prefetched past the end of one is the next.
    let bytes = |matrix: &Array| {
        (panel_shape(matrix).iter().product::<usize>() * matrix.dtype().size_in_bytes()).next_multiple_of(LINE)
    };
    // SAFETY: the whole is never read, and each part only once it is written.
    let buffer = unsafe { Buffer::long_lived(matrices.iter().map(|(_, matrix, _)| bytes(matrix)).sum())? };
    let (mut packed, mut start) = (FxHashMap::<ConstantId, Packed>::default(), 0);
    for (id, matrix, undo) in matrices {
        // SAFETY: the buffer has room for it there, and nothing else uses that room.
        let panels = with_element!(matrix.dtype(), T => unsafe { to_panels::<T>(&matrix, &buffer, start) });
        packed.insert(id, Packed { panels, columns: matrix.shape()[1], undo });
        start += bytes(&matrix);
    }
    packed.iter().for_each(|(id, weight)| graph.constants[id.index()] = weight.panels.clone());
    graph.body.change_each_block(&mut |original| {
        *original = original.rewrite(|block, _, node| {
            let Some(weight) = (if let Op::Constant(id) = node.op { packed.get(&id) } else { None }) else {
                return Some(block.push(node));
            };
            let panels = block.push(Node { ty: Type::of(&weight.panels), ..node });
            let views = unpack(weight).into_iter().chain(weight.undo.clone());
            Some(views.fold(panels, |input, (op, shape)| block.push_view(op, input, shape)))
        });
    });
    Ok(!packed.is_empty())
}

/// The constant that `matrix` rearranges, and the views that do it, in order.
fn weight_of(block: &Block, mut matrix: NodeId) -> Option<(ConstantId, Vec<&Node>)> {
    let mut views = Vec::new();
    let mut widened = false;
    loop {
        let node = &block[matrix];
        match node.op {
            Op::Constant(id) => return Some((id, views)),
            Op::Permute(_) | Op::Reshape(_) if node.ty.shape.iter().all(|size| size.as_const().is_some()) => {
                views.insert(0, node)
            }
            Op::Cast(_) if !widened && block[node.inputs[0]].ty.dtype.widened() == DType::F32 => widened = true,
            _ => return None,
        }
        matrix = node.inputs[0];
    }
}

/// The weight as the product sees it, if it is worth packing.
fn as_matrix(stored: &Array, views: &[&Node]) -> Result<Option<Array>> {
    let in_panels = matches!(stored.shape(), [_, _, PANEL] | [_, _, PANEL, 2])
        && views.first().is_some_and(|view| view.op == Op::Permute(depth_first(stored)));
    if in_panels || stored.len() == 0 {
        return Ok(None);
    }
    let matrix = views.iter().try_fold(stored.clone(), |value, view| evaluate(&view.op, &[&value], &view.ty, &[]))?;
    // Padding would more than double a narrower weight.
    Ok((matrix.shape()[1] >= PANEL / 2).then_some(matrix))
}

fn undoing(block: &Block, views: &[&Node]) -> Vec<(Op, Shape)> {
    let undo = views.iter().rev().map(|view| {
        let before = block[view.inputs[0]].ty.shape.clone();
        match &view.op {
            Op::Permute(order) => (Op::Permute(inverse_order(order)), before),
            _ => (Op::Reshape(before.clone()), before),
        }
    });
    undo.collect()
}

fn panel_shape(matrix: &Array) -> Sizes {
    let (depth, panels) = (matrix.shape()[0], matrix.shape()[1].div_ceil(PANEL));
    let in_pairs = matrix.dtype() == DType::BF16 && depth.is_multiple_of(2);
    if in_pairs { smallvec![panels, depth / 2, PANEL, 2] } else { smallvec![panels, depth, PANEL] }
}

/// # Safety
/// From `start` on, `buffer` must have aligned room for the panels, which nothing else uses.
unsafe fn to_panels<T: Element>(matrix: &Array, buffer: &Buffer, start: usize) -> Array {
    let view = matrix.view::<T>().into_dimensionality::<ndarray::Ix2>().expect("a weight is a matrix");
    let ((depth, columns), shape) = (view.dim(), panel_shape(matrix));
    // The rows that are interleaved are `1 << together`.
    let (down, across, together) = (view.strides()[0], view.strides()[1], shape.len() - 3);
    // SAFETY: the loops read elements of the matrix, and write each element of the panels.
    unsafe {
        for first in (0..columns).step_by(PANEL) {
            let (filled, panel) =
                (PANEL.min(columns - first), buffer.as_ptr().add(start).cast::<T>().add(first * depth));
            if filled < PANEL {
                panel.write_bytes(0, depth * PANEL);
            }
            for row in 0..depth {
                let source = view.as_ptr().offset(row as isize * down + first as isize * across);
                let out = panel.add((row & !together) * PANEL + (row & together));
                (0..filled)
                    .for_each(|column| out.add(column << together).write(*source.offset(column as isize * across)));
            }
        }
        let bytes = shape.iter().product::<usize>() * size_of::<T>();
        Array::from_buffer(T::DTYPE, shape, buffer.part(start..start + bytes))
    }
}

/// The order of a packed weight's axes in which its depth comes before its columns.
fn depth_first(panels: &Array) -> Vec<usize> {
    if panels.shape().len() == 3 { vec![1, 0, 2] } else { vec![1, 3, 0, 2] }
}

/// The views that read the panels as the plain matrix.
fn unpack(weight: &Packed) -> [(Op, Shape); 3] {
    let (sizes, order) = (weight.panels.shape(), depth_first(&weight.panels));
    let (permuted, columns) = (order.iter().map(|&axis| sizes[axis].into()).collect(), sizes[0] * PANEL);
    let matrix = |width: usize| -> Shape { smallvec![(weight.panels.len() / columns).into(), width.into()] };
    [
        (Op::Permute(order), permuted),
        (Op::Reshape(matrix(columns)), matrix(columns)),
        (Op::Slice { axis: 1, start: Expr::ZERO, len: weight.columns.into(), step: 1 }, matrix(weight.columns)),
    ]
}
