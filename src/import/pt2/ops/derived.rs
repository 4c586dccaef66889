//! Operators that PyTorch itself defines by others, and keeps whole in a program that has not been decomposed.

use std::f64::consts::PI;

use super::{Call, Operator, one};
use crate::base::{DType, Error, Result, ensure};
use crate::tensor::{Dim, Tensor, resolve_axes};

pub(super) const OPERATORS: &[Operator] = &[
    one("deg2rad", "self", |call| Ok(call.x()? * (PI / 180.0))),
    one("rad2deg", "self", |call| Ok(call.x()? * (180.0 / PI))),
    one("sgn", "self", |call| Ok(call.x()?.sign())),
    one("sinc", "self", |call| call.x().map(|x| x.eq(0).where_cond(1.0, (&x * PI).sin() / (&x * PI)))),
    one("isposinf", "self", |call| Ok(call.x()?.eq(f64::INFINITY))),
    one("isneginf", "self", |call| Ok(call.x()?.eq(f64::NEG_INFINITY))),
    one("hardshrink", "lambd", |call| Ok(call.x()?.masked_fill(&call.x()?.abs().le(call.get_or("lambd", 0.5)?), 0))),
    one("softshrink", "lambd", |call| {
        let (x, threshold) = (call.x()?, call.get_or("lambd", 0.5)?);
        Ok(&x - x.clamp(-threshold, threshold))
    }),
    one("fliplr", "self", |call| Ok(call.x()?.flip(1))),
    one("flipud", "self", |call| Ok(call.x()?.flip(0))),
    one("hstack", "tensors", |call| {
        let parts = with_axes(call, 1)?;
        Ok(Tensor::cat(&parts, i64::from(parts.iter().any(|part| part.rank() > 1))))
    }),
    one("vstack", "tensors", |call| Ok(Tensor::cat(&with_axes(call, 2)?, 0))),
    one("channel_shuffle", "groups", |call| {
        let (x, groups) = (call.x()?, call.get::<usize>("groups")?);
        Ok(x.unflatten(1, (groups, x.size(1) / groups)).transpose(1, 2).flatten(1, 2))
    }),
    one("diag", "diagonal", |call| match (call.x()?, call.get_or("diagonal", 0)?) {
        (x, offset) if x.rank() == 1 => Ok(on_diagonal(&x, offset)),
        (x, offset) => Ok(x.diagonal(offset, 0, 1)),
    }),
    one("diag_embed", "offset", |call| Ok(on_diagonal(&call.x()?, call.get_or("offset", 0)?))),
    one("trace", "self", |call| Ok(call.x()?.diagonal(0, 0, 1).sum(..))),
    one("take_along_dim", "indices dim", take_along),
    one("searchsorted", "sorted_sequence out_int32 right side", search),
    one("histc", "bins min max", histogram),
    one("tensordot", "other dims_self dims_other", contracted),
    one("linalg_vecdot", "x y dim", |call| Ok((call.x()? * call.tensor("y")?).sum(call.axis(-1)?))),
    one("linalg_cross", "other dim", |call| {
        let (a, b, axis) = (call.x()?, call.tensor("other")?, call.axis(-1)?);
        Ok(a.roll(-1, axis) * b.roll(1, axis) - a.roll(1, axis) * b.roll(-1, axis))
    }),
    one("bilinear", "input1 input2 weight bias", |call| {
        let y = Tensor::einsum("...i,oij,...j->...o", &[call.x()?, call.tensor("weight")?, call.tensor("input2")?]);
        Ok(call.tensor_if_any("bias")?.map_or(y.clone(), |bias| y + bias))
    }),
    one("pairwise_distance", "x1 x2 p eps keepdim", |call| {
        let difference = call.x()? - call.tensor("x2")? + call.get_or("eps", 1e-6)?;
        let distance = difference.norm_keepdim(-1, call.get_or("p", 2.0)?);
        Ok(if call.flag("keepdim")? { distance } else { distance.squeeze(-1) })
    }),
    one("_grouped_mm transformers.grouped_mm_fallback", "mat2 weight offs", grouped_product),
];

