//! GGUF files, quantized weights, and what `generate` does with them.

mod common;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use anyhow::Result;
use common::*;
use serde_json::Value;
use tracekiln::nn::{Metadata, Weights};
use tracekiln::prelude::*;
use tracekiln::{Precision, Quantization};
use tracekiln_models::bert::Bert;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::decoder::{self, Generator};
use tracekiln_models::pooling::unit_length;
use tracekiln_models::prompt::Prompter;
use tracekiln_models::sampling::Sampler;
use tracekiln_models::vocabulary::Vocabulary;
use tracekiln_models::{gguf, sentences, source};

const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[test]
fn a_file_from_llama_cpps_converter_gives_the_logits_of_transformers() -> Result<()> {
    let (reference, ids) = (reference("decoders")?, (0..40).map(|position| position * 7 % 11).collect::<Vec<u32>>());
    for name in ["llama-llama3", "llama-attention_bias", "llama-linear", "qwen2-tied", "qwen3-plain"] {
        let model =
            decoder::from_checkpoint(&gguf::checkpoint(&Weights::load(format!("tests/reference/{name}.gguf"))?)?)?;
        let logits = Tensor::from_vec(Generator::new(&*model, ids.len())?.logits(&ids)?, [11]);
        assert_within(1e-5, &logits, &reference[&format!("logits/{}", name.replace('-', "/"))], name)?;
    }
    Ok(())
}

fn text(text: &str) -> Metadata {
    Metadata::Text(text.into())
}

fn vocabulary<const N: usize>(entries: [(&str, Metadata); N]) -> BTreeMap<String, Metadata> {
    entries.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect()
}

#[test]
fn a_vocabulary_of_byte_pairs_cuts_text_as_the_models_own_tokenizer_does() -> Result<()> {
    let original = source::tokenizer(&source::fetch(SMOLLM)?)?;
    let description: Value = serde_json::from_str(&original.to_string(false).unwrap())?;
    let ids = || 0..original.get_vocab_size(true) as u32;
    let merge = |pair: &Value| text(&format!("{} {}", pair[0].as_str().unwrap(), pair[1].as_str().unwrap()));
    let mut metadata = vocabulary([
        ("model", text("gpt2")),
        ("pre", text("smollm")),
        ("tokens", Metadata::List(ids().map(|id| text(&original.id_to_token(id).unwrap())).collect())),
        ("token_type", Metadata::List(ids().map(|id| Metadata::Integer(if id < 17 { 3 } else { 1 })).collect())),
        ("merges", Metadata::List(description["model"]["merges"].as_array().unwrap().iter().map(merge).collect())),
        ("eos_token_id", Metadata::Integer(2)),
    ]);
    let (tokenizer, sample) =
        (Vocabulary(&metadata).tokenizer()?, "<|im_start|>It's 2048 °C,\r\n\n   naïve 🦀!<|im_end|>");
    let ids = tokenizer.encode(sample, true).unwrap().get_ids().to_vec();
    assert_eq!(ids, original.encode(sample, true).unwrap().get_ids());
    assert_eq!(tokenizer.decode(&ids, true).unwrap(), original.decode(&ids, true).unwrap());
    assert_eq!((0..9).filter(|&token| Prompter::from_gguf(&metadata).is_end(token)).collect::<Vec<_>>(), [0, 2]);

    metadata.insert("tokenizer.ggml.pre".into(), text("tekken"));
    assert!(Vocabulary(&metadata).tokenizer().unwrap_err().to_string().contains("\"tekken\""));
    Ok(())
}

#[test]
fn a_vocabulary_of_pieces_joins_those_with_the_best_scores_and_falls_back_on_bytes() -> Result<()> {
    let pieces = [("<unk>", 0), ("<s>", 0), ("<0x21>", 0), ("▁", -9), ("a", -9), ("b", -9), ("▁a", -2), ("ab", -1)];
    let metadata = vocabulary([
        ("model", text("llama")),
        ("tokens", Metadata::List(pieces.map(|(piece, _)| text(piece)).into())),
        ("scores", Metadata::List(pieces.map(|(_, score)| Metadata::Float(score.into())).into())),
        ("token_type", Metadata::List([2, 3, 6, 1, 1, 1, 1, 1].map(Metadata::Integer).into())),
        ("bos_token_id", Metadata::Integer(1)),
    ]);
    let tokenizer = Vocabulary(&metadata).tokenizer()?;
    let ids = tokenizer.encode("ab a!", true).unwrap().get_ids().to_vec();
    assert_eq!((&ids[..], &*tokenizer.decode(&ids, true).unwrap()), (&[1, 3, 7, 6, 2][..], "ab a!"));
    Ok(())
}

