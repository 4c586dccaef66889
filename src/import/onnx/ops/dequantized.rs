//! Products and lookups whose operands a `DequantizeLinear` gives. Where the weight is a constant, a trace passes over those
//! nodes: it multiplies integers if both operands are such, and otherwise stores the weight in blocks.

use super::integer::{Shifted, on_constants};
use super::{Call, Value};
use crate::base::{Blocked, DType, Quantization, RUN, Result};
use crate::import::onnx::rejoin::{INPUT_PARTS, WEIGHT_PARTS};
use crate::tensor::trace::{is_compiling, suspended};
use crate::tensor::{Quantized, Tensor, resolve_axis};

/// A constant weight as its `DequantizeLinear` has it, with its axes in the order that its user wants.
pub(super) struct Weight {
    steps: Tensor,
    /// Each has the rank of the steps, and one or as many positions on each axis as they, or as they have blocks.
    scale: Tensor,
    zero: Tensor,
    /// The steps to a position of the scale on the last axis, if they are in blocks along that.
    block: Option<usize>,
    bits: u32,
}

impl Weight {
    /// The node's weight, with the axis that counts its results first. `order` is given the rank.
    pub fn of(call: &Call<'_>, order: impl FnOnce(usize) -> Option<Vec<usize>>) -> Result<Option<Weight>> {
        let constant = |number: usize| call.value(WEIGHT_PARTS + number).ok().and_then(Value::constant);
        let (Some(steps), Some(scale)) = (constant(0), constant(1)) else { return Ok(None) };
        let is_suited = is_compiling()
            && matches!(steps.dtype(), DType::U8 | DType::I8)
            && scale.dtype().widened() == DType::F32
            && call.has(WEIGHT_PARTS + 2) == constant(2).is_some();
        let Some(order) = order(steps.rank()).filter(|_| is_suited) else { return Ok(None) };
        let (bits, block) = (call.value(WEIGHT_PARTS)?.element()?.bits(), call.get_or("weight_block_size", 0usize)?);
        let is_single = scale.numel().known() == Some(1);
        let axis = if is_single { order[0] } else { resolve_axis(call.get_or("weight_axis", 1i64)?, steps.rank())? };
        let block = (block > 0 && !is_single).then_some(block);
        if block.map_or(axis != order[0], |block| order.len() != 2 || axis != order[1] || !block.is_multiple_of(RUN)) {
            return Ok(None);
        }
        suspended(|| {
            let zero = constant(2).cloned().unwrap_or_else(|| scale.zeros_like().cast(steps.dtype()));
            let steps = steps.permute(&order[..]);
            let [scale, zero] = [scale, &zero].map(|own| match block {
                Some(_) => own.permute(&order[..]),
                None => steps.along_axis(0, &own.flatten(0, -1)),
            });
            Ok([&steps, &scale, &zero].iter().all(|own| own.check().is_ok()).then_some(Weight {
                steps,
                scale,
                zero,
                block,
                bits,
            }))
        })
    }

    /// Its values as `f32`, exactly, in blocks that run through all its axes but the first. A small one is not worth that.
    pub fn in_blocks(&self) -> Result<Option<Tensor>> {
        suspended(|| {
            let shape = self.steps.dims();
            let (rows, depth) = (shape[0], shape[1..].iter().product());
            if !Blocked::is_worthwhile(rows, depth) {
                return Ok(None);
            }
            let block = self.block.unwrap_or(depth);
            // A code has no sign.
            let middle = if self.steps.dtype() == DType::I8 { 1 << (self.bits - 1) } else { 0 };
            let unsigned = |own: &Tensor| own.cast(DType::U8) + middle;
            let per_block = |own: &Tensor| own.flatten(1, -1).expand((rows, depth.div_ceil(block)));
            let (codes, zeros) = (unsigned(&self.steps).to_vec::<u8>()?, per_block(&unsigned(&self.zero)).to_vec()?);
            let scales = per_block(&self.scale.cast(DType::F32)).to_vec()?;
            let matrix =
                affine_matrix([rows, depth], self.bits, block, &scales, &zeros, |row, at| codes[row * depth + at])?;
            Ok(Some(matrix.reshape(shape)))
        })
    }

    /// The node's other operand as integers, with what the sums of their products are to be multiplied by for each result.
    pub fn integer_input(&self, call: &Call<'_>) -> Result<Option<(Shifted, Tensor)>> {
        let (Some(steps), Some(scale)) = (call.optional(INPUT_PARTS)?, call.optional(INPUT_PARTS + 1)?) else {
            return Ok(None);
        };
        let has_bytes = matches!(steps.dtype(), DType::U8 | DType::I8);
        if !has_bytes || scale.numel().known() != Some(1) || self.block.is_some() {
            return Ok(None);
        }
        let zero = call.optional(INPUT_PARTS + 2)?.map(|zero| on_constants(&[&zero], || zero.reshape(())));
        let scale = scale.reshape(()).cast(DType::F32) * self.scale.flatten(0, -1).cast(DType::F32);
        Ok(Some((Shifted::new(steps, zero)?, scale)))
    }

