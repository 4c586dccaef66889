//! Discrete Fourier transforms, as matrix products.
//!
//! A short transform is one product with its dense matrix. A longer one is split into short ones, after Cooley and
//! Tukey. One with no small factor becomes a convolution of a length that has them, after Bluestein.
//!
//! In between, signals are *planes*: `[rows, 2, length]`, with a row's real parts before its imaginary ones, so that
//! the innermost loops run along the signal. Real signals have only the first plane.

use std::f64::consts::FRAC_PI_2;

use super::check::{at_most, equal};
use crate::base::{Result, ensure, reserve};
use crate::tensor::{Axis, Dim, Tensor, op, resolve_axis};

/// The longest transform that is one product.
const LONGEST_DENSE: usize = 64;

/// Fourier transforms, in `O(n log n)` for every length. A complex tensor is a real one with a last axis of 2, as
/// `torch.view_as_real` gives, and `axis` does not count that one.
///
/// In a trace, the length of the transform is fixed, and every other size may be dynamic. Halves are worked in `f32`.
/// The work is matrix products, so a lower [`Precision`](crate::Precision) applies to it.
impl Tensor {
    /// The discrete Fourier transform of complex numbers along `axis`.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let x = Tensor::from_vec(vec![1f32, 0.0, 0.0, 1.0], [2, 2]); // 1 and i
    /// assert_eq!(x.fft(0).to_vec::<f32>()?, [1.0, 1.0, 1.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn fft(&self, axis: impl Axis) -> Tensor {
        op("fft", || {
            let axis = self.complex_axis(axis)?;
            self.through_planes(axis, |x| transform(&x, Direction::Forward))
        })
    }

    /// The inverse of [`fft`](Tensor::fft), which divides by the length.
    #[must_use]
    #[track_caller]
    pub fn ifft(&self, axis: impl Axis) -> Tensor {
        op("ifft", || {
            let axis = self.complex_axis(axis)?;
            self.through_planes(axis, |x| Ok(transform(&x, Direction::Inverse)? / x.size(2)))
        })
    }

    /// The first `n / 2 + 1` frequencies of `n` real numbers along `axis`, as complex numbers. The others mirror them.
    /// Integers become `f32`.
    #[must_use]
    #[track_caller]
    pub fn rfft(&self, axis: impl Axis) -> Tensor {
        op("rfft", || {
            let (axis, _) = self.axis_and_size(axis)?;
            self.unsqueeze(-1).through_planes(axis, |x| {
                let length = length_of(x.size(2))?;
                Ok(real_at_the_ends(&first_frequencies(&x, length / 2 + 1, Direction::Forward)?, length))
            })
        })
    }

    /// The inverse of [`rfft`](Tensor::rfft): `n` real numbers along `axis`. The frequencies are first cut to
    /// `n / 2 + 1`, or filled up with zeros. An imaginary part that no real signal has is ignored.
    #[must_use]
    #[track_caller]
    pub fn irfft(&self, n: impl Into<Dim>, axis: impl Axis) -> Tensor {
        op("irfft", || {
            let (axis, length) = (self.complex_axis(axis)?, length_of(n.into())?);
            let signal = self.through_planes(axis, |x| {
                let count = length / 2 + 1;
                let half = real_at_the_ends(&x.pad([0.into(), count - x.size(2)], 0), length);
                // A frequency and its mirror image add the same to the real part, so one of them counts twice.
                let shares = is_its_own_mirror(length).where_cond(1, 2).cast(x.dtype());
                let whole = (half * shares).pad([0, length - count], 0);
                Ok(transform(&whole, Direction::Inverse)?.narrow(1, 0, 1) / length)
            })?;
            Ok(signal.squeeze(-1))
        })
    }

    /// Resolves an axis of a complex tensor.
    fn complex_axis(&self, axis: impl Axis) -> Result<usize> {
        let is_complex = self.floats_only()?.rank() >= 2 && equal(self.size(-1), 2)?;
        ensure!(is_complex, Shape, "{} is not complex numbers, which need an axis and then one of 2", self.shown());
        resolve_axis(axis, self.rank() - 1)
    }

    /// Applies `f` to the signals along `axis`, as planes. The last axis has the parts of each number, here and in the
    /// result.
    fn through_planes(&self, axis: usize, f: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
        self.in_working_precision(|x| {
            let x = x.movedim(axis, -1);
            x.check()?;
            let others = &x.shape()[..x.rank() - 2];
            let planes = f(x.unsqueeze(0).flatten(0, -3))?;
            planes.check()?;
            Ok(planes.reshape([others, &planes.shape()[1..]].concat()).movedim(-1, axis))
        })
    }
}

