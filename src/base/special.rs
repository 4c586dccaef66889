//! The functions of f64 that have no approximation in kernel IR. Eager mode and generated code both call these,
//! which rest on the `libm` crate and not on the system's, so that every machine gives the same bits.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, PI};

macro_rules! functions {
    ($($variant:ident $name:literal $function:path;)*) => {
        /// A function of one number.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum LibraryFn {
            $($variant),*
        }

        impl LibraryFn {
            pub const ALL: &[LibraryFn] = &[$(LibraryFn::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(LibraryFn::$variant => $name),*
                }
            }

            /// The function, as generated code can call it.
            pub fn pointer(self) -> code_abi!([fn(f64) -> f64]) {
                match self {
                    $(LibraryFn::$variant => {
                        code_abi!([fn call(x: f64) -> f64 { $function(x) }]);
                        call
                    })*
                }
            }
        }
    };
}

/// The calling convention of generated code is the same on every operating system.
#[cfg(target_arch = "x86_64")]
macro_rules! code_abi {
    ([$($function:tt)*]) => { extern "sysv64" $($function)* };
}
#[cfg(not(target_arch = "x86_64"))]
macro_rules! code_abi {
    ([$($function:tt)*]) => { extern "C" $($function)* };
}
pub(crate) use code_abi;

functions! {
    Sin "sin" libm::sin;
    Cos "cos" libm::cos;
    Tan "tan" libm::tan;
    Asin "asin" libm::asin;
    Acos "acos" libm::acos;
    Atan "atan" libm::atan;
    Sinh "sinh" libm::sinh;
    Cosh "cosh" libm::cosh;
    Asinh "asinh" libm::asinh;
    Acosh "acosh" acosh;
    Atanh "atanh" libm::atanh;
    Exp2 "exp2" libm::exp2;
    Log2 "log2" libm::log2;
    Log10 "log10" libm::log10;
    Erfc "erfc" libm::erfc;
    Erfinv "erfinv" erfinv;
    Lgamma "lgamma" lgamma;
    Digamma "digamma" digamma;
    Trigamma "trigamma" trigamma;
}

/// libm's works on the magnitude, and so has a value for some negative numbers.
fn acosh(x: f64) -> f64 {
    if x < 1.0 { f64::NAN } else { libm::acosh(x) }
}

/// libm's reflection formula cancels where a negative number's result is small. There this steps up to between 1 and 2,
/// which is exact, and keeps the rounding error of the steps' product.
fn lgamma(x: f64) -> f64 {
    if !(-64.0..-1.0).contains(&x) || x == libm::round(x) {
        return libm::lgamma(x);
    }
    let (mut x, mut high, mut low) = (x, 1.0, 0.0);
    while x < 1.0 {
        let product = high * x;
        (high, low) = (product, libm::fma(high, x, -product) + low * x);
        x += 1.0;
    }
    libm::lgamma(x) - low / high - libm::log(high.abs())
}

fn erfinv(y: f64) -> f64 {
    let size = y.abs();
    if size == 0.0 || size.is_nan() || size >= 1.0 {
        return if size == 0.0 {
            y
        } else if size == 1.0 {
            y * f64::INFINITY
        } else {
            f64::NAN
        };
    }
    // Winitzki's estimate has three digits, and each of Halley's steps triples them.
    const SHAPE: f64 = 0.147;
    let log = libm::log1p(-size) + libm::log1p(size);
    let middle = 2.0 / (PI * SHAPE) + log / 2.0;
    let estimate =
        if size < 1e-3 { size / FRAC_2_SQRT_PI } else { ((middle * middle - log / SHAPE).sqrt() - middle).sqrt() };
    let root = (0..3).fold(estimate, |x, _| {
        let excess = if size < 0.5 { libm::erf(x) - size } else { (1.0 - size) - libm::erfc(x) };
        x - excess / (FRAC_2_SQRT_PI * libm::exp(-x * x) + x * excess)
    });
    root.copysign(y)
}

fn digamma(x: f64) -> f64 {
    if x == 0.0 {
        return -1.0 / x;
    }
    if x < 0.0 {
        let fraction = x - x.round();
        return if fraction == 0.0 { f64::NAN } else { digamma(1.0 - x) - PI / libm::tan(PI * fraction) };
    }
    // The recurrence moves x to where the asymptotic series is exact. Its terms are B(2k) / 2k.
    const SERIES: [f64; 7] =
        [1.0 / 12.0, -1.0 / 120.0, 1.0 / 252.0, -1.0 / 240.0, 1.0 / 132.0, -691.0 / 32760.0, 1.0 / 12.0];
    let (mut x, mut passed) = (x, 0.0);
    while x < 10.0 {
        passed += 1.0 / x;
        x += 1.0;
    }
    let tail = SERIES.iter().rev().fold(0.0, |sum, term| (sum + term) / (x * x));
    libm::log(x) - 0.5 / x - tail - passed
}

/// The derivative of `digamma`, step by step.
fn trigamma(x: f64) -> f64 {
    const BERNOULLI: [f64; 7] =
        [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0];
    match x {
        ..0.0 => (PI / libm::sin(PI * (x - x.round()))).powi(2) - trigamma(1.0 - x),
        ..10.0 => trigamma(x + 1.0) + 1.0 / (x * x),
        _ => (1.0 + 0.5 / x + BERNOULLI.iter().rev().fold(0.0, |sum, term| (sum + term) / (x * x))) / x,
    }
}

pub(crate) fn logaddexp(a: f64, b: f64) -> f64 {
    // Equal infinities have no difference.
    if a == b { a + LN_2 } else { a.max(b) + libm::log1p(libm::exp(-(a - b).abs())) }
}

/// Wraps. A negative power is rounded towards zero, and is 0 for a base of 0.
pub(crate) fn powi(base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    let times = exponent.unsigned_abs();
    (0..u64::BITS - times.leading_zeros())
        .rev()
        .fold(1, |power: i64, bit| power.wrapping_mul(power).wrapping_mul(if times >> bit & 1 == 1 { base } else { 1 }))
}
