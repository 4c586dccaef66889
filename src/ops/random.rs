//! Seeded random numbers. They are a hash of the seed and the position, written in ordinary ops. So they need no
//! state, and are the same in eager and compiled code and on any number of threads.

use std::f64::consts::TAU;

use super::check::at_most;
use super::operand::{Input, Kind, Operand, result_type};
use crate::base::{DType, Error, Expr, Result, ensure, error};
use crate::graph::{Op, Shape};
use crate::tensor::{Dim, IntoShape, Tensor, apply, op, resolve_shape};

/// Random numbers. Each depends only on its position and on the integer `seed`. A seed that is a tensor or a
/// [`Dim`] may change from call to call with no new compile.
impl Tensor {
    /// Uniform random numbers in `[0, 1)`.
    #[must_use]
    #[track_caller]
    pub fn rand(shape: impl IntoShape, dtype: DType, seed: impl Operand) -> Tensor {
        op("rand", || {
            floats_only(dtype)?;
            let digits = digits(dtype);
            Ok(fraction(&random_bits(resolve_shape(shape)?, seed)?, 64 - digits, digits).cast(dtype))
        })
    }

    /// Standard normal random numbers.
    #[must_use]
    #[track_caller]
    pub fn randn(shape: impl IntoShape, dtype: DType, seed: impl Operand) -> Tensor {
        op("randn", || {
            floats_only(dtype)?;

            // Box and Muller's transform, of the two halves of each word.
            let bits = random_bits(resolve_shape(shape)?, seed)?;
            let radius = (-2.0 * (1.0 - fraction(&bits, 32, 32)).log()).sqrt();
            Ok((radius * (fraction(&bits, 0, 32) * TAU).cos()).cast(dtype))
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
            let (count, weights) = (count.into(), self.floats_only()?.of_rank("the weights", 1..=2)?.cast(DType::F64));
            ensure!(at_most(1, count)?, Argument, "cannot draw {count} samples");
            let is_weight = weights.ge(0) & weights.isfinite();
            let weights = weights.only_where(&is_weight, "a weight is {}, and must be finite and at least 0")?;
            let can_draw = weights.any_keepdim(-1).expand(weights.shape());
            let weights = weights.only_where(&can_draw, "a row has no weight above 0")?;
            // Each position waits an exponential time at the rate of its weight, and the first to arrive is drawn.
            let speed = |weights: Tensor| {
                Ok::<_, Error>(&weights / -(-weights.uniform_like(seed)?).log1p().clamp_max(-f64::MIN_POSITIVE))
            };
            Ok(match replacement {
                true => speed(weights.repeated_along(self.rank() - 1, count))?.argmax(-1),
                false => speed(weights)?.topk(count, -1, true).1,
            })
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
pub(super) fn seed_tensor(seed: impl Operand) -> Result<Tensor> {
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

/// 64 random bits for each element: the SplitMix64 sequence that starts from the mixed seed.
fn random_bits(shape: Shape, seed: impl Operand) -> Result<Tensor> {
    let seed = seed_tensor(seed)?;
    let scramble = |z: Tensor, by: i64| &z ^ bit_field(&z, by, 64 - by);
    let mix = |z: Tensor| {
        scramble(
            scramble(scramble(z, 30) * 0xbf58_476d_1ce4_e5b9_u64.cast_signed(), 27)
                * 0x94d0_49bb_1331_11eb_u64.cast_signed(),
            31,
        )
    };
    let counter = apply(Op::Iota(Expr::product(&shape)), &[])?.reshape_to(shape)?.following(seed.device());
    Ok(mix((counter + 1) * 0x9e37_79b9_7f4a_7c15_u64.cast_signed() + mix(seed)))
}

fn bit_field(bits: &Tensor, lowest: i64, count: i64) -> Tensor {
    (bits >> lowest) & (u64::MAX >> (64 - count))
}

/// `count` of the bits, as a number in `[0, 1)`.
fn fraction(bits: &Tensor, lowest: i64, count: i64) -> Tensor {
    bit_field(bits, lowest, count).cast(DType::F64) * 0.5f64.powi(count as i32)
}
