//! Quantized operators. Products of integers are summed exactly, as `i32`.

use super::dequantized::affine_matrix;
use super::integer::{Shifted, on_constants};
use super::products::turned;
use super::windows::{CONVOLUTION, average};
use super::{ANY, Call, Operator, Value, one, several, values};
use crate::base::{Blocked, DType, RUN, Result, bail, ensure};
use crate::import::onnx::element::Element;
use crate::tensor::trace::{is_compiling, suspended};
use crate::tensor::{Tensor, resolve_axis};

const QUANTIZE: &str = "axis block_size output_dtype precision saturate";
const DEQUANTIZE: &str = "axis block_size output_dtype";

pub(super) const OPERATORS: &[Operator] = &[
    several("QuantizeLinear", 3, QUANTIZE, quantize),
    several("QuantizeLinear", 3, QUANTIZE, quantize).contrib(),
    one("DequantizeLinear", 3, DEQUANTIZE, dequantize),
    one("DequantizeLinear", 3, DEQUANTIZE, dequantize).contrib(),
    several("DynamicQuantizeLinear", 1, "", |call| values(dynamically_quantized(&call.tensor(0)?))),
    one("MatMulInteger", 4, "", |call| Ok(by_rows(call, 0, 2)?.matmul(&Shifted::by_columns(call, 1, 3)?))),
    one("ConvInteger", 4, CONVOLUTION, |call| {
        Shifted::by_columns(call, 0, 2)?.convolve(call, &Shifted::along(call, 1, 3, 0)?)
    }),
    one("QLinearMatMul", 8, "", |call| {
        let sums = by_rows(call, 0, 2)?.matmul(&Shifted::by_columns(call, 3, 5)?);
        requantized(call, &sums, for_rows(&call.tensor(1)?).cast(DType::F32) * call.tensor(4)?.cast(DType::F32), 6)
    }),
    one("QLinearConv", 9, CONVOLUTION, |call| {
        let sums = Shifted::by_columns(call, 0, 2)?.convolve(call, &Shifted::along(call, 3, 5, 0)?)?;
        let sums = call.optional(8)?.map_or(sums.clone(), |bias| &sums + sums.along_axis(1, &bias));
        requantized(call, &sums, call.tensor(1)? * sums.along_axis(1, &call.tensor(4)?), 6)
    }),
    one("QGemm", 9, "alpha transA transB", gemm).contrib(),
    one("MatMulIntegerToFloat", 7, "", |call| {
        let sums = by_rows(call, 0, 4)?.matmul(&Shifted::by_columns(call, 1, 5)?);
        as_floats(call, &sums, for_rows(&call.tensor(2)?) * call.tensor(3)?, 6)
    })
    .contrib(),
    one("DynamicQuantizeMatMul", 5, "", |call| {
        let [a, scale, zero] = dynamically_quantized(&call.tensor(0)?);
        let sums = Shifted::new(a, Some(zero))?.matmul(&Shifted::by_columns(call, 1, 3)?);
        as_floats(call, &sums, scale * call.tensor(2)?, 4)
    })
    .contrib(),
    one("MatMulNBits", 6, "K N accuracy_level bits block_size weight_prepacked", narrow_product).contrib(),
    one("QLinearAdd", 8, "", |call| on_real_values(call, real(call, 0)? + real(call, 3)?, 6)).contrib(),
    one("QLinearMul", 8, "", |call| on_real_values(call, real(call, 0)? * real(call, 3)?, 6)).contrib(),
    one("QLinearSigmoid", 5, "", |call| on_real_values(call, real(call, 0)?.sigmoid(), 3)).contrib(),
    one("QLinearLeakyRelu", 5, "alpha", |call| {
        on_real_values(call, real(call, 0)?.leaky_relu(call.get_or("alpha", 0.01)?), 3)
    })
    .contrib(),
    one("QLinearConcat", ANY, "axis", |call| {
        let parts = (2..call.inputs.len()).step_by(3).map(|number| real(call, number)).collect::<Result<Vec<_>>>()?;
        let steps = Tensor::cat(&parts, call.get::<i64>("axis")?) / call.tensor(0)?;
        saturated(&steps, call.optional(1)?, call.value(1)?.element()?)
    })
    .contrib(),
    one("QLinearSoftmax", 5, "axis opset", softmax).contrib(),
    one(
        "QLinearAveragePool",
        5,
        "auto_pad ceil_mode channels_last count_include_pad dilations kernel_shape pads strides",
        |call| {
            call.only_default("channels_last", false)?;
            on_real_values(call, average(call, &real(call, 0)?)?, 3)
        },
    )
    .contrib(),
    one("QLinearGlobalAveragePool", 5, "channels_last", |call| {
        call.only_default("channels_last", false)?;
        let x = real(call, 0)?;
        on_real_values(call, x.mean_keepdim((2..x.rank()).collect::<Vec<_>>()), 3)
    })
    .contrib(),
];

