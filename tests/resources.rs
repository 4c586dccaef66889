//! What the library takes of a process. Each test that measures it runs alone, in a child.

#![cfg(target_os = "linux")]

mod common;

use common::*;
use tracekiln::optim::{AdamWOptions, AdamWState, adamw};
use tracekiln::prelude::*;
use tracekiln::{Precision, backend};

#[test]
fn nothing_starts_before_first_use() -> Result<()> {
    if is_alone("nothing_starts_before_first_use") {
        let (folder, threads) = (tempfile::tempdir().unwrap(), status("Threads:"));
        let f = Compiler::new().cache_dir(folder.path().join("cache")).compile(|x: &Tensor| x.exp());
        assert!(!folder.path().join("cache").exists() && f.stats() == Default::default());
        f.call(&random(&[10], 0))?;
        assert!(folder.path().join("cache").exists() && status("Threads:") == threads);
    }
    Ok(())
}

#[test]
fn dropped_functions_give_their_memory_and_mappings_back() -> Result<()> {
    if is_alone("dropped_functions_give_their_memory_and_mappings_back") {
        let x = random(&[3], 0);
        let after = |functions: std::ops::Range<i32>| {
            functions.into_iter().try_for_each(|k| compile(move |x: &Tensor| x * k).call(&x).map(drop))?;
            Ok::<_, Error>((status("VmRSS:"), std::fs::read_to_string("/proc/self/maps").unwrap().lines().count()))
        };
        let (early, late) = (after(0..1000)?, after(1000..10_000)?);
        assert!(late.0 <= early.0 + 1024 && late.1 <= early.1 + 4, "{early:?} grew to {late:?}");
    }
    Ok(())
}

#[test]
fn a_chain_of_100_000_ops_compiles_on_a_small_stack() {
    let work = || {
        let f = compile(|x: &Tensor| (0..50_000).fold(x.clone(), |x, _| (&x + &x) * 0.5));
        f.call(&vector(&[3f32, -1.0]))?.to_vec::<f32>()
    };
    assert_eq!(
        std::thread::Builder::new().stack_size(2 << 20).spawn(work).unwrap().join().unwrap().unwrap(),
        [3.0, -1.0]
    );
}

#[test]
fn training_keeps_no_tape_from_step_to_step() -> Result<()> {
    if is_alone("training_keeps_no_tape_from_step_to_step") {
        let advance = compile(|state: &mut Tensor, weight: &Tensor| *state = (state.detach() * weight).tanh());
        let (mut weight, mut state) = (random(&[2000], 0), random(&[2000], 1));
        let mut moments = AdamWState::new(&weight);
        let update = compile(|weight: &mut Tensor, gradient: &Tensor, moments: &mut AdamWState| {
            adamw(weight, gradient, moments, 1e-3, AdamWOptions::new())
        });
        let mut after = |steps: usize| {
            for _ in 0..steps {
                let tracked = weight.requires_grad();
                advance.call((&mut state, &tracked))?;
                update.call((&mut weight, &state.sum(..).backward()?.wrt(&tracked), &mut moments))?;
            }
            Ok::<_, Error>(status("VmRSS:"))
        };
        let (early, late) = (after(50)?, after(1000)?);
        assert!(late <= early + 512, "{early} kB grew to {late}");
    }
    Ok(())
}

#[test]
fn eager_mode_widens_no_whole_view_of_overlapping_windows() -> Result<()> {
    if is_alone("eager_mode_widens_no_whole_view_of_overlapping_windows") {
        // Each view has 10 million elements, which take 80 MB as i64 and 40 MB as f32.
        let windows = |dtype| Tensor::ones([100, 1999], dtype).contiguous().unfold(1, 1000, 10);
        let column = |dtype| Tensor::ones([100, 1000, 1], dtype);
        let rounding = Compiler::new().backend(backend::eager()).matmul_precision(Precision::Bf16);
        let rounded = rounding.compile(|x: &Tensor| x.unfold(1, 1000, 10).matmul(&column(DType::F32)));
        let before = status("VmHWM:");
        assert_eq!(windows(DType::I32).amax(-1).to_vec::<i32>()?, [1; 10_000]);
        assert_eq!(windows(DType::I32).matmul(&column(DType::I32)).to_vec::<i32>()?, [1000; 10_000]);
        assert_eq!(rounded.call(&Tensor::ones([100, 1999], DType::F32))?.to_vec::<f32>()?, [1000.0; 10_000]);
        assert!(status("VmHWM:") < before + 30_000, "{} kB, from {before}", status("VmHWM:"));
    }
    Ok(())
}

