//! Views, joins and margins.

use super::{Call, Operator, Value, any, one};
use crate::base::{Condition, DType, Expr, MAX_ELEMENTS, Result, ensure, error};
use crate::import::indices::{decided_or_denied, limited, need_at_most, need_equal, parts};
use crate::ops::options::PadMode;
use crate::tensor::{Dim, Tensor, resolve_axes};

pub(super) const OPERATORS: &[Operator] = &[
    one("view", "size", |call| Ok(call.x()?.reshape(sizes(call, "size")?))),
    one("_unsafe_view", "size", |call| Ok(call.x()?.reshape(sizes(call, "size")?))),
    one("reshape", "shape", |call| Ok(call.x()?.reshape(sizes(call, "shape")?))),
    one("view_as", "other", |call| Ok(call.x()?.reshape(call.tensor("other")?.shape()))),
    one("reshape_as", "other", |call| Ok(call.x()?.reshape(call.tensor("other")?.shape()))),
    one("flatten", "start_dim end_dim", |call| {
        Ok(call.x()?.flatten(call.get_or("start_dim", 0i64)?, call.get_or("end_dim", -1i64)?))
    }),
    one("ravel", "self", |call| Ok(call.x()?.flatten(0, -1))),
    one("as_strided", "size stride storage_offset storage_order", |call| {
        let order = call.optional::<Vec<usize>>("storage_order")?;
        let order = order
            .ok_or_else(|| error!(Unsupported, "strides into a view that has gaps or an offset are not supported"))?;
        let offset = call.get_or("storage_offset", Dim::from(0))?;
        Ok(call.x()?.permute(order).as_strided(sizes(call, "size")?, sizes(call, "stride")?, offset))
    }),
    one("unflatten", "dim sizes", |call| Ok(call.x()?.unflatten(call.axis(0)?, sizes(call, "sizes")?))),
    one("unsqueeze", "dim", |call| Ok(call.x()?.unsqueeze(call.axis(0)?))),
    one("squeeze", "dim", squeeze),
    one("permute", "dims", |call| Ok(call.x()?.permute(call.get::<Vec<i64>>("dims")?))),
    one("transpose swapaxes", "dim0 dim1 axis0 axis1", |call| {
        Ok(call.x()?.transpose(call.at::<i64>(1)?, call.at::<i64>(2)?))
    }),
    one("t", "self", |call| Ok(call.x()?.t())),
    one("mT", "self", |call| Ok(call.x()?.transpose(-2, -1))),
    one("numpy_T", "self", |call| call.x().map(|x| x.permute((0..x.rank()).rev().collect::<Vec<_>>()))),
    one("movedim", "source destination", move_axes),
    one("expand broadcast_to", "size implicit", |call| Ok(call.x()?.expand(sizes(call, "size")?))),
    one("expand_as", "other", |call| Ok(call.x()?.expand(call.tensor("other")?.shape()))),
    any("broadcast_tensors", "tensors", broadcast),
    one("slice", "dim start end step", |call| {
        span(call).and_then(|(axis, start, end, step)| Ok(call.x()?.slice(axis, start, end, step)))
    }),
    one("slice_scatter", "src dim start end step", |call| put_slice(call, &call.tensor("src")?)),
    one("select", "dim index", |call| Ok(call.x()?.select(call.axis(0)?, call.get::<Dim>("index")?))),
    one("select_scatter", "src dim index", |call| put_selected(call, &call.tensor("src")?)),
    one("narrow", "dim start length", |call| {
        Ok(call.x()?.narrow(call.axis(0)?, call.get::<Dim>("start")?, call.get::<Dim>("length")?))
    }),
    one("diagonal", "offset dim1 dim2", |call| diagonal(call, &call.x()?)),
    one("diagonal_scatter", "src offset dim1 dim2", |call| {
        let x = call.x()?;
        let places = diagonal(call, &Tensor::positions(x.numel()).reshape(x.shape()))?.flatten(0, -1);
        Ok(x.flatten(0, -1).index_copy(0, &places, &call.tensor("src")?.flatten(0, -1)).reshape(x.shape()))
    }),
    one("unfold", "dimension size step", |call| {
        Ok(call.x()?.unfold(call.get::<i64>("dimension")?, call.get::<Dim>("size")?, call.get("step")?))
    }),
    any("split unsafe_split", "split_size dim", |call| match call.get::<&Value>("split_size")? {
        Value::Int(length) => equal_parts(call, *length),
        _ => Ok(parts(&call.x()?, &sizes(call, "split_size")?, call.axis(0)?)?.into()),
    }),
    any("split_with_sizes", "split_sizes dim", |call| {
        Ok(parts(&call.x()?, &sizes(call, "split_sizes")?, call.axis(0)?)?.into())
    }),
    any("chunk unsafe_chunk", "chunks dim", |call| {
        let (size, count) = (call.x()?.size(call.axis(0)?), call.get::<usize>("chunks")?);
        equal_parts(call, (size + count - 1) / count)
    }),
    any("tensor_split", "sections indices dim", tensor_split),
    any("unbind", "dim", |call| {
        let (x, axis) = (call.x()?, call.axis(0)?);
        need_equal(x.size(axis), call.results)?;
        Ok((0..call.results).map(|position| x.select(axis, position)).collect::<Vec<_>>().into())
    }),
    one("cat concat concatenate", "tensors dim", cat),
    one("stack", "tensors dim", |call| Ok(Tensor::stack(&call.get::<Vec<Tensor>>("tensors")?, call.axis(0)?))),
    one("repeat", "repeats", |call| Ok(call.x()?.repeat(sizes(call, "repeats")?))),
    one("tile", "dims", |call| Ok(call.x()?.tile(sizes(call, "dims")?))),
    one("repeat_interleave", "repeats dim output_size", repeat_each),
    one("flip", "dims", |call| Ok(call.x()?.flip(call.get::<Vec<i64>>("dims")?))),
    one("roll", "shifts dims", roll),
    one("tril", "diagonal", |call| Ok(call.x()?.tril(call.get_or("diagonal", Dim::from(0))?))),
    one("triu", "diagonal", |call| Ok(call.x()?.triu(call.get_or("diagonal", Dim::from(0))?))),
    one("pixel_shuffle", "upscale_factor", |call| Ok(call.x()?.pixel_shuffle(call.get("upscale_factor")?))),
    one("pixel_unshuffle", "downscale_factor", |call| Ok(call.x()?.pixel_unshuffle(call.get("downscale_factor")?))),
    one("pad constant_pad_nd", "pad mode value", pad),
    one("reflection_pad1d reflection_pad2d reflection_pad3d", "padding", |call| {
        Ok(call.x()?.pad(sizes(call, "padding")?, PadMode::Reflect))
    }),
    one("replication_pad1d replication_pad2d replication_pad3d", "padding", |call| {
        Ok(call.x()?.pad(sizes(call, "padding")?, PadMode::Replicate))
    }),
];

