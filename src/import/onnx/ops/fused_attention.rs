//! The attention that ONNX Runtime's optimizer and its model builder write.

use super::attention::{Scoring, after_past, distances, join_heads, per_sample, rotated, rotated_input, split_heads};
use super::integer::Shifted;
use super::quantized::as_floats;
use super::{Call, Operator, Value, one, several, values};
use crate::base::{DType, Result, bail, ensure};
use crate::import::indices::{need_equal, parts};
use crate::tensor::{Dim, Tensor};

const PROJECTING: &str = "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim scale unidirectional";
const GROUPED: &str = "causal do_rotary k_norm_epsilon k_quant_type kv_num_heads local_window_size num_heads \
                       q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache \
                       smooth_softmax softcap v_quant_type";

pub(super) const OPERATORS: &[Operator] = &[
    several("Attention", 6, PROJECTING, projecting).contrib(),
    several("QAttention", 9, PROJECTING, quantized).contrib(),
    several("MultiHeadAttention", 8, "mask_filter_value num_heads scale unidirectional", multi_head).contrib(),
    several("GroupQueryAttention", 16, GROUPED, grouped).contrib(),
    one("RotaryEmbedding", 4, "interleaved is_packed_batching num_heads rotary_embedding_dim scale", rotary).contrib(),
];

/// A 0 says that there is none.
fn scale(call: &Call<'_>) -> Result<Option<f64>> {
    Ok(call.attribute("scale")?.filter(|&scale| scale != 0.0))
}

/// For `Attention` and `MultiHeadAttention`, whose mask is the input `mask`.
fn scoring(call: &Call<'_>, query: &Tensor, key: &Tensor, mask: usize, bias: Option<Tensor>) -> Result<Scoring> {
    let (batch, queries, keys) = (query.size(0), query.size(2), key.size(2));
    let mut scoring = Scoring { scale: scale(call)?, masks: Vec::from_iter(bias), ..Scoring::default() };
    if let Some(mask) = call.optional(mask)? {
        let is_kept = match mask.rank() {
            1 => {
                mask.size(0)
                    .require_equal(batch)
                    .map_err(|error| error.about("a mask must be one length for each sample"))?;
                Tensor::positions(keys).lt(per_sample(&mask))
            }
            2 => mask.gt(0).unsqueeze(1).unsqueeze(1),
            3 => mask.gt(0).unsqueeze(1),
            _ => bail!(Unsupported, "a mask of shape {} is not supported", mask.shown()),
        };
        scoring.masks.push(is_kept.where_cond(0.0, call.get_or("mask_filter_value", -10000.0)?));
    }
    if call.flag("unidirectional")? {
        scoring.masks.push(distances(queries, keys, &Tensor::full((), keys - queries, DType::I64)).le(0));
    }
    Ok(scoring)
}

fn projecting(call: &Call<'_>) -> Result<Vec<Value>> {
    let projected = call.of_rank(0, 3..=3)?.linear(&call.of_rank(1, 2..=2)?.t(), call.optional(2)?.as_ref());
    attend_to_itself(call, &projected, [3, 4], call.optional(5)?)
}

fn quantized(call: &Call<'_>) -> Result<Vec<Value>> {
    let sums = Shifted::by_columns(call, 0, 6)?.matmul(&Shifted::by_columns(call, 1, 7)?);
    attend_to_itself(call, &as_floats(call, &sums, call.tensor(3)? * call.tensor(4)?, 2)?, [5, 8], None)
}

/// `projected` has the queries, the keys and the values side by side. `mask` and `past` are the numbers of inputs.
fn attend_to_itself(
    call: &Call<'_>,
    projected: &Tensor,
    [mask, past]: [usize; 2],
    bias: Option<Tensor>,
) -> Result<Vec<Value>> {
    call.only_default("do_rotary", false)?;
    call.only_default("past_present_share_buffer", false)?;
    let heads = call.get::<usize>("num_heads")?;
    let widths = call.attribute::<Vec<usize>>("qkv_hidden_sizes")?.filter(|widths| !widths.is_empty());
    let widths = widths.map_or(vec![projected.size(2) / 3; 3], |widths| widths.into_iter().map(Dim::from).collect());
    let [query, key, value] = &parts(projected, &widths, 2)?[..] else { bail!(Format, "it needs three hidden sizes") };
    let [query, mut key, mut value] = [query, key, value].map(|own| split_heads(own, heads));
    if let Some(past) = call.optional(past)? {
        (key, value) = (Tensor::cat(&[past.select(0, 0), key], 2), Tensor::cat(&[past.select(0, 1), value], 2));
    }
    let y = join_heads(&scoring(call, &query, &key, mask, bias)?.attend(&query, &key, &value));
    values([y].into_iter().chain(call.wants(1).then(|| Tensor::stack(&[key, value], 0))))
}