#[test]
fn tokens_are_chosen_as_often_as_the_settings_say() -> Result<()> {
    let logits = [0.1f32, 0.4, 0.3, 0.2].map(f32::ln);
    for ((temperature, top_k, top_p), shares) in [
        ((1.0, 0, 1.0), [0.1, 0.4, 0.3, 0.2]),
        ((0.5, 0, 1.0), [0.033, 0.533, 0.3, 0.133]),
        ((1.0, 3, 1.0), [0.0, 0.444, 0.333, 0.222]),
        ((1.0, 0, 0.6), [0.0, 0.571, 0.429, 0.0]),
        ((1.0, 2, 0.5), [0.0, 1.0, 0.0, 0.0]),
        ((0.0, 0, 1.0), [0.0, 1.0, 0.0, 0.0]),
    ] {
        let (mut sampler, mut counts) = (Sampler::new(temperature, top_k, top_p, Some(0))?, [0.0f64; 4]);
        for _ in 0..10_000 {
            counts[sampler.sample(&logits)? as usize] += 1e-4;
        }
        let is_near = |(count, share): (&f64, f64)| (count - share).abs() < 0.02 && (*count == 0.0) == (share == 0.0);
        assert!(counts.iter().zip(shares).all(is_near), "{temperature}, {top_k}, {top_p}: {counts:?}");
    }
    assert!(Sampler::new(-1.0, 0, 1.0, None).is_err() && Sampler::new(1.0, 0, 0.0, None).is_err());
    assert!(Sampler::new(1.0, 0, 0.9, None)?.sample(&[f32::NAN; 3]).is_err());
    Ok(())
}

#[test]
fn minilm_in_8_bits_gives_nearly_the_same_embeddings() -> Result<()> {
    let folder = source::fetch_with("sentence-transformers/all-MiniLM-L6-v2", &sentences::FILES)?;
    let texts = ["A compiler can fuse loops to save memory traffic.", "Knead the dough."].map(String::from);
    let (ids, mask) = sentences::tokenize(&sentences::tokenizer(&folder, 512)?, &texts)?;
    let embed = |quantization: Option<Quantization>| -> Result<Tensor> {
        let model = Bert::new(&Checkpoint::read(&folder)?.quantized(quantization))?;
        let function = model.compile(&Compiler::new().matmul_precision(Precision::Int8))?;
        Ok(unit_length(&function.call::<_, (Tensor, Tensor)>((&ids, &mask))?.1))
    };
    let least: f32 = (embed(None)? * embed(Some(Quantization::Q8_0))?).sum(1).amin(0).item()?;
    assert!((0.999..0.999_999).contains(&least), "{least}");
    Ok(())
}

fn generate(model: &Path, arguments: &[&str], input: &str) -> Result<[String; 2]> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
    command.arg("--model").arg(model).args(arguments);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().expect("it is a pipe").write_all(input.as_bytes())?;
    let Output { stdout, stderr, .. } = child.wait_with_output()?;
    Ok([String::from_utf8(stdout)?, String::from_utf8(stderr)?])
}

#[test]
fn a_quantized_model_is_saved_whole_and_then_keeps_a_conversation() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.kiln");
    let [_, log] = generate(SMOLLM.as_ref(), &["--quantize", "q8_0", "--save", path.to_str().unwrap()], "")?;
    assert!(std::fs::metadata(&path).is_ok_and(|file| file.len() < 150_000_000), "{log}");

    let lines = "My cat is called Biscuit.\r\n\nWhat is my cat called?\n";
    let [answers, log] = generate(&path, &["--chat", "--tokens", "16"], lines)?;
    assert!(answers.lines().last().is_some_and(|last| last.contains("Biscuit")), "{answers}\n{log}");
    // The second turn reads only what the cache lacks.
    let read: Vec<usize> =
        log.lines().filter_map(|line| line.strip_prefix("read ")?.split(' ').next()?.parse().ok()).collect();
    assert!(matches!(read[..], [first, second] if second < first), "{log}");
    let [_, marked] = generate(&path, &["--chat", "--tokens", "1"], &format!("\u{feff}{lines}"))?;
    assert!(marked.starts_with(&format!("read {} tokens", read[0])), "{marked}");

    let sampled =
        |seed| Ok(generate(&path, &["--tokens", "12", "--temperature", "1.5", "--seed", seed], "")?[0].clone());
    let [first, again, other] = ["1", "1", "2"].map(sampled).map(Result::<String>::unwrap);
    assert!(first == again && first != other, "{first:?}, {again:?}, {other:?}");
    assert!(generate(&path, &["--quantize", "q4_0"], "")?[1].contains("an artifact keeps"));
    assert!(generate("tests/reference/qwen3-plain.gguf".as_ref(), &[], "")?[1].contains("tokenizer.ggml.tokens"));
    Ok(())
}
