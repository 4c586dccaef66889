//! Variants, recompiles, globals and graph breaks: `compile` gives eager mode's answer in any order of calls.

mod common;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use common::*;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tracekiln::prelude::*;

#[test]
fn marks_say_ahead_which_sizes_change() -> Result<()> {
    let bias = random(&[4], 0);
    let f = compile(|x: &Tensor| (x + &bias).sum(0));
    f.call(&random(&[1, 4], 1).mark_dynamic(0))?;
    let x = random(&[3, 4], 2);
    assert!(f.call(&x)?.allclose(&(&x + &bias).sum(0), 1e-6, 1e-6)? && f.stats().compiles == 1);

    let f = compile(|x: &Tensor| x + 1);
    for size in [2, 3, 4, 2] {
        f.call(&random(&[size], 0).mark_static(0))?;
    }
    assert_eq!(f.stats().compiles, 3);
    Ok(())
}

#[test]
fn a_recompile_names_the_guard_with_both_values() -> Result<()> {
    let gain = Global::new("gain", 2.0f64);
    let f = compile(|x: &Tensor| if x.size(0) > 5 { x * gain.get() } else { x - gain.get() });
    for size in [2, 3, 9] {
        f.call(&random(&[size], 0))?;
    }
    gain.set(2.5);
    f.call(&random(&[9], 0))?;
    let reasons = f.recompile_reasons();
    assert!(reasons[0].contains("args.0 has shape [3], but the function was compiled for 2 on axis 0"), "{reasons:?}");
    assert!(reasons[1].contains("needs args.0.size(0) <= 5, but the call has [args.0.size(0) = 9]"), "{reasons:?}");
    assert!(reasons[2].contains("global `gain` is 2.5, but the function was compiled for 2.0"), "{reasons:?}");
    Ok(())
}

#[test]
fn past_the_limit_calls_run_eagerly_with_one_warning() -> Result<()> {
    let f = compile(|x: &Tensor, state: &mut Tensor, k: &i32| {
        *state += *k;
        x * *k
    });
    let (x, mut state) = (Tensor::scalar(1i64), Tensor::scalar(0i64));
    let warnings = warnings_of(|| {
        (0..12).for_each(|k| assert_eq!(f.call((&x, &mut state, &k)).unwrap().item::<i64>().unwrap(), i64::from(k)))
    });
    assert!(warnings.len() == 1 && warnings[0].contains("args.2 is 8"), "{warnings:?}");
    f.call((&x, &mut state, &3))?;
    assert_eq!((state.item::<i64>()?, f.stats().compiles, f.stats().eager_calls), (69, 8, 4));
    Ok(())
}

#[test]
fn a_failed_or_panicking_trace_poisons_nothing() -> Result<()> {
    let f = Compiler::new().recompile_limit(1).fail_on_recompile_limit(true).compile(|x: &Tensor, sane: &bool| {
        assert!(*sane);
        x.reshape([2, 2])
    });
    for _ in 0..3 {
        refused(f.call((&random(&[5], 0), &true)), ErrorKind::Shape, &["[5]"]);
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| f.call((&random(&[4], 0), &false)))).is_err());
    }
    assert!(!tracekiln::is_compiling());
    assert_eq!(f.call((&random(&[4], 0), &true))?.dims(), [2, 2]);
    Ok(())
}

#[test]
fn a_global_can_change_shape_and_be_set_by_the_function() -> Result<()> {
    let seen = Global::new("seen", (vector::<f32>(&[]), Dim::from(0)));
    let f = compile(|x: &Tensor| {
        let (all, count) = seen.get();
        seen.set((Tensor::cat(&[&all, x], 0), count + 1));
        seen.get().0.sum(..)
    });
    for step in 1..=6 {
        assert_eq!(f.call(&vector(&[2f32]))?.item::<f32>()?, 2.0 * step as f32);
    }
    assert_eq!((seen.get().0.dims(), seen.get().1.get()?, f.stats().compiles), (vec![6], 6, 2));
    Ok(())
}

