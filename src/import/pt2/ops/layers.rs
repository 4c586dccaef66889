//! Products, attention, norms and losses.

use super::{Call, Operator, Value, any, one, refuse_dropout};
use crate::base::{DType, Result, ensure};
use crate::ops::options::{AttentionOptions, CrossEntropyOptions, LossReduction};
use crate::tensor::{Dim, Tensor, resolve_axis};

const ATTENTION: &str = "query key value attn_mask dropout_p is_causal scale enable_gqa";
const BATCH_NORM: &str = "weight bias running_mean running_var training momentum eps cudnn_enabled";
const CLASS_LOSS: &str = "target weight reduction ignore_index label_smoothing";

pub(super) const OPERATORS: &[Operator] = &[
    one("matmul mm bmm mv dot", "other mat2 vec tensor", |call| Ok(call.x()?.matmul(&call.at(1)?))),
    one("outer", "vec2", |call| Ok(call.x()?.outer(&call.tensor("vec2")?))),
    one("addmm baddbmm addmv", "mat1 mat2 batch1 batch2 mat vec beta alpha", add_product),
    one("linear", "weight bias", |call| {
        Ok(call.x()?.linear(&call.tensor("weight")?, call.tensor_if_any("bias")?.as_ref()))
    }),
    one("einsum", "equation tensors path", |call| {
        Ok(Tensor::einsum(call.get("equation")?, &call.get::<Vec<Tensor>>("tensors")?))
    }),
    one("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu", ATTENTION, attention),
    one("cdist _cdist_forward", "x1 x2 p compute_mode", |call| {
        Ok(call.x()?.cdist(&call.tensor("x2")?, call.get_or("p", 2.0)?))
    }),
    one("cosine_similarity", "x1 x2 dim eps", |call| {
        Ok(call.x()?.cosine_similarity(&call.tensor("x2")?, call.axis(1)?, call.get_or("eps", 1e-8)?))
    }),
    one("layer_norm native_layer_norm", "normalized_shape weight bias eps cudnn_enable", |call| {
        let eps = call.get_or("eps", 1e-5)?;
        over_last_axes(call, |x, weight, bias| x.layer_norm(weight, bias, eps))
    }),
    one("rms_norm _fused_rms_norm", "normalized_shape weight eps", |call| {
        let eps =
            call.get_or("eps", if call.x()?.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() })?;
        over_last_axes(call, |x, weight, _| x.rms_norm(weight, eps))
    }),
    one("group_norm native_group_norm", "num_groups group weight bias eps cudnn_enabled N C HxW", |call| {
        let ([weight, bias], groups) =
            (affine(call)?, call.get::<Dim>(if call.has("group") { "group" } else { "num_groups" })?);
        Ok(call.x()?.group_norm(groups, weight.as_ref(), bias.as_ref(), call.get_or("eps", 1e-5)?))
    }),
    one(
        "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training",
        BATCH_NORM,
        batch_norm,
    ),
    one("instance_norm", "weight bias running_mean running_var use_input_stats momentum eps cudnn_enabled", |call| {
        let [weight, bias] = affine(call)?;
        match call.flag("use_input_stats")? && !call.has("running_mean") {
            true => Ok(call.x()?.instance_norm(weight.as_ref(), bias.as_ref(), call.get("eps")?)),
            false => batch_norm(call),
        }
    }),
    any("_weight_norm _weight_norm_interface", "v g dim", weight_norm),
    one("cross_entropy_loss", CLASS_LOSS, |call| {
        Ok(call.x()?.cross_entropy(&call.tensor("target")?, class_loss(call)?))
    }),
    one("nll_loss nll_loss_nd", CLASS_LOSS, |call| Ok(call.x()?.nll_loss(&call.tensor("target")?, class_loss(call)?))),
    one("mse_loss", "target reduction", |call| Ok(call.x()?.mse_loss(&call.tensor("target")?, reduction(call)?))),
    one("smooth_l1_loss", "target reduction beta", |call| {
        Ok(call.x()?.smooth_l1_loss(&call.tensor("target")?, reduction(call)?, call.get_or("beta", 1.0)?))
    }),
    one("huber_loss", "target reduction delta", |call| {
        Ok(call.x()?.huber_loss(&call.tensor("target")?, reduction(call)?, call.get_or("delta", 1.0)?))
    }),
    one("l1_loss", "target reduction", |call| Ok(call.x()?.l1_loss(&call.tensor("target")?, reduction(call)?))),
];