/// The first argument of a view, with the last argument in place of the view's `result`.
pub(in crate::import::pt2) fn write_back(call: &Call<'_>, result: usize) -> Result<Tensor> {
    let (parent, written) = (call.x()?, call.at::<Tensor>(call.values.len() - 1)?);
    match call.node.operator.name() {
        "slice" => put_slice(call, &written),
        "select" => put_selected(call, &written),
        "alias" | "contiguous" | "detach" | "dropout" | "flatten" | "ravel" | "reshape" | "reshape_as" | "squeeze"
        | "to" | "type_as" | "unflatten" | "unsqueeze" | "view" | "view_as" => Ok(written.reshape(parent.shape())),
        "view_as_complex" | "view_as_real" | "real" | "imag" => {
            Err(error!(Unsupported, "writing to a view of complex numbers is not supported"))
        }
        "as_strided" | "expand" | "expand_as" | "unfold" => {
            Err(error!(Unsupported, "writing to a view whose elements may overlap is not supported"))
        }
        // The same view of the elements' numbers says where each one lies.
        _ => {
            let numbers = Tensor::positions(parent.numel()).reshape(parent.shape());
            let view = call
                .node
                .operator
                .apply(&Call { values: &[&[numbers.into()], &call.values[1..]].concat(), ..*call })?;
            let places =
                view.leaves().get(result).ok_or_else(|| error!(Format, "it has no result {result}"))?.tensor()?;
            let flat = parent.flatten(0, -1).index_copy(0, &places.flatten(0, -1), &written.flatten(0, -1));
            Ok(flat.reshape(parent.shape()))
        }
    }
}

fn sizes(call: &Call<'_>, name: &str) -> Result<Vec<Dim>> {
    call.get(name)
}

fn span(call: &Call<'_>) -> Result<(i64, Dim, Dim, usize)> {
    let edge =
        |name, default: i64| call.get_or(name, Dim::from(default)).map(|edge| edge.known().map_or(edge, limited));
    Ok((call.axis(0)?, edge("start", 0)?, edge("end", MAX_ELEMENTS)?, call.get_or("step", 1)?))
}

fn diagonal(call: &Call<'_>, x: &Tensor) -> Result<Tensor> {
    Ok(x.diagonal(call.get_or("offset", Dim::from(0))?, call.get_or("dim1", 0i64)?, call.get_or("dim2", 1i64)?))
}

fn put_slice(call: &Call<'_>, part: &Tensor) -> Result<Tensor> {
    let (axis, start, end, step) = span(call)?;
    Ok(call.x()?.slice_scatter(part, axis, start, end, step))
}

fn put_selected(call: &Call<'_>, part: &Tensor) -> Result<Tensor> {
    Ok(call.x()?.select_scatter(part, call.axis(0)?, call.get::<Dim>("index")?))
}

