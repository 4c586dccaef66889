//! The math library of generated code on every target, against the system's functions of f64.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, PI};

use tracekiln::Target;
use tracekiln::prelude::*;

// SAFETY: these are the C library's functions, which are defined for every argument.
unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
    safe fn erfc(x: f64) -> f64;
    safe fn lgamma(x: f64) -> f64;
    safe fn asinh(x: f64) -> f64;
    safe fn acosh(x: f64) -> f64;
    safe fn atanh(x: f64) -> f64;
}

type Case = (&'static str, fn(&Tensor) -> Tensor, fn(f64) -> f64);

const UNARY: [Case; 25] = [
    ("exp", Tensor::exp, f64::exp),
    ("expm1", Tensor::expm1, f64::exp_m1),
    ("log", Tensor::log, f64::ln),
    ("log1p", Tensor::log1p, f64::ln_1p),
    ("tanh", Tensor::tanh, f64::tanh),
    ("erf", Tensor::erf, |x| erf(x)),
    ("sigmoid", Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
    ("exp2", Tensor::exp2, f64::exp2),
    ("log2", Tensor::log2, f64::log2),
    ("log10", Tensor::log10, f64::log10),
    ("sin", Tensor::sin, f64::sin),
    ("cos", Tensor::cos, f64::cos),
    ("tan", Tensor::tan, f64::tan),
    ("asin", Tensor::asin, f64::asin),
    ("acos", Tensor::acos, f64::acos),
    ("atan", Tensor::atan, f64::atan),
    ("sinh", Tensor::sinh, f64::sinh),
    ("cosh", Tensor::cosh, f64::cosh),
    ("asinh", Tensor::asinh, |x| asinh(x)),
    ("acosh", Tensor::acosh, |x| acosh(x)),
    ("atanh", Tensor::atanh, |x| atanh(x)),
    ("erfc", Tensor::erfc, |x| erfc(x)),
    ("lgamma", Tensor::lgamma, |x| lgamma(x)),
    ("erfinv", Tensor::erfinv, erfinv),
    ("digamma", Tensor::digamma, digamma),
];

type PairCase = (&'static str, fn(&Tensor, &Tensor) -> Tensor, fn(f64, f64) -> f64);

const BINARY: [PairCase; 5] = [
    ("pow", |x, y| x.pow(y), f64::powf),
    ("atan2", |y, x| y.atan2(x), f64::atan2),
    ("hypot", |x, y| x.hypot(y), f64::hypot),
    ("fmod", |x, y| x.fmod(y), |x, y| x % y),
    (
        "logaddexp",
        |a, b| a.logaddexp(b),
        |a, b| if a == b { a + LN_2 } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() },
    ),
];

/// Newton's method, which rises to the root from 0 since `erf` is concave there.
fn erfinv(y: f64) -> f64 {
    if y.abs() >= 1.0 || y.is_nan() {
        return atanh(y);
    }
    let mut x = 0f64;
    loop {
        let step = if y.abs() < 0.5 { y.abs() - erf(x) } else { erfc(x) - (1.0 - y.abs()) }
            / (FRAC_2_SQRT_PI * (-x * x).exp());
        x += step;
        if step <= x * 1e-10 {
            return x.copysign(y);
        }
    }
}

/// The expansion around `x - 1/2`, where the crate uses the one around `x`.
fn digamma(x: f64) -> f64 {
    match x {
        0.0 => -1.0 / x,
        ..0.0 if x == x.round() => f64::NAN,
        ..0.0 => digamma(1.0 - x) - PI / (PI * (x - x.round())).tan(),
        ..16.0 => digamma(x + 1.0) - 1.0 / x,
        _ => {
            let series = [1.0 / 24.0, -7.0 / 960.0, 31.0 / 8064.0, -127.0 / 30720.0, 511.0 / 67584.0];
            (x - 0.5).ln() + series.iter().rev().fold(0.0, |sum, term| (sum + term) / (x - 0.5).powi(2))
        }
    }
}

fn ulps(got: f32, exact: f64) -> f64 {
    let nearest = exact as f32;
    if !nearest.is_finite() || exact == 0.0 {
        let same = got.to_bits() == nearest.to_bits() || got.is_nan() && nearest.is_nan();
        return if same { 0.0 } else { f64::INFINITY };
    }
    // The gap between the two floats that the exact value lies between.
    let below = if f64::from(nearest.abs()) > exact.abs() { nearest.abs().next_down() } else { nearest.abs() }
        .min(f32::MAX.next_down());
    let error = (f64::from(got) - exact).abs() / f64::from(below.next_up() - below);
    if error.is_nan() { f64::INFINITY } else { error }
}

/// Tries every `step`th f32, and the special ones. `FUNCTION` can name the one function to try.
fn sweep(step: usize) -> Result<()> {
    let special = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, f32::MIN_POSITIVE];
    let targets = Target::supported();
    let only = std::env::var("FUNCTION").ok();
    for (name, function, exact) in
        UNARY.into_iter().filter(|(name, ..)| only.as_deref().is_none_or(|only| only == *name))
    {
        let example = Tensor::fake((Dim::dynamic("count", ..),), DType::F32);
        let build = |target: Target| {
            Ok((target, Compiler::new().targets([target]).compile(function).aot_compile(&example)?, (0.0, 0.0)))
        };
        let mut builds = targets.iter().copied().map(build).collect::<Result<Vec<_>>>()?;
        let mut inputs = special.into_iter().chain((0..=u32::MAX).step_by(step).map(f32::from_bits)).peekable();
        while inputs.peek().is_some() {
            let xs: Vec<f32> = inputs.by_ref().take(1 << 16).collect();
            let expected: Vec<f64> = xs.iter().map(|&x| exact(x.into())).collect();
            for (_, compiled, worst) in &mut builds {
                let got: Tensor = compiled.call(&Tensor::from_vec(xs.clone(), [xs.len()]))?;
                for ((&got, &expected), &x) in got.as_slice::<f32>()?.iter().zip(&expected).zip(&xs) {
                    if ulps(got, expected) > worst.0 {
                        *worst = (ulps(got, expected), x);
                    }
                }
            }
        }
        for (target, _, (error, x)) in builds {
            println!("{name} on {target}: {error:.2} ULP, at {x:e}");
            assert!(error <= 4.0, "{name}({x:e}) is {error} ULP off on {target}");
        }
    }
    Ok(())
}

#[test]
fn a_sample_is_within_4_ulp() -> Result<()> {
    sweep(20_011)
}

/// `cargo test --release --test accuracy -- --ignored --nocapture`
#[test]
#[ignore = "takes about two hours"]
fn every_f32_is_within_4_ulp() -> Result<()> {
    sweep(1)
}

/// The special numbers, and then so many of each of three kinds: any bits, small ones, and multiples of a quarter.
fn numbers(count: usize, dtype: DType, seed: i64) -> Result<Tensor> {
    let special = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, f64::MAX, 5e-324];
    // Two seeds meet each special number with each other one.
    let mut values: Vec<f64> = (0..121).map(|at| special[if seed == 0 { at % 11 } else { at / 11 }]).collect();
    for half in Tensor::randint(0, 1 << 32, [count, 2], DType::I64, seed).to_vec::<i64>()?.chunks(2) {
        let any = if dtype == DType::F32 {
            f32::from_bits(half[0] as u32).into()
        } else {
            f64::from_bits((half[0] << 32 | half[1]) as u64)
        };
        let small = (half[0] as f64 / 2f64.powi(31) - 1.0) * (half[1] as f64 / 2f64.powi(28) - 6.0).exp2();
        values.extend([any, small, (half[0] % 97 - 48) as f64 / 4.0]);
    }
    Ok(Tensor::from_vec(values, [121 + 3 * count]).cast(dtype))
}

