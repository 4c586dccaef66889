//! Shapes, views, joins and margins.

use super::{ANY, Call, Operator, Value, one, several, values};
use crate::base::{Condition, DType, Expr, MAX_ELEMENTS, Result, bail, ensure};
use crate::graph::Facts;
use crate::import::indices::{decided_or_denied, limited, need_at_most, size_in};
use crate::import::onnx::value::Sizes;
use crate::ops::broadcast_shapes;
use crate::ops::options::PadMode;
use crate::tensor::{Ambient, Dim, Tensor, resolve_axes, resolve_axis, resolve_shape};

pub(super) const OPERATORS: &[Operator] = &[
    several("Shape", 1, "end start", shape),
    several("Size", 1, "", |call| Ok(vec![Sizes::integers(vec![call.tensor(0)?.numel()], Vec::new()).into()])),
    one("Reshape", 2, "allowzero", reshape),
    one("Flatten", 1, "axis", flatten),
    one("Squeeze", 2, "axes", squeeze),
    one("Unsqueeze", 2, "axes", unsqueeze),
    one("Transpose", 1, "perm", |call| {
        let x = call.tensor(0)?;
        Ok(x.permute(call.get_or("perm", (0..x.rank() as i64).rev().collect::<Vec<_>>())?))
    }),
    one("Expand", 2, "", expand),
    one("Tile", 2, "", |call| Ok(call.tensor(0)?.repeat(call.lengths(1)?))),
    one("Concat", ANY, "axis", |call| Ok(Tensor::cat(&call.all_tensors()?, call.get::<i64>("axis")?))),
    several("Split", 2, "axis num_outputs split", split),
    one("Slice", 5, "axes ends starts", slice),
    one("Pad", 4, "mode pads value", pad),
    one("CenterCropPad", 2, "axes", center_crop_pad),
    one("DepthToSpace", 1, "blocksize mode", depth_to_space),
    one("SpaceToDepth", 1, "blocksize mode", space_to_depth),
];

fn shape(call: &Call<'_>) -> Result<Vec<Value>> {
    let sizes = match call.value(0)? {
        Value::Sizes(sizes) => sizes.shape.iter().map(|&size| Dim::from(size)).collect(),
        value => value.stored()?.shape(),
    };
    let rank = sizes.len() as i64;
    let edge = |position: i64| (if position < 0 { position + rank } else { position }).clamp(0, rank) as usize;
    let (start, end) = (edge(call.get_or("start", 0)?), edge(call.get_or("end", rank)?));
    let sizes = sizes[start..end.max(start)].to_vec();
    Ok(vec![Sizes::integers(sizes.clone(), vec![sizes.len()]).into()])
}

fn reshape(call: &Call<'_>) -> Result<Tensor> {
    let (x, copies_zeros) = (call.tensor(0)?, !call.flag("allowzero")?);
    if !matches!(call.value(1)?, Value::Sizes(_)) && call.value(1)?.constant().is_none() {
        return Ok(x.reshape(shape_from_data(&x, &call.of_rank(1, 1..=1)?, copies_zeros)?));
    }
    let (mut shape, own) = (call.sizes(1)?, x.shape());
    for (size, &own) in shape.iter_mut().zip(&own).filter(|_| copies_zeros) {
        match size.known() {
            Some(0) => *size = own,
            Some(_) => {}
            // A dynamic size that came out as 0 would stand for another, which no one shape can say.
            None if size.expr()? != own.expr()? => need_at_most(own.min(1), *size)?,
            None => {}
        }
    }
    Ok(x.reshape(shape))
}

/// What 0 and -1 stand for is worked out before the sizes are read.
fn shape_from_data(x: &Tensor, shape: &Tensor, copies_zeros: bool) -> Result<Vec<Dim>> {
    let mut sizes = shape.unbind(0)?;
    for (size, own) in sizes.iter_mut().zip(x.shape()).filter(|_| copies_zeros) {
        *size = size.eq(0).where_cond(own, &*size);
    }
    let given = sizes.iter().fold(Tensor::scalar(1i64), |product, size| product * size.abs());
    let rest = Tensor::full((), x.numel(), DType::I64).floor_divide(given.clamp_min(1));
    sizes.iter().map(|size| size_in(&size.eq(-1).where_cond(&rest, size), 0)).collect()
}