/// The listed tensors, each with axes of size 1 in front until it has `rank`.
fn with_axes(call: &Call<'_>, rank: usize) -> Result<Vec<Tensor>> {
    let tensors = call.get::<Vec<Tensor>>("tensors")?.into_iter();
    Ok(tensors.map(|x| (x.rank()..rank).fold(x, |x, _| x.unsqueeze(0))).collect())
}

/// Square matrices of zeros, with the last axis of `x` on the diagonal `offset`.
fn on_diagonal(x: &Tensor, offset: i64) -> Tensor {
    let (above, below) = (Dim::from(offset).max(0), (0 - Dim::from(offset)).max(0));
    let columns = x.pad([above, below], 0);
    let positions = Tensor::positions(columns.size(-1));
    (&positions - positions.unsqueeze(1)).eq(offset).where_cond(columns.unsqueeze(-2), false)
}

fn take_along(call: &Call<'_>) -> Result<Tensor> {
    let (x, indices) = (call.x()?, call.tensor("indices")?);
    let Some(axis) = call.optional::<i64>("dim")? else { return Ok(x.take(&indices.flatten(0, -1))) };
    // The two broadcast on all the other axes.
    let spread = |own: &Tensor, other: &Tensor| own + other.sum_keepdim(axis).zeros_like().cast(own.dtype());
    Ok(spread(&x, &indices).gather(axis, &crate::import::indices::from_start(&spread(&indices, &x), x.size(axis))))
}

fn search(call: &Call<'_>) -> Result<Tensor> {
    let (sorted, values) = (call.x()?, call.at::<Tensor>(1)?);
    let is_right = call.flag("right")? || call.choice("side", &[("left", false), ("right", true)])?;
    let positions = sorted.searchsorted(&values, is_right);
    Ok(if call.flag("out_int32")? { positions.cast(DType::I32) } else { positions })
}

fn histogram(call: &Call<'_>) -> Result<Tensor> {
    let (x, bins) = (call.x()?.flatten(0, -1), call.get_or("bins", 100usize)?);
    let (least, most) = (call.get_or("min", 0.0)?, call.get_or("max", 0.0)?);
    ensure!(least < most, Unsupported, "a histogram over the range of its data is not supported");
    let bin = ((x.cast(if x.dtype().is_float() { x.dtype() } else { DType::F64 }) - least) * bins / (most - least))
        .cast(DType::I64)
        .clamp(0, Dim::from(bins) - 1);
    Ok(Tensor::zeros([bins], x.dtype()).index_add(0, &bin, &(x.ge(least) & x.le(most)).cast(x.dtype())))
}

fn contracted(call: &Call<'_>) -> Result<Tensor> {
    let matrix = |x: Tensor, name: &str| {
        let summed = resolve_axes(call.get::<Vec<i64>>(name)?, x.rank())?;
        let kept: Vec<usize> = (0..x.rank()).filter(|axis| !summed.contains(axis)).collect();
        let count = |axes: &[usize]| Dim::product(axes.iter().map(|&axis| x.size(axis)));
        let sizes: Vec<Dim> = kept.iter().map(|&axis| x.size(axis)).collect();
        Ok::<_, Error>((x.permute([&kept[..], &summed].concat()).reshape([count(&kept), count(&summed)]), sizes))
    };
    let ((a, rows), (b, columns)) = (matrix(call.x()?, "dims_self")?, matrix(call.tensor("other")?, "dims_other")?);
    Ok(a.matmul(&b.t()).reshape([rows, columns].concat()))
}

/// Each run of rows times a matrix of its own, as in a mixture of experts. `offs` has where the runs end.
fn grouped_product(call: &Call<'_>) -> Result<Tensor> {
    let (rows, matrices, ends) = (call.x()?, call.at::<Tensor>(1)?, call.tensor("offs")?.cast(DType::I64));
    ensure!((rows.rank(), matrices.rank()) == (2, 3), Unsupported, "only rows times a stack of matrices are supported");
    let (mut start, mut products) = (Dim::from(0), Vec::new());
    for (end, matrix) in ends.unbind(0)?.iter().zip(matrices.unbind(0)?) {
        let end = crate::import::indices::size_in(end, 0)?;
        products.push(rows.narrow(0, start, end - start).matmul(&matrix));
        start = end;
    }
    Ok(Tensor::cat(&products, 0).pad([0.into(), 0.into(), 0.into(), rows.size(0) - start], 0))
}
