//! Gathers, scatters and masks.

use super::{Call, Operator, Value, any, one};
use crate::base::{DType, Result, ensure};
use crate::import::indices::from_start;
use crate::ops::options::Reduction;
use crate::tensor::{Dim, Tensor};

pub(super) const OPERATORS: &[Operator] = &[
    one("index _unsafe_index", "indices", |call| Ok(call.x()?.index(subscripts(call)?.iter().map(Option::as_ref)))),
    one("index_put _unsafe_index_put", "indices values accumulate", |call| {
        let (x, indices) = (call.x()?, subscripts(call)?);
        Ok(x.index_put(
            indices.iter().map(Option::as_ref),
            &call.tensor("values")?.cast(x.dtype()),
            call.flag("accumulate")?,
        ))
    }),
    one("gather", "dim index sparse_grad", |call| Ok(call.x()?.gather(call.axis(0)?, &call.tensor("index")?))),
    one("index_select", "dim index", |call| Ok(call.x()?.index_select(call.axis(0)?, &call.tensor("index")?))),
    one("take", "index", |call| Ok(call.x()?.take(&from_start(&call.tensor("index")?, call.x()?.numel())))),
    one("embedding", "weight indices padding_idx scale_grad_by_freq sparse", |call| {
        let (weight, ids) = (call.x()?, call.tensor("indices")?);
        Ok(match call.get_or("padding_idx", -1i64)? {
            ..0 => ids.embedding(&weight),
            padding => ids.embedding_with_padding_idx(&weight, padding),
        })
    }),
    any(
        "embedding_bag _embedding_bag",
        "weight indices offsets scale_grad_by_freq mode sparse per_sample_weights include_last_offset padding_idx",
        bags,
    ),
    one("one_hot", "num_classes", |call| Ok(call.x()?.one_hot(call.get::<Dim>("num_classes")?))),
    one("scatter", "dim index src value", |call| {
        Ok(call.x()?.scatter(
            call.axis(0)?,
            &call.tensor("index")?,
            call.operand(if call.has("src") { "src" } else { "value" })?,
        ))
    }),
    one("scatter_add", "dim index src", |call| {
        Ok(call.x()?.scatter_add(call.axis(0)?, &call.tensor("index")?, &call.tensor("src")?))
    }),
    one("scatter_reduce", "dim index src reduce include_self", scatter_reduce),
    one("index_add", "dim index source alpha", |call| {
        let source =
            if call.has("alpha") { call.tensor("source")? * call.operand("alpha")? } else { call.tensor("source")? };
        Ok(call.x()?.index_add(call.axis(0)?, &call.tensor("index")?, &source))
    }),
    one("index_copy", "dim index source", |call| {
        Ok(call.x()?.index_copy(call.axis(0)?, &call.tensor("index")?, &call.tensor("source")?))
    }),
    one("index_fill", "dim index value", |call| {
        let (x, axis) = (call.x()?, call.axis(0)?);
        Ok(x.index_fill(axis, &from_start(&call.tensor("index")?, x.size(axis)), call.operand("value")?))
    }),
    one("masked_scatter", "mask source", |call| {
        Ok(call.x()?.masked_scatter(&call.tensor("mask")?, &call.tensor("source")?))
    }),
    one("masked_select", "mask", |call| Ok(call.x()?.masked_select(&call.tensor("mask")?))),
    one("nonzero argwhere", "self", |call| Ok(call.x()?.nonzero())),
    any("nonzero_numpy", "self", |call| Ok(call.x()?.at_least_1d().nonzero().unbind(1)?.into())),
    one("isin", "elements test_elements test_element assume_unique invert", |call| {
        Ok(call.x()?.isin(&call.at(1)?) ^ call.flag("invert")?)
    }),
    any("_unique2", "sorted return_inverse return_counts", |call| {
        Ok(Vec::from(<[Tensor; 3]>::from(call.x()?.unique_with_inverse_and_counts())).into())
    }),
    one("torchvision.nms", "dets scores iou_threshold", |call| {
        Ok(call.x()?.nms(&call.tensor("scores")?, call.get::<f64>("iou_threshold")?))
    }),
];

/// The index tensors, with negative positions counted from the ends of their axes.
fn subscripts(call: &Call<'_>) -> Result<Vec<Option<Tensor>>> {
    let (x, mut axis) = (call.x()?, 0);
    let resolve = |index: Option<Tensor>| {
        let is_mask = index.as_ref().is_some_and(|own| matches!(own.dtype(), DType::Bool | DType::U8));
        axis += index.as_ref().filter(|_| is_mask).map_or(1, Tensor::rank);
        index.map(|own| if is_mask { own.cast(DType::Bool) } else { from_start(&own, x.size(axis - 1)) })
    };
    Ok(call.get::<Vec<Option<Tensor>>>("indices")?.into_iter().map(resolve).collect())
}

fn bags(call: &Call<'_>) -> Result<Value> {
    let is_plain = !call.has("per_sample_weights") && call.get_or("padding_idx", -1i64)? < 0;
    ensure!(is_plain, Unsupported, "bags with weights or with padding are not supported");
    let mode = call.numbered("mode", 0, &[Reduction::Sum, Reduction::Mean, Reduction::Amax])?;
    let bags = call.tensor("indices")?.embedding_bag(&call.x()?, &call.tensor("offsets")?, mode);
    Ok(if call.flag("include_last_offset")? { bags.slice(0, 0, -1, 1) } else { bags }.into())
}

fn scatter_reduce(call: &Call<'_>) -> Result<Tensor> {
    let reductions = [
        ("sum", Reduction::Sum),
        ("prod", Reduction::Prod),
        ("mean", Reduction::Mean),
        ("amax", Reduction::Amax),
        ("amin", Reduction::Amin),
    ];
    let (index, source, reduction) = (call.tensor("index")?, call.tensor("src")?, call.choice("reduce", &reductions)?);
    Ok(call.x()?.scatter_reduce(call.axis(0)?, &index, &source, reduction, call.get_or("include_self", true)?))
}