/// Checks `function` on each target. Where terms `cancel`, an `f64` is measured against 1 if it is less.
fn check(
    name: &str,
    function: impl Fn(&Vec<Tensor>) -> Tensor + Copy + Send + Sync,
    operands: &Vec<Tensor>,
    exact: impl Fn(f64, f64) -> f64,
    cancel: bool,
) -> Result<()> {
    let wide = |x: &Tensor| x.cast(DType::F64).to_vec::<f64>();
    let (dtype, xs, ys) = (operands[0].dtype(), wide(&operands[0])?, wide(&operands[1])?);
    for target in Target::supported() {
        let results = wide(&Compiler::new().targets([target]).compile(function).call(operands)?)?;
        let error = |((&x, &y), &got): ((&f64, &f64), &f64)| {
            let exact = exact(x, y);
            let size = exact.abs().max(if cancel { 1.0 } else { 0.0 }).min(f64::MAX.next_down());
            let error = match dtype {
                DType::F32 => ulps(got as f32, exact),
                _ if !exact.is_finite() || exact == 0.0 && !cancel => ulps(got as f32, exact),
                _ => (got - exact).abs() / (size.next_up() - size),
            };
            (if error.is_nan() { f64::INFINITY } else { error }, x, y)
        };
        let (error, x, y) = xs.iter().zip(&ys).zip(&results).map(error).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        println!("{name} of {dtype} on {target}: {error:.2} ULP, at {x:e} and {y:e}");
        assert!(error <= 4.0, "{name} of the {dtype} {x:e} and {y:e} is {error} ULP off on {target}");
    }
    Ok(())
}

