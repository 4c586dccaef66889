//! Boxes.

use super::{Call, Operator, one};
use crate::base::{DType, Result};
use crate::control::nms_kept;
use crate::ops::options::{RoiAlignOptions, RoiMode};
use crate::tensor::Tensor;

const ROI_ALIGN: &str = "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale";

pub(super) const OPERATORS: &[Operator] =
    &[one("NonMaxSuppression", 5, "center_point_box", suppress), one("RoiAlign", 3, ROI_ALIGN, roi_align)];

/// A row of the sample, the class and the box for each box that is kept.
fn suppress(call: &Call<'_>) -> Result<Tensor> {
    let ([first, second], scores) = (call.of_rank(0, 3..=3)?.chunk(2), call.of_rank(1, 3..=3)?);
    let corners = match call.flag("center_point_box")? {
        true => [&first - &second / 2.0, first + second / 2.0],
        false => [first.minimum(&second), first.maximum(second)],
    };
    let (scores, order) = scores.sort(2, true);
    let shape = (scores.size(0), scores.size(1), scores.size(2), 4);
    let boxes = Tensor::cat(&corners, 2).unsqueeze(1).expand(shape).gather(2, &order.unsqueeze(3).expand(shape));
    let number = |input: usize, dtype| {
        call.optional(input).map(|own| own.map_or(Tensor::zeros((), dtype), |own| own.reshape(())))
    };
    let candidates =
        if call.has(4) { scores.gt(number(4, DType::F32)?) } else { Tensor::ones(scores.shape(), DType::Bool) };
    let kept =
        nms_kept(&boxes.flatten(0, 1), &candidates.flatten(0, 1), &number(3, DType::F32)?, &number(2, DType::I64)?);
    let places = kept.reshape(scores.shape()).nonzero();
    let found = order.index(&places.unbind(1)?);
    Ok(Tensor::cat(&[places.narrow(1, 0, 2), found.unsqueeze(1)], 1))
}

fn roi_align(call: &Call<'_>) -> Result<Tensor> {
    let [x, boxes, samples] = call.tensors()?;
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let options = RoiAlignOptions::new()
        .spatial_scale(call.get_or("spatial_scale", 1.0)?)
        .sampling_ratio(call.get_or("sampling_ratio", 0)?)
        .aligned(call.opset() >= 16 && call.choice("coordinate_transformation_mode", &modes)?)
        .mode(call.choice("mode", &[("avg", RoiMode::Mean), ("max", RoiMode::Max)])?);
    let rois = Tensor::cat(&[samples.unsqueeze(1).cast(boxes.dtype()), boxes], 1);
    Ok(x.roi_align(&rois, [call.get_or("output_height", 1)?, call.get_or("output_width", 1)?], options))
}
