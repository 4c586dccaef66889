//! A layer's row gives PyTorch's module the same weights by the same names, and it refuses any that it lacks.

use tracekiln::nn::*;
use tracekiln::prelude::*;

use super::Row;

const CHANNELS: &str = "F[2,4,3] F[4] F[4]; ^f32[2,4,3,5] f32[4] f32[4]; f32[3,4] f32[4] f32[4]; \
    f32[0,2,2] f32[2] f32[2]; \
    f32[2,2,2]! f32[2] f32[2]; f32[2,4,3] f32[3] f32[3]; i32[2,2,2] i32[2] i32[2]; f32[2] f32[2] f32[2]";
const LAST: &str = "T[2,5] T[5] T[5]; ^f32[3,37] f32[37] f32[37]; f32[2,3,4] f32[3,4] f32[3,4]; \
    f32[3,1] f32[1] f32[1]; \
    f32[0,2] f32[2] f32[2]; f32[3,3]! f32[3] f32[3]; f16[2,5] f32[5] f32[5]; f32[2,5] f32[4] f32[4]; \
    f32[2,5] i32[5] i32[5]";

const WEIGHTED: &str = "f32[4,5] i64[4]=0,4,1,4 f32[5]+; ^f64[2,3,4] i64[2,4]=0,2,-100 f64[3]+; \
    f32[3] i64[]=2 f32[3]+; f32[2,3] i64[2]=0,2 f32[3]=0,1,2; f32[2,3] i64[2]<3 f32[2]+; \
    f32[2,3] i64[2]<3 f32[1,3]+; f32[2,3] i64[2]=3 f32[3]+";
const PAIRS: &str = "f32[2,5] f32[2,5]; ^f64[3,7] f64[7]; f32[] f32[]; f32[0] f32[0]; f32[5]=0,0.5,1,-1,3 f32[5]=0; \
    f32[12]! f32[12]; f32[2] f32[3]; f32[2] f64[2]";
/// `expect.py` has the same list.
const REDUCTIONS: [LossReduction; 3] = [LossReduction::None, LossReduction::Sum, LossReduction::Mean];

/// Weights under these names.
fn named<const N: usize>(names: [&str; N], tensors: [&Tensor; N]) -> Weights {
    Weights::from(
        names
            .into_iter()
            .map(String::from)
            .zip(tensors.map(Tensor::clone))
            .collect::<std::collections::BTreeMap<_, _>>(),
    )
}

fn affine(w: &Tensor, b: &Tensor) -> Weights {
    named(["weight", "bias"], [w, b])
}

/// A recurrent layer whose parameters, in the order of their names, start at each element of `w`.
fn recurrent<Layer: Tree>(w: &Tensor, new: impl Fn(&Weights) -> Result<Layer>) -> Result<Layer> {
    let shapes = state_dict(&new(&Weights::random(0))?).into_iter().enumerate();
    let parts = shapes.map(|(start, (name, own))| (name, w.narrow(0, start, own.numel()).reshape(own.shape())));
    new(&Weights::from(parts.collect::<std::collections::BTreeMap<_, _>>()))
}

fn flat((outputs, (hidden, cell)): (Tensor, (Tensor, Tensor))) -> [Tensor; 3] {
    [outputs, hidden, cell]
}

fn batch_norm(w: &Tensor, b: &Tensor, mean: &Tensor, var: &Tensor) -> Result<BatchNorm> {
    BatchNorm::new(&named(["weight", "bias", "running_mean", "running_var"], [w, b, mean, var]), 3, 1e-5)
}

fn attention(w: &Tensor, b: &Tensor, batch_first: bool) -> Result<MultiheadAttention> {
    let names = ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"];
    let weights = named(names, [w, b, &w.narrow(0, 1, 4), &b.narrow(0, 1, 4)]);
    let mut layer = MultiheadAttention::new(&weights, 4, 2, batch_first)?;
    layer.dropout = 0.5;
    Ok(layer)
}

