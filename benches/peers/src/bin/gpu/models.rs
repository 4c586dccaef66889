//! The example models on the GPU, for `gpu_models.py` to compare with PyTorch.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tracekiln::Gpu;
use tracekiln::nn::Weights;
use tracekiln::prelude::*;
use tracekiln_models::bert::Bert;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::decoder::{self, Generator};
use tracekiln_models::resnet::ResNet;
use tracekiln_models::training::{Shape, Trainer, Transformer};

use crate::{GPU, relative_error};

/// Writes an artifact of the sentence encoder for each type that it may compute in. That needs no GPU.
pub fn save_encoder(folder: &Path) -> Result<Value> {
    for dtype in [DType::F32, DType::F16] {
        let model = Bert::new(&Checkpoint::read(folder)?.computing_in(dtype))?;
        model.compile(&Compiler::new().gpus([Gpu::Sm80, Gpu::Sm90a]))?.save(folder.join(format!("{dtype}.kiln")))?;
    }
    Ok(json!({"had_gpu": GPU.is_available()}))
}

pub fn greedy_tokens(folder: &Path) -> Result<Value> {
    const TOKENS: usize = 64;
    let prompt: Vec<u32> = serde_json::from_slice(&std::fs::read(folder.join("prompt.json"))?)?;
    let model = decoder::from_checkpoint(&Checkpoint::read(folder)?)?;
    let mut generator = Generator::new(&*model, prompt.len() + TOKENS)?.on(GPU);
    let mut tokens = vec![generator.next(&prompt)?];
    for last in 0..TOKENS - 1 {
        tokens.push(generator.next(&[tokens[last]])?);
    }
    Ok(json!({"tokens": tokens, "compiles": generator.compiles()}))
}

pub fn classify(folder: &Path) -> Result<Value> {
    let model = ResNet::new(&Checkpoint::read(folder)?)?;
    let tensors = tracekiln::load_safetensors(folder.join("data.safetensors"))?;
    let logits = compile(|images: &Tensor| model.logits(images)).call(&tensors["images"].to(GPU))?;
    Ok(json!({"error": relative_error(&logits, &tensors["expected"])?}))
}

/// One step for each batch of the file's `texts`.
pub fn train(folder: &Path) -> Result<Value> {
    let tensors = tracekiln::load_safetensors(folder.join("data.safetensors"))?;
    let (texts, sizes) = (tensors["texts"].unbind(0)?, tensors["positions.weight"].dims());
    let shape = Shape { context: sizes[0], width: sizes[1], heads: 4, layers: 4 };
    let mut trainer = Trainer::new(Transformer::new(&Weights::from(tensors), shape)?).to(GPU);
    let step = compile(|trainer: &mut Trainer, text: &Tensor, rate: &Tensor| trainer.step(text, rate, (0.0, rate)));
    let loss = |text| step.call((&mut trainer, text, &Tensor::scalar(1e-3)))?.item::<f32>();
    Ok(json!({"losses": texts.iter().map(loss).collect::<Result<Vec<_>, _>>()?}))
}
