//! Chains of size arithmetic stay small, and a function serves the whole of the ranges that were declared for it.

mod common;

use common::*;
use tracekiln::prelude::*;

/// 0, 7, 3, 10, 6 and so on.
fn saw(shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product()).map(|at: usize| (7 * at % 11) as f32).collect(), shape)
}

fn fake(ranges: &[std::ops::RangeInclusive<usize>]) -> Tensor {
    let dims = ranges.iter().zip(["n", "m"]).map(|(range, name)| Dim::dynamic(name, range.clone()));
    Tensor::fake(dims.collect::<Vec<_>>(), DType::F32)
}

fn same(got: &Tensor, expected: &Tensor) -> Result<bool> {
    Ok(got.dims() == expected.dims() && got.to_vec::<f32>()? == expected.to_vec::<f32>()?)
}

fn guards_of(function: &AotFunction) -> Vec<String> {
    let graph = format!("{:#}", function.graph());
    graph.lines().filter_map(|line| line.trim().strip_prefix("guard ")).map(String::from).collect()
}

/// One artifact with no guard, and one dynamic variant of the JIT, give eager mode's answer at every length to `most`.
#[track_caller]
fn serves_every_length(function: impl Fn(&Tensor) -> Tensor + Sync, least: usize, most: usize) -> Result<()> {
    let compiled = compile(&function);
    let loaded = reloaded(&compiled.aot_compile(&fake(&[least..=most]))?)?;
    assert_eq!(guards_of(&loaded), Vec::<String>::new());
    for length in (least..=most).rev() {
        let (x, expected) = (saw(&[length]), function(&saw(&[length])));
        assert!(same(&loaded.call(&x)?, &expected)? && same(&compiled.call(&x)?, &expected)?, "at {length}");
    }
    assert_eq!((compiled.stats().compiles, compiled.stats().eager_calls), (2, 0), "{}", compiled.explain());
    Ok(())
}

#[test]
fn slices_of_slices_take_a_second_length() -> Result<()> {
    let f = compile(|x: &Tensor| (0..5).fold(x.clone(), |h, _| h.slice(0, 1, -1, 1).tanh()));
    assert_eq!([f.call(&saw(&[300]))?.dims(), f.call(&saw(&[301]))?.dims()], [[290], [291]]);
    serves_every_length(|x| (0..5).fold(x.clone(), |h, _| h.slice(0, 1, -1, 1) + 1), 0, 14)?;
    serves_every_length(
        |x| (0..40).fold(x.clone(), |h, _| h.slice(0, -30, -1, 1).repeat([2]).slice(0, 1, 45, 2)),
        0,
        70,
    )
}

#[test]
fn the_eighth_difference() -> Result<()> {
    let eighth = |x: &Tensor| (0..8).fold(x.clone(), |x, _| x.diff(0));
    gives(|x| eighth(&x[0].mark_dynamic(0)), &[saw(&[11])], &[-11.0, -297.0, 297.0], 0.0);
    serves_every_length(eighth, 0, 12)
}

#[test]
fn padding_to_even_and_merging_corners() -> Result<()> {
    let merged = |x: &Tensor| {
        let even = x.pad([0.into(), x.size(1) % 2, 0.into(), x.size(0) % 2], 0);
        let corner = |row: i32, column: i32| even.slice(0, row, i64::MAX, 2).slice(1, column, i64::MAX, 2);
        corner(0, 0) + corner(0, 1) + corner(1, 0) + corner(1, 1)
    };
    let thrice = |x: &Tensor| merged(&merged(&merged(x)));
    let f = compile(thrice);
    f.call(&saw(&[8, 8]))?;
    assert_eq!(f.call(&saw(&[9, 15]))?.to_vec::<f32>()?, [316.0, 285.0, 41.0, 28.0]);
    let loaded = reloaded(&f.aot_compile(&fake(&[0..=4000, 0..=4000]))?)?;
    assert_eq!((guards_of(&loaded), format!("{loaded:?}").contains(" or ")), (Vec::new(), false));
    for shape in (0..18).flat_map(|rows| [0, 1, 7, 8, 9, 33].map(|columns| [rows, columns])) {
        assert!(same(&loaded.call(&saw(&shape))?, &thrice(&saw(&shape)))?, "at {shape:?}");
    }
    Ok(())
}

