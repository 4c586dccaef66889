//! Resampling.

use super::{Call, Operator, in_working_precision, one};
use crate::base::{DType, MAX_ELEMENTS, Result, bail, ensure};
use crate::import::indices::size_in;
use crate::ops::options::{Interpolation, PadMode};
use crate::ops::scaled;
use crate::tensor::{Dim, Tensor, resolve_axes};

const RESIZE: &str = "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
                      keep_aspect_ratio_policy mode nearest_mode scales";

pub(super) const OPERATORS: &[Operator] = &[
    one("Resize", 4, RESIZE, resize),
    one("Upsample", 2, RESIZE, resize),
    one("GridSample", 2, "align_corners mode padding_mode", grid_sample),
    one("AffineGrid", 2, "align_corners", affine_grid),
];

/// A scale that is a whole number of these parts has products with sizes that an `f32` holds.
const FINEST_EXACT: f64 = 256.0;

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Nearest,
    Linear,
    Cubic,
}

/// How a position of the result maps to one of the input.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    HalfPixelForNearest,
    CropAndResize,
}

/// One axis that changes.
struct Stretch {
    axis: usize,
    from: Dim,
    to: Dim,
    /// The scale as a fraction of two scalars, so that a position that falls on a sample is found exactly. One from
    /// `scales` is an `f32`, and so are its products and quotients: 10 times 0.7 is 7 only after that rounding.
    above: Tensor,
    below: Tensor,
    /// Whether it is known to shrink or grow by this factor.
    factor: Option<f64>,
}

fn number(size: Dim) -> Tensor {
    Tensor::full((), size, DType::F64)
}

fn resize(call: &Call<'_>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let filters = [
        ("nearest", Filter::Nearest),
        ("linear", Filter::Linear),
        ("bilinear", Filter::Linear),
        ("cubic", Filter::Cubic),
    ];
    let (filter, mapping) = (call.choice("mode", &filters)?, mapping(call)?);
    let axes = resolve_axes(call.get_or("axes", (0..x.rank() as i64).collect::<Vec<_>>())?, x.rank())?;
    let mut stretches: Vec<(usize, Stretch)> = stretches(call, &x, &axes)?.into_iter().enumerate().collect();
    let moves = matches!(mapping, Mapping::CropAndResize | Mapping::HalfPixelForNearest);
    stretches.retain(|(_, stretch)| moves || stretch.factor != Some(1.0));

    // With the channels last, the permutes cancel against those of the convolutions around it.
    let keeps_channels = x.rank() > 2 && stretches.iter().all(|(_, stretch)| stretch.axis > 1);
    let working = if filter == Filter::Nearest || x.dtype() == DType::F64 { x.dtype() } else { DType::F32 };
    let mut y = if keeps_channels { x.movedim(1, -1) } else { x.clone() }.cast(working);
    let mut outside = Vec::new();
    for (number, stretch) in stretches.iter().rev() {
        let axis = stretch.axis - usize::from(keeps_channels);
        let region =
            || call.tensor(1).map(|roi| [*number, number + axes.len()].map(|at| roi.select(0, at).cast(DType::F64)));
        let source = stretch.source(mapping, region)?;
        y = match filter {
            Filter::Nearest => {
                y.index_select(axis, &nearest(call, &source, stretch)?.cast(DType::I64).clamp(0, stretch.from - 1))
            }
            _ => filtered(call, &y, axis, &source, stretch, filter)?,
        };
        if mapping == Mapping::CropAndResize {
            outside.push(y.along_axis(axis, &(source.lt(0) | source.gt(stretch.from - 1))));
        }
    }
    for outside in outside {
        y = y.masked_fill(&outside, call.get_or("extrapolation_value", 0.0)?);
    }
    let y = if x.dtype().is_float() || filter == Filter::Nearest { y } else { y.round() }.cast(x.dtype());
    Ok(if keeps_channels { y.movedim(-1, 1) } else { y })
}

fn mapping(call: &Call<'_>) -> Result<Mapping> {
    let mappings = [
        ("half_pixel", Mapping::HalfPixel),
        ("half_pixel_symmetric", Mapping::HalfPixelSymmetric),
        ("pytorch_half_pixel", Mapping::PytorchHalfPixel),
        ("align_corners", Mapping::AlignCorners),
        ("asymmetric", Mapping::Asymmetric),
        ("tf_half_pixel_for_nn", Mapping::HalfPixelForNearest),
        ("tf_crop_and_resize", Mapping::CropAndResize),
    ];
    if call.opset() < 11 { Ok(Mapping::Asymmetric) } else { call.choice("coordinate_transformation_mode", &mappings) }
}

