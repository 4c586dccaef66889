//! `nn`: names, errors and fresh weights. The op table holds each layer's results to PyTorch's.

mod common;

use common::*;
use tracekiln::nn::{self, BatchNorm, Conv, Linear, MultiheadAttention, Weights};
use tracekiln::prelude::*;

struct Model {
    stem: Conv,
    norm: BatchNorm,
    layers: Vec<MultiheadAttention>,
    head: Option<Linear>,
}
tracekiln::impl_tree!(Model { stem, norm, layers, head });

impl Model {
    fn new(weights: &Weights) -> Result<Model> {
        let layer = |number| MultiheadAttention::new(&weights.at("layers").at(number), 8, 2, true);
        Ok(Model {
            stem: Conv::without_bias(&weights.at("stem"), 3, 8, [3], ConvOptions::new().stride(2))?,
            norm: BatchNorm::new(&weights.at("norm"), 8, 1e-5)?,
            layers: (0..2).map(layer).collect::<Result<_>>()?,
            head: Some(Linear::new(&weights.at("head"), 8, 300)?),
        })
    }

    fn train(&mut self, x: &Tensor) -> Tensor {
        let x = self.norm.forward_training(&self.stem.forward(x), 0.1).transpose(1, 2);
        let x = self.layers.iter().fold(x, |x, layer| layer.forward(&x, &x, &x, None, None));
        self.head.iter().fold(x, |x, head| head.forward(&x))
    }
}

#[test]
fn a_model_is_state_and_comes_back_from_its_own_file() -> Result<()> {
    let (mut eager, x) = (Model::new(&Weights::random(0))?, random(&[2, 3, 11], 0));
    let folder = tempfile::tempdir().unwrap();
    let (path, names) = (folder.path().join("model.safetensors"), nn::state_dict(&eager));
    assert!(
        ["stem.weight", "norm.running_var", "layers.1.out_proj.bias", "head.bias"]
            .iter()
            .all(|name| names.contains_key(*name))
    );
    assert_eq!(names.len(), 1 + 4 + 2 * 4 + 2);
    tracekiln::save_safetensors(&path, &names)?;

    let (mut loaded, step) = (Model::new(&Weights::load(&path)?)?, compile(Model::train));
    for _ in 0..2 {
        assert!(step.call((&mut loaded, &x))?.allclose(&eager.train(&x), 1e-4, 1e-5)?);
        assert!(loaded.norm.running_var.allclose(&eager.norm.running_var, 1e-5, 0.0)?);
    }
    assert!(step.stats().compiles == 1 && !loaded.norm.running_var.allclose(&names["norm.running_var"], 1e-3, 0.0)?);
    Ok(())
}

#[test]
fn a_weight_that_is_missing_misshapen_or_left_over_is_named() -> Result<()> {
    let whole = nn::state_dict(&Model::new(&Weights::random(0))?);
    let with = |name: &str, tensor: Option<Tensor>| {
        let mut tensors = whole.clone();
        tensors.remove(name);
        tensors.extend(tensor.map(|tensor| (name.to_string(), tensor)));
        Model::new(&Weights::from(tensors))
    };
    refused(
        with("layers.1.in_proj_bias", None),
        ErrorKind::Argument,
        &["no weight \"layers.1.in_proj_bias\"", "layers.rs"],
    );
    refused(
        with("head.weight", Some(random(&[8, 300], 0))),
        ErrorKind::Shape,
        &["\"head.weight\"", "[8, 300], not [300, 8]"],
    );
    refused(with("stem.bias", Some(random(&[8], 0))), ErrorKind::Argument, &["\"stem.bias\"", "no bias"]);
    let prefixed = whole.iter().map(|(name, tensor)| (format!("model.{name}"), tensor.clone()));
    let prefixed = Weights::from(prefixed.collect::<std::collections::BTreeMap<_, _>>());
    refused(Model::new(&prefixed), ErrorKind::Argument, &["the nearest is \"model.stem.weight\""]);
    Model::new(&prefixed.at("model").cast(DType::BF16)).map(|model| assert_eq!(model.stem.weight.dtype(), DType::BF16))
}

#[test]
fn fresh_weights_follow_their_seed_and_name_and_have_pytorchs_spread() -> Result<()> {
    let weight = |seed, name| Linear::new(&Weights::random(seed).at(name), 100, 200).map(|layer| layer.weight);
    let first = weight(1, "a")?;
    assert!(first.allclose(&weight(1, "a")?, 0.0, 0.0)?);
    assert!(!first.allclose(&weight(2, "a")?, 0.0, 0.1)? && !first.allclose(&weight(1, "b")?, 0.0, 0.1)?);
    let spread = Tensor::stack(&[first.amin(..), first.amax(..), first.std(.., 0)], 0);
    assert!(spread.allclose(&vector(&[-0.1, 0.1, 0.1 / 3f32.sqrt()]), 0.02, 0.0)?, "{spread}");
    Ok(())
}
