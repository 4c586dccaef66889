//! The host's side: ordering, limits, graphs and settings.

#[macro_use]
mod common;

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr::{null, null_mut};

use common::gpu::{Gpu, Handle, Shape, kernel};
use common::{assert_reports, isolated, stand_in};

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const INVALID_CONTEXT: u32 = 201;
const INVALID_PTX: u32 = 218;
const UNSUPPORTED_PTX_VERSION: u32 = 222;
const NOT_READY: u32 = 600;

fn increment(gpu: &Gpu) -> Handle {
    gpu.load(&kernel("", "ld.global.u32 %r0, [%my_in]; add.u32 %r0, %r0, 1; st.global.u32 [%my_out], %r0;")).unwrap()
}

/// A word of mapped pinned memory, and its address.
fn pinned_word(gpu: &Gpu) -> (&'static std::cell::Cell<u32>, u64) {
    let mut word = null_mut();
    assert_eq!(cu!(gpu, cuMemHostAlloc(&mut word => *mut Handle, 4 => usize, 2 => c_uint)), 0);
    // SAFETY: the word is aligned and never freed, and the stand-in writes it only while this thread waits for it.
    (unsafe { &*word.cast() }, word.addr() as u64)
}

fn count(gpu: &Gpu, name: &CStr) -> u64 {
    // SAFETY: the name ends in a NUL.
    unsafe { gpu.symbol::<unsafe extern "C" fn(*const c_char) -> u64>("standInCount")(name.as_ptr()) }
}

#[test]
fn work_runs_only_when_waited_for() {
    let gpu = stand_in();
    let ((word, address), device, stream) = (pinned_word(&gpu), gpu.allocate(4), gpu.stream);
    let (mut event, mut elapsed) = (null_mut(), -1.0);
    assert_eq!(cu!(gpu, cuEventCreate(&mut event => *mut Handle, 0 => c_uint)), 0);

    word.set(1);
    assert_eq!(cu!(gpu, cuMemcpyHtoDAsync_v2(device => u64, address => u64, 4 => usize, stream => Handle)), 0);
    assert_eq!(gpu.launch(increment(&gpu), Shape(1, 1, 0), device, address), 0);
    assert_eq!(cu!(gpu, cuEventRecord(event => Handle, stream => Handle)), 0);
    assert_eq!(cu!(gpu, cuMemsetD8Async(device => u64, 2 => u8, 4 => usize, stream => Handle)), 0);
    assert_eq!(cu!(gpu, cuMemcpyDtoHAsync_v2(address => u64, device => u64, 4 => usize, stream => Handle)), 0);
    word.set(10);

    assert_eq!(cu!(gpu, cuEventElapsedTime(&mut elapsed => *mut f32, event => Handle, event => Handle)), NOT_READY);
    assert_eq!((cu!(gpu, cuEventSynchronize(event => Handle)), word.get()), (0, 11));
    assert_eq!(cu!(gpu, cuEventElapsedTime(&mut elapsed => *mut f32, event => Handle, event => Handle)), 0);
    assert_eq!((gpu.synchronize(), word.get(), elapsed), (0, 0x0202_0202, 0.0));
}

#[test]
fn copies_cross_pages() {
    let gpu = stand_in();
    let words: Vec<u32> = (0..5000).collect();
    let (to, from) = (gpu.allocate(30_000) + 44, gpu.upload(&words) + 400);
    assert_eq!(cu!(gpu, cuMemcpyDtoDAsync_v2(to => u64, from => u64, 19_600 => usize, gpu.stream => Handle)), 0);
    assert_eq!(gpu.download(to, 4900).unwrap(), words[100..]);
}

#[test]
fn a_copy_out_of_bounds_is_refused() {
    assert_reports("out of bounds", |gpu| assert_eq!(gpu.download(gpu.upload(&[1]), 2), Err(INVALID_VALUE)));
}

#[test]
fn a_context_is_current_on_one_thread() {
    let gpu = stand_in();
    let free = gpu.symbol::<extern "C" fn(u64) -> c_uint>("cuMemFree_v2");
    let address = gpu.allocate(4);
    assert_eq!(std::thread::spawn(move || free(address)).join().unwrap(), INVALID_CONTEXT);
    assert_eq!(cu!(gpu, cuCtxPopCurrent_v2(null_mut() => *mut Handle)), 0);
    assert_eq!(free(address), INVALID_CONTEXT);
}

