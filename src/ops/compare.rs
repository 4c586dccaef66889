//! Comparisons and logic: elementwise ops that give bools.

use super::arithmetic::methods;
use super::check::shared_dtype;
use super::operand::{Operand, apply_broadcast, floating, result_type};
use crate::base::{DType, Result};
use crate::graph::{BinaryOp, CompareOp, Op};
use crate::tensor::{Tensor, attempt, op};

pub(super) fn compare(kind: CompareOp, a: &Tensor, b: impl Operand) -> Result<Tensor> {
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

fn logical(kind: BinaryOp, a: &Tensor, b: impl Operand) -> Result<Tensor> {
    apply_broadcast(Op::Binary(kind), &[a.cast(DType::Bool), b.into_input().to_tensor(DType::Bool)?])
}

/// Comparisons and logic. Each gives bools.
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

    methods! { logical BinaryOp:
        /// Whether neither is zero.
        logical_and And;
        /// Whether either is not zero.
        logical_or Or;
        /// Whether just one is not zero.
        logical_xor Xor;
    }

    /// Whether each element is zero.
    #[must_use]
    #[track_caller]
    pub fn logical_not(&self) -> Tensor {
        op("logical_not", || Ok(!self.cast(DType::Bool)))
    }

    /// Whether each element is NaN.
    #[must_use]
    #[track_caller]
    pub fn isnan(&self) -> Tensor {
        op("isnan", || Ok(self.ne(self)))
    }

    /// Whether each element is infinite.
    #[must_use]
    #[track_caller]
    pub fn isinf(&self) -> Tensor {
        op("isinf", || Ok(self.cast(floating(self.dtype())).abs().eq(f64::INFINITY)))
    }

    /// Whether each element is neither NaN nor infinite.
    #[must_use]
    #[track_caller]
    pub fn isfinite(&self) -> Tensor {
        op("isfinite", || Ok(self.cast(floating(self.dtype())).abs().lt(f64::INFINITY)))
    }

    /// Whether each element is negative, or -0. A NaN has no sign.
    #[must_use]
    #[track_caller]
    pub fn signbit(&self) -> Tensor {
        op("signbit", || Ok(self.lt(0) | self.reciprocal().lt(0)))
    }

    /// Whether each element is among those of `candidates`.
    #[must_use]
    #[track_caller]
    pub fn isin(&self, candidates: &Tensor) -> Tensor {
        /// Comparing with so many candidates costs no more than a search among them.
        const FEW: i64 = 16;
        op("isin", || {
            let (x, candidates) = (self.numbers_only()?, candidates.flatten(0, -1));
            let (dtype, count) = (x.dtype().promote(candidates.ty()?.dtype), candidates.size(0));
            if count.known().is_some_and(|count| count <= FEW) {
                return Ok(x.flatten(0, -1).unsqueeze(0).eq(candidates.unsqueeze(1)).any(0).reshape(x.shape()));
            }
            // A NaN sorts last, but would stop no search from passing it.
            let sorted = candidates.detach().cast(dtype).sort(0, false).0;
            let ordered =
                if dtype.is_float() { sorted.isnan().where_cond(f64::INFINITY, &sorted) } else { sorted.clone() };
            let place = ordered.searchsorted(x, false);
            Ok(place.lt(count) & sorted.pad([0, 1], 0).take(&place).eq(x.cast(dtype)))
        })
    }

    /// Whether each pair is within `atol + rtol * |other|`. NaN is close to nothing.
    #[must_use]
    #[track_caller]
    pub fn isclose(&self, other: &Tensor, rtol: f64, atol: f64) -> Tensor {
        op("isclose", || {
            shared_dtype([self, other])?;
            let (a, b) = (self.cast(DType::F64), other.cast(DType::F64));
            Ok((&a - &b).abs().le(b.abs() * rtol + atol) & b.isfinite() | self.eq(other))
        })
    }

    /// Whether the shapes broadcast and every pair [`isclose`](Tensor::isclose). The dtypes may differ.
    #[track_caller]
    pub fn allclose(&self, other: &Tensor, rtol: f64, atol: f64) -> Result<bool> {
        attempt("allclose", || self.cast(DType::F64).isclose(&other.cast(DType::F64), rtol, atol).all(..).item())
    }
}
