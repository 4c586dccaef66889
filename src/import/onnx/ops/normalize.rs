//! Norms.

use super::{Call, Operator, Value, in_working_precision, one, several, values};
use crate::base::{DType, Result, ensure};
use crate::tensor::{Tensor, resolve_axis};

const LAYER: &str = "axis epsilon stash_type";

pub(super) const OPERATORS: &[Operator] = &[
    several("BatchNormalization", 5, "epsilon momentum spatial training_mode", batch_norm),
    one("InstanceNormalization", 3, "epsilon", |call| {
        let [x, scale, bias] = call.tensors()?;
        Ok(x.group_norm(x.size(1), &scale, &bias, epsilon(call)?))
    }),
    one("GroupNormalization", 3, "epsilon num_groups stash_type", group_norm),
    several("LayerNormalization", 3, LAYER, |call| layer(call, Kind::Centered)),
    several("RMSNormalization", 2, LAYER, |call| layer(call, Kind::RootMeanSquare)),
    several("SimplifiedLayerNormalization", 2, LAYER, |call| layer(call, Kind::RootMeanSquare)),
    one("LpNormalization", 1, "axis p", |call| {
        in_working_precision(&call.tensor(0)?, |x| {
            let norm = x.norm_keepdim(call.get_or("axis", -1i64)?, call.get_or("p", 2i64)? as f64);
            Ok(x / norm.eq(0).where_cond(1, &norm))
        })
    }),
    one("MeanVarianceNormalization", 1, "axes epsilon", mean_variance),
    one("LRN", 1, "alpha beta bias size", local_response),
    several("SkipLayerNormalization", 5, "epsilon", |call| skip(call, Kind::Centered)).contrib(),
    several("SkipSimplifiedLayerNormalization", 4, "epsilon", |call| skip(call, Kind::RootMeanSquare)).contrib(),
    several("EmbedLayerNormalization", 9, "epsilon mask_index_type", embed).contrib(),
];

/// The default of ONNX Runtime's operators.
const CONTRIB_EPSILON: f64 = 1e-12;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Centered,
    RootMeanSquare,
}

fn epsilon(call: &Call<'_>) -> Result<f64> {
    call.get_or("epsilon", 1e-5)
}

fn batch_norm(call: &Call<'_>) -> Result<Vec<Value>> {
    let [x, scale, bias, mean, variance] = call.tensors()?;
    x.of_rank("the input", 2..=usize::MAX)?;
    if !call.get_or("spatial", true)? {
        return values([(x - mean) * (variance + epsilon(call)?).rsqrt() * scale + bias]);
    }
    if !call.flag("training_mode")? {
        return values([x.batch_norm(Some((&mean, &variance)), &scale, &bias, epsilon(call)?)]);
    }
    let (axes, momentum) = ((0..x.rank()).filter(|&axis| axis != 1).collect::<Vec<_>>(), call.get_or("momentum", 0.9)?);
    let updated = |old: Tensor, new: Tensor| (&old * momentum + new * (1.0 - momentum)).cast(old.dtype());
    let (new_mean, new_variance) = (x.mean(&axes), x.var(&axes, 0));
    values([
        x.batch_norm(None, &scale, &bias, epsilon(call)?),
        updated(mean, new_mean),
        updated(variance, new_variance),
    ])
}

fn group_norm(call: &Call<'_>) -> Result<Tensor> {
    let ([x, mut scale, mut bias], groups) = (call.tensors()?, call.get::<usize>("num_groups")?);
    // Before opset 21, a group has one scale and one bias.
    if call.opset() < 21 && scale.size(0).known() != x.size(1).known() {
        [scale, bias] = [scale, bias].map(|own| own.repeat_interleave(x.size(1) / groups, 0));
    }
    Ok(x.group_norm(groups, &scale, &bias, epsilon(call)?))
}

