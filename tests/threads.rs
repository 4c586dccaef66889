//! Compiled functions among threads.

mod common;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, LazyLock};
use std::time::Duration;

use common::*;
use rayon::prelude::*;
use tracekiln::backend::{Backend, CompiledGraph};
use tracekiln::prelude::*;

type Unary = Compiled<'static, fn(&Tensor) -> Tensor>;

static SOFTMAX: LazyLock<Unary> = LazyLock::new(|| compile(|x: &Tensor| x.softmax(-1)));

#[test]
fn first_calls_that_race_compile_once() -> Result<()> {
    let (x, start) = (random(&[200, 300], 0), Barrier::new(8));
    let broken = compile(|x: &Tensor| Ok(if x.sum(..).isnan().item()? { x.clone() } else { x.softmax(-1) }));
    let expected = x.softmax(-1);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                start.wait();
                for y in [SOFTMAX.call(&x), broken.call(&x)] {
                    assert!(y.unwrap().allclose(&expected, 1e-5, 1e-7).unwrap());
                }
            });
        }
    });
    assert_eq!((SOFTMAX.stats().compiles, broken.stats().traces), (1, 1));
    Ok(())
}

#[test]
fn calls_from_inside_a_rayon_loop_finish() -> Result<()> {
    let (f, x) = (compile(|x: &Tensor, k: &Tensor| (x * k).tanh().sum(-1)), random(&[300, 300], 0));
    let call = |k: i32| f.call((&x, &Tensor::scalar(k as f32)))?.to_vec::<f32>();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    let together = pool.install(|| (0..64).into_par_iter().map(call).collect::<Result<Vec<_>>>())?;
    assert!(together == (0..64).map(call).collect::<Result<Vec<_>>>()? && f.stats().compiles == 1);
    Ok(())
}

#[test]
fn a_warm_call_does_not_wait_for_a_compile() -> Result<()> {
    let (tracing, called) = (Barrier::new(2), Barrier::new(2));
    let f = compile(|x: &Tensor, slow: &bool| {
        if *slow {
            tracing.wait();
            called.wait();
        }
        x + 1
    });
    let x = Tensor::scalar(1i64);
    f.call((&x, &false))?;
    std::thread::scope(|scope| {
        scope.spawn(|| f.call((&x, &true)).unwrap());
        tracing.wait();
        assert_eq!(f.call((&x, &false)).unwrap().item::<i64>().unwrap(), 2);
        called.wait();
    });
    Ok(())
}

#[test]
fn a_pool_thread_does_not_wait_forever_for_a_trace_that_waits_for_it() -> Result<()> {
    static F: LazyLock<Unary> = LazyLock::new(|| {
        compile(|x: &Tensor| {
            if tracekiln::is_compiling() {
                // What work stealing can bring about when the closure itself uses the pool.
                let (sender, receiver) = std::sync::mpsc::channel();
                rayon::spawn(move || sender.send(F.call(&Tensor::scalar(1i64))).unwrap());
                assert_eq!(receiver.recv().unwrap().unwrap().item::<i64>().unwrap(), 2);
            }
            x + 1
        })
    });
    assert_eq!(F.call(&Tensor::scalar(5i64))?.item::<i64>()?, 6);
    Ok(())
}

/// The native back end, after a wait.
struct Slow(Duration);

impl Backend for Slow {
    fn name(&self) -> &str {
        "slow"
    }

    fn compile(&self, graph: &tracekiln::Graph) -> Result<CompiledGraph> {
        std::thread::sleep(self.0);
        tracekiln::backend::native().compile(graph)
    }
}

#[test]
fn first_calls_from_a_pool_are_all_compiled_however_long_that_takes() -> Result<()> {
    let (x, long) = (random(&[50, 300], 0), Duration::from_millis(5500));
    let expected = compile(|x: &Tensor| x.exp().sum(-1)).call(&x)?.to_vec::<f32>()?;
    let first_calls = |compiling: Duration, tracing: Duration| {
        let traces = AtomicUsize::new(0);
        let f = Compiler::new().fullgraph(true).backend(Slow(compiling)).compile(|x: &Tensor| {
            std::thread::sleep(if traces.fetch_add(1, Relaxed) == 0 { tracing } else { Duration::ZERO });
            assert!(tracekiln::is_compiling());
            x.exp().sum(-1)
        });
        let pool = rayon::ThreadPoolBuilder::new().num_threads(8).build().unwrap();
        pool.broadcast(|_| assert_eq!(f.call(&x).unwrap().to_vec::<f32>().unwrap(), expected));
        assert_eq!((f.stats().compiles, f.stats().eager_calls), (1, 0));
        traces.load(Relaxed)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| first_calls(Duration::ZERO, long));
        assert_eq!(first_calls(long, Duration::ZERO), 1);
    });
    Ok(())
}

#[test]
fn a_trace_that_waits_on_rayon_leaves_other_jobs_alone() -> Result<()> {
    let (pool, count) = (rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap(), Global::new("count", 0i64));
    let f = compile(|x: &Tensor| {
        rayon::join(rayon::yield_now, rayon::yield_now);
        x + 1
    });
    let (x, traced_jobs) = (Tensor::scalar(1i64), AtomicUsize::new(0));
    pool.scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|_| {
                traced_jobs.fetch_add(usize::from(tracekiln::is_compiling()), Relaxed);
                count.set(count.get() + 1);
            });
        }
        assert!(no_grad(|| f.call(&x)).is_ok());
    });
    count.set(0);
    assert_eq!((f.call(&x)?.item::<i64>()?, count.get(), traced_jobs.into_inner(), f.stats().compiles), (2, 0, 0, 1));
    Ok(())
}

#[test]
fn a_closure_may_use_the_pool_that_calls_it() -> Result<()> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let f = compile(|x: &Tensor| x + pool.install(|| 1));
    assert_eq!(pool.install(|| f.call(&Tensor::scalar(1i64)))?.item::<i64>()?, 2);
    Ok(())
}

#[test]
#[cfg(target_arch = "x86_64")]
fn results_do_not_depend_on_the_callers_floating_point_mode() -> Result<()> {
    /// Flush to zero, round towards zero, and denormals are zero, on top of the default.
    const ODD_MODE: u32 = 0x1f80 | 1 << 15 | 3 << 13 | 1 << 6;
    fn swap_mode(mode: u32) -> u32 {
        let mut before = 0u32;
        // SAFETY: both addresses are those of a `u32`, and the mode has no reserved bit.
        unsafe { std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut before, in(reg) &raw const mode) };
        before
    }

    let halves = Tensor::full([400, 600], 3e-5, DType::F16).contiguous();
    let function = |x: &Tensor| {
        let wide = x.cast(DType::F32);
        vec![wide.matmul(&x.t().narrow(1, 0, 16).cast(DType::F32)), &wide * 1e-36 + 1e-42, &wide / 3, wide]
    };
    let forms = || -> Result<Vec<Vec<u32>>> {
        let mut results = function(&halves.narrow(0, 0, 16));
        for target in tracekiln::Target::supported() {
            results.extend(Compiler::new().targets([target]).compile(function).call(&halves)?);
        }
        results.iter().map(|own| Ok(own.to_vec::<f32>()?.into_iter().map(f32::to_bits).collect())).collect()
    };
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(3).start_handler(|_| _ = swap_mode(ODD_MODE)).build().unwrap();
    let (got, mode_after) = pool.install(|| (forms(), swap_mode(ODD_MODE)));
    assert!(got? == forms()? && mode_after & !0x3f == ODD_MODE);
    Ok(())
}
