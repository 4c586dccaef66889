//! Multi-head attention.

use super::{Init, Linear, Weights};
use crate::base::{DType, Result, ensure};
use crate::tensor::{Tensor, attempt, op};

/// `torch.nn.MultiheadAttention`, with one width for queries, keys and values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MultiheadAttention {
    /// The projections of queries, keys and values, as `[3 * width, width]`.
    pub in_proj_weight: Tensor,
    /// `[3 * width]`.
    pub in_proj_bias: Tensor,
    /// What joins the heads.
    pub out_proj: Linear,
    /// How many heads share the width.
    pub heads: usize,
    /// Whether a batch is `[batch, length, width]`, and not `[length, batch, width]`.
    pub batch_first: bool,
}
crate::impl_tree!(MultiheadAttention { in_proj_weight, in_proj_bias, out_proj, heads, batch_first });

impl MultiheadAttention {
    /// Takes `in_proj_weight`, `in_proj_bias`, `out_proj.weight` and `out_proj.bias`.
    #[track_caller]
    pub fn new(weights: &Weights, width: usize, heads: usize, batch_first: bool) -> Result<MultiheadAttention> {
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
                in_proj_bias: weights.get("in_proj_bias", [all], zeros)?,
                out_proj: Linear {
                    weight: output.get("weight", [width, width], Init::for_fan_in(width))?,
                    bias: output.bias(true, [width], zeros)?,
                },
                heads,
                batch_first,
            })
        })
    }

    /// The attended values, shaped as `query`. With no batch, each operand is `[length, width]`.
    ///
    /// `key_padding_mask` is `[batch, keys]`. `attn_mask` is `[queries, keys]` or `[batch * heads, queries, keys]`.
    /// A float mask is added to the scores. As in PyTorch's layer, a bool one is true where a query may *not* attend,
    /// which is the opposite of [`Tensor::scaled_dot_product_attention`].
    #[track_caller]
    pub fn forward(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        key_padding_mask: Option<&Tensor>,
        attn_mask: Option<&Tensor>,
    ) -> Tensor {
        op("MultiheadAttention", || {
            let ranks = [query.ty()?.rank(), key.ty()?.rank(), value.ty()?.rank()];
            ensure!(ranks == [2; 3] || ranks == [3; 3], Shape, "the operands have {ranks:?} axes, not all 2 or all 3");
            let length_axis = usize::from(self.batch_first && query.rank() == 3);
            let (weights, biases) = (self.in_proj_weight.chunk::<3>(0), self.in_proj_bias.chunk::<3>(0));
            let split = |x: &Tensor, part: usize| {
                x.linear(&weights[part], &biases[part]).unflatten(-1, (self.heads, -1)).movedim(length_axis, -2)
            };
            let by_key = key_padding_mask.map(|mask| mask.unsqueeze(-2).unsqueeze(-2));
            let by_pair = attn_mask.map(|mask| {
                if mask.rank() == 3 && query.rank() == 3 { mask.unflatten(0, (-1, self.heads)) } else { mask.clone() }
            });
            let added =
                |mask: Tensor| if mask.dtype() == DType::Bool { mask.where_cond(f64::NEG_INFINITY, 0.0) } else { mask };
            let bias = by_key.into_iter().chain(by_pair).map(added).reduce(|a, b| a + b);
            let context = split(query, 0).scaled_dot_product_attention(&split(key, 1), &split(value, 2), bias.as_ref());
            Ok(self.out_proj.forward(&context.movedim(-2, length_axis).flatten(-2, -1)))
        })
    }
}
