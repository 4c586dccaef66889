//! Scaled dot-product attention.

use super::check::{equal, shared_dtype};
use super::linalg::wide_product;
use super::operand::broadcast_to;
use super::options::AttentionOptions;
use crate::base::{DType, Result, ensure};
use crate::graph::ReduceOp;
use crate::tensor::trace::is_compiling;
use crate::tensor::{Tensor, op};

/// Attention.
impl Tensor {
    /// `softmax(q @ k.T / sqrt(d) + mask) @ v`, with this tensor as `q`, of shape `[.., length, d]`.
    ///
    /// `options` is `None`, a mask, or [`AttentionOptions`]. A float mask is added to the scores, and a bool one is
    /// true where a query may attend. A score that it or `causal` hides counts for nothing, even if it is NaN. As in
    /// PyTorch, a query that may attend nowhere gives zeros.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let (q, kv) = (Tensor::randn([8, 5, 16], DType::F32, 0), Tensor::randn([2, 5, 16], DType::F32, 1));
    /// let context = q.scaled_dot_product_attention(&kv, &kv, AttentionOptions::new().causal(true).grouped(true));
    /// assert_eq!(context.dims(), [8, 5, 16]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn scaled_dot_product_attention(
        &self,
        key: &Tensor,
        value: &Tensor,
        options: impl Into<AttentionOptions>,
    ) -> Tensor {
        op("scaled_dot_product_attention", || {
            let options = options.into();
            let dtype = shared_dtype([self.floats_only()?, key, value])?;
            let least = if options.grouped { 3 } else { 2 };
            [self, key, value].iter().try_for_each(|x| x.of_rank("the operand", least..=usize::MAX).map(drop))?;
            let product = if options.grouped { grouped_product } else { wide_product };
            let working = dtype.widened();
            let scale = match options.scale {
                Some(scale) => Tensor::scalar(scale).cast(working),
                None => Tensor::full((), self.size(-1).max(1), working).rsqrt(),
            };
            let mut scores = product(self, &key.transpose(-1, -2))? * scale;
            let causal = options
                .causal
                .then(|| Tensor::positions(key.size(-2)).le(Tensor::positions(self.size(-2)).unsqueeze(1)));
            let mut bool_masks = Vec::new();
            for mask in options.mask.iter().chain(&causal) {
                if mask.ty()?.dtype == DType::Bool {
                    let is_seen = broadcast_to(mask, &scores.ty()?.shape)?;
                    scores = is_seen.where_cond(&scores, f64::NEG_INFINITY);
                    bool_masks.push(is_seen);
                } else {
                    scores = scores.with_bias(Some(mask.floats_only()?))?;
                }
            }
            // Dividing after the second product touches d numbers for each query, not one for each key.
            let peak = scores.detach().fold(ReduceOp::Max, -1)?;
            let weights = (scores - peak.eq(f64::NEG_INFINITY).where_cond(0.0, &peak)).exp();
            // The peak itself has weight 1, so only a query that attends nowhere sums to less.
            let total = weights.sum_keepdim(-1);
            let share = total.lt(1).where_cond(1, &total).reciprocal();
            let weights = match &options.dropout {
                Some((0.0, seed)) => seed.check().map(|()| weights)?,
                Some((p, seed)) => weights.dropout(*p, seed),
                None => weights,
            };
            let value = value.cast(working);
            // A hidden weight is 0 already. Saying so lets the gradient of the values leave it out.
            let hide = |all: Tensor, is_seen: &Tensor| is_seen.where_cond(&all, 0).differentiated_as(|| all);
            let mix = |weights| product(&bool_masks.iter().fold(weights, hide), &value).unwrap_or_else(Tensor::failed);
            let context = product(&weights, &value)?;
            let result = if is_compiling() && dtype == DType::F16 && context.link().is_some() {
                // A GPU multiplies the result's gradient as halves, and times `share` it may be too small for `f16`. So
                // the weights take the value of `share`, and its derivative stays behind, in a factor that is known to be 1.
                let value_of_share = share.detach();
                let one = share.ones_like().linked((&share / &value_of_share).link().cloned());
                (context * &value_of_share).differentiated_as(|| mix(weights * value_of_share)) * one
            } else if is_compiling() && !bool_masks.is_empty() {
                context.differentiated_as(|| mix(weights)) * share
            } else {
                context * share
            };
            Ok(result.cast(dtype))
        })
    }
}

/// The heads of a group are rows of one product, so that what they share is read once.
fn grouped_product(a: &Tensor, shared: &Tensor) -> Result<Tensor> {
    let (heads, groups, length) = (a.size(-3), shared.size(-3), a.size(-2));
    let each = heads / groups.max(1);
    ensure!(equal(each * groups, heads)?, Shape, "{heads} heads cannot share {groups} in equal groups");
    let product = wide_product(&a.unflatten(-3, (groups, each)).flatten(-3, -2), shared)?;
    Ok(product.unflatten(-2, (each, length)).flatten(-4, -3))
}
