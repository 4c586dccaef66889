//! The standard operators for attention, and what ONNX Runtime's own share with them.

use super::{Call, Operator, Value, in_working_precision, one, several, values};
use crate::base::{DType, Result, ensure};
use crate::control::scan;
use crate::ops::options::AttentionOptions;
use crate::tensor::{Dim, Tensor};

const ATTENTION: &str = "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size \
                         scale softcap softmax_precision";

pub(super) const OPERATORS: &[Operator] = &[
    several("Attention", 7, ATTENTION, attention),
    one("RotaryEmbedding", 4, "interleaved num_heads rotary_embedding_dim", rotary),
    several("LinearAttention", 6, "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads", linear),
];

/// `[batch, heads, length, width]`, from `[batch, length, heads * width]`.
pub(super) fn split_heads(x: &Tensor, heads: impl Into<Dim>) -> Tensor {
    let heads = heads.into();
    x.unflatten(2, (heads, x.size(2) / heads)).transpose(1, 2)
}

pub(super) fn join_heads(x: &Tensor) -> Tensor {
    x.transpose(1, 2).flatten(2, 3)
}

/// What happens to the scores between the two products.
#[derive(Default)]
pub(super) struct Scoring {
    pub scale: Option<f64>,
    /// Unless it is 0, scores are squashed to within this.
    pub softcap: f64,
    /// Each is added, or is a bool that is true where a query may attend.
    pub masks: Vec<Tensor>,
    /// For each head, one more score that has no value.
    pub sink: Option<Tensor>,
}

impl Scoring {
    /// Queries, keys and values have the shape `[batch, heads, length, width]`. Several heads may share their keys.
    pub fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor) -> Tensor {
        if self.softcap != 0.0 || self.sink.is_some() {
            let [.., weights] = self.stages(query, key);
            return weights.matmul(&for_each_head(value, query).cast(weights.dtype())).cast(query.dtype());
        }
        let mut options = AttentionOptions::new().grouped(query.size(1).known() != key.size(1).known());
        options = self.scale.into_iter().fold(options, AttentionOptions::scale);
        if let Some(mask) = self.mask(query.dtype().widened()) {
            options = options.mask(&mask);
        }
        query.scaled_dot_product_attention(key, &value.cast(query.dtype()), options)
    }

    fn mask(&self, dtype: DType) -> Option<Tensor> {
        self.masks.iter().cloned().reduce(|a, b| match (a.dtype(), b.dtype()) {
            (DType::Bool, DType::Bool) => a & b,
            _ => as_bias(&a, dtype) + as_bias(&b, dtype),
        })
    }

    /// The scores as they are scaled, squashed, masked, and made into weights.
    pub fn stages(&self, query: &Tensor, key: &Tensor) -> [Tensor; 4] {
        let working = query.dtype().widened();
        let scale = self
            .scale
            .map_or_else(|| Tensor::full((), query.size(3), working).rsqrt(), |own| Tensor::scalar(own).cast(working));
        let scaled = query.cast(working).matmul(&for_each_head(key, query).cast(working).transpose(2, 3)) * scale;
        let capped = if self.softcap == 0.0 { scaled.clone() } else { (&scaled / self.softcap).tanh() * self.softcap };
        let masked = self.mask(working).map_or(capped.clone(), |mask| &capped + as_bias(&mask, working));
        let sink = self
            .sink
            .as_ref()
            .map_or_else(|| Tensor::full((), f64::NEG_INFINITY, working), |sink| masked.along_axis(1, sink));
        let total = masked.logsumexp_keepdim(3).logaddexp(sink.cast(working));
        // A query that may attend nowhere has weights of 0.
        let weights = (&masked - total.eq(f64::NEG_INFINITY).where_cond(0.0, &total)).exp();
        [scaled, capped, masked, weights]
    }
}

fn for_each_head(shared: &Tensor, query: &Tensor) -> Tensor {
    shared.repeat_interleave(query.size(1) / shared.size(1), 1)
}

fn as_bias(mask: &Tensor, dtype: DType) -> Tensor {
    if mask.dtype() == DType::Bool { mask.where_cond(0.0, f64::NEG_INFINITY) } else { mask.clone() }.cast(dtype)
}

