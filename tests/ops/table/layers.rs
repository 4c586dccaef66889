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

fn batch_norm(w: &Tensor, b: &Tensor, mean: &Tensor, var: &Tensor) -> Result<BatchNorm> {
    BatchNorm::new(&named(["weight", "bias", "running_mean", "running_var"], [w, b, mean, var]), 3, 1e-5)
}

fn attention(w: &Tensor, b: &Tensor, batch_first: bool) -> Result<MultiheadAttention> {
    let names = ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"];
    MultiheadAttention::new(&named(names, [w, b, &w.narrow(0, 1, 4), &b.narrow(0, 1, 4)]), 4, 2, batch_first)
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
            |x, w, b| ConvTranspose::new(&affine(w, b), 4, 6, [2, 1], ConvOptions::new().groups(2)).map(|layer| layer.forward(x))
                => "load(nn.ConvTranspose2d(4, 6, (2, 1), groups=2), weight=w, bias=b)(x)",
                "f32[1,4,2,2] f32[4,3,2,1] f32[6]";
            |x, w, b| LayerNorm::new(&affine(w, b), [2, 3], 0.1).map(|layer| layer.forward(x))
                => "load(nn.LayerNorm((2, 3), 0.1), weight=w, bias=b)(x)", "f32[2,2,3] f32[2,3] f32[2,3]";
            |x, w| RmsNorm::new(&named(["weight"], [w]), [3], 0.1).map(|layer| layer.forward(x))
                => "load(nn.RMSNorm(3, 0.1), weight=w)(x)", "f32[2,3] f32[3]";
            |x, w, b| GroupNorm::new(&affine(w, b), 2, 4, 0.1).map(|layer| layer.forward(x))
                => "load(nn.GroupNorm(2, 4, 0.1), weight=w, bias=b)(x)", "f32[2,4,3] f32[4] f32[4]";
            |x, w, b, mean, var| batch_norm(w, b, mean, var).map(|layer| layer.forward(x))
                => "load(nn.BatchNorm2d(3), weight=w, bias=b, running_mean=mean, running_var=var)(x)", NORMED;
            |x, w, b, mean, var| batch_norm(w, b, mean, var).map(|mut layer| [layer.forward_training(x, 0.1), layer.running_mean, layer.running_var])
                => "(n := load(nn.BatchNorm2d(3), weight=w, bias=b, running_mean=mean, running_var=var)).train()(x), \
                    n.running_mean, n.running_var", NORMED, "f32[0,3,2,2] f32[3] f32[3] f32[3] f32[3]+";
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
        }
    }
}
