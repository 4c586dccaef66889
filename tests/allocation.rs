//! A warm call allocates its outputs, and no other tensor memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tracekiln::prelude::*;

struct Counting;

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every request goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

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
        let before = ALLOCATED.load(Relaxed);
        f.call(&x)?;
        let besides_output = ALLOCATED.load(Relaxed) - before - 100 * 64 * 4;
        assert!(f.stats().kernels > 4 && besides_output < 1024, "{besides_output} bytes");
        Ok(())
    })
}
