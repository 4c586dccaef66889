//! Swin-T and EfficientNet-B0, whose padding depends on the size of the image, against PyTorch.

mod common;

use std::ops::RangeInclusive;

use anyhow::Result;
use common::*;
use tracekiln::Source;
use tracekiln::prelude::*;
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::efficientnet::EfficientNet;
use tracekiln_models::source;
use tracekiln_models::swin::Swin;

const SIDES: RangeInclusive<usize> = 64..=512;
/// The references have one logit in so many.
const LOGIT_STEP: usize = 5;

fn swin() -> Result<Swin> {
    Swin::new(&Checkpoint::read(&source::fetch_files("microsoft/swin-tiny-patch4-window7-224", &Checkpoint::FILES)?)?)
}

/// Numbers in -1..1, as `noise` in `reference/make.py` makes them.
fn noise(seed: usize, count: usize) -> Tensor {
    let prime = (1i64 << 31) - 1;
    let x = (Tensor::arange(0, count, DType::I64) * 48271 + (seed * 1_000_003 + 1_234_567_891)) % prime;
    let x = (0..2).fold(x, |x, _| &x * &x % prime);
    (x.cast(DType::F64) / prime * 2 - 1).cast(DType::F32)
}

/// Its weights are seeded noise. The reference has the offset, the scale and the shape of each.
fn efficientnet() -> Result<EfficientNet> {
    let mut weights = Tensors::new();
    for (seed, (name, recipe)) in under(&reference("efficientnet")?, "recipes/").into_iter().enumerate() {
        let recipe = recipe.to_vec::<f32>()?;
        let shape: Vec<usize> = recipe[2..].iter().map(|&size| size as usize).collect();
        weights.insert(name, noise(seed, shape.iter().product()).reshape(shape) * recipe[1] + recipe[0]);
    }
    let config = serde_json::json!({"architecture": "tf_efficientnet_b0", "num_classes": 1000});
    EfficientNet::new(&checkpoint_of(&config, &weights)?)
}

fn gives_pytorchs_logits(name: &str, logits: impl Fn(&Tensor) -> tracekiln::Result<Tensor>) -> Result<()> {
    let expected = under(&reference(name)?, "logits/");
    assert_eq!(expected.len(), 9);
    for (size, expected) in expected {
        let (width, height) = size.split_once('x').expect("a size has two sides");
        let (width, height): (u32, u32) = (width.parse()?, height.parse()?);
        let pixels = Tensor::from_vec(picture(width, height).into_raw(), [height, width, 3]);
        let logits = logits(&(pixels / 64.0 - 2.0).movedim(-1, 0).unsqueeze(0))?;
        assert_within(1e-4, &logits.select(0, 0).slice(0, 0, 1000, LOGIT_STEP), &expected, &format!("{name} {size}"))?;
    }
    Ok(())
}

fn static_sizes_give_pytorchs_logits(name: &str, logits: impl Fn(&Tensor) -> Tensor + Sync) -> Result<()> {
    gives_pytorchs_logits(name, |image| compile(&logits).aot_compile(image)?.call(image))
}

fn loaded_for_every_size(logits: impl Fn(&Tensor) -> Tensor + Sync) -> Result<AotFunction> {
    let side = |name| Dim::dynamic(name, SIDES);
    let example = Tensor::fake((Dim::dynamic("batch", 0..=8), 3, side("height"), side("width")), DType::F32);
    let mut file = Vec::new();
    compile(&logits).aot_compile(&example)?.write(&mut file)?;
    // SAFETY: this test has just written the bytes.
    Ok(unsafe { tracekiln::load(Source::bytes(&file)) }?)
}

/// An empty batch meets the same guards as a full one, and takes little time.
fn accepts(function: &AotFunction, [height, width]: [usize; 2]) -> Result<()> {
    let logits: Tensor = function.call(&Tensor::ones([0, 3, height, width], DType::F32))?;
    assert_eq!(logits.dims(), [0, 1000]);
    Ok(())
}

/// The side that is as far from the greatest as `side` is from the least.
fn opposite(side: usize) -> usize {
    SIDES.start() + SIDES.end() - side
}

fn one_artifact_serves_every_size(name: &str, logits: impl Fn(&Tensor) -> Tensor + Sync) -> Result<()> {
    let function = loaded_for_every_size(logits)?;
    gives_pytorchs_logits(name, |image| function.call(image))?;
    SIDES.flat_map(|side| [[side, side], [side, opposite(side)]]).try_for_each(|sides| accepts(&function, sides))
}

/// It accepts every pair of sides, and at every fifth it has the bits of a static variant.
fn sweep_every_size(logits: impl Fn(&Tensor) -> Tensor + Sync) -> Result<()> {
    let function = loaded_for_every_size(&logits)?;
    for height in SIDES {
        SIDES.into_iter().try_for_each(|width| accepts(&function, [height, width]))?;
    }
    for height in SIDES.step_by(5) {
        let image = Tensor::randn([1, 3, height, opposite(height)], DType::F32, height);
        let (dynamic, fixed): (Tensor, Tensor) = (function.call(&image)?, compile(&logits).call(&image)?);
        assert_eq!(dynamic.to_vec::<f32>()?, fixed.to_vec::<f32>()?, "at a height of {height}");
    }
    Ok(())
}

#[test]
fn swin_at_static_sizes() -> Result<()> {
    let model = swin()?;
    static_sizes_give_pytorchs_logits("swin", |images| model.logits(images))
}

#[test]
fn swin_from_one_artifact() -> Result<()> {
    let model = swin()?;
    one_artifact_serves_every_size("swin", |images| model.logits(images))
}

#[test]
fn efficientnet_at_static_sizes() -> Result<()> {
    let model = efficientnet()?;
    static_sizes_give_pytorchs_logits("efficientnet", |images| model.logits(images))
}

#[test]
fn efficientnet_from_one_artifact() -> Result<()> {
    let model = efficientnet()?;
    one_artifact_serves_every_size("efficientnet", |images| model.logits(images))
}

#[test]
#[ignore = "takes minutes"]
fn swin_in_a_sweep() -> Result<()> {
    let model = swin()?;
    sweep_every_size(|images| model.logits(images))
}

#[test]
#[ignore = "takes minutes"]
fn efficientnet_in_a_sweep() -> Result<()> {
    let model = efficientnet()?;
    sweep_every_size(|images| model.logits(images))
}
