//! The tokenizer that a GGUF file describes.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};
use tokenizers::Tokenizer;
use tracekiln::nn::Metadata;

/// GGUF's numbers for the kinds of token that are matched whole, before the text is cut into words.
const UNKNOWN: i128 = 2;
const CONTROL: i128 = 3;
const USER_DEFINED: i128 = 4;

/// The entries of a file's metadata under `tokenizer.ggml`.
#[derive(Clone, Copy)]
pub struct Vocabulary<'a>(pub &'a BTreeMap<String, Metadata>);

impl<'a> Vocabulary<'a> {
    fn get(self, key: &str) -> Option<&'a Metadata> {
        self.0.get(&format!("tokenizer.ggml.{key}"))
    }

    fn list<T>(self, key: &str, item: impl Fn(&'a Metadata) -> Option<T>) -> Result<Vec<T>> {
        let items = self.get(key).and_then(Metadata::as_list).and_then(|items| items.iter().map(item).collect());
        items.with_context(|| format!("the file has no valid tokenizer.ggml.{key}"))
    }

    /// The token that has a `role`, such as `bos` or `eos`, and its text.
    pub fn special(self, role: &str) -> Option<(u32, &'a str)> {
        let id = u32::try_from(self.get(&format!("{role}_token_id"))?.as_integer()?).ok()?;
        Some((id, self.get("tokens")?.as_list()?.get(id as usize)?.as_text()?))
    }

    /// The token that has this text.
    pub fn id_of(self, text: &str) -> Option<u32> {
        Some(self.get("tokens")?.as_list()?.iter().position(|token| token.as_text() == Some(text))? as u32)
    }

    /// Byte pairs as GPT-2 has them, with the ways of Llama 3, Qwen and SmolLM to cut words, or SentencePiece's.
    pub fn tokenizer(self) -> Result<Tokenizer> {
        let tokens = self.list("tokens", Metadata::as_text)?;
        let (mut description, usually_starts) = match self.get("model").and_then(Metadata::as_text) {
            Some("gpt2") => self.of_bytes()?,
            Some("llama") => (self.of_pieces(&tokens)?, true),
            other => bail!("the tokenizer is {:?}, not \"gpt2\" or \"llama\"", other.unwrap_or("missing")),
        };
        description["model"]["vocab"] =
            tokens.iter().zip(0..).map(|(token, id)| (token.to_string(), json!(id))).collect();

        let kinds = (0..).zip(&tokens).zip(self.list("token_type", Metadata::as_integer)?);
        let whole = kinds.filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        let added = |((id, token), kind): ((u32, &&str), i128)| {
            json!({
                "id": id, "content": token, "special": kind != USER_DEFINED,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        };
        description["added_tokens"] = whole.map(added).collect();
        let starts = self.get("add_bos_token").and_then(Metadata::as_bool).unwrap_or(usually_starts);
        if let Some((id, text)) = self.special("bos").filter(|_| starts) {
            let sequence = |name: &str| json!({"Sequence": {"id": name, "type_id": 0}});
            let start = json!({"SpecialToken": {"id": text, "type_id": 0}});
            description["post_processor"] = json!({
                "type": "TemplateProcessing",
                "single": [start, sequence("A")],
                "pair": [start, sequence("A"), sequence("B")],
                "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]}},
            });
        }
        Tokenizer::from_bytes(description.to_string())
            .map_err(|cause| anyhow!("the file's tokenizer is damaged: {cause}"))
    }

    /// Also says whether such a tokenizer puts a token before each text, where the file does not say.
    fn of_bytes(self) -> Result<(Value, bool)> {
        let bytes = |cuts_words: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": cuts_words});
        let with_digits = |most: usize| {
            let words = format!(
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,{most}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
            );
            json!([{"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false}, bytes(false)])
        };
        let (steps, normalizer, is_llama) = match self.get("pre").and_then(Metadata::as_text) {
            Some("gpt-2") => (json!([bytes(true)]), None, false),
            Some("smollm") => (json!([{"type": "Digits", "individual_digits": true}, bytes(true)]), None, false),
            Some("qwen2" | "deepseek-r1-qwen") => (with_digits(1), Some(json!({"type": "NFC"})), false),
            Some("llama-bpe" | "llama3" | "llama-v3") => (with_digits(3), None, true),
            other => {
                bail!("the pre-tokenizer is {:?}, not gpt-2, smollm, qwen2 or llama-bpe", other.unwrap_or("missing"))
            }
        };
        let merges = self.list("merges", |merge| merge.as_text()?.split_once(' '))?;
        let description = json!({
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes(true),
            "model": {"type": "BPE", "merges": merges, "ignore_merges": is_llama},
        });
        Ok((description, is_llama))
    }

    /// SentencePiece joins the neighbours that make the piece with the best score. So each way to cut a piece in two others
    /// is a merge, with that piece's rank.
    fn of_pieces(self, tokens: &[&str]) -> Result<Value> {
        let ids: HashMap<&str, usize> = tokens.iter().copied().zip(0..).collect();
        let mut merges = Vec::new();
        for (token, score) in tokens.iter().zip(self.list("scores", Metadata::as_float)?) {
            let cuts = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
            merges.extend(
                cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).map(|cut| (score, cut)),
            );
        }
        merges.sort_by(|(a, _), (b, _)| b.total_cmp(a));

        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", "▁")];
        let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.get("add_space_prefix").and_then(Metadata::as_bool).unwrap_or(true) {
            normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let merges: Vec<(&str, &str)> = merges.into_iter().map(|(_, cut)| cut).collect();
        let unknown = self.special("unknown").map(|(_, text)| text);
        Ok(json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", "merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown},
        }))
    }
}
