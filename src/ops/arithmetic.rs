//! Elementwise arithmetic of two or three operands, and the operators.

use std::convert::identity;

use super::check::shared_dtype;
use super::operand::{Input, Kind, Operand, apply_broadcast, floating, promoted, result_type};
use crate::base::{Category, DType, Result, Scalar, ensure};
use crate::graph::{BinaryOp, Op, UnaryOp};
use crate::tensor::{Tensor, apply, op};

pub(super) fn binary(kind: BinaryOp, a: impl Operand, b: impl Operand) -> Result<Tensor> {
    binary_of_inputs(kind, a.into_input(), b.into_input())
}

fn binary_of_inputs(kind: BinaryOp, a: Input, b: Input) -> Result<Tensor> {
    let dtype = result_type(&[&a, &b])?;
    let dtype = if matches!(kind, BinaryOp::Div | BinaryOp::Atan2) { floating(dtype) } else { dtype };
    if kind == BinaryOp::Sub {
        let has_bool = [&a, &b].into_iter().any(|input| result_type(&[input]).is_ok_and(|own| own == DType::Bool));
        ensure!(!has_bool, DType, "not defined for bool tensors; use `!` or `^`, or cast first");
    }
    let kind = match (kind, dtype) {
        (BinaryOp::Add | BinaryOp::Maximum, DType::Bool) => BinaryOp::Or,
        (BinaryOp::Mul | BinaryOp::Minimum, DType::Bool) => BinaryOp::And,
        _ => kind,
    };
    if let (BinaryOp::Minimum | BinaryOp::Maximum, Some((least, greatest)), true) =
        (kind, dtype.integer_range(), b.is_number())
    {
        // A bound outside the dtype must not wrap. It limits nothing, or asks for a value that cannot be.
        let possible = if kind == BinaryOp::Minimum { least..=i64::MAX } else { i64::MIN..=greatest };
        ensure!(b.lies_in(possible)?, Argument, "the bound {b} does not fit in {dtype}");
        let bound = b.number().map(Scalar::to::<i64>);
        let bound = match bound {
            Some(bound) => bound.clamp(least, greatest).into_input().to_tensor(dtype)?,
            None => b.to_tensor(DType::I64)?.clamp(least, greatest).cast(dtype),
        };
        return apply_broadcast(Op::Binary(kind), &[a.to_tensor(dtype)?, bound]);
    }
    // A half rounds after the op, not before it, so a factor such as 1e-8 is not lost on its way in.
    let scales = matches!(kind, BinaryOp::Mul | BinaryOp::Div) && (a.is_number() || b.is_scalar());
    let working = if scales { dtype.widened() } else { dtype };
    Ok(apply_broadcast(Op::Binary(kind), &[a.to_tensor(working)?, b.to_tensor(working)?])?.cast(dtype))
}

macro_rules! operators {
    ($($trait:ident $method:ident $assign_trait:ident $assign:ident $kind:ident;)*) => {$(
        operators!(@one $trait $method $kind, [T: Operand] Tensor, T);
        operators!(@one $trait $method $kind, [T: Operand] &Tensor, T);
        // One type of each kind on the left, so that a bare literal there needs no annotation.
        operators!(@one $trait $method $kind, [] f64, Tensor);
        operators!(@one $trait $method $kind, [] f64, &Tensor);
        operators!(@one $trait $method $kind, [] i64, Tensor);
        operators!(@one $trait $method $kind, [] i64, &Tensor);

        impl<T: Operand> std::ops::$assign_trait<T> for Tensor {
            #[track_caller]
            fn $assign(&mut self, other: T) {
                *self = std::ops::$trait::$method(&*self, other);
            }
        }
    )*};
    (@one $trait:ident $method:ident $kind:ident, [$($generics:tt)*] $left:ty, $right:ty) => {
        impl<$($generics)*> std::ops::$trait<$right> for $left {
            type Output = Tensor;
            #[track_caller]
            fn $method(self, other: $right) -> Tensor {
                op(stringify!($method), || binary(BinaryOp::$kind, self, other))
            }
        }
    };
}