fn flatten(call: &Call<'_>) -> Result<Tensor> {
    let (x, axis) = (call.tensor(0)?, call.get_or("axis", 1i64)?);
    let shape = x.shape();
    let (rows, columns) =
        shape.split_at(if axis == x.rank() as i64 { x.rank() } else { resolve_axis(axis, x.rank())? });
    Ok(x.reshape([rows, columns].map(|sizes| Dim::product(sizes.iter().copied()))))
}

fn squeeze(call: &Call<'_>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let axes = call.attribute_or_input("axes", 1)?.filter(|axes| !axes.is_empty());
    let axes = axes.map(|axes| resolve_axes(axes, x.rank())).transpose()?;
    let mut kept = Vec::new();
    for (axis, size) in x.ty()?.shape.into_iter().enumerate() {
        let is_one = Condition::equal(&size, &Expr::ONE);
        let is_dropped = match &axes {
            Some(axes) => axes.contains(&axis),
            None => decided_or_denied(&is_one),
        };
        ensure!(!is_dropped || Ambient.require(is_one), Shape, "axis {axis} of {} does not have size 1", x.shown());
        kept.extend((!is_dropped).then_some(size));
    }
    x.reshape_to(kept.into())
}

fn unsqueeze(call: &Call<'_>) -> Result<Tensor> {
    let (x, Some(axes)) = (call.tensor(0)?, call.attribute_or_input("axes", 1)?) else {
        bail!(Format, "it has no axes")
    };
    let mut axes = resolve_axes(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    Ok(axes.into_iter().fold(x, |x, axis| x.unsqueeze(axis)))
}

/// The tensor and the shape broadcast to each other.
fn expand(call: &Call<'_>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let shape = broadcast_shapes(&x.ty()?.shape, &resolve_shape(call.lengths(1)?)?)?;
    Ok(x.expand(shape.into_iter().map(Dim::of).collect::<Vec<_>>()))
}

fn split(call: &Call<'_>) -> Result<Vec<Value>> {
    let (x, axis) = (call.tensor(0)?, call.get_or("axis", 0i64)?);
    let lengths = match call.attribute::<Vec<usize>>("split")? {
        Some(lengths) => lengths.into_iter().map(Dim::from).collect(),
        None if call.has(1) => call.lengths(1)?,
        None => {
            let (count, size) = (call.node.outputs.len(), x.size(axis));
            let each = if call.opset() < 18 { size / count } else { (size + count - 1) / count };
            (1..=count)
                .map(|part| if part < count || call.opset() < 18 { each } else { size - each * (count - 1) })
                .collect()
        }
    };
    values(crate::import::indices::parts(&x, &lengths, axis)?)
}

fn slice(call: &Call<'_>) -> Result<Tensor> {
    let edges = |name: &str, number: usize| match call.opset() {
        ..10 => Ok(call.get::<Vec<i64>>(name)?.into_iter().map(limited).collect()),
        _ => call.sizes(number),
    };
    let (mut x, starts, ends): (_, Vec<Dim>, Vec<Dim>) = (call.tensor(0)?, edges("starts", 1)?, edges("ends", 2)?);
    let axes = call.attribute_or_input("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = if call.has(4) { call.integers(4)? } else { vec![1; starts.len()] };
    let agree = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3];
    ensure!(agree, Format, "its starts, ends, axes and steps differ in number");
    for (((axis, start), end), step) in axes.into_iter().zip(starts).zip(ends).zip(steps) {
        let stride = step.unsigned_abs() as usize;
        // Exporters write the greatest `i32` for the end too. Taking it at its word would leave a `min` in each size.
        let says_the_end = end.known().is_some_and(|end| end == MAX_ELEMENTS || end == i64::from(i32::MAX));
        if says_the_end && end.known() != Some(MAX_ELEMENTS) {
            need_at_most(x.size(axis), end)?;
        }
        x = if step >= 0 {
            x.slice(axis, start, if says_the_end { MAX_ELEMENTS.into() } else { end }, stride)
        } else {
            // On the flipped axis, position `p` is `-1 - p`. A start before the first element stops at that element.
            // ONNX Runtime takes the greatest integers for the end in this direction too.
            let (first, is_open) =
                ((0 - start.max(0 - x.size(axis))) - 1, says_the_end || end.known() == Some(-MAX_ELEMENTS));
            x.flip(axis).slice(axis, first, if is_open { MAX_ELEMENTS.into() } else { 0 - end - 1 }, stride)
        };
    }
    Ok(x)
}

fn pad(call: &Call<'_>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let pads = match call.opset() {
        ..11 => call.get::<Vec<i64>>("pads")?.into_iter().map(limited).collect(),
        _ => call.sizes(1)?,
    };
    let axes = if call.has(3) { resolve_axes(call.integers(3)?, x.rank())? } else { (0..x.rank()).collect() };
    ensure!(pads.len() == 2 * axes.len(), Format, "{} pads are not two for each of {} axes", pads.len(), axes.len());
    let widths = margins(x.rank(), (0..).zip(&axes).map(|(own, &axis)| (axis, [pads[own], pads[own + axes.len()]])));
    let modes = [
        ("constant", None),
        ("reflect", Some(PadMode::Reflect)),
        ("edge", Some(PadMode::Replicate)),
        ("wrap", Some(PadMode::Circular)),
    ];
    if let Some(mode) = call.choice("mode", &modes)? {
        return Ok(x.pad(widths, mode));
    }
    // An `f64` holds any fill but a large integer.
    let number = if call.has(2) { call.constant_number(2) } else { Some(call.get_or("value", 0.0)?) };
    match number.filter(|number| x.dtype().is_float() || number.abs() <= MAX_ELEMENTS as f64) {
        Some(number) => Ok(x.pad(widths, number)),
        None if call.tensor(2)?.numel().known() == Some(0) => Ok(x.pad(widths, 0)),
        None => {
            let is_inside = Tensor::ones(x.shape(), DType::Bool).pad(&widths, 0);
            Ok(is_inside.where_cond(x.pad(&widths, 0), call.tensor(2)?.reshape(())))
        }
    }
}

