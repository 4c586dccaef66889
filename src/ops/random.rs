//! Seeded random numbers. They are a hash of the seed and the position, written in ordinary ops. So they need no
//! state, and are the same in eager and compiled code and on any number of threads.

use std::f64::consts::{LN_2, TAU};
use std::ops::Range;
use std::sync::Mutex;
use std::thread::{Builder, available_parallelism, scope};

use super::check::at_most;
use super::operand::{Input, Kind, Operand, result_type};
use crate::base::observe::switches;
use crate::base::{
    Array, DType, Device, Expr, Result, Scalar, Sizes, element_count, ensure, error, reserve, with_element,
};
use crate::eager::random as plain;
use crate::graph::{Op, ReduceOp, Shape};
use crate::tensor::trace::is_compiling;
use crate::tensor::{Dim, IntoShape, Tensor, apply, op, resolve_shape};

/// So many elements and their temporaries stay in L2.
const PIECE: usize = 1 << 13;

/// Random numbers. Each depends only on its position and on the integer `seed`. A seed that is a tensor or a
/// [`Dim`] may change from call to call with no new compile.
impl Tensor {
    /// Uniform random numbers in `[0, 1)`.
    #[must_use]
    #[track_caller]
    pub fn rand(shape: impl IntoShape, dtype: DType, seed: impl Operand) -> Tensor {
        op("rand", || {
            floats_only(dtype)?;
            drawn(Distribution::Uniform, resolve_shape(shape)?, dtype, seed_tensor(seed)?, &|x| x)
        })
    }

    /// Standard normal random numbers.
    #[must_use]
    #[track_caller]
    pub fn randn(shape: impl IntoShape, dtype: DType, seed: impl Operand) -> Tensor {
        op("randn", || {
            floats_only(dtype)?;
            drawn(Distribution::Normal, resolve_shape(shape)?, dtype, seed_tensor(seed)?, &|x| x)
        })
    }

    /// [`rand`](Tensor::rand), in this tensor's shape and dtype.
    #[must_use]
    #[track_caller]
    pub fn rand_like(&self, seed: impl Operand) -> Tensor {
        op("rand_like", || Ok(Tensor::rand(self.shape(), self.ty()?.dtype, &self.seed_beside(seed)?)))
    }

    /// [`randn`](Tensor::randn), in this tensor's shape and dtype.
    #[must_use]
    #[track_caller]
    pub fn randn_like(&self, seed: impl Operand) -> Tensor {
        op("randn_like", || Ok(Tensor::randn(self.shape(), self.ty()?.dtype, &self.seed_beside(seed)?)))
    }

    /// Uniform random integers in `low..high`. One that a float type cannot hold becomes its nearest in that range.
    #[must_use]
    #[track_caller]
    pub fn randint(low: i64, high: i64, shape: impl IntoShape, dtype: DType, seed: impl Operand) -> Tensor {
        op("randint", || {
            let (least, greatest) = (dtype.least() as i64, dtype.greatest() as i64);
            let count = high.checked_sub(low).filter(|&count| count > 0 && least <= low && high - 1 <= greatest);
            let count = count.ok_or_else(|| error!(Argument, "{low}..{high} is empty, or does not fit in {dtype}"))?;
            let drawn = bit_field(&random_bits(resolve_shape(shape)?, seed)?, 1, 63) % count + low;
            if !dtype.is_float() {
                return Ok(drawn.cast(dtype));
            }
            let (first, last) = (-rounded_down(-i128::from(low), dtype), rounded_down(i128::from(high) - 1, dtype));
            ensure!(first <= last, Argument, "{dtype} holds no integer in {low}..{high}");
            Ok(drawn.clamp(first as i64, last as i64).cast(dtype))
        })
    }

    /// `0..count` in a random order, as `i64`.
    #[must_use]
    #[track_caller]
    pub fn randperm(count: impl Into<Dim>, seed: impl Operand) -> Tensor {
        op("randperm", || Ok(random_bits(resolve_shape([count.into()])?, seed)?.argsort(0, false)))
    }

    /// 1 with the probability that each element gives, else 0.
    #[must_use]
    #[track_caller]
    pub fn bernoulli(&self, seed: impl Operand) -> Tensor {
        op("bernoulli", || Ok(self.uniform_like(seed)?.lt(self).cast(self.dtype()).with_zero_slope_in(self)))
    }