operators! {
    Add add AddAssign add_assign Add;
    Sub sub SubAssign sub_assign Sub;
    Mul mul MulAssign mul_assign Mul;
    Div div DivAssign div_assign Div;
    Rem rem RemAssign rem_assign Remainder;
    BitAnd bitand BitAndAssign bitand_assign And;
    BitOr bitor BitOrAssign bitor_assign Or;
    BitXor bitxor BitXorAssign bitxor_assign Xor;
    Shl shl ShlAssign shl_assign ShiftLeft;
    Shr shr ShrAssign shr_assign ShiftRight;
}

macro_rules! unary_operators {
    ($($trait:ident $method:ident for $type:ty;)*) => {$(
        impl std::ops::$trait for $type {
            type Output = Tensor;
            #[track_caller]
            fn $method(self) -> Tensor {
                op(stringify!($method), || apply(Op::Unary(UnaryOp::$trait), &[&self]))
            }
        }
    )*};
}

unary_operators! {
    Neg neg for Tensor;
    Neg neg for &Tensor;
    Not not for Tensor;
    Not not for &Tensor;
}

/// Defines a method for each kind of an elementwise primitive of two operands.
macro_rules! methods {
    ($function:ident $kinds:ident: $($(#[$doc:meta])* $name:ident $kind:ident;)*) => {$(
        $(#[$doc])*
        #[must_use]
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Tensor {
            op(stringify!($name), || $function($kinds::$kind, self, other))
        }
    )*};
}
pub(super) use methods;

/// Arithmetic. The operators `+ - * / % & | ^ << >> !` broadcast and promote as PyTorch's do.
impl Tensor {
    methods! { binary BinaryOp:
        /// The lesser of each pair. NaN wins.
        minimum Minimum;
        /// The greater of each pair. NaN wins.
        maximum Maximum;
        /// The remainder with the sign of the divisor, as `%`. An integer zero divisor is an error.
        remainder Remainder;
        /// The same as `&`.
        bitwise_and And;
        /// The same as `|`.
        bitwise_or Or;
        /// The same as `^`.
        bitwise_xor Xor;
        /// The angle of the point `(other, self)`.
        atan2 Atan2;
        /// `sqrt(self^2 + other^2)`, without overflow on the way.
        hypot Hypot;
        /// `log(exp(self) + exp(other))`, without overflow on the way.
        logaddexp LogAddExp;
    }

    /// The same as `!`.
    #[must_use]
    #[track_caller]
    pub fn bitwise_not(&self) -> Tensor {
        op("bitwise_not", || Ok(!self))
    }

    /// The remainder with the sign of the dividend, as Rust's `%`. An integer zero divisor is an error.
    #[must_use]
    #[track_caller]
    pub fn fmod(&self, other: impl Operand) -> Tensor {
        op("fmod", || {
            let (a, b) = promoted(self, other, identity)?;
            if a.dtype().is_float() {
                return binary(BinaryOp::Fmod, a, b);
            }
            let rest = &a % &b;
            Ok((rest.ne(0) & a.lt(0).ne(b.lt(0))).where_cond(&rest - b, &rest))
        })
    }

    /// Division rounded towards zero: `div(rounding_mode="trunc")`. An integer zero divisor is an error.
    #[must_use]
    #[track_caller]
    pub fn trunc_divide(&self, other: impl Operand) -> Tensor {
        op("trunc_divide", || {
            let other = other.into_input();
            if result_type(&[&self.into_input(), &other])?.is_float() {
                // The quotient's own slope may be infinite, and zero times that is NaN.
                return Ok((self / other.clone()).trunc().differentiated_as(|| (self + other).floor()));
            }
            let (a, b) = promoted(self, other, identity)?;
            Ok((&a - a.fmod(&b)).floor_divide(b))
        })
    }

    /// Division rounded down. An integer zero divisor is an error.
    #[must_use]
    #[track_caller]
    pub fn floor_divide(&self, other: impl Operand) -> Tensor {
        op("floor_divide", || {
            let (a, b) = (self.into_input(), other.into_input());
            let dtype = result_type(&[&a, &b])?;
            if !dtype.is_float() {
                return binary(BinaryOp::FloorDiv, a, b);
            }
            // `(a / b).floor()` is wrong where the quotient rounds up to a whole number.
            let (a, b) = (a.to_tensor(dtype)?.cast(dtype.widened()), b.to_tensor(dtype.widened())?);
            let (rest, quotient) = (&a % &b, &a / &b);
            let whole = ((&a - &rest) / &b).round();
            let exact = whole.eq(0.0).where_cond(0.0 * &quotient, whole);
            let against_infinity = rest.abs().eq(f64::INFINITY).where_cond(-1.0, exact);
            Ok(b.eq(0.0).where_cond(quotient, against_infinity).differentiated_as(|| (a + b).floor()).cast(dtype))
        })
    }

    /// Each element to the power `exponent`. For an integer tensor, a bare negative integer is an error. In a
    /// trace, a [`Dim`](crate::Dim) as the exponent is fixed. For a number to a power, start from [`Tensor::scalar`].
    #[must_use]
    #[track_caller]
    pub fn pow(&self, exponent: impl Operand) -> Tensor {
        op("pow", || {
            let (base, exponent) = (self.into_input(), exponent.into_input().fixed()?);
            let dtype = result_type(&[&base, &exponent])?;
            let wide = base.to_tensor(dtype)?.cast(dtype.widened());
            let power = match (exponent.number(), dtype.category()) {
                (Some(Scalar::Int(times)), Category::Integer) => {
                    ensure!(times >= 0, Argument, "an integer cannot be raised to the negative power {times}");
                    repeated_product(&wide, times)
                }
                (Some(number), Category::Float) => match number.to::<f64>() {
                    times @ (0.0 | 1.0 | 2.0 | 3.0) => repeated_product(&wide, times as i64),
                    0.5 => wide.sqrt(),
                    -0.5 => wide.rsqrt(),
                    -1.0 => wide.reciprocal(),
                    -2.0 => wide.square().reciprocal().differentiated_as(|| wide.reciprocal().square()),
                    _ => binary(BinaryOp::Pow, wide, exponent)?,
                },
                _ => binary(BinaryOp::Pow, wide, exponent.to_tensor(dtype.widened())?)?,
            };
            Ok(power.cast(dtype))
        })
    }

    /// Each element limited to `min..=max`. NaN stays NaN.
    #[must_use]
    #[track_caller]
    pub fn clamp(&self, min: impl Operand, max: impl Operand) -> Tensor {
        op("clamp", || {
            let (min, max) = (min.into_input(), max.into_input());
            let clamped = self.clamp_min(min.clone()).clamp_max(max.clone());
            let (Kind::Tensor(min), Kind::Tensor(max)) = (min.0, max.0) else { return Ok(clamped) };
            let dtype = clamped.ty()?.dtype;
            Ok(clamped.differentiated_as(|| clamp_slopes([self, &min, &max].map(|operand| operand.cast(dtype)))))
        })
    }

    /// Each element raised to at least `min`.
    #[must_use]
    #[track_caller]
    pub fn clamp_min(&self, min: impl Operand) -> Tensor {
        op("clamp_min", || limited(BinaryOp::Maximum, self, min.into_input()))
    }

    /// Each element lowered to at most `max`.
    #[must_use]
    #[track_caller]
    pub fn clamp_max(&self, max: impl Operand) -> Tensor {
        op("clamp_max", || limited(BinaryOp::Minimum, self, max.into_input()))
    }

    /// The lesser of each pair. NaN loses.
    #[must_use]
    #[track_caller]
    pub fn fmin(&self, other: impl Operand) -> Tensor {
        op("fmin", || ignoring_nan(BinaryOp::Minimum, self, other))
    }

    /// The greater of each pair. NaN loses.
    #[must_use]
    #[track_caller]
    pub fn fmax(&self, other: impl Operand) -> Tensor {
        op("fmax", || ignoring_nan(BinaryOp::Maximum, self, other))
    }

    /// This tensor's magnitudes, with the signs of `other`.
    #[must_use]
    #[track_caller]
    pub fn copysign(&self, other: impl Operand) -> Tensor {
        op("copysign", || {
            let (a, b) = promoted(self, other, floating)?;
            Ok(b.signbit().where_cond(-a.abs(), a.abs()).with_zero_slope_in(&b))
        })
    }

    /// `self * log(other)`, and 0 where this tensor is 0 and `other` is not NaN.
    #[must_use]
    #[track_caller]
    pub fn xlogy(&self, other: impl Operand) -> Tensor {
        op("xlogy", || {
            let (a, b) = promoted(self, other, floating)?;
            let product = (a.eq(0) & !b.isnan()).where_cond(0, &a * b.log());
            Ok(product.differentiated_as(|| (a.eq(0) & b.le(0)).where_cond(0, &a) * b.log()))
        })
    }

    /// `self + weight * (end - self)`, exact at both ends.
    #[must_use]
    #[track_caller]
    pub fn lerp(&self, end: &Tensor, weight: impl Operand) -> Tensor {
        op("lerp", || {
            let (dtype, weight) = (shared_dtype([self.floats_only()?, end])?, weight.into_input());
            let own = result_type(&[&weight])?;
            ensure!(weight.is_scalar() || own == dtype, DType, "dtypes {dtype} and {own} differ; cast one of them");
            self.in_working_precision(|start| {
                let (end, weight) = (end.cast(start.dtype()), weight.to_tensor(start.dtype())?);
                let gap = &end - &start;
                Ok(weight.abs().lt(0.5).where_cond(&weight * &gap + start, (&weight - 1.0) * gap + end))
            })
        })
    }
}

fn ignoring_nan(kind: BinaryOp, a: &Tensor, b: impl Operand) -> Result<Tensor> {
    let (a, b) = promoted(a, b, identity)?;
    Ok(b.isnan().where_cond(&a, a.isnan().where_cond(&b, binary(kind, &a, &b)?)))
}

/// A function with PyTorch's slopes for a clamp between two tensors. A NaN bound gets no gradient, and a tie is shared
/// only where the bounds leave room between them.
fn clamp_slopes([x, min, max]: [Tensor; 3]) -> Tensor {
    let (in_order, has_room) = (min.le(&max), min.lt(&max));
    let (on_min, on_max) = (x.eq(&min) & &has_room, x.eq(&max) & &has_room);
    let share = |of: &Tensor, half: &Tensor, all: Tensor| half.where_cond(of * 0.5, all.where_cond(of, 0));
    share(&x, &(&on_min | &on_max), !(x.lt(&min) | x.gt(&max)))
        + share(&min, &on_min, x.lt(&min) & &in_order)
        + share(&max, &on_max, x.gt(&max) & &in_order | max.lt(&min))
}

/// As in PyTorch, an element that is on a bare number's bound has no gradient.
fn limited(kind: BinaryOp, x: &Tensor, bound: Input) -> Result<Tensor> {
    let (limited, is_number) = (binary(kind, x, bound.clone())?, bound.is_number());
    let within = || if kind == BinaryOp::Maximum { x.gt(bound) } else { x.lt(bound) };
    Ok(if is_number { limited.differentiated_as(|| within().where_cond(x, 0)) } else { limited })
}

fn repeated_product(base: &Tensor, times: i64) -> Tensor {
    match times {
        0 => base.ones_like().with_zero_slope_in(base),
        1 => base.clone(),
        _ if times % 2 == 0 => repeated_product(base, times / 2).square(),
        _ => repeated_product(base, times - 1) * base,
    }
}
