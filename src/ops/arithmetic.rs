//! Elementwise ops of two or three operands, and the operators.

use super::operand::{Input, Operand, apply_broadcast, floating, result_type};
use crate::base::{Category, DType, Result, Scalar, ensure};
use crate::graph::{BinaryOp, CompareOp, Op, UnaryOp};
use crate::tensor::{Tensor, apply, op};

pub(super) fn binary(kind: BinaryOp, a: impl Operand, b: impl Operand) -> Result<Tensor> {
    let (a, b) = (a.into_input(), b.into_input());
    let dtype = result_type(&[&a, &b])?;
    let dtype = if kind == BinaryOp::Div { floating(dtype) } else { dtype };
    let kind = match (kind, dtype) {
        (BinaryOp::Add | BinaryOp::Maximum, DType::Bool) => BinaryOp::Or,
        (BinaryOp::Mul | BinaryOp::Minimum, DType::Bool) => BinaryOp::And,
        _ => kind,
    };
    if let (BinaryOp::Minimum | BinaryOp::Maximum, Some((least, greatest)), true) =
        (kind, dtype.integer_range(), b.is_number())
    {
        // A bound outside the dtype must not wrap. It limits nothing, or asks for a value that cannot be.
        let bound = b.number().map(Scalar::to::<i64>);
        let possible =
            bound.is_none_or(|bound| if kind == BinaryOp::Minimum { bound >= least } else { bound <= greatest });
        ensure!(possible, Argument, "the bound {} does not fit in {dtype}", bound.unwrap_or_default());
        let bound = match bound {
            Some(bound) => bound.clamp(least, greatest).into_input().to_tensor(dtype)?,
            None => b.to_tensor(DType::I64)?.clamp(least, greatest).cast(dtype),
        };
        return apply_broadcast(Op::Binary(kind), &[a.to_tensor(dtype)?, bound]);
    }
    // A half rounds after the op, not before it, so a factor such as 1e-8 is not lost on its way in.
    let scales = matches!(kind, BinaryOp::Mul | BinaryOp::Div) && (a.is_number() || b.is_number());
    let working = if scales { dtype.widened() } else { dtype };
    Ok(apply_broadcast(Op::Binary(kind), &[a.to_tensor(working)?, b.to_tensor(working)?])?.cast(dtype))
}

fn compare(kind: CompareOp, a: &Tensor, b: impl Operand) -> Result<Tensor> {
    let (a, b) = (a.into_input(), b.into_input());
    let mut dtype = result_type(&[&a, &b])?;
    // An integer that does not fit must not wrap into a different answer.
    if let (Some((least, greatest)), true) = (dtype.integer_range(), b.is_number())
        && b.number().is_none_or(|number| !(least..=greatest).contains(&number.to()))
    {
        dtype = DType::I64;
    }
    apply_broadcast(Op::Compare(kind), &[a.to_tensor(dtype)?, b.to_tensor(dtype)?])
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

macro_rules! methods {
    ($function:ident $kinds:ident: $($(#[$doc:meta])* $name:ident $kind:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Tensor {
            op(stringify!($name), || $function($kinds::$kind, self, other))
        }
    )*};
}

/// Arithmetic and comparison. The operators `+ - * / % & | ^ << >> !` broadcast and promote as PyTorch's do.
impl Tensor {
    methods! { compare CompareOp:
        /// Elementwise `==`, as bools.
        eq Eq;
        /// Elementwise `!=`, as bools.
        ne Ne;
        /// Elementwise `<`, as bools.
        lt Lt;
        /// Elementwise `<=`, as bools.
        le Le;
        /// Elementwise `>`, as bools.
        gt Gt;
        /// Elementwise `>=`, as bools.
        ge Ge;
    }

    methods! { binary BinaryOp:
        /// The lesser of each pair. NaN wins.
        minimum Minimum;
        /// The greater of each pair. NaN wins.
        maximum Maximum;
        /// The remainder with the sign of the divisor, as `%`. An integer zero divisor is an error.
        remainder Remainder;
    }

    /// Division rounded down. An integer zero divisor is an error.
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
            Ok(b.eq(0.0).where_cond(quotient, against_infinity).cast(dtype))
        })
    }

    /// Each element to the power `exponent`. An integer tensor takes only a bare, non-negative integer,
    /// or a float.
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
                    -2.0 => wide.square().reciprocal(),
                    _ => binary(BinaryOp::Pow, wide, exponent)?,
                },
                _ => binary(BinaryOp::Pow, wide, exponent.to_tensor(dtype.widened())?)?,
            };
            Ok(power.cast(dtype))
        })
    }

    /// `on_true` where this bool tensor is true, else `on_false`: `torch.where`.
    #[track_caller]
    pub fn where_cond(&self, on_true: impl Operand, on_false: impl Operand) -> Tensor {
        op("where_cond", || {
            self.check()?;
            let (a, b): (Input, Input) = (on_true.into_input(), on_false.into_input());
            let dtype = result_type(&[&a, &b])?;
            apply_broadcast(Op::Select, &[self.clone(), a.to_tensor(dtype)?, b.to_tensor(dtype)?])
        })
    }

    /// This tensor, with `value` where the bool `mask` is true.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Tensor, value: impl Operand) -> Tensor {
        op("masked_fill", || Ok(mask.where_cond(value.into_input().to_tensor(self.ty()?.dtype)?, self)))
    }

    /// Each element limited to `min..=max`. NaN stays NaN.
    #[track_caller]
    pub fn clamp(&self, min: impl Operand, max: impl Operand) -> Tensor {
        op("clamp", || Ok(self.maximum(min).minimum(max)))
    }

    /// Each element raised to at least `min`.
    #[track_caller]
    pub fn clamp_min(&self, min: impl Operand) -> Tensor {
        op("clamp_min", || Ok(self.maximum(min)))
    }

    /// Each element lowered to at most `max`.
    #[track_caller]
    pub fn clamp_max(&self, max: impl Operand) -> Tensor {
        op("clamp_max", || Ok(self.minimum(max)))
    }

    /// Whether the shapes broadcast and each pair is within `atol + rtol * |other|`. NaN is close to nothing.
    #[track_caller]
    pub fn allclose(&self, other: &Tensor, rtol: f64, atol: f64) -> Result<bool> {
        crate::tensor::attempt("allclose", || {
            let (a, b) = (self.cast(DType::F64), other.cast(DType::F64));
            let near = (&a - &b).abs().le(b.abs() * rtol + atol) & b.isfinite();
            (near | a.eq(&b)).all(..).item()
        })
    }
}

fn repeated_product(base: &Tensor, times: i64) -> Tensor {
    match times {
        0 => base.ones_like(),
        1 => base.clone(),
        _ if times % 2 == 0 => repeated_product(base, times / 2).square(),
        _ => repeated_product(base, times - 1) * base,
    }
}