/// How far each key lies after each query, of which the first is at `offset` among the keys.
pub(super) fn distances(queries: Dim, keys: Dim, offset: &Tensor) -> Tensor {
    Tensor::positions(keys) - (Tensor::positions(queries).unsqueeze(1) + offset)
}

/// One number for each sample, shaped to broadcast against the scores.
pub(super) fn per_sample(numbers: &Tensor) -> Tensor {
    numbers.cast(DType::I64).reshape([numbers.numel(), 1.into(), 1.into(), 1.into()])
}

/// `new` after the input `past`, if the node has that.
pub(super) fn after_past(call: &Call<'_>, past: usize, new: Tensor) -> Result<Tensor> {
    Ok(call.optional(past)?.map_or(new.clone(), |past| Tensor::cat(&[past, new], 2)))
}

fn attention(call: &Call<'_>) -> Result<Vec<Value>> {
    let is_packed = call.tensor(0)?.rank() == 3;
    let headed = |number: usize, heads: &str| match call.of_rank(number, 3..=4)? {
        x if x.rank() == 3 => call.get::<usize>(heads).map(|heads| split_heads(&x, heads)),
        x => Ok(x),
    };
    let (query, new_key) = (headed(0, "q_num_heads")?, headed(1, "kv_num_heads")?);
    let (key, value) = (after_past(call, 4, new_key.clone())?, after_past(call, 5, headed(2, "kv_num_heads")?)?);
    let (queries, keys) = (query.size(2), key.size(2));
    let mut scoring =
        Scoring { scale: call.attribute("scale")?, softcap: call.get_or("softcap", 0.0)?, ..Scoring::default() };
    if let Some(mask) = call.optional(3)? {
        let hidden = if mask.dtype() == DType::Bool { 0.0 } else { f64::NEG_INFINITY };
        let missing = keys - mask.size(-1);
        scoring.masks.push(if missing.known() == Some(0) { mask } else { mask.pad([0.into(), missing], hidden) });
    }
    let mut offset = Tensor::full((), keys - new_key.size(2), DType::I64);
    if let Some(lengths) = call.optional(6)?.as_ref().map(per_sample) {
        scoring.masks.push(Tensor::positions(keys).lt(&lengths));
        offset = lengths - queries;
    }
    let ahead = distances(queries, keys, &offset);
    let (left, right) = (call.get_or("left_window_size", -1i64)?, call.get_or("right_window_size", -1i64)?);
    scoring.masks.extend(call.flag("is_causal")?.then(|| ahead.le(0)));
    scoring.masks.extend((left >= 0).then(|| ahead.ge(-left)));
    scoring.masks.extend((right >= 0).then(|| ahead.le(right)));

    let y = scoring.attend(&query, &key, &value);
    let mut results = vec![if is_packed { join_heads(&y) } else { y }, key.clone(), value];
    if call.wants(3) {
        let stage = scoring.stages(&query, &key).into_iter().nth(call.get_or("qk_matmul_output_mode", 0)?);
        results.extend(stage.map(|scores| scores.cast(query.dtype())));
    }
    values(results)
}

/// Turns pairs of the first elements of each head of `[batch, heads, length, width]`. The tables have the shape
/// `[batch, length, pairs]`, and a pair is two neighbours if `is_interleaved`, or else one from each half.
pub(super) fn rotated(x: &Tensor, [cos, sin]: [Tensor; 2], is_interleaved: bool) -> Result<Tensor> {
    in_working_precision(x, |x| {
        let (pairs, [cos, sin]) = (cos.size(-1), [cos, sin].map(|table| table.unsqueeze(-3)));
        let (axis, split) = if is_interleaved { (-1, [pairs, 2.into()]) } else { (-2, [2.into(), pairs]) };
        let turned = x.narrow(3, 0, pairs * 2).unflatten(3, split);
        let (a, b) = (turned.select(axis, 0), turned.select(axis, 1));
        let turned = Tensor::stack(&[&a * &cos - &b * &sin, a * sin + b * cos], axis).flatten(3, 4);
        let rest = x.size(3) - pairs * 2;
        Ok(if rest.known() == Some(0) { turned } else { Tensor::cat(&[turned, x.narrow(3, pairs * 2, rest)], 3) })
    })
}

