//! The GPU's functions of `f32` and of halves, against the CPU's of `f64`.

use tracekiln::prelude::*;

use crate::GPU;

type Case = (&'static str, fn(&Tensor) -> Tensor);

macro_rules! cases {
    ($($name:ident)*) => { [$((stringify!($name), Tensor::$name)),*] };
}

const FUNCTIONS: [Case; 23] = cases!(
    exp expm1 exp2 log log1p log2 log10 tanh erf erfc erfinv sigmoid
    sin cos tan asin acos atan sinh cosh asinh acosh atanh
);

/// So many floats, spread evenly over the patterns of bits.
fn floats(count: u32) -> Tensor {
    let step = (u32::MAX / count) | 1;
    Tensor::from_vec((0..count).map(|number| f32::from_bits(number.wrapping_mul(step))).collect(), [count])
}

fn f32_is_within_4_ulp_at(count: u32) -> Result<()> {
    let x = floats(count);
    for (name, function) in FUNCTIONS {
        let got = compile(function).call(&x.to(GPU))?.to_vec::<f32>()?;
        let expected = function(&x.cast(DType::F64)).to_vec::<f64>()?;
        for ((x, got), expected) in x.to_vec::<f32>()?.into_iter().zip(got).zip(expected) {
            let (rounded, size) = (expected as f32, (expected as f32).abs().max(f32::MIN_POSITIVE));
            let is_close = (f64::from(got) - expected).abs() <= 4.0 * f64::from(size - size.next_down());
            let is_same = got == rounded || got.is_nan() && rounded.is_nan();
            assert!(is_same || is_close && rounded.is_finite(), "{name}({x:e}) is {got:e}, and not {expected:e}");
        }
    }
    Ok(())
}

#[test]
fn f32_is_within_4_ulp() -> Result<()> {
    f32_is_within_4_ulp_at(3001)
}

#[test]
#[ignore = "needs a real GPU"]
fn f32_is_within_4_ulp_at_millions_of_points() -> Result<()> {
    f32_is_within_4_ulp_at(1 << 21)
}

#[test]
fn a_half_is_within_one_unit_in_its_last_place() -> Result<()> {
    use tracekiln::half::{bf16, f16};
    let patterns = || (0..=u16::MAX).step_by(7);
    let count = patterns().count();
    let brain = Tensor::from_vec(patterns().map(bf16::from_bits).collect(), [count]);
    for x in [brain, Tensor::from_vec(patterns().map(f16::from_bits).collect(), [count])] {
        let bits = |y: Tensor| match y.dtype() {
            DType::BF16 => y.to_vec::<bf16>().map(|own| own.iter().map(|y| (y.is_nan(), y.to_bits())).collect()),
            _ => y.to_vec::<f16>().map(|own| own.iter().map(|y| (y.is_nan(), y.to_bits())).collect::<Vec<_>>()),
        };
        for (name, function) in cases!(exp log tanh erf sigmoid silu) as [Case; 6] {
            let (got, expected) = (bits(compile(function).call(&x.to(GPU))?)?, bits(function(&x))?);
            for (pattern, (got, expected)) in patterns().zip(got.into_iter().zip(expected)) {
                let is_close = got.0 == expected.0 && (got.0 || got.1.abs_diff(expected.1) <= 1);
                assert!(is_close, "{name} of the {} {pattern:#x} is {got:x?}, and not {expected:x?}", x.dtype());
            }
        }
    }
    Ok(())
}

/// The faster `erf` is close enough for a half only until something cancels.
#[test]
fn an_erf_of_f32_is_precise_on_its_way_to_a_half() -> Result<()> {
    let x = Tensor::linspace(0.05, 1.0, 96, DType::F32);
    let functions: [fn(&Tensor) -> Tensor; 3] = [
        |x| x.erf() - x * std::f64::consts::FRAC_2_SQRT_PI,
        |x| x.erf().flip(0).flip(0).gt(0.52051),
        |x| (x * 0.2).gelu().reshape((8, 12)).t() - (x * 0.1).reshape((8, 12)).t(),
    ];
    for function in functions {
        let rounded = compile(|x: &Tensor| function(x).cast(DType::F16));
        let (got, expected) = (rounded.call(&x.to(GPU))?.to(Device::Cpu), rounded.call(&x)?);
        assert!(got.allclose(&expected, 1e-3, 0.0)?, "{got}\nand not\n{expected}");
    }
    Ok(())
}