/// The scale or the zero point in the input `number`, shaped to broadcast against `x`.
fn parameter(call: &Call<'_>, number: usize, x: &Tensor) -> Result<Tensor> {
    let (own, block) = (call.tensor(number)?, call.get_or("block_size", 0usize)?);
    if own.numel().known() == Some(1) {
        return Ok(own.reshape(()));
    }
    let axis = resolve_axis(call.get_or("axis", 1i64)?, x.rank())?;
    Ok(if block == 0 {
        x.along_axis(axis, &own)
    } else {
        own.repeat_interleave(block, axis).narrow(axis, 0, x.size(axis))
    })
}

/// `steps`, rounded with ties to even, moved by `zero`, and saturated to `element`.
fn saturated(steps: &Tensor, zero: Option<Tensor>, element: Element) -> Result<Tensor> {
    let Some((least, greatest)) = element.integer_range() else {
        bail!(Unsupported, "quantizing to {element} is not supported")
    };
    let rounded = steps.cast(steps.dtype().widened()).round();
    let moved = zero.map_or(rounded.clone(), |zero| &rounded + zero.cast(rounded.dtype()));
    Ok(moved.clamp(least, greatest).cast(element.dtype()))
}

fn quantize(call: &Call<'_>) -> Result<Vec<Value>> {
    let x = call.tensor(0)?;
    let scale = parameter(call, 1, &x)?;
    let working = call.dtype_or("precision", if scale.dtype().is_float() { scale.dtype() } else { DType::F64 })?;
    let (zero, element) = match call.has(2) {
        true => (Some(parameter(call, 2, &x)?), call.value(2)?.element()?),
        false => (None, call.element("output_dtype")?.unwrap_or(Element::Native(DType::U8))),
    };
    Ok(vec![Value::of(saturated(&(x.cast(working) / scale.cast(working)), zero, element)?, element)])
}

fn dequantize(call: &Call<'_>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let (scale, exact) = (parameter(call, 1, &x)?, if x.dtype().is_float() { DType::F32 } else { DType::I32 });
    let steps = if call.has(2) { x.cast(exact) - parameter(call, 2, &x)?.cast(exact) } else { x };
    Ok((steps.cast(DType::F32) * scale.cast(DType::F32)).cast(call.dtype_or("output_dtype", scale.dtype())?))
}

/// `x` as `u8` over its own range and 0, with the scale and the zero point.
fn dynamically_quantized(x: &Tensor) -> [Tensor; 3] {
    // Those of each row can be found by the kernel that computes the rows, while it has them.
    let (lows, highs) = if x.rank() > 1 { (x.amin(-1), x.amax(-1)) } else { (x.clone(), x.clone()) };
    let (least, greatest) = (lows.amin(..).clamp_max(0), highs.amax(..).clamp_min(0));
    let scale = greatest.eq(&least).where_cond(1.0, (greatest - &least) / 255.0);
    let zero = (-least / &scale).clamp(0, 255).round();
    [((x / &scale).round() + &zero).clamp(0, 255).cast(DType::U8), scale, zero.cast(DType::U8)]
}

/// The input `number` less the input `zero`, which is one number or one for each row.
fn by_rows(call: &Call<'_>, number: usize, zero: usize) -> Result<Shifted> {
    Shifted::new(call.tensor(number)?, call.optional(zero)?.map(|zero| on_constants(&[&zero], || for_rows(&zero))))
}

fn for_rows(parameter: &Tensor) -> Tensor {
    match parameter.rank() {
        _ if parameter.numel().known() == Some(1) => parameter.reshape(()),
        1 => parameter.unsqueeze(1),
        _ => parameter.clone(),
    }
}

/// `sums` in steps of `scale`, quantized by the scale in the input `output` and the zero point after it.
fn requantized(call: &Call<'_>, sums: &Tensor, scale: Tensor, output: usize) -> Result<Tensor> {
    let steps = sums.cast(DType::F32) * (scale / call.tensor(output)?.cast(DType::F32));
    saturated(&steps, Some(call.tensor(output + 1)?), call.value(output + 1)?.element()?)
}

pub(super) fn as_floats(call: &Call<'_>, sums: &Tensor, scale: Tensor, bias: usize) -> Result<Tensor> {
    let y = (sums.cast(DType::F32) * &scale).cast(scale.dtype());
    Ok(call.optional(bias)?.map_or(y.clone(), |bias| y + bias))
}

