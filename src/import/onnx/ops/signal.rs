//! Fourier transforms, windows and mel filters.

use std::f64::consts::TAU;

use super::{Call, Operator, one};
use crate::base::{DType, Result, bail, ensure};
use crate::tensor::{Dim, Tensor, resolve_axis};

const WINDOW: &str = "output_datatype periodic";

pub(super) const OPERATORS: &[Operator] = &[
    one("DFT", 3, "axis inverse onesided", dft),
    one("STFT", 4, "onesided", stft),
    one("HannWindow", 1, WINDOW, |call| window(call, [0.5, 0.5, 0.0])),
    one("BlackmanWindow", 1, WINDOW, |call| window(call, [0.42, 0.5, 0.08])),
    one("HammingWindow", 1, "alpha beta output_datatype periodic", |call| match call.opset() {
        ..29 => window(call, [25.0 / 46.0, 21.0 / 46.0, 0.0]),
        _ => window(call, [call.get_or("alpha", 0.54)?, call.get_or("beta", 0.46)?, 0.0]),
    }),
    one("MelWeightMatrix", 5, "output_datatype", mel_weights),
];

/// `x` has one or two numbers in its last axis: it is real or complex.
fn transformed(x: &Tensor, axis: usize, is_inverse: bool, is_one_sided: bool) -> Result<Tensor> {
    let pairs = match x.size(-1).get()? {
        1 if is_one_sided && !is_inverse => return Ok(x.select(-1, 0).rfft(axis)),
        1 => x.pad([0, 1], 0),
        2 => x.clone(),
        parts => bail!(Shape, "the last axis of a signal has 1 or 2 numbers, not {parts}"),
    };
    let y = if is_inverse { pairs.ifft(axis) } else { pairs.fft(axis) };
    Ok(if is_one_sided { y.narrow(axis, 0, x.size(axis) / 2 + 1) } else { y })
}

fn dft(call: &Call<'_>) -> Result<Tensor> {
    let x = call.of_rank(0, 2..=usize::MAX)?;
    let axis =
        if call.has(2) { call.integer(2)? } else { call.get_or("axis", if call.opset() < 20 { 1 } else { -2 })? };
    let axis = resolve_axis(axis, x.rank())?;
    ensure!(axis + 1 < x.rank(), Shape, "the last axis holds the parts of a number, and cannot be transformed");
    let length = call.has(1).then(|| call.integer(1).map(Dim::from)).transpose()?;
    let (is_inverse, is_one_sided) = (call.flag("inverse")?, call.flag("onesided")?);
    if is_inverse && is_one_sided {
        return Ok(x.irfft(length.unwrap_or((x.size(axis) - 1) * 2), axis).unsqueeze(-1));
    }
    let growth = length.map_or(0.into(), |length| length - x.size(axis));
    transformed(
        &x.pad(super::shape::margins(x.rank(), [(axis, [0.into(), growth])]), 0),
        axis,
        is_inverse,
        is_one_sided,
    )
}

fn stft(call: &Call<'_>) -> Result<Tensor> {
    let (signal, window) = (call.of_rank(0, 2..=3)?, call.optional(2)?);
    let signal = if signal.rank() == 2 { signal.unsqueeze(2) } else { signal };
    let length = match &window {
        Some(window) => window.size(0),
        None if call.has(3) => call.integer(3)?.into(),
        None => signal.size(1),
    };
    let frames = signal.unfold(1, length, Dim::from(call.integer(1)?).get()?).transpose(2, 3);
    let frames = window.map_or(frames.clone(), |window| frames * window.unsqueeze(1));
    transformed(&frames, 2, false, call.get_or("onesided", true)?)
}

/// A sum of cosines with alternating signs.
fn window(call: &Call<'_>, [constant, first, second]: [f64; 3]) -> Result<Tensor> {
    let size = call.length(0)?;
    let angle =
        Tensor::arange(0, size, DType::F64) * TAU / if call.get_or("periodic", true)? { size } else { size - 1 };
    Ok((constant - angle.cos() * first + (angle * 2.0).cos() * second)
        .cast(call.dtype_or("output_datatype", DType::F32)?))
}

/// `[frequencies, filters]`: triangles whose corners are evenly spaced in mels, and rounded down to a frequency.
fn mel_weights(call: &Call<'_>) -> Result<Tensor> {
    let (filters, length) = (call.length(0)?, call.length(1)?);
    let [_, _, rate, lowest, highest] = call.tensors()?.map(|number| number.reshape(()).cast(DType::F64));
    let [lowest, highest] = [lowest, highest].map(|hertz| (hertz / 700.0 + 1.0).log10() * 2595.0);
    let mels = Tensor::arange(0, filters + 2, DType::F64) * ((highest - &lowest) / (filters + 2)) + lowest;
    let corners = ((Tensor::scalar(10.0f64).pow(mels / 2595.0) - 1.0) * 700.0 * (length + 1) / rate).floor();
    let [left, peak, right] = [0, 1, 2].map(|first| corners.narrow(0, first, filters));
    let bin = Tensor::arange(0, length / 2 + 1, DType::F64).unsqueeze(1);
    let slope = bin.lt(&peak).where_cond((&bin - &left) / (&peak - left), (&right - &bin) / (right - &peak));
    let weights = bin.eq(peak).where_cond(1.0, slope.clamp_min(0.0));
    Ok(weights.cast(call.dtype_or("output_datatype", DType::F32)?))
}
