//! The GPU's math library against the CPU's, in f64.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, PI};
use std::ops::Range;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tracekiln::prelude::*;

type Unary = fn(&Tensor) -> Tensor;
type Binary = fn(&Tensor, &Tensor) -> Tensor;

/// The error that the GPU's functions may have, in ULP.
const GPU_ERROR: f64 = 4.0;

/// How many points are drawn from each distribution.
const DRAWS: usize = 400;

/// The error of one of the CPU's functions.
#[derive(Clone, Copy)]
struct CpuError {
    ulps: f64,
    /// A result below this has the error of one of this size, since it is a difference of such terms.
    floor: f64,
}

impl CpuError {
    fn relative(ulps: f64) -> CpuError {
        CpuError { ulps, floor: 0.0 }
    }

    /// NaN, infinities and the signs of zeros must be the same.
    fn admits(self, gpu: f64, cpu: f64) -> bool {
        if !gpu.is_finite() || !cpu.is_finite() || gpu == cpu {
            return same(gpu, cpu);
        }
        let size = cpu.abs().max(self.floor).max(f64::MIN_POSITIVE);
        (gpu - cpu).abs() <= (GPU_ERROR + self.ulps) * (size - size.next_down())
    }
}

fn same(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

/// With both signs: the edges of the format, of domains, and of the ranges in which results are finite or not 0.
fn special_cases() -> Vec<f64> {
    let format = [0.0, 5e-324, 1e-310, f64::MIN_POSITIVE, 1e-155, f64::EPSILON, 1e155, f64::MAX, f64::INFINITY];
    let small = [0.25, 0.5, 1f64.next_down(), 1.0, 1f64.next_up(), 1.5, 2.0, 2.5, 3.0, 10.0, FRAC_PI_4, FRAC_PI_2, PI];
    let limits = [27.2, 27.3, 709.78, 709.79, 710.4, 710.5, 745.1, 745.2, 1024.0, 1074.0, 1075.0, 2.5e305, 2.6e305];
    let last_odd = two_to(53) - 1.0;
    let nearest_to_a_right_angle = 6381956970095103.0 * two_to(797);
    let others = [last_odd / 2.0, last_odd, last_odd + 1.0, nearest_to_a_right_angle, f64::NAN];
    [&format[..], &small, &limits, &others].concat().into_iter().flat_map(|size| [size, -size]).collect()
}

/// Exact, subnormals included.
fn two_to(power: i32) -> f64 {
    libm::scalbn(1.0, power)
}

fn uniform(rng: &mut SmallRng, range: Range<f64>) -> Vec<f64> {
    (0..DRAWS).map(|_| rng.random_range(range.clone())).collect()
}

/// Of both signs, and uniform in their `exponents`.
fn scattered(rng: &mut SmallRng, exponents: Range<i32>) -> Vec<f64> {
    let mut draw = || {
        let size = rng.random_range(1.0..2.0) * two_to(rng.random_range(exponents.clone()));
        if rng.random() { size } else { -size }
    };
    (0..DRAWS).map(|_| draw()).collect()
}

fn seeded_points(seed: u64) -> Vec<f64> {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let near_one = scattered(rng, -53..-1).iter().map(|offset| 1.0 + offset).collect();
    let near_right_angles = scattered(rng, 0..50).iter().map(|count| count.round() * FRAC_PI_2).collect();
    let spread = [-1074..1024, -1074..-1015, -60..0, 0..70].map(|exponents| scattered(rng, exponents));
    let dense = [1.0, 4.0, 30.0, 750.0].map(|bound| uniform(rng, -bound..bound));
    [spread.concat(), dense.concat(), near_one, near_right_angles].concat()
}

/// Every pair of special cases, and seeded points of like and of unlike sizes.
fn pairs() -> Vec<(f64, f64)> {
    let special = special_cases();
    let crossed = special.iter().flat_map(|&x| special.iter().map(move |&y| (x, y)));
    let alike = seeded_points(1).into_iter().zip(seeded_points(2));
    let unlike = seeded_points(3).into_iter().zip(seeded_points(4).into_iter().rev());
    crossed.chain(alike).chain(unlike).collect()
}

fn unary_on(device: Device, op: Unary, points: &[f64]) -> Result<Vec<f64>> {
    op(&Tensor::from_vec(points.to_vec(), [points.len()]).to(device)).to_vec()
}

fn binary_on(device: Device, op: Binary, points: &[(f64, f64)]) -> Result<Vec<f64>> {
    let (x, y): (Vec<f64>, Vec<f64>) = points.iter().copied().unzip();
    let [x, y] = [x, y].map(|values| Tensor::from_vec(values, [points.len()]).to(device));
    op(&x, &y).to_vec()
}

fn check_unary(name: &str, op: Unary, error: CpuError) -> Result<()> {
    let points = [special_cases(), seeded_points(0)].concat();
    let (gpu, cpu) = (unary_on(Device::Cuda(0), op, &points)?, unary_on(Device::Cpu, op, &points)?);
    for ((x, gpu), cpu) in points.into_iter().zip(gpu).zip(cpu) {
        assert!(error.admits(gpu, cpu), "{name}({x:e}) is {gpu:e} on the GPU and {cpu:e} on the CPU");
    }
    Ok(())
}

fn check_binary(name: &str, op: Binary, points: &[(f64, f64)], admits: impl Fn(f64, f64) -> bool) -> Result<()> {
    let (gpu, cpu) = (binary_on(Device::Cuda(0), op, points)?, binary_on(Device::Cpu, op, points)?);
    for (((x, y), gpu), cpu) in points.iter().zip(gpu).zip(cpu) {
        assert!(admits(gpu, cpu), "{name}({x:e}, {y:e}) is {gpu:e} on the GPU and {cpu:e} on the CPU");
    }
    Ok(())
}

/// Each case is an argument and its result.
fn check_exact(name: &str, op: Unary, cases: impl IntoIterator<Item = (f64, f64)>) -> Result<()> {
    let (points, expected): (Vec<f64>, Vec<f64>) = cases.into_iter().unzip();
    for ((x, gpu), expected) in points.iter().zip(unary_on(Device::Cuda(0), op, &points)?).zip(expected) {
        assert!(same(gpu, expected), "{name}({x:e}) is {gpu:e}, not {expected:e}");
    }
    Ok(())
}

/// A test for each function, with the CPU's own error in ULP.
macro_rules! agree_with_the_cpu {
    ($($name:ident $ulps:literal),*) => {$(
        #[test]
        fn $name() -> Result<()> {
            check_unary(stringify!($name), Tensor::$name, CpuError::relative($ulps))
        }
    )*};
}

agree_with_the_cpu!(exp 1.0, exp2 1.0, expm1 1.0, log 1.0, log2 1.0, log10 1.0, log1p 1.0);
agree_with_the_cpu!(sin 1.0, cos 1.0, tan 1.0, asin 1.0, acos 1.0, atan 1.0);
agree_with_the_cpu!(sinh 2.0, cosh 2.0, tanh 2.0, asinh 2.0, acosh 2.0, atanh 2.0);
agree_with_the_cpu!(erf 1.0, erfc 3.0, erfinv 2.0);

#[test]
fn lgamma() -> Result<()> {
    check_unary("lgamma", |x| x.abs().lgamma(), CpuError::relative(2.0))?;
    check_unary("lgamma", Tensor::lgamma, CpuError { ulps: 4.0, floor: 16.0 })
}

#[test]
fn digamma() -> Result<()> {
    check_unary("digamma", Tensor::digamma, CpuError { ulps: 8.0, floor: 8.0 })
}

#[test]
fn trigamma() -> Result<()> {
    let slope_of_digamma = |x: &Tensor| {
        let x = x.requires_grad();
        x.digamma().sum(..).backward().expect("digamma has a gradient").wrt(&x)
    };
    check_unary("trigamma", slope_of_digamma, CpuError::relative(8.0))
}

#[test]
fn atan2() -> Result<()> {
    check_binary("atan2", |y, x| y.atan2(x), &pairs(), |gpu, cpu| CpuError::relative(2.0).admits(gpu, cpu))
}

#[test]
fn hypot() -> Result<()> {
    check_binary("hypot", |x, y| x.hypot(y), &pairs(), |gpu, cpu| CpuError::relative(1.0).admits(gpu, cpu))
}

#[test]
fn logaddexp() -> Result<()> {
    let error = CpuError { ulps: 2.0, floor: 0.5 };
    check_binary("logaddexp", |a, b| a.logaddexp(b), &pairs(), |gpu, cpu| error.admits(gpu, cpu))
}

#[test]
fn fmod_is_exact() -> Result<()> {
    check_binary("fmod", |x, y| x.fmod(y), &pairs(), same)
}

#[test]
fn pow() -> Result<()> {
    // Results from all over the range, which magnify the error of the logarithm the most.
    let rng = &mut SmallRng::seed_from_u64(5);
    let extremes = uniform(rng, 0.5..2.0).into_iter().zip(uniform(rng, -745.0..709.0));
    let mut points = pairs();
    points.extend(extremes.map(|(base, log)| (base, log / libm::log(base))));
    // The CPU has a shortcut for exponents above 2^31, which is hundreds of ULP off for bases near 1.
    points.retain(|(x, y)| !((x.abs() - 1.0).abs() < 1e-6 && x.abs() != 1.0 && (2e9..1e19).contains(&y.abs())));
    check_binary("pow", |x, y| x.pow(y), &points, |gpu, cpu| CpuError::relative(1.0).admits(gpu, cpu))
}

#[test]
fn powers_of_integers_wrap_as_on_the_cpu() -> Result<()> {
    let numbers: Vec<i64> = (-4..=66).chain([i64::MIN, i64::MIN + 1, i64::MAX, 0x1234_5678_9abc_def1]).collect();
    let on = |device| {
        let numbers = Tensor::from_vec(numbers.clone(), [numbers.len()]).to(device);
        numbers.unsqueeze(1).pow(&numbers).to_vec::<i64>()
    };
    assert_eq!(on(Device::Cuda(0))?, on(Device::Cpu)?);
    Ok(())
}

#[test]
fn exponentials_and_logarithms_are_exact_where_they_can_be() -> Result<()> {
    check_exact("exp", Tensor::exp, [(0.0, 1.0), (-0.0, 1.0)])?;
    check_exact("log", Tensor::log, [(1.0, 0.0)])?;
    check_exact("exp2", Tensor::exp2, (-1074..1024).map(|power| (power.into(), two_to(power))))?;
    check_exact("log2", Tensor::log2, (-1074..1024).map(|power| (two_to(power), power.into())))?;
    check_exact("log10", Tensor::log10, (0..=22).map(|power| (10u128.pow(power) as f64, power.into())))?;
    check_exact("lgamma", Tensor::lgamma, [(1.0, 0.0), (2.0, 0.0)])
}

#[test]
fn powers_are_exact_where_they_can_be() -> Result<()> {
    let whole_powers = (-30i64..=30).flat_map(|base| {
        let powers = (0..=53).map_while(move |times| base.checked_pow(times).filter(|power| power.abs() <= 1 << 53));
        powers.zip(0..).map(move |(power, times)| ((base as f64, f64::from(times)), power as f64))
    });
    let first_powers = seeded_points(6).into_iter().map(|x| ((x, 1.0), x));
    let roots = (0..2000).map(f64::from).map(|root| ((root * root, 0.5), root));
    let (points, expected): (Vec<_>, Vec<f64>) = whole_powers.chain(first_powers).chain(roots).unzip();
    let results = binary_on(Device::Cuda(0), |x, y| x.pow(y), &points)?;
    for (((x, y), gpu), expected) in points.into_iter().zip(results).zip(expected) {
        assert!(same(gpu, expected), "pow({x:e}, {y:e}) is {gpu:e}, not {expected:e}");
    }
    Ok(())
}

#[test]
fn pythagorean_triples_are_exact() -> Result<()> {
    let legs = [(3.0, 4.0), (-5.0, 12.0), (3.0 * two_to(1020), two_to(1022)), (3.0 * two_to(-1074), two_to(-1072))];
    let lengths = binary_on(Device::Cuda(0), |x, y| x.hypot(y), &legs)?;
    assert_eq!(lengths, [5.0, 13.0, 5.0 * two_to(1020), 5.0 * two_to(-1074)]);
    Ok(())
}