    /// Zeroes each element with probability `p`, and scales the rest by `1 / (1 - p)`.
    #[must_use]
    #[track_caller]
    pub fn dropout(&self, p: f64, seed: impl Operand) -> Tensor {
        op("dropout", || {
            ensure!((0.0..=1.0).contains(&p), Argument, "the probability {p} is outside 0..=1");
            let kept = self.uniform_like(seed)?.ge(p).cast(self.dtype());
            Ok(self * kept * if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 })
        })
    }

    /// `count` positions of the last axis for each row, each drawn in proportion to its weight. A row with a negative
    /// or non-finite weight, or with none above 0, is an error.
    #[must_use]
    #[track_caller]
    pub fn multinomial(&self, count: impl Into<Dim>, replacement: bool, seed: impl Operand) -> Tensor {
        op("multinomial", || {
            let (count, weights) = (count.into(), self.floats_only()?.of_rank("the weights", 1..=2)?);
            ensure!(at_most(1, count)?, Argument, "cannot draw {count} samples");
            let is_weight = weights.ge(0) & weights.isfinite();
            let weights = weights.only_where(&is_weight, "a weight is {}, and must be finite and at least 0")?;
            let peak = weights.cast(weights.dtype().widened()).fold(ReduceOp::Max, -1)?;
            let (weights, peak) = (weights.cast(DType::F64), peak.cast(DType::F64));
            let peak = peak.only_where(&peak.gt(0), "a row has no weight above 0")?;
            if replacement {
                // Each position has a stretch of a line, as long as its weight. Whole lengths add up alike in any order.
                let unit = Tensor::full((), weights.size(-1), DType::F64).reciprocal() * 2f64.powi(62);
                let ends = (weights / peak * unit).ceil().cast(DType::I64).cumsum(-1);
                let (total, shape) = (ends.narrow(-1, -1, 1), [&ends.shape()[..self.rank() - 1], &[count]].concat());
                let points = Tensor::rand(shape, DType::F64, &self.seed_beside(seed)?) * total.cast(DType::F64);
                return Ok(ends.searchsorted(&points.cast(DType::I64).minimum(total - 1), true));
            }
            // Each position waits an exponential time at the rate of its weight, and they are drawn as they arrive.
            let speed = peak.gt(0).where_cond(&weights, 0)
                / -(-weights.uniform_like(seed)?).log1p().clamp_max(-f64::MIN_POSITIVE);
            Ok(speed.topk(count, -1, true).1)
        })
    }

    fn uniform_like(&self, seed: impl Operand) -> Result<Tensor> {
        Ok(Tensor::rand(self.floats_only()?.shape(), DType::F64, &self.seed_beside(seed)?))
    }

    /// Random numbers are made where their seed is.
    fn seed_beside(&self, seed: impl Operand) -> Result<Tensor> {
        let seed = seed_tensor(seed)?;
        Ok(seed.following(self.device().or(seed.device())))
    }
}

fn floats_only(dtype: DType) -> Result<()> {
    ensure!(dtype.is_float(), DType, "these random numbers are floats, not {dtype}");
    Ok(())
}

/// The seed, as an `i64` of rank 0.
pub(crate) fn seed_tensor(seed: impl Operand) -> Result<Tensor> {
    let seed = match seed.into_input() {
        Input(Kind::Huge(bits)) => bits.cast_signed().into_input(),
        seed => seed,
    };
    let seed_type = result_type(&[&seed])?;
    ensure!(!seed_type.is_float(), DType, "a seed is an integer, not {seed_type}");
    Ok(seed.to_tensor(DType::I64)?.reshape(()))
}

/// The binary digits of a float type.
fn digits(dtype: DType) -> i64 {
    match dtype {
        DType::F64 => 53,
        DType::F16 => 11,
        DType::BF16 => 8,
        _ => 24,
    }
}

/// The greatest integer up to `number` that a float type holds.
fn rounded_down(number: i128, dtype: DType) -> i128 {
    let dropped = (i64::from(i128::BITS - number.abs().leading_zeros()) - digits(dtype)).max(0);
    number >> dropped << dropped
}

fn uniform(bits: &Tensor, dtype: DType) -> Tensor {
    fraction(bits, 64 - digits(dtype), digits(dtype)).cast(dtype)
}

/// Box and Muller's transform, of the two halves of each word. Its logarithm and its cosine are series in plain
/// arithmetic, because the last bits of `log` and `cos` depend on where they run.
fn normal(bits: &Tensor, dtype: DType) -> Tensor {
    // No fraction of 32 bits is near enough to a tie for the last bits of `log2` to matter.
    let (share, [atanh, sine]) = (1.0 - fraction(bits, 32, 32), plain::series());
    let halvings = 0.0 - share.log2().round();
    let near_one = share * (Tensor::scalar(1i64) << halvings.cast(DType::I64)).cast(DType::F64);
    let atanh = odd_series(&((&near_one - 1.0) / (near_one + 1.0)), &atanh);
    let radius = (halvings * (2.0 * LN_2) - atanh * 4.0).sqrt();

    let angle = ((fraction(bits, 0, 32) - 0.5).abs() - 0.25) * TAU;
    (radius * odd_series(&angle, &sine)).cast(dtype)
}

/// The sum of the odd powers of `x`, each times its coefficient.
fn odd_series(x: &Tensor, [first, middle @ .., last]: &[f64; plain::TERMS]) -> Tensor {
    let square = x * x;
    (middle.iter().rev().fold(&square * *last, |sum, &coefficient| (sum + coefficient) * &square) + *first) * x
}

#[derive(Clone, Copy)]
pub(crate) enum Distribution {
    Uniform,
    Normal,
}

