//! Exact products of integers that have zero points.
//!
//! A difference of two bytes needs nine bits. So where the right operand is a constant, a trace multiplies the bytes as they
//! are, which the CPU has loops for, and takes the zero points off the sums:
//!
//! ```text
//! sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * sum(b - zb)
//! ```

use super::Call;
use super::windows::{convolution, convolution_margins, unpadded_convolution};
use crate::base::{DType, Result, ensure};
use crate::tensor::Tensor;
use crate::tensor::trace::{is_compiling, suspended};

/// So many products of differences of bytes add up exactly in an `f32`.
const EXACT_IN_F32: i64 = (1 << 24) / (255 * 255);

/// Integers, and what is to be taken off them.
pub(super) struct Shifted {
    pub steps: Tensor,
    /// It broadcasts against the steps. It is left out if it is known to be 0.
    zero: Option<Tensor>,
}

impl Shifted {
    pub fn new(steps: Tensor, zero: Option<Tensor>) -> Result<Shifted> {
        ensure!(!steps.dtype().is_float(), Unsupported, "it must be given integers, not {}", steps.dtype());
        let is_zero =
            |zero: &Tensor| zero.as_constant().is_some() && suspended(|| zero.eq(0).all(..).item()).unwrap_or(false);
        Ok(Shifted { steps, zero: zero.filter(|zero| !is_zero(zero)) })
    }

    /// The input `number` of a node, less its input `zero`, which is one number or one for each column.
    pub fn by_columns(call: &Call<'_>, number: usize, zero: usize) -> Result<Shifted> {
        Shifted::new(call.tensor(number)?, call.optional(zero)?)
    }

    /// Likewise, with one for each position of an `axis`.
    pub fn along(call: &Call<'_>, number: usize, zero: usize, axis: usize) -> Result<Shifted> {
        let steps = call.tensor(number)?;
        let zero = call.optional(zero)?.map(|zero| on_constants(&[&zero], || steps.along_axis(axis, &zero)));
        Shifted::new(steps, zero)
    }

    /// The differences, as `i32`.
    pub fn centered(&self) -> Tensor {
        let steps = self.steps.cast(DType::I32);
        self.zero.as_ref().map_or(steps.clone(), |zero| steps - zero.cast(DType::I32))
    }

    fn has_bytes(&self) -> bool {
        matches!(self.steps.dtype(), DType::U8 | DType::I8)
    }

    fn is_constant_weight(&self) -> bool {
        is_compiling()
            && self.has_bytes()
            && self.zero.iter().chain([&self.steps]).all(|own| own.as_constant().is_some())
    }

    pub fn matmul(&self, right: &Shifted) -> Tensor {
        let is_by_columns = right.zero.as_ref().is_none_or(|zero| zero.rank() <= 1);
        if !(self.has_bytes() && right.is_constant_weight() && right.steps.rank() == 2 && is_by_columns) {
            return self.centered().matmul(&right.centered());
        }
        let left = self.steps.cast(DType::I32);
        let mut sums = left.matmul(&right.steps.cast(DType::I32));
        if let Some(zero) = &right.zero {
            sums -= left.sum_keepdim(-1).cast(DType::I32) * zero.cast(DType::I32);
        }
        if let Some(zero) = &self.zero {
            sums -= zero.cast(DType::I32) * suspended(|| right.centered().sum(0).cast(DType::I32));
        }
        sums
    }

    /// The convolution that a node's attributes describe, of this image by `kernels`.
    pub fn convolve(&self, call: &Call<'_>, kernels: &Shifted) -> Result<Tensor> {
        let has_one_zero = self.zero.as_ref().is_none_or(|zero| zero.numel().known() == Some(1));
        if !(self.has_bytes() && has_one_zero && kernels.is_constant_weight()) {
            return convolution(call, &self.centered(), &kernels.centered(), None);
        }
        let (centered, count) = (suspended(|| kernels.centered()), kernels.steps.size(0));
        if call.get_or("group", 1usize)? > 1 {
            // Only floats have loops for depthwise convolutions.
            let is_short = (centered.numel() / count.max(1)).known().is_some_and(|depth| depth <= EXACT_IN_F32);
            let working = if is_short { DType::F32 } else { DType::I32 };
            let kernels = suspended(|| centered.cast(working));
            return Ok(convolution(call, &self.centered().cast(working), &kernels, None)?.cast(DType::I32));
        }

        // A kernel of ones finds the sum of each window.
        let with_ones = |steps: &Tensor| Tensor::cat(&[steps, &steps.narrow(0, 0, 1).ones_like()], 0);
        let weight =
            if kernels.zero.is_some() { suspended(|| with_ones(&kernels.steps)) } else { kernels.steps.clone() };
        let weight = weight.cast(DType::I32);
        let mut sums = match &self.zero {
            None => convolution(call, &self.steps.cast(DType::I32), &weight, None)?,
            Some(zero) => {
                // The margins must hold the zero point. Bytes wrap, so it comes off and on again with no loss.
                let zero = zero.reshape(()).cast(self.steps.dtype());
                let padded = (&self.steps - &zero).pad(convolution_margins(call, &self.steps, &weight)?, 0) + zero;
                unpadded_convolution(call, &padded.cast(DType::I32), &weight)?
            }
        };
        if let Some(zero) = &kernels.zero {
            let (own, of_windows) = (sums.narrow(1, 0, count), sums.narrow(1, count, 1));
            sums = &own - of_windows * own.along_axis(1, &zero.flatten(0, -1)).cast(DType::I32);
        }
        if let Some(zero) = &self.zero {
            let of_kernels = suspended(|| centered.flatten(1, -1).sum(1).cast(DType::I32));
            sums = &sums - sums.along_axis(1, &(of_kernels * zero.reshape(()).cast(DType::I32)));
        }
        Ok(sums)
    }
}

/// What `evaluate` gives, as a constant if its `operands` are.
pub(super) fn on_constants<T>(operands: &[&Tensor], evaluate: impl FnOnce() -> T) -> T {
    if operands.iter().all(|operand| operand.as_constant().is_some()) { suspended(evaluate) } else { evaluate() }
}
