//! Random chains of size arithmetic and of sizes from data. Each artifact is called at every size in its ranges, and
//! has eager mode's answer, or fails where that has none. Its bits are those of static variants, and so are its
//! gradient's.

use std::collections::BTreeSet;
use std::error::Error;
use std::io::Write;
use std::ops::{Range, RangeInclusive};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tracekiln::prelude::*;
use tracekiln::{Source, Target};

use super::generate::{Family, pick};
use super::{agree, sizes};
use crate::protected::protected;

/// No value has more elements than this at the greatest sizes.
const MOST_ELEMENTS: usize = 400;

/// A function of `f32[n, m]` and of the `Dim` `k`.
struct Chain {
    /// Each step is the seed from which it draws its op.
    steps: Vec<u64>,
    /// Those of `n`, `m` and `k`.
    ranges: [RangeInclusive<usize>; 3],
    has_gradient: bool,
}

impl Chain {
    fn generate(seed: u64) -> Chain {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (least, (fewest, most)) = (pick(rng, &[0, 0, 0, 1, 2, 9]), pick(rng, &[(0, 2), (1, 2), (3, 3), (2, 3)]));
        let ranges = [least..=least + rng.random_range(3..12), fewest..=most, 0..=pick(rng, &[0, 1, 3])];
        let mut chain = Chain { steps: Vec::new(), ranges, has_gradient: seed.is_multiple_of(3) };
        let (x, k) = chain.arguments(chain.ranges.clone().map(|range| *range.end()));
        let wanted = if rng.random_ratio(1, 12) { 16 } else { rng.random_range(1..=5) };
        while chain.steps.len() < wanted {
            chain.steps.push(rng.random());
            let last = chain.last_value(&x, k);
            if last.check().is_err() || last.numel() > MOST_ELEMENTS || last.rank() > 3 {
                chain.steps.pop();
            }
        }
        chain
    }

    fn arguments(&self, [n, m, k]: [usize; 3]) -> (Tensor, Dim) {
        let values = (0..n * m).map(|at| ((at * at + 3 * n + k) % 9) as f32 - 4.0).collect();
        (Tensor::from_vec(values, [n, m]), k.into())
    }

    /// Each step uses the one before, so a mistake in any reaches the end, as a guard would.
    fn last_value(&self, x: &Tensor, k: Dim) -> Tensor {
        let mut values = vec![x.clone()];
        for &seed in &self.steps {
            let (rng, last) = (&mut SmallRng::seed_from_u64(seed), &values[values.len() - 1]);
            let earlier = &values[rng.random_range(0..values.len())];
            let next = match rng.random_range(0..10) {
                0 | 1 => sizes::from_data(rng, last),
                2 => Tensor::cat(&[last.flatten(0, -1), earlier.flatten(0, -1).slice(0, 0, 7, 1)], 0),
                3 => sizes::arithmetic(rng, last, earlier.size(0)),
                _ => sizes::arithmetic(rng, last, k),
            };
            values.push(if rng.random_ratio(1, 3) { next % 7 - 2 } else { next });
        }
        values.pop().unwrap()
    }

    /// The last value, and perhaps a gradient, whose sums do round.
    fn run(&self, x: &Tensor, k: &Dim) -> Result<Vec<Tensor>> {
        if !self.has_gradient {
            let last = self.last_value(x, *k);
            return last.check().map(|()| vec![last]);
        }
        let x = x.requires_grad();
        let last = self.last_value(&x, *k);
        Ok(vec![last.detach(), (last.sin().sum(..) + x.tanh().sum(..)).backward()?.wrt(&x)])
    }

    fn example(&self) -> (Tensor, Dim) {
        let [n, m, k] = [0, 1, 2].map(|own| Dim::dynamic(["n", "m", "k"][own], self.ranges[own].clone()));
        (Tensor::fake((n, m), DType::F32), k)
    }

    fn check(&self, seed: u64, target: Target) -> Result<(), Box<dyn Error>> {
        let (compiler, (fake, k)) = (Compiler::new().targets([target]), self.example());
        let mut file = Vec::new();
        compiler.compile(|x: &Tensor, k: &Dim| self.run(x, k)).aot_compile((&fake, &k))?.write(&mut file)?;
        // SAFETY: this test wrote the bytes.
        let loaded = unsafe { tracekiln::load(Source::bytes(&file)) }?;

        let [rows, columns, ks] = &self.ranges;
        let cases = rows.clone().flat_map(|n| columns.clone().flat_map(move |m| ks.clone().map(move |k| [n, m, k])));
        let mut served = Vec::new();
        for case in cases {
            let (x, k) = protected(|| self.arguments(case));
            match (protected(|| loaded.call::<_, Vec<Tensor>>((&x, &k))), self.run(&x, &k)) {
                (Ok(got), Ok(expected)) => {
                    // Adding zero settles its sign, which a sum in another order may change.
                    agree(&[&got[0] + 0], &[&expected[0] + 0], Family::Exact)
                        .and_then(|()| agree(&got[1..], &expected[1..], Family::Smooth))
                        .map_err(|why| format!("at {case:?}: {why}"))?;
                    served.push((case, got));
                }
                (Err(_), Err(_)) => {}
                (got, expected) => return Err(format!("at {case:?} it gives {got:?}, and not {expected:?}").into()),
            }
        }

        // Both edges, and one case between them.
        for position in BTreeSet::from([0, (seed / 3) as usize % served.len(), served.len() - 1]) {
            let (case, dynamic) = &served[position];
            let (x, k) = self.arguments(*case);
            let fixed = compiler.compile(|x: &Tensor| self.run(x, &k)).call(&x).map_err(|error| error.to_string());
            fixed
                .and_then(|fixed| agree(&fixed, dynamic, Family::Exact))
                .map_err(|why| format!("static, at {case:?}: {why}"))?;
        }
        Ok(())
    }
}

fn sweep(seeds: Range<u64>) {
    let (targets, mut failed) = (Target::supported(), Vec::new());
    for seed in seeds {
        // After a signal, this is all that says which one it was.
        print!("\r{seed} ");
        let _ = std::io::stdout().flush();
        let chain = Chain::generate(seed);
        let check = || chain.check(seed, targets[(seed / 9) as usize % targets.len()]);
        if let Err(why) =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(check)).unwrap_or(Err("it panics".into()))
        {
            let (fake, k) = chain.example();
            let graph = compile(|x: &Tensor, k: &Dim| chain.run(x, k)).trace((&fake, &k));
            println!("\nseed {seed}: {why}\n{}", graph.map(|graph| format!("{graph:#}")).unwrap_or_default());
            failed.push(seed);
        }
    }
    assert!(failed.is_empty(), "the seeds {failed:?} fail");
}

#[test]
fn a_quick_share() {
    sweep(0..90);
}

/// `SEEDS=0..50000 cargo test --release --test ops long_chain_sweep -- --ignored --nocapture`
#[test]
#[ignore = "takes many minutes"]
fn a_long_chain_sweep() {
    sweep(super::seeds());
}