/// Step `number` of a chain that keeps the length near what it was, and never lets it be simplified.
fn step(x: &Tensor, number: usize) -> Tensor {
    let size = x.size(0);
    match number % 7 {
        0 => x.pad([1.into(), size % 3], 1),
        1 => Tensor::cat(&[x, &x.slice(0, 1, -1, 3)], 0),
        2 => x.pad([2, 1], 2).unfold(0, 3, 2).sum(1) % 7,
        3 => x.reshape((1, 1, size)).interpolate(Resize::scale_factor(1.5)).flatten(0, -1),
        4 => x.slice(0, size / 5 - 2, 60, 1),
        5 => x.roll(size / 2, 0).pad([(3 - size % 5).min(size).max(0 - size), 2.into()], 0),
        _ => x.slice(0, -50, i64::MAX, 1),
    }
}

#[test]
fn a_long_chain_has_only_small_sizes() -> Result<()> {
    let chain = |steps: usize| move |x: &Tensor| (0..steps).fold(x.clone(), |x, number| step(&x, number));
    let text = |steps| compile(chain(steps)).trace(&fake(&[0..=100_000])).map(|graph| format!("{graph:#}"));
    let (short, long) = (text(35)?, text(350)?);
    assert!(long.len() < 14 * short.len(), "{} and {}", short.len(), long.len());
    serves_every_length(chain(42), 0, 40)
}

#[test]
fn a_hundred_strides_do_not_overflow() -> Result<()> {
    let halved = |x: &Tensor| (0..100).fold(x.clone(), |x, _| x.slice(0, 0, i64::MAX, 2));
    serves_every_length(halved, 0, 5)?;
    serves_every_length(|x| Tensor::full([1], (0..200).fold(x.size(0), |n, _| n - n / 3 + n % 5), DType::F32), 0, 50)
}

#[test]
fn a_bound_of_either_sign_needs_no_guard() -> Result<()> {
    let (k, x) = (Dim::dynamic("k", 0..=8), saw(&[6]));
    let functions: [fn(&Tensor, &Dim) -> Tensor; 4] = [
        |x, k| x.slice(0, 0 - *k, i64::MAX, 1),
        |x, k| x.slice(0, *k - 4, 5 - *k, 2),
        |x, k| x.narrow(0, *k - 6, 1),
        |x, k| x.pad([*k - 4, 2 - *k / 2], 9),
    ];
    for function in functions {
        let (compiled, loaded) = (compile(function), reloaded(&compile(function).aot_compile((&x, &k))?)?);
        assert_eq!(guards_of(&loaded), Vec::<String>::new());
        for k in (0..=8).map(Dim::from) {
            assert!(same(&loaded.call((&x, &k))?, &function(&x, &k))?, "at {k}");
            assert!(same(&compiled.call((&x, &k))?, &function(&x, &k))?, "at {k}");
        }
        assert!(compiled.stats().compiles == 1, "{}", compiled.explain());
    }
    Ok(())
}

