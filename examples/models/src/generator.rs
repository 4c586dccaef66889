//! Reads tokens into a language model's cache, and says what may follow them.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tracekiln::{AotFunction, Artifact, Compiled, Compiler, DType, Device, Dim, Tensor, Tree};

use crate::decoder::{Cache, Decoder, Geometry};

/// The most tokens that one step reads, which bounds the memory that a long prompt takes.
const MOST_AT_ONCE: usize = 1024;
const STEP: &str = "step";
const CACHE_FILE: &str = "cache.json";

/// The likeliest token to follow, and the logits of all. The first spares a GPU from sending the second.
type Outputs = (Tensor, Tensor);
type Traced<'m> = Compiled<'m, fn(&Tensor, &Dim, &mut Vec<Cache>) -> Outputs>;

enum Step<'m> {
    Compiled(Box<Traced<'m>>),
    Loaded(AotFunction),
}

/// What an artifact says of the cache that its step takes.
#[derive(Serialize, Deserialize)]
struct CacheType {
    geometry: Geometry,
    dtype: String,
}

/// One step, compiled or loaded, reads the prompt and then each new token.
pub struct Generator<'m> {
    step: Step<'m>,
    caches: Vec<Cache>,
    capacity: usize,
    /// The tokens that the cache has.
    tokens: Vec<u32>,
}

fn step<'m>(model: &'m dyn Decoder, compiler: &Compiler) -> Traced<'m> {
    compiler.clone().fullgraph(true).compile(move |tokens: &Tensor, position: &Dim, caches: &mut Vec<Cache>| {
        let logits = model.logits(tokens, *position, caches);
        (logits.argmax(-1), logits)
    })
}

/// An artifact of the model for [`Generator::loaded`], which serves any prompt and any size of cache.
pub fn artifact(model: &dyn Decoder, compiler: &Compiler) -> Result<Artifact> {
    let geometry @ Geometry { heads, head_width, max_length, .. } = model.geometry();
    let (tokens, position) = (Dim::dynamic("tokens", 1..=MOST_AT_ONCE), Dim::dynamic("position", 0..max_length));
    let capacity = Dim::dynamic("capacity", 1..=max_length);
    let mut caches = Cache::of_each_layer(&geometry, || Tensor::fake((heads, capacity, head_width), model.dtype()));
    let step = step(model, compiler).aot_compile((&Tensor::fake((tokens,), DType::I64), &position, &mut caches))?;
    let cache = CacheType { geometry, dtype: model.dtype().to_string() };
    Ok(Artifact::new().with(STEP, step).with_file(CACHE_FILE, serde_json::to_vec(&cache)?))
}

/// The sizes of the cache for such an artifact.
pub fn geometry_of(artifact: &Artifact) -> Result<Geometry> {
    Ok(serde_json::from_slice::<CacheType>(artifact.file(CACHE_FILE)?)?.geometry)
}

impl<'m> Generator<'m> {
    /// A generator with room for `capacity` tokens in all.
    pub fn new(model: &'m dyn Decoder, capacity: usize) -> Result<Generator<'m>> {
        Generator::compiled_by(&Compiler::new(), model, capacity)
    }

    /// Like [`Generator::new`], with the settings of `compiler`.
    pub fn compiled_by(compiler: &Compiler, model: &'m dyn Decoder, capacity: usize) -> Result<Generator<'m>> {
        Generator::with(Step::Compiled(Box::new(step(model, compiler))), &model.geometry(), model.dtype(), capacity)
    }

    /// Like [`Generator::new`], for the model of an [`artifact`].
    pub fn loaded(artifact: &Artifact, capacity: usize) -> Result<Generator<'m>> {
        let CacheType { geometry, dtype } = serde_json::from_slice(artifact.file(CACHE_FILE)?)?;
        let dtype = [DType::F16, DType::BF16].into_iter().find(|half| half.to_string() == dtype).unwrap_or(DType::F32);
        Generator::with(Step::Loaded(artifact.function(STEP)?), &geometry, dtype, capacity)
    }

    fn with(step: Step<'m>, geometry: &Geometry, dtype: DType, capacity: usize) -> Result<Generator<'m>> {
        let Geometry { heads, head_width, max_length, .. } = *geometry;
        ensure!(capacity <= max_length, "{capacity} tokens are more than the model's limit of {max_length}");
        let caches = Cache::of_each_layer(geometry, || Tensor::zeros([heads, capacity, head_width], dtype));
        Ok(Generator { step, caches, capacity, tokens: Vec::new() })
    }

    /// The same generator, with its cache on `device`. The step runs where the cache is.
    pub fn on(self, device: Device) -> Generator<'m> {
        Generator { caches: self.caches.to(device), ..self }
    }

    /// Reads `tokens`, and returns the likeliest one to follow.
    pub fn next(&mut self, tokens: &[u32]) -> Result<u32> {
        Ok(self.read(tokens)?.0.item::<i64>()?.try_into()?)
    }

    /// Reads `tokens`, and returns the logit of each that may follow.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(self.read(tokens)?.1.cast(DType::F32).to_vec()?)
    }

    fn read(&mut self, tokens: &[u32]) -> Result<Outputs> {
        ensure!(tokens.len() <= self.room(), "the cache has room for only {} tokens", self.capacity);
        let mut last = None;
        for tokens in tokens.chunks(MOST_AT_ONCE) {
            let ids = Tensor::from_vec(tokens.iter().map(|&token| i64::from(token)).collect(), [tokens.len()]);
            let arguments = (&ids.mark_dynamic(0), &self.tokens.len().into(), &mut self.caches);
            last = Some(match &self.step {
                Step::Compiled(step) => step.call(arguments)?,
                Step::Loaded(step) => step.call(arguments)?,
            });
            self.tokens.extend(tokens);
        }
        last.ok_or_else(|| anyhow::anyhow!("the prompt is empty"))
    }

    /// How many more tokens the cache can take.
    pub fn room(&self) -> usize {
        self.capacity - self.tokens.len()
    }

    /// Forgets what it has read.
    pub fn restart(&mut self) {
        self.tokens.clear();
    }

    /// Forgets what it has read from where that differs from `text`, and returns the rest of `text`. That has at least its
    /// last token, which must be read again to see what follows it.
    pub fn rewind_for<'t>(&mut self, text: &'t [u32]) -> &'t [u32] {
        let shared = self.tokens.iter().zip(text).take_while(|(read, wanted)| read == wanted).count();
        self.tokens.truncate(shared.min(text.len().saturating_sub(1)));
        &text[self.tokens.len()..]
    }

    /// How many times the step has been compiled.
    pub fn compiles(&self) -> usize {
        match &self.step {
            Step::Compiled(step) => step.stats().compiles,
            Step::Loaded(_) => 0,
        }
    }
}
