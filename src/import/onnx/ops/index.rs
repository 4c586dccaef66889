//! Gathers, scatters and masks.

use super::{Call, Operator, one};
use crate::base::{DType, Result, ensure};
use crate::import::indices::{from_start, limited};
use crate::import::onnx::symbolic::operand;
use crate::ops::options::Reduction;
use crate::tensor::{Dim, Tensor, resolve_axis};

pub(super) const OPERATORS: &[Operator] = &[
    one("Gather", 2, "axis", gather),
    one("GatherElements", 2, "axis", |call| {
        let ([x, indices], axis) = (call.tensors()?, call.get_or("axis", 0i64)?);
        Ok(x.gather(axis, &from_start(&indices, x.size(axis))))
    }),
    one("GatherND", 2, "batch_dims", gather_nd),
    one("Scatter", 3, "axis reduction", scatter_elements),
    one("ScatterElements", 3, "axis reduction", scatter_elements),
    one("ScatterND", 3, "reduction", scatter_nd),
    one("TensorScatter", 3, "axis mode", tensor_scatter),
    one("Compress", 2, "axis", compress),
    one("NonZero", 1, "", |call| Ok(call.tensor(0)?.nonzero().t())),
    one("OneHot", 3, "axis", one_hot),
    one("ReverseSequence", 2, "batch_axis time_axis", reverse_sequence),
    one("Trilu", 2, "upper", triangle),
];

fn gather(call: &Call<'_>) -> Result<Tensor> {
    let x = super::dequantized::table(call)?;
    let axis = resolve_axis(call.get_or("axis", 0i64)?, x.rank())?;
    // One position that is known is a view.
    if let Some(position) = operand(call.value(1)?).filter(|own| own.shape.is_empty() && !own.dtype.is_float()) {
        let position = position.numerators[0];
        return Ok(x.select(axis, position.known().map_or(position, limited)));
    }
    x.slices_at(axis, &from_start(&call.tensor(1)?, x.size(axis)))
}

/// The coordinates in the last axis of `indices`, which are for the axes of `x` from `first` on.
fn coordinates(x: &Tensor, indices: &Tensor, first: usize) -> Result<Vec<Tensor>> {
    let count = indices.size(-1).get()?;
    ensure!(
        first + count <= x.rank(),
        Shape,
        "indices {} have too many coordinates for {}",
        indices.shown(),
        x.shown()
    );
    Ok((0..count).map(|own| from_start(&indices.select(-1, own), x.size(first + own))).collect())
}

fn gather_nd(call: &Call<'_>) -> Result<Tensor> {
    let batch_axes = call.get_or("batch_dims", 0usize)?;
    let (x, indices) = (call.tensor(0)?, call.of_rank(1, batch_axes + 1..=usize::MAX)?);
    let own_position =
        |axis: usize| (axis + 2..indices.rank()).fold(Tensor::positions(x.size(axis)), |own, _| own.unsqueeze(-1));
    let coordinates = coordinates(&x, &indices, batch_axes)?;
    Ok(x.index(&[(0..batch_axes).map(own_position).collect(), coordinates].concat()))
}

fn scattered(call: &Call<'_>, x: &Tensor, axis: i64, indices: &Tensor, updates: &Tensor) -> Result<Tensor> {
    let reductions = [
        ("none", None),
        ("add", Some(Reduction::Sum)),
        ("mul", Some(Reduction::Prod)),
        ("max", Some(Reduction::Amax)),
        ("min", Some(Reduction::Amin)),
        ("mean", Some(Reduction::Mean)),
    ];
    Ok(match call.choice("reduction", &reductions)? {
        Some(reduction) => x.scatter_reduce(axis, indices, updates, reduction, true),
        None => x.scatter(axis, indices, updates),
    })
}

fn scatter_elements(call: &Call<'_>) -> Result<Tensor> {
    let ([x, indices, updates], axis) = (call.tensors()?, call.get_or("axis", 0i64)?);
    scattered(call, &x, axis, &from_start(&indices, x.size(axis)), &updates)
}

/// The indexed axes are joined into one, whose slices are then written.
fn scatter_nd(call: &Call<'_>) -> Result<Tensor> {
    let (x, indices, updates) = (call.tensor(0)?, call.of_rank(1, 1..=usize::MAX)?, call.tensor(2)?);
    let (coordinates, shape) = (coordinates(&x, &indices, 0)?, x.shape());
    let (indexed, slice) = shape.split_at(coordinates.len());
    let mut rows = Tensor::zeros(&indices.shape()[..indices.rank() - 1], DType::I64);
    for (coordinate, &size) in coordinates.iter().zip(indexed) {
        rows = rows * size + coordinate.positions_below(size)?;
    }
    let with_rows = |count: Dim| [&[count], slice].concat();
    let joined = x.reshape(with_rows(Dim::product(indexed.iter().copied())));
    let updates = updates.reshape(with_rows(rows.numel()));
    Ok(scattered(call, &joined, 0, &rows.flatten(0, -1).spread_along(0, &updates)?, &updates)?.reshape(shape))
}

fn tensor_scatter(call: &Call<'_>) -> Result<Tensor> {
    let (cache, update) = (call.of_rank(0, 2..=usize::MAX)?, call.tensor(1)?);
    let axis = resolve_axis(call.get_or("axis", -2i64)?, cache.rank())?;
    let mut positions = update.positions_on(axis);
    if let Some(starts) = call.optional(2)? {
        positions += update.along_axis(0, &starts);
    }
    if call.choice("mode", &[("linear", false), ("circular", true)])? {
        positions %= cache.size(axis);
    }
    Ok(cache.scatter(axis, &positions.expand(update.shape()), &update))
}

fn compress(call: &Call<'_>) -> Result<Tensor> {
    let (x, kept) = (call.tensor(0)?, call.of_rank(1, 1..=1)?.nonzero().select(1, 0));
    Ok(call.attribute::<i64>("axis")?.map_or_else(|| x.take(&kept), |axis| x.index_select(axis, &kept)))
}

fn one_hot(call: &Call<'_>) -> Result<Tensor> {
    let (indices, depth, off_and_on) = (call.tensor(0)?.cast(DType::I64), call.length(1)?, call.tensor(2)?);
    let indices = if call.opset() < 11 { indices } else { from_start(&indices, depth) };
    let is_hot = indices.unsqueeze(-1).eq(Tensor::positions(depth)).movedim(-1, call.get_or("axis", -1i64)?);
    Ok(is_hot.where_cond(off_and_on.select(0, 1), off_and_on.select(0, 0)))
}

fn reverse_sequence(call: &Call<'_>) -> Result<Tensor> {
    let x = call.of_rank(0, 2..=usize::MAX)?;
    let batch = resolve_axis(call.get_or("batch_axis", 1i64)?, 2)?;
    let time = resolve_axis(call.get_or("time_axis", 0i64)?, 2)?;
    let (lengths, step) = (x.along_axis(batch, &call.tensor(1)?), x.positions_on(time));
    Ok(x.gather(time, &step.lt(&lengths).where_cond(lengths - 1 - &step, &step).expand(x.shape())))
}

fn triangle(call: &Call<'_>) -> Result<Tensor> {
    let x = call.of_rank(0, 2..=usize::MAX)?;
    let distance = x.positions_on(x.rank() - 1) - x.positions_on(x.rank() - 2);
    let offset = call.optional(1)?.map_or_else(|| Tensor::scalar(0i64), |offset| offset.reshape(()));
    let is_kept = if call.get_or("upper", true)? { distance.ge(offset) } else { distance.le(offset) };
    Ok(is_kept.where_cond(x, false))
}
