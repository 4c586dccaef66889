//! Elementwise functions of one tensor.

use super::operand::floating;
use crate::base::{DType, Result};
use crate::graph::{Op, UnaryOp};
use crate::tensor::{Tensor, apply, op};

macro_rules! methods {
    ($function:ident: $($(#[$doc:meta])* $name:ident $kind:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Tensor {
            op(stringify!($name), || $function(UnaryOp::$kind, self))
        }
    )*};
}

fn of_floats(kind: UnaryOp, x: &Tensor) -> Result<Tensor> {
    apply(Op::Unary(kind), &[&x.cast(floating(x.dtype()))])
}

fn rounding(kind: UnaryOp, x: &Tensor) -> Result<Tensor> {
    if x.ty()?.dtype.is_float() { apply(Op::Unary(kind), &[x]) } else { Ok(x.clone()) }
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
        /// The sine.
        sin Sin;
        /// The cosine.
        cos Cos;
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
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Tensor {
        op("cast", || if self.ty()?.dtype == dtype { Ok(self.clone()) } else { apply(Op::Cast(dtype), &[self]) })
    }

    /// The absolute value.
    #[track_caller]
    pub fn abs(&self) -> Tensor {
        op("abs", || apply(Op::Unary(UnaryOp::Abs), &[self]))
    }

    /// `x * x`.
    #[track_caller]
    pub fn square(&self) -> Tensor {
        op("square", || Ok(self * self))
    }

    /// `1 / x`.
    #[track_caller]
    pub fn reciprocal(&self) -> Tensor {
        op("reciprocal", || Ok(1.0 / self))
    }

    /// `1 / sqrt(x)`.
    #[track_caller]
    pub fn rsqrt(&self) -> Tensor {
        op("rsqrt", || self.in_working_precision(|x| Ok(x.sqrt().reciprocal())))
    }

    /// Whether each element is NaN.
    #[track_caller]
    pub fn isnan(&self) -> Tensor {
        op("isnan", || Ok(self.ne(self)))
    }

    /// Whether each element is neither NaN nor infinite.
    #[track_caller]
    pub fn isfinite(&self) -> Tensor {
        op("isfinite", || Ok(self.cast(floating(self.dtype())).abs().lt(f64::INFINITY)))
    }

    /// Applies `f` in at least f32, and rounds its result once.
    pub(super) fn in_working_precision(&self, f: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let dtype = floating(self.ty()?.dtype);
        Ok(f(self.cast(dtype.widened()))?.cast(dtype))
    }

    /// Refuses integers and bools, as PyTorch does for the op in progress.
    pub(super) fn floats_only(&self) -> Result<&Tensor> {
        let dtype = self.ty()?.dtype;
        crate::base::ensure!(dtype.is_float(), DType, "not defined for {dtype} tensors; cast to a float type first");
        Ok(self)
    }
}
