//! Multi-head attention.

use super::weights::shaped;
use super::{Init, Linear, Weights};
use crate::base::{DType, Result, ensure};
use crate::ops::Operand;
use crate::ops::options::AttentionOptions;
use crate::tensor::tree::impl_tree_with_added;
use crate::tensor::{Dim, Tensor, attempt, op};

/// `torch.nn.MultiheadAttention`, with one width for queries, keys and values.
///
/// ```
/// use tracekiln::prelude::*;
///
/// use tracekiln::nn::{MultiheadAttention, Weights};
///
/// let (layer, x) = (MultiheadAttention::new(&Weights::random(0), 8, 2, true)?, Tensor::ones([1, 5, 8], DType::F32));
/// assert_eq!(layer.forward(&x, &x, &x, None, None).dims(), [1, 5, 8]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MultiheadAttention {
    /// The projections of queries, keys and values, as `[3 * width, width]`.
    pub in_proj_weight: Tensor,
    /// `[3 * width]`.
    pub in_proj_bias: Option<Tensor>,
    /// What joins the heads.
    pub out_proj: Linear,
    /// How many heads share the width.
    pub heads: usize,
    /// Whether a batch is `[batch, length, width]`, and not `[length, batch, width]`.
    pub batch_first: bool,
    /// The share of the attention weights that [`forward_training`](Self::forward_training) drops. It starts as 0.
    pub dropout: f64,
}
impl_tree_with_added!(
    MultiheadAttention { in_proj_weight, in_proj_bias, out_proj, heads, batch_first } + dropout = 0.0,
    lacks bias_k, bias_v
);

impl MultiheadAttention {
    /// Takes `in_proj_weight`, `in_proj_bias`, `out_proj.weight` and `out_proj.bias`.
    #[track_caller]
    pub fn new(weights: &Weights, width: usize, heads: usize, batch_first: bool) -> Result<MultiheadAttention> {
        MultiheadAttention::with(weights, width, heads, batch_first, true)
    }

    /// Takes `in_proj_weight` and `out_proj.weight` alone.
    #[track_caller]
    pub fn without_bias(
        weights: &Weights,
        width: usize,
        heads: usize,
        batch_first: bool,
    ) -> Result<MultiheadAttention> {
        MultiheadAttention::with(weights, width, heads, batch_first, false)
    }

    /// The attended values, shaped as `query`. With no batch, each operand is `[length, width]`.
    ///
    /// `key_padding_mask` is `[batch, keys]`. `attn_mask` is `[queries, keys]` or `[batch * heads, queries, keys]`.
    /// A float mask is added to the scores. As in PyTorch's layer, a bool one is true where a query may *not* attend,
    /// which is the opposite of [`Tensor::scaled_dot_product_attention`].
    #[must_use]
    #[track_caller]
    pub fn forward(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        key_padding_mask: Option<&Tensor>,
        attn_mask: Option<&Tensor>,
    ) -> Tensor {
        self.attend([query, key, value], key_padding_mask, attn_mask, AttentionOptions::new())
    }

    /// [`forward`](Self::forward) with the layer's [`dropout`](Self::dropout), as after `train()`.
    #[must_use]
    #[track_caller]
    pub fn forward_training(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        key_padding_mask: Option<&Tensor>,
        attn_mask: Option<&Tensor>,
        seed: impl Operand,
    ) -> Tensor {
        let options = AttentionOptions::new().dropout(self.dropout, seed);
        self.attend([query, key, value], key_padding_mask, attn_mask, options)
    }

    #[track_caller]
    fn attend(
        &self,
        [query, key, value]: [&Tensor; 3],
        key_padding_mask: Option<&Tensor>,
        attn_mask: Option<&Tensor>,
        options: AttentionOptions,
    ) -> Tensor {
        op("MultiheadAttention", || {
            let ranks = [query.ty()?.rank(), key.ty()?.rank(), value.ty()?.rank()];
            ensure!(ranks == [2; 3] || ranks == [3; 3], Shape, "the operands have {ranks:?} axes, not all 2 or all 3");
            let length_axis = usize::from(self.batch_first && query.rank() == 3);
            let (weights, biases) =
                (self.in_proj_weight.chunk::<3>(0), self.in_proj_bias.as_ref().map(|bias| bias.chunk::<3>(0)));
            let [q, k, v] = [(query, 0), (key, 1), (value, 2)].map(|(x, part)| {
                let projected = x.linear(&weights[part], biases.as_ref().map(|biases| &biases[part]));
                projected.unflatten(-1, (self.heads, -1)).movedim(length_axis, -2)
            });
            [&q, &k, &v].into_iter().try_for_each(Tensor::check)?;

            let (batch, queries, keys) = (&q.shape()[..q.rank() - 3], q.size(-2), k.size(-2));
            shaped("the projected key", &k, &[batch, &[self.heads.into(), keys, q.size(-1)]].concat())?;
            shaped("the projected value", &v, &k.shape())?;
            let mut masks = Vec::new();
            if let Some(mask) = key_padding_mask {
                masks.push(
                    as_bias(shaped("key_padding_mask", mask, &[batch, &[keys]].concat())?)?.unsqueeze(-2).unsqueeze(-2),
                );
            }
            if let Some(mask) = attn_mask {
                let all_heads = batch.iter().fold(Dim::from(self.heads), |count, &size| count * size);
                masks.push(match mask.rank() {
                    3 => as_bias(shaped("attn_mask", mask, &[all_heads, queries, keys])?)?
                        .unflatten(0, &q.shape()[..q.rank() - 2]),
                    _ => as_bias(shaped("attn_mask", mask, &[queries, keys])?)?,
                });
            }
            let options = masks.into_iter().reduce(|a, b| a + b).iter().fold(options, AttentionOptions::mask);
            let context = q.scaled_dot_product_attention(&k, &v, options);
            Ok(self.out_proj.forward(&context.movedim(-2, length_axis).flatten(-2, -1)))
        })
    }

    #[track_caller]
    fn with(
        weights: &Weights,
        width: usize,
        heads: usize,
        batch_first: bool,
        biased: bool,
    ) -> Result<MultiheadAttention> {
        attempt("MultiheadAttention", || {
            ensure!(
                heads > 0 && width.is_multiple_of(heads),
                Argument,
                "a width of {width} is not {heads} equal heads"
            );
            let (zeros, all, output) = (Init::Constant(0.0), width.saturating_mul(3), weights.at("out_proj"));
            Ok(MultiheadAttention {
                in_proj_weight: weights.get(
                    "in_proj_weight",
                    [all, width],
                    Init::Uniform((1.5 / width as f64).sqrt()),
                )?,
                in_proj_bias: biased.then(|| weights.get("in_proj_bias", [all], zeros)).transpose()?,
                out_proj: Linear {
                    weight: output.get("weight", [width, width], Init::for_fan_in(width))?,
                    bias: output.bias(biased, [width], zeros)?,
                },
                heads,
                batch_first,
                dropout: 0.0,
            })
        })
    }
}

/// What a mask adds to the scores.
fn as_bias(mask: &Tensor) -> Result<Tensor> {
    let dtype = mask.dtype();
    ensure!(dtype == DType::Bool || dtype.is_float(), DType, "a mask is bool or float, not {dtype}");
    Ok(if dtype == DType::Bool { mask.where_cond(f64::NEG_INFINITY, 0.0) } else { mask.clone() })
}