#[test]
fn a_resize_by_any_factor_has_pytorchs_size() -> Result<()> {
    let resized = |factor: f64| {
        move |x: &Tensor| {
            x.reshape((1, 1, -1)).interpolate(Resize::scale_factor(factor).mode(Interpolation::Linear)).flatten(0, -1)
        }
    };
    let frames = Tensor::fake([Dim::dynamic("frames", 1..) * 300], DType::F32);
    let loaded = reloaded(&compile(resized(1.0 / 300.0)).aot_compile(&frames)?)?;
    assert_eq!(loaded.call::<_, Tensor>(&Tensor::arange(0, 600, DType::F32))?.to_vec::<f32>()?, [149.5, 449.5]);

    // 49 times the last is less than 1.
    for factor in [0.7, 1.1, std::f64::consts::PI, 1.0 / 49.0] {
        let loaded = reloaded(&compile(resized(factor)).aot_compile(&fake(&[50..=200]))?)?;
        for x in (50..=200).map(|length| saw(&[length])) {
            let (got, expected): (Tensor, _) = (loaded.call(&x)?, resized(factor)(&x));
            assert!(got.dims() == expected.dims() && got.allclose(&expected, 1e-5, 1e-5)?, "{x} by {factor}");
        }
    }
    Ok(())
}

#[test]
fn explain_says_where_a_function_serves_less_than_its_ranges() -> Result<()> {
    let explained = |function: fn(&Tensor) -> Result<Tensor>, range| {
        Ok::<_, Error>(reloaded(&compile(function).aot_compile(&fake(&[range]))?)?.explain().to_string())
    };
    for range in [0..=9, 0..=1_000_000] {
        let text = explained(|x| Ok(x.narrow(0, 0, 3)), range.clone())?;
        let line = text.lines().find(|line| line.contains("serves less than its declared ranges")).expect(&text);
        assert!(["narrow at tests/sizes.rs", "n >= 3", "[n = 0]"].iter().all(|part| line.contains(part)), "{line}");
        assert!(
            explained(|x| (x.size(0) % 2).require_equal(0).map(|()| x.clone()), range.clone())?.contains("serves less")
        );
        assert!(!explained(|x| Ok(x.narrow(0, x.size(0) / 3, x.size(0) / 2)), range)?.contains("serves less"));
    }

    // The two become one size, and the guard that made them so is gone.
    let lengths = [Dim::dynamic("n", 2..=9), Dim::dynamic("m", 2..=5)].map(|length| Tensor::fake([length], DType::F32));
    let text = compile(|[a, b]: &[Tensor; 2]| a + b).aot_compile(&lengths)?.explain().to_string();
    assert!(text.contains("serves less") && text.contains("n == m"), "{text}");
    Ok(())
}

#[test]
fn a_guard_that_can_never_hold_is_an_error() {
    let functions: [fn(&Tensor) -> Result<Tensor>; 4] = [
        |x| x.size(0).require_at_most(4).map(|()| x.narrow(0, 0, 6)),
        |x| (x.size(0) % 2).require_equal(1).map(|()| x.reshape((-1, 2))),
        |x| Ok(x.reshape((-1, 4)).sum(..) + x.pad([2, 0], 0).reshape((-1, 4)).sum(..)),
        |x| Ok(x.narrow(0, 0, (x.size(0) + 1) / 2 + x.size(0) / 2 + 1)),
    ];
    for (function, range) in functions.into_iter().flat_map(|own| [(own, 0..=100), (own, 0..=1 << 40)]) {
        let error = compile(function).aot_compile(&fake(&[range])).unwrap_err();
        assert_eq!(error.location().map(|(file, _)| file), Some(file!()), "{error:?}");
    }
    let no_square = |x: &Tensor| (x.size(0) * x.size(0) % 4).require_equal(3).map(|()| x.clone());
    refused(compile(no_square).aot_compile(&fake(&[0..=100])), ErrorKind::Guard, &["never holds", "n in 0..=100"]);
}

#[test]
fn a_declared_size_of_1_is_broadcast_to_another() -> Result<()> {
    let add = |[a, b]: &[Tensor; 2]| a * 10 + b;
    let lengths = ["n", "m"].map(|name| Tensor::fake([Dim::dynamic(name, 0..=4)], DType::F32));
    let loaded = reloaded(&compile(add).aot_compile(&lengths)?)?;
    let nested = compile(|pair: &[Tensor; 2]| loaded.call::<_, Tensor>(pair)).aot_compile(&lengths)?;
    assert!([&loaded, &nested].iter().all(|function| !function.graph().to_string().contains("gather")));
    for pair in (0..25).map(|both| [saw(&[both / 5]) + 1, saw(&[both % 5]) + 2]) {
        match add(&pair).check() {
            Ok(()) => assert!(same(&loaded.call(&pair)?, &add(&pair))? && same(&nested.call(&pair)?, &add(&pair))?),
            Err(_) => refused(loaded.call::<_, Tensor>(&pair), ErrorKind::Guard, &["add at tests/sizes.rs"]),
        }
    }
    Ok(())
}