#[test]
fn graphs_follow_their_edges() {
    #[repr(C)]
    struct Params(Handle, [c_uint; 7], *const *const u64, Handle);

    let gpu = stand_in();
    let (function, counter) = (increment(&gpu), gpu.upload(&[0]));
    let (mut graph, mut node, mut executable) = (null_mut(), null_mut(), null_mut());
    assert_eq!(cu!(gpu, cuGraphCreate(&mut graph => *mut Handle, 0 => c_uint)), 0);
    let chain = [counter, gpu.allocate(4), gpu.allocate(4), gpu.allocate(4), counter];
    for (index, ends) in chain.windows(2).enumerate() {
        let (arguments, previous) = ([&raw const ends[0], &raw const ends[1]], node);
        let params = Params(function, [1, 1, 1, 1, 1, 1, 0], arguments.as_ptr(), null_mut());
        let dependencies = if index == 0 { null() } else { &raw const previous };
        let status = cu!(gpu, cuGraphAddKernelNode(
            &mut node => *mut Handle, graph => Handle,
            dependencies => *const Handle, index.min(1) => usize, &params => *const Params
        ));
        assert_eq!(status, 0);
    }
    assert_eq!(cu!(gpu, cuGraphInstantiateWithFlags(&mut executable => *mut Handle, graph => Handle, 0 => u64)), 0);
    assert_eq!(cu!(gpu, cuGraphDestroy(graph => Handle)), 0);
    for _ in 0..3 {
        assert_eq!(cu!(gpu, cuGraphLaunch(executable => Handle, gpu.stream => Handle)), 0);
    }
    assert_eq!(cu!(gpu, cuGraphExecDestroy(executable => Handle)), 0);
    assert_eq!(gpu.download(counter, 1), Ok(vec![12]));
}

#[test]
fn unsupported_text_is_refused_with_its_line() {
    let body = |gpu: Gpu| {
        for (line, reason) in [
            ("add.f32 %r0, %r0, %r0;", "needs `.rn`"),
            ("sin.approx.f32 %r0, %r0;", "unsupported instruction"),
            ("add.sat.s32 %r0, %r0, %r0;", "unsupported instruction"),
            ("ld.acquire.gpu.global.u32 %r0, [%in];", "unsupported instruction"),
            ("add.u32 %r0, %r0, %d0;", "`%d0` has the wrong type"),
            ("add.u32 %r0, %r0, %r16;", "not a declared register"),
            ("add.u32 %r0, %r0;", "takes 3 operands"),
        ] {
            let (status, log) = gpu.load(&kernel("", line)).unwrap_err();
            assert!(status == INVALID_PTX && log.starts_with(&format!("line 23 `{line}`")) && log.contains(reason));
        }
        let declarations = ".entry big(.param .b8 blob[4097]) { ret; }";
        assert!(gpu.load(&kernel(declarations, "")).unwrap_err().1.contains("the limit is 4096"));
    };
    isolated(&[], body, |_| {});
}

#[test]
fn the_device_limits_modules_and_launches() {
    let body = |gpu: Gpu| {
        let status = |from: &str, to: &str| gpu.load(&kernel("", "").replace(from, to)).unwrap_err().0;
        assert_eq!(status("7.1\n.target sm_80", "8.0\n.target sm_90a"), INVALID_PTX);
        assert_eq!(status("7.1", "8.3"), UNSUPPORTED_PTX_VERSION);

        let function = gpu.load(&kernel("", "")).unwrap();
        let allow = |bytes| cu!(gpu, cuFuncSetAttribute(function => Handle, 8 => c_uint, bytes => c_int));
        for shape in [Shape(0, 1, 0), Shape(1 << 31, 1, 0), Shape(1, 257, 0), Shape(1, 1, 49 << 10)] {
            assert_eq!(gpu.launch(function, shape, 0, 0), INVALID_VALUE);
        }
        assert_eq!((allow(100 << 10), allow(99 << 10)), (INVALID_VALUE, 0));
        assert_eq!((gpu.launch(function, Shape(1, 256, 99 << 10), 0, 0), gpu.synchronize()), (0, 0));
    };
    isolated(&[("STAND_IN_CAPABILITY", "8.6"), ("STAND_IN_DRIVER_VERSION", "12020")], body, |_| {});
}

#[test]
fn memory_is_limited_and_counted() {
    let body = |gpu: Gpu| {
        let (large, mut refused) = (gpu.allocate(60 << 30), 0);
        assert_eq!(cu!(gpu, cuMemAlloc_v2(&mut refused => *mut u64, 5 << 30 => usize)), OUT_OF_MEMORY);
        assert_eq!((count(&gpu, c"bytes"), count(&gpu, c"cuMemAlloc_v2")), (60 << 30, 2));
        assert_eq!((cu!(gpu, cuMemFree_v2(large => u64)), count(&gpu, c"bytes")), (0, 0));
    };
    isolated(&[("STAND_IN_MEMORY", &(64u64 << 30).to_string())], body, |stderr| assert_eq!(stderr, ""));
}

#[test]
fn each_distinct_module_is_dumped() {
    let folder = format!("{}/dump-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let body = |gpu: Gpu| ["", "exit;", ""].into_iter().for_each(|body| assert!(gpu.load(&kernel("", body)).is_ok()));
    isolated(&[("STAND_IN_DUMP", &folder)], body, |_| {
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 2);
        std::fs::remove_dir_all(&folder).unwrap();
    });
}
