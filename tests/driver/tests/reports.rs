//! Each kind of mistake in a kernel is reported, and fails the context.

#[macro_use]
mod common;

use common::assert_reports;
use common::gpu::{Handle, Shape, kernel};

const ILLEGAL_ADDRESS: u32 = 700;
const ILLEGAL_INSTRUCTION: u32 = 715;
const MISALIGNED_ADDRESS: u32 = 716;
const LAUNCH_FAILED: u32 = 719;

fn for_hopper(body: &str) -> String {
    kernel("", body).replace(".version 7.1", ".version 8.0").replace("sm_80", "sm_90a")
}

/// Defines tests that run a body in two blocks of 64 threads, with one word per thread in every buffer.
macro_rules! faults {
    ($($name:ident: $body:literal => $status:ident, $report:literal;)+) => {$(
        #[test]
        fn $name() {
            assert_reports($report, |gpu| {
                assert_eq!(gpu.run(&for_hopper($body), Shape(2, 64, 256), &[7; 128], 128), Err($status));
                assert_eq!(gpu.synchronize(), $status);
            });
        }
    )+};
}

faults! {
    names_the_place: "setp.eq.u32 %p0, %i, 70;\n@%p0 st.global.u32 [%out+512], 1;\n"
        => ILLEGAL_ADDRESS,
        "kernel test, line 24 `@%p0 st.global.u32 [%out+512], 1;`, block [1, 0, 0], thread [6, 0, 0]: \
         the access to 4 bytes at global address 0xd0000000000200 is out of bounds of the 512 bytes";
    before_an_allocation: "ld.global.u32 %r0, [%my_in+-4];" => ILLEGAL_ADDRESS, "out of bounds";
    beyond_shared_memory: "st.shared.u32 [%my_sh+4], 1;" => ILLEGAL_ADDRESS, "out of bounds of the 256 bytes";
    beyond_the_parameters: "ld.param.u32 %r0, [%d0+8];" => ILLEGAL_ADDRESS, "parameter address 0x10";
    misaligned_vector: "ld.global.v2.u32 {%r0, %r1}, [%my_in];" => MISALIGNED_ADDRESS, "misaligned";
    unset_global: "ld.global.u32 %r0, [%my_out];" => LAUNCH_FAILED, "nothing wrote";
    partly_unset_shared: "st.shared.u16 [%my_sh], 1; ld.shared.u32 %r0, [%my_sh];" => LAUNCH_FAILED, "nothing wrote";
    unset_copied_to_the_host: "" => LAUNCH_FAILED, "a copy or fill at 0xd0000000000000 reads bytes that nothing wrote";

    shared_writes: "st.shared.u32 [%sh], %t;" => LAUNCH_FAILED, "races with a write";
    shared_read_after_write: "st.shared.u32 [%my_sh], 1; xor.b32 %r0, %my_sh, 4; ld.shared.u32 %r0, [%r0];"
        => LAUNCH_FAILED, "races with a write";
    shared_write_after_read:
        "st.shared.u32 [%my_sh], 1; bar.sync 0; ld.shared.u32 %r0, [%sh]; st.shared.u32 [%my_sh], 2;"
        => LAUNCH_FAILED, "races with a";
    warp_barrier_between_warps:
        "st.shared.u32 [%my_sh], 1; bar.sync 0; st.shared.u32 [%my_sh], 2; bar.warp.sync -1;
         xor.b32 %r0, %my_sh, 128; ld.shared.u32 %r0, [%r0];"
        => LAUNCH_FAILED, "of the same block";
    writes_of_two_blocks: "mad.wide.u32 %d0, %t, 4, %out; st.global.u32 [%d0], %i;"
        => LAUNCH_FAILED, "of another block";
    barrier_between_blocks:
        "xor.b32 %r0, %i, 64; mad.wide.u32 %d0, %r0, 4, %in; ld.global.u32 %r0, [%d0];
         bar.sync 0; st.global.u32 [%my_in], 1;"
        => LAUNCH_FAILED, "of another block";
    global_within_a_block: "xor.b64 %d0, %my_in, 4; ld.global.u32 %r0, [%d0]; st.global.u32 [%my_in], 1;"
        => LAUNCH_FAILED, "races with a read";
    atomic_and_plain: "red.global.add.u32 [%in], 1; ld.global.u32 %r0, [%in];" => LAUNCH_FAILED, "races with a write";
    write_after_nc: "ld.global.nc.u32 %r0, [%my_in]; st.global.u32 [%my_in], 1;" => LAUNCH_FAILED, "the launch writes";
    nc_after_write: "st.global.u32 [%my_in], 1; bar.sync 0; ld.global.nc.u32 %r0, [%my_in];"
        => LAUNCH_FAILED, "the launch writes";

    two_barriers: "setp.lt.u32 %p0, %t, 32; @%p0 bra $L0; bar.sync 0; ret; $L0: bar.sync 0;"
        => ILLEGAL_INSTRUCTION, "never reaches this barrier: it waits";
    skipped_barrier: "setp.lt.u32 %p0, %t, 40; @%p0 bra $L0; bar.sync 0; $L0: st.global.u32 [%my_out], 1;"
        => ILLEGAL_INSTRUCTION, "never reaches this barrier: it goes on";
    divergent_shuffle: "setp.ne.u32 %p0, %t, 3; @%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;"
        => ILLEGAL_INSTRUCTION, "lanes 0x00000008 of the warp are missing";
    shuffle_against_a_barrier: "setp.ne.u32 %p0, %t, 3; @!%p0 bra $L0; shfl.sync.idx.b32 %r0, %t, 0, 31, -1; ret;
         $L0: bar.sync 0;"
        => ILLEGAL_INSTRUCTION, "lanes 0x00000008 of the warp are missing";
    mma_after_an_exit: "setp.eq.u32 %p0, %t, 0; @%p0 ret; mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32
         {%r0, %r1, %r2, %r3}, {%t, %t, %t, %t}, {%t, %t}, {%t, %t, %t, %t};"
        => ILLEGAL_INSTRUCTION, "lanes 0x00000001 of the warp are missing";
    divergent_ldmatrix: "setp.lt.u32 %p0, %t, 8; @%p0 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%sh];"
        => ILLEGAL_INSTRUCTION, "lanes 0xffffff00 of the warp are missing";

    phase_that_never_ends:
        "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared::cta.b64 [%sh], 65; bar.sync 0;
         mbarrier.arrive.shared::cta.b64 _, [%sh];
         $L0: mbarrier.try_wait.parity.shared::cta.b64 %p0, [%sh], 0; @!%p0 bra $L0;"
        => ILLEGAL_INSTRUCTION, "never ends";
    arrival_at_no_mbarrier: "mbarrier.arrive.shared::cta.b64 _, [%sh];" => ILLEGAL_INSTRUCTION, "no mbarrier at";
    read_after_a_phase_that_the_writer_had_left:
        "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared::cta.b64 [%sh], 64; bar.sync 0;
         mbarrier.arrive.shared::cta.b64 _, [%sh]; @%p0 st.shared.u32 [%sh+8], 1;
         $L0: mbarrier.try_wait.parity.shared::cta.b64 %p0, [%sh], 0; @!%p0 bra $L0;
         bar.warp.sync -1; setp.eq.u32 %p0, %t, 32; @%p0 st.shared.u32 [%sh+8], 2;"
        => LAUNCH_FAILED, "races with a write";

    copy_in_a_pending_group:
        "cp.async.ca.shared.global [%my_sh], [%my_in], 4; cp.async.commit_group; cp.async.wait_group 1;
         ld.shared.u32 %r0, [%my_sh];"
        => LAUNCH_FAILED, "has not been waited for";
    copy_in_no_group:
        "cp.async.ca.shared.global [%my_sh], [%my_in], 4; cp.async.wait_group 0; ld.shared.u32 %r0, [%my_sh];"
        => LAUNCH_FAILED, "has not been waited for";
    barrier_before_the_wait:
        "cp.async.ca.shared.global [%my_sh], [%my_in], 4; bar.sync 0; cp.async.wait_all;
         xor.b32 %r0, %my_sh, 4; ld.shared.u32 %r0, [%r0];"
        => LAUNCH_FAILED, "races with a write";
}