pub fn all() -> Vec<Vec<Row>> {
    rows! {
        Close { |x, w, b| x.layer_norm(w, b, 1e-5) => "F.layer_norm(x, w.shape, w, b, 1e-5)", LAST; }
        Close { |x, w| x.rms_norm(w, 1e-5) => "F.rms_norm(x, w.shape, w, 1e-5)",
                "T[2,5] T[5]; ^f32[3,37] f32[37]; f32[2,3,4] f32[3,4]; f32[0,2] f32[2]; f32[3,3]! f32[3]; \
                 f32[2,5] f32[4]"; }
        Close {
            |x, mean, var| x.batch_norm(Some((mean, var)), None, None, 1e-5) => "F.batch_norm(x, mean, var, eps=1e-5)",
                "F[2,4,3] F[4] F[4]+; ^f32[1,9,3,5] f32[9] f32[9]+; f32[0,2] f32[2] f32[2]+; f32[2,3] f32[2] f32[2]+";
        }
        Close {
            |x, w, b| x.batch_norm(None, w, b, 1e-5) => "F.batch_norm(x, None, None, w, b, training=True, eps=1e-5)",
                CHANNELS, "f32[1,2] f32[2] f32[2]";
        }
        Close {
            |x, w, b| x.group_norm(2, w, b, 1e-5) => "F.group_norm(x, 2, w, b, 1e-5)", CHANNELS,
                "f32[2,3,2] f32[3] f32[3]";
        }
        Close { |x, w, b| x.instance_norm(w, b, 1e-5) => "F.instance_norm(x, weight=w, bias=b, eps=1e-5)",
                "f64[2,4,3] f64[4] f64[4]; ^f32[2,4,3,5] f32[4] f32[4]; f32[2,2,1] f32[2] f32[2]; \
                 f32[3,2] f32[2] f32[2]"; }
        Close {
            |x, t| x.cross_entropy(t, LossReduction::Mean) => "F.cross_entropy(x, t)",
                "f32[4,5] i64[4]<5; f64[4,5] i64[4]=1,-100; ^f32[2,3,4] i64[2,4]<3; f32[5] i64[]=2; f32[2,3] f32[2,3]+",
                "f32[0,3] i64[0]; f32[1,3] i64[1]=3; f32[1,3] i64[1]=-1; f32[2,3] i64[1]=0; i32[2,3] i64[2]<3";
            |x, t| [LossReduction::Sum, LossReduction::None, LossReduction::Mean]
                .map(|how| x.cross_entropy(t, CrossEntropyOptions::new(how).label_smoothing(0.1).ignore_index(1)))
                => "[F.cross_entropy(x, t, reduction=r, label_smoothing=0.1, ignore_index=1) for r in ('sum', 'none', 'mean')]",
                "f32[4,5] i64[4]=0,1,4";
            |x, t| x.cross_entropy(t, CrossEntropyOptions::new(LossReduction::Sum).label_smoothing(0.2))
                => "F.cross_entropy(x, t, reduction='sum', label_smoothing=0.2)",
                "f32[2,3] f32[2,3]+; f64[2,3,2] f64[2,3,2]+";
        }
        Close {
            |x, t, w| x.cross_entropy(t, CrossEntropyOptions::new(LossReduction::Mean).weight(w))
                => "F.cross_entropy(x, t, weight=w)", WEIGHTED, "f32[2,3] f32[2,3]+ f32[3]+";
            |x, t, w| REDUCTIONS
                .map(|how| x.cross_entropy(t, CrossEntropyOptions::new(how).weight(w).label_smoothing(0.2)))
                => "[F.cross_entropy(x, t, w, reduction=r, label_smoothing=0.2) for r in REDUCTIONS]",
                WEIGHTED, "f64[2,3,2] f64[2,3,2]+ f64[3]+";
        }
        Close {
            |x, t| x.nll_loss(t, LossReduction::Mean) => "F.nll_loss(x, t)",
                "F[4,5] i64[4]<5; f64[4,5] i64[4]=1,-100; ^f32[2,3,4] i64[2,4]<3; f32[5] i64[]=2; f32[2,3] f32[2,3]+",
                "f32[0,3] i64[0]; f32[1,3] i64[1]=3; f32[1,3] i64[1]=-1; f32[2,3] i64[1]=0; i32[2,3] i64[2]<3; \
                 f32[2,3] i64[2]=-100; f32[4,3]! i64[4]<3";
            |x, t, w| REDUCTIONS.map(|how| x.nll_loss(t, CrossEntropyOptions::new(how).weight(w).ignore_index(1)))
                => "[F.nll_loss(x, t, w, reduction=r, ignore_index=1) for r in REDUCTIONS]", WEIGHTED;
            |x, t| x.nll_loss(t, CrossEntropyOptions::new(LossReduction::Mean).label_smoothing(0.1)) => "refused()",
                "f32[4,5] i64[4]<5";
        }
        Close {
            |x, t| x.binary_cross_entropy(t, LossReduction::Mean) => "F.binary_cross_entropy(x, t)",
                "f32[2,5]+ f32[2,5]+; ^f64[3,7]+ f64[3,7]<2; f32[]+ f32[]=1; f32[0] f32[0]; f32[2,1]+ f32[2]+",
                "f32[2]=0.5,1.5 f32[2]+; f32[2]+ f32[2]=-0.5; f32[1]=nan f32[1]+; f32[2]+ f64[2]+; f32[2]+ i64[2]<2";
            |x, t, w| REDUCTIONS.map(|how| x.binary_cross_entropy(t, BinaryCrossEntropyOptions::new(how).weight(w)))
                => "[F.binary_cross_entropy(x, t, w, reduction=r) for r in REDUCTIONS]",
                "f32[2,3]+ f32[2,3]+ f32[3]; f64[6]=0,0,1,1,1e-20,0.5 f64[6]=0,1 f64[]+; f32[3]+ f32[3]+ f32[2,3]";
            |x, t| x.binary_cross_entropy(t, BinaryCrossEntropyOptions::new(LossReduction::Mean).pos_weight(t))
                => "refused()", "f32[2]+ f32[2]+";
        }
        Close {
            |x, t| x.binary_cross_entropy_with_logits(t, LossReduction::Mean)
                => "F.binary_cross_entropy_with_logits(x, t)",
                "f32[2,5] f32[2,5]+; ^f64[3,7] f64[3,7]<2; f32[] f32[]=1; f32[0] f32[0]; f32[2,1] f32[2]+",
                "f32[6]=-200,200,0 f32[6]=0,1; f32[2] f64[2]+; f32[2] i64[2]<2; i64[2] i64[2]<2";
        }
        Close {
            |x, t, w, p| x.binary_cross_entropy_with_logits(t,
                BinaryCrossEntropyOptions::new(LossReduction::None).weight(w).pos_weight(p))
                => "F.binary_cross_entropy_with_logits(x, t, w, reduction='none', pos_weight=p)",
                "f32[2,3] f32[2,3]+ f32[2,1]+ f32[3]+; f64[4]=0,-90,90 f64[4]<2 f64[]+ f64[4]+; \
                 f32[3] f32[3]+ f32[3]+ f32[2]+";
        }
        Close {
            |x, y| x.l1_loss(y, LossReduction::Mean) => "F.l1_loss(x, y)", PAIRS;
            |x, y| REDUCTIONS.map(|how| x.l1_loss(y, how))
                => "[F.l1_loss(x, y, reduction=r) for r in REDUCTIONS]", PAIRS;
            |x, y| x.l1_loss(y, LossReduction::BatchMean) => "F.l1_loss(x, y, reduction='batchmean')", "f32[2] f32[2]";
        }
        Close {
            |x, y| x.smooth_l1_loss(y, LossReduction::Mean, 1.0) => "F.smooth_l1_loss(x, y, beta=1.0)", PAIRS;
            |x, y| [0.0, 0.5].map(|beta| x.smooth_l1_loss(y, LossReduction::None, beta))
                => "[F.smooth_l1_loss(x, y, reduction='none', beta=b) for b in (0.0, 0.5)]", PAIRS;
            |x, y| x.smooth_l1_loss(y, LossReduction::Sum, -1.0)
                => "F.smooth_l1_loss(x, y, beta=-1.0)", "f32[2] f32[2]";
        }
        Close {
            |x, y| x.huber_loss(y, LossReduction::Mean, 1.0) => "F.huber_loss(x, y, delta=1.0)", PAIRS;
            |x, y| x.huber_loss(y, LossReduction::None, 0.5) => "F.huber_loss(x, y, 'none', 0.5)", PAIRS;
            |x, y| x.huber_loss(y, LossReduction::Sum, 0.0) => "F.huber_loss(x, y, 'sum', 0.0)", "f32[2] f32[2]";
        }
        Close {
            |x, t| x.kl_div(t, LossReduction::BatchMean, false)
                => "F.kl_div(x, t, reduction='batchmean', log_target=False)",
                "f32[2,5] f32[2,5]+; f64[5] f64[2,5]+; f32[] f32[]+; f32[0,2] f32[2]+; f32[4] f32[4]=0,1; \
                 f32[2] f32[3]+; f32[2] f64[2]+; f32[2] i64[2]+";
            |x, t| REDUCTIONS.map(|how| x.kl_div(t, how, true))
                => "[F.kl_div(x, t, reduction=r, log_target=True) for r in REDUCTIONS]",
                "f32[2,5] f32[2,5]+; f64[3] f64[]";
        }
        Close {
            |x, y| x.mse_loss(y, LossReduction::Mean) => "F.mse_loss(x, y)",
                "f32[2,5] f32[2,5]; f64[2,5] f64[5]; f32[] f32[]; f32[2] f32[3]";
            |x, y| x.mse_loss(y, LossReduction::None) => "F.mse_loss(x, y, reduction='none')", "T[5] T[5]";
        }
    }
}

