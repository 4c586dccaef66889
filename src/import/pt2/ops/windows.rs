//! Convolutions, pools and resampling.

use super::{Call, Operator, Value, any, one};
use crate::base::{Result, ensure};
use crate::import::layers::{
    affine_grid, average_pool, convolve, convolve_transposed, max_pool, max_pool_with_indices,
};
use crate::ops::options::{ConvOptions, Interpolation, PadMode, PoolOptions, Resize, RoiAlignOptions};
use crate::tensor::{Dim, Tensor};

const CONVOLUTION: &str = "weight bias stride padding dilation transposed output_padding groups";
const MAX_POOL: &str = "kernel_size stride padding dilation ceil_mode";
const AVERAGE_POOL: &str = "kernel_size stride padding ceil_mode count_include_pad divisor_override";
const RESIZE: &str = "output_size scale_factors align_corners scales scales_d scales_h scales_w";

pub(super) const OPERATORS: &[Operator] = &[
    one("convolution conv1d conv2d conv3d", CONVOLUTION, |call| convolution(call, call.flag("transposed")?)),
    one("conv_transpose1d conv_transpose2d conv_transpose3d", CONVOLUTION, |call| convolution(call, true)),
    one("im2col", "kernel_size dilation padding stride", |call| {
        Ok(call.x()?.im2col(counts(call, "kernel_size", 1)?, sliding(call)?))
    }),
    one("col2im", "output_size kernel_size dilation padding stride", |call| {
        Ok(call.x()?.col2im(call.get::<Vec<Dim>>("output_size")?, counts(call, "kernel_size", 1)?, sliding(call)?))
    }),
    any("max_pool1d max_pool1d_with_indices", MAX_POOL, |call| greatest(call, 1)),
    any("max_pool2d max_pool2d_with_indices", MAX_POOL, |call| greatest(call, 2)),
    any("max_pool3d max_pool3d_with_indices", MAX_POOL, |call| greatest(call, 3)),
    one("avg_pool1d", AVERAGE_POOL, |call| average(call, 1)),
    one("avg_pool2d", AVERAGE_POOL, |call| average(call, 2)),
    one("avg_pool3d", AVERAGE_POOL, |call| average(call, 3)),
    one("adaptive_avg_pool1d", "output_size", |call| Ok(call.x()?.adaptive_avg_pool1d(output_size(call)?))),
    one("adaptive_avg_pool2d _adaptive_avg_pool2d", "output_size", |call| {
        Ok(call.x()?.adaptive_avg_pool2d(output_size(call)?))
    }),
    one("adaptive_avg_pool3d _adaptive_avg_pool3d", "output_size", |call| {
        Ok(call.x()?.adaptive_avg_pool3d(output_size(call)?))
    }),
    one("adaptive_max_pool1d", "output_size", |call| Ok(call.x()?.adaptive_max_pool1d(output_size(call)?))),
    one("adaptive_max_pool2d", "output_size", |call| Ok(call.x()?.adaptive_max_pool2d(output_size(call)?))),
    one("adaptive_max_pool3d", "output_size", |call| Ok(call.x()?.adaptive_max_pool3d(output_size(call)?))),
    one("upsample_nearest1d upsample_nearest2d upsample_nearest3d", RESIZE, |call| {
        resize(call, Interpolation::Nearest, false)
    }),
    one("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", RESIZE, |call| {
        resize(call, Interpolation::NearestExact, false)
    }),
    one("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", RESIZE, |call| {
        resize(call, Interpolation::Linear, false)
    }),
    one("upsample_bicubic2d", RESIZE, |call| resize(call, Interpolation::Cubic, false)),
    one("_upsample_bilinear2d_aa", RESIZE, |call| resize(call, Interpolation::Linear, true)),
    one("_upsample_bicubic2d_aa", RESIZE, |call| resize(call, Interpolation::Cubic, true)),
    one("grid_sampler grid_sampler_2d", "grid interpolation_mode padding_mode align_corners", |call| {
        let mode = call.numbered(
            "interpolation_mode",
            0,
            &[Interpolation::Linear, Interpolation::Nearest, Interpolation::Cubic],
        )?;
        let outside =
            call.numbered("padding_mode", 0, &[PadMode::Constant(0.0), PadMode::Replicate, PadMode::Reflect])?;
        Ok(call.x()?.grid_sample(&call.tensor("grid")?, mode, outside, call.flag("align_corners")?))
    }),
    one("affine_grid_generator", "theta size align_corners", |call| {
        Ok(affine_grid(
            &call.x()?,
            call.get::<Vec<Dim>>("size")?.get(2..).unwrap_or_default(),
            call.flag("align_corners")?,
        ))
    }),
    one("torchvision.roi_align", "rois spatial_scale pooled_height pooled_width sampling_ratio aligned", |call| {
        let options = RoiAlignOptions::new().spatial_scale(call.get("spatial_scale")?).aligned(call.flag("aligned")?);
        let options = options.sampling_ratio(call.get::<i64>("sampling_ratio")?.max(0) as usize);
        Ok(call.x()?.roi_align(&call.tensor("rois")?, [call.get("pooled_height")?, call.get("pooled_width")?], options))
    }),
];

