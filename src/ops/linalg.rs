//! Matrix products, and the layers made of them.

use super::operand::{broadcast_shapes, broadcast_to};
use crate::base::{DType, Expr, Result, ensure, error};
use crate::graph::{Facts, Op, ReduceOp, Shape};
use crate::tensor::{Ambient, Tensor, apply, op};

/// Matrix products. Halves are multiplied and summed in `f32`, and rounded once.
impl Tensor {
    /// The matrix product over the last two axes. Leading axes broadcast, and a 1-d operand is a vector.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        op("matmul", || {
            let dtype = shared_dtype(&[self, other])?;
            Ok(wide_product(self, other)?.cast(dtype))
        })
    }

    /// `x @ weight.T + bias`, with `weight` of shape `[out, in]`.
    #[track_caller]
    pub fn linear<'a>(&self, weight: &Tensor, bias: impl Into<Option<&'a Tensor>>) -> Tensor {
        op("linear", || {
            let bias = bias.into();
            let dtype = shared_dtype(&[self, weight, bias.unwrap_or(weight)])?;
            let (own, shape) = (self.ty()?.shape, weight.ty()?.shape);
            let fits = shape.len() == 2 && own.last().is_some_and(|features| Ambient.equal(features, &shape[1]));
            let (own, shape) = (Ambient.show_shape(&own), Ambient.show_shape(&shape));
            ensure!(fits, Shape, "an input of shape {own} does not fit a weight of shape {shape}, which is [out, in]");

            let product = wide_product(self, &weight.transpose(0, 1))?;
            let Some(bias) = bias else { return Ok(product.cast(dtype)) };
            let bias = broadcast_to(&bias.cast(product.dtype()), &product.ty()?.shape)?;
            Ok((product + bias).cast(dtype))
        })
    }

    /// `softmax(q @ k.T / sqrt(d) + mask) @ v`, with this tensor as `q`, of shape `[.., length, d]`.
    ///
    /// A float `mask` is added to the scores, and a bool one is true where a query may attend. As in
    /// PyTorch, a query that may attend nowhere gives zeros.
    #[track_caller]
    pub fn scaled_dot_product_attention<'a>(
        &self,
        key: &Tensor,
        value: &Tensor,
        mask: impl Into<Option<&'a Tensor>>,
    ) -> Tensor {
        op("scaled_dot_product_attention", || {
            let dtype = shared_dtype(&[self.floats_only()?, key, value])?;
            ensure!([self, key, value].iter().all(|x| x.rank() >= 2), Shape, "each operand needs at least two axes");
            let working = dtype.widened();
            let scale = Tensor::full((), self.size(-1).max(1), working).rsqrt();
            let mut scores = wide_product(self, &key.transpose(-1, -2))? * scale;
            if let Some(mask) = mask.into() {
                let bias = match mask.ty()?.dtype {
                    DType::Bool => mask.where_cond(0.0, f64::NEG_INFINITY),
                    _ => mask.floats_only()?.clone(),
                };
                scores = &scores + broadcast_to(&bias.cast(working), &scores.ty()?.shape)?;
            }
            // Dividing after the second product touches d numbers for each query, not one for each key.
            let peak = scores.fold(ReduceOp::Max, -1)?;
            let weights = (scores - peak.eq(f64::NEG_INFINITY).where_cond(0.0, &peak)).exp();
            // The peak itself has weight 1, so only a query that attends nowhere sums to less.
            let share = weights.sum_keepdim(-1).clamp_min(1.0).reciprocal();
            Ok((wide_product(&weights, &value.cast(working))? * share).cast(dtype))
        })
    }
}

fn shared_dtype(operands: &[&Tensor]) -> Result<DType> {
    let first = operands[0].ty()?.dtype;
    for operand in operands {
        let dtype = operand.ty()?.dtype;
        ensure!(dtype == first, DType, "dtypes {first} and {dtype} differ; cast one of them");
    }
    ensure!(first != DType::Bool, DType, "not defined for bool tensors");
    Ok(first)
}

/// `matmul`, before its result is rounded or wrapped to the operands' dtype.
fn wide_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (left, right) = (a.ty()?.shape, b.ty()?.shape);
    let misfit = || error!(Shape, "cannot multiply {} by {}", Ambient.show_shape(&left), Ambient.show_shape(&right));
    let (depth, rows) = left.split_last().ok_or_else(misfit)?;
    let (right_batch, right_depth, columns) = match &right[..] {
        [] => return Err(misfit()),
        [depth] => (&[][..], depth, None),
        [batch @ .., depth, columns] => (batch, depth, Some(columns.clone())),
    };
    if !Ambient.equal(depth, right_depth) {
        return Err(misfit());
    }
    let working = if a.dtype().is_float() { a.dtype().widened() } else { a.dtype().promote(DType::I32) };
    let (a, b) = (a.cast(working), b.cast(working));
    let shape = |parts: &[&[Expr]]| -> Shape { parts.concat().into() };
    let right_matrix = [depth.clone(), columns.clone().unwrap_or(Expr::ONE)];

    // With one matrix on the right, all the rows on the left are one matrix too.
    if right_batch.is_empty() {
        let a = a.reshape_to(shape(&[&[Expr::product(rows), depth.clone()]]))?;
        let product = apply(Op::Contract, &[&a, &b.reshape_to(shape(&[&right_matrix]))?])?;
        return product.reshape_to(shape(&[rows, columns.as_slice()]));
    }
    let (left_batch, row) = rows.split_at(rows.len().saturating_sub(1));
    let batch = broadcast_shapes(left_batch, right_batch).map_err(|_| misfit())?;
    let a = broadcast_to(&a, &shape(&[&batch, &[Expr::product(row), depth.clone()]]))?;
    let b = broadcast_to(&b, &shape(&[&batch, &right_matrix]))?;
    apply(Op::Contract, &[&a, &b])?.reshape_to(shape(&[&batch, row, columns.as_slice()]))
}
