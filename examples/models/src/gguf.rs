//! A GGUF file's model, under the names that `transformers` gives its settings and its weights.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tracekiln::DType;
use tracekiln::nn::{Metadata, Weights};

use crate::checkpoint::Checkpoint;

const SETTINGS: [(&str, &str); 8] = [
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("context_length", "max_position_embeddings"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("rope.freq_base", "rope_theta"),
];

const SCALING: [(&str, &str); 6] = [
    ("type", "rope_type"),
    ("factor", "factor"),
    ("original_context_length", "original_max_position_embeddings"),
    ("yarn_attn_factor", "attention_factor"),
    ("yarn_beta_fast", "beta_fast"),
    ("yarn_beta_slow", "beta_slow"),
];

const OUTSIDE_LAYERS: [(&str, &str); 3] =
    [("token_embd", "embed_tokens"), ("output_norm", "norm"), ("output", "lm_head")];

const IN_A_LAYER: [(&str, &str); 11] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// The model of a `file`. A weight that it would have no use for is refused, since its results would then be wrong.
pub fn checkpoint(file: &Weights) -> Result<Checkpoint> {
    let renamed = |(name, tensor): (&str, &tracekiln::Tensor)| {
        Ok((
            name_in_transformers(name).with_context(|| format!("the weight {name:?} is not supported"))?,
            tensor.clone(),
        ))
    };
    let config = config(file)?;
    Ok(Checkpoint::new(
        config,
        file.iter().filter(|(name, _)| *name != ROPE_DIVISORS).map(renamed).collect::<Result<_>>()?,
    ))
}

fn name_in_transformers(name: &str) -> Option<String> {
    let translated = |table: &[(&str, &'static str)], part: &str| Some(table.iter().find(|(own, _)| *own == part)?.1);
    match name.split('.').collect::<Vec<_>>()[..] {
        [part, "weight"] => Some(format!("{}.weight", translated(&OUTSIDE_LAYERS, part)?)),
        ["blk", layer, part, role] => Some(format!("layers.{layer}.{}.{role}", translated(&IN_A_LAYER, part)?)),
        _ => None,
    }
}

fn config(file: &Weights) -> Result<Value> {
    let metadata = file.metadata();
    let architecture = match metadata.get("general.architecture").and_then(Metadata::as_text) {
        Some(known @ ("llama" | "qwen2" | "qwen3")) => known,
        Some(other) => bail!("the model is a {other:?}, not a llama, a qwen2 or a qwen3"),
        None => bail!("the file names no architecture, as a GGUF file of a model does"),
    };
    let setting = |key: &str| match metadata.get(&format!("{architecture}.{key}"))? {
        Metadata::Integer(number) => Some(json!(i64::try_from(*number).ok()?)),
        Metadata::Float(number) => Some(json!(number)),
        Metadata::Text(text) => Some(json!(text)),
        _ => None,
    };
    let translated = |prefix: &str, table: &[(&str, &str)]| -> Map<String, Value> {
        table.iter().filter_map(|(key, name)| Some((name.to_string(), setting(&format!("{prefix}{key}"))?))).collect()
    };
    let mut config = Value::Object(translated("", &SETTINGS));
    let (width, heads) = (config["hidden_size"].as_u64(), config["num_attention_heads"].as_u64());
    let head_width = config["head_dim"].as_u64().or_else(|| width?.checked_div(heads?));
    for key in ["rope.dimension_count", "attention.value_length"] {
        ensure!(setting(key).is_none_or(|own| own.as_u64() == head_width), "a {key} unlike the keys' is not supported");
    }

    let scaling = translated("rope.scaling.", &SCALING);
    if scaling.get("rope_type").is_some_and(|kind| kind != "none") {
        config["rope_scaling"] = scaling.into();
    }
    if let Some((_, divisors)) = file.iter().find(|(name, _)| *name == ROPE_DIVISORS) {
        config["rope_divisors"] = divisors.cast(DType::F64).to_vec::<f64>()?.into();
    }
    config["model_type"] = architecture.into();
    config["hidden_act"] = "silu".into();
    config["rope_interleaved"] = (architecture == "llama").into();
    config["tie_word_embeddings"] = (!file.contains("output.weight")).into();
    config["attention_bias"] = (architecture != "qwen2" && file.contains("blk.0.attn_q.bias")).into();
    config["mlp_bias"] = file.contains("blk.0.ffn_up.bias").into();
    Ok(config)
}