#[test]
fn a_path_that_was_seen_runs_without_the_closure() -> Result<()> {
    let runs = AtomicUsize::new(0);
    let f = compile(|x: &Tensor, steps: &mut Tensor| {
        runs.fetch_add(1, Relaxed);
        let mut x = x.clone();
        while x.amax(..).gt(1.0).item()? {
            (x, *steps) = (x * 0.5, &*steps + 1);
        }
        Ok(x)
    });
    let mut steps = Tensor::scalar(0i64);
    for (start, end) in [(3f32, 0.75f32), (0.5, 0.5), (7.0, 0.875), (4.0, 1.0), (0.25, 0.25), (6.0, 0.75)] {
        assert_eq!(f.call((&vector(&[start]), &mut steps))?.item::<f32>()?, end);
    }
    assert_eq!((steps.item::<i64>()?, runs.load(Relaxed), f.stats().traces), (10, 3, 3));
    // The paths share their beginnings: four graphs end in a read, and three end the call.
    assert_eq!((f.stats().compiles, f.stats().graph_breaks), (7, 4));
    assert!(
        f.recompile_reasons()[0].contains("read false bool[], but what follows was compiled for true"),
        "{:?}",
        f.recompile_reasons()
    );
    Ok(())
}

#[test]
fn printing_and_whole_reads_stay_right() -> Result<()> {
    let f = compile(|x: &Tensor| {
        Ok((format!("{}", x + 1), Tensor::from_vec(x.to_vec::<i64>()?.repeat(2), [4]) * x.sum(..)))
    });
    for [a, b] in [[1i64, 2], [3, 4], [1, 2]] {
        let (text, y) = f.call(&vector(&[a, b]))?;
        assert_eq!(
            (text, y.to_vec::<i64>()?),
            (format!("[{}, {}] i64[2]", a + 1, b + 1), [a, b, a, b].map(|v| v * (a + b)).to_vec())
        );
    }
    assert_eq!(f.stats().traces, 2);
    Ok(())
}

#[test]
fn the_closure_can_handle_an_error_that_a_read_finds() -> Result<()> {
    let table = vector(&[10f32, 20.0]);
    let f = compile(|i: &Tensor| Tensor::scalar(table.index_select(0, i).item::<f32>().unwrap_or(-1.0)));
    for (index, expected) in [(5i64, -1.0), (1, 20.0), (5, -1.0), (1, 20.0)] {
        assert_eq!(f.call(&vector(&[index]))?.item::<f32>()?, expected);
    }
    Ok(())
}

#[test]
fn a_whole_graph_refuses_a_read_and_says_the_way_out() {
    let (body, line) = (|x: &Tensor| x * x.item::<f32>().unwrap_or(0.0), line!());
    let parts = [&*format!("variants.rs:{line}"), "item", "cond", "while_loop"];
    refused(Compiler::new().fullgraph(true).compile(body).call(&vector(&[1f32])), ErrorKind::GraphBreak, &parts);
    refused(compile(body).aot_compile(&vector(&[1f32])), ErrorKind::GraphBreak, &parts);
}

#[test]
fn an_untraced_function_runs_at_every_call_on_real_tensors() -> Result<()> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let positive = tracekiln::untraced(|x: &Tensor, count: &mut Dim| {
        CALLS.fetch_add(usize::from(!tracekiln::is_compiling()), Relaxed);
        let kept: Vec<f32> = x.to_vec::<f32>()?.into_iter().filter(|&x| x > 0.0).collect();
        *count = kept.len().into();
        Ok(vector(&kept))
    });
    let f = compile(|x: &Tensor| {
        let (doubled, mut count) = (x * 2.0, Dim::from(0));
        Ok(positive.call((&doubled, &mut count))?.sum(..) * count + doubled.amin(..))
    });
    for (x, expected) in
        [([1f32, -2.0, 3.0], 12.0), ([1.0, 1.0, 1.0], 20.0), ([-1.0, -1.0, -1.0], -2.0), ([0.0, 0.0, 4.0], 8.0)]
    {
        assert_eq!(f.call(&vector(&x))?.item::<f32>()?, expected);
    }
    // The call that found no path for its size ran it once more.
    assert_eq!((f.stats().traces, CALLS.load(Relaxed)), (2, 5));
    refused(f.aot_compile(&vector(&[1f32])), ErrorKind::GraphBreak, &["untraced", "custom op"]);
    Ok(())
}

#[test]
fn a_traced_tensor_on_another_thread_says_what_to_do() {
    let f = compile(|x: &Tensor| std::thread::scope(|scope| scope.spawn(|| x + 1).join().unwrap()));
    refused(f.call(&vector(&[1f32])), ErrorKind::Trace, &["another thread", "leave threads to the compiled code"]);
}

#[derive(Clone, Copy, Debug)]
struct Call {
    rows: usize,
    columns: usize,
    take: usize,
    repeats: usize,
    sign: f64,
    gain: f64,
    offset: f32,
}

#[test]
fn shuffled_calls_agree_with_eager_mode() -> Result<()> {
    // With a subscriber, the functions that pass their limit do not say so on stderr.
    let mut outcome = Ok(());
    assert!(!warnings_of(|| outcome = shuffle_calls()).is_empty());
    outcome
}