fn gemm(call: &Call<'_>) -> Result<Tensor> {
    let (a, b) = (turned(call, "transA", &call.tensor(0)?)?, call.tensor(3)?);
    let b = on_constants(&[&b], || turned(call, "transB", &b))?;
    let sums = Shifted::new(a, call.optional(2)?)?.matmul(&Shifted::new(b, Some(call.tensor(5)?))?);
    let sums = call.optional(6)?.map_or(sums.clone(), |bias| sums + bias);
    let scale = call.tensor(1)? * call.tensor(4)? * call.get_or("alpha", 1.0)?;
    if call.has(7) { requantized(call, &sums, scale, 7) } else { Ok(sums.cast(DType::F32) * scale) }
}

/// What the input `number` stands for, by the scale and the zero point that follow it.
fn real(call: &Call<'_>, number: usize) -> Result<Tensor> {
    Ok(Shifted::by_columns(call, number, number + 2)?.centered().cast(DType::F32) * call.tensor(number + 1)?)
}

fn on_real_values(call: &Call<'_>, result: Tensor, output: usize) -> Result<Tensor> {
    saturated(&(result / call.tensor(output)?), call.optional(output + 1)?, call.value(0)?.element()?)
}

fn softmax(call: &Call<'_>) -> Result<Tensor> {
    let (x, axis) = (real(call, 0)?, call.get_or("axis", -1i64)?);
    let y = if call.get::<i64>("opset")? < 13 {
        x.flatten(axis, -1).softmax(-1).reshape(x.shape())
    } else {
        x.softmax(axis)
    };
    // ONNX Runtime gives 1 a whole number of steps.
    saturated(&(y * call.tensor(3)?.reciprocal().floor()), call.optional(4)?, call.value(0)?.element()?)
}

/// A product with a weight of `[N, K]` in blocks of a few bits, each with a scale and a zero point.
fn narrow_product(call: &Call<'_>) -> Result<Tensor> {
    call.only_default("weight_prepacked", false)?;
    ensure!(!call.has(4), Unsupported, "weights in the order of g_idx are not supported");
    let (depth, width, bits) = (call.get::<usize>("K")?, call.get::<usize>("N")?, call.get_or("bits", 4usize)?);
    ensure!([2, 4, 8].contains(&bits), Unsupported, "weights of {bits} bits are not supported");
    let (x, block) = (call.tensor(0)?, call.get::<usize>("block_size")?.max(1));
    let blocks = depth.div_ceil(block);
    // Each row of bytes becomes a row of the numbers in them, the first from the lowest bits.
    let unpacked = |bytes: Tensor| {
        let shifts = Tensor::arange(0, 8 / bits, DType::U8) * bits;
        ((bytes.reshape((width, -1, 1)) >> shifts) & ((1 << bits) - 1)).flatten(1, 2).cast(DType::F32)
    };
    let zeros = || -> Result<Tensor> {
        Ok(match call.optional(3)? {
            Some(zeros) if zeros.dtype() == DType::U8 => unpacked(zeros).narrow(1, 0, blocks).unsqueeze(2),
            Some(zeros) => zeros.reshape((width, blocks, 1)).cast(DType::F32),
            None => Tensor::full((), 1 << (bits - 1), DType::F32),
        })
    };
    let is_constant = |number: usize| call.value(number).map_or(true, |value| value.constant().is_some());
    let has_whole_zeros = call.optional(3)?.is_none_or(|zeros| zeros.dtype() == DType::U8);
    let is_suited = block.is_multiple_of(RUN) && has_whole_zeros && Blocked::is_worthwhile(width, depth);
    if is_compiling() && is_suited && (1..=3).all(is_constant) {
        let weight = suspended(|| {
            let row_bytes = blocks * block * bits / 8;
            let bytes = call.tensor(1)?.reshape((width, row_bytes));
            let (bytes, scales) = (bytes.as_slice::<u8>()?, call.tensor(2)?.reshape((width, blocks)).cast(DType::F32));
            let zeros = zeros()?.expand((width, blocks, 1)).cast(DType::U8).to_vec()?;
            let code = |row: usize, at: usize| {
                bytes[row * row_bytes + at * bits / 8] >> (at * bits % 8) & u8::MAX >> (8 - bits)
            };
            affine_matrix([width, depth], bits as u32, block, scales.as_slice()?, &zeros, code)
        })?;
        return Ok(x.linear(&weight.cast(x.dtype()), call.optional(5)?.as_ref()));
    }
    let steps = unpacked(call.tensor(1)?).reshape((width, blocks, block)) - zeros()?;
    let weight = (steps * call.tensor(2)?.reshape((width, blocks, 1))).flatten(1, 2).narrow(1, 0, depth);
    Ok(x.linear(&weight.cast(x.dtype()), call.optional(5)?.as_ref()))
}