/// Random numbers of `dtype`, after an elementwise `finish`. Eager mode takes a large tensor a piece at a time, so that it
/// needs no more memory than the result.
pub(crate) fn drawn(
    distribution: Distribution,
    shape: Shape,
    dtype: DType,
    seed: Tensor,
    finish: &(dyn Fn(Tensor) -> Tensor + Sync),
) -> Result<Tensor> {
    let count = Expr::product(&shape).as_const().unwrap_or(0) as usize;
    if is_compiling() || seed.device() != Device::Cpu || count <= PIECE {
        let bits = random_bits(shape, seed)?;
        return Ok(finish(match distribution {
            Distribution::Uniform => uniform(&bits, dtype),
            Distribution::Normal => normal(&bits, dtype),
        }));
    }
    let sizes: Sizes = shape.iter().filter_map(Expr::as_const).map(|size| size as usize).collect();
    let (seed, series) = (seed.item()?, plain::series());
    let piece = |positions: Range<usize>| {
        let (len, bits) = (positions.len(), plain::bits(seed, positions));
        let numbers = match distribution {
            Distribution::Uniform => Array::collect(&[len], bits.map(|bits| plain::uniform(bits, digits(dtype)))),
            Distribution::Normal => Array::collect(&[len], bits.map(|bits| plain::normal(bits, &series))),
        };
        finish(Tensor::real(numbers?).cast(dtype)).into_array()
    };
    let values = with_element!(dtype, T => {
        let mut values = reserve::<T>(element_count(&sizes)?)?;
        values.resize(count, Scalar::Int(0).to());
        by_pieces(&mut values, &|first, out| {
            out.copy_from_slice(&piece(first..first + out.len())?.values::<T>()?);
            Ok(())
        })?;
        Array::from_vec(values, &sizes)?
    });
    Ok(Tensor::real(values))
}

/// Gives `piece` each [`PIECE`] of `values` with its position, on all cores.
fn by_pieces<T: Send>(values: &mut [T], piece: &(dyn Fn(usize, &mut [T]) -> Result<()> + Sync)) -> Result<()> {
    let most_threads = values.len() / PIECE / 16;
    let pieces = Mutex::new((0..).step_by(PIECE).zip(values.chunks_mut(PIECE)));
    let next = || pieces.lock().expect("no thread panics").next();
    let fill = || std::iter::from_fn(next).try_for_each(|(first, out)| piece(first, out));
    // A thread of rayon's that waits takes up other jobs, which would then run inside this op.
    let cores = if switches().one_thread { 1 } else { available_parallelism().map_or(1, usize::from) };
    scope(|scope| {
        let helpers: Vec<_> =
            (1..cores.min(most_threads)).flat_map(|_| Builder::new().spawn_scoped(scope, fill)).collect();
        helpers
            .into_iter()
            .fold(fill(), |outcome: Result<()>, helper| outcome.and(helper.join().expect("no thread panics")))
    })
}

/// 64 random bits for each element.
fn random_bits(shape: Shape, seed: impl Operand) -> Result<Tensor> {
    let seed = seed_tensor(seed)?;
    let counter = apply(Op::Iota(Expr::product(&shape)), &[])?.reshape_to(shape)?.following(seed.device());
    // The SplitMix64 sequence that starts from the mixed seed.
    let scramble = |z: Tensor, by: i64| &z ^ bit_field(&z, by, 64 - by);
    let mix = |z: Tensor| {
        scramble(
            plain::ROUNDS.iter().fold(z, |z, &(by, factor)| scramble(z, by) * factor.cast_signed()),
            plain::LAST_SHIFT,
        )
    };
    Ok(mix((counter + 1) * plain::INCREMENT.cast_signed() + mix(seed)))
}

fn bit_field(bits: &Tensor, lowest: i64, count: i64) -> Tensor {
    (bits >> lowest) & (u64::MAX >> (64 - count))
}

/// `count` of the bits, as a number in `[0, 1)`.
fn fraction(bits: &Tensor, lowest: i64, count: i64) -> Tensor {
    bit_field(bits, lowest, count).cast(DType::F64) * 0.5f64.powi(count as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_are_the_logarithm_and_the_cosine() -> Result<()> {
        let extremes =
            Tensor::from_vec(vec![0i64, -1, 1 << 32, 1 << 31, i64::MIN, 1_257_966_796 << 32, 1_257_966_797 << 32], [7]);
        let bits = Tensor::cat(&[random_bits(resolve_shape([50_000])?, 0)?, extremes], 0);
        let expected = (-2.0 * (1.0 - fraction(&bits, 32, 32)).log()).sqrt() * (fraction(&bits, 0, 32) * TAU).cos();
        assert!(normal(&bits, DType::F64).allclose(&expected, 0.0, 1e-14)?);
        let one_at_a_time = |bits: i64| plain::normal(bits.cast_unsigned(), &plain::series()).to_bits();
        let by_ops = normal(&bits, DType::F64).to_vec::<f64>()?.into_iter().map(f64::to_bits);
        assert!(bits.to_vec::<i64>()?.into_iter().map(one_at_a_time).eq(by_ops));
        Ok(())
    }
}