/// The exporter has taken each dynamic size to be other than 1, and later nodes count on that rank.
fn squeeze(call: &Call<'_>) -> Result<Tensor> {
    let x = call.x()?;
    let named = call.optional::<Vec<i64>>("dim")?.filter(|_| x.rank() > 0);
    let axes = named.map_or_else(|| Ok((0..x.rank()).collect()), |axes| resolve_axes(axes, x.rank()))?;
    let mut kept = Vec::new();
    for (axis, size) in x.ty()?.shape.into_iter().enumerate() {
        let is_one = Condition::equal(&size, &Expr::ONE);
        let is_dropped = axes.contains(&axis) && decided_or_denied(&is_one);
        kept.extend((!is_dropped).then_some(size));
    }
    x.reshape_to(kept.into())
}

fn move_axes(call: &Call<'_>) -> Result<Tensor> {
    let x = call.x()?;
    let [from, to] = ["source", "destination"].map(|name| resolve_axes(call.get::<Vec<i64>>(name)?, x.rank()));
    let (from, to) = (from?, to?);
    ensure!(from.len() == to.len(), Format, "its sources and destinations differ in number");
    let mut others = (0..x.rank()).filter(|axis| !from.contains(axis));
    let source = |place| to.iter().position(|&own| own == place).map(|moved| from[moved]).or_else(|| others.next());
    Ok(x.permute((0..x.rank()).filter_map(source).collect::<Vec<_>>()))
}

fn broadcast(call: &Call<'_>) -> Result<Value> {
    let tensors = call.get::<Vec<Tensor>>("tensors")?;
    let shape = tensors
        .iter()
        .try_fold(crate::graph::Shape::new(), |shape, own| crate::ops::broadcast_shapes(&shape, &own.ty()?.shape))?;
    let shape: Vec<Dim> = shape.into_iter().map(Dim::of).collect();
    Ok(tensors.iter().map(|own| own.expand(&shape)).collect::<Vec<_>>().into())
}

/// As many parts of `length` as the file expects, of which the last may be shorter.
fn equal_parts(call: &Call<'_>, length: Dim) -> Result<Value> {
    let (x, axis, whole) = (call.x()?, call.axis(0)?, call.results.saturating_sub(1));
    let last = x.size(axis) - length * whole;
    need_at_most(last, length)?;
    Ok(parts(&x, &[vec![length; whole], vec![last]].concat(), axis)?.into())
}

fn tensor_split(call: &Call<'_>) -> Result<Value> {
    let (x, axis) = (call.x()?, call.axis(0)?);
    let (size, count) = (x.size(axis), call.results);
    let even = || (1..count).map(|part| size / count * part + (size % count).min(part)).collect();
    let edges = [vec![0.into()], call.optional("indices")?.unwrap_or_else(even), vec![size]].concat();
    Ok(edges.windows(2).map(|edge| x.slice(axis, edge[0], edge[1], 1)).collect::<Vec<_>>().into())
}

/// PyTorch skips an empty list, whatever the rank of the others. Caches start as one.
fn cat(call: &Call<'_>) -> Result<Tensor> {
    let mut tensors = call.get::<Vec<Tensor>>("tensors")?;
    let dtype =
        tensors.iter().map(Tensor::dtype).reduce(DType::promote).ok_or_else(|| error!(Format, "it joins nothing"))?;
    let first = tensors[0].clone();
    tensors.retain(|own| own.rank() != 1 || own.size(0).known() != Some(0));
    Ok(if tensors.is_empty() { first } else { Tensor::cat(&tensors, call.axis(0)?) }.cast(dtype))
}

fn repeat_each(call: &Call<'_>) -> Result<Tensor> {
    let x = match call.has("self") {
        true if call.has("dim") => call.x()?,
        true => call.x()?.flatten(0, -1),
        false => Tensor::positions(call.x()?.size(0)).cast(call.x()?.dtype()),
    };
    Ok(match call.get::<&Value>("repeats")? {
        Value::Int(count) => x.repeat_interleave(*count, call.axis(0)?),
        counts => x.repeat_interleave(&counts.tensor()?, call.axis(0)?),
    })
}

fn roll(call: &Call<'_>) -> Result<Tensor> {
    let (x, shifts, axes) = (call.x()?, sizes(call, "shifts")?, call.get_or("dims", Vec::<i64>::new())?);
    if let ([shift], []) = (&shifts[..], &axes[..]) {
        return Ok(x.flatten(0, -1).roll(shift, 0).reshape(x.shape()));
    }
    ensure!(shifts.len() == axes.len(), Format, "its shifts and axes differ in number");
    Ok(shifts.into_iter().zip(axes).fold(x, |x, (shift, axis)| x.roll(shift, axis)))
}

fn pad(call: &Call<'_>) -> Result<Tensor> {
    let fill = PadMode::Constant(call.get_or("value", 0.0)?);
    let modes = [
        ("constant", fill),
        ("reflect", PadMode::Reflect),
        ("replicate", PadMode::Replicate),
        ("circular", PadMode::Circular),
    ];
    Ok(call.x()?.pad(sizes(call, "pad")?, call.choice("mode", &modes)?))
}
