//! Random numbers. The op table can hold only their shapes and errors to PyTorch's.

mod common;

use common::*;
use tracekiln::prelude::*;

const DRAWS: usize = 20_000;

/// Each of `0..shares.len()` is drawn about as often as it should be.
#[track_caller]
fn has_shares(drawn: Tensor, shares: &[f32]) {
    let found = drawn.cast(DType::I64).flatten(0, -1).one_hot(shares.len()).cast(DType::F32).mean(0);
    assert!(found.allclose(&vector(shares), 0.05, 0.0).unwrap(), "{found}");
}

#[test]
fn floats_have_their_moments() -> Result<()> {
    let (normal, uniform) = (Tensor::randn([DRAWS], DType::F32, 3), Tensor::rand([DRAWS], DType::F32, 3));
    let moments =
        [normal.mean(..), normal.var(.., 1), normal.pow(4).mean(..) / 3.0, uniform.mean(..), uniform.var(.., 1) * 12.0];
    assert!(Tensor::stack(&moments, 0).allclose(&vector(&[0f32, 1.0, 1.0, 0.5, 1.0]), 0.02, 0.03)?);
    assert!((normal * Tensor::randn([DRAWS], DType::F32, 4)).mean(..).abs().item::<f32>()? < 0.03);
    Ok(())
}

#[test]
fn a_weight_that_cannot_be_drawn_is_named() {
    let rows = |second: [f32; 2]| [Tensor::stack(&[vector(&[1f32, 2.0]), vector(&second)], 0)];
    for (row, why) in
        [([1.0, -0.5], "weight is -0.5"), ([f32::NAN, 1.0], "weight is NaN"), ([0.0; 2], "no weight above")]
    {
        for replacement in [false, true] {
            fails(|x| x[0].multinomial(1, replacement, 0), &rows(row), ErrorKind::Index, &[why, "random.rs"]);
        }
    }
}

#[test]
fn choices_have_their_shares() -> Result<()> {
    has_shares(Tensor::randint(-1, 2, [DRAWS], DType::I8, 0) + 1, &[1.0 / 3.0; 3]);
    has_shares(Tensor::full([DRAWS], 0.2, DType::F32).bernoulli(1), &[0.8, 0.2]);
    has_shares(Tensor::full([DRAWS], 1.5, DType::F32).dropout(0.25, 2), &[0.25, 0.0, 0.75]);
    let weights = vector(&[2f32, 0.0, 3.0, 5.0]);
    has_shares(weights.multinomial(DRAWS, true, 3), &[0.2, 0.0, 0.3, 0.5]);
    let pairs = weights.expand([DRAWS, 4]).multinomial(2, false, 4);
    has_shares(pairs.select(1, 0), &[0.2, 0.0, 0.3, 0.5]);
    assert!(pairs.select(1, 0).ne(pairs.select(1, 1)).all(..).item::<bool>()?);

    let (order, plain) = (Tensor::randperm(DRAWS, 5), Tensor::arange(0, DRAWS, DType::I64));
    assert!(order.sort(0, false).0.eq(plain).all(..).item::<bool>()?);
    has_shares(order.lt(order.roll(1, 0)), &[0.5, 0.5]);
    Ok(())
}

#[test]
fn a_seed_changes_with_no_new_compile() -> Result<()> {
    let draw = |step: &Dim, seed: &Tensor| Tensor::randn([50], DType::F32, step).dropout(0.5, seed);
    let (compiled, mut seen) = (compile(draw), Vec::new());
    for (step, seed) in [(0, 0i64), (1, 0), (1, -7)] {
        let arguments = (&Dim::from(step), &Tensor::scalar(seed));
        let numbers = compiled.call(arguments)?.to_vec::<f32>()?;
        assert!(numbers == draw(arguments.0, arguments.1).to_vec::<f32>()? && !seen.contains(&numbers));
        seen.push(numbers);
    }
    assert_eq!(compiled.stats().compiles, 1);
    Ok(())
}

#[test]
fn no_number_is_rounded_out_of_its_range() -> Result<()> {
    let extremes = |x: Tensor| Tensor::stack(&[x.amin(..), x.amax(..)], 0);
    let (seed, far) = ([Tensor::scalar(0i64)], |power: u32| 1i64 << power);
    for (dtype, low, high, least, greatest) in [
        (DType::BF16, 0, 1000, 0, 996),
        (DType::BF16, -1001, -989, -1000, -992),
        (DType::BF16, 257, 264, 258, 262),
        (DType::F16, 4097, 4108, 4100, 4104),
        (DType::F32, far(25) + 1, far(25) + 12, far(25) + 4, far(25) + 8),
        (DType::F64, far(54) + 1, far(54) + 12, far(54) + 4, far(54) + 8),
    ] {
        let drawn = |x: &[Tensor]| extremes(Tensor::randint(low, high, [DRAWS], dtype, &x[0]));
        gives(drawn, &seed, &[least as f64, greatest as f64], 0.0);
        let uniform = Tensor::rand([DRAWS], dtype, 0);
        assert!((uniform.ge(0) & uniform.lt(1)).all(..).item::<bool>()?);
        let certain = Tensor::arange(0, 2, dtype).expand([DRAWS, 2]);
        assert!(certain.bernoulli(0).eq(&certain).all(..).item::<bool>()?);
    }
    refused(Tensor::randint(257, 258, [1], DType::BF16, 0).check(), ErrorKind::Argument, &["bf16", "257..258"]);
    Ok(())
}

#[test]
fn a_draw_has_a_gradient_of_zero() {
    let gradient = |x: &[Tensor]| {
        let chances = x[0].requires_grad();
        chances.bernoulli(0).sum(..).backward().unwrap().wrt(&chances)
    };
    gives(gradient, &[vector(&[0f32, 0.5, 1.0])], &[0.0; 3], 0.0);
}