/// [`rotated`], for an input 0 that may have its heads packed. The attribute `rotary_embedding_dim` cuts the tables.
pub(super) fn rotated_input(call: &Call<'_>, tables: [Tensor; 2]) -> Result<Tensor> {
    let (x, turned) = (call.of_rank(0, 3..=4)?, call.get_or("rotary_embedding_dim", 0usize)?);
    let tables = tables.map(|table| if turned == 0 { table } else { table.narrow(-1, 0, turned / 2) });
    if x.rank() == 4 {
        return rotated(&x, tables, call.flag("interleaved")?);
    }
    let heads = match call.get_or("num_heads", 0usize)? {
        0 => x.size(2) / (tables[0].size(-1) * 2),
        heads => heads.into(),
    };
    Ok(join_heads(&rotated(&split_heads(&x, heads), tables, call.flag("interleaved")?)?))
}

fn rotary(call: &Call<'_>) -> Result<Tensor> {
    let (tables, positions) = ([call.tensor(1)?, call.tensor(2)?], call.optional(3)?);
    rotated_input(call, tables.map(|table| positions.as_ref().map_or(table.clone(), |own| own.embedding(&table))))
}

/// A recurrence over the tokens, whose state is a matrix for each head.
fn linear(call: &Call<'_>) -> Result<Vec<Value>> {
    let rules =
        [("gated_delta", (true, true)), ("linear", (false, false)), ("gated", (true, false)), ("delta", (false, true))];
    let (is_gated, is_delta) = call.choice("update_rule", &rules)?;
    ensure!(
        (is_gated, is_delta) == (call.has(4), call.has(5)),
        Format,
        "its decay and beta do not fit its update rule"
    );
    let (query_heads, key_heads) = (call.get::<usize>("q_num_heads")?, call.get::<usize>("kv_num_heads")?);
    let heads = call.attribute::<usize>("v_num_heads")?.filter(|&heads| heads > 0).unwrap_or(key_heads);
    // `[time, batch, heads, width]`.
    let by_token = |number: usize, heads: usize| {
        call.of_rank(number, 3..=3).map(|x| split_heads(&x.cast(DType::F32), heads).movedim(2, 0))
    };
    let repeats = Dim::from(heads) / key_heads;
    let (query, key) = (
        by_token(0, query_heads)?.repeat_interleave(repeats, 2),
        by_token(1, key_heads)?.repeat_interleave(repeats, 2),
    );
    let value = by_token(2, heads)?;
    let decay = is_gated.then(|| by_token(4, heads)).transpose()?;
    let beta = call.optional(5)?.map(|beta| beta.cast(DType::F32).transpose(0, 1).unsqueeze(-1));
    let state_type = call.optional(3)?.unwrap_or(call.tensor(0)?).dtype();
    let zeros = || Tensor::zeros((key.size(1), heads, key.size(3), value.size(3)), DType::F32);
    let start = call.optional(3)?.unwrap_or_else(zeros).cast(DType::F32);
    let scale = call.attribute::<f64>("scale")?.filter(|&scale| scale != 0.0);
    let scale =
        scale.map_or_else(|| Tensor::full((), key.size(3), DType::F32).rsqrt(), |own| Tensor::scalar(own as f32));

    let tokens = (query, key, value, decay, beta);
    let (last, (outputs, states)) = scan(start, &tokens, |state, (query, key, value, decay, beta)| {
        let state = decay.map_or(state.clone(), |decay| decay.exp().unsqueeze(-1) * state);
        let update = beta.map_or(value.clone(), |beta| beta * (value - (&state * key.unsqueeze(-1)).sum(-2)));
        let state = state + key.unsqueeze(-1) * update.unsqueeze(-2);
        let output = query.unflatten(1, (heads, query.size(1) / heads)).matmul(&state).flatten(1, 3) * &scale;
        (state.clone(), (output, call.wants(2).then_some(state)))
    });
    let states = states.map(|states| states.transpose(0, 1).cast(state_type));
    values([outputs.transpose(0, 1).cast(call.tensor(0)?.dtype()), last.cast(state_type)].into_iter().chain(states))
}