fn shuffle_calls() -> Result<()> {
    let (gain, offset) = (Global::new("gain", 1.0), Global::new("offset", Tensor::scalar(0f32)));
    for seed in 0..40u64 {
        // Each seed has its own mix of features, so that some stay within the recompile limit and some do not.
        let has = |feature: u32| seed >> feature & 1 == 1;
        let body = |x: &Tensor, log: &mut Tensor, take: &Dim, repeats: &usize| -> Result<Tensor> {
            let mut y = x.narrow(1, 0, (*take).min(x.size(1))) + offset.get();
            y = (0..if has(0) { *repeats } else { 1 }).fold(y, |y, _| y * if has(1) { gain.get() } else { 2.0 });
            if has(2) && x.size(0) > 2 {
                y = y.flip(0);
            }
            *log = Tensor::cat(&[log.clone(), y.sum(..).unsqueeze(0)], 0);
            if has(3) && x.sum(..).gt(0).item()? {
                y = -y;
            }
            Ok(if has(4) { cond(&y.sum(..).lt(0), || y.abs(), || &y + log.size(0)) } else { y })
        };
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut calls: Vec<Call> = (0..12)
            .map(|_| Call {
                rows: rng.random_range(0..5),
                columns: rng.random_range(1..4),
                take: rng.random_range(0..4),
                repeats: rng.random_range(0..3),
                sign: if rng.random() { 1.0 } else { -1.0 },
                gain: if rng.random() { 0.5 } else { -0.0 },
                offset: rng.random_range(-3..3) as f32,
            })
            .collect();
        for _ in 0..2 {
            calls.shuffle(rng);
            let (f, mut log, mut eager_log) = (compile(body), vector::<f32>(&[]), vector::<f32>(&[]));
            for call in calls.iter().chain(&calls) {
                gain.set(call.gain);
                offset.set(Tensor::scalar(call.offset));
                let x = Tensor::arange(0, call.rows * call.columns, DType::F32).reshape([call.rows, call.columns])
                    * call.sign;
                let got = f.call((&x, &mut log, &call.take.into(), &call.repeats))?;
                let expected = body(&x, &mut eager_log, &call.take.into(), &call.repeats)?;
                let same = got.dims() == expected.dims()
                    && got.allclose(&expected, 0.0, 0.0)?
                    && log.to_vec::<f32>()? == eager_log.to_vec::<f32>()?;
                assert!(same, "seed {seed}, {call:?}: {got} and not {expected}");
            }
            assert!(f.stats().traces <= 8 && f.stats().eager_calls < 16, "seed {seed}: {:?}", f.stats());
        }
    }
    Ok(())
}

#[test]
fn an_untraced_function_and_its_caller_see_each_others_globals() -> Result<()> {
    let count = Global::new("count", Tensor::scalar(0i64));
    let bump = tracekiln::untraced({
        let count = count.clone();
        move || count.set(count.get() * 2 + 1)
    });
    let f = compile(|set_first: &bool| {
        if *set_first {
            count.set(Tensor::scalar(10i64));
        }
        let before = count.get();
        bump.call(()).map(|()| count.get() - before)
    });
    for (set_first, expected) in [(false, 1), (false, 2), (true, 11), (false, 22), (true, 11)] {
        assert_eq!(f.call(&set_first)?.item::<i64>()?, expected);
    }
    Ok(())
}

#[test]
fn a_warm_call_runs_an_untraced_function_once() -> Result<()> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let log = tracekiln::untraced(|_: &Tensor| _ = CALLS.fetch_add(1, Relaxed));
    let f = compile(|x: &Tensor| log.call(x).and_then(|()| x.sum(..).gt(0).item::<bool>()));
    let round =
        || [vector(&[1i64; 3]), vector(&[-1i64; 5]), vector(&[1i64; 3])].iter().try_for_each(|x| f.call(x).map(drop));
    round()?;
    CALLS.store(0, Relaxed);
    round()?;
    assert_eq!(CALLS.load(Relaxed), 3);
    Ok(())
}

#[test]
fn a_read_that_eager_mode_could_unwrap_does_not_panic() -> Result<()> {
    let (runs, table) = (AtomicUsize::new(0), vector(&[10f32, 20.0]));
    let in_branch = compile(|x: &Tensor| {
        runs.fetch_add(1, Relaxed);
        cond(&x.gt(0), || x * x.item::<f32>().unwrap(), || x.clone())
    });
    for x in [3f32, 4.0, 5.0] {
        assert_eq!(in_branch.call(&Tensor::scalar(x))?.item::<f32>()?, x * x);
    }
    // Only the first call tried to trace.
    assert_eq!(runs.load(Relaxed), 4);

    let beside_a_failure = compile(|i: &Tensor| {
        let row = table.index_select(0, i);
        if i.lt(2).item::<bool>().unwrap() { row } else { vector(&[0f32]) }
    });
    assert_eq!(beside_a_failure.call(&vector(&[7i64]))?.item::<f32>()?, 0.0);
    Ok(())
}

