//! How a language model's text starts and ends, as its own files say.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use minijinja::{Environment, ErrorKind, context};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::Tokenizer;
use tracekiln::nn::Metadata;

use crate::checkpoint::{CONFIG, OneOrMany, read_json, read_optional_json};
use crate::vocabulary::Vocabulary;

/// One turn of a conversation.
#[derive(Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: &'static str,
    /// What was said.
    pub content: String,
}

/// A model's chat template, and its first and last tokens.
#[derive(Serialize, Deserialize)]
pub struct Prompter {
    template: Option<String>,
    /// The text of `bos_token` and the like, which a template may use.
    special_tokens: BTreeMap<String, String>,
    start: Option<u32>,
    ends: Vec<u32>,
}

#[derive(Default, Deserialize)]
struct TokenIds {
    bos_token_id: Option<u32>,
    eos_token_id: Option<OneOrMany<u32>>,
}

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    chat_template: Option<Templates>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "chat_template is neither a template nor a list of named ones")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Prompter {
    /// The files that [`Prompter::read`] looks for, besides `config.json`.
    pub const FILES: [&str; 4] =
        ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

    /// Reads the files of the model in `folder`.
    pub fn read(folder: &Path) -> Result<Prompter> {
        let [generation, tokenizer, special_tokens, template] = Self::FILES.map(|name| folder.join(name));
        let model: TokenIds = read_json(&folder.join(CONFIG))?;
        let generation: TokenIds = read_optional_json(&generation)?.unwrap_or_default();
        let tokenizer: TokenizerConfig = read_optional_json(&tokenizer)?.unwrap_or_default();
        let older: BTreeMap<String, Value> = read_optional_json(&special_tokens)?.unwrap_or_default();

        let template = match tokenizer.chat_template {
            _ if template.exists() => Some(
                std::fs::read_to_string(&template).with_context(|| format!("cannot read {}", template.display()))?,
            ),
            Some(Templates::One(template)) => Some(template),
            Some(Templates::Named(all)) => {
                let default = all.into_iter().find(|own| own.name == "default");
                Some(default.context("no chat template in tokenizer_config.json is called \"default\"")?.template)
            }
            None => None,
        };
        // A token is its text, or an object with its text and its options.
        let text = |token: &Value| token.as_str().or(token["content"].as_str()).map(String::from);
        let tokens = older.into_iter().chain(tokenizer.others).filter(|(name, _)| name.ends_with("_token"));
        Ok(Prompter {
            template,
            special_tokens: tokens.filter_map(|(name, token)| Some((name, text(&token)?))).collect(),
            start: generation.bos_token_id.or(model.bos_token_id),
            ends: generation.eos_token_id.or(model.eos_token_id).map_or(Vec::new(), OneOrMany::into_vec),
        })
    }

    /// What a GGUF file's `metadata` says.
    pub fn from_gguf(metadata: &BTreeMap<String, Metadata>) -> Prompter {
        /// Files often name only one of the tokens with which their model ends its turn.
        const ENDS_OF_TURNS: [&str; 5] = ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];
        let vocabulary = Vocabulary(metadata);
        let named = [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")];
        let ends = ["eos", "eot", "eom"].map(|role| Some(vocabulary.special(role)?.0));
        Prompter {
            template: metadata.get("tokenizer.chat_template").and_then(Metadata::as_text).map(String::from),
            special_tokens: named
                .iter()
                .filter_map(|&(role, name)| Some((name.into(), vocabulary.special(role)?.1.into())))
                .collect(),
            start: vocabulary.special("bos").map(|(id, _)| id),
            ends: ends.into_iter().chain(ENDS_OF_TURNS.map(|text| vocabulary.id_of(text))).flatten().collect(),
        }
    }

    /// The tokens that ask for an answer to a user's `message`. A model with no template continues it instead.
    pub fn chat(&self, tokenizer: &Tokenizer, message: &str) -> Result<Vec<u32>> {
        self.conversation(tokenizer, &[Message { role: "user", content: message.into() }])
    }

    /// The tokens that ask for the turn after `messages`. A model with no template continues their text instead.
    pub fn conversation(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            return self.plain(tokenizer, &messages.iter().map(|message| &*message.content).collect::<String>());
        };
        let text = self.render(template, messages).context("cannot apply the model's chat template")?;
        // The template has written the special tokens itself.
        Ok(tokenizer.encode(text, false).map_err(|cause| anyhow!(cause))?.get_ids().into())
    }

    /// The tokens of `text`, with those that the tokenizer adds. With none at all, the model's first token.
    pub fn plain(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        let encoding = tokenizer.encode(text, true).map_err(|cause| anyhow!(cause))?;
        Ok(if encoding.is_empty() { self.start.into_iter().collect() } else { encoding.get_ids().into() })
    }

    /// Whether the model has finished when it gives `token`.
    pub fn is_end(&self, token: u32) -> bool {
        self.ends.contains(&token)
    }

    /// The settings, functions and variables are those that `transformers` gives a template.
    fn render(&self, template: &str, messages: &[Message]) -> Result<String, minijinja::Error> {
        let failure = |cause: String| minijinja::Error::new(ErrorKind::InvalidOperation, cause);
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", move |cause: String| Err::<(), _>(failure(cause)));
        jinja.add_function("strftime_now", move |format: String| {
            let mut text = String::new();
            let written = write!(text, "{}", chrono::Local::now().format(&format));
            written.map(|()| text).map_err(|_| failure(format!("{format:?} is no format for a date")))
        });
        let variables = context! {
            messages,
            add_generation_prompt => true,
            tools => (),
            documents => (),
            ..minijinja::Value::from_serialize(&self.special_tokens)
        };
        // Jinja takes every line ending for a newline, and minijinja keeps each as it is.
        jinja.render_str(&template.replace("\r\n", "\n").replace('\r', "\n"), variables)
    }
}