/// They are tested as the ops are, but the manual leaves them to their own docs.
pub fn modules() -> Vec<Vec<Row>> {
    const NORMED: &str = "f32[2,3,2,2] f32[3] f32[3] f32[3] f32[3]+";
    rows! {
        Close {
            |x, w, b| Linear::new(&affine(w, b), 3, 2).map(|layer| layer.forward(x))
                => "load(nn.Linear(3, 2), weight=w, bias=b)(x)", "f32[4,3] f32[2,3] f32[2]; f32[4,3] f32[3,2] f32[2]";
            |x, w, b| Linear::without_bias(&affine(w, b), 3, 2).map(|layer| layer.forward(x))
                => "load(nn.Linear(3, 2, False), weight=w, bias=b)(x)", "f32[4,3] f32[2,3] f32[2]";
            |x, w| Embedding::new(&named(["weight"], [w]), 4, 2).map(|layer| layer.forward(x))
                => "load(nn.Embedding(4, 2), weight=w)(x)", "i64[5]<4 f32[4,2]";
            |x, w, b| Conv::new(&affine(w, b), 4, 6, [3], ConvOptions::new().groups(2)).map(|layer| layer.forward(x))
                => "load(nn.Conv1d(4, 6, 3, groups=2), weight=w, bias=b)(x)", "f32[2,4,5] f32[6,2,3] f32[6]";
            |x, w| Embedding::with_padding_idx(&named(["weight"], [w]), 4, 2, -1).map(|layer| layer.forward(x))
                => "call(nn.Embedding(4, 2, padding_idx=-1), x, weight=w)", "i64[5]=3,0,3,1,0 f32[4,2]";
            |x, w, b| [PadMode::Reflect, PadMode::Replicate, PadMode::Circular].iter()
                .map(|&mode| Ok(Conv::new(&affine(w, b), 2, 3, [3, 2],
                    ConvOptions::new().padding([2, 1]).stride([1, 2]).padding_mode(mode))?.forward(x)))
                .collect::<Result<Vec<_>>>()
                => "[call(nn.Conv2d(2, 3, (3, 2), (1, 2), (2, 1), padding_mode=m), x, weight=w, bias=b) \
                    for m in ('reflect', 'replicate', 'circular')]",
                "f32[2,2,4,5] f32[3,2,3,2] f32[3]; ^f32[2,3,2] f32[3,2,3,2] f32[3]; f32[1,2,2,5] f32[3,2,3,2] f32[3]";
            |x, w| Conv::without_bias(&named(["weight"], [w]), 2, 2, [4],
                ConvOptions::new().same_padding().dilation(3).groups(2).padding_mode(PadMode::Circular))
                .map(|layer| layer.forward(x))
                => "call(nn.Conv1d(2, 2, 4, padding='same', dilation=3, groups=2, bias=False, \
                    padding_mode='circular'), x, weight=w)",
                "f32[2,2,7] f32[2,1,4]; f32[2,2,4] f32[2,1,4]";
            |x, w| ConvTranspose::without_bias(&named(["weight"], [w]), 1, 1, [2],
                ConvOptions::new().padding_mode(PadMode::Reflect))
                .map(|layer| layer.forward(x))
                => "call(nn.ConvTranspose1d(1, 1, 2, bias=False, padding_mode='reflect'), x, weight=w)",
                "f32[1,1,4] f32[1,1,2]";
            |x, w, b| ConvTranspose::new(&affine(w, b), 4, 6, [2, 1], ConvOptions::new().groups(2)).map(|layer| layer.forward(x))
                => "load(nn.ConvTranspose2d(4, 6, (2, 1), groups=2), weight=w, bias=b)(x)",
                "f32[1,4,2,2] f32[4,3,2,1] f32[6]";
            |x, w, b| LayerNorm::new(&affine(w, b), [2, 3], 0.1).map(|layer| layer.forward(x))
                => "load(nn.LayerNorm((2, 3), 0.1), weight=w, bias=b)(x)", "f32[2,2,3] f32[2,3] f32[2,3]";
            |x, w| LayerNorm::without_bias(&named(["weight"], [w]), [3], 0.1).map(|layer| layer.forward(x))
                => "call(nn.LayerNorm(3, 0.1, bias=False), x, weight=w)", "f32[2,3] f32[3]";
            |x, w| ConvTranspose::without_bias(&named(["weight"], [w]), 1, 2, [2],
                ConvOptions::new().stride(3).padding(1).output_padding(2).dilation(2))
                .map(|layer| layer.forward(x))
                => "call(nn.ConvTranspose1d(1, 2, 2, 3, 1, 2, bias=False, dilation=2), x, weight=w)",
                "f32[1,1,4] f32[1,2,2]";
            |x, w| MultiheadAttention::without_bias(
                &named(["in_proj_weight", "out_proj.weight"], [w, &w.narrow(0, 1, 4)]), 4, 2, false)
                .map(|layer| layer.forward(x, x, x, None, None))
                => "load(nn.MultiheadAttention(4, 2, bias=False), in_proj_weight=w, \
                    **{'out_proj.weight': w[1:5]})(x, x, x)[0]",
                "f32[3,4]+ f32[12,4]=0.5,-0.25,0.75,0.125,-1,0.25,-0.5";
            |x, w| RmsNorm::new(&named(["weight"], [w]), [3], 0.1).map(|layer| layer.forward(x))
                => "load(nn.RMSNorm(3, 0.1), weight=w)(x)", "f32[2,3] f32[3]";
            |x, w, b| GroupNorm::new(&affine(w, b), 2, 4, 0.1).map(|layer| layer.forward(x))
                => "load(nn.GroupNorm(2, 4, 0.1), weight=w, bias=b)(x)", "f32[2,4,3] f32[4] f32[4]";
            |x, w, b, mean, var| batch_norm(w, b, mean, var).map(|layer| layer.forward(x))
                => "load(nn.BatchNorm2d(3), weight=w, bias=b, running_mean=mean, running_var=var)(x)", NORMED;
            |x, w, b, mean, var| batch_norm(w, b, mean, var).map(|mut layer| [layer.forward_training(x, 0.1), layer.running_mean, layer.running_var])
                => "(n := load(nn.BatchNorm2d(3, 1e-5, 0.1), weight=w, bias=b, running_mean=mean, \
                    running_var=var)).train()(x), n.running_mean, n.running_var",
                NORMED, "f32[0,3,2,2] f32[3] f32[3] f32[3] f32[3]+";
            |x, w, b, mean, var, k| Conv::new(&affine(k, w), 3, 3, [2, 1], ConvOptions::new())
                .and_then(|conv| Ok(conv.fold_batch_norm(&batch_norm(w, b, mean, var)?)?.forward(x)))
                => "F.batch_norm(F.conv2d(x, k, w), mean, var, w, b)",
                "f32[2,3,2,2] f32[3] f32[3] f32[3] f32[3]+ f32[3,3,2,1]";
            |q, k, w, b, keys, pairs| attention(w, b, true).map(|layer| layer.forward(q, k, k, Some(keys), Some(pairs)))
                => "attention(w, b, True)(q, k, k, keys, False, pairs)[0]",
                "f32[2,3,4]+ f32[2,5,4]+ f32[12,4]=0.5,-0.25,0.75,0.125,-1,0.25,-0.5 f32[12] bool[2,5]=0,1,0 bool[3,5]=0,0,0,1",
                "f32[2,3,4]+ f32[2,5,4]+ f32[12,4]=0.5,-0.25,0.75,0.125,-1,0.25,-0.5 f32[12] f32[2,5] f32[4,3,5]",
                "f32[3,4]+ f32[5,4]+ f32[12,4]=0.5,-0.25,0.75,0.125,-1,0.25,-0.5 f32[12] f32[5] f32[2,3,5]",
                "f32[2,3,4] f32[2,5,4] f32[12,4] f32[12] i64[2,5]<2 f32[3,5]; \
                 f32[2,3,4] f32[2,5,4] f32[12,4] f32[12] f32[2,5] f32[2,3,5]",
                "f32[2,3,4] f32[2,5,4] f32[12,4] f32[12] f32[2,1] f32[3,5]; \
                 f32[2,3,4] f32[1,5,4] f32[12,4] f32[12] f32[2,5] f32[3,5]";
            |q, k, w, b| attention(w, b, false).map(|layer| layer.forward(q, k, k, None, None))
                => "attention(w, b, False)(q, k, k)[0]", "f32[3,2,4]+ f32[5,2,4]+ f32[12,4]=0.5,-0.25,0.75,0.125,-1,0.25,-0.5 f32[12]; f32[3,2,4] f32[5,4] f32[12,4] f32[12]";
            |x, w, h, c| recurrent(w, |w| Lstm::new(w, 3, 2, RecurrentOptions::new()))
                .map(|layer| flat(layer.forward(x, Some((h, c)), None)))
                => "recurrent(nn.LSTM(3, 2), w, x, (h, c))",
                "f64[3,2,3] f64[30] f64[1,2,2] f64[1,2,2]; f32[2,3] f32[30] f32[1,2] f32[1,2]",
                "f32[3,2,3] f32[30] f32[1,1,2] f32[1,1,2]; f32[3,2,4] f32[30] f32[1,2,2] f32[1,2,2]";
            |x, w, n| recurrent(w, |w| Gru::new(w, 3, 2, RecurrentOptions::new().bidirectional(true).batch_first(true)))
                .map(|layer| layer.forward(x, None, Some(n)))
                => "recurrent(nn.GRU(3, 2, bidirectional=True, batch_first=True), w, x, lengths=n)",
                "f64[3,4,3] f64[30] i64[3]=2,4,1";
            |x, w| recurrent(w, |w| Rnn::new(w, 3, 2, Nonlinearity::Tanh, RecurrentOptions::new().num_layers(2).bias(false)))
                .map(|layer| layer.forward(x, None, None))
                => "recurrent(nn.RNN(3, 2, 2, bias=False), w, x)", "f64[3,2,3] f64[12]";
        }
    }
}
