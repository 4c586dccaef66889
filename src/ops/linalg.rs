//! Matrix products.

use super::check::{equal, shared_dtype};
use super::operand::{broadcast_shapes, broadcast_to};
use crate::base::{DType, Expr, Result, ensure, error};
use crate::graph::{Facts, Op, Precision, ReduceOp, Shape};
use crate::tensor::{Ambient, Tensor, apply, op};

/// Matrix products. Halves are multiplied and summed in `f32`, and rounded once.
impl Tensor {
    /// The matrix product over the last two axes. Leading axes broadcast, and a 1-d operand is a vector.
    #[must_use]
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        op("matmul", || {
            let dtype = product_dtype([self, other])?;
            Ok(wide_product(self, other)?.cast(dtype))
        })
    }

    /// `x @ weight.T + bias`, with `weight` of shape `[out, in]`.
    #[must_use]
    #[track_caller]
    pub fn linear<'a>(&self, weight: &Tensor, bias: impl Into<Option<&'a Tensor>>) -> Tensor {
        op("linear", || {
            let bias = bias.into();
            let dtype = product_dtype([self, weight].into_iter().chain(bias))?;
            let fits = weight.rank() == 2 && self.rank() > 0 && equal(self.size(-1), weight.size(1))?;
            ensure!(
                fits,
                Shape,
                "an input of shape {} does not fit a weight of shape {}, which is [out, in]",
                self.shown(),
                weight.shown()
            );
            Ok(wide_product(self, &weight.transpose(0, 1))?.with_bias(bias)?.cast(dtype))
        })
    }

    /// [`matmul`](Tensor::matmul) of two matrices.
    #[must_use]
    #[track_caller]
    pub fn mm(&self, other: &Tensor) -> Tensor {
        op("mm", || self.product_of_rank(2, other))
    }

    /// [`matmul`](Tensor::matmul) of two equally long batches of matrices.
    #[must_use]
    #[track_caller]
    pub fn bmm(&self, other: &Tensor) -> Tensor {
        op("bmm", || {
            let product = self.product_of_rank(3, other)?;
            ensure!(
                equal(self.size(0), other.size(0))?,
                Shape,
                "the batches {} and {} differ",
                self.shown(),
                other.shown()
            );
            Ok(product)
        })
    }

    /// [`matmul`](Tensor::matmul) of two vectors.
    #[must_use]
    #[track_caller]
    pub fn dot(&self, other: &Tensor) -> Tensor {
        op("dot", || self.product_of_rank(1, other))
    }

    /// `self + a @ b`, for two matrices.
    #[must_use]
    #[track_caller]
    pub fn addmm(&self, a: &Tensor, b: &Tensor) -> Tensor {
        op("addmm", || {
            let dtype = product_dtype([self, a.of_rank("the matrix", 2..=2)?, b.of_rank("the matrix", 2..=2)?])?;
            Ok(wide_product(a, b)?.with_bias(Some(self))?.cast(dtype))
        })
    }

    /// `self + a @ b`, for two batches of matrices.
    #[must_use]
    #[track_caller]
    pub fn baddbmm(&self, a: &Tensor, b: &Tensor) -> Tensor {
        op("baddbmm", || {
            let dtype = product_dtype([self, a, b])?;
            Ok(a.cast(summing(dtype)).bmm(&b.cast(summing(dtype))).with_bias(Some(self))?.cast(dtype))
        })
    }

    /// The matrix of each element of this vector times each of `other`.
    #[must_use]
    #[track_caller]
    pub fn outer(&self, other: &Tensor) -> Tensor {
        op("outer", || Ok(self.of_rank("the vector", 1..=1)?.unsqueeze(1) * other.of_rank("the vector", 1..=1)?))
    }

    /// Adds a bias that broadcasts to this product, in the product's dtype.
    pub(super) fn with_bias(self, bias: Option<&Tensor>) -> Result<Tensor> {
        let Some(bias) = bias else { return Ok(self) };
        Ok(&self + broadcast_to(&bias.cast(self.dtype()), &self.ty()?.shape)?)
    }

    fn product_of_rank(&self, rank: usize, other: &Tensor) -> Result<Tensor> {
        Ok(self.of_rank("the operand", rank..=rank)?.matmul(other.of_rank("the operand", rank..=rank)?))
    }
}

/// The one dtype of a product's operands.
pub(super) fn product_dtype<'a>(operands: impl IntoIterator<Item = &'a Tensor>) -> Result<DType> {
    let dtype = shared_dtype(operands)?;
    ensure!(dtype != DType::Bool, DType, "not defined for bool tensors");
    Ok(dtype)
}

/// The dtype in which products of `dtype` are summed.
pub(super) fn summing(dtype: DType) -> DType {
    if dtype.is_float() { dtype.widened() } else { dtype.promote(DType::I32) }
}

/// `matmul`, before its result is rounded or wrapped to the operands' dtype.
pub(super) fn wide_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (left, right) = (a.ty()?.shape, b.ty()?.shape);
    let misfit = || error!(Shape, "cannot multiply {} by {}", Ambient.show_shape(&left), Ambient.show_shape(&right));
    let (depth, rows) = left.split_last().ok_or_else(misfit)?;
    let right_depth = right.iter().rev().take(2).next_back().ok_or_else(misfit)?;
    if !Ambient.equal(depth, right_depth) {
        return Err(misfit());
    }
    let working = summing(a.dtype());
    let (a, b) = (a.cast(working), b.cast(working));
    // Compiled code reads blocks where they lie only on the right of a matrix product.
    if left.len() > 1 && a.quantization().is_some() && b.quantization().is_none() {
        let turned = a.transpose(-1, -2);
        return match right.len() {
            1 => wide_product(&b, &turned),
            _ => Ok(wide_product(&b.transpose(-1, -2), &turned)?.transpose(-1, -2)),
        };
    }
    // A tile of the matrix product is many columns wide, and a vector would leave all but one of them idle.
    let Some((right_batch, [_, columns])) = right.split_last_chunk() else {
        return (a * b).fold(ReduceOp::Sum, -1)?.reshape_to(rows.into());
    };
    let shape = |parts: &[&[Expr]]| -> Shape { parts.concat().into() };
    let (right_matrix, columns) = ([depth.clone(), columns.clone()], std::slice::from_ref(columns));

    // With one matrix on the right, all the rows on the left are one matrix too.
    if right_batch.is_empty() {
        let a = a.reshape_to(shape(&[&[Expr::product(rows), depth.clone()]]))?;
        let product = apply(Op::Contract(Precision::Full), &[&a, &b.reshape_to(shape(&[&right_matrix]))?])?;
        return product.reshape_to(shape(&[rows, columns]));
    }
    let (left_batch, row) = rows.split_at(rows.len().saturating_sub(1));
    let batch = broadcast_shapes(left_batch, right_batch).map_err(|_| misfit())?;
    let a = broadcast_to(&a, &shape(&[&batch, &[Expr::product(row), depth.clone()]]))?;
    let b = broadcast_to(&b, &shape(&[&batch, &right_matrix]))?;
    apply(Op::Contract(Precision::Full), &[&a, &b])?.reshape_to(shape(&[&batch, row, columns]))
}
