//! From the states of a sentence's tokens to one vector, as a model's files for `sentence-transformers` say.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use tracekiln::{DType, Tensor};

use crate::checkpoint::{OneOrMany, read_json, read_optional_json};

/// How a model pools.
pub struct Pooling {
    /// Their vectors are joined, in this order.
    modes: Vec<Mode>,
    /// Whether the result is scaled to length 1.
    normalizes: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Cls,
    Max,
    Mean,
    #[serde(rename = "mean_sqrt_len_tokens")]
    SumOverRootOfLength,
    WeightedMean,
    LastToken,
}

/// Older files have a flag for each mode, where newer ones list them.
const FLAGS: [(&str, Mode); 6] = [
    ("pooling_mode_cls_token", Mode::Cls),
    ("pooling_mode_max_tokens", Mode::Max),
    ("pooling_mode_mean_tokens", Mode::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Mode::SumOverRootOfLength),
    ("pooling_mode_weightedmean_tokens", Mode::WeightedMean),
    ("pooling_mode_lasttoken", Mode::LastToken),
];

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

#[derive(Deserialize)]
struct Config {
    pooling_mode: Option<OneOrMany<Mode>>,
    #[serde(flatten)]
    flags: Value,
}

/// all-MiniLM-L6-v2's: the mean, scaled to length 1.
impl Default for Pooling {
    fn default() -> Pooling {
        Pooling { modes: vec![Mode::Mean], normalizes: true }
    }
}

impl Pooling {
    /// The files that [`Pooling::read`] looks for.
    pub const FILES: [&str; 2] = ["modules.json", "1_Pooling/config.json"];

    /// The pooling of the model in `folder`. One that lists no modules takes the plain mean.
    pub fn read(folder: &Path) -> Result<Pooling> {
        let path = folder.join(Self::FILES[0]);
        let Some(modules) = read_optional_json::<Vec<Module>>(&path)? else {
            return Ok(Pooling { modes: vec![Mode::Mean], normalizes: false });
        };
        // The packages of these classes differ from one release to the next.
        let classes: Vec<&str> = modules.iter().filter_map(|module| module.class.rsplit('.').next()).collect();
        let normalizes = match classes[..] {
            ["Transformer", "Pooling"] => false,
            ["Transformer", "Pooling", "Normalize"] => true,
            _ => bail!("{} has {classes:?}, not a Transformer, a Pooling and at most a Normalize", path.display()),
        };
        let path = folder.join(&modules[1].path).join("config.json");
        let modes = modes_of(read_json(&path)?).with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Pooling { modes, normalizes })
    }

    /// A vector for each sentence of `hidden`, which is `[batch, length, width]`. `mask` is 0 on padding, which comes
    /// after a sentence's tokens.
    pub fn apply(&self, hidden: &Tensor, mask: &Tensor) -> Tensor {
        let is_token = mask.ne(0).unsqueeze(-1);
        let ones = is_token.cast(DType::F32);
        let total = |weights: &Tensor| (hidden * weights).sum(1);
        let count = |weights: &Tensor| weights.sum(1).clamp_min(1e-9);
        let ordinals = || Tensor::arange(1, hidden.size(1) + 1, DType::F32).unsqueeze(-1) * &ones;
        let pool = |mode: &Mode| match mode {
            Mode::Cls => hidden.select(1, 0),
            Mode::Max => is_token.where_cond(hidden, f64::NEG_INFINITY).amax(1),
            Mode::Mean => total(&ones) / count(&ones),
            Mode::SumOverRootOfLength => total(&ones) / count(&ones).sqrt(),
            Mode::WeightedMean => total(&ordinals()) / count(&ordinals()),
            Mode::LastToken => total(&(ordinals().eq(ones.sum_keepdim(1)).cast(DType::F32) * &ones)),
        };
        let pooled = Tensor::cat(&self.modes.iter().map(pool).collect::<Vec<_>>(), -1);
        if self.normalizes { unit_length(&pooled) } else { pooled }
    }
}

fn modes_of(Config { pooling_mode, flags }: Config) -> Result<Vec<Mode>> {
    let mut modes = Vec::new();
    if let Some(listed) = pooling_mode {
        modes = listed.into_vec();
        ensure!(!modes.is_empty(), "pooling_mode is an empty list");
        return Ok(modes);
    }
    for (name, mode) in FLAGS {
        match flags[name] {
            Value::Bool(true) => modes.push(mode),
            Value::Bool(false) | Value::Null => {}
            ref other => bail!("{name} is {other}, not true or false"),
        }
    }
    Ok(if modes.is_empty() { vec![Mode::Mean] } else { modes })
}

/// Each vector along the last axis, scaled to length 1.
pub fn unit_length(vectors: &Tensor) -> Tensor {
    vectors / vectors.square().sum_keepdim(-1).sqrt().clamp_min(1e-12)
}
