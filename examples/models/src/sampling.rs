//! Chooses a token by chance, from a model's logits.

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand::rngs::StdRng;

/// Divides the logits by a temperature, and then keeps the `top_k` likeliest, and of those the fewest that have `top_p` of
/// their probability. That is the order of `transformers`.
pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    random: StdRng,
}

impl Sampler {
    /// A `top_k` of 0 keeps all the tokens. With no `seed`, each run differs.
    pub fn new(temperature: f32, top_k: usize, top_p: f32, seed: Option<u64>) -> Result<Sampler> {
        ensure!(temperature >= 0.0 && temperature.is_finite(), "the temperature is {temperature}, not 0 or more");
        ensure!(top_p > 0.0 && top_p <= 1.0, "top-p is {top_p}, not above 0 and at most 1");
        Ok(Sampler { temperature, top_k, top_p, random: seed.map_or_else(StdRng::from_os_rng, StdRng::seed_from_u64) })
    }

    /// Whether it always takes the likeliest token.
    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0 || self.top_k == 1
    }

    /// One token.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let candidates = self.candidates(logits);
        let chosen = WeightedIndex::new(candidates.iter().map(|(_, weight)| weight));
        Ok(candidates
            [chosen.map_err(|_| anyhow::anyhow!("the model's logits are not finite"))?.sample(&mut self.random)]
        .0)
    }

    /// The tokens that it may choose, each with a multiple of its probability.
    fn candidates(&self, logits: &[f32]) -> Vec<(u32, f32)> {
        let likelier_first = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let (mut kept, most): (Vec<(u32, f32)>, _) =
            ((0..).zip(logits.iter().copied()).collect(), if self.is_greedy() { 1 } else { self.top_k });
        if (1..kept.len()).contains(&most) {
            kept.select_nth_unstable_by(most, likelier_first);
            kept.truncate(most);
        }
        let greatest = kept.iter().fold(f32::NEG_INFINITY, |greatest, own| own.1.max(greatest));
        let temperature = self.temperature.max(f32::MIN_POSITIVE);
        kept.iter_mut().for_each(|(_, logit)| *logit = ((*logit - greatest) / temperature).exp());
        if self.top_p < 1.0 {
            let total: f64 = kept.iter().map(|own| f64::from(own.1)).sum();
            // Together, those below this have less than is to be dropped. Most are, and then need no sorting.
            let negligible = total * f64::from(1.0 - self.top_p) / kept.len() as f64;
            kept.retain(|own| f64::from(own.1) >= negligible);
            kept.sort_unstable_by(likelier_first);
            let mut missing = total * f64::from(self.top_p);
            kept.retain(|own| {
                let is_needed = missing > 0.0;
                missing -= f64::from(own.1);
                is_needed
            });
        }
        kept
    }
}