fn multi_head(call: &Call<'_>) -> Result<Vec<Value>> {
    let heads = call.get::<usize>("num_heads")?;
    // Packed ones have the shape `[batch, length, heads, which, width]`.
    let unpacked = |packed: &Tensor, which: usize| packed.select(3, which).flatten(2, 3);
    let operands = match (call.tensor(0)?, call.optional(1)?) {
        (all, None) => [0, 1, 2].map(|which| unpacked(&all, which)),
        (query, Some(both)) if both.rank() == 5 => [query, unpacked(&both, 0), unpacked(&both, 1)],
        (query, Some(key)) => [query, key, call.tensor(2)?],
    };
    let (bias, mut start) = (call.optional(3)?, Dim::from(0));
    let [query, key, value] = operands.map(|x| {
        // Keys and values that come with their heads apart have had their bias added.
        if x.rank() == 4 {
            return x;
        }
        start = start + x.size(2);
        split_heads(&bias.as_ref().map_or(x.clone(), |bias| &x + bias.narrow(0, start - x.size(2), x.size(2))), heads)
    });
    if call.flag("unidirectional")? {
        need_equal(key.size(2), query.size(2))
            .map_err(|error| error.about("a causal mask needs one new key for each query"))?;
    }
    let (key, value) = (after_past(call, 6, key)?, after_past(call, 7, value)?);
    values([join_heads(&scoring(call, &query, &key, 4, call.optional(5)?)?.attend(&query, &key, &value)), key, value])
}

fn rotary(call: &Call<'_>) -> Result<Tensor> {
    call.only_default("is_packed_batching", false)?;
    call.only_default("scale", 1.0)?;
    let (x, mut positions) = (call.tensor(0)?, call.tensor(1)?);
    // One number is the position of the first token.
    if positions.rank() < 2 {
        positions = (Tensor::positions(x.size(-2)) + positions).unsqueeze(0);
    }
    rotated_input(call, [call.tensor(2)?, call.tensor(3)?].map(|table| positions.embedding(&table)))
}

/// The cache may be longer than its contents. The new keys go after those of each sample, whose number the input 5 gives.
fn grouped(call: &Call<'_>) -> Result<Vec<Value>> {
    ["k_quant_type", "v_quant_type"].into_iter().try_for_each(|name| call.only_default(name, "NONE"))?;
    ["qk_output", "sliding_window_cache"].into_iter().try_for_each(|name| call.only_default(name, false))?;
    ensure!(!call.has(12) && !call.has(13), Unsupported, "a quantized cache is not supported");
    let [mut query, mut key, value] = grouped_operands(call)?;
    let (length, total) = (query.size(2), call.length(6)?);
    let lengths = per_sample(&call.tensor(5)?) + 1;
    // In a first prompt, a sample that is shorter than the others is padded at its end.
    let offset = Tensor::full((), total, DType::I64).eq(length).where_cond(0, &lengths - length);
    let positions = offset.flatten(1, 3) + Tensor::positions(length);
    if call.flag("do_rotary")? {
        let places = call.optional(9)?.unwrap_or(positions.clone());
        let tables = [call.tensor(7)?, call.tensor(8)?].map(|table| places.embedding(&table));
        let is_interleaved = call.flag("rotary_interleaved")?;
        (query, key) = (rotated(&query, tables.clone(), is_interleaved)?, rotated(&key, tables, is_interleaved)?);
    }
    let stored = |past: usize, new: &Tensor| {
        let Some(past) = call.optional(past)? else { return Ok::<_, crate::base::Error>(new.clone()) };
        let cache = past.pad([0.into(), 0.into(), 0.into(), (total - past.size(2)).max(0)], 0);
        Ok(cache.scatter(2, &positions.unsqueeze(1).unsqueeze(3).expand(new.shape()), new))
    };
    let (key, value) = (stored(3, &key)?, stored(4, &value)?);

    let (keys, smooth) = (key.size(2), call.get_or("smooth_softmax", -1i64)? == 1);
    let ahead = distances(length, keys, &offset);
    let mut scoring = Scoring { scale: scale(call)?, softcap: call.get_or("softcap", 0.0)?, ..Scoring::default() };
    scoring.sink = call.optional(11)?.or(smooth.then(|| Tensor::zeros([1], query.dtype())));
    scoring.masks.push(Tensor::positions(keys).lt(lengths));
    scoring.masks.extend(call.get_or("causal", true)?.then(|| ahead.le(0)));
    scoring
        .masks
        .extend(call.attribute::<i64>("local_window_size")?.filter(|&size| size >= 0).map(|size| ahead.gt(-size)));
    scoring.masks.extend(call.optional(10)?.map(|bias| bias.pad([0.into(), keys - bias.size(-1)], 0)));
    values([join_heads(&scoring.attend(&query, &key, &value)), key, value])
}

/// The queries, the new keys and the new values, with their heads apart and their norms applied.
fn grouped_operands(call: &Call<'_>) -> Result<[Tensor; 3]> {
    let (heads, shared) = (call.get::<usize>("num_heads")?, call.get::<usize>("kv_num_heads")?);
    let [query, key, value] = match call.of_rank(0, 3..=3)? {
        query if call.has(1) => {
            [split_heads(&query, heads), split_heads(&call.tensor(1)?, shared), split_heads(&call.tensor(2)?, shared)]
        }
        packed => split_heads(&packed, heads + 2 * shared).split_with_sizes([heads, shared, shared], 1),
    };
    let normed = |x: Tensor, weight: usize, epsilon: &str| {
        let epsilon = call.get_or(epsilon, call.get_or("qk_norm_epsilon", 1e-6)?)?;
        call.optional(weight).map(|weight| weight.map_or(x.clone(), |weight| x.rms_norm(&weight, epsilon)))
    };
    Ok([normed(query, 14, "q_norm_epsilon")?, normed(key, 15, "k_norm_epsilon")?, value])
}
