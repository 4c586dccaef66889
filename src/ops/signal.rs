//! Window functions, and the short-time Fourier transform.

use std::f64::consts::TAU;

use super::check::at_most;
use super::options::StftOptions;
use crate::base::{DType, Result, ensure};
use crate::tensor::{Dim, Tensor, op};

/// Signals. A `periodic` window is the symmetric one of `length + 1` without its last element, as spectra need.
impl Tensor {
    /// The Hann window, a raised cosine.
    #[must_use]
    #[track_caller]
    pub fn hann_window(length: impl Into<Dim>, periodic: bool, dtype: DType) -> Tensor {
        op("hann_window", || window(length.into(), periodic, dtype, |angle| 0.5 - angle.cos() * 0.5))
    }

    /// The Hamming window, with the coefficients 0.54 and 0.46.
    #[must_use]
    #[track_caller]
    pub fn hamming_window(length: impl Into<Dim>, periodic: bool, dtype: DType) -> Tensor {
        op("hamming_window", || window(length.into(), periodic, dtype, |angle| 0.54 - angle.cos() * 0.46))
    }

    /// The Blackman window, with the coefficients 0.42, 0.5 and 0.08.
    #[must_use]
    #[track_caller]
    pub fn blackman_window(length: impl Into<Dim>, periodic: bool, dtype: DType) -> Tensor {
        op("blackman_window", || {
            window(length.into(), periodic, dtype, |angle| 0.42 - angle.cos() * 0.5 + (angle * 2.0).cos() * 0.08)
        })
    }

    /// The spectrum of each frame of `n_fft` samples, in a real signal of `[length]` or `[batch, length]`. The result is
    /// `[batch, frequencies, frames, 2]`, or that with no batch: `torch.stft` with `return_complex=False`.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let options = StftOptions::new().hop_length(160).window(&Tensor::hann_window(400, true, DType::F32));
    /// assert_eq!(Tensor::randn([1600], DType::F32, 0).stft(400, options).dims(), [201, 11, 2]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn stft(&self, n_fft: usize, options: StftOptions) -> Tensor {
        op("stft", || {
            let mut dtype = self.floats_only()?.of_rank("the signal", 1..=2)?.dtype();
            let hop = options.hop_length.unwrap_or(n_fft / 4);
            ensure!(n_fft > 0 && hop > 0, Argument, "n_fft is {n_fft} and hop_length is {hop}, but neither may be 0");
            let signal = if options.center { self.pad([n_fft / 2; 2], options.pad_mode) } else { self.clone() };
            signal.check()?;
            ensure!(at_most(n_fft, signal.size(-1))?, Shape, "a frame of {n_fft} does not fit in {}", self.shown());
            let mut frames = signal.cast(dtype.widened()).unfold(-1, n_fft, hop);
            if let Some(window) = &options.window {
                let length = window.of_rank("the window", 1..=1)?.size(0);
                let fits = at_most(1, length)? && at_most(length, n_fft)?;
                ensure!(fits, Shape, "the window {} does not have from 1 to {n_fft} elements", window.shown());
                let margins = n_fft - length;
                frames *= window.pad([margins / 2, margins - margins / 2], 0);
                dtype = dtype.promote(window.dtype());
            }
            let spectra = if options.onesided { frames.rfft(-1) } else { frames.unsqueeze(-1).pad([0, 1], 0).fft(-1) };
            let spectra = if options.normalized { spectra / (n_fft as f64).sqrt() } else { spectra };
            Ok(spectra.transpose(-3, -2).cast(dtype))
        })
    }
}

/// `shape` of the angles that go once around the circle, worked in `f64`.
fn window(length: Dim, periodic: bool, dtype: DType, shape: impl FnOnce(&Tensor) -> Tensor) -> Result<Tensor> {
    ensure!(dtype.is_float(), DType, "a window is of floats, not of {dtype}");
    ensure!(at_most(0, length)?, Argument, "the length {length} is negative");
    let period = if periodic { length } else { length - 1 };
    let angles = Tensor::arange(0, length, DType::F64) * TAU / period.max(1);
    // As in PyTorch, a window of one element passes it unchanged.
    Ok(Tensor::full((), length, DType::I64).eq(1).where_cond(1, shape(&angles)).cast(dtype))
}