fn stretches(call: &Call<'_>, x: &Tensor, axes: &[usize]) -> Result<Vec<Stretch>> {
    let is_given =
        |number: usize| call.optional(number).map(|own| own.is_some_and(|own| own.numel().known() != Some(0)));
    let scales = if call.opset() < 11 { 1 } else { 2 };
    let by_factor = |(&axis, factor): (&usize, f64)| {
        ensure!(factor > 0.0 && factor <= MAX_ELEMENTS as f64, Argument, "cannot scale by {factor}");
        let (from, above, below) = (x.size(axis), Tensor::scalar(factor as f32), Tensor::scalar(1.0f64));
        let is_never_rounded = (factor * FINEST_EXACT).fract() == 0.0;
        let to = if is_never_rounded { scaled(from, factor)? } else { size_in(&(&above * from), 0)? };
        Ok(Stretch { axis, from, to, above, below, factor: Some(factor) })
    };
    let stretches: Vec<Stretch> = if is_given(3)? {
        to_sizes(call, x, axes)?
    } else if let Some(factors) = call.attribute::<Vec<f64>>("scales")? {
        axes.iter().zip(factors).map(by_factor).collect::<Result<_>>()?
    } else if call.value(scales)?.constant().is_some() {
        axes.iter().zip(call.floats(scales)?).map(by_factor).collect::<Result<_>>()?
    } else {
        let by_data = |(&axis, factor): (&usize, Tensor)| {
            let (from, above, below) = (x.size(axis), factor.cast(DType::F32), Tensor::scalar(1.0f64));
            Ok(Stretch { axis, from, to: size_in(&(&above * from), 0)?, above, below, factor: None })
        };
        axes.iter().zip(call.tensor(scales)?.unbind(0)?).map(by_data).collect::<Result<_>>()?
    };
    ensure!(stretches.len() == axes.len(), Shape, "its sizes or scales are not one for each of {} axes", axes.len());
    Ok(stretches)
}

fn to_sizes(call: &Call<'_>, x: &Tensor, axes: &[usize]) -> Result<Vec<Stretch>> {
    let stretch = |(&axis, to): (&usize, Dim)| {
        let from = x.size(axis);
        let factor = if from.expr()? == to.expr()? {
            Some(1.0)
        } else {
            from.known().zip(to.known()).map(|(from, to)| to as f64 / from as f64)
        };
        Ok(Stretch { axis, from, to, above: number(to), below: number(from), factor })
    };
    let stretches = axes.iter().zip(call.lengths(3)?).map(stretch).collect::<Result<Vec<_>>>()?;
    let policies = [("stretch", None), ("not_larger", Some(true)), ("not_smaller", Some(false))];
    let Some(fits_inside) = call.choice("keep_aspect_ratio_policy", &policies)? else { return Ok(stretches) };
    let scales = Tensor::stack(&stretches.iter().map(|own| &own.above / &own.below).collect::<Vec<_>>(), 0);
    let scale = if fits_inside { scales.amin(0) } else { scales.amax(0) };
    let alike = |own: Stretch| {
        let to = size_in(&(&scale * own.from + 0.5), 0)?;
        Ok(Stretch { to, above: scale.clone(), below: Tensor::scalar(1.0f64), factor: None, ..own })
    };
    stretches.into_iter().map(alike).collect()
}

impl Stretch {
    /// Where each position of the result lies on the input's axis, as `f64`.
    fn source(&self, mapping: Mapping, region: impl FnOnce() -> Result<[Tensor; 2]>) -> Result<Tensor> {
        let (position, last) = (Tensor::arange(0, self.to, DType::F64), self.from - 1);
        let unscaled =
            |position: &Tensor| (position * &self.below / &self.above).cast(self.above.dtype()).cast(DType::F64);
        let centered = || unscaled(&(&position + 0.5)) - 0.5;
        let is_single = number(self.to).eq(1);
        Ok(match mapping {
            Mapping::HalfPixel => centered(),
            Mapping::HalfPixelSymmetric => {
                let unrounded = self.above.cast(DType::F64) * self.from / &self.below;
                centered() + (1.0 - number(self.to) / unrounded) * self.from / 2.0
            }
            Mapping::PytorchHalfPixel => is_single.where_cond(0.0, centered()),
            Mapping::AlignCorners => is_single.where_cond(0.0, position * last / (self.to - 1)),
            Mapping::Asymmetric => unscaled(&position),
            Mapping::HalfPixelForNearest => unscaled(&(position + 0.5)),
            Mapping::CropAndResize => {
                let [start, end] = region()?;
                let share = is_single.where_cond(0.5, position / (self.to - 1));
                ((end - &start) * share + start) * last
            }
        })
    }
}

