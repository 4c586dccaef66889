//! Which ops give a view in PyTorch. A write to a view shows in the tensor that it is a view of.

use super::graph::Role;
use super::schema::{Argument, Graph, Node, SymInt, TensorMeta};

const ALWAYS: &str = "alias as_strided chunk detach diagonal dropout expand expand_as lift_fresh movedim mT \
                      narrow numpy_T permute select slice split split_with_sizes squeeze swapaxes t tensor_split transpose \
                      unbind unflatten unfold unsqueeze view view_as view_as_complex view_as_real real imag";

/// How the node stands to its operands' memory, unless it writes in place. `name` is that of its rule. Some ops copy only
/// if they must, which the layouts that were exported tell.
pub(super) fn role(name: &str, node: &Node, graph: &Graph) -> Role {
    let meta = |argument: Option<&Argument>| graph.tensor_values.get(argument?.name()?);
    let metas = meta(node.inputs.first().map(|own| &own.arg)).zip(meta(node.outputs.first()));
    let copies = || node.inputs.iter().any(|own| own.name == "copy" && matches!(own.arg, Argument::AsBool(true)));
    let lists_one = || node.inputs.iter().any(|own| matches!(&own.arg, Argument::AsTensors(items) if items.len() == 1));
    let is_view = match (name, metas) {
        ("broadcast_tensors" | "meshgrid", _) => return Role::MayShare,
        ("einsum", _) if lists_one() => return Role::MayShare,
        ("contiguous" | "to" | "type_as", Some((from, to))) => {
            from.dtype == to.dtype && layout(from) == layout(to) && !copies()
        }
        ("flatten" | "ravel" | "reshape" | "reshape_as", Some((from, to))) => {
            let has_hints = from.sizes.iter().skip(1).chain(&from.strides).all(|number| number.example().is_some());
            if !has_hints {
                return Role::MayShare;
            }
            can_be_viewed(&layout(from), &layout(to))
        }
        _ => ALWAYS.split(' ').any(|own| own == name),
    };
    if is_view { Role::View } else { Role::Fresh }
}

/// The axes of the node's first argument from the outermost in memory, if it starts its storage and has no gaps.
pub(super) fn storage_order(node: &Node, graph: &Graph) -> Option<Vec<usize>> {
    let meta = graph.tensor_values.get(node.inputs.first()?.arg.name()?)?;
    let examples = |numbers: &[SymInt]| numbers.iter().map(SymInt::example).collect::<Option<Vec<i64>>>();
    let (sizes, strides) =
        (examples(&meta.sizes)?, examples(&meta.strides).filter(|own| own.len() == meta.sizes.len())?);
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
    let mut long_axes = order.iter().rev().filter(|&&axis| sizes[axis] != 1);
    long_axes.try_fold(1i64, |stride, &axis| stride.checked_mul(sizes[axis]).filter(|_| strides[axis] == stride))?;
    (meta.storage_offset.example()? == 0).then_some(order)
}

/// The size and the stride of each axis that is longer than 1. One that depends on data counts as a size of 2.
fn layout(meta: &TensorMeta) -> Vec<(i64, Option<i64>)> {
    let axes = meta.sizes.iter().map(|size| size.example().unwrap_or(2)).zip(meta.strides.iter().map(SymInt::example));
    axes.filter(|&(size, _)| size != 1).collect()
}

/// A reshape is a view unless it joins two axes that do not follow each other in memory.
fn can_be_viewed(from: &[(i64, Option<i64>)], to: &[(i64, Option<i64>)]) -> bool {
    let count = |axes: &[(i64, Option<i64>)]| axes.iter().fold(1i64, |count, (size, _)| count.saturating_mul(*size));
    (1..from.len()).all(|axis| {
        let ((_, outer), (size, inner)) = (from[axis - 1], from[axis]);
        let follows = outer.zip(inner).is_none_or(|(outer, inner)| outer == inner.saturating_mul(size));
        follows || (0..to.len()).any(|cut| count(&to[cut..]) == count(&from[axis..]))
    })
}
