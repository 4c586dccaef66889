//! A tokenizer as an artifact holds it.
//!
//! `tokenizers` copies a model's whole description several times before it knows the model's kind, which takes longer than
//! the rest of starting does. So the long lists of byte pairs are kept apart, and read straight into their own types.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{Model, ModelWrapper, Tokenizer};

#[derive(Serialize, Deserialize)]
struct Stored {
    /// If its model is of byte pairs, that has no merges, and only the added tokens, which so keep their numbers.
    outline: Value,
    vocabulary: Vec<(String, u32)>,
    merges: Merges,
}

/// What [`read`] takes.
pub fn write(tokenizer: &Tokenizer) -> Result<Vec<u8>> {
    let mut stored = Stored { outline: serde_json::to_value(tokenizer)?, vocabulary: Vec::new(), merges: Vec::new() };
    if let ModelWrapper::BPE(whole) = tokenizer.get_model() {
        let model = &mut stored.outline["model"];
        stored.merges = serde_json::from_value(std::mem::replace(&mut model["merges"], json!([])))?;
        model["vocab"] = json!(tokenizer.get_added_vocabulary().get_vocab());
        stored.vocabulary = Model::get_vocab(whole).into_iter().collect();
        stored.vocabulary.sort_by_key(|&(_, id)| id);
    }
    Ok(serde_json::to_vec(&stored)?)
}

/// The tokenizer that [`write()`] was given.
pub fn read(bytes: &[u8]) -> Result<Tokenizer> {
    let Stored { outline, vocabulary, merges } = serde_json::from_slice(bytes)?;
    let mut tokenizer = Tokenizer::from_bytes(outline.to_string()).map_err(|cause| anyhow!(cause))?;
    if let ModelWrapper::BPE(settings) = tokenizer.get_model() {
        let mut builder = BPE::builder()
            .vocab_and_merges(Vocab::from_iter(vocabulary), merges)
            .fuse_unk(settings.fuse_unk)
            .byte_fallback(settings.byte_fallback)
            .ignore_merges(settings.ignore_merges);
        if let Some(prefix) = &settings.continuing_subword_prefix {
            builder = builder.continuing_subword_prefix(prefix.clone());
        }
        let mut whole = builder.build().map_err(|cause| anyhow!(cause))?;
        (whole.dropout, whole.unk_token) = (settings.dropout, settings.unk_token.clone());
        whole.end_of_word_suffix = settings.end_of_word_suffix.clone();
        tokenizer.with_model(whole);
    }
    Ok(tokenizer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_what_was_written_with_added_tokens_in_and_beyond_the_vocabulary() -> Result<()> {
        let vocabulary = Vocab::from_iter(["?", "a", "b", "ab", "<s>"].map(String::from).into_iter().zip(0..));
        let pairs = BPE::builder().vocab_and_merges(vocabulary, vec![("a".into(), "b".into())]);
        let mut tokenizer = Tokenizer::new(pairs.unk_token("?".into()).fuse_unk(true).build().unwrap());
        tokenizer.add_special_tokens(&["<s>", "</s>"].map(|text| tokenizers::AddedToken::from(text, true)));

        let again = read(&write(&tokenizer)?)?;
        assert_eq!(again.encode("<s>abxyb</s>", false).unwrap().get_ids(), [4, 3, 0, 2, 5]);
        assert_eq!(serde_json::to_value(again)?, serde_json::to_value(tokenizer)?);
        Ok(())
    }
}
