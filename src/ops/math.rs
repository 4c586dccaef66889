//! Elementwise functions of one tensor.

use super::operand::floating;
use crate::base::{DType, LibraryFn, Result};
use crate::graph::{Op, UnaryOp};
use crate::tensor::{Tensor, apply, op};

macro_rules! methods {
    ($function:ident: $($(#[$doc:meta])* $name:ident $kind:ident$(($library:ident))?;)*) => {$(
        $(#[$doc])*
        #[must_use]
        #[track_caller]
        pub fn $name(&self) -> Tensor {
            op(stringify!($name), || $function(UnaryOp::$kind$((LibraryFn::$library))?, self))
        }
    )*};
}

fn of_floats(kind: UnaryOp, x: &Tensor) -> Result<Tensor> {
    apply(Op::Unary(kind), &[&x.cast(floating(x.dtype()))])
}

fn rounding(kind: UnaryOp, x: &Tensor) -> Result<Tensor> {
    if x.numbers_only()?.dtype().is_float() { apply(Op::Unary(kind), &[x]) } else { Ok(x.clone()) }
}

/// Functions of each element. Those whose result is fractional turn integers into `f32`.
impl Tensor {
    methods! { of_floats:
        /// The square root.
        sqrt Sqrt;
        /// `e` to the power of each element.
        exp Exp;
        /// The natural logarithm.
        log Log;
        /// The hyperbolic tangent.
        tanh Tanh;
        /// The error function.
        erf Erf;
        /// `1 / (1 + exp(-x))`.
        sigmoid Sigmoid;
        /// `exp(x) - 1`, without its cancellation near 0.
        expm1 Expm1;
        /// `log(1 + x)`, without its cancellation near 0.
        log1p Log1p;
        /// 2 to the power of each element.
        exp2 Library(Exp2);
        /// The logarithm to base 2.
        log2 Library(Log2);
        /// The logarithm to base 10.
        log10 Library(Log10);
        /// The sine.
        sin Library(Sin);
        /// The cosine.
        cos Library(Cos);
        /// The tangent.
        tan Library(Tan);
        /// The inverse sine.
        asin Library(Asin);
        /// The inverse cosine.
        acos Library(Acos);
        /// The inverse tangent.
        atan Library(Atan);
        /// The hyperbolic sine.
        sinh Library(Sinh);
        /// The hyperbolic cosine.
        cosh Library(Cosh);
        /// The inverse hyperbolic sine.
        asinh Library(Asinh);
        /// The inverse hyperbolic cosine.
        acosh Library(Acosh);
        /// The inverse hyperbolic tangent.
        atanh Library(Atanh);
        /// `1 - erf(x)`, without its cancellation.
        erfc Library(Erfc);
        /// The inverse error function.
        erfinv Library(Erfinv);
        /// The logarithm of the magnitude of the gamma function.
        lgamma Library(Lgamma);
        /// The derivative of [`lgamma`](Tensor::lgamma).
        digamma Library(Digamma);
    }

    methods! { rounding:
        /// Rounds down.
        floor Floor;
        /// Rounds up.
        ceil Ceil;
        /// Rounds towards zero.
        trunc Trunc;
        /// Rounds to the nearest whole number, ties to even.
        round Round;
    }

    /// Converts each element. Integers wrap, and a float saturates on its way to an integer, as with `as`.
    #[must_use]
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Tensor {
        op("cast", || if self.ty()?.dtype == dtype { Ok(self.clone()) } else { apply(Op::Cast(dtype), &[self]) })
    }

    /// The absolute value.
    #[must_use]
    #[track_caller]
    pub fn abs(&self) -> Tensor {
        op("abs", || apply(Op::Unary(UnaryOp::Abs), &[self]))
    }

    /// `x * x`.
    #[must_use]
    #[track_caller]
    pub fn square(&self) -> Tensor {
        op("square", || Ok(if self.dtype() == DType::Bool { self.cast(DType::I64) } else { self * self }))
    }

    /// `1 / x`.
    #[must_use]
    #[track_caller]
    pub fn reciprocal(&self) -> Tensor {
        op("reciprocal", || Ok(1.0 / self))
    }

    /// `1 / sqrt(x)`.
    #[must_use]
    #[track_caller]
    pub fn rsqrt(&self) -> Tensor {
        op("rsqrt", || self.in_working_precision(|x| Ok(x.sqrt().reciprocal())))
    }

    /// -1, 0 or 1. NaN gives 0.
    #[must_use]
    #[track_caller]
    pub fn sign(&self) -> Tensor {
        op("sign", || {
            Ok(self
                .lt(0)
                .where_cond(Tensor::scalar(-1i8).cast(self.dtype()), self.gt(0).cast(self.dtype()))
                .with_zero_slope_in(self))
        })
    }

    /// What [`trunc`](Tensor::trunc) drops.
    #[must_use]
    #[track_caller]
    pub fn frac(&self) -> Tensor {
        op("frac", || Ok(self - self.floats_only()?.trunc()))
    }

    /// `log(x / (1 - x))`, the inverse of [`sigmoid`](Tensor::sigmoid).
    #[must_use]
    #[track_caller]
    pub fn logit(&self) -> Tensor {
        op("logit", || {
            self.in_working_precision(|x| {
                let undefined = || (x.lt(0) | x.gt(1)).where_cond(f64::NAN, 1.0).cast(x.dtype());
                Ok((&x / (1.0 - &x)).log().differentiated_as(|| (x.log() - (-&x).log1p()) * undefined()))
            })
        })
    }

    /// NaN becomes `nan`, and each infinity the greatest finite number of its sign.
    #[must_use]
    #[track_caller]
    pub fn nan_to_num(&self, nan: f64) -> Tensor {
        op("nan_to_num", || {
            let dtype = self.dtype();
            Ok(if dtype.is_float() {
                self.isnan().where_cond(nan, self.clamp(dtype.least(), dtype.greatest()))
            } else {
                self.clone()
            })
        })
    }

    /// These values, as also a function of `x` that is flat almost everywhere. Its gradient is zero, and not absent.
    pub(super) fn with_zero_slope_in(self, x: &Tensor) -> Tensor {
        if x.link().is_none() || !self.dtype().is_float() {
            return self;
        }
        let formula = &self + x.floor().sum(..).cast(self.dtype());
        if formula.check().is_ok() { self.linked(formula.link().cloned()) } else { formula }
    }

    /// Applies `f` in at least f32, and rounds its result once.
    pub(super) fn in_working_precision(&self, f: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let dtype = floating(self.ty()?.dtype);
        Ok(f(self.cast(dtype.widened()))?.cast(dtype))
    }
}