#[test]
fn a_failed_call_sets_no_global_and_no_state_however_it_runs() -> Result<()> {
    let count = Global::new("count", Tensor::scalar(0i64));
    for limit in [0, 8] {
        let inner = Compiler::new().recompile_limit(limit).compile(|state: &mut Tensor| {
            *state += 1;
            count.set(count.get() + 1);
            state.reshape([5])
        });
        let (outer, mut state) = (compile(|state: &mut Tensor| inner.call(state).is_err()), Tensor::scalar(0i64));
        assert!(inner.call(&mut state).is_err() && outer.call(&mut state)?);
        assert_eq!((count.get().item::<i64>()?, state.item::<i64>()?), (0, 0));
    }
    Ok(())
}

#[test]
fn a_size_that_is_used_as_text_or_as_a_power_is_guarded() -> Result<()> {
    let f = compile(|x: &Tensor, layer: &Dim| (format!("layer {layer}"), x.pow(x.size(0))));
    for size in 1..4usize {
        let (text, y) = f.call((&vector(&vec![2i64; size]), &size.into()))?;
        assert_eq!((text, y.to_vec::<i64>()?), (format!("layer {size}"), vec![1 << size; size]));
    }
    Ok(())
}

#[test]
fn a_shape_that_depends_on_data_is_one_graph_for_every_count() -> Result<()> {
    let calls = Global::new("calls", Tensor::scalar(0i64));
    let positives = compile(|x: &Tensor| {
        calls.set(calls.get() + 1);
        let kept = x.masked_select(&x.gt(0));
        (kept.cumsum(0), kept.size(0))
    });
    for count in [2, 0, 1, 5, 3] {
        let (sums, size) = positives.call(&Tensor::arange(count - 4, count + 1, DType::I64))?;
        assert_eq!(
            (sums.to_vec::<i64>()?, size.get()?),
            ([1, 3, 6, 10, 15][..count as usize].to_vec(), count as usize)
        );
    }
    assert_eq!((positives.stats().traces, calls.get().item::<i64>()?), (1, 5));
    assert_eq!(positives.stats().compiles, 1);
    let (_, size): (Tensor, Dim) = positives.aot_compile(&vector(&[1i64, 0]))?.call(&vector(&[3i64, 4]))?;
    assert_eq!(size.get()?, 2);
    Ok(())
}

#[test]
fn a_declared_size_may_be_a_multiple_and_a_requirement_is_a_guard() -> Result<()> {
    let patches =
        |x: &Tensor| x.size(0).require_at_most(29).map(|()| x.narrow(0, 1, x.size(0) - 1).reshape((-1, 14)).sum(-1));
    let example = Tensor::fake([Dim::dynamic("patches", 1..) * 14 + 1], DType::F32);
    let (f, ones) =
        (reloaded(&compile(patches).aot_compile(&example)?)?, |length: usize| Tensor::ones([length], DType::F32));
    let outer = compile(|x: &Tensor| f.call::<_, Tensor>(x));
    for length in [15, 29] {
        assert_eq!(f.call::<_, Tensor>(&ones(length))?.to_vec::<f32>()?, vec![14.0; length / 14]);
        assert_eq!(outer.call(&ones(length))?.to_vec::<f32>()?, vec![14.0; length / 14]);
        // SAFETY: the guards have just accepted such a call.
        assert_eq!(unsafe { f.clone().disable_guard_check() }.call::<_, Tensor>(&ones(length))?.dims(), [length / 14]);
    }
    refused(f.call::<_, Tensor>(&ones(20)), ErrorKind::Guard, &["14*patches + 1 = 15"]);
    refused(f.call::<_, Tensor>(&ones(1)), ErrorKind::Guard, &["14*patches + 1 with patches in 1.. on axis 0"]);
    refused(f.call::<_, Tensor>(&ones(43)), ErrorKind::Guard, &["require_at_most"]);
    refused(outer.call(&ones(20)), ErrorKind::Guard, &["20", "14*patches + 1 = 15"]);
    refused(patches(&ones(43)), ErrorKind::Shape, &["43 is not at most 29"]);
    Ok(())
}