fn nearest(call: &Call<'_>, source: &Tensor, stretch: &Stretch) -> Result<Tensor> {
    if call.opset() < 11 {
        return Ok(stretch.above.lt(&stretch.below).where_cond(source.ceil(), source.floor()));
    }
    Ok(match call.get_or("nearest_mode", "round_prefer_floor")? {
        "round_prefer_floor" => (source - 0.5).ceil(),
        "round_prefer_ceil" => (source + 0.5).floor(),
        "floor" => source.floor(),
        "ceil" => source.ceil(),
        other => bail!(Unsupported, "nearest_mode = {other:?} is not supported"),
    })
}

/// A weighted sum of the samples around each `source`.
fn filtered(
    call: &Call<'_>,
    x: &Tensor,
    axis: usize,
    source: &Tensor,
    stretch: &Stretch,
    filter: Filter,
) -> Result<Tensor> {
    let (antialiases, radius) = (call.flag("antialias")?, if filter == Filter::Cubic { 2 } else { 1 });
    // To antialias is to widen the filter by as much as the axis shrinks.
    let (reach, sharpness) = match (antialiases, stretch.factor) {
        (false, _) => (Dim::from(radius), Tensor::scalar(1.0f64)),
        (true, Some(factor)) => {
            (Dim::from((radius as f64 / factor.min(1.0)).ceil() as i64), Tensor::scalar(factor.min(1.0)))
        }
        (true, None) => {
            let sharpness = (&stretch.above / &stretch.below).clamp_max(1.0);
            (size_in(&(radius as f64 / &sharpness).ceil(), 1)?, sharpness)
        }
    };
    let source = source.unsqueeze(-1);
    let taps = source.floor() + Tensor::arange(1 - reach, reach + 1, DType::F64);
    let distance = (&taps - source) * sharpness;
    let mode = if filter == Filter::Cubic { Interpolation::Cubic } else { Interpolation::Linear };
    let mut weights = crate::ops::filter_weight(&distance, mode, call.get_or("cubic_coeff_a", -0.75)?);
    let excludes = call.flag("exclude_outside")?;
    if excludes {
        weights = (taps.ge(0) & taps.lt(stretch.from)).where_cond(weights, 0);
    }
    if excludes || antialiases {
        weights = &weights / weights.sum_keepdim(-1);
    }
    let samples = x.slices_at(axis, &taps.cast(DType::I64).clamp(0, stretch.from - 1))?;
    Ok(crate::ops::weighted_sum(&samples, &samples.along_axis(axis + 1, &weights.cast(x.dtype())), axis + 1))
}

fn grid_sample(call: &Call<'_>) -> Result<Tensor> {
    let [x, grid] = call.tensors()?;
    ensure!(x.rank() == 4, Unsupported, "only images with two axes can be sampled, not {}", x.shown());
    let modes = [
        ("linear", Interpolation::Linear),
        ("bilinear", Interpolation::Linear),
        ("nearest", Interpolation::Nearest),
        ("cubic", Interpolation::Cubic),
        ("bicubic", Interpolation::Cubic),
    ];
    let paddings = [("zeros", PadMode::ZEROS), ("border", PadMode::Replicate), ("reflection", PadMode::Reflect)];
    let (mode, outside) = (call.choice("mode", &modes)?, call.choice("padding_mode", &paddings)?);
    in_working_precision(&x, |x| Ok(x.grid_sample(&grid.cast(x.dtype()), mode, outside, call.flag("align_corners")?)))
}

fn affine_grid(call: &Call<'_>) -> Result<Tensor> {
    let size = call.lengths(1)?;
    ensure!(size.len() > 2, Shape, "its size has {} axes, and so no image", size.len());
    Ok(crate::import::layers::affine_grid(&call.of_rank(0, 3..=3)?, &size[2..], call.flag("align_corners")?))
}
