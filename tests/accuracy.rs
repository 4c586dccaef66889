//! The approximations in generated code, against f64.

use tracekiln::Target;
use tracekiln::prelude::*;

type Case = (&'static str, fn(&Tensor) -> Tensor, fn(f64) -> f64);

const CASES: [Case; 7] = [
    ("exp", Tensor::exp, f64::exp),
    ("log", Tensor::log, f64::ln),
    ("tanh", Tensor::tanh, f64::tanh),
    ("erf", Tensor::erf, libm::erf),
    ("sigmoid", Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
    ("sin", Tensor::sin, f64::sin),
    ("cos", Tensor::cos, f64::cos),
];

fn ulps(got: f32, exact: f64) -> f64 {
    let nearest = exact as f32;
    if !nearest.is_finite() || exact == 0.0 {
        let same = got.to_bits() == nearest.to_bits() || got.is_nan() && nearest.is_nan();
        return if same { 0.0 } else { f64::INFINITY };
    }
    let error = (f64::from(got) - exact).abs() / f64::from(nearest.abs() - nearest.abs().next_down());
    if error.is_nan() { f64::INFINITY } else { error }
}

/// Tries every `step`th f32, and the special ones.
fn sweep(step: usize) -> Result<()> {
    let special = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, f32::MIN_POSITIVE];
    for (name, function, exact) in CASES {
        let example = Tensor::fake((Dim::dynamic("count", ..),), DType::F32);
        let build = |target: Target| {
            Ok((target, Compiler::new().targets([target]).compile(function).aot_compile(&example)?, (0.0, 0.0)))
        };
        let mut builds = Target::supported().into_iter().map(build).collect::<Result<Vec<_>>>()?;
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
#[ignore = "takes many minutes"]
fn every_f32_is_within_4_ulp() -> Result<()> {
    sweep(1)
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
