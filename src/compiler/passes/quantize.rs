//! Stores a graph's constant weights in blocks, for those who ask. The graph shows along which axes each one is summed, so
//! a weight gets its blocks along those, whatever its own order of axes.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::dead_code;
use crate::base::{Blocked, DType, ErrorKind, Quantization, Result};
use crate::compiler::fuse::{Weight, push_views};
use crate::graph::{Block, Constant, ConstantId, Graph, Node, NodeId, Op, Type, View};
use crate::tensor::quantized_words;

/// A table that is only looked up is quantized if its rows are longer than this. A narrower one is more likely to hold the
/// angles of rotary positions than embeddings.
const NARROW_TABLE: usize = 256;

/// A constant in its new form.
struct Replacement {
    words: ConstantId,
    blocked: Blocked,
    /// What leads from the matrix back to the constant.
    views: Vec<View>,
}

/// Quantizes each large constant that only products and lookups read. A table that no product reads gains no speed by fewer
/// bits, and so gets 8.
pub(crate) fn quantize_weights(graph: &mut Graph, quantization: Quantization) -> Result<()> {
    let mut replacements = FxHashMap::default();
    for (id, views) in candidates(graph) {
        let (constant, is_multiplied) = (&graph.constants[id.index()], views.is_some());
        let (views, value) = (views.unwrap_or_default(), constant.value()?);
        let matrix = View::apply_all(&views, value.to_host()?)?;
        let &[rows, depth] = matrix.shape() else { continue };
        if !Blocked::is_worthwhile(rows, depth) || !is_multiplied && depth <= NARROW_TABLE {
            continue;
        }
        let blocked =
            Blocked { quantization: if is_multiplied { quantization } else { Quantization::Q8_0 }, rows, depth };
        let words = match quantized_words(&matrix, blocked) {
            // A table with huge or infinite values is a mask.
            Err(error) if !is_multiplied && error.kind() == ErrorKind::Argument => continue,
            words => words.map_err(|error| error.about(format_args!("a weight of {:?}", value.shape())))?,
        };
        graph.constants.push(Constant::Dense(value.device().receive(&words)?));
        let (words, views) = (ConstantId::new(graph.constants.len() - 1), View::undoing(&views, value.shape()));
        replacements.insert(id, Replacement { words, blocked, views });
    }
    let constants = &graph.constants;
    graph.body.change_each_block(&mut |block| *block = with_replacements(block, &replacements, constants));
    dead_code::remove(graph);
    Ok(())
}

/// The floats that only products and lookups of rows read. One that a product multiplies by has the views that make it a
/// matrix with the depth along its rows.
fn candidates(graph: &Graph) -> BTreeMap<ConstantId, Option<Vec<View>>> {
    let (mut found, mut needed_whole) = (BTreeMap::new(), FxHashSet::default());
    graph.body.each_block(&mut |block| {
        // For each node, the constant that it is, or that it rearranges or widens.
        let mut roots: Vec<Option<ConstantId>> = Vec::with_capacity(block.nodes.len());
        for node in &block.nodes {
            let mut root = None;
            match node.op {
                Op::Constant(constant) if node.ty.dtype.widened() == DType::F32 => root = Some(constant),
                _ if node.op.is_view() || node.op == Op::Cast(DType::F32) => root = roots[node.inputs[0].index()],
                Op::Gather { axis: 0 } if let Some(table) = roots[node.inputs[0].index()] => {
                    found.entry(table).or_insert(None);
                }
                _ if let Some(weight) = Weight::of(block, node) => {
                    let views = weight.views_to_transpose(graph.constants[weight.constant.index()].shape());
                    found.entry(weight.constant).or_insert(None).get_or_insert(views);
                    needed_whole.extend(roots[node.inputs[0].index()]);
                }
                _ => needed_whole.extend(node.inputs.iter().filter_map(|input| roots[input.index()])),
            }
            roots.push(root);
        }
        needed_whole.extend(block.outputs.iter().filter_map(|output| roots[output.index()]));
    });
    found.retain(|constant, _| !needed_whole.contains(constant));
    found
}

fn with_replacements(
    original: &Block,
    replacements: &FxHashMap<ConstantId, Replacement>,
    constants: &[Constant],
) -> Block {
    // For each node that is a replaced half or a view of one, the same values before they are rounded to halves again.
    let mut unrounded: FxHashMap<NodeId, NodeId> = FxHashMap::default();
    original.rewrite(|block, _, node| {
        let wide_input = node.inputs.first().and_then(|input| unrounded.get(input)).copied();
        let as_f32 = Type { dtype: DType::F32, ..node.ty.clone() };
        let wide = match (&node.op, wide_input) {
            (Op::Constant(id), _) if let Some(Replacement { words, blocked, views }) = replacements.get(id) => {
                let words =
                    block.push(Node { op: Op::Constant(*words), ty: constants[words.index()].ty(), ..node.clone() });
                let ty = Type { dtype: DType::F32, shape: smallvec![blocked.rows.into(), blocked.depth.into()] };
                let matrix = block.push(Node { op: Op::Widen(*blocked), inputs: smallvec![words], ty, ..node.clone() });
                push_views(block, matrix, views)
            }
            (Op::Cast(DType::F32), Some(wide)) => wide,
            (op, Some(wide)) if op.is_view() => {
                block.push(Node { inputs: smallvec![wide], ty: as_f32, ..node.clone() })
            }
            _ => return Some(block.push(node)),
        };
        if node.ty.dtype == DType::F32 {
            return Some(wide);
        }
        let half = block.push(Node { op: Op::Cast(node.ty.dtype), inputs: smallvec![wide], ..node });
        unrounded.insert(half, wide);
        Some(half)
    })
}