/// The length of a transform, as a number.
fn length_of(length: Dim) -> Result<usize> {
    ensure!(at_most(1, length)?, Shape, "a transform needs at least one number, not {length}");
    length.get()
}

/// For each of the first `length / 2 + 1` frequencies, whether it is the constant or the alternating one.
fn is_its_own_mirror(length: usize) -> Tensor {
    let frequencies = Tensor::positions(length / 2 + 1);
    frequencies.eq(0) | (frequencies * 2).eq(length)
}

/// Sets the imaginary parts that are 0 for every real signal to exactly that. The sign of a rounding error there
/// would move a phase from π to -π.
fn real_at_the_ends(half: &Tensor, length: usize) -> Tensor {
    (half.positions_on(1).eq(1) & is_its_own_mirror(length)).where_cond(0, half)
}

#[derive(Clone, Copy)]
enum Direction {
    Forward,
    /// With no division by the length.
    Inverse,
}

/// The transform of each row of planes.
fn transform(x: &Tensor, direction: Direction) -> Result<Tensor> {
    x.check()?;
    first_frequencies(x, length_of(x.size(2))?, direction)
}

/// So many numbers from the start of each row's transform.
fn first_frequencies(x: &Tensor, count: usize, direction: Direction) -> Result<Tensor> {
    x.check()?;
    let length = length_of(x.size(2))?;
    if length <= LONGEST_DENSE {
        return dense(x, length, count, direction);
    }
    let spectrum = match (2..=LONGEST_DENSE.min(length.isqrt())).rfind(|&radix| length.is_multiple_of(radix)) {
        Some(radix) => cooley_tukey(x, radix, length / radix, count, direction),
        None => bluestein(x, length, direction),
    };
    Ok(spectrum?.narrow(2, 0, count))
}

fn dense(x: &Tensor, length: usize, count: usize, direction: Direction) -> Result<Tensor> {
    let roots: Vec<Complex> = (0..length).map(|step| Complex::root(step, length, direction)).collect();
    // An imaginary part adds `i` times what a real one does.
    let units = &[Complex::ONE, Complex::I][..x.size(1).get()?];
    let mut matrix = Vec::new();
    for &unit in units {
        for time in 0..length {
            let row = (0..count).map(|frequency| unit * roots[time * frequency % length]);
            matrix.extend(row.clone().map(|entry| entry.re).chain(row.map(|entry| entry.im)));
        }
    }
    let matrix = constant_for(x, matrix, &[units.len() * length, 2 * count]);
    Ok(x.flatten(1, 2).matmul(&matrix).unflatten(1, (2, count)))
}

/// With each signal as a matrix of `radix` by `rest`: the transforms of its columns, a twiddle, and those of its rows.
/// It gives at least `count` frequencies.
fn cooley_tukey(x: &Tensor, radix: usize, rest: usize, count: usize, direction: Direction) -> Result<Tensor> {
    let (rows, length) = (x.size(0), radix * rest);
    let twiddles = table(length, |at| Complex::root((at / radix) * (at % radix), length, direction))?;
    let columns = x.unflatten(2, (radix, rest)).permute([0, 3, 1, 2]).flatten(0, 1);
    let columns = transform(&columns, direction)?.unflatten(0, (rows, rest));
    let twiddled = times(&columns, &twiddles, &[rest, 1, radix])?;
    let spectra = first_frequencies(&twiddled.permute([0, 3, 2, 1]).flatten(0, 1), count.div_ceil(radix), direction)?;
    Ok(spectra.unflatten(0, (rows, radix)).permute([0, 2, 3, 1]).flatten(2, 3))
}