/// What [`Tensor::pad`] takes, from the margins before and after some axes. It stops at the first axis that has any.
pub(super) fn margins(rank: usize, of_axes: impl IntoIterator<Item = (usize, [Dim; 2])>) -> Vec<Dim> {
    let mut pairs = vec![[Dim::from(0); 2]; rank];
    of_axes.into_iter().for_each(|(axis, pair)| pairs[axis] = pair);
    let first = pairs.iter().position(|pair| pair.iter().any(|width| width.known() != Some(0))).unwrap_or(rank);
    pairs[first..].iter().rev().flatten().copied().collect()
}

fn center_crop_pad(call: &Call<'_>) -> Result<Tensor> {
    let (x, sizes) = (call.tensor(0)?, call.lengths(1)?);
    let axes = resolve_axes(call.get_or("axes", (0..x.rank() as i64).collect::<Vec<_>>())?, x.rank())?;
    ensure!(sizes.len() == axes.len(), Shape, "{} sizes are not one for each of {} axes", sizes.len(), axes.len());
    let around = |(axis, size): (usize, Dim)| {
        let growth = size - x.size(axis);
        let before = growth.max(0) / 2 - (0 - growth).max(0) / 2;
        (axis, [before, growth - before])
    };
    Ok(x.pad(margins(x.rank(), axes.into_iter().zip(sizes).map(around)), 0))
}

/// Whether a block's cells are the outer part of the channels, and not the inner part as in PyTorch.
fn has_cells_first(call: &Call<'_>) -> Result<bool> {
    call.choice("mode", &[("DCR", true), ("CRD", false)])
}

fn depth_to_space(call: &Call<'_>) -> Result<Tensor> {
    let (mut x, block) = (call.of_rank(0, 4..=4)?, call.get::<usize>("blocksize")?);
    if has_cells_first(call)? {
        x = x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2);
    }
    Ok(x.pixel_shuffle(block))
}

fn space_to_depth(call: &Call<'_>) -> Result<Tensor> {
    let block = call.get::<usize>("blocksize")?;
    let y = call.of_rank(0, 4..=4)?.pixel_unshuffle(block);
    Ok(if has_cells_first(call)? { y.unflatten(1, (-1, block * block)).transpose(1, 2).flatten(1, 2) } else { y })
}
