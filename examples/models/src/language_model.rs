//! A language model with all that turns text into its tokens and back, from a folder, a GGUF file or an artifact.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tokenizers::Tokenizer;
use tracekiln::nn::Weights;
use tracekiln::{Artifact, Compiler, DType, Loader, Manifest, Quantization};

use crate::checkpoint::Checkpoint;
use crate::decoder::{self, Decoder};
use crate::generator::{self, Generator};
use crate::prompt::Prompter;
use crate::vocabulary::Vocabulary;
use crate::{gguf, source, stored_tokenizer};

const TOKENIZER_FILE: &str = "vocabulary.json";
const PROMPTER_FILE: &str = "prompter.json";

/// A model and its tokenizer.
pub struct LanguageModel {
    network: Network,
    /// It neither pads nor cuts.
    pub tokenizer: Tokenizer,
    /// Its chat template, and its first and last tokens.
    pub prompter: Prompter,
}

enum Network {
    Weights(Box<dyn Decoder>),
    Compiled(Artifact),
}

impl LanguageModel {
    /// `model` is a folder, a name on the hub, or a GGUF file. It is to compute in `dtype`, with its matrices in blocks if
    /// there is a `quantization`.
    pub fn read(model: &str, dtype: DType, quantization: Option<Quantization>) -> Result<LanguageModel> {
        let (checkpoint, tokenizer, prompter) = if Path::new(model).is_file() || model.ends_with(".gguf") {
            let file = Weights::load(model)?;
            let about = || format!("cannot use {model}");
            let checkpoint = gguf::checkpoint(&file).with_context(about)?;
            (
                checkpoint,
                Vocabulary(file.metadata()).tokenizer().with_context(about)?,
                Prompter::from_gguf(file.metadata()),
            )
        } else {
            let folder = source::fetch_with(model, &Prompter::FILES)?;
            (Checkpoint::read(&folder)?, source::tokenizer(&folder)?, Prompter::read(&folder)?)
        };
        let decoder = decoder::from_checkpoint(&checkpoint.computing_in(dtype).quantized(quantization))?;
        Ok(LanguageModel { network: Network::Weights(decoder), tokenizer, prompter })
    }

    /// Loads what [`LanguageModel::save`] wrote.
    ///
    /// # Safety
    /// As for [`Loader::load`]: the file holds machine code.
    pub unsafe fn load(path: &Path) -> Result<LanguageModel> {
        let (artifact, tokenizer) = std::thread::scope(|scope| {
            let tokenizer = scope.spawn(|| stored_tokenizer::read(&Manifest::read_file(path, TOKENIZER_FILE)?));
            // SAFETY: the caller trusts the file.
            (unsafe { Loader::new().load_all(path) }, tokenizer.join().expect("reading it does not panic"))
        });
        let artifact = artifact?;
        ensure!(artifact.files().contains(&PROMPTER_FILE), "{} is not an artifact that --save wrote", path.display());
        let prompter = serde_json::from_slice(artifact.file(PROMPTER_FILE)?)?;
        Ok(LanguageModel { network: Network::Compiled(artifact), tokenizer: tokenizer?, prompter })
    }

    /// Compiles the model, and writes it with its tokenizer and its template as one artifact.
    pub fn save(&self, compiler: &Compiler, path: &Path) -> Result<()> {
        let Network::Weights(decoder) = &self.network else { bail!("the model is an artifact already") };
        Ok(generator::artifact(&**decoder, compiler)?
            .with_file(TOKENIZER_FILE, stored_tokenizer::write(&self.tokenizer)?)
            .with_file(PROMPTER_FILE, serde_json::to_vec(&self.prompter)?)
            .save(path)?)
    }

    /// The most tokens that it was trained on.
    pub fn max_length(&self) -> Result<usize> {
        Ok(match &self.network {
            Network::Weights(decoder) => decoder.geometry().max_length,
            Network::Compiled(artifact) => generator::geometry_of(artifact)?.max_length,
        })
    }

    /// A generator with room for `capacity` tokens. An artifact has no use for the `compiler`.
    pub fn generator(&self, compiler: &Compiler, capacity: usize) -> Result<Generator<'_>> {
        match &self.network {
            Network::Weights(decoder) => Generator::compiled_by(compiler, &**decoder, capacity),
            Network::Compiled(artifact) => Generator::loaded(artifact, capacity),
        }
    }
}
