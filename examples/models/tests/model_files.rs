//! What a model's own files say, against `transformers` and `sentence-transformers`.

mod common;

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::Result;
use common::*;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tracekiln::prelude::*;
use tracekiln_models::decoder::{self, Cache, Generator};
use tracekiln_models::pooling::Pooling;
use tracekiln_models::prompt::Prompter;
use tracekiln_models::{sentences, source};

const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";
const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[track_caller]
fn refused<T>(result: Result<T>, cause: &str) {
    let error = format!("{:#}", result.err().expect("it is refused"));
    assert!(error.contains(cause), "{error}");
}

#[derive(Deserialize)]
struct Embeddings {
    files: Vec<String>,
    /// Each is a text, and how often it is repeated.
    sentences: Vec<(String, usize)>,
    changes: BTreeMap<String, Value>,
}

#[test]
fn embed_gives_the_vectors_of_sentence_transformers() -> Result<()> {
    let given: Embeddings = serde_json::from_str(include_str!("reference/embeddings.json"))?;
    let texts: Vec<String> = given.sentences.iter().map(|(text, count)| text.repeat(*count)).collect();
    for (case, expected) in reference("embeddings")? {
        let folder = folder_of(MINILM, &given.files, &given.changes[&case])?;
        let path = folder.path().join("encoder.kiln");
        let mut command = Command::new(env!("CARGO_BIN_EXE_embed"));
        let output =
            command.arg("--model").arg(folder.path()).arg("--artifact").arg(&path).args(["a", "a"]).output()?;
        assert_eq!(String::from_utf8(output.stdout)?, " 1.000  a\n", "{}", String::from_utf8(output.stderr)?);

        let tokenizer = tokenizers::Tokenizer::from_file(path.with_extension("tokenizer.json")).unwrap();
        let (ids, mask) = sentences::tokenize(&tokenizer, &texts)?;
        // SAFETY: the command above wrote the file.
        let (_hidden, vectors): (Tensor, Tensor) = unsafe { tracekiln::load(&path) }?.call((&ids, &mask))?;
        assert_within(1e-4, &vectors, &expected, &case)?;
    }
    Ok(())
}

#[test]
fn what_embed_cannot_do_is_refused_and_not_ignored() -> Result<()> {
    let files = ["tokenizer.json", "modules.json"].map(String::from);
    let with = |name: &str, json: Value| folder_of(MINILM, &files, &json!({name: json}));
    let modules = ["Transformer", "Pooling", "Dense"].map(|class| json!({"path": "", "type": class}));
    refused(Pooling::read(with("modules.json", json!(modules))?.path()), "\"Dense\"");
    refused(Pooling::read(with("1_Pooling/config.json", json!({"pooling_mode": "median"}))?.path()), "1_Pooling");
    let prompts = json!({"default_prompt_name": "query", "prompts": {"query": "query: "}});
    refused(sentences::tokenizer(with("config_sentence_transformers.json", prompts)?.path(), 512), "\"query: \"");
    let short = with("sentence_bert_config.json", json!({"max_seq_length": 1}))?;
    refused(sentences::tokenizer(short.path(), 512), "no room");
    Ok(())
}

#[derive(Deserialize)]
struct Decoders {
    config: Map<String, Value>,
    changes: BTreeMap<String, Map<String, Value>>,
}

#[test]
fn each_configuration_of_a_decoder_gives_the_logits_of_transformers() -> Result<()> {
    let given: BTreeMap<String, Decoders> = serde_json::from_str(include_str!("reference/decoders.json"))?;
    let (reference, ids) = (reference("decoders")?, (0..40).map(|position| position * 7 % 11).collect::<Vec<u32>>());
    let tokens = Tensor::from_vec(ids.iter().map(|&id| i64::from(id)).collect(), [ids.len()]);
    for (kind, Decoders { config, changes }) in &given {
        let weights = under(&reference, &format!("{kind}/"));
        let model_with = |change: &Map<String, Value>| {
            decoder::from_checkpoint(&checkpoint_of(
                &config.clone().into_iter().chain(change.clone()).collect(),
                &weights,
            )?)
        };
        for (case, change) in changes {
            let (model, expected) = (model_with(change)?, &reference[&format!("logits/{kind}/{case}")]);
            let logits = model.logits(&tokens, 0.into(), &mut Cache::for_each_layer(&model.geometry(), ids.len()));
            assert_within(1e-5, &logits, expected, &format!("{kind}, {case}"))?;
            assert_eq!(i64::from(Generator::new(&*model, ids.len())?.next(&ids)?), expected.argmax(0).item::<i64>()?);
        }
        if kind == "llama" {
            for (rope, cause) in [
                (json!({"rope_type": "longrope"}), "\"longrope\""),
                (json!({"rope_type": "linear"}), "needs factor"),
                (json!({"rope_type": "linear", "factor": 0}), "factor of 0"),
                (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
            ] {
                refused(model_with(&Map::from_iter([("rope_parameters".into(), rope)])), cause);
            }
        }
    }
    Ok(())
}

#[derive(Deserialize)]
struct Prompts {
    files: Vec<String>,
    message: String,
    changes: BTreeMap<String, Value>,
}

#[test]
fn a_chat_prompt_is_the_one_that_transformers_makes() -> Result<()> {
    let given: Prompts = serde_json::from_str(include_str!("reference/prompts.json"))?;
    let tokenizer = source::tokenizer(&source::fetch(SMOLLM)?)?;
    let chat =
        |changes| Prompter::read(folder_of(SMOLLM, &given.files, changes)?.path())?.chat(&tokenizer, &given.message);
    for (case, changes) in &given.changes {
        let expected: Vec<u32> = reference("prompts")?[case].to_vec::<i32>()?.into_iter().map(|id| id as u32).collect();
        assert_eq!(chat(changes)?, expected, "{case}");
    }
    let raising = json!({"chat_template.jinja": "{{ raise_exception('start with a system message') }}"});
    refused(chat(&raising), "start with a system message");
    Ok(())
}

#[test]
fn the_first_and_last_tokens_are_the_models_own() -> Result<()> {
    let files = ["config.json", "tokenizer.json"].map(String::from);
    let ends = |prompter: &Prompter| (0..9).filter(|&token| prompter.is_end(token)).collect::<Vec<_>>();
    let folder = folder_of(SMOLLM, &files, &json!({}))?;
    let (prompter, mut tokenizer) = (Prompter::read(folder.path())?, source::tokenizer(folder.path())?);
    assert_eq!((prompter.plain(&tokenizer, "")?, ends(&prompter)), (vec![1], vec![2]));

    // As Llama's does, this tokenizer puts a token before each text. A template writes its own.
    let word = prompter.plain(&tokenizer, "a")?[0];
    let mut processor = tokenizers::processors::template::TemplateProcessing::builder();
    tokenizer
        .with_post_processor(Some(processor.try_single("<s> $A").unwrap().special_tokens(vec![("<s>", 5)]).build()?));
    let changes = json!({"generation_config.json": {"eos_token_id": [3, 7]}, "chat_template.jinja": "a"});
    let prompter = Prompter::read(folder_of(SMOLLM, &files, &changes)?.path())?;
    assert_eq!((prompter.plain(&tokenizer, "a")?, prompter.chat(&tokenizer, "")?), (vec![5, word], vec![word]));
    assert_eq!(ends(&prompter), [3, 7]);
    Ok(())
}
