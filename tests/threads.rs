//! Compiled functions among threads.

mod common;

use std::sync::{Barrier, LazyLock};

use common::*;
use rayon::prelude::*;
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