    /// Its integers, with their axes in another `order`.
    pub fn integers(&self, order: &[usize]) -> Result<Shifted> {
        suspended(|| {
            let zero = self.zero.permute(order);
            Shifted::new(self.steps.permute(order), Some(if order.len() == 2 { zero.flatten(0, -1) } else { zero }))
        })
    }
}

/// The product of `x` and a node's second input. `turned` says whether `x` is the transpose of the first input, and whether
/// the second has a row for each result. `None` means that there is no faster way than to multiply those.
pub(super) fn product(call: &Call<'_>, x: &Tensor, turned: [bool; 2]) -> Result<Option<Tensor>> {
    let order = |rank| (rank == 2).then(|| if turned[1] { vec![0, 1] } else { vec![1, 0] });
    let Some(weight) = Weight::of(call, order)? else { return Ok(None) };
    if !turned[0]
        && let Some((input, scale)) = weight.integer_input(call)?
    {
        return Ok(Some((input.matmul(&weight.integers(&[1, 0])?).cast(DType::F32) * scale).cast(x.dtype())));
    }
    let declared = call.tensor(1)?.dtype();
    Ok(weight.in_blocks()?.map(|weight| x.linear(&weight.cast(declared).cast(x.dtype()), None)))
}

/// Likewise for a convolution, with its bias.
pub(super) fn convolution(call: &Call<'_>) -> Result<Option<Tensor>> {
    let channels_last = |rank: usize| (rank > 2).then(|| [0].into_iter().chain(2..rank).chain([1]).collect());
    let Some(weight) = Weight::of(call, channels_last)? else { return Ok(None) };
    let (x, bias, rank) = (call.tensor(0)?, call.optional(2)?, weight.steps.rank());
    let channels_second: Vec<usize> = [0, rank - 1].into_iter().chain(1..rank - 1).collect();
    if let Some((input, scale)) = weight.integer_input(call)? {
        let sums = input.convolve(call, &weight.integers(&channels_second)?)?.cast(DType::F32);
        let scaled = (&sums * sums.along_axis(1, &scale)).cast(x.dtype());
        return Ok(Some(bias.map_or(scaled.clone(), |bias| &scaled + scaled.along_axis(1, &bias))));
    }
    let kernels = weight.in_blocks()?.map(|kernels| kernels.permute(channels_second).cast(x.dtype()));
    kernels.map(|kernels| super::windows::convolution(call, &x, &kernels, bias.as_ref())).transpose()
}

/// A node's first input, in blocks if its rows are to be looked up.
pub(super) fn table(call: &Call<'_>) -> Result<Tensor> {
    let (table, is_by_rows) = (call.of_rank(0, 1..=usize::MAX)?, call.get_or("axis", 0i64)? == 0);
    let weight = Weight::of(call, |rank| (rank == 2 && is_by_rows).then(|| vec![0, 1]))?;
    Ok(weight
        .map(|own| own.in_blocks())
        .transpose()?
        .flatten()
        .map_or(table.clone(), |blocks| blocks.cast(table.dtype())))
}

/// The matrix whose elements are `scale * (code - zero)`, with a scale and a zero point for each `block` of each row. A block
/// is whole runs, or a whole row.
pub(super) fn affine_matrix(
    [rows, depth]: [usize; 2],
    bits: u32,
    block: usize,
    scales: &[f32],
    zeros: &[u8],
    code: impl Fn(usize, usize) -> u8 + Sync,
) -> Result<Tensor> {
    let blocked =
        Blocked { quantization: if bits <= 4 { Quantization::Affine4 } else { Quantization::Affine8 }, rows, depth };
    let words = blocked.encode(|row, first, writer| {
        let layout = writer.layout;
        for (run, start) in (first..depth.min(first + layout.block)).step_by(RUN).enumerate() {
            let group = row * depth.div_ceil(block) + start / block;
            writer.set(layout.scale.float, run, scales[group].to_bits());
            writer.set(layout.zero_point.expect("both layouts have them"), run, zeros[group].into());
            writer
                .set_codes(run, &std::array::from_fn(|at| if start + at < depth { code(row, start + at) } else { 0 }));
        }
        Ok(())
    })?;
    Ok(Quantized::new(blocked, Tensor::real(words), vec![rows, depth]).into())
}
