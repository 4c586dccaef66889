//! Rotary positions, with the ways in which `transformers` stretches them over a longer text.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tracekiln::{DType, Dim, Tensor};

/// The part of `config.json` that is about positions.
#[derive(Deserialize)]
pub(crate) struct Config {
    /// `transformers` 5 writes this alone, where 4 writes the next two.
    rope_parameters: Option<Parameters>,
    rope_scaling: Option<Parameters>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f64>,
    /// Whether the two features of a pair are neighbours, as a GGUF file of a Llama has them, and not half a head apart.
    #[serde(default)]
    rope_interleaved: bool,
    /// What a GGUF file divides each pair's frequency by.
    #[serde(default)]
    rope_divisors: Vec<f64>,
}

#[derive(Default, Deserialize)]
struct Parameters {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    // Llama 3's.
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    // YaRN's.
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
}

/// How a head's features turn with their position.
pub(crate) struct Rope {
    /// The angle by which each pair of features turns from one position to the next.
    frequencies: Tensor,
    /// What the turned features are multiplied by.
    gain: f64,
    is_interleaved: bool,
}

impl Rope {
    pub fn new(config: Config, head_width: usize, max_length: usize) -> Result<Rope> {
        let own = config.rope_scaling.or(config.rope_parameters).unwrap_or_default();
        let share = own.partial_rotary_factor.or(config.partial_rotary_factor).unwrap_or(1.0);
        ensure!(share == 1.0, "a partial_rotary_factor of {share} is not supported");
        let (theta, pairs) = (own.rope_theta.or(config.rope_theta).unwrap_or(10_000.0), head_width / 2);
        let divisors = &config.rope_divisors;
        ensure!([0, pairs].contains(&divisors.len()), "{} rope factors do not fit {pairs} pairs", divisors.len());
        let frequency = |pair: usize| f64::from(theta.powf(pair as f32 / pairs as f32).recip());
        let plain: Vec<f64> = (0..pairs).map(|pair| frequency(pair) / divisors.get(pair).unwrap_or(&1.0)).collect();

        let kind = own.rope_type.as_deref().or(own.older_type.as_deref()).unwrap_or("default");
        let needed = |value: Option<f64>, name| value.with_context(|| format!("the rope type {kind:?} needs {name}"));
        let trained_length = own.original_max_position_embeddings.unwrap_or(max_length as f64);
        // Each kind divides the frequencies by a factor: each pair's in full, in part or not at all.
        let (factor, slowed, gain): (f64, Vec<f64>, f64) = match kind {
            // "dynamic" changes nothing up to `max_length`, and no text here is longer.
            "default" | "dynamic" => (1.0, vec![0.0; pairs], 1.0),
            "linear" => (needed(own.factor, "factor")?, vec![1.0; pairs], 1.0),
            "llama3" => {
                let low = needed(own.low_freq_factor, "low_freq_factor")?;
                let high = needed(own.high_freq_factor, "high_freq_factor")?;
                let slowed = plain.iter().map(|frequency| 1.0 - ramp(trained_length * frequency / TAU, low, high));
                (needed(own.factor, "factor")?, slowed.collect(), 1.0)
            }
            "yarn" => {
                let factor = own.factor.unwrap_or(max_length as f64 / trained_length);
                (factor, own.yarn_ramp(pairs, theta.into(), trained_length), own.yarn_gain(factor))
            }
            other => bail!("the rope type is {other:?}, not default, linear, dynamic, llama3 or yarn"),
        };
        let stretch = |(frequency, part): (&f64, f64)| (frequency * (1.0 - part + part / factor)) as f32;
        let frequencies: Vec<f32> = plain.iter().zip(slowed).map(stretch).collect();
        let are_finite = frequencies.iter().all(|frequency| frequency.is_finite());
        ensure!(are_finite, "a rope_theta of {theta} and a factor of {factor} give no finite frequencies");
        Ok(Rope { frequencies: Tensor::from_vec(frequencies, [pairs]), gain, is_interleaved: config.rope_interleaved })
    }

    /// What turns queries or keys of `[heads, tokens, head width]`, whose tokens stand from `position` on. The first
    /// features of all pairs then come before the second ones.
    pub fn at(&self, position: Dim, tokens: Dim) -> impl Fn(Tensor) -> Tensor {
        let angles = Tensor::arange(position, position + tokens, DType::F32).unsqueeze(1) * &self.frequencies;
        let (cos, sin) = (angles.cos() * self.gain, angles.sin() * self.gain);
        move |x| {
            let [first, second] = if self.is_interleaved {
                [0, 1].map(|own| x.unflatten(-1, (-1, 2)).select(-1, own))
            } else {
                x.chunk(-1)
            };
            Tensor::cat(&[&first * &cos - &second * &sin, second * &cos + first * &sin], -1).cast(x.dtype())
        }
    }
}

impl Parameters {
    /// How far each pair is slowed: not at all if it turned often over the trained length, and in full if hardly once.
    fn yarn_ramp(&self, pairs: usize, theta: f64, trained_length: f64) -> Vec<f64> {
        let pair_with = |turns: f64| pairs as f64 * (trained_length / (turns * TAU)).ln() / theta.ln();
        let (mut low, mut high) = (pair_with(self.beta_fast.unwrap_or(32.0)), pair_with(self.beta_slow.unwrap_or(1.0)));
        if self.truncate.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        (0..pairs).map(|pair| ramp(pair as f64, low.max(0.0), high.min(2.0 * pairs as f64 - 1.0))).collect()
    }

    fn yarn_gain(&self, factor: f64) -> f64 {
        let gain = |scale: f64| 1.0 + 0.1 * scale * factor.max(1.0).ln();
        match (self.attention_factor, self.mscale, self.mscale_all_dim) {
            (Some(given), ..) => given,
            (None, Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
            _ => gain(1.0),
        }
    }
}

/// 0 up to `low`, 1 from `high` on, and a straight line between.
fn ramp(x: f64, low: f64, high: f64) -> f64 {
    if x <= low { 0.0 } else { ((x - low) / (high - low)).clamp(0.0, 1.0) }
}
