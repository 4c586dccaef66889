//! Fourier transforms of more and longer lengths than the table has, against the sums that define them.

use std::f64::consts::TAU;

use tracekiln::prelude::*;

use crate::common::{fails, random};

/// One frequency of `[length, 2]`.
fn by_definition(pairs: &[f64], frequency: usize) -> [f64; 2] {
    let length = pairs.len() / 2;
    pairs.chunks(2).enumerate().fold([0.0; 2], |[re, im], (time, x)| {
        let (sin, cos) = (-TAU * (time * frequency % length) as f64 / length as f64).sin_cos();
        [re + x[0] * cos - x[1] * sin, im + x[0] * sin + x[1] * cos]
    })
}

#[test]
fn every_kind_of_length_is_accurate_and_comes_back() -> Result<()> {
    // The longer ones are a power of two, three stages, a prime, a small factor of a prime, and two large primes.
    for length in (1..=140).chain([400, 1024, 5000, 1009, 3 * 211, 67 * 71]) {
        let x = random(&[length, 2], length as u64);
        let pairs = x.cast(DType::F64).to_vec::<f64>()?;
        for (dtype, tolerance) in [(DType::F32, 3e-6), (DType::F64, 1e-13)] {
            let x = x.cast(dtype);
            let spectrum = x.fft(0);
            let got = spectrum.cast(DType::F64).to_vec::<f64>()?;
            for frequency in (0..length).step_by(length / 16 + 1).chain([length - 1]) {
                let [re, im] = by_definition(&pairs, frequency);
                let error = (got[2 * frequency] - re).hypot(got[2 * frequency + 1] - im) / (length as f64).sqrt();
                assert!(error < tolerance, "frequency {frequency} of {length} in {dtype} is off by {error}");
            }
            let real = x.select(1, 0);
            assert!(spectrum.ifft(0).allclose(&x, 0.0, tolerance)?, "ifft of {length} in {dtype}");
            assert!(real.rfft(0).irfft(length, 0).allclose(&real, 0.0, tolerance)?, "irfft of {length} in {dtype}");
        }
    }
    Ok(())
}

#[test]
fn the_ends_of_a_real_signals_spectrum_have_a_phase_of_0_or_pi() -> Result<()> {
    for length in [6, 90, 134] {
        let imaginary = random(&[length], 0).rfft(0).select(1, 1).to_vec::<f32>()?;
        assert_eq!([imaginary[0], imaginary[length / 2]].map(f32::to_bits), [0; 2]);
    }
    Ok(())
}

#[test]
fn one_spectrogram_serves_every_batch_and_length() -> Result<()> {
    let window = Tensor::hann_window(400, true, DType::F32);
    let spectrogram = |x: &Tensor| x.stft(400, StftOptions::new().hop_length(160).window(&window));
    let example = Tensor::fake((Dim::dynamic("batch", 0..=8), Dim::dynamic("length", 201..=16000)), DType::F32);
    let f = compile(spectrogram).aot_compile(&example)?;
    for [batch, length] in [[1, 201], [2, 1600], [3, 799], [0, 500]] {
        let x = random(&[batch, length], 0);
        let got: Tensor = f.call(&x)?;
        assert_eq!(got.dims(), [batch, 201, length / 160 + 1, 2]);
        assert!(got.allclose(&spectrogram(&x), 1e-5, 1e-4)?);
    }
    Ok(())
}

#[test]
fn a_mistake_is_named() {
    let x = [random(&[4, 3], 0)];
    fails(|x| x[0].fft(0), &x, ErrorKind::Shape, &["[4, 3] is not complex", "fourier.rs"]);
    fails(|x| x[0].narrow(1, 0, 2).ifft(1), &x, ErrorKind::Shape, &["no axis 1"]);
    fails(|x| x[0].stft(8, StftOptions::new().center(false)), &x, ErrorKind::Shape, &["frame of 8", "[4, 3]"]);
}