/// The first thread waits for the phase before the present one, and then ends that for which the others wait.
#[test]
fn no_deadlock_where_lanes_wait_for_different_phases() {
    let body =
        "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared::cta.b64 [%sh], 1; bar.sync 0; selp.b32 %r0, 1, 0, %p0;
         $L0: mbarrier.try_wait.parity.shared::cta.b64 %p0, [%sh], %r0; @!%p0 bra $L0;
         setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.arrive.shared::cta.b64 _, [%sh]; st.global.u32 [%my_out], %t;";
    assert_eq!(common::stand_in().run(&for_hopper(body), Shape(1, 32, 8), &[0], 32), Ok(Vec::from_iter(0..32)));
}

fn reader() -> String {
    kernel("", "ld.global.u32 %r0, [%in];")
}

#[test]
fn a_write_before_the_wait_of_an_early_start() {
    /// `CUlaunchConfig`.
    #[repr(C)]
    struct Config([u32; 7], Handle, *const [u64; 9], u32);
    const STARTS_EARLY: [u64; 9] = [6, 1, 0, 0, 0, 0, 0, 0, 0];

    assert_reports("comes before griddepcontrol.wait", |gpu| {
        let (config, output) = (Config([1, 1, 1, 1, 1, 1, 0], gpu.stream, &STARTS_EARLY, 1), gpu.allocate(4));
        let arguments = [&raw const output; 2];
        for (wait, expected) in [("griddepcontrol.wait;", 0), ("", LAUNCH_FAILED)] {
            let function = gpu.load(&for_hopper(&format!("{wait} st.global.u32 [%out], 1;"))).unwrap();
            let status = cu!(gpu, cuLaunchKernelEx(
                &config => *const Config, function => Handle, arguments.as_ptr() => *const *const u64, 0 => usize
            ));
            assert_eq!((status, gpu.synchronize()), (0, expected));
        }
    });
}

