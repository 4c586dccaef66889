//! From sentences to tokens, as a model's files for `sentence-transformers` say.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{Encoding, PaddingParams, Tokenizer, TruncationDirection, TruncationParams};
use tracekiln::Tensor;

use crate::checkpoint::read_optional_json;
use crate::source;

/// The files that [`tokenizer`] looks for, besides the tokenizer's own.
pub const FILES: [&str; 3] =
    ["sentence_bert_config.json", "tokenizer_config.json", "config_sentence_transformers.json"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct EncoderConfig {
    max_seq_length: Option<usize>,
    do_lower_case: bool,
}

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    /// A tokenizer with no limit has 1e30 here.
    model_max_length: Option<f64>,
    truncation_side: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Prompts {
    default_prompt_name: Option<String>,
    prompts: BTreeMap<String, String>,
}

/// The tokenizer in `folder`. It pads a batch, and cuts each sentence where the model's files say, or at `most_tokens`.
pub fn tokenizer(folder: &Path, most_tokens: usize) -> Result<Tokenizer> {
    let [encoder, own, prompts] = FILES.map(|name| folder.join(name));
    let encoder: EncoderConfig = read_optional_json(&encoder)?.unwrap_or_default();
    let own: TokenizerConfig = read_optional_json(&own)?.unwrap_or_default();
    let Prompts { default_prompt_name, prompts } = read_optional_json(&prompts)?.unwrap_or_default();
    let prompt = default_prompt_name.and_then(|name| prompts.get(&name)).map_or("", String::as_str);
    ensure!(prompt.is_empty(), "{} puts {prompt:?} before each sentence, which is not supported", FILES[2]);

    let limit = encoder.max_seq_length.or(own.model_max_length.map(|length| length as usize));
    let max_length = limit.unwrap_or(most_tokens).min(most_tokens);
    let mut tokenizer = source::tokenizer(folder)?;
    let special = tokenizer.encode("", true).map_err(|cause| anyhow!(cause))?.len();
    ensure!(max_length > special, "a limit of {max_length} tokens leaves no room beside the {special} special ones");
    let direction = match own.truncation_side.as_deref() {
        Some("left") => TruncationDirection::Left,
        _ => TruncationDirection::Right,
    };
    let truncation = TruncationParams { max_length, direction, ..Default::default() };
    tokenizer.with_truncation(Some(truncation)).map_err(|cause| anyhow!(cause))?;
    tokenizer.with_padding(Some(PaddingParams::default()));
    if encoder.do_lower_case {
        let steps = [Some(Lowercase.into()), tokenizer.get_normalizer().cloned()];
        tokenizer.with_normalizer(Some(Sequence::new(steps.into_iter().flatten().collect())));
    }
    Ok(tokenizer)
}

/// The ids and the mask of `texts`, from a tokenizer that pads.
pub fn tokenize(tokenizer: &Tokenizer, texts: &[String]) -> Result<(Tensor, Tensor)> {
    let encodings = tokenizer.encode_batch(texts.to_vec(), true).map_err(|cause| anyhow!(cause))?;
    let matrix = |field: fn(&Encoding) -> &[u32]| {
        let values = encodings.iter().flat_map(field).map(|&value| i64::from(value)).collect();
        Tensor::from_vec(values, [encodings.len(), encodings.first().map_or(0, Encoding::len)])
    };
    Ok((matrix(Encoding::get_ids), matrix(Encoding::get_attention_mask)))
}