/// The result, the mean, and the reciprocal of the deviation, over the axes from `first` on. The last two stay wide.
fn normalized(x: &Tensor, first: usize, kind: Kind, affine: [Option<Tensor>; 2], epsilon: f64) -> [Tensor; 3] {
    let (wide, axes) = (x.cast(x.dtype().widened()), (first..x.rank()).collect::<Vec<_>>());
    let mean = wide.mean_keepdim(&axes);
    let centered = if kind == Kind::Centered { wide - &mean } else { wide };
    let reciprocal = (centered.square().mean_keepdim(&axes) + epsilon).rsqrt();
    let [scale, bias] = affine;
    let dtype = scale.as_ref().map_or(x.dtype(), Tensor::dtype);
    let scaled = scale.into_iter().fold(&reciprocal * centered, |y, scale| y * scale);
    [bias.into_iter().fold(scaled, |y, bias| y + bias).cast(dtype), mean, reciprocal]
}

fn layer(call: &Call<'_>, kind: Kind) -> Result<Vec<Value>> {
    let x = call.tensor(0)?;
    let first = resolve_axis(call.get_or("axis", -1i64)?, x.rank())?;
    let [y, mean, reciprocal] = normalized(&x, first, kind, [Some(call.tensor(1)?), call.optional(2)?], epsilon(call)?);
    let stash = call.dtype_or("stash_type", DType::F32)?;
    match kind {
        Kind::Centered => values([y, mean.cast(stash), reciprocal.cast(stash)]),
        Kind::RootMeanSquare => values([y, reciprocal.cast(stash)]),
    }
}

fn skip(call: &Call<'_>, kind: Kind) -> Result<Vec<Value>> {
    let (beta, bias) =
        if kind == Kind::Centered { (call.optional(3)?, call.optional(4)?) } else { (None, call.optional(3)?) };
    let x = call.of_rank(0, 1..=usize::MAX)?;
    let sum = bias.map_or(x.clone(), |bias| &x + bias) + call.tensor(1)?;
    let epsilon = call.get_or("epsilon", CONTRIB_EPSILON)?;
    let [y, mean, reciprocal] = normalized(&sum, x.rank() - 1, kind, [Some(call.tensor(2)?), beta], epsilon);
    values([y, mean, reciprocal, sum])
}

fn embed(call: &Call<'_>) -> Result<Vec<Value>> {
    let ids = call.of_rank(0, 2..=2)?;
    let positions = call.optional(8)?.unwrap_or_else(|| Tensor::positions(ids.size(1)));
    let mut sum = ids.embedding(&call.tensor(2)?) + positions.embedding(&call.tensor(3)?);
    if let Some(segments) = call.optional(1)? {
        sum += segments.embedding(&call.tensor(4)?);
    }
    let y = sum.layer_norm(&call.tensor(5)?, &call.tensor(6)?, call.get_or("epsilon", CONTRIB_EPSILON)?);
    let lengths = call.optional(7)?.map_or_else(|| Tensor::zeros([ids.size(0)], DType::I32), |mask| mask.eq(1).sum(1));
    values([y, lengths.cast(DType::I32), sum])
}

fn mean_variance(call: &Call<'_>) -> Result<Tensor> {
    in_working_precision(&call.tensor(0)?, |x| {
        let axes = call.get_or("axes", vec![0i64, 2, 3])?;
        let axes = if axes.is_empty() { (0..x.rank() as i64).collect() } else { axes };
        Ok((&x - x.mean_keepdim(&axes)) / (x.std_keepdim(&axes, 0) + call.get_or("epsilon", 1e-9)?))
    })
}

fn local_response(call: &Call<'_>) -> Result<Tensor> {
    let size = call.get::<usize>("size")?;
    ensure!(size > 0, Format, "its size is 0");
    let (alpha, beta, bias) = (call.get_or("alpha", 1e-4)?, call.get_or("beta", 0.75)?, call.get_or("bias", 1.0)?);
    in_working_precision(&call.tensor(0)?, |x| {
        let x = x.movedim(1, -1);
        let sums = x.square().pad([(size - 1) / 2, size / 2], 0).unfold(-1, size, 1).sum(-1);
        Ok((x / (sums * (alpha / size as f64) + bias).pow(beta)).movedim(-1, 1))
    })
}
