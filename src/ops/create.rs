//! Tensors made from nothing.

use std::f64::consts::TAU;

use super::operand::{Input, Kind, Operand, broadcast_to};
use crate::base::{DType, Result, ensure};
use crate::graph::{Facts, Op, Shape};
use crate::tensor::{Ambient, Dim, IntoShape, Tensor, apply, op, resolve_shape};

/// Creation. In a trace these are nodes, so their sizes may be symbolic.
impl Tensor {
    /// Every element is `value`.
    #[track_caller]
    pub fn full(shape: impl IntoShape, value: impl Operand, dtype: DType) -> Tensor {
        op("full", || broadcast_to(&value.into_input().to_tensor(dtype)?, &resolve_shape(shape)?)?.settled())
    }

    /// Every element is 0.
    #[track_caller]
    pub fn zeros(shape: impl IntoShape, dtype: DType) -> Tensor {
        op("zeros", || Ok(Tensor::full(shape, 0, dtype)))
    }

    /// Every element is 1.
    #[track_caller]
    pub fn ones(shape: impl IntoShape, dtype: DType) -> Tensor {
        op("ones", || Ok(Tensor::full(shape, 1, dtype)))
    }

    /// Zeros of this tensor's shape and dtype.
    #[track_caller]
    pub fn zeros_like(&self) -> Tensor {
        op("zeros_like", || Ok(Tensor::zeros(self.shape(), self.ty()?.dtype)))
    }

    /// Ones of this tensor's shape and dtype.
    #[track_caller]
    pub fn ones_like(&self) -> Tensor {
        op("ones_like", || Ok(Tensor::ones(self.shape(), self.ty()?.dtype)))
    }

    /// The integers of `start..end`.
    #[track_caller]
    pub fn arange(start: impl Into<Dim>, end: impl Into<Dim>, dtype: DType) -> Tensor {
        op("arange", || {
            let (start, end) = (start.into(), end.into());
            ensure!(Ambient.at_most(&start.expr()?, &end.expr()?), Argument, "the range {start}..{end} runs backwards");
            let counter = apply(Op::Iota((end - start).expr()?), &[])?;
            Ok(if start.known() == Some(0) { counter } else { counter + start }.cast(dtype))
        })
    }

    /// Uniform random numbers in `[0, 1)`. Each depends only on its position and on the integer `seed`.
    #[track_caller]
    pub fn rand(shape: impl IntoShape, dtype: DType, seed: impl Operand) -> Tensor {
        op("rand", || {
            let digits = match dtype {
                DType::F64 => 53,
                DType::F16 => 11,
                DType::BF16 => 8,
                _ => 24,
            };
            Ok(fraction(&random_bits(resolve_shape(shape)?, dtype, seed)?, 64 - digits, digits).cast(dtype))
        })
    }

    /// Standard normal random numbers. Each depends only on its position and on the integer `seed`.
    #[track_caller]
    pub fn randn(shape: impl IntoShape, dtype: DType, seed: impl Operand) -> Tensor {
        op("randn", || {
            // Box and Muller's transform, of the two halves of each word.
            let bits = random_bits(resolve_shape(shape)?, dtype, seed)?;
            let radius = (-2.0 * (1.0 - fraction(&bits, 32, 32)).log()).sqrt();
            Ok((radius * (fraction(&bits, 0, 32) * TAU).cos()).cast(dtype))
        })
    }

    /// The same values in row-major memory of their own, so that calls can pass them on with no copy.
    /// Compiled code chooses its own layouts, so in a trace this does nothing.
    #[track_caller]
    pub fn contiguous(&self) -> Tensor {
        op("contiguous", || self.settled())
    }

    fn settled(&self) -> Result<Tensor> {
        if crate::tensor::trace::is_compiling() {
            Ok(self.clone())
        } else {
            Ok(Tensor::real(self.array()?.to_dense()?))
        }
    }
}

/// 64 random bits for each element: the SplitMix64 sequence that starts from the mixed seed.
fn random_bits(shape: Shape, dtype: DType, seed: impl Operand) -> Result<Tensor> {
    ensure!(dtype.is_float(), DType, "random numbers are floats, not {dtype}");
    let seed = match seed.into_input() {
        Input(Kind::Huge(bits)) => bits.cast_signed().into_input(),
        seed => seed,
    };
    let seed_type = super::operand::result_type(&[&seed])?;
    ensure!(!seed_type.is_float(), DType, "a seed is an integer, not {seed_type}");

    let scramble = |z: Tensor, by: i64| &z ^ bit_field(&z, by, 64 - by);
    let mix = |z: Tensor| {
        scramble(
            scramble(scramble(z, 30) * 0xbf58_476d_1ce4_e5b9_u64.cast_signed(), 27)
                * 0x94d0_49bb_1331_11eb_u64.cast_signed(),
            31,
        )
    };
    let counter = apply(Op::Iota(crate::base::Expr::product(&shape)), &[])?.reshape_to(shape)?;
    Ok(mix((counter + 1) * 0x9e37_79b9_7f4a_7c15_u64.cast_signed() + mix(seed.to_tensor(DType::I64)?.reshape(()))))
}

fn bit_field(bits: &Tensor, lowest: i64, count: i64) -> Tensor {
    (bits >> lowest) & ((1i64 << count) - 1)
}

/// `count` of the bits, as a number in `[0, 1)`.
fn fraction(bits: &Tensor, lowest: i64, count: i64) -> Tensor {
    bit_field(bits, lowest, count).cast(DType::F64) * 0.5f64.powi(count as i32)
}