fn sweep_f64_and_pairs(count: usize) -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let operands = vec![numbers(count, dtype, 0)?, numbers(count, dtype, 1)?];
        for (name, function, exact) in BINARY {
            check(name, |x| function(&x[0], &x[1]), &operands, exact, name == "logaddexp")?;
        }
        // The reference for `digamma` has too few digits to judge an `f64`.
        for (name, function, exact) in UNARY.into_iter().filter(|case| dtype == DType::F32 || case.0 != "digamma") {
            check(name, |x| function(&x[0]), &operands, |x, _| exact(x), name == "lgamma")?;
        }
    }
    Ok(())
}

#[test]
fn so_are_f64_and_the_functions_of_two_numbers() -> Result<()> {
    sweep_f64_and_pairs(5_000)
}

#[test]
#[ignore = "takes some minutes"]
fn so_are_they_at_millions_of_points() -> Result<()> {
    sweep_f64_and_pairs(3_000_000)
}

#[test]
fn lgamma_keeps_its_digits_beside_the_negative_poles() -> Result<()> {
    let beside =
        |pole: i32| (1..400).flat_map(move |n| [-1.0, 1.0].map(|side| side * 0.93f64.powi(n) - f64::from(pole)));
    // Further out, the reference is itself some ULP off.
    let points: Vec<f64> = (1..28).flat_map(beside).collect();
    let x = Tensor::from_vec(points.clone(), [points.len()]);
    check("lgamma", |x| x[0].lgamma(), &vec![x.clone(), x], |x, _| lgamma(x), true)
}

#[test]
fn powers_and_logarithms_that_are_floats_are_exact() -> Result<()> {
    for (target, dtype) in Target::supported().into_iter().flat_map(|own| [(own, DType::F32), (own, DType::F64)]) {
        let n = Tensor::arange(0, 11, dtype);
        let powers = |base: f64| Tensor::from_vec((0..11).map(|n| base.powi(n)).collect(), [11]).cast(dtype);
        let function = |n: &Tensor, twos: &Tensor, tens: &Tensor| {
            Tensor::stack(&[n.exp2() - twos, n.full_like(10).pow(n) - tens, twos.log2() - n, tens.log10() - n], 0)
        };
        let errors = Compiler::new().targets([target]).compile(function).call((&n, &powers(2.0), &powers(10.0)))?;
        assert_eq!(errors.cast(DType::F64).to_vec::<f64>()?, [0.0; 44], "{dtype} on {target}");
    }
    Ok(())
}

#[test]
fn halves_convert_as_in_eager_mode() -> Result<()> {
    // Every half, and the floats halfway to the next one and just beside that.
    let patterns = (0..=u16::MAX).map(u32::from);
    let around_bf16 =
        patterns.clone().flat_map(|bits| [0, 0x7fff, 0x8000, 0x8001].map(|low| f32::from_bits(bits << 16 | low)));
    let around_f16 = patterns.flat_map(|bits| {
        let [this, next] = [bits, bits + 1].map(|bits| tracekiln::half::f16::from_bits(bits as u16).to_f32());
        let middle = (this + next) / 2.0;
        [this, middle.next_down(), middle, middle.next_up()]
    });
    for (dtype, values) in [(DType::BF16, around_bf16.collect::<Vec<_>>()), (DType::F16, around_f16.collect())] {
        let x = Tensor::from_vec(values, [1 << 18]);
        let bits = |y: Tensor| {
            Ok::<_, Error>(y.to_vec::<f32>()?.iter().map(|y| (!y.is_nan()).then_some(y.to_bits())).collect::<Vec<_>>())
        };
        let expected = bits(x.cast(dtype).cast(DType::F32))?;
        for target in Target::supported() {
            let cast = Compiler::new().targets([target]).compile(|x: &Tensor, to: &DType| x.cast(*to));
            assert!(bits(cast.call((&cast.call((&x, &dtype))?, &DType::F32))?)? == expected, "{dtype} on {target}");
        }
    }
    Ok(())
}