#[test]
#[ignore = "it computes 256 million scores"]
fn attention_on_many_threads_never_holds_its_matrix_of_scores() -> Result<()> {
    if is_alone("attention_on_many_threads_never_holds_its_matrix_of_scores") {
        let (length, pool) = (16_000, rayon::ThreadPoolBuilder::new().num_threads(64).build().unwrap());
        let f = compile(|x: &Tensor| x.scaled_dot_product_attention(x, x, None));
        let y = pool.install(|| f.call(&Tensor::full([1, length, 2], 0.5, DType::F32).contiguous()))?;
        assert!(y.to_vec::<f32>()?.iter().all(|value| (value - 0.5).abs() < 1e-4));
        // The scores would take 1,024 MB.
        assert!(status("VmHWM:") < 200_000, "{} kB", status("VmHWM:"));
    }
    Ok(())
}

#[test]
fn the_backward_pass_of_attention_never_holds_its_matrix_of_scores() -> Result<()> {
    if is_alone("the_backward_pass_of_attention_never_holds_its_matrix_of_scores") {
        let attend = |x: &Tensor| x.scaled_dot_product_attention(x, x, AttentionOptions::new().causal(true));
        let gradient = |forward: &dyn Fn(&Tensor) -> Result<Tensor>, x: &Tensor| {
            let x = x.requires_grad();
            Ok::<_, Error>(forward(&x)?.sum(..).backward()?.wrt(&x))
        };
        let x = Tensor::full([1, 7000, 2], 0.5, DType::F32).contiguous().mark_dynamic(1);
        let (in_one, in_halves) = (compile(|x: &Tensor| gradient(&|x| Ok(attend(x)), x)), compile(attend));
        for found in [in_one.call(&x)?, gradient(&|x| in_halves.call(x), &x)?] {
            // Each of the 14,000 results is a mean of values, and the scores are all alike.
            assert!((found.sum(..).item::<f32>()? - 14_000.0).abs() < 1.0);
        }
        // The scores would take 196 MB.
        assert!(status("VmHWM:") < 150_000, "{} kB", status("VmHWM:"));
    }
    Ok(())
}

#[test]
fn a_scan_of_scans_keeps_the_inner_steps_of_one_outer_step() -> Result<()> {
    if is_alone("a_scan_of_scans_keeps_the_inner_steps_of_one_outer_step") {
        let gradient = |start: &Tensor, items: &Tensor| {
            let start = start.requires_grad();
            let inner = |state: Tensor, items: Tensor| scan(state, &items, |state, item| ((state + item).sin(), ()));
            Ok::<_, Error>(scan(start.clone(), items, inner).0.sum(..).backward()?.wrt(&start))
        };
        let zeros = [&[4096][..], &[128, 128]].map(|shape| Tensor::zeros(shape, DType::F32).contiguous());
        assert_eq!(compile(gradient).call((&zeros[0], &zeros[1]))?.to_vec::<f32>()?, [1.0; 4096]);
        // All the states would take 268 MB.
        assert!(status("VmHWM:") < 150_000, "{} kB", status("VmHWM:"));
    }
    Ok(())
}

#[test]
fn all_variants_and_functions_share_one_packed_copy_of_a_weight() -> Result<()> {
    if is_alone("all_variants_and_functions_share_one_packed_copy_of_a_weight") {
        // Resident pages of files are left out: they are this unoptimized program's own code.
        let held = || status("RssAnon:");
        let weights: Vec<Tensor> = (1..=4).map(|k| Tensor::from_vec(vec![k as f32; 1 << 22], [2048, 2048])).collect();
        let model =
            |x: &Tensor, shift: &i64| weights.iter().fold(x + *shift, |x, weight| x.linear(weight, None) / 2048);
        let (f, x) = (compile(model), Tensor::ones([1, 2048], DType::F32));
        for shift in 0..8 {
            assert_eq!(f.call((&x, &shift))?.to_vec::<f32>()?, [24.0 * (1 + shift) as f32; 2048]);
        }
        let other = compile(model).aot_compile((&x, &9))?;
        // The weights take 65,536 kB, and so does one packed copy.
        assert!(f.stats().compiles == 8 && held() < 145_000, "{} kB", held());

        drop((f, other));
        assert!(held() < 80_000, "{} kB stay", held());
    }
    Ok(())
}