/// A number for each axis, or one for all.
fn counts(call: &Call<'_>, name: &str, default: usize) -> Result<Vec<usize>> {
    call.get_or(name, vec![default])
}

fn output_size(call: &Call<'_>) -> Result<Vec<Dim>> {
    call.get("output_size")
}

fn sliding(call: &Call<'_>) -> Result<ConvOptions> {
    let options = ConvOptions::new().stride(counts(call, "stride", 1)?).dilation(counts(call, "dilation", 1)?);
    Ok(match call.value("padding") {
        Some(Value::Text(_)) if call.choice("padding", &[("valid", false), ("same", true)])? => options.same_padding(),
        Some(Value::Text(_)) => options,
        _ => options.padding(counts(call, "padding", 0)?),
    })
}

fn convolution(call: &Call<'_>, is_transposed: bool) -> Result<Tensor> {
    let (x, weight, bias) = (call.x()?, call.tensor("weight")?, call.tensor_if_any("bias")?);
    let options = sliding(call)?.groups(call.get_or("groups", 1)?);
    match is_transposed {
        true => {
            convolve_transposed(&x, &weight, bias.as_ref(), options.output_padding(counts(call, "output_padding", 0)?))
        }
        false => convolve(&x, &weight, bias.as_ref(), options),
    }
}

fn pooling(call: &Call<'_>) -> Result<PoolOptions> {
    let kernel = call.get::<Vec<usize>>("kernel_size")?;
    let stride = call.optional::<Vec<usize>>("stride")?.filter(|own| !own.is_empty()).unwrap_or(kernel.clone());
    Ok(PoolOptions::new(kernel).stride(stride).padding(counts(call, "padding", 0)?).ceil_mode(call.flag("ceil_mode")?))
}

fn greatest(call: &Call<'_>, spatial: usize) -> Result<Value> {
    let (x, options) = (call.x()?, pooling(call)?.dilation(counts(call, "dilation", 1)?));
    Ok(if call.wants(1) {
        max_pool_with_indices(&x, spatial, options)?.into()
    } else {
        max_pool(&x, spatial, options)?.into()
    })
}

fn average(call: &Call<'_>, spatial: usize) -> Result<Tensor> {
    ensure!(!call.has("divisor_override"), Unsupported, "divisor_override is not supported");
    average_pool(&call.x()?, spatial, pooling(call)?.count_include_pad(call.get_or("count_include_pad", true)?))
}

fn resize(call: &Call<'_>, mode: Interpolation, antialias: bool) -> Result<Tensor> {
    let mut factors = Vec::new();
    for name in ["scale_factors", "scales", "scales_d", "scales_h", "scales_w"] {
        factors.extend(call.get_or(name, Vec::<f64>::new())?);
    }
    let to =
        if factors.is_empty() { Resize::size(output_size(call)?) } else { Resize::scale_factors(factors) }.mode(mode);
    let to = if call.flag("align_corners")? { to.align_corners(true) } else { to };
    let y = call.x()?.interpolate(to.antialias(antialias));
    // With both factors and sizes, the factors place the samples.
    let named = call.get_or("output_size", Vec::<Dim>::new())?;
    named.iter().rev().zip(y.shape().into_iter().rev()).try_for_each(|(named, own)| own.require_equal(named))?;
    Ok(y)
}