/// Since `2 j k = j² + k² - (k - j)²`, the transform is a convolution with a chirp, between two products with it.
fn bluestein(x: &Tensor, length: usize, direction: Direction) -> Result<Tensor> {
    let padded = (2 * length - 1).next_power_of_two();
    let square = |at: usize| ((at as u128).pow(2) % (2 * length) as u128) as usize;
    let chirp = table(length, |at| Complex::root(square(at), 2 * length, direction))?;
    // The convolution is circular, so negative distances lie at the end. It also takes on the inverse's division.
    let tap = |distance: usize| chirp.get(distance).map_or(Complex::ZERO, |own| own.conjugate().over(padded));
    let mut filter = table(padded, |at| tap(at.min(padded - at)))?;
    transform_in_place(&mut filter);

    let complex = x.pad([0.into(), 0.into(), 0.into(), 2 - x.size(1)], 0);
    let spectrum = transform(&times(&complex, &chirp, &[length])?.pad([0, padded - length], 0), Direction::Forward)?;
    let convolved = transform(&times(&spectrum, &filter, &[padded])?, Direction::Inverse)?;
    times(&convolved.narrow(2, 0, length), &chirp, &[length])
}

/// The product of planes, which lie along axis -2, with `factors` of this `shape`.
fn times(x: &Tensor, factors: &[Complex], shape: &[usize]) -> Result<Tensor> {
    let real = constant_for(x, table(factors.len(), |at| factors[at].re)?, shape);
    let imaginary = constant_for(x, table(factors.len(), |at| factors[at].im)?, shape);
    let signs = constant_for(x, vec![-1.0, 1.0], &[2, 1]);
    Ok(x * real + x.flip(-2) * signs * imaginary)
}

/// `values` in the dtype of `x`. They are worked out here and not by ops, which compiled code would
/// run again in each call.
fn constant_for(x: &Tensor, values: Vec<f64>, shape: &[usize]) -> Tensor {
    Tensor::from_vec(values, shape).cast(x.dtype())
}

/// What `entry` gives for each of `0..count`. Running out of memory is an error.
fn table<T>(count: usize, entry: impl Fn(usize) -> T) -> Result<Vec<T>> {
    let mut entries = reserve(count)?;
    entries.extend((0..count).map(entry));
    Ok(entries)
}

/// The forward transform of a table whose length is a power of two above 1.
fn transform_in_place(values: &mut [Complex]) {
    let bits = values.len().ilog2();
    for at in 0..values.len() {
        let reversed = at.reverse_bits() >> (usize::BITS - bits);
        if at < reversed {
            values.swap(at, reversed);
        }
    }
    for half in (0..bits).map(|stage| 1 << stage) {
        for step in 0..half {
            let twiddle = Complex::root(step, 2 * half, Direction::Forward);
            for at in (step..values.len()).step_by(2 * half) {
                let (even, odd) = (values[at], values[at + half] * twiddle);
                values[at] = Complex { re: even.re + odd.re, im: even.im + odd.im };
                values[at + half] = Complex { re: even.re - odd.re, im: even.im - odd.im };
            }
        }
    }
}

/// An entry of a table.
#[derive(Clone, Copy)]
struct Complex {
    re: f64,
    im: f64,
}

impl Complex {
    const ZERO: Complex = Complex { re: 0.0, im: 0.0 };
    const ONE: Complex = Complex { re: 1.0, im: 0.0 };
    const I: Complex = Complex { re: 0.0, im: 1.0 };

    /// The point at `step / steps` of a turn, which is clockwise for a forward transform. Whole quarters are exact, and
    /// the bits are the same on every system.
    fn root(step: usize, steps: usize, direction: Direction) -> Complex {
        let (quarters, rest) = (4 * step / steps, 4 * step % steps);
        let (im, re) = libm::sincos(FRAC_PI_2 * rest as f64 / steps as f64);
        let point = (0..quarters).fold(Complex { re, im }, |point, _| point * Complex::I);
        match direction {
            Direction::Forward => point.conjugate(),
            Direction::Inverse => point,
        }
    }

    fn conjugate(self) -> Complex {
        Complex { re: self.re, im: -self.im }
    }

    fn over(self, divisor: usize) -> Complex {
        Complex { re: self.re / divisor as f64, im: self.im / divisor as f64 }
    }
}

impl std::ops::Mul for Complex {
    type Output = Complex;

    fn mul(self, other: Complex) -> Complex {
        Complex { re: self.re * other.re - self.im * other.im, im: self.re * other.im + self.im * other.re }
    }
}
