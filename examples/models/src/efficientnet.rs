//! The EfficientNets that `timm` has from TensorFlow, whose padding depends on the size of the image.

use anyhow::{Result, bail};
use serde::Deserialize;
use tracekiln::nn::{BatchNorm, Conv, Linear, Weights};
use tracekiln::prelude::*;

use crate::checkpoint::Checkpoint;

/// The stages of B0: how many blocks, their kernel size, the first one's stride, their expansion and their channels.
const STAGES: [[usize; 5]; 7] = [
    [1, 3, 1, 1, 16],
    [2, 3, 2, 6, 24],
    [2, 5, 2, 6, 40],
    [3, 3, 2, 6, 80],
    [3, 5, 1, 6, 112],
    [4, 5, 2, 6, 192],
    [1, 3, 1, 6, 320],
];
/// The width and the depth of B0 to B7, in tenths of B0's.
const SCALES: [(usize, usize); 8] = [(10, 10), (10, 11), (11, 12), (12, 14), (14, 18), (16, 22), (18, 26), (20, 31)];
/// TensorFlow's, for batch norms.
const EPS: f64 = 1e-3;

#[derive(Deserialize)]
struct Config {
    architecture: String,
    num_classes: usize,
}

/// An image classifier with its weights.
pub struct EfficientNet {
    stem: SameConv,
    blocks: Vec<Block>,
    head: SameConv,
    classifier: Linear,
}
tracekiln::impl_tree!(EfficientNet { stem, blocks, head, classifier });

struct Block {
    expand: Option<SameConv>,
    depthwise: SameConv,
    squeeze: Conv,
    excite: Conv,
    project: SameConv,
    is_residual: bool,
}
tracekiln::impl_tree!(Block { expand, depthwise, squeeze, excite, project, is_residual });

/// A convolution with TensorFlow's SAME padding, and its batch norm folded in.
struct SameConv {
    conv: Conv,
    kernel: usize,
    stride: usize,
}
tracekiln::impl_tree!(SameConv { conv, kernel, stride });

/// A convolution's input channels, output channels, kernel size, stride and groups.
type Shape = [usize; 5];

impl EfficientNet {
    /// Takes the weights of `tf_efficientnet_b0` to `b7` by their names in `timm`.
    pub fn new(checkpoint: &Checkpoint) -> Result<EfficientNet> {
        let (config, weights): (Config, Weights) = (checkpoint.config()?, checkpoint.weights().cast(DType::F32));
        let number = config.architecture.strip_prefix("tf_efficientnet_b").and_then(|rest| rest.parse::<usize>().ok());
        let Some(&(width, depth)) = number.and_then(|number| SCALES.get(number)) else {
            bail!("the model is a {:?}, not tf_efficientnet_b0 to b7", config.architecture);
        };
        let mut channels = widened(32, width);
        let stem = SameConv::new(&weights, "conv_stem", "bn1", [3, channels, 3, 2, 1])?;
        let mut blocks = Vec::new();
        for (stage, [count, kernel, stride, expansion, outputs]) in STAGES.into_iter().enumerate() {
            for number in 0..(count * depth).div_ceil(10) {
                let (own, outputs) = (weights.at("blocks").at(stage).at(number), widened(outputs, width));
                let stride = if number == 0 { stride } else { 1 };
                blocks.push(Block::new(&own, [channels, channels * expansion, outputs], kernel, stride)?);
                channels = outputs;
            }
        }
        let features = widened(1280, width);
        let head = SameConv::new(&weights, "conv_head", "bn2", [channels, features, 1, 1, 1])?;
        let classifier = Linear::new(&weights.at("classifier"), features, config.num_classes)?;
        Ok(EfficientNet { stem, blocks, head, classifier }.map_tensors(|folded| folded.cast(checkpoint.dtype())))
    }

    /// The score of each class, for normalized images of `[batch, 3, height, width]`.
    pub fn logits(&self, images: &Tensor) -> Tensor {
        let images = &images.cast(self.classifier.weight.dtype());
        let features = self.blocks.iter().fold(self.stem.forward(images).silu(), |x, block| block.forward(&x));
        self.classifier.forward(&self.head.forward(&features).silu().mean([2, 3]))
    }
}

/// `channels * tenths / 10` to the nearest multiple of 8, or to the next if that would lose over a tenth.
fn widened(channels: usize, tenths: usize) -> usize {
    let nearest = (channels * tenths + 40) / 80 * 8;
    if nearest * 100 < channels * tenths * 9 { nearest + 8 } else { nearest }
}

impl Block {
    fn new(weights: &Weights, [inputs, middle, outputs]: [usize; 3], kernel: usize, stride: usize) -> Result<Block> {
        // A block that does not expand has one convolution fewer, and the names move up.
        let expands = middle != inputs;
        let [depthwise_norm, project, project_norm] =
            if expands { ["bn2", "conv_pwl", "bn3"] } else { ["bn1", "conv_pw", "bn2"] };
        let pointwise = |conv, norm, inputs, outputs| SameConv::new(weights, conv, norm, [inputs, outputs, 1, 1, 1]);
        let gate = |name, inputs, outputs| Conv::new(&weights.at(name), inputs, outputs, [1, 1], ConvOptions::new());
        Ok(Block {
            expand: expands.then(|| pointwise("conv_pw", "bn1", inputs, middle)).transpose()?,
            depthwise: SameConv::new(weights, "conv_dw", depthwise_norm, [middle, middle, kernel, stride, middle])?,
            squeeze: gate("se.conv_reduce", middle, inputs / 4)?,
            excite: gate("se.conv_expand", inputs / 4, middle)?,
            project: pointwise(project, project_norm, middle, outputs)?,
            is_residual: stride == 1 && inputs == outputs,
        })
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let expanded = self.expand.as_ref().map_or(x.clone(), |conv| conv.forward(x).silu());
        let filtered = self.depthwise.forward(&expanded).silu();
        let gate = self.excite.forward(&self.squeeze.forward(&filtered.mean_keepdim([2, 3])).silu()).sigmoid();
        let projected = self.project.forward(&(filtered * gate));
        if self.is_residual { projected + x } else { projected }
    }
}

impl SameConv {
    fn new(weights: &Weights, conv: &str, norm: &str, shape: Shape) -> Result<SameConv> {
        let [inputs, outputs, kernel, stride, groups] = shape;
        let options = ConvOptions::new().stride(stride).groups(groups);
        let conv = Conv::without_bias(&weights.at(conv), inputs, outputs, [kernel; 2], options)?;
        Ok(SameConv { conv: conv.fold_batch_norm(&BatchNorm::new(&weights.at(norm), outputs, EPS)?)?, kernel, stride })
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        // As many zeros as give ceil(side / stride) outputs. An odd one goes at the end.
        let margins = |side: Dim| {
            let outputs = (side + self.stride - 1) / self.stride;
            let total = ((outputs - 1) * self.stride + self.kernel - side).max(0);
            [total / 2, total - total / 2]
        };
        self.conv.forward(&x.pad([margins(x.size(3)), margins(x.size(2))].concat(), 0))
    }
}