#[test]
fn a_size_that_is_never_more_than_1_is_broadcast() -> Result<()> {
    let f = compile(|x: &Tensor| x.slice(0, x.size(0) - 1, i64::MAX, 3) + saw(&[4])).aot_compile(&fake(&[0..=9]))?;
    assert_eq!(f.call::<_, Tensor>(&saw(&[2]))?.to_vec::<f32>()?, [7.0, 14.0, 10.0, 17.0]);
    Ok(())
}

#[test]
fn a_size_that_is_0_or_1_is_broadcast_to_one_that_may_be_as_small() -> Result<()> {
    let others: [fn(&Tensor) -> Tensor; 4] =
        [|x| x.clone(), |x| x.pad([1, 0], 5), |x| x.masked_select(&x.gt(0)), |_| Tensor::zeros([0], DType::F32)];
    for other in others {
        let function = |x: &Tensor| x.slice(0, 0, 1, 1) * 10 + other(x);
        let loaded = reloaded(&compile(function).aot_compile(&fake(&[0..=4]))?)?;
        for x in (0..=4).map(|length| saw(&[length])) {
            assert!(same(&loaded.call(&x)?, &function(&x))?);
        }
    }
    Ok(())
}

#[test]
fn what_a_branch_or_a_loop_needs_is_checked_only_where_it_runs() -> Result<()> {
    let third = |x: &Tensor| {
        let is_long = Tensor::full((), x.size(0), DType::I64).gt(2);
        cond(&is_long, || x.narrow(0, 2, 1).softmax(0) + x.amax(0), || Tensor::zeros([1], DType::F32))
    };
    let pairs = |x: &Tensor| map(x, |element| element + x.amin(0));
    for function in [third, pairs] {
        let loaded = reloaded(&compile(function).aot_compile(&fake(&[0..=6]))?)?;
        for x in (1..=6).map(|length| saw(&[length])) {
            assert!(same(&loaded.call(&x)?, &function(&x))?);
        }
        assert!(loaded.call::<_, Tensor>(&saw(&[0])).is_ok() && guards_of(&loaded).is_empty());
    }
    let always = compile(|x: &Tensor| cond(&x.sum(..).ge(0), || x.narrow(0, 2, 1), || Tensor::zeros([1], DType::F32)));
    refused(always.aot_compile(&fake(&[0..=6]))?.call::<_, Tensor>(&saw(&[2])), ErrorKind::Guard, &["narrow", "n = 2"]);
    Ok(())
}

