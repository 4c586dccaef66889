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
        Ok(())
    })
}
