//! The residual networks of `timm`, with each batch norm folded into its convolution.

use anyhow::{Result, bail};
use serde::Deserialize;
use tracekiln::nn::{BatchNorm, Conv, Linear, Weights};
use tracekiln::prelude::*;

use crate::checkpoint::Checkpoint;

#[derive(Deserialize)]
struct Config {
    architecture: String,
    num_classes: usize,
}

/// An image classifier with its weights.
pub struct ResNet {
    stem: Conv,
    blocks: Vec<Block>,
    classifier: Linear,
}
tracekiln::impl_tree!(ResNet { stem, blocks, classifier });

struct Block {
    branch: Vec<Conv>,
    /// What makes the input fit the branch's output, where it does not already.
    shortcut: Option<Conv>,
}
tracekiln::impl_tree!(Block { branch, shortcut });

/// A convolution's input channels, output channels, kernel size and stride.
type Shape = [usize; 4];

impl ResNet {
    /// Takes the weights by their names in `timm`.
    pub fn new(checkpoint: &Checkpoint) -> Result<ResNet> {
        let (config, weights): (Config, Weights) = (checkpoint.config()?, checkpoint.weights().cast(DType::F32));
        let (depths, has_bottlenecks) = match &config.architecture[..] {
            "resnet18" => ([2, 2, 2, 2], false),
            "resnet34" => ([3, 4, 6, 3], false),
            "resnet50" => ([3, 4, 6, 3], true),
            "resnet101" => ([3, 4, 23, 3], true),
            "resnet152" => ([3, 8, 36, 3], true),
            other => bail!("the model is a {other:?}, not resnet18, 34, 50, 101 or 152"),
        };
        let (mut channels, mut blocks) = (64, Vec::new());
        for (stage, depth) in depths.into_iter().enumerate() {
            for number in 0..depth {
                let (width, stride) = (64 << stage, if stage > 0 && number == 0 { 2 } else { 1 });
                let shapes: &[Shape] = match has_bottlenecks {
                    true => &[[channels, width, 1, 1], [width, width, 3, stride], [width, 4 * width, 1, 1]],
                    false => &[[channels, width, 3, stride], [width, width, 3, 1]],
                };
                let (own, outputs) = (weights.at(format!("layer{}.{number}", stage + 1)), shapes[shapes.len() - 1][1]);
                let layer = |(at, &shape)| folded(&own.at(format!("conv{at}")), &own.at(format!("bn{at}")), shape);
                let shortcut =
                    || folded(&own.at("downsample.0"), &own.at("downsample.1"), [channels, outputs, 1, stride]);
                blocks.push(Block {
                    branch: (1..).zip(shapes).map(layer).collect::<Result<_>>()?,
                    shortcut: (stride != 1 || channels != outputs).then(shortcut).transpose()?,
                });
                channels = outputs;
            }
        }
        let stem = folded(&weights.at("conv1"), &weights.at("bn1"), [3, 64, 7, 2])?;
        let classifier = Linear::new(&weights.at("fc"), channels, config.num_classes)?;
        Ok(ResNet { stem, blocks, classifier }.map_tensors(|folded| folded.cast(checkpoint.dtype())))
    }

    /// The score of each class, for normalized images of `[batch, 3, height, width]`.
    pub fn logits(&self, images: &Tensor) -> Tensor {
        let images = &images.cast(self.classifier.weight.dtype());
        let stem = self.stem.forward(images).relu().max_pool2d(PoolOptions::new(3).stride(2).padding(1));
        let features = self.blocks.iter().fold(stem, |x, block| block.forward(&x));
        self.classifier.forward(&features.adaptive_avg_pool2d([1, 1]).flatten(1, -1))
    }
}

impl Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        let shortcut = self.shortcut.as_ref().map_or(x.clone(), |conv| conv.forward(x));
        let branch = self.branch[1..].iter().fold(self.branch[0].forward(x), |y, conv| conv.forward(&y.relu()));
        (branch + shortcut).relu()
    }
}

fn folded(conv: &Weights, norm: &Weights, [inputs, outputs, kernel, stride]: Shape) -> Result<Conv> {
    let options = ConvOptions::new().stride(stride).padding(kernel / 2);
    let conv = Conv::without_bias(conv, inputs, outputs, [kernel; 2], options)?;
    Ok(conv.fold_batch_norm(&BatchNorm::new(norm, outputs, 1e-5)?)?)
}