#[test]
fn a_branch_need_not_fit_the_sizes_at_which_it_is_not_taken() -> Result<()> {
    let is_above = |x: &Tensor, length: usize| Tensor::full((), x.size(0), DType::I64).gt(length);
    let functions: [&(dyn Fn(&Tensor) -> Tensor + Sync); 3] = [
        &|x| cond(&is_above(x, 2), || x.select(0, 2).sqrt(), || x.sum(0)),
        &|x| cond(&!is_above(x, 0), || x.sum(0), || x.amax(0)),
        &|x| cond(&Tensor::full((), x.size(0), DType::I64).eq(1), || x.reshape(()) * 3, || x.sum(0)),
    ];
    for function in functions {
        let (compiled, loaded) = (compile(function), reloaded(&compile(function).aot_compile(&fake(&[0..=9]))?)?);
        for x in [0, 1, 4, 0, 2, 9].map(|length| saw(&[length])) {
            let (inlined, tracked) = (compile(|x: &Tensor| loaded.call::<_, Tensor>(x)), x.requires_grad());
            assert!(same(&compiled.call(&x)?, &function(&x))? && same(&inlined.call(&x)?, &function(&x))?);
            let gradients = [compile(function).call(&tracked)?, function(&tracked)].map(|y| y.backward().unwrap());
            assert!(same(&gradients[0].wrt(&tracked), &gradients[1].wrt(&tracked))?);
        }
        assert_eq!(compiled.stats().eager_calls, 0);
    }

    // A branch that is taken gives eager mode's error, and so does one that only data keeps a call out of.
    let wrong = compile(|x: &Tensor| cond(&is_above(x, 1), || x.select(0, 5), || x.sum(0)));
    assert!(wrong.call(&saw(&[1])).is_ok());
    refused(wrong.call(&saw(&[3])), ErrorKind::Index, &["select"]);
    refused(
        wrong.aot_compile(&fake(&[0..=4]))?.call::<_, Tensor>(&saw(&[3])),
        ErrorKind::Shape,
        &["select", "do not fit"],
    );
    assert!(wrong.aot_compile(&fake(&[0..=4]))?.explain().to_string().contains("fails wherever its branch is taken"));
    let on_data = compile(|x: &Tensor| cond(&x.sum(0).lt(0), || x.select(0, 5), || x.sum(0)));
    refused(on_data.call(&saw(&[3])), ErrorKind::Index, &["select"]);
    Ok(())
}

#[test]
fn the_jit_takes_a_static_trace_where_a_dynamic_one_fails() -> Result<()> {
    // A symbolic size belongs to the thread that traces.
    let f = compile(|x: &Tensor| {
        let size = x.size(0);
        Ok(x * std::thread::scope(|scope| scope.spawn(|| size.get()).join().unwrap())?)
    });
    let warnings = warnings_of(|| {
        for length in [2, 3, 3, 4] {
            assert!(same(&f.call(&saw(&[length])).unwrap(), &(saw(&[length]) * length)).unwrap());
        }
    });
    assert_eq!((f.stats().compiles, f.stats().eager_calls), (3, 0));
    assert!(warnings[0].contains("for its sizes alone") && f.explain().to_string().contains("outside its trace"));
    Ok(())
}

#[test]
fn an_op_whose_own_step_fails_gives_that_error() {
    let huge = Tensor::zeros((), DType::F32).expand([1 << 24, 1 << 24]);
    for mode in [PadMode::Constant(0.0), PadMode::Circular, PadMode::Reflect, PadMode::Replicate] {
        refused(huge.pad([1, 1, 1, 1], mode).check(), ErrorKind::Limit, &["pad", "2^48"]);
    }
}

#[test]
fn a_function_with_named_sizes_is_inlined_and_differentiated() -> Result<()> {
    let chain = |x: &Tensor| [0, 1, 3, 4, 5].repeat(3).into_iter().fold(x.clone(), |x, number| step(&x, number));
    let loaded = reloaded(&compile(chain).aot_compile(&fake(&[0..=99]).requires_grad())?)?;
    assert!(format!("{:#}", loaded.graph()).contains("size size"));
    let gradient = |function: &dyn Fn(&Tensor) -> Result<Tensor>, x: &Tensor| {
        let x = x.requires_grad();
        Ok::<_, Error>(function(&x.pad([1, 0], 0))?.square().sum(..).backward()?.wrt(&x))
    };
    let through_loaded = |x: &Tensor| gradient(&|x| loaded.call(x), x);
    let inlined = compile(through_loaded).aot_compile(&fake(&[0..=50]))?;
    for x in [0, 1, 2, 9, 50].map(|length| saw(&[length])) {
        let expected = gradient(&|x| Ok(chain(x)), &x)?;
        assert!(same(&through_loaded(&x)?, &expected)? && same(&inlined.call(&x)?, &expected)?);
    }
    Ok(())
}
