//! Stores each constant weight in the panels that the GEMM reads.
//!
//! The packed weight is an ordinary constant of shape `[panels, depth, PANEL]`, and the old one becomes a
//! view of it. So it is stored once whatever else reads it, and nothing downstream needs to be told.

use std::collections::BTreeMap;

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
    let mut weights: BTreeMap<ConstantId, (&Block, Vec<&Node>)> = BTreeMap::new();
    graph.body.each_block(&mut |block| {
        let products = block
            .nodes
            .iter()
            .filter(|node| node.op == Op::Contract && node.ty.dtype == DType::F32 && node.ty.rank() == 2);
        for (constant, views) in products.filter_map(|product| weight_of(block, product.inputs[1])) {
            weights.entry(constant).or_insert((block, views));
        }
    });
    let mut packed: FxHashMap<ConstantId, Packed> = FxHashMap::default();
    for (id, (block, views)) in weights {
        packed.extend(pack(&graph.constants[id.index()], block, &views)?.map(|weight| (id, weight)));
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

fn pack(stored: &Array, block: &Block, views: &[&Node]) -> Result<Option<Packed>> {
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
        let before = block[view.inputs[0]].ty.shape.clone();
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
    let (down, across) = (view.strides()[0], view.strides()[1]);
    // SAFETY: the loops read elements of the matrix, and write each of the `count` elements.
    unsafe {
        let buffer = Buffer::long_lived(count * size_of::<T>())?;
        let mut out = buffer.as_ptr().cast::<T>();
        for first in (0..columns).step_by(PANEL) {
            let filled = PANEL.min(columns - first);
            for row in 0..depth {
                let source = view.as_ptr().offset(row as isize * down + first as isize * across);
                (0..filled).for_each(|column| out.add(column).write(*source.offset(column as isize * across)));
                out.add(filled).write_bytes(0, PANEL - filled);
                out = out.add(PANEL);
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