#[test]
fn freed_memory() {
    assert_reports("in freed memory", |gpu| {
        let input = gpu.upload(&[1]);
        assert_eq!(cu!(gpu, cuMemFree_v2(input => u64)), 0);
        assert_eq!(gpu.launch(gpu.load(&reader()).unwrap(), Shape(1, 1, 0), input, gpu.allocate(4)), 0);
        assert_eq!(gpu.synchronize(), ILLEGAL_ADDRESS);
    });
}

#[test]
fn memory_of_another_device() {
    assert_reports("another device (0)", |mut gpu| {
        let input = gpu.upload(&[1]);
        gpu.enter(1);
        assert_eq!(gpu.launch(gpu.load(&reader()).unwrap(), Shape(1, 1, 0), input, 0), 0);
        assert_eq!(gpu.synchronize(), ILLEGAL_ADDRESS);
        gpu.enter(0);
        assert_eq!(gpu.synchronize(), 0);
    });
}

#[test]
fn unset_bytes_through_a_copy() {
    assert_reports("nothing wrote", |gpu| {
        let (to, from) = (gpu.upload(&[1]), gpu.allocate(4));
        assert_eq!(cu!(gpu, cuMemcpyDtoDAsync_v2(to => u64, from => u64, 4 => usize, gpu.stream => Handle)), 0);
        assert_eq!(gpu.launch(gpu.load(&reader()).unwrap(), Shape(1, 1, 0), to, 0), 0);
        assert_eq!(gpu.synchronize(), LAUNCH_FAILED);
    });
}
