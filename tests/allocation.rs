//! A warm call allocates its outputs, and no other tensor memory.

#[path = "common/counting.rs"]
mod counting;

use tracekiln::prelude::*;

#[test]
fn a_warm_call_allocates_only_its_outputs() -> Result<()> {
    let weight = Tensor::randn([64, 64], DType::F32, 0) * 0.1;
    let layer = |x: Tensor| {
        let q = x.linear(&weight, None).gelu();
        (q.scaled_dot_product_attention(&q, &q, None) + x).layer_norm(None, None, 1e-5)
    };
    let f = compile(|x: &Tensor| (0..4).fold(x.clone(), |x, _| layer(x)));
    let x = Tensor::randn([100, 64], DType::F32, 1);
    // One thread, so that the pool's own start-up is not counted and the workspace stays on the heap.
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(|| {
        f.call(&x)?;
        let before = counting::allocated();
        f.call(&x)?;
        let besides_output = counting::allocated() - before - 100 * 64 * 4;
        assert!(f.stats().kernels > 4 && besides_output < 1024, "{besides_output} bytes");
        a_long_loop_holds_no_more_than_a_short_one()
    })
}

/// It is no test of its own, since the count is of the whole process.
fn a_long_loop_holds_no_more_than_a_short_one() -> Result<()> {
    let step = |(x, left): (Tensor, Tensor)| (x.gather(0, &x.argsort(0, true)).cumsum(0).flip(0).sin(), left - 1);
    let f = compile(|x: &Tensor, steps: &Tensor| while_loop((x.clone(), steps.clone()), |(_, left)| left.gt(0), step));
    let x = Tensor::randn([1000], DType::F32, 0);
    let [_, short, long] =
        [1i64, 4, 400].map(|steps| counting::peak_of(|| drop(f.call((&x, &Tensor::scalar(steps))).unwrap())));
    assert!(long < 2 * short, "{long} bytes, and {short} for a short loop");
    Ok(())
}
