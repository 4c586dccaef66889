//! Tensors made from nothing.

use super::check::shared_dtype;
use super::operand::{Operand, broadcast_to};
use crate::base::{DType, Result, ensure};
use crate::graph::{Facts, Op};
use crate::tensor::{Ambient, Dim, IntoShape, Tensor, apply, op, resolve_shape};

/// Creation. In a trace these are nodes, so their sizes may be symbolic.
impl Tensor {
    /// Every element is `value`.
    #[must_use]
    #[track_caller]
    pub fn full(shape: impl IntoShape, value: impl Operand, dtype: DType) -> Tensor {
        op("full", || broadcast_to(&value.into_input().to_element(dtype)?, &resolve_shape(shape)?)?.settled())
    }

    /// Every element is 0.
    #[must_use]
    #[track_caller]
    pub fn zeros(shape: impl IntoShape, dtype: DType) -> Tensor {
        op("zeros", || Ok(Tensor::full(shape, 0, dtype)))
    }

    /// Every element is 1.
    #[must_use]
    #[track_caller]
    pub fn ones(shape: impl IntoShape, dtype: DType) -> Tensor {
        op("ones", || Ok(Tensor::full(shape, 1, dtype)))
    }

    /// Zeros of this tensor's shape and dtype, on its device.
    #[must_use]
    #[track_caller]
    pub fn zeros_like(&self) -> Tensor {
        op("zeros_like", || Ok(Tensor::zeros(self.shape(), self.ty()?.dtype).following(self.device())))
    }

    /// Ones of this tensor's shape and dtype, on its device.
    #[must_use]
    #[track_caller]
    pub fn ones_like(&self) -> Tensor {
        op("ones_like", || Ok(Tensor::ones(self.shape(), self.ty()?.dtype).following(self.device())))
    }

    /// `value`, in this tensor's shape and dtype, on its device.
    #[must_use]
    #[track_caller]
    #[doc(alias = "fill")]
    pub fn full_like(&self, value: impl Operand) -> Tensor {
        op("full_like", || Ok(Tensor::full(self.shape(), value, self.ty()?.dtype).following(self.device())))
    }

    /// The integers of `start..end`.
    #[must_use]
    #[track_caller]
    pub fn arange(start: impl Into<Dim>, end: impl Into<Dim>, dtype: DType) -> Tensor {
        op("arange", || {
            let (start, end) = (start.into(), end.into());
            ensure!(dtype != DType::Bool, DType, "a range is of numbers, not of bools");
            ensure!(Ambient.at_most(&start.expr()?, &end.expr()?), Argument, "the range {start}..{end} runs backwards");
            let counter = apply(Op::Iota((end - start).expr()?), &[])?;
            Ok(if start.known() == Some(0) { counter } else { counter + start }.cast(dtype))
        })
    }

    /// `start`, `start + step` and so on, up to but not including `end`.
    #[must_use]
    #[track_caller]
    pub fn arange_step(start: f64, end: f64, step: f64, dtype: DType) -> Tensor {
        op("arange_step", || {
            ensure!(dtype != DType::Bool, DType, "a range is of numbers, not of bools");
            let whole = dtype.is_float() || [start, end, step].iter().all(|number| number.fract() == 0.0);
            ensure!(whole, Argument, "a range of {dtype} needs whole numbers, not {start}, {end} and {step}");
            let steps = (end - start) / step;
            ensure!(steps.is_finite() && steps >= 0.0, Argument, "steps of {step} do not lead from {start} to {end}");
            Ok((Tensor::arange(0, steps.ceil() as i64, DType::F64) * step + start).cast(dtype))
        })
    }

    /// `count` evenly spaced numbers from `start` to `end`, both included.
    #[must_use]
    #[track_caller]
    pub fn linspace(start: f64, end: f64, count: impl Into<Dim>, dtype: DType) -> Tensor {
        op("linspace", || {
            let (count, [start, end]) =
                (count.into(), [start, end].map(|edge| if dtype.is_float() { edge } else { edge.trunc() }));
            let position = Tensor::arange(0, count, DType::F64);
            let step = Tensor::scalar(end - start) / (count - 1).max(1);
            // Each half counts from its own end, so that both ends are exact.
            let from_end = end - (Tensor::full((), count - 1, DType::F64) - &position) * &step;
            Ok(position.lt((count / 2).max(1)).where_cond(&position * step + start, from_end).cast(dtype))
        })
    }

    /// Ones on the diagonal, and zeros elsewhere.
    #[must_use]
    #[track_caller]
    pub fn eye(rows: impl Into<Dim>, columns: impl Into<Dim>, dtype: DType) -> Tensor {
        op("eye", || Ok(Tensor::positions(rows).unsqueeze(1).eq(Tensor::positions(columns)).cast(dtype)))
    }

    /// Each of these vectors, repeated over a grid that has one axis for each: `indexing="ij"`.
    #[track_caller]
    pub fn meshgrid<const N: usize>(vectors: [&Tensor; N]) -> [Tensor; N] {
        let mut grids = Vec::new();
        for (axis, vector) in vectors.into_iter().enumerate() {
            grids.push(op("meshgrid", || {
                shared_dtype(vectors)?;
                let shape = vectors
                    .iter()
                    .map(|own| Ok(own.of_rank("the vector", 0..=1)?.numel()))
                    .collect::<Result<Vec<_>>>()?;
                Ok((axis + 1..N).fold(vector.at_least_1d(), |grid, _| grid.unsqueeze(-1)).expand(shape))
            }));
        }
        grids.try_into().expect("there are N grids")
    }

    /// `0..count`, as i64.
    pub(crate) fn positions(count: impl Into<Dim>) -> Tensor {
        Tensor::arange(0, count, DType::I64)
    }

    /// The same values in row-major memory of their own, so that calls can pass them on with no copy.
    /// Compiled code chooses its own layouts, so in a trace this does nothing. Nor does it to a quantized tensor.
    #[must_use]
    #[track_caller]
    pub fn contiguous(&self) -> Tensor {
        op("contiguous", || self.settled())
    }

    fn settled(&self) -> Result<Tensor> {
        if crate::tensor::trace::is_compiling() || self.quantization().is_some() {
            Ok(self.clone())
        } else {
            Ok(Tensor::real(self.array()?.to_dense()?).linked(self.link().cloned()))
        }
    }
}