fn add_product(call: &Call<'_>) -> Result<Tensor> {
    let scaled = |x: Tensor, by: f64| if by == 1.0 { x } else { (&x * by).cast(x.dtype()) };
    let product = scaled(call.at::<Tensor>(1)?.matmul(&call.at(2)?), call.get_or("alpha", 1.0)?);
    // With a factor of 0, not even a NaN of the first operand shows.
    Ok(match call.get_or("beta", 1.0)? {
        0.0 => product,
        beta => product + scaled(call.x()?, beta),
    })
}

fn attention(call: &Call<'_>) -> Result<Tensor> {
    refuse_dropout(call.get_or("dropout_p", 0.0)? > 0.0)?;
    let options = AttentionOptions::from(call.tensor_if_any("attn_mask")?.as_ref());
    let options = options.causal(call.flag("is_causal")?).grouped(call.flag("enable_gqa")?);
    let (query, key, value) = (call.x()?, call.tensor("key")?, call.tensor("value")?);
    Ok(match call.optional("scale")? {
        Some(scale) => query.scaled_dot_product_attention(&key, &value, options.scale(scale)),
        None => query.scaled_dot_product_attention(&key, &value, options),
    })
}

fn affine(call: &Call<'_>) -> Result<[Option<Tensor>; 2]> {
    Ok([call.tensor_if_any("weight")?, call.tensor_if_any("bias")?])
}

/// `norm` is for one axis, so several are joined for it.
fn over_last_axes(
    call: &Call<'_>,
    norm: impl Fn(&Tensor, Option<&Tensor>, Option<&Tensor>) -> Tensor,
) -> Result<Tensor> {
    let (x, axes) = (call.x()?, call.get::<Vec<Dim>>("normalized_shape")?.len() as i64);
    let [weight, bias] = affine(call)?.map(|own| own.map(|own| own.flatten(0, -1)));
    Ok(norm(&x.flatten(-axes, -1), weight.as_ref(), bias.as_ref()).reshape(x.shape()))
}

fn batch_norm(call: &Call<'_>) -> Result<Tensor> {
    let ([weight, bias], running) =
        (affine(call)?, call.tensor_if_any("running_mean")?.zip(call.tensor_if_any("running_var")?));
    let updates = running.is_some() && (call.flag("training")? || call.flag("use_input_stats")?);
    ensure!(!updates, Unsupported, "a norm in training mode is not supported; call eval() before exporting");
    let running = running.as_ref().map(|(mean, variance)| (mean, variance));
    Ok(call.x()?.batch_norm(running, weight.as_ref(), bias.as_ref(), call.get("eps")?))
}

fn weight_norm(call: &Call<'_>) -> Result<Value> {
    let (direction, kept) = (call.x()?, call.axis(0)?);
    // For this op alone, -1 says that no axis is kept.
    let kept = (kept != -1).then(|| resolve_axis(kept, direction.rank())).transpose()?;
    let axes: Vec<usize> = (0..direction.rank()).filter(|&axis| Some(axis) != kept).collect();
    let norm = direction.norm_keepdim(axes, 2.0);
    Ok((direction * (call.tensor("g")? / &norm), norm).into())
}

fn reduction(call: &Call<'_>) -> Result<LossReduction> {
    call.numbered("reduction", 1, &[LossReduction::None, LossReduction::Mean, LossReduction::Sum])
}

fn class_loss(call: &Call<'_>) -> Result<CrossEntropyOptions> {
    let options = CrossEntropyOptions::new(reduction(call)?).ignore_index(call.get_or("ignore_index", -100)?);
    let options = options.label_smoothing(call.get_or("label_smoothing", 0.0)?);
    Ok(call.tensor_if_any("weight")?.map_or(options.clone(), |weight| options.weight(&weight)))
}