#[test]
fn a_large_scratch_is_freed_with_its_function_though_others_live() -> Result<()> {
    if is_alone("a_large_scratch_is_freed_with_its_function_though_others_live") {
        let (small, x) = (compile(|x: &Tensor| x.softmax(-1)), Tensor::from_vec(vec![1f32; 1 << 24], [1, 1 << 24]));
        small.call(&random(&[4, 100], 0))?;
        let before = status("RssAnon:");
        // Its one row of exponentials takes 65,536 kB.
        let large = compile(|x: &Tensor| x.softmax(-1).amax(-1));
        large.call(&x)?;
        assert!(status("RssAnon:") > before + 60_000);
        drop(large);
        assert!(status("RssAnon:") < before + 10_000);
    }
    Ok(())
}

#[test]
fn declared_sizes_take_no_memory_once_they_are_dropped() -> Result<()> {
    if is_alone("declared_sizes_take_no_memory_once_they_are_dropped") {
        let declare = |ranges: std::ops::Range<usize>| {
            ranges
                .into_iter()
                .try_for_each(|most| Tensor::fake([Dim::dynamic("n", 0..=most) * 2 + 1], DType::F32).check())
        };
        declare(0..100)?;
        let before = status("RssAnon:");
        declare(100..100_000)?;
        assert!(status("RssAnon:") < before + 200, "{before} kB grew to {}", status("RssAnon:"));
    }
    Ok(())
}

#[test]
fn the_caller_does_the_work_where_no_thread_can_be_started() -> Result<()> {
    const NAME: &str = "the_caller_does_the_work_where_no_thread_can_be_started";
    if child_task().is_none() {
        // No system has the addresses for such a stack. With one thread, the test harness runs the test itself.
        let output = child(NAME, "").arg("--test-threads=1").env("RUST_MIN_STACK", (1u64 << 60).to_string()).output();
        assert!(
            output.as_ref().is_ok_and(|own| String::from_utf8_lossy(&own.stdout).contains("1 passed")),
            "{output:?}"
        );
        return Ok(());
    }
    assert!(std::thread::Builder::new().spawn(|| ()).is_err());
    let y = compile(|x: &Tensor| x.exp().sum(-1)).call(&Tensor::zeros([1000, 1000], DType::F32))?;
    assert_eq!(y.to_vec::<f32>()?, [1000.0; 1000]);
    Ok(())
}

#[test]
fn calls_in_a_forked_child_leak_nothing() -> Result<()> {
    if is_alone("calls_in_a_forked_child_leak_nothing") {
        let (f, x) = (compile(|x: &Tensor| x.tanh().sum(-1)), random(&[300, 300], 0));
        let expected = f.call(&x)?.to_vec::<f32>()?;
        // The helpers are then asleep, and hold no lock.
        std::thread::sleep(std::time::Duration::from_millis(300));
        let leaks_nothing = || {
            let after = |calls: usize| {
                (0..calls).for_each(|_| assert_eq!(f.call(&x).unwrap().to_vec::<f32>().unwrap(), expected));
                status("RssAnon:")
            };
            after(1000) + 300 > after(3000)
        };
        let mut outcome = -1;
        // SAFETY: the copy only computes, and ends without returning. `outcome` is an integer to write to.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(i32::from(!leaks_nothing())),
                copy => libc::waitpid(copy, &mut outcome, 0),
            };
        }
        assert_eq!(outcome, 0);
    }
    Ok(())
}

#[test]
fn a_float_that_keeps_changing_gets_one_warning_with_no_subscriber() -> Result<()> {
    const NAME: &str = "a_float_that_keeps_changing_gets_one_warning_with_no_subscriber";
    if child_task().is_none() {
        let said = String::from_utf8(child(NAME, "").output().unwrap().stderr).unwrap();
        assert!(said.lines().count() == 1 && said.contains("run eagerly") && said.contains("as a tensor"), "{said}");
        return Ok(());
    }
    let f = compile(|x: &Tensor, rate: &f32| x * *rate);
    (0..12).try_for_each(|step| f.call((&Tensor::scalar(1f32), &(step as f32))).map(drop))
}
