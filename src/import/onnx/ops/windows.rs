//! Convolutions and pools.

use super::elementwise::activated;
use super::shape::margins;
use super::{Call, Operator, Value, in_working_precision, one, several, values};
use crate::base::{DType, Result, bail, ensure};
use crate::import::layers::{average_pool, convolve, convolve_transposed, max_pool, max_pool_with_indices};
use crate::ops::options::{ConvOptions, PoolOptions};
use crate::tensor::{Dim, Tensor};

pub(super) const CONVOLUTION: &str = "auto_pad dilations group kernel_shape pads strides";

pub(super) const OPERATORS: &[Operator] = &[
    one("Conv", 3, CONVOLUTION, |call| match super::dequantized::convolution(call)? {
        Some(result) => Ok(result),
        None => convolution(call, &call.tensor(0)?, &call.tensor(1)?, call.optional(2)?.as_ref()),
    }),
    one(
        "ConvTranspose",
        3,
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        transposed,
    ),
    one("FusedConv", 4, "activation activation_params auto_pad dilations group kernel_shape pads strides", |call| {
        let y = convolution(call, &call.tensor(0)?, &call.tensor(1)?, call.optional(2)?.as_ref())?;
        let sum = call.optional(3)?.into_iter().fold(y, |y, shortcut| y + shortcut);
        activated(call, sum, &call.get_or("activation_params", Vec::new())?)
    })
    .contrib(),
    several("CausalConvWithState", 4, "activation dilation", causal),
    several("MaxPool", 1, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", max),
    one("AveragePool", 1, "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", |call| {
        average(call, &call.tensor(0)?)
    }),
    one("LpPool", 1, "auto_pad ceil_mode dilations kernel_shape p pads strides", norm_pool),
    one("GlobalAveragePool", 1, "", |call| globally(call, |x, axes| x.mean_keepdim(axes))),
    one("GlobalMaxPool", 1, "", |call| globally(call, |x, axes| x.amax_keepdim(axes))),
    one("GlobalLpPool", 1, "p", |call| {
        let p = call.get_or("p", 2i64)?;
        globally(call, |x, axes| x.norm_keepdim(axes, p as f64))
    }),
    one("MaxUnpool", 3, "kernel_shape pads strides", unpool),
    one("Col2Im", 3, "dilations pads strides", col2im),
];

#[derive(Clone, Copy, PartialEq)]
enum AutoPad {
    NotSet,
    Valid,
    /// Each keeps the size but for the stride, and they differ in the end at which an odd cell goes.
    SameUpper,
    SameLower,
}

fn auto_pad(call: &Call<'_>) -> Result<AutoPad> {
    let modes = [
        ("NOTSET", AutoPad::NotSet),
        ("", AutoPad::NotSet),
        ("VALID", AutoPad::Valid),
        ("SAME_UPPER", AutoPad::SameUpper),
        ("SAME_LOWER", AutoPad::SameLower),
    ];
    call.choice("auto_pad", &modes)
}

fn spatial_axes(x: &Tensor) -> Result<usize> {
    Ok(x.of_rank("the image", 3..=usize::MAX)?.rank() - 2)
}

/// An attribute with `count` numbers.
fn per_axis(call: &Call<'_>, name: &str, default: usize, count: usize) -> Result<Vec<usize>> {
    let numbers =
        call.attribute::<Vec<usize>>(name)?.filter(|own| !own.is_empty()).unwrap_or_else(|| vec![default; count]);
    ensure!(numbers.len() == count, Format, "its {name} {numbers:?} are not {count} numbers");
    Ok(numbers)
}

/// The margins before and after each axis, or `None` for those that the ops work out as `same_upper_padding`.
fn padding(call: &Call<'_>, x: &Tensor, kernel: &[Dim]) -> Result<Option<[Vec<usize>; 2]>> {
    let count = kernel.len();
    let mut pads = match auto_pad(call)? {
        AutoPad::SameUpper => return Ok(None),
        AutoPad::NotSet => per_axis(call, "pads", 0, 2 * count)?,
        AutoPad::Valid => vec![0; 2 * count],
        AutoPad::SameLower => {
            let (strides, dilations) = (per_axis(call, "strides", 1, count)?, per_axis(call, "dilations", 1, count)?);
            let total = |axis: usize| same_total(x.size(axis + 2), kernel[axis], strides[axis], dilations[axis]).get();
            let totals = (0..count).map(total).collect::<Result<Vec<_>>>()?;
            totals.iter().map(|total| total.div_ceil(2)).chain(totals.iter().map(|total| total / 2)).collect()
        }
    };
    let after = pads.split_off(count);
    Ok(Some([pads, after]))
}

/// Both margins together, with which an axis keeps its `size` but for the stride.
fn same_total(size: Dim, kernel: Dim, stride: usize, dilation: usize) -> Dim {
    ((kernel - 1) * dilation - (size - 1) % stride).max(0)
}

fn convolution_options(call: &Call<'_>, count: usize) -> Result<ConvOptions> {
    let options = ConvOptions::new().groups(call.get_or("group", 1)?);
    Ok(options.stride(&per_axis(call, "strides", 1, count)?[..]).dilation(&per_axis(call, "dilations", 1, count)?[..]))
}

pub(super) fn convolution(call: &Call<'_>, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let count = spatial_axes(weight)?;
    let options = match (convolution_options(call, count)?, padding(call, x, &weight.shape()[2..])?) {
        (options, Some([before, after])) => options.uneven_padding(&before[..], &after[..]),
        (options, None) => options.same_upper_padding(),
    };
    convolve(x.of_rank("the image", weight.rank()..=weight.rank())?, weight, bias, options)
}

/// The margins of a node's convolution, as [`Tensor::pad`] takes them.
pub(super) fn convolution_margins(call: &Call<'_>, x: &Tensor, weight: &Tensor) -> Result<Vec<Dim>> {
    let (count, kernel) = (spatial_axes(weight)?, &weight.shape()[2..]);
    let (strides, dilations) = (per_axis(call, "strides", 1, count)?, per_axis(call, "dilations", 1, count)?);
    let given = padding(call, x, kernel)?;
    let around = |axis: usize| match &given {
        Some([before, after]) => [before[axis].into(), after[axis].into()],
        None => {
            let total = same_total(x.size(axis + 2), kernel[axis], strides[axis], dilations[axis]);
            [total / 2, total - total / 2]
        }
    };
    Ok((0..count).rev().flat_map(around).collect())
}

/// A node's convolution of an image that has those margins already.
pub(super) fn unpadded_convolution(call: &Call<'_>, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let options = convolution_options(call, spatial_axes(weight)?)?;
    convolve(x.of_rank("the image", weight.rank()..=weight.rank())?, weight, None, options)
}

/// The whole result is computed, and then cut or extended to the size that the attributes ask for.
fn transposed(call: &Call<'_>) -> Result<Tensor> {
    let weight = call.tensor(1)?;
    let (count, x) = (spatial_axes(&weight)?, call.of_rank(0, weight.rank()..=weight.rank())?);
    let (pads, extra) = (per_axis(call, "pads", 0, 2 * count)?, per_axis(call, "output_padding", 0, count)?);
    let (strides, mode) = (per_axis(call, "strides", 1, count)?, auto_pad(call)?);
    let asked = call.attribute::<Vec<usize>>("output_shape")?.filter(|sizes| sizes.len() >= count);
    in_working_precision(&x, |x| {
        let whole = convolve_transposed(&x, &weight.cast(x.dtype()), None, convolution_options(call, count)?)?;
        let around = |axis: usize| {
            let size = match (&asked, mode) {
                (Some(sizes), _) => Dim::from(sizes[sizes.len() - count + axis]),
                (None, AutoPad::SameUpper | AutoPad::SameLower) => x.size(axis + 2) * strides[axis],
                (None, _) => {
                    return (axis + 2, [0 - Dim::from(pads[axis]), Dim::from(extra[axis]) - pads[count + axis]]);
                }
            };
            let cut = (whole.size(axis + 2) + extra[axis] - size).max(0);
            let before = if mode == AutoPad::SameUpper { cut / 2 } else { cut - cut / 2 };
            (axis + 2, [0 - before, size + before - whole.size(axis + 2)])
        };
        let y = whole.pad(margins(x.rank(), (0..count).map(around)), 0);
        Ok(call.optional(2)?.map_or(y.clone(), |bias| &y + y.along_axis(1, &bias)))
    })
}

fn causal(call: &Call<'_>) -> Result<Vec<Value>> {
    let (x, weight, dilation) = (call.of_rank(0, 3..=3)?, call.of_rank(1, 3..=3)?, call.get_or("dilation", 1usize)?);
    let (length, history) = (x.size(2), (weight.size(2) - 1) * dilation);
    let past = call.optional(3)?.unwrap_or_else(|| Tensor::zeros((x.size(0), x.size(1), history), x.dtype()));
    let joined = Tensor::cat(&[past, x], 2);
    let y = in_working_precision(&joined, |joined| {
        // One more sample gives a window even where the input is empty.
        let options = ConvOptions::new().dilation(dilation).groups(weight.size(0).get()?).uneven_padding(0, 1);
        let bias = call.optional(2)?.map(|bias| bias.cast(joined.dtype()));
        let y = joined.conv1d(&weight.cast(joined.dtype()), bias.as_ref(), options).narrow(2, 0, length);
        Ok(if call.choice("activation", &[("none", false), ("silu", true), ("swish", true)])? { y.silu() } else { y })
    })?;
    values([y, joined.narrow(2, length, history)])
}

fn pool_options(call: &Call<'_>, x: &Tensor) -> Result<PoolOptions> {
    let count = spatial_axes(x)?;
    let kernel = per_axis(call, "kernel_shape", 0, count)?;
    let options = PoolOptions::new(&kernel[..])
        .stride(&per_axis(call, "strides", 1, count)?[..])
        .dilation(&per_axis(call, "dilations", 1, count)?[..])
        .ceil_mode(call.flag("ceil_mode")? && auto_pad(call)? == AutoPad::NotSet);
    Ok(match padding(call, x, &kernel.iter().map(|&size| size.into()).collect::<Vec<_>>())? {
        Some([before, after]) => options.uneven_padding(&before[..], &after[..]),
        None => options.same_upper_padding(),
    })
}

pub(super) fn average(call: &Call<'_>, x: &Tensor) -> Result<Tensor> {
    let counts_margin = call.flag("count_include_pad")?;
    let is_dilated = per_axis(call, "dilations", 1, spatial_axes(x)?)?.iter().any(|&dilation| dilation > 1);
    ensure!(
        !(is_dilated && counts_margin && call.flag("ceil_mode")?),
        Unsupported,
        "with dilations, ceil_mode and count_include_pad, ONNX and ONNX Runtime divide by different counts"
    );
    average_pool(x, spatial_axes(x)?, pool_options(call, x)?.count_include_pad(counts_margin))
}

fn max(call: &Call<'_>) -> Result<Vec<Value>> {
    let x = call.tensor(0)?;
    let (count, options) = (spatial_axes(&x)?, pool_options(call, &x)?);
    if !call.wants(1) {
        return values([max_pool(&x, count, options)?]);
    }
    let (y, in_channel) = max_pool_with_indices(&x, count, options)?;
    let sizes = &x.shape()[2..];
    let mut position = in_channel.clone();
    if call.flag("storage_order")? {
        let mut rest = in_channel;
        position = rest.zeros_like();
        for &size in sizes.iter().rev() {
            (position, rest) = (position * size + &rest % size, rest.floor_divide(size));
        }
    }
    let channel = y.positions_on(0) * x.size(1) + y.positions_on(1);
    values([y, sizes.iter().fold(channel, |start, &size| start * size) + position])
}

fn norm_pool(call: &Call<'_>) -> Result<Tensor> {
    // A window that overhangs has fewer cells, by which its mean would have to be multiplied.
    call.only_default("ceil_mode", false)?;
    let p = call.get_or("p", 2i64)? as f64;
    let cells: f64 = call.get::<Vec<usize>>("kernel_shape")?.into_iter().map(|size| size as f64).product();
    in_working_precision(&call.tensor(0)?, |x| {
        Ok((average_pool(&x.abs().pow(p), spatial_axes(&x)?, pool_options(call, &x)?)? * cells).pow(1.0 / p))
    })
}

fn globally(call: &Call<'_>, reduce: impl FnOnce(&Tensor, &[usize]) -> Tensor) -> Result<Tensor> {
    let x = call.of_rank(0, 2..=usize::MAX)?;
    // As with the other pools, the channels are last inside, so that the permutes around convolutions cancel.
    Ok(reduce(&x.movedim(1, -1), &(1..x.rank() - 1).collect::<Vec<_>>()).movedim(-1, 1))
}

fn unpool(call: &Call<'_>) -> Result<Tensor> {
    let [x, indices] = call.tensors()?;
    let count = spatial_axes(&x)?;
    let (kernel, strides) = (per_axis(call, "kernel_shape", 0, count)?, per_axis(call, "strides", 1, count)?);
    let (pads, mut shape) = (per_axis(call, "pads", 0, 2 * count)?, x.shape());
    for (axis, size) in shape[2..].iter_mut().enumerate() {
        *size = (*size - 1) * strides[axis] + kernel[axis] - pads[axis] - pads[count + axis];
    }
    if call.has(2) {
        shape = call.lengths(2)?;
    }
    let zeros = Tensor::zeros(&shape, x.dtype()).flatten(0, -1);
    Ok(zeros.index_copy(0, &indices.flatten(0, -1), &x.flatten(0, -1)).reshape(shape))
}

/// Each element of a column is added to the cell that its window and its place in that window give.
fn col2im(call: &Call<'_>) -> Result<Tensor> {
    let (columns, image, block) = (call.of_rank(0, 3..=3)?, call.lengths(1)?, call.lengths(2)?);
    let count = image.len();
    if block.len() != count {
        bail!(Shape, "a block of {} axes does not fit an image of {count}", block.len());
    }
    let (strides, dilations) = (per_axis(call, "strides", 1, count)?, per_axis(call, "dilations", 1, count)?);
    let pads = per_axis(call, "pads", 0, 2 * count)?;
    let padded: Vec<Dim> = (0..count).map(|axis| image[axis] + pads[axis] + pads[count + axis]).collect();
    // `[place in the block, window]`, over the axes so far.
    let mut cells = Tensor::zeros([1, 1], DType::I64);
    for axis in 0..count {
        let windows = (padded[axis] - (block[axis] - 1) * dilations[axis] - 1) / strides[axis] + 1;
        let own =
            Tensor::positions(block[axis]).unsqueeze(1) * dilations[axis] + Tensor::positions(windows) * strides[axis];
        cells = (cells.unsqueeze(1).unsqueeze(3) * padded[axis] + own.unsqueeze(1)).flatten(2, 3).flatten(0, 1);
    }
    let columns = columns.unflatten(1, (-1, cells.size(0)));
    let canvas = Tensor::zeros([&columns.shape()[..2], &padded].concat(), columns.dtype());
    let sums = canvas.flatten(2, -1).index_add(2, &cells.flatten(0, 1), &columns.flatten(2, 3)).reshape(canvas.shape());
    Ok((0..count).fold(sums, |sums, axis| sums.narrow(axis + 2, pads[axis], image[axis])))
}
